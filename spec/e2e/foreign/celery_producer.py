"""Sends tasks with the real Celery, all but the pickle twice. Usage: URL QUEUE"""
import sys

from celery import Celery

url, queue = sys.argv[1:]
for task_id, protocol, options in [
    ("plain", 2, {}),
    ("zipped", 2, {"compression": "gzip"}),
    ("old", 1, {}),
    ("pickled", 2, {"serializer": "pickle"}),
]:
    with Celery(broker=url) as app:
        app.conf.task_protocol = protocol
        app.conf.broker_transport_options = {"confirm_publish": True}
        for _ in range(1 if task_id == "pickled" else 2):
            app.send_task("shop.thank", [7], {"name": "Zoë"}, task_id=task_id, queue=queue, **options)
