"""The steps of docs/admin/uninstall.md, under systemd."""

from cluster import SERVICES, expect_equal, submit_job, wait_until_idle_and_ready
from machine import Machine

TRIAL_LABEL = "remuda.trial"


def check_a_head_is_removed_and_brought_back(guest: Machine) -> None:
    job = submit_job(guest, "echo before")
    guest.output(f"remuda wait {job}")
    wait_until_idle_and_ready(guest)

    # An agent that is stopped during a trial leaves such a container.
    image = guest.output("docker images --quiet").split()[0]
    guest.output(f"docker create --label {TRIAL_LABEL} {image} true")

    guest.output("sudo remuda uninstall --yes", "admin")
    for service in SERVICES:
        expect_equal(guest.run(f"systemctl is-active {service}").stdout.strip(), "inactive")
        expect_equal(guest.run(f"systemctl is-enabled {service}").stdout.strip(), "disabled")
    guest.output("test ! -e /etc/remuda -a ! -e /var/lib/remuda")
    expect_equal(guest.output("docker ps --all --format {{.Names}}"), "")

    guest.output("mv /var/lib/remuda-kept-*/etc /etc/remuda")
    guest.output("mv /var/lib/remuda-kept-* /var/lib/remuda")
    guest.output("sudo remuda init", "admin", timeout=600)
    guest.output("sudo remuda node remove guest", "admin")
    guest.output("sudo remuda init --node", "admin", timeout=600)
    wait_until_idle_and_ready(guest)
    expect_equal(guest.output(f"remuda logs {job}", "alice"), "before")
