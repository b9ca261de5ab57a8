"""The checks. Each returns what it saw, or raises Failed or NotTested."""

from __future__ import annotations

import json
import re
import shutil
import sys
from typing import Any

from cluster import Cluster
from programs import KIT, Runner, last_line
from report import Failed, NotTested, require
from survey import PyTorch

HARDWARE_TESTS = str(KIT / "bin/tests/hardware")
HOLD_GPU_MEMORY = [sys.executable, "jobs/hold_gpu_memory.py"]
MIB = 1 << 20


def list_hardware_tests(runner: Runner) -> list[str]:
    listing = runner.output([HARDWARE_TESTS, "--list", "--ignored"])
    return re.findall(r"^(\S+): test$", listing, re.MULTILINE)


def hardware_test(runner: Runner, name: str) -> str:
    if not shutil.which("nvidia-smi"):
        raise NotTested("nvidia-smi is not on the PATH")
    outcome = runner.run([HARDWARE_TESTS, "--ignored", "--exact", name])
    if outcome.code != 0:
        panic = re.search(r"panicked at .*?(?=\nnote: |\n--- |\n\n)", outcome.stdout, re.DOTALL)
        raise Failed(panic[0] if panic else last_line(outcome.stdout + outcome.stderr))
    require("1 passed" in outcome.stdout, f"no test ran: {last_line(outcome.stdout)}")
    return "its assertions held"


def plain_job(cluster: Cluster) -> str:
    job = cluster.submit("", "sh", "-c", "echo job $REMUDA_JOB_ID")
    cluster.wait_for_success(job)
    printed = cluster.output("logs", job)
    require(printed == f"job {job}", f"the job printed {printed!r}")
    return "it ran in a container, and its log came back"


def node_test(cluster: Cluster, gpu_count: int) -> str:
    outcome = cluster.run("node", "test", "--json")
    require(outcome.stdout.strip(), f"it gave no results: {last_line(outcome.stderr)}")
    results = json.loads(outcome.stdout)
    details = "; ".join(f"GPU {it['gpu']} {it['outcome']}: {it['detail']}" for it in results)
    outcomes = {it["outcome"] for it in results}
    require(outcome.code == 0 and "failed" not in outcomes, details)
    require(len(results) >= gpu_count, f"it has results for {len(results)} of {gpu_count} GPUs")
    if outcomes != {"passed"}:
        raise NotTested(details)
    return details


def training_events(cluster: Cluster, job: str) -> dict[str, dict[str, Any]]:
    """What jobs/train.py has reported, by event."""
    lines = cluster.output("logs", job).splitlines()
    reports = [json.loads(line) for line in lines if line.startswith("{")]
    return {report["event"]: report for report in reports}


def preempted_training(cluster: Cluster, pytorch: PyTorch, has_gpus: bool) -> str:
    if pytorch.python is None:
        raise NotTested("this machine has no PyTorch on the PATH")
    if has_gpus:
        training_size = "--gpus 1"
        urgent_size = f"--gpus {cluster.count_free_gpus()}"
    else:
        training_size = "--cpus 1"
        urgent_size = "--exclusive"
    device = "cuda" if has_gpus and pytorch.has_cuda else "cpu"

    flags = f"{training_size} --opportunistic --checkpoint checkpoint"
    training = cluster.submit(flags, pytorch.python, "jobs/train.py", device)
    cluster.wait_for_log(training, '"training"')
    urgent = cluster.submit(urgent_size, "true")
    cluster.wait_for_success(urgent)
    preemptions = cluster.wait_for_success(training)["preemptions"]

    require(preemptions == 1, f"the job was preempted {preemptions} times")
    events = training_events(cluster, training)
    require({"saved", "resumed", "finished"} <= set(events), f"it reported only {list(events)}")
    saved = events["saved"]
    for key in ["step", "weights"]:
        resumed = events["resumed"][key]
        require(resumed == saved[key], f"it saved {key} {saved[key]} and resumed with {resumed}")
    losses = f"from {events['started']['loss']:.4f} to {events['finished']['loss']:.4f}"
    require(events["finished"]["loss"] < events["started"]["loss"] / 2, f"the loss went {losses}")
    seen = f"it resumed at step {saved['step']} with the weights that it saved; loss fell {losses}"
    if device == "cpu":
        raise NotTested(f"PyTorch has no GPU here. On the CPU, {seen}")
    return seen


