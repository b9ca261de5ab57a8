"""Runs in the guest. Takes commands from the host on a virtio port, as one JSON object a line."""

import json
import os
import signal
import subprocess
import tempfile
import time
from typing import Any

PORT = "/dev/virtio-ports/commands"


def run(request: dict[str, Any]) -> dict[str, Any]:
    # Output goes to files, since a process left in the background would hold a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            request["command"],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            code = process.wait(request["timeout"])
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            code = None
        stdout.seek(0)
        stderr.seek(0)
        return {
            "id": request["id"],
            "code": code,
            "stdout": stdout.read().decode(errors="replace"),
            "stderr": stderr.read().decode(errors="replace"),
        }


def main() -> None:
    port = os.open(PORT, os.O_RDWR)
    with open(port, closefd=False) as requests, open(port, "w") as answers:
        while True:
            line = requests.readline()
            if not line:
                # The port reads as empty while the host is not connected.
                time.sleep(0.2)
                continue
            print(json.dumps(run(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
