"""Tests remuda on this machine's GPUs, and prints one report. It changes no setting of a GPU.

It exits with 1 if a check failed, and otherwise with 0, even if nothing could be tested.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import checks
import survey
from cluster import Cluster, start_cluster
from engine import provide_engine
from programs import KIT, Runner, last_line
from report import FAILED, NOT_TESTED, PASSED, Failed, NotTested, Result, render

GPU = "a GPU"
CONTAINERS = "containers"
CLUSTER = "a cluster"


class Kit:
    """One run of the kit."""

    def __init__(self, runner: Runner, cleanup: contextlib.ExitStack) -> None:
        self.runner = runner
        self.cleanup = cleanup
        self.facts = {"kit": (KIT / "VERSION").read_text().strip()}
        self.results: list[Result] = []
        # For each of GPU, CONTAINERS and CLUSTER that the machine lacks, the reason.
        self.missing: dict[str, str] = {}
        self.uses_stand_in = False

    def check(self, name: str, needs: list[str], function: Callable[[], str]) -> bool:
        """Records a check's result, and returns whether the check passed."""
        print(f"==> {name}", file=sys.stderr, flush=True)
        self.runner.log(f"=== {name}")
        reasons = [self.missing[need] for need in needs if need in self.missing]
        try:
            if reasons:
                raise NotTested("; ".join(reasons))
            result = Result(name, PASSED, function())
        except NotTested as reason:
            result = Result(name, NOT_TESTED, str(reason))
        except Failed as reason:
            result = Result(name, FAILED, str(reason))
        except Exception as error:
            self.runner.log(traceback.format_exc())
            result = Result(name, FAILED, f"the kit did not expect {error!r}")
        if result.verdict == PASSED and GPU in needs and self.uses_stand_in:
            result = Result(name, NOT_TESTED, f"only on stand-in GPUs, where {result.reason}")
        self.results.append(result)
        return result.verdict == PASSED

    def find_containers(self) -> str:
        """Starts an engine if need be, and describes it. Raises NotTested if none is usable."""
        description = self.cleanup.enter_context(provide_engine(self.runner))
        findings = json.loads(self.runner.run(["remuda", "doctor", "--json"]).stdout)
        for finding in findings:
            if finding["check"] in ["docker", "container"] and finding["verdict"] == "fault":
                raise NotTested(f"{description}: {finding['detail']}")
        return description

    def start_cluster(self) -> str:
        cluster = self.cleanup.enter_context(start_cluster(self.runner))
        [node] = cluster.query("nodes")
        seen = f"its node is {node['state']}, with {node['gpus_total']} GPUs"
        if node["reason"]:
            seen += f" ({node['reason']})"
        if node["state"] != "ready" and CONTAINERS not in self.missing:
            raise Failed(seen)
        return seen

    def check_jobs(self, name: str, needs: list[str], function: Callable[[Cluster], str]) -> None:
        """Runs a check on the cluster, and then cancels the jobs that it has left."""
        cluster = Cluster(self.runner)

        def check_and_cancel() -> str:
            try:
                return function(cluster)
            finally:
                # A job that is left makes the next check fail, with its own reason.
                with contextlib.suppress(Failed, NotTested):
                    cluster.cancel_all_jobs()

        self.check(name, [*needs, CLUSTER], check_and_cancel)

    def run(self) -> None:
        runner = self.runner
        self.facts["machine"] = survey.describe_system()
        # This fails on a machine whose C library is too old for the kit.
        runner.output(["remuda", "--version"])

        gpus = survey.find_gpus(runner)
        self.facts["GPUs"] = str(gpus)
        self.uses_stand_in = gpus.is_stand_in
        if not gpus.models:
            self.missing[GPU] = "this machine has no GPU"
        pytorch = survey.find_pytorch(runner)
        self.facts["PyTorch"] = pytorch.description
        try:
            self.facts["containers"] = self.find_containers()
        except (Failed, NotTested) as reason:
            self.facts["containers"] = f"cannot run: {reason}"
            self.missing[CONTAINERS] = "containers cannot run here"

        # Some hardware tests start clusters of their own, so they come before the kit's.
        for name in checks.list_hardware_tests(runner):
            needs = [GPU, CONTAINERS] if name.startswith("jobs::") else [GPU]
            self.check(f"hardware test {name}", needs, partial(checks.hardware_test, runner, name))

        if not self.check("a cluster starts", [], self.start_cluster):
            self.missing[CLUSTER] = "the cluster did not start"
        self.check_jobs("a job with no GPU runs", [CONTAINERS], checks.plain_job)
        self.check_jobs(
            "`remuda node test` proves each GPU",
            [GPU, CONTAINERS],
            partial(checks.node_test, gpu_count=len(gpus.models)),
        )
        self.check_jobs(
            "a training job on a GPU is preempted and resumes",
            # With no GPU it still runs on the CPU, and is reported as not tested.
            [GPU, CONTAINERS] if gpus.models else [CONTAINERS],
            partial(checks.preempted_training, pytorch=pytorch, has_gpus=bool(gpus.models)),
        )
        self.check_jobs("two jobs share a GPU", [GPU, CONTAINERS], checks.shared_gpu)
        self.check_jobs("a job is held to its share", [GPU, CONTAINERS], checks.over_its_share)
        self.check_jobs(
            "an outside process withholds its GPU",
            [GPU],
            partial(checks.outside_process, can_run_jobs=CONTAINERS not in self.missing),
        )


def remove_work_directory(work: Path) -> None:
    """Unmounts what is mounted inside first, since a mount may hold a user's files."""
    mount_points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    for point in reversed(mount_points):
        if work in Path(point).parents:
            unmounted = subprocess.run(["umount", "--lazy", point], capture_output=True, text=True)
            if unmounted.returncode != 0:
                print(f"left {work}: {last_line(unmounted.stderr)}", file=sys.stderr)
                return
    shutil.rmtree(work)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument(
        "--logs",
        type=Path,
        default=Path("remuda-hardware-logs"),
        metavar="DIRECTORY",
        help="where to leave the report and the logs (default: %(default)s)",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=8,
        help="after so long, the remaining checks are not tested (default: %(default)s)",
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    logs = options.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    (logs / "commands.log").write_text("")
    for number in [signal.SIGTERM, signal.SIGHUP]:
        signal.signal(number, signal.default_int_handler)

    started = time.monotonic()
    with contextlib.ExitStack() as cleanup:
        work = Path(tempfile.mkdtemp(prefix="remuda-kit-")).resolve()
        cleanup.callback(remove_work_directory, work)
        kit = Kit(Runner(work, logs, options.minutes * 60), cleanup)
        try:
            kit.run()
        except (Exception, KeyboardInterrupt) as error:
            kit.runner.log(traceback.format_exc())
            kit.results.append(Result("the kit runs to its end", FAILED, str(error) or repr(error)))
        kit.facts["time"] = f"{time.monotonic() - started:.0f} s"
        kit.facts["logs"] = str(logs)
        report = render(kit.facts, kit.results)
        (logs / "report.txt").write_text(report)
        print(report, end="", flush=True)
    return 1 if any(result.verdict == FAILED for result in kit.results) else 0


if __name__ == "__main__":
    sys.exit(main())
