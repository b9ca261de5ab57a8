"""Programs that call Slurm's commands, unchanged from PyPI, on two nodes of remuda.

`tests/run --slurm` installs them where jobs can see them, and names the binary in REMUDA_BINARY.
"""

import os
import subprocess
import sys
import tempfile
import time
import unittest
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest.mock import patch

import remuda_cluster
import submitit
from dask_jobqueue import SLURMCluster

PROGRAMS = Path(sys.executable).parent
TIMEOUT_S = 300

HYDRA_APPLICATION = """
import os
import hydra

@hydra.main(version_base=None)
def main(config):
    with open(f"{os.environ['HOME']}/square-{config.x}", "w") as file:
        file.write(f"{config.x ** 2} {os.environ['SLURM_ARRAY_TASK_ID']}")

if __name__ == "__main__":
    main()
"""

SNAKEFILE = """
rule all:
    input: "sum.txt", "never.txt"

rule number:
    output: "number-{n}.txt"
    shell: "test -n $SLURM_JOB_ID && echo {wildcards.n} > {output}"

rule add:
    input: expand("number-{n}.txt", n=[1, 2])
    output: "sum.txt"
    shell: "cat {input} > {output}"

rule broken:
    output: "never.txt"
    shell: "exit 3"
"""


def setUpModule() -> None:
    cleanup = ExitStack()
    unittest.addModuleCleanup(cleanup.close)
    root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="remuda-clients-")))
    root.chmod(0o755)
    binary = Path(os.environ["REMUDA_BINARY"]).resolve()
    variables = cleanup.enter_context(remuda_cluster.running(root / "remuda", binary))
    path = f"{PROGRAMS}:{variables['PATH']}"
    cleanup.enter_context(patch.dict(os.environ, {**variables, "PATH": path}))
    cleanup.enter_context(chdir(root / "remuda/work"))


def executor(**parameters: object) -> submitit.AutoExecutor:
    executor = submitit.AutoExecutor(folder="submitit")
    assert executor.cluster == "slurm"
    executor.update_parameters(**{"timeout_min": 5, "mem_gb": 1, **parameters})
    return executor


def until_state(job: submitit.Job[object], state: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not job.get_info(mode="force").get("State", "").startswith(state):
        assert time.monotonic() < deadline, f"{job} is not {state}"
        time.sleep(0.2)


class Submitit(unittest.TestCase):
    def test_a_result_comes_back_from_each_of_two_nodes(self) -> None:
        job = executor(nodes=2).submit(os.getenv, "SLURMD_NODENAME")
        self.assertEqual(sorted(job.results()), ["fake-1", "fake-2"])
        until_state(job, "COMPLETED")

    def test_an_array_gives_each_tasks_result(self) -> None:
        jobs = executor().map_array(pow, [2, 3, 4], [5, 2, 1])
        self.assertEqual([job.result() for job in jobs], [32, 9, 4])

    def test_a_failure_has_its_exception(self) -> None:
        job = executor().submit(int, "no number")
        self.assertIn("invalid literal", str(job.exception()))
        until_state(job, "FAILED")

    def test_one_task_of_an_array_is_cancelled(self) -> None:
        jobs = executor(slurm_array_parallelism=1).map_array(time.sleep, [5, 600, 0])
        jobs[1].cancel()
        until_state(jobs[1], "CANCELLED")
        until_state(jobs[2], "COMPLETED")

    def test_a_job_is_requeued_at_its_time_limit_and_continues(self) -> None:
        class Resumable(submitit.helpers.Checkpointable):
            runs = 0

            def __call__(self) -> int:
                self.runs += 1
                time.sleep(600 if self.runs == 1 else 0)
                return self.runs

        job = executor(timeout_min=1, slurm_signal_delay_s=45).submit(Resumable())
        self.assertEqual(job.result(), 2)


class Workflows(unittest.TestCase):
    def test_a_hydra_sweep_is_one_array(self) -> None:
        Path("application.py").write_text(HYDRA_APPLICATION)
        sweep = ["--multirun", "hydra/launcher=submitit_slurm", "+x=2,3"]
        subprocess.run([sys.executable, "application.py", *sweep], check=True, timeout=TIMEOUT_S)
        results = [Path(f"square-{x}").read_text() for x in [2, 3]]
        self.assertEqual(results, ["4 0", "9 1"])

    def test_snakemake_finishes_all_but_a_failing_rule(self) -> None:
        Path("Snakefile").write_text(SNAKEFILE)
        flags = [
            "--executor=slurm",
            "--jobs=4",
            "--keep-going",
            "--seconds-between-status-checks=1",
        ]
        flags += ["--slurm-init-seconds-before-status-checks=2", "--default-resources"]
        done = subprocess.run(
            ["snakemake", *flags, "mem_mb=1000"], capture_output=True, text=True, timeout=TIMEOUT_S
        )
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn("SLURM status is: 'FAILED'", done.stderr)
        logs = "".join(log.read_text() for log in Path(".snakemake/slurm_logs").rglob("*.log"))
        self.assertTrue(Path("sum.txt").exists(), done.stderr + logs)
        self.assertEqual(Path("sum.txt").read_text(), "1\n2\n")

    def test_dask_has_workers_on_both_nodes_that_exchange_results(self) -> None:
        cluster = SLURMCluster(
            cores=1,
            memory="1GB",
            interface="lo",
            job_extra_directives=["--exclusive"],
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
        )
        with cluster, cluster.get_client() as client:
            cluster.scale(jobs=2)
            client.wait_for_workers(2, timeout=TIMEOUT_S)
            nodes = client.run(os.getenv, "SLURMD_NODENAME")
            self.assertEqual(sorted(nodes.values()), ["fake-1", "fake-2"])
            first, second = nodes
            square = client.submit(pow, 7, 2, workers=[first])
            self.assertEqual(client.submit(str, square, workers=[second]).result(), "49")
