"""A running job outlives a restart of anything around it."""

from collections.abc import Iterator
from contextlib import contextmanager

from cluster import SERVICES, expect_equal, query, run_job, submit_job, wait_for_log
from machine import Machine

# The guest has no driver, so "No such device or address" means that the job may open its GPU.
WAIT_AND_OPEN_THE_GPU = """
    echo started
    until rm finish 2>/dev/null; do sleep 1; done
    cat /dev/nvidia[0-9] 2>&1 | grep -o 'No such device or address'
"""


@contextmanager
def a_job_that_must_survive(guest: Machine) -> Iterator[None]:
    job = submit_job(guest, WAIT_AND_OPEN_THE_GPU, "--gpus 1")
    wait_for_log(guest, job, "started")
    yield
    guest.output(f"touch finish; remuda wait {job}", "alice")
    expect_equal(guest.output(f"remuda logs {job}"), "started\nNo such device or address")
    expect_equal([task["attempt"] for task in query(guest, f"show {job}")["tasks"]], [1])


def restart(guest: Machine, service: str) -> None:
    """Restarts a service, and shows that the cluster then runs a new job."""
    invocation = f"systemctl show --value --property InvocationID {service}"
    before = guest.output(invocation)
    guest.output(f"systemctl restart {service}")
    assert guest.output(invocation) != before, f"{service} was not restarted"
    guest.output("until remuda status; do sleep 1; done")
    expect_equal(run_job(guest, "echo new", "--gpus 1", "bob"), "new")


def check_docker(guest: Machine) -> None:
    with a_job_that_must_survive(guest):
        restart(guest, "docker")
        restart(guest, "containerd")


def check_each_service(guest: Machine) -> None:
    with a_job_that_must_survive(guest):
        for service in SERVICES:
            restart(guest, service)


def check_reinstalling_the_package(guest: Machine) -> None:
    # This also runs `systemctl daemon-reload`, which is known to cut containers off from GPUs.
    with a_job_that_must_survive(guest):
        guest.output("sudo apt install --yes --reinstall /mnt/remuda.deb", "admin")
