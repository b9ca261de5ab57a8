"""The few requests that the kit makes of Docker. The kit has no room for Docker's CLI."""

from __future__ import annotations

import http.client
import json
import socket
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 60


class Docker:
    """Every method raises OSError if the engine does not answer, or refuses."""

    def __init__(self, socket_path: str) -> None:
        self.socket_path = socket_path

    def request(self, method: str, path: str) -> bytes:
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(TIMEOUT_SECONDS)
            stream.connect(self.socket_path)
            connection = http.client.HTTPConnection("docker")
            connection.sock = stream
            connection.request(method, path)
            response = connection.getresponse()
            body = response.read()
        if response.status >= 400:
            raise OSError(f"{method} {path}: {body.decode(errors='replace').strip()}")
        return body

    def describe(self) -> str:
        info = json.loads(self.request("GET", "/info"))
        return f"Docker {info['ServerVersion']}, cgroup v{info.get('CgroupVersion', 1)}"

    def containers_that_mount(self, directory: Path) -> list[str]:
        containers: list[dict[str, Any]] = json.loads(self.request("GET", "/containers/json?all=1"))
        found = []
        for container in containers:
            sources = [Path(mount["Source"]) for mount in container["Mounts"] or []]
            if any(directory in source.parents for source in sources):
                found.append(container["Id"])
        return found

    def remove(self, container: str) -> None:
        self.request("DELETE", f"/containers/{container}?force=1&v=1")
