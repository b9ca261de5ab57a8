"""Boots the guest, installs remuda there, and runs the checks. tests/vm/run prepares its files.

A check is a function `check_NAME(guest)` in a module of `checks`, and fails by raising.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import cluster
from checks import containers, gpus, install, isolation, kit, nfs, power, restarts, shell, uninstall
from machine import Machine

Check = Callable[[Machine], None]

# In the order in which they run. The checks of `install` look at a cluster that is still new.
MODULES = [install, shell, containers, isolation, gpus, nfs, restarts, kit, power, uninstall]


def all_checks() -> dict[str, Check]:
    checks = {}
    for module in MODULES:
        group = module.__name__.removeprefix("checks.")
        for name, function in vars(module).items():
            if name.startswith("check_"):
                checks[f"{group}.{name.removeprefix('check_')}"] = function
    return checks


def select_checks(patterns: list[str]) -> dict[str, Check]:
    checks = all_checks()
    for pattern in patterns:
        if not any(pattern in name for name in checks):
            sys.exit(f"error: no check has {pattern!r} in its name; --list names them")
    if not patterns:
        return checks
    return {name: checks[name] for name in checks if any(pattern in name for pattern in patterns)}


def run_check(guest: Machine, name: str, check: Check) -> bool:
    """Prints the result, and returns whether the check passed."""
    started = time.monotonic()
    try:
        cluster.wait_until_idle_and_ready(guest)
        check(guest)
    except Exception:
        print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
        save_journal(guest, name)
        cluster.cancel_all_jobs(guest)
        return False
    print(f"ok      {name} ({time.monotonic() - started:.0f} s)", flush=True)
    return True


def save_journal(guest: Machine, name: str) -> None:
    journal = guest.run("journalctl --no-pager --lines 500 --unit 'remuda-*' --unit docker")
    (guest.work / f"{name}.journal").write_text(journal.stdout)


def run_checks(guest: Machine, checks: dict[str, Check]) -> int:
    """Returns the number of checks that failed."""
    print("booting, with " + ("KVM" if guest.uses_kvm else "software emulation"), flush=True)
    guest.boot()
    guest.output("/mnt/prepare")
    print(install.describe_stack(guest), flush=True)
    install.follow_the_guide(guest)
    failures = 0
    for name, check in checks.items():
        if not run_check(guest, name, check):
            failures += 1
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name the checks, and run none")
    parser.add_argument("--image", type=Path, help="the directory that build-image filled")
    parser.add_argument("--work", type=Path, help="the directory with files.disk, for the logs")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    checks = select_checks(options.names)
    if options.list:
        print("\n".join(checks))
        return 0

    guest = Machine(options.image, options.work)
    try:
        failures = run_checks(guest, checks)
    finally:
        guest.cut_power()
        guest.disk.unlink()
        print(f"the logs are in {options.work}")
    print(f"{len(checks) - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
