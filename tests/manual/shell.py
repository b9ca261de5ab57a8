"""One bash that runs a page's commands in turn, so that variables and `cd` carry over."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
from pathlib import Path

# Only a command that hangs reaches this, so it is generous enough for a loaded machine.
COMMAND_TIMEOUT_SECONDS = 120
SHOWS_PROGRESS = re.compile(r"\bremuda (run|shell|attach)\b")
PROGRESS_LINE = re.compile(r"remuda: job \d+: ")

WAIT_FUNCTIONS = r"""
until_output() {
    local output deadline=$((SECONDS + 100))
    until output=$("${@:2}" 2>&1); grep -Eq -- "$1" <<<"$output"; do
        if ((SECONDS > deadline)); then
            printf '%s\n' "never matched $1:" "$output"
            return 1
        fi
        sleep 0.2
    done
}
until_state() { until_output "^state +$2\$" remuda show "$1"; }
"""


class ShellError(Exception):
    """A command hung, or exited with the wrong status."""


class Shell:
    def __init__(
        self, scratch: Path, directory: Path, env: dict[str, str], uid: int | None = None
    ) -> None:
        """Starts in `directory`. The user `uid` must be able to write to `scratch`."""
        # Text to replace in all output, such as the prefix of temporary paths.
        self.replacements: dict[str, str] = {}
        self._scratch = scratch
        self._commands_run = 0
        self._last_status = 0
        self._bash = subprocess.Popen(
            ["bash", "--norc", "--noprofile", "-o", "pipefail"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=directory,
            env=env,
            user=uid,
            group=uid,
            extra_groups=None if uid is None else [],
            umask=0o022,
            start_new_session=True,
        )
        self.run(WAIT_FUNCTIONS)

    def run(self, command: str, expected_status: int | None = 0) -> list[str]:
        """Returns the lines of the command's stdout and stderr."""
        assert self._bash.stdin and self._bash.stdout
        self._commands_run += 1
        output_file = self._scratch / f"output-{self._commands_run}"
        # The subshell restores `$?`, which reporting the previous status has overwritten.
        request = (
            f"(exit {self._last_status}); eval {shlex.quote(command)}"
            f" </dev/null >>{shlex.quote(str(output_file))} 2>&1; echo $?\n"
        )
        self._bash.stdin.write(request.encode())
        answered, _, _ = select.select([self._bash.stdout], [], [], COMMAND_TIMEOUT_SECONDS)
        status = self._bash.stdout.readline() if answered else b""

        output = output_file.read_text(errors="replace")
        for real, shown in self.replacements.items():
            output = output.replace(real, shown)
        if not status:
            raise ShellError(f"`{command}` hung, or ended the shell\n{output}")
        self._last_status = int(status)
        if expected_status is not None and self._last_status != expected_status:
            raise ShellError(
                f"`{command}` exited with {self._last_status}, not {expected_status}\n{output}"
            )
        lines = output.splitlines()
        if SHOWS_PROGRESS.search(command):
            return [line for line in lines if not PROGRESS_LINE.match(line)]
        return lines

    def run_script(self, script: str) -> None:
        """Fails at the first command that fails. Unlike `set -e`, it leaves the shell running."""
        body = f"trap 'trap - ERR; return 1' ERR\n{script}\ntrap - ERR"
        self.run(f"_script() {{\n{body}\n}}; _script")

    def write_file(self, name: str, content: str) -> None:
        path = shlex.quote(name)
        self.run(f'mkdir -p "$(dirname {path})" && printf %s {shlex.quote(content)} >{path}')

    def close(self) -> None:
        """Ends the shell, and whatever it has left in the background."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()
