"""A TCP proxy on loopback whose links a spec can cut, silence and restore. Usage: proxy.py TARGET_PORT

It prints its own port and a control port. Orders come there as Redis commands, since the specs have such a client.
"""

import asyncio
import sys

HOST = "127.0.0.1"


class Direction:
    """The bytes that go one way, over all links."""

    def __init__(self):
        self.allowance = None  # How many more may pass; None is no limit.
        self.rate = None  # Bytes a second, for each link.
        self.held = 0
        self.changed = asyncio.Event()

    def allow(self, allowance):
        self.allowance = allowance
        self.changed.set()

    async def wait(self):
        while self.allowance == 0:
            self.changed.clear()
            await self.changed.wait()

    async def pump(self, reader, writer):
        try:
            while data := await reader.read(65536):
                while data:
                    self.held += len(data)
                    await self.wait()
                    self.held -= len(data)
                    part = data[: self.allowance]
                    data = data[len(part) :]
                    if self.allowance is not None:
                        self.allowance -= len(part)
                    writer.write(part)
                    await writer.drain()
                    if self.rate:
                        await asyncio.sleep(len(part) / self.rate)
        except OSError:
            pass
        await self.wait()  # A silent link does not pass on its end either.
        writer.close()


class Proxy:
    def __init__(self, target):
        self.target = target
        self.refusing = False
        self.links = set()
        self.accepted = 0
        self.up, self.down = Direction(), Direction()

    async def link(self, client_reader, client):
        self.accepted += 1
        try:
            server_reader, server = await asyncio.open_connection(HOST, self.target)
        except OSError:
            client.transport.abort()
            return
        ends = (client, server)
        self.links.add(ends)
        if self.refusing:
            self.drop()
        await asyncio.gather(self.up.pump(client_reader, server), self.down.pump(server_reader, client))
        self.links.discard(ends)

    def drop(self):
        while self.links:
            for end in self.links.pop():
                end.transport.abort()

    def obey(self, order, direction="both", allowance="0"):
        directions = {"up": [self.up], "down": [self.down], "both": [self.up, self.down]}[direction]
        if order == "cut":
            self.refusing = True
            self.drop()
        elif order == "silence":
            for each in directions:
                each.allow(int(allowance))
        elif order == "restore":
            self.refusing = False
            for each in directions:
                each.allow(None)
        elif order == "throttle":
            for each in directions:
                each.rate = int(allowance)
        elif order == "held":
            return sum(each.held for each in directions)
        elif order == "accepted":
            return self.accepted
        return len(self.links)

    async def control(self, reader, writer):
        while header := await reader.readline():
            lines = [await reader.readline() for _ in range(2 * int(header[1:]))]
            writer.write(b":%d\r\n" % self.obey(*(line.decode().strip() for line in lines[1::2])))


async def main():
    proxy = Proxy(int(sys.argv[1]))
    servers = [await asyncio.start_server(serve, HOST, 0) for serve in (proxy.link, proxy.control)]
    print("listening", *(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
