"""Runs each line of cases.txt against Debian's Slurm and against remuda, and compares the two.

Usage: differential.py BINARY

A case passes if both give the same standard output and exit code. Messages and files are compared by
cases that print them. The cases run in order, and share each cluster's jobs. A case that starts with
`~` is a difference that docs/reference/slurm-commands.md lists, and it fails if the two agree.
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import real_slurm
import remuda_cluster

CASES = Path(__file__).with_name("cases.txt")
TIMEOUT_S = 180
FUNCTIONS = r"""
set -o pipefail
# The first line of a command's messages.
says() { "$@" 2>&1 >/dev/null | sed -n 1p; }
# Waits until squeue shows a job in a state.
reaches() { until [ "$(squeue -h -t all -j "$1" -o %T | sort -u)" = "$2" ]; do sleep 0.2; done; }
# Waits until sacct has a job in a state.
accounted() { until sacct -nXP -j "$1" -o State | grep -q "^$2"; do sleep 0.2; done; }
# Runs a job to its end, and prints its output.
batch() { rm -f out; local code=0; sbatch -Q -W -o out "$@" || code=$?; cat out; return $code; }
# Prints a field of a held job that is submitted with the other arguments.
held() {
    local id; id=$(sbatch --parsable -H "${@:2}") || return
    squeue -h -j "$id" -O "$1"; scancel "$id"
}
script() { printf '%s\n' '#!/bin/bash' "$@" >script.sh; }
"""
CHANGING_TEXT = [
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "<time>"),
    (r"\w{3} \w{3} \d\d \d\d:\d\d:\d\d \d{4}", "<date>"),
    (r"(?<![:\d])[0-4]:\d\d(?![:\d])", "M:SS"),
]


def outcome(case: str, directory: Path, variables: dict[str, str]) -> str:
    try:
        done = subprocess.run(
            ["bash", "-c", FUNCTIONS + case],
            cwd=directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        # The text differs between the clusters, so that two hangs are no agreement.
        return f"timed out in {directory}"
    text = done.stdout.replace(str(directory), "<work>")
    for pattern, replacement in CHANGING_TEXT:
        text = re.sub(pattern, replacement, text)
    return f"{text}[exit {done.returncode}]"


def main() -> int:
    real_slurm.isolate()
    binary = Path(sys.argv[1]).resolve()
    lines = [line for line in CASES.read_text().splitlines() if line and line[0] != "#"]
    agreeing = known = failed = 0
    with tempfile.TemporaryDirectory(prefix="remuda-slurm-") as name:
        root = Path(name)
        root.chmod(0o755)
        size = (remuda_cluster.CPUS, remuda_cluster.MEMORY_MIB)
        with (
            real_slurm.running(root / "slurm", *size) as of_slurm,
            remuda_cluster.running(root / "remuda", binary) as of_remuda,
            ThreadPoolExecutor() as pool,
        ):
            (root / "slurm/work").mkdir()
            for line in lines:
                case = line.removeprefix("~")
                slurm = pool.submit(outcome, case, root / "slurm/work", of_slurm)
                remuda = outcome(case, root / "remuda/work", of_remuda)
                agrees = slurm.result() == remuda
                if agrees == line.startswith("~"):
                    failed += 1
                    print(f"FAILED: {line}\n--- Slurm\n{slurm.result()}\n--- remuda\n{remuda}\n")
                    sys.stdout.flush()
                elif agrees:
                    agreeing += 1
                else:
                    known += 1
    print(f"{len(lines)} cases: {agreeing} agree, {known} differ as documented, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
