"""Posts signed webhooks to a worker on loopback, beside a crowd of bad requests. Usage: webhooks.py PORT SECRET COUNT.

It prints the statuses that each kind of request got, and ends once the signed ones have been sent.
"""
import collections
import hashlib
import hmac
import http.client
import json
import socket
import sys
import threading

port, secret, count = int(sys.argv[1]), sys.argv[2].encode(), int(sys.argv[3])
MOST_EACH, LIMIT = 2000, 1 << 20
seen, lock, finished = collections.defaultdict(collections.Counter), threading.Lock(), threading.Event()


def post(kind, body, headers):
    link = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        link.request("POST", "/pay", body, headers)
        status = link.getresponse().status
    except OSError:
        status = "cut off"
    link.close()
    with lock:
        seen[kind][status] += 1


def pester(kind, body, headers):
    for _ in range(MOST_EACH):
        post(kind, body(), headers)
        if finished.is_set():
            return


# Uploads that never end, and that together fill the room for bodies.
stalled = [socket.create_connection(("127.0.0.1", port), timeout=30) for _ in range(70)]
for upload in stalled:
    upload.sendall(b"POST /pay HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % LIMIT + b"x" * (LIMIT - 1))

crowd = [threading.Thread(target=pester, args=kind) for kind in 2 * [
    ("forged", lambda: b"{}", {"X-Signature": "f0" * 32, "X-Id": "forged"}),
    ("unsigned", lambda: b"{}", {}),
    ("oversized", lambda: b"x" * (LIMIT + 1), {}),
    ("chunked", lambda: iter([b"x" * LIMIT, b"x"]), {}),
]]
for thread in crowd:
    thread.start()
for number in range(count):
    body = b'{"n": %d, "pad": "%s"}' % (number, b"x" * 40000)
    post("signed", body, {"X-Signature": hmac.new(secret, body, hashlib.sha256).hexdigest(), "X-Id": "load-%d" % number})
finished.set()
for thread in crowd:
    thread.join()
print(json.dumps(seen))
