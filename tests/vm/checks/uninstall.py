"""The steps of docs/admin/uninstall.md, under systemd."""

from checks.install import INIT
from cluster import SERVICES, expect_equal, submit_job, wait_until_idle_and_ready
from machine import Machine


def check_a_head_is_removed_and_brought_back(guest: Machine) -> None:
    job = submit_job(guest, "echo before")
    guest.output(f"remuda wait {job}")
    wait_until_idle_and_ready(guest)

    guest.output("sudo remuda uninstall --yes", "admin")
    for service in SERVICES:
        expect_equal(guest.run(f"systemctl is-active {service}").stdout.strip(), "inactive")
        expect_equal(guest.run(f"systemctl is-enabled {service}").stdout.strip(), "disabled")
    guest.output("test ! -e /etc/remuda -a ! -e /var/lib/remuda")
    expect_equal(guest.output("docker ps --all --quiet"), "")

    guest.output("mv /var/lib/remuda-kept-*/etc /etc/remuda")
    guest.output("mv /var/lib/remuda-kept-* /var/lib/remuda")
    guest.output("chmod 755 /var/lib/remuda")
    guest.output(INIT, "admin", timeout=600)
    wait_until_idle_and_ready(guest)
    expect_equal(guest.output(f"remuda logs {job}", "alice"), "before")
