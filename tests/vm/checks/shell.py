"""A job behaves as the same command does in its user's shell."""

import json

from cluster import (
    GPUS,
    IMAGE,
    expect_equal,
    expect_in,
    import_image,
    job_command,
    query,
    run_job,
    submit_job,
)
from machine import Machine


def compare_training_with_the_shell(guest: Machine, user: str) -> None:
    """Runs train.py in a virtual environment, first in the shell and then as a job."""
    guest.output("mkdir -p work; cp /mnt/train.py work/; python -m venv --without-pip venv", user)
    session = ". venv/bin/activate; cd work; umask 027; ulimit -Sn 3000; export EXPERIMENT=first"
    in_shell = json.loads(guest.output(f"{session}; python train.py", user))
    in_job = json.loads(guest.output(f"{session}; remuda run --gpus 1 -- python train.py", user))
    expect_equal(in_job["process"], in_shell["process"])
    expect_equal(in_job["process"]["model"], "3.0")
    expect_equal(in_shell["gpus"]["files"], ["nvidia0", "nvidia1"])
    minor = GPUS.index(in_job["gpus"]["given"])
    expect_equal(in_job["gpus"]["files"], [f"nvidia{minor}"])


def check_main_job(guest: Machine) -> None:
    compare_training_with_the_shell(guest, "alice")


def check_umask_covers_files_and_the_output_of_a_slurm_script(guest: Machine) -> None:
    modes = guest.output(
        """
        printf '#!/bin/bash\\n#SBATCH -o masked.out\\numask\\nmkdir masked\\n' >masked.sbatch
        umask 077
        remuda wait "$(remuda submit masked.sbatch)" >&2
        cat masked.out
        stat --format %a masked.out masked
        """,
        "alice",
    )
    expect_equal(modes.split(), ["0077", "600", "700"])


def check_soft_limits_are_inherited(guest: Machine) -> None:
    job = job_command("run", "ulimit -Sn; ulimit -Ss; ulimit -Sc; ulimit -Sf")
    seen = guest.output(f"ulimit -S -n 777 -s 20000 -c 12 -f 900000; {job}", "alice")
    expect_equal(seen.split(), ["777", "20000", "12", "900000"])


def check_limits_can_be_raised_as_on_the_host(guest: Machine) -> None:
    script = "ulimit -s unlimited; ulimit -s; ulimit -n 100000; ulimit -n"
    expect_equal(guest.output(script, "alice").split(), ["unlimited", "100000"])
    expect_equal(run_job(guest, script).split(), ["unlimited", "100000"])


def check_tmpdir_is_set_and_writable(guest: Machine) -> None:
    script = 'echo kept >"${TMPDIR:?}/note"; cat "$TMPDIR/note"'
    expect_equal(run_job(guest, script), "kept")


def check_nproc_gives_the_cpus_of_the_job(guest: Machine) -> None:
    expect_equal(guest.output("nproc", "alice"), "2")
    expect_equal(run_job(guest, "nproc", "--cpus 1"), "1")
    expect_equal(run_job(guest, "nproc", "--cpus 2"), "2")


def check_piped_and_redirected_input_reach_the_job(guest: Machine) -> None:
    expect_equal(guest.output("seq 5000 | remuda run -- tail -n 1", "alice"), "5000")
    in_shell = guest.output("sha256sum </usr/bin/busybox", "alice")
    expect_equal(guest.output("remuda run -- sha256sum </usr/bin/busybox", "alice"), in_shell)


def check_no_stdin_leaves_the_input_unread(guest: Machine) -> None:
    seen = guest.output("echo unread | { remuda run --no-stdin -- wc -c; cat; }", "alice")
    expect_equal(seen.split(), ["0", "unread"])


def check_a_signal_differs_from_an_exit_code(guest: Machine) -> None:
    killed = submit_job(guest, "kill -KILL $$")
    exited = submit_job(guest, "exit 137")
    for job in [killed, exited]:
        expect_equal(guest.run(f"remuda wait {job}", "alice").code, 137)
    expect_in("signal 9", query(guest, f"show {killed}")["reason"])
    expect_equal(query(guest, f"show {exited}")["ending"], {"kind": "exited", "code": 137})


def check_entrypoint_overrides_the_image(guest: Machine) -> None:
    import_image(guest)
    refused = guest.run(f"remuda run --image {IMAGE} -- echo hello", "alice")
    expect_equal((refused.code, refused.stdout), (64, "the server refuses: echo hello\n"))
    overridden = f"remuda run --image {IMAGE} --entrypoint /bin/echo -- hello"
    expect_equal(guest.output(overridden, "alice"), "hello")
