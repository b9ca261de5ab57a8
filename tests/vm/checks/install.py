"""The package and the steps of docs/admin/install.md, on the stack that users have."""

import json

from cluster import (
    GPUS,
    SERVICES,
    expect_equal,
    expect_in,
    query,
    run_job,
    wait_until_idle_and_ready,
)
from machine import Machine

INIT = "sudo remuda init --node --shared /data --group lab"
DAEMON_JSON = "/etc/docker/daemon.json"
# What guest/prepare puts there.
SITE_SETTINGS = {"labels": ["site=lab"]}


def describe_stack(guest: Machine) -> str:
    return guest.output("""
        . /etc/os-release
        echo "$PRETTY_NAME, Linux $(uname -r)"
        dpkg-query --show --showformat '${Package} ${Version}\\n' \\
            systemd docker.io containerd runc nats-server
    """)


def follow_the_guide(guest: Machine) -> None:
    """Makes the cluster that every check uses."""
    guest.output("sudo apt install --yes /mnt/remuda.deb", "admin")
    guest.output(INIT, "admin", timeout=600)
    wait_until_idle_and_ready(guest)


def docker_has_live_restore(guest: Machine) -> bool:
    return guest.output("docker info --format '{{.LiveRestoreEnabled}}'") == "true"


def docker_process(guest: Machine) -> str:
    return guest.output("systemctl show --value --property MainPID docker")


def check_systemd_runs_the_packaged_units(guest: Machine) -> None:
    expect_equal(guest.output("cat /proc/1/comm"), "systemd")
    for service in SERVICES:
        shown = guest.output(f"systemctl show {service}").splitlines()
        assert "ActiveState=active" in shown, service
        assert "UnitFileState=enabled" in shown, service
        assert "NRestarts=0" in shown, f"{service} has crashed"
        assert f"FragmentPath=/usr/lib/systemd/system/{service}.service" in shown, service


def check_jobs_run_under_cgroup_v2_and_apparmor(guest: Machine) -> None:
    expect_equal(guest.output("stat --file-system --format %T /sys/fs/cgroup"), "cgroup2fs")
    expect_equal(guest.output("docker info --format '{{.CgroupDriver}}'"), "systemd")
    script = "cat /sys/fs/cgroup/memory.max /proc/self/attr/apparmor/current"
    seen = run_job(guest, script, "--memory 256M").splitlines()
    expect_equal(seen, [str(256 << 20), "docker-default (enforce)"])


def check_the_guest_has_no_network_card(guest: Machine) -> None:
    expect_equal(guest.output("find /sys/class/net/*/ -maxdepth 1 -name device"), "")


def check_the_node_has_its_gpus(guest: Machine) -> None:
    expect_equal([gpu["uuid"] for gpu in query(guest, "gpus")], GPUS)


def check_doctor_finds_no_fault(guest: Machine) -> None:
    findings = json.loads(guest.output("sudo remuda doctor --json", "admin"))
    verdicts = {finding["check"]: finding["verdict"] for finding in findings}
    for subject in ["driver", "docker", "container", "agent", "live-restore"]:
        expect_equal((subject, verdicts[subject]), (subject, "ok"))


def check_init_turned_on_live_restore_by_a_reload(guest: Machine) -> None:
    assert docker_has_live_restore(guest)
    settings = json.loads(guest.output(f"cat {DAEMON_JSON}"))
    expect_equal(settings, {**SITE_SETTINGS, "live-restore": True})
    journal = guest.output("journalctl --boot --unit docker --output cat")
    expect_equal(journal.count("Started docker.service"), 1)


def check_keep_docker_config_leaves_docker_alone(guest: Machine) -> None:
    without = json.dumps({**SITE_SETTINGS, "live-restore": False})
    guest.output(f"echo '{without}' >{DAEMON_JSON}; systemctl restart docker")
    guest.output(f"echo '{json.dumps(SITE_SETTINGS)}' >{DAEMON_JSON}")
    process = docker_process(guest)
    try:
        guest.output(f"{INIT} --keep-docker-config", "admin")
        expect_equal(guest.output(f"cat {DAEMON_JSON}"), json.dumps(SITE_SETTINGS))
        assert not docker_has_live_restore(guest)
    finally:
        without_the_flag = guest.run(INIT, "admin")
    expect_in("live-restore", without_the_flag)
    assert docker_has_live_restore(guest)
    expect_equal(docker_process(guest), process)
