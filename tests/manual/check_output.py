#!/usr/bin/python3
"""Runs the manual's examples, and compares what they print with what the manual shows.

    sudo tests/manual/check_output.py target/debug/remuda [PAGE...]
    sudo tests/manual/check_output.py target/debug/remuda --update PAGE...

With no PAGE, it checks README.md and every page under docs/. `--update` writes the real output
into the page wherever the page differs. Read the diff afterwards.

What runs
---------
In a `console` block, a line that starts with `$ ` is a command, and the lines up to the next
command are its stdout and stderr. A command that ends with a backslash continues on the next
line. No other block runs, so put a command that a test cluster cannot run in an `sh` block, and
show no output for it.

Each page gets a new `remuda dev` cluster, so its job ids start at 1. The cluster has one node,
`fake-1`, with four fake GPUs. The page's commands run in order in one bash, with no terminal and
no input. They run as `ann`, an admin with uid 41001, in the empty directory /home/ann/project.
(The real path has a temporary prefix, which is removed from the output. In commands, write `~`.)
`$DEPLOY` is a copy of deploy/, for hidden steps that need an example or a policy.

Every command must exit with 0, unless the next command is `echo $?` or the block has `exit`.

Directives
----------
A directive is an HTML comment on lines of its own, so readers do not see it.

    <!-- cluster: --fake-nodes 2 -->   The flags of `remuda dev` for this page.
    <!-- hidden: COMMANDS -->          Runs shell commands, which may take several lines. Each
                                       must succeed. Their output is ignored.
    <!-- file: train.py -->            Saves the next block, of any language, as this file.
    <!-- exit: 2 -->                   The last command of the next block must exit with this.
    <!-- varies: durations order -->   In the next block, these may differ from the page:
                                       `durations` (1m30s), `sizes` (1.5 GiB), `numbers`, or the
                                       `order` of the lines.

Never sleep to let something happen. Wait for it, with one of these in a `hidden` directive:

    until_state ID STATE               Waits until the job has this state.
    until_output REGEX COMMAND...      Repeats the command until its output matches (`grep -E`).

A node's score follows the load of the real machine, and the choice between equal nodes varies.
Leave scores out with `...`, and give `--hosts` where the output names a job's node.

What may always differ
----------------------
- The padding between columns, and spaces at the end of a line. Indentation must match.
- Timestamps, loopback ports, tokens, and random ids (UUIDs, or 8 or more hexadecimal digits).
- Whatever the page leaves out: a line of `...` stands for any number of lines, and `...` within
  a line stands for any text on that line.
- The lines `remuda: job 1: REASON` of `run`, `shell` and `attach`, which are dropped. On a
  terminal they are a spinner that disappears when the job starts.
"""

import argparse
import difflib
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from dev_cluster import ClusterError, dev_cluster
from matching import matches
from pages import Command, File, Hidden, Page, PageError, parse_page
from shell import Shell, ShellError

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Mismatch:
    """A command that printed something other than what the page shows."""

    command: Command
    actual: list[str]

    def __str__(self) -> str:
        diff = difflib.unified_diff(self.command.output, self.actual, "page", "actual", lineterm="")
        return "\n".join([f"line {self.command.line}: $ {self.command.text}", *diff])


def run_page(page: Page, shell: Shell) -> list[Mismatch]:
    """Runs every step. A wrong exit status ends the page, because later steps depend on it."""
    mismatches = []
    for step in page.steps:
        try:
            match step:
                case File():
                    shell.write_file(step.name, step.content)
                case Hidden():
                    shell.run_script(step.script)
                case Command():
                    actual = shell.run(step.text, step.status)
                    if not matches(step.output, actual, step.varies):
                        mismatches.append(Mismatch(step, actual))
        except ShellError as error:
            report = [*map(str, mismatches), f"line {step.line}: {error}"]
            raise PageError("\n".join(report)) from error
    return mismatches


def with_actual_output(text: str, mismatches: list[Mismatch]) -> str:
    lines = text.splitlines()
    # From the end, so that the line numbers of earlier commands stay true.
    for mismatch in reversed(mismatches):
        command = mismatch.command
        start = command.line + command.text.count("\n")
        output = [(command.indent + line).rstrip() for line in mismatch.actual]
        lines[start : start + len(command.output)] = output
    return "\n".join(lines) + "\n"


def check_page(path: Path, binary: Path, update: bool) -> int:
    """Returns how many commands ran. Raises PageError if the page is wrong."""
    text = path.read_text()
    page = parse_page(text)
    commands = sum(isinstance(step, Command) for step in page.steps)
    if commands == 0:
        return 0
    with dev_cluster(binary, page.cluster_flags) as shell:
        mismatches = run_page(page, shell)
    if mismatches and not update:
        raise PageError("\n".join(map(str, mismatches)))
    if mismatches:
        path.write_text(with_actual_output(text, mismatches))
        print(f"updated {len(mismatches)} outputs in {path}")
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="the remuda program")
    parser.add_argument("pages", type=Path, nargs="*", help="by default, the whole manual")
    parser.add_argument("--update", action="store_true", help="write real output into the pages")
    args = parser.parse_intermixed_args()
    if os.geteuid() != 0:
        parser.error("run this as root: the examples run as other users")
    # Exiting through an exception lets the cluster be cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))

    failed = False
    total = 0
    for path in args.pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        name = os.path.relpath(path)
        started = time.monotonic()
        try:
            commands = check_page(path, args.binary, args.update)
        except (PageError, ClusterError) as error:
            print(f"FAILED {name}\n{error}\n", flush=True)
            failed = True
            continue
        total += commands
        if commands:
            seconds = time.monotonic() - started
            print(f"ok {name}: {commands} commands in {seconds:.0f} s", flush=True)
    if total == 0 and not failed:
        print("FAILED: these pages have no console blocks")
        failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
