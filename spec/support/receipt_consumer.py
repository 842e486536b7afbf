"""The consumer "billing.invoices", written with pika, which answers checks as docs/delivery.md says.

The arguments are the broker's URL and a queue. It prints "handled ID" once a message's receipt is confirmed.
"""

import json
import sys

import pika

channel = pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel()
channel.confirm_delivery()

for method, properties, _ in channel.consume(sys.argv[2]):
    receipt = {"route": properties.headers["x-moonpost-route"], "id": properties.message_id}
    channel.basic_publish(
        exchange="",
        routing_key=properties.headers["x-moonpost-receipt-to"],
        body=json.dumps({"consumer": "billing.invoices", "receipts": [receipt]}),
        properties=pika.BasicProperties(content_type="application/json", delivery_mode=2),
        mandatory=True,
    )
    channel.basic_ack(method.delivery_tag)
    print("handled", properties.message_id, flush=True)
