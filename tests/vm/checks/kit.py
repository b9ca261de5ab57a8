"""The hardware kit on a machine with no Docker, and with stand-ins for its GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager

from cluster import SERVICES, expect_equal, expect_in, stand_in_cuda
from machine import Machine

# The kit's own limit is meant for a real machine, and emulation is many times slower.
MINUTES = 25
RUN_THE_KIT = f"/opt/remuda-hardware-kit/run --minutes {MINUTES}"
STAND_INS = "STAND_IN_NVML_SCRIPT=/opt/stand-ins/gpus.json"

# What the kit must not use, because it brings its own.
HIDDEN = """
    /usr/bin/docker /usr/sbin/dockerd /usr/bin/containerd /usr/bin/containerd-shim-runc-v2
    /usr/sbin/runc /usr/bin/runc /usr/sbin/nats-server /usr/bin/remuda /run/docker.sock
    /usr/lib/x86_64-linux-gnu/libdevmapper.so.1.02.1
""".split()

# The kit must leave all of this as it found it.
SNAPSHOT = """
    ls -A /tmp /opt /etc/docker /var/lib
    ls /sys/class/net
    find /sys/fs/cgroup -name '*remuda*'
    findmnt --list --output TARGET,FSTYPE | grep -v /run/user
    ps -e -o comm | grep -E 'remuda|docker|containerd|nats' || true
"""


@contextmanager
def a_machine_without_docker(guest: Machine) -> Iterator[None]:
    units = " ".join([*SERVICES, "docker.socket", "docker", "containerd"])
    hidden = " ".join(HIDDEN)
    guest.output(f"""
        if [ ! -d /opt/remuda-hardware-kit ]; then
            tar --extract --file /mnt/kit.tar.xz --directory /opt
        fi
        install -D -m 644 -t /opt/stand-ins /mnt/gpus.json
        systemctl stop {units}
        for file in {hidden}; do [ ! -e $file ] || mv $file $file.hidden; done
    """)
    try:
        guest.output(
            f"systemd-run --unit driver env {STAND_INS} python3 /mnt/report_gpu_processes.py"
        )
        before = guest.output(SNAPSHOT)
        yield
        expect_equal(guest.output(SNAPSHOT), before)
    finally:
        guest.output(f"""
            for file in {hidden}; do [ ! -e $file.hidden ] || mv $file.hidden $file; done
            systemctl start {units}
            systemctl stop driver
        """)


def run_the_kit(guest: Machine, user: str) -> str:
    """Returns the report, as one line."""
    command = f"cd ~{user}; {STAND_INS} {RUN_THE_KIT}"
    report = " ".join(guest.output(command, user, timeout=(MINUTES + 2) * 60).split())
    expect_in("GPUs none that is real: 2 from a STAND-IN", report)
    return report


def check_it_runs_jobs_on_its_own_engine(guest: Machine) -> None:
    with stand_in_cuda(guest), a_machine_without_docker(guest):
        report = run_the_kit(guest, "root")
    expect_in("containers the kit's Docker", report)
    expect_in("passed a job with no GPU runs", report)
    stand_in = "only on stand-in GPUs, where"
    expect_in(f"not tested `remuda node test` proves each GPU {stand_in} GPU 0 passed", report)
    expect_in(f"not tested two jobs share a GPU {stand_in} they allocated", report)
    expect_in(f"not tested a job is held to its share {stand_in} the watchdog", report)
    expect_in(f"not tested an outside process withholds its GPU {stand_in} GPU 0", report)
    expect_in("A job waited for it", report)
    expect_in("2 passed, 0 failed", report)


def check_it_does_the_rest_where_containers_cannot_run(guest: Machine) -> None:
    with stand_in_cuda(guest), a_machine_without_docker(guest):
        report = run_the_kit(guest, "alice")
    expect_in("the kit's engine needs root", report)
    expect_in("not tested a job with no GPU runs containers cannot run here", report)
    expect_in("not tested an outside process withholds its GPU remuda saw process", report)
    expect_in("1 passed, 0 failed", report)
