"""A parameter server with one parameter. It never ends; remuda stops it after the workers."""

import os
import socket

RATE = 0.1

slope = 0.0
with socket.create_server((os.environ["REMUDA_ADDRESS"], int(os.environ["REMUDA_PORT"]))) as server:
    while True:
        with server.accept()[0] as worker:
            slope -= RATE * float(worker.makefile().readline())
            worker.sendall(f"{slope}\n".encode())
