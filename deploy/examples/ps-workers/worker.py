"""Fits y = 3x on its own data, and shares its gradients through the parameter server."""

import os
import random
import socket
import time


def exchange(gradient: float) -> float:
    host, port = os.environ["REMUDA_PEERS_PS"].rsplit(":", 1)
    while True:
        try:
            with socket.create_connection((host.strip("[]"), int(port))) as server:
                server.sendall(f"{gradient}\n".encode())
                return float(server.makefile().readline())
        except ConnectionRefusedError:  # It may start a moment after its workers.
            time.sleep(0.1)


data = random.Random(os.environ["REMUDA_TASK_INDEX"])
slope = exchange(0)
for _ in range(300):
    x = data.uniform(-1, 1)
    slope = exchange(2 * (slope * x - 3 * x) * x)
print(f"the slope is {slope:.2f}")
