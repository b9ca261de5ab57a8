"""A node whose GPUs come from the stand-in NVML, with no CUDA and no container toolkit."""

import json

from cluster import (
    GPUS,
    IMAGE,
    expect_equal,
    expect_in,
    import_image,
    node,
    query,
    run_job,
    wait_until,
)
from machine import Machine


def check_node_test_only_warns_without_cuda(guest: Machine) -> None:
    results = json.loads(guest.output("remuda node test --json", "admin"))
    outcomes = sorted((result["uuid"], result["outcome"]) for result in results)
    expect_equal(outcomes, [(uuid, "not_run") for uuid in GPUS])
    for result in results:
        expect_in("libcuda", result["detail"])
    expect_equal(node(guest)["gpus_free"], len(GPUS))


def check_doctor_only_warns_without_cuda(guest: Machine) -> None:
    findings = json.loads(guest.output("sudo remuda doctor --json", "admin"))
    verdicts = {finding["verdict"] for finding in findings if "libcuda" in finding["detail"]}
    expect_equal(verdicts, {"warning"})
    expect_equal(node(guest)["gpus_free"], len(GPUS))


def check_an_image_gets_no_gpu_without_the_toolkit(guest: Machine) -> None:
    import_image(guest)
    job = guest.output(f"remuda submit --wait-for-nodes --gpus 1 --image {IMAGE} -- x", "alice")
    wait_until("the job is told why", lambda: "toolkit" in guest.output(f"remuda why {job}"))
    run_job(guest, "true", "--gpus 2")
    shown = query(guest, f"show {job}")
    expect_equal([task["attempt"] for task in shown["tasks"]], [0])
    after = node(guest)
    expect_equal((after["state"], after["back_off_until"]), ("ready", None))
    guest.output(f"remuda cancel {job}", "alice")
