"""A node whose GPUs come from the stand-in NVML, and which has no container toolkit."""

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
    stand_in_cuda,
    submit_job,
    wait_for_log,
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


def check_node_test_runs_its_container_under_the_agents_unit(guest: Machine) -> None:
    with stand_in_cuda(guest):
        results = json.loads(guest.output("remuda node test --json", "admin"))
    expect_equal([result["outcome"] for result in results], ["passed"] * len(GPUS))


def check_a_fraction_gets_the_drivers_limit_on_its_cgroup(guest: Machine) -> None:
    expect_equal([gpu["has_hard_limit"] for gpu in query(guest, "gpus")], [True] * len(GPUS))
    # The stand-in records each limit in this file, and the job sees the node's /etc.
    limits = "/etc/stand-in-gpus.json.limits"
    guest.output(f"install -m 644 /dev/null {limits}")
    job = submit_job(guest, f"cat {limits}; exec sleep 601", "--gpus 0.5")
    wait_for_log(guest, job, "cgroup")
    limit = json.loads(guest.output(f"remuda logs {job}"))

    cgroup = guest.output("cut -d: -f3 /proc/$(pgrep --full '^sleep 601')/cgroup")
    [gpu] = query(guest, f"show {job}")["tasks"][0]["gpus"]
    expect_equal(limit, {"gpu": gpu, "cgroup": f"/sys/fs/cgroup{cgroup}", "hard": 40 << 30})
    guest.output(f"remuda cancel --kill {job}")
