"""An HTTP/2 server on loopback that prints each request that it processes as a line of JSON.

Arguments: a certificate and its key. It does not decode headers, so a request's body says how it is treated:
"refuse" gets REFUSED_STREAM the first time, and "never" gets GOAWAY each time. "reset", "drop" and "leave" are
processed, and then lose their stream, their connection, or their connection after a GOAWAY that counts them.
Each connection serves 50 streams, and answers the next with GOAWAY.
"""

import asyncio
import json
import ssl
import struct
import sys

DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
NO_ERROR, INTERNAL_ERROR, REFUSED_STREAM = 0, 2, 7
STREAMS, STATUS_200 = 50, b"\x88"
refused = set()


async def serve(reader, writer):
    def send(kind, flags, stream, payload=b""):
        writer.write(len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload)

    def finish(stream, body):
        if body == "never":
            return send(GOAWAY, 0, 0, struct.pack(">II", max(0, stream - 2), NO_ERROR))
        if body == "refuse" and body not in refused:
            refused.add(body)
            return send(RST_STREAM, 0, stream, struct.pack(">I", REFUSED_STREAM))
        print(json.dumps({"target": body}), flush=True)
        if body == "drop":
            writer.transport.abort()
        elif body == "leave":
            send(GOAWAY, 0, 0, struct.pack(">II", stream, NO_ERROR))
            writer.close()
        elif body == "reset":
            send(RST_STREAM, 0, stream, struct.pack(">I", INTERNAL_ERROR))
        else:
            send(HEADERS, END_HEADERS | END_STREAM, stream, STATUS_200)

    last, bodies = 2 * STREAMS - 1, {}
    try:
        await reader.readexactly(len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))
        send(SETTINGS, 0, 0)
        while True:
            head = await reader.readexactly(9)
            kind, flags, stream = struct.unpack(">BBI", head[3:])
            payload = await reader.readexactly(int.from_bytes(head[:3], "big"))
            if kind == SETTINGS and not flags & ACK:
                send(SETTINGS, ACK, 0)
            elif kind == HEADERS and stream == last + 2:
                send(GOAWAY, 0, 0, struct.pack(">II", last, NO_ERROR))
            elif kind in (HEADERS, DATA) and stream <= last:
                bodies[stream] = bodies.get(stream, b"") + (payload if kind == DATA else b"")
                if flags & END_STREAM:
                    finish(stream, bodies.pop(stream).decode())
    except (asyncio.IncompleteReadError, OSError):
        writer.close()


async def main(cert, key):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, key)
    context.set_alpn_protocols(["h2"])
    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context, backlog=1024)
    print("listening", server.sockets[0].getsockname()[1], file=sys.stderr, flush=True)
    await server.serve_forever()


asyncio.run(main(*sys.argv[1:]))
