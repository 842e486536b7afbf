"""An HTTP server on loopback whose query says how to answer. It prints each request as a line of JSON.

Arguments: nothing, or a certificate and its key, and then perhaps the CA that clients need a certificate from.
Query: status, body, size (that many bytes), header (as "Name: value", repeatable), gzip, delay (seconds),
fault (stall, close, cut or garbage), and times (status, header and fault hold for that many requests to the path).
"""

import asyncio
import collections
import gzip
import json
import ssl
import sys
import urllib.parse

seen = collections.Counter()


def report(**fields):
    print(json.dumps(fields), flush=True)


async def answer(method, target, reader, writer):
    """Returns whether the connection stays open."""
    url = urllib.parse.urlsplit(target)
    lists = urllib.parse.parse_qs(url.query)
    seen[url.path] += 1
    if seen[url.path] > int(lists.get("times", [sys.maxsize])[0]):
        lists = {}
    query = {name: values[0] for name, values in lists.items()}
    fault = query.get("fault")
    await asyncio.sleep(float(query.get("delay", 0)))
    if fault == "stall":
        await reader.read()
        report(hung_up=url.path)
    elif fault == "garbage":
        writer.write(b"this is not HTTP\r\n\r\n")
    elif fault != "close":
        body = query.get("body", "x" * int(query.get("size", 0))).encode()
        headers = lists.get("header", [])
        if "gzip" in query:
            body, headers = gzip.compress(body), headers + ["Content-Encoding: gzip"]
        head = [f"HTTP/1.1 {query.get('status', 200)} Status", f"Content-Length: {len(body)}", *headers, "", ""]
        length = 0 if method == "HEAD" else len(body) // 2 if fault == "cut" else len(body)
        writer.write("\r\n".join(head).encode() + body[:length])
    await writer.drain()
    return not fault


async def serve(reader, writer):
    try:
        stays_open = True
        while stays_open:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
            method, target, _ = first.split(" ")
            headers = {name.lower(): value.strip() for name, value in (line.split(":", 1) for line in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            peer = writer.get_extra_info("peername")[1]
            report(method=method, target=target, headers=headers, body=body.hex(), peer=peer)
            stays_open = await answer(method, target, reader, writer)
    except (asyncio.IncompleteReadError, OSError):
        pass
    writer.close()


async def main(cert=None, key=None, ca=None):
    context = None
    if cert:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca)
        context.load_cert_chain(cert, key)
        context.verify_mode = ssl.CERT_REQUIRED if ca else ssl.CERT_NONE
    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context, backlog=1024)
    print("listening", server.sockets[0].getsockname()[1], file=sys.stderr, flush=True)
    await server.serve_forever()


asyncio.run(main(*sys.argv[1:]))