def shared_gpu(cluster: Cluster) -> str:
    other_gpus = cluster.count_free_gpus() - 1
    if other_gpus:
        # This leaves one GPU for the two jobs.
        flags = f"--gpus {other_gpus} --cpus 0.1 --memory 128M"
        cluster.wait_for_log(cluster.submit(flags, "sh", "-c", "echo full; sleep 600"), "full")
    held_mib = {}
    for mib in [256, 1280]:
        job = cluster.submit("--gpus 0.5", *HOLD_GPU_MEMORY, str(mib))
        held_mib[job] = mib
    for job in held_mib:
        cluster.wait_for_log(job, "holding")
    gpus = {cluster.show(job)["tasks"][0]["gpus"][0] for job in held_mib}
    require(len(gpus) == 1, f"the jobs got different GPUs: {gpus}")

    charged_mib: dict[str, int] = {}

    def both_are_charged() -> bool:
        for task in cluster.query("top"):
            charged_mib[str(task["job"])] = (task["gpu_memory_used_bytes"] or 0) // MIB
        return all(charged_mib.get(job, 0) >= mib for job, mib in held_mib.items())

    cluster.runner.wait_until("`remuda top` charges each job what it holds", both_are_charged)
    small, large = held_mib
    seen = (
        f"they allocated {held_mib[small]} and {held_mib[large]} MiB of one GPU, "
        f"and were charged {charged_mib[small]} and {charged_mib[large]} MiB"
    )
    # Each job is also charged for its CUDA context, which is about the same size in both.
    contexts_mib = [charged_mib[job] - mib for job, mib in held_mib.items()]
    require(max(contexts_mib) - min(contexts_mib) < 128, seen)
    return seen


def over_its_share(cluster: Cluster) -> str:
    cluster.count_free_gpus()
    job = cluster.submit("--gpu-memory 1G", *HOLD_GPU_MEMORY, "3072")
    shown = cluster.wait_for_end(job)
    if shown["ending"]["kind"] == "over_gpu_memory":
        return f"the watchdog stopped it: {shown['reason']}"
    description = cluster.describe(job)
    require("cuMemAlloc_v2: out of GPU memory" in description, description)
    return "the driver refused it 3 GiB, with a share of 1 GiB"


def outside_process(cluster: Cluster, can_run_jobs: bool) -> str:
    runner = cluster.runner
    idle = [gpu["uuid"] for gpu in cluster.query("gpus") if not gpu["outsiders"]]
    if not idle:
        raise NotTested("remuda lists no idle GPU")

    def chosen_gpu() -> dict[str, Any]:
        return next(gpu for gpu in cluster.query("gpus") if gpu["uuid"] == idle[0])

    command = [*HOLD_GPU_MEMORY, "256"]
    with runner.background(
        "outsider", command, "holding", {"CUDA_VISIBLE_DEVICES": idle[0]}
    ) as pid:
        runner.wait_until("`remuda gpus` lists it", lambda: bool(chosen_gpu()["outsiders"]))
        gpu = chosen_gpu()
        listed = [process["pid"] for process in gpu["outsiders"]]
        require(listed == [pid], f"the process is {pid}, and `remuda gpus` lists {listed}")
        if not can_run_jobs:
            raise NotTested(
                f"remuda saw process {pid} on its GPU, but no job could ask for that GPU"
            )
        seen = f"GPU {gpu['index']} was {gpu['state']}: {gpu['reason']}"
        require(gpu["state"] == "unavailable", seen)

        free = sum(other["state"] == "free" for other in cluster.query("gpus"))
        job = cluster.submit(f"--gpus {free + 1}", "true")

        def is_decided() -> bool:
            shown = cluster.show(job)
            return bool(shown["waiting"] or shown["started_at"])

        runner.wait_until("the job starts or is told to wait", is_decided)
        require(cluster.show(job)["started_at"] is None, f"{seen}, and a job started on it")
    cluster.wait_for_success(job)
    return f"{seen}. A job waited for it, and ran when the process had ended"
