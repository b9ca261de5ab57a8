"""A `remuda dev` on this machine's GPUs, and what the checks ask of it."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Iterator
from typing import Any

from programs import KIT, Outcome, Runner, last_line
from report import Failed, NotTested


class Cluster:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def run(self, *arguments: str) -> Outcome:
        return self.runner.run(["remuda", *arguments])

    def output(self, *arguments: str) -> str:
        return self.runner.output(["remuda", *arguments])

    def query(self, *arguments: str) -> list[dict[str, Any]]:
        return list(json.loads(self.output(*arguments, "--json")))

    def submit(self, flags: str, *command: str) -> str:
        """Returns the job's id."""
        return self.output("submit", *flags.split(), "--", *command)

    def show(self, job: str) -> dict[str, Any]:
        return dict(json.loads(self.output("show", job, "--json")))

    def describe(self, job: str) -> str:
        shown = self.show(job)
        logs = self.run("logs", job)
        printed = last_line(logs.stdout + logs.stderr)
        return f"job {job} is {shown['state']} ({shown['reason']}); its log ends with: {printed}"

    def wait_for_log(self, job: str, text: str) -> None:
        def has_printed() -> bool:
            has_ended = self.show(job)["finished_at"] is not None
            is_there = text in self.run("logs", job).stdout
            if has_ended and not is_there:
                raise Failed(f"job {job} ended without printing {text!r}")
            return is_there

        try:
            self.runner.wait_until(f"job {job} prints {text!r}", has_printed)
        except Failed as failure:
            raise Failed(f"{failure}: {self.describe(job)}") from None

    def wait_for_end(self, job: str) -> dict[str, Any]:
        try:
            self.run("wait", job)
        except Failed as failure:
            raise Failed(f"{failure}: {self.describe(job)}") from None
        return self.show(job)

    def wait_for_success(self, job: str) -> dict[str, Any]:
        shown = self.wait_for_end(job)
        if shown["state"] != "succeeded":
            raise Failed(self.describe(job))
        return shown

    def count_free_gpus(self) -> int:
        """Raises NotTested if other people's processes are on all of them."""
        gpus = self.query("gpus")
        free = [gpu for gpu in gpus if gpu["state"] == "free"]
        if free:
            return len(free)
        reasons = "; ".join(str(gpu["reason"]) for gpu in gpus) or "remuda lists none"
        if gpus and all(gpu["outsiders"] for gpu in gpus):
            raise NotTested(f"every GPU is in use: {reasons}")
        raise Failed(f"no GPU is free: {reasons}")

    def cancel_all_jobs(self) -> None:
        for job in self.query("jobs"):
            self.run("cancel", "--kill", str(job["id"]))
        self.runner.wait_until("every job has ended", lambda: not self.query("jobs"))


@contextlib.contextmanager
def start_cluster(runner: Runner) -> Iterator[Cluster]:
    # Jobs see the directory that the cluster starts in, and may not see the kit's own.
    shutil.copytree(KIT / "jobs", runner.work / "jobs")
    directory = runner.work / "dev"
    command = ["remuda", "dev", "--port", "0", "--dir", str(directory)]
    with runner.background("remuda-dev", command, "its login is"):
        runner.environment["REMUDA_CONFIG"] = str(directory / "client.toml")
        yield Cluster(runner)
