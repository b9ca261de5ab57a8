"""What the checks ask of the cluster in the guest."""

import json
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from machine import Machine

WAIT_TIMEOUT_SECONDS = 300
SERVICES = ["remuda-nats", "remuda-coordinator", "remuda-agent"]
GPUS = ["GPU-guest0", "GPU-guest1"]
# An image of busybox, which `import_image` makes.
IMAGE = "guest-image:1"


def expect_equal(seen: object, expected: object) -> None:
    assert seen == expected, f"expected {expected!r}, and saw {seen!r}"


def expect_in(part: str, whole: object) -> None:
    assert part in str(whole), f"expected {part!r} in:\n{whole}"


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(2)


def query(guest: Machine, arguments: str) -> Any:  # noqa: ANN401 (it is JSON)
    """What `remuda ARGUMENTS --json` tells root."""
    return json.loads(guest.output(f"remuda {arguments} --json"))


def node(guest: Machine) -> dict[str, Any]:
    [only] = query(guest, "nodes")
    return dict(only)


def is_idle_and_ready(guest: Machine) -> bool:
    listed = guest.run("remuda nodes --json")
    if listed.code != 0:
        return False
    states = [(it["state"], it["gpus_free"], it["jobs"]) for it in json.loads(listed.stdout)]
    return states == [("ready", len(GPUS), [])]


def wait_until_idle_and_ready(guest: Machine) -> None:
    wait_until("the node is ready, with every GPU free", lambda: is_idle_and_ready(guest))


def cancel_all_jobs(guest: Machine) -> None:
    for job in query(guest, "jobs --all"):
        # The job may have ended since it was listed.
        guest.run(f"remuda cancel --kill {job['id']}")


def job_command(verb: str, script: str, flags: str = "") -> str:
    """The command line that gives a bash script to `remuda run` or `remuda submit`."""
    return f"remuda {verb} {flags} -- bash -ec {shlex.quote(script)}"


def run_job(guest: Machine, script: str, flags: str = "", user: str = "alice") -> str:
    """The output of a job that must succeed."""
    return guest.output(job_command("run", script, flags), user)


def submit_job(guest: Machine, script: str, flags: str = "", user: str = "alice") -> str:
    """Returns the job's id."""
    return guest.output(job_command("submit", script, flags), user)


def wait_for_log(guest: Machine, job: str, text: str) -> None:
    wait_until(f"job {job} prints {text!r}", lambda: text in guest.run(f"remuda logs {job}").stdout)


def import_image(guest: Machine) -> None:
    """Makes IMAGE. Its entry point is a server that refuses every argument."""
    guest.output(f"""
        cd "$(mktemp -d)"
        mkdir bin
        cp /usr/bin/busybox bin/
        ln -s busybox bin/sh
        ln -s busybox bin/echo
        printf '#!/bin/sh\\necho "the server refuses: $*"; exit 64\\n' >bin/server
        chmod -R 755 .
        tar -c . | docker import --change 'ENTRYPOINT ["/bin/server"]' - {IMAGE}
    """)


@contextmanager
def agent_setting(guest: Machine, line: str) -> Iterator[None]:
    """Runs the agent with one more line at the top of agent.toml."""
    file = "/etc/remuda/agent.toml"
    try:
        guest.output(f"sed -i {shlex.quote('1i ' + line)} {file}; systemctl restart remuda-agent")
        wait_until_idle_and_ready(guest)
        yield
    finally:
        guest.output(f"sed -i 1d {file}; systemctl restart remuda-agent")


@contextmanager
def stand_in_cuda(guest: Machine) -> Iterator[None]:
    """Gives the guest a libcuda. The stand-in NVML answers CUDA's calls too, on the CPU."""
    library = "/usr/lib/x86_64-linux-gnu/libcuda.so.1"
    guest.output(f"install -m 644 /mnt/libstand_in_nvml.so {library}")
    try:
        yield
    finally:
        guest.output(f"rm {library}")
