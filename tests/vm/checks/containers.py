"""What the kernel lets a job do under cgroup v2, seccomp and AppArmor."""

from cluster import (
    GPUS,
    agent_setting,
    expect_equal,
    expect_in,
    job_command,
    query,
    run_job,
    submit_job,
)
from machine import Machine

FILL_MEMORY = "python -c 'data = b\"x\" * (400 << 20)'"

# What Apptainer does to start a container: a user namespace, with a squashfs image on FUSE.
MOUNT_AN_IMAGE = """
    mkdir -p /tmp/image
    unshare --user --map-root-user --mount sh -ec '
        squashfuse ~alice/image.squashfs /tmp/image
        id -u
        cat /tmp/image/greeting
        umount /tmp/image'
"""


def ending_of(guest: Machine, job: str) -> str:
    guest.run(f"remuda wait {job}")
    return str(query(guest, f"show {job}")["ending"]["kind"])


def check_out_of_memory_is_reported(guest: Machine) -> None:
    # Docker's own flag is missing only now and then, so one job would show little.
    jobs = [submit_job(guest, f"exec {FILL_MEMORY}", "--memory 64M --cpus 0.5") for _ in range(4)]
    jobs.append(submit_job(guest, f"{FILL_MEMORY} || exit 3", "--memory 64M --cpus 0.5"))
    expect_equal([ending_of(guest, job) for job in jobs], ["out_of_memory"] * len(jobs))


def check_numa_policy_can_be_set(guest: Machine) -> None:
    expect_in("policy: bind", run_job(guest, "numactl --membind 0 numactl --show"))


def check_a_gang_shares_shm_and_gpu_files(guest: Machine) -> None:
    script = """
        test ! -e /dev/shm/task$REMUDA_TASK_INDEX
        echo "$CUDA_VISIBLE_DEVICES" >/dev/shm/task$REMUDA_TASK_INDEX
        timeout 120 sh -c 'until [ -s /dev/shm/task0 -a -s /dev/shm/task1 ]; do sleep 1; done'
        echo saw $(sort /dev/shm/task?) $(ls /dev/nvidia[0-9])
    """
    expected = f"saw {GPUS[0]} {GPUS[1]} /dev/nvidia0 /dev/nvidia1"
    # The second job would fail at its first line if it got the /dev/shm of the first.
    for _ in range(2):
        printed = run_job(guest, script, "--replicas 2 --gpus 1")
        assert printed.count(expected) == 2, printed
    expect_equal(guest.output("find /dev/shm -name 'task?'"), "")


def check_user_namespaces_are_refused_by_default(guest: Machine) -> None:
    expect_equal(guest.output("unshare --user --map-root-user id -u", "alice"), "0")
    refused = guest.run(job_command("run", "unshare --user --map-root-user id -u"), "alice")
    expect_equal(refused.code, 1)
    expect_in("Operation not permitted", refused.stderr)


def check_user_namespaces_and_fuse_can_be_allowed(guest: Machine) -> None:
    make = "mkdir -p tree; echo hello >tree/greeting; mksquashfs tree image.squashfs -noappend"
    guest.output(make, "alice")
    with agent_setting(guest, "user_namespaces = true"):
        expect_equal(run_job(guest, MOUNT_AN_IMAGE).split(), ["0", "hello"])
