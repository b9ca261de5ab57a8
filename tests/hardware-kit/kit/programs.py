"""Runs programs within the kit's time limit, and logs what they print."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from report import Failed, NotTested

# The directory that the archive was unpacked to.
KIT = Path(__file__).resolve().parent.parent
# One wait may take this part of the whole time limit, so one hang leaves time for other checks.
LONGEST_WAIT = 1 / 4
STOP_TIMEOUT_SECONDS = 15


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str


def last_line(text: str) -> str:
    lines = text.strip().splitlines()
    return lines[-1] if lines else "it printed nothing"


def stop(process: subprocess.Popen[bytes] | subprocess.Popen[str]) -> None:
    """Ends a process that leads its own process group, and the rest of that group."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_TIMEOUT_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Runner:
    def __init__(self, work: Path, logs: Path, seconds: float) -> None:
        self.work = work
        self.logs = logs
        self.deadline = time.monotonic() + seconds
        self.longest_wait = seconds * LONGEST_WAIT
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("REMUDA_")
        }
        # These keep the kit away from any remuda that the machine or its user already has.
        self.environment["REMUDA_ROOT"] = str(work / "root")
        self.environment["XDG_STATE_HOME"] = str(work / "state")
        self.environment["TMPDIR"] = str(work)
        self.environment["PATH"] = f"{KIT / 'bin'}:{os.environ['PATH']}"

    def require_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise NotTested("the kit ran out of time; --minutes gives it more")

    def timeout(self) -> float:
        self.require_time()
        return min(self.longest_wait, self.deadline - time.monotonic())

    def log(self, text: str) -> None:
        with open(self.logs / "commands.log", "a") as file:
            print(time.strftime("%H:%M:%S"), text, file=file)

    def run(self, command: list[str]) -> Outcome:
        timeout = self.timeout()
        self.log(f"$ {shlex.join(command)}")
        process = subprocess.Popen(
            command,
            cwd=self.work,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expired:
            self.log(f"timed out, after printing {expired.stdout!r} and {expired.stderr!r}")
            self.require_time()
            raise Failed(f"`{shlex.join(command)}` did not end in {timeout:.0f} s") from None
        finally:
            stop(process)
        self.log(f"exit code {process.returncode}\n{stdout}{stderr}")
        return Outcome(process.returncode, stdout, stderr)

    def output(self, command: list[str]) -> str:
        """The standard output of a command that must succeed."""
        outcome = self.run(command)
        if outcome.code != 0:
            reason = last_line(outcome.stderr or outcome.stdout)
            raise Failed(f"`{shlex.join(command)}` exited with {outcome.code}: {reason}")
        return outcome.stdout.strip()

    @contextlib.contextmanager
    def background(
        self,
        name: str,
        command: list[str],
        ready: str,
        variables: dict[str, str] | None = None,
    ) -> Iterator[int]:
        """Gives a program's process id once it has printed `ready`. Its output is in NAME.log."""
        log = self.logs / f"{name}.log"
        self.log(f"$ {shlex.join(command)} &")
        with open(log, "w") as file:
            process = subprocess.Popen(
                command,
                cwd=self.work,
                env={**self.environment, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

        def is_ready() -> bool:
            has_ended = process.poll() is not None
            printed = log.read_text(errors="replace")
            if has_ended:
                raise Failed(f"{name} ended at its start: {last_line(printed)}")
            return ready in printed

        try:
            self.wait_until(f"{name} is ready", is_ready)
            yield process.pid
        finally:
            stop(process)

    def wait_until(self, what: str, condition: Callable[[], bool]) -> None:
        timeout = self.timeout()
        give_up = time.monotonic() + timeout
        while not condition():
            self.require_time()
            if time.monotonic() > give_up:
                raise Failed(f"gave up after {timeout:.0f} s of waiting until {what}")
            time.sleep(0.5)
