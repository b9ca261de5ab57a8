"""Homes on the kernel's own NFS server, which squashes root."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from checks.shell import compare_training_with_the_shell
from cluster import expect_equal, expect_in, node, query, run_job, submit_job
from machine import Machine

# Longer than the agent's `mount_deadline` of 30 s, after which it judges a directory.
WATCH_SECONDS = 75


@contextmanager
def carols_home_on_nfs(guest: Machine) -> Iterator[None]:
    # With no cache, every access needs the server. A short grace period lets it restart quickly.
    guest.output("""
        if ! id carol; then
            mkdir -p /srv/homes /nfs
            useradd --shell /bin/bash --groups lab --home-dir /nfs/carol carol
            install -d -m 700 -o carol -g carol /srv/homes/carol
            echo '/srv/homes 127.0.0.1(rw,root_squash,no_subtree_check)' >/etc/exports
            printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' >/etc/nfs.conf.d/short.conf
            systemctl restart nfs-server
        fi
        mount -t nfs4 -o hard,actimeo=0,lookupcache=none,timeo=50 127.0.0.1:/srv/homes /nfs
    """)
    try:
        yield
    finally:
        guest.output("systemctl start nfs-server; ls /nfs; umount --lazy /nfs")


def check_a_closed_home_works(guest: Machine) -> None:
    with carols_home_on_nfs(guest):
        expect_in("Permission denied", guest.run("ls /nfs/carol"))
        compare_training_with_the_shell(guest, "carol")
        run_job(guest, "stat --file-system --format %T .", "--output job.log", "carol")
        expect_equal(guest.output("cat job.log", "carol"), "nfs")


def check_a_hung_home_costs_other_users_nothing(guest: Machine) -> None:
    with carols_home_on_nfs(guest):
        # Carol could not log in while her home hangs, so her job is submitted before and held.
        job = submit_job(guest, "echo recovered >result", "--hold --gpus 1", "carol")
        guest.output("systemctl stop nfs-server")
        expect_equal(guest.run("stat /nfs/carol", timeout=5).code, None)
        guest.output(f"remuda release {job}")

        deadline = time.monotonic() + WATCH_SECONDS
        while time.monotonic() < deadline:
            seen = node(guest)
            assert seen["state"] == "ready", seen
            time.sleep(3)
        expect_equal(run_job(guest, "echo started", "--gpus 1", "bob"), "started")
        expect_equal(node(guest)["state"], "ready")
        assert query(guest, f"show {job}")["state"] != "succeeded"

        guest.output("systemctl start nfs-server")
        guest.run(f"remuda cancel --kill {job}")
        expect_equal(run_job(guest, "pwd", "--gpus 1", "carol"), "/nfs/carol")
