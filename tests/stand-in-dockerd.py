#!/usr/bin/python3
"""A stand-in for dockerd that only answers /info and reloads on SIGHUP.

Its socket and its files are in the working directory.
"""

import argparse
import json
import signal
import socketserver
from http.server import BaseHTTPRequestHandler
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--config-file", type=Path, default="docker/daemon.json")
parser.add_argument("--live-restore", default="false")
parser.add_argument("--swarm-state", default="inactive")
parser.add_argument("--refuse-reloads", action="store_true")
flags = parser.parse_args()

info = {
    "LiveRestoreEnabled": flags.live_restore == "true",
    "Swarm": {"LocalNodeState": flags.swarm_state},
}


def reload(_signal: int, _frame: object) -> None:
    Path("reloaded").touch()
    if not flags.refuse_reloads:
        settings = json.loads(flags.config_file.read_text())
        info["LiveRestoreEnabled"] = settings.get("live-restore", False)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/info" else 404)
        self.end_headers()
        self.wfile.write(json.dumps(info).encode())

    def log_message(self, *_arguments: object) -> None:
        pass


signal.signal(signal.SIGHUP, reload)
server = socketserver.UnixStreamServer("docker.sock", Handler)
print("listening", flush=True)
server.serve_forever()
