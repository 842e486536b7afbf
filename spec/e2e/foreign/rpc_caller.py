"""Calls with pika, and prints each reply that comes. Usage: URL EXCHANGE"""
import signal
import sys

import pika

url, exchange = sys.argv[1:]
connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
replies = []


def call(name, reply_to):
    properties = pika.BasicProperties(message_id=name, correlation_id=name, reply_to=reply_to)
    channel.basic_publish(exchange, "job", '{"n":21}', properties)


def take(_channel, _method, properties, body):
    replies.append(f"{properties.correlation_id} {body.decode()}")


own = channel.queue_declare("", exclusive=True).method.queue
for queue in ["amq.rabbitmq.reply-to", own]:
    channel.basic_consume(queue, take, auto_ack=True)
call("direct", "amq.rabbitmq.reply-to")
call("raw", "amq.rabbitmq.reply-to")
call("queue", own)
call("gone", exchange + ".gone")
while len(replies) < 3:
    connection.process_data_events(1)

# The spec signals once the worker has stopped, so a repeated reply has been sent by then.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("answered", flush=True)
signal.sigwait([signal.SIGTERM])
channel.queue_declare(own, passive=True)
connection.process_data_events(0)
print("\n".join(sorted(replies)))
