"""A server on loopback that sends one file to its first client, and then stays silent or hangs up."""

import socket
import sys
import time

path, address, ending = sys.argv[1:]
server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
server.settimeout(60)
print("listening", server.getsockname()[1], flush=True)
client, _ = server.accept()
with open(path, "rb") as file:
    client.sendfile(file)
if ending == "close":
    client.shutdown(socket.SHUT_WR)
time.sleep(60)
