"""Clients that burden an HTTP server on loopback. Usage: crowd.py PORT KIND. It prints what came of it."""
import select
import socket
import sys
import time

port, kind = int(sys.argv[1]), sys.argv[2]


def connect(first=b""):
    link = socket.create_connection(("127.0.0.1", port), timeout=25)
    link.sendall(first)
    return link


def status(link):
    return link.recv(4096).split()[1].decode()


def cut_off(link):
    """Sends a byte now and then, until the server has had enough."""
    try:
        for _ in range(500):
            link.sendall(b"x")
            time.sleep(0.05)
    except OSError:
        return "cut off"
    return "tolerated"


def idlers():
    crowd = [connect() for _ in range(4)]
    answer = status(connect(b"GET / HTTP/1.1\r\n\r\n"))
    return answer + (" after an idler left" if select.select(crowd, [], [], 0)[0] else " beside the idlers")


def vanish():
    for first in (b"GET /la", b"POST / HTTP/1.1\r\nContent-Length: 900\r\n\r\n" + b"x" * 899, b"GET /large HTTP/1.1\r\n\r\n"):
        for _ in range(2):
            connect(first).close()
    return status(connect(b"GET / HTTP/1.1\r\n\r\n"))


def post(path, size):
    return status(connect(b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (path, size) + b"x" * size))


print({
    "slow head": lambda: cut_off(connect(b"GET / HTTP/1.1\r\nX-Slow: ")),
    "slow body": lambda: cut_off(connect(b"POST / HTTP/1.1\r\nContent-Length: 900\r\n\r\n")),
    "no reading": lambda: cut_off(connect(b"GET /large HTTP/1.1\r\n\r\n")),
    "eager": lambda: post(b"/refuse", 20_000_000),
    "sizes": lambda: " ".join(post(b"/", size) for size in (1001, 1000, 1000)),
    "idlers": idlers,
    "vanish": vanish,
}[kind](), end="")
