"""No job harms another, or a user's data, under cgroup v2 and systemd."""

from cluster import (
    agent_setting,
    expect_equal,
    expect_in,
    job_command,
    query,
    run_job,
    submit_job,
    wait_for_log,
    wait_until_idle_and_ready,
)
from machine import Machine

SMALL = "--cpus 0.2 --memory 128M"
SERVE = """
    python -c '
import socket, time
server = socket.create_server(("", 8000))
print("listening", flush=True)
time.sleep(1000)'
"""
CONNECT = """
    python -c '
import socket, sys
try:
    socket.create_connection((sys.argv[1], 8000), timeout=5)
    print("connected")
except TimeoutError:
    print("silence")'"""


def check_no_job_reaches_a_private_network(guest: Machine) -> None:
    job = submit_job(guest, f"hostname -I >/data/address; {SERVE}", SMALL)
    wait_for_log(guest, job, "listening")
    address = guest.output("cut -d ' ' -f 1 /data/address")
    for network in ["private", "host"]:
        seen = run_job(guest, f"{CONNECT} {address}", f"{SMALL} --network {network}", "bob")
        expect_equal((network, seen), (network, "silence"))
    from_inside = guest.output(f"remuda exec {job} -- {CONNECT.strip()} {address}", "alice")
    expect_equal(from_inside, "connected")
    guest.output(f"remuda cancel --kill {job}")


def check_a_task_has_a_limit_on_processes(guest: Machine) -> None:
    limit = int(run_job(guest, "cat /sys/fs/cgroup/pids.max", SMALL))
    table = int(guest.output("cat /proc/sys/kernel/threads-max"))
    assert limit < table / 2, f"{limit} of {table}"


def check_a_mount_is_read_only_throughout_and_not_in_the_state(guest: Machine) -> None:
    guest.output("""
        install -d -o alice /data/set /data/set/below
        mount -t tmpfs -o uid=alice tmpfs /data/set/below
        echo precious >/data/set/below/row
    """)
    try:
        script = "cat /set/below/row; touch /set/below/new 2>&1 || sleep 1000"
        job = submit_job(guest, script, f"{SMALL} --mount /data/set:/set:ro")
        wait_for_log(guest, job, "Read-only file system")
        expect_in("precious", guest.output(f"remuda logs {job}"))
        expect_equal(guest.output("find /var/lib/remuda /run/remuda -name row"), "")
        guest.output(f"remuda cancel --kill {job}")
        wait_until_idle_and_ready(guest)
    finally:
        guest.output("umount --lazy /data/set/below")


def check_a_task_that_fills_the_disk_is_stopped_alone(guest: Machine) -> None:
    with agent_setting(guest, "limits.reserve_disk = '4G'"):
        wait = "echo up; until [ -e /data/go ]; do sleep 1; done; echo more >/tmp/more"
        neighbour = submit_job(guest, wait, SMALL, "bob")
        wait_for_log(guest, neighbour, "up")
        fill = "for n in $(seq 100); do fallocate -l 1G /tmp/$n; sleep 0.5; done"
        hog = submit_job(guest, fill, SMALL)
        guest.run(f"remuda wait {hog}")
        expect_equal(query(guest, f"show {hog}")["ending"]["kind"], "over_scratch")
        guest.output(f"touch /data/go; remuda wait {neighbour}")
    wait_until_idle_and_ready(guest)
    expect_equal(guest.run(job_command("run", "true", SMALL), "alice").code, 0)
