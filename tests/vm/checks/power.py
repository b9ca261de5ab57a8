"""`kill -9` of qemu, which loses whatever the guest has not written to its disk."""

import random
import re
import time

from cluster import expect_equal, query, wait_until
from machine import Machine

POWER_CUTS = 5
SUBMITTERS = 3
# In each round, the power is cut just after a number of acknowledgements in this range.
ACKNOWLEDGEMENTS = range(6, 13)


def start_submitting(guest: Machine, round_number: int) -> None:
    """Each acknowledgement goes straight to the host, so the power cut cannot lose it."""
    submitters = f"""
        for submitter in $(seq {SUBMITTERS}); do
            for count in $(seq 100); do
                name=round{round_number}-$submitter-$count
                id=$(remuda submit --name $name --gpus 1 -- true) && echo "acknowledged $id $name"
            done &
        done
    """
    guest.output(f"su --login alice --command '{submitters}' >/dev/virtio-ports/messages")


def acknowledged(guest: Machine) -> list[tuple[str, str]]:
    """The id and the name of every job that `remuda submit` has acknowledged so far."""
    return re.findall(r"acknowledged (\d+) (\S+)\n", guest.messages.read_text())


def cut_power_under_load(guest: Machine, round_number: int) -> None:
    enough = len(acknowledged(guest)) + random.choice(ACKNOWLEDGEMENTS)
    start_submitting(guest, round_number)
    deadline = time.monotonic() + 300
    # A write that was not synced is most likely to be lost right after its acknowledgement.
    while len(acknowledged(guest)) < enough:
        assert time.monotonic() < deadline, "too few submissions were acknowledged"
        time.sleep(0.005)
    guest.cut_power()


def check_every_acknowledged_job_survives(guest: Machine) -> None:
    guest.output("sync")
    for round_number in range(POWER_CUTS):
        cut_power_under_load(guest, round_number)
        guest.boot()
        wait_until("the cluster answers", lambda: guest.run("remuda status").code == 0)
        names = {str(job["id"]): job["name"] for job in query(guest, "jobs --all --finished")}
        for job, name in acknowledged(guest):
            expect_equal((job, names.get(job)), (job, name))

    jobs = acknowledged(guest)
    for job, _ in jobs:
        guest.output(f"remuda wait {job}")
    print(
        f"        {len(jobs)} jobs were acknowledged, kept and run across {POWER_CUTS} power cuts"
    )
