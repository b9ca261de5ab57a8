//! `remuda node test`, with the stand-in for CUDA in real containers.

use remuda_harness::{Cluster, Setup, Site, assert_has};
use serde_json::Value;
use stand_in_nvml::cuda::{OUT_OF_MEMORY, SYSTEM_NOT_READY, WRONG_RESULT};

use crate::{SMALL, cluster, cluster_with, gate, sandbox};

fn with_cuda(gpus: u32) -> Cluster {
    cluster_with(Setup { has_cuda: true, ..Setup::with_gpus(&[gpus]) })
}

fn column(rows: &Value, key: &str) -> Vec<String> {
    let rows = rows.as_array().unwrap().iter();
    rows.map(|row| row[key].as_str().unwrap().to_owned()).collect()
}

#[test]
fn only_a_definite_error_withholds_a_gpu_and_a_pass_returns_it() {
    let mut cluster = with_cuda(4);
    cluster.sandbox.script_cuda(&[
        ("GPU-a1", "cuInit", SYSTEM_NOT_READY),
        ("GPU-a2", WRONG_RESULT, 0),
        ("GPU-a3", "cuMemAlloc_v2", OUT_OF_MEMORY),
    ]);
    let tested = cluster.admin.call(&["node", "test", "--json"]);
    let results: Value = serde_json::from_str(&tested.stdout).unwrap();
    assert_eq!(column(&results, "outcome"), ["passed", "failed", "failed", "not_run"], "{results}");
    assert_has!(results[1]["remedy"], "Fabric Manager");
    assert_eq!(results[2]["detail"], "a kernel got 1 of 4194304 values wrong");
    assert_has!(tested.fails_with(1), "2 of 4 GPUs failed");

    cluster.kill_agent("a");
    cluster.start_agent("a");
    assert_has!(cluster.alice.until_gpu(1, "state", "unavailable")["reason"], "Fabric Manager");
    assert_eq!(cluster.alice.run("--gpus 2", "echo $REMUDA_GPUS").ok(), "GPU-a0,GPU-a3\n");

    cluster.sandbox.script_cuda(&[]);
    assert_has!(cluster.admin.call(&["node", "test", "a"]).ok(), "a:2  passed");
    cluster.alice.run("--gpus 4", "true").ok();
}

#[test]
fn a_gpu_that_is_in_use_is_not_tested() {
    let cluster = with_cuda(2);
    let job = cluster.alice.submit(&format!("--gpus 1 {SMALL}"), &gate("go"));
    cluster.alice.until_job(&job, "state", "running");
    let results = cluster.admin.json(&["node", "test"]);
    assert_eq!(
        column(&results, "detail"),
        ["it is in use by job 1", "a kernel filled 16 MiB correctly"]
    );
}

#[test]
fn a_test_that_cannot_run_withholds_nothing() {
    let mut cluster = cluster(&[1]);
    // On a machine with NVIDIA's driver, the job would find the real library, which lacks this GPU.
    let has_real_cuda = std::path::Path::new("/dev/nvidiactl").exists();
    if !has_real_cuda {
        let results = cluster.admin.json(&["node", "test"]);
        assert_eq!(column(&results, "detail"), ["a job here finds no libcuda.so.1"]);
        cluster.alice.run("--gpus 1", "true").ok();
    }
    assert_has!(cluster.alice.call(&["node", "test"]).fails_with(2), "operator");

    cluster.kill_agent("a");
    let results = cluster.admin.json(&["node", "test"]);
    assert_eq!(column(&results, "outcome"), ["not_run"]);
    assert_eq!(column(&results, "detail"), ["a is not answering"]);
}

#[test]
fn join_and_doctor_run_the_test_and_name_the_remedy() {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    site.sandbox.install_cuda();
    site.sandbox.script_cuda(&[("GPU-gpu010", "cuInit", SYSTEM_NOT_READY)]);
    let token = site.init("head", &[]);
    let joined = site.hosts["gpu01"].agent.call(&["join", &token]);
    assert_has!(joined.stderr, "install Fabric Manager");
    joined.ok();
    site.host("gpu01").start("agent");
    let admin = &site.hosts["head"].root;
    admin.until_gpu(0, "reason", "CUDA_ERROR_SYSTEM_NOT_READY (802)");
    let doctor = || site.hosts["gpu01"].agent.call(&["doctor"]);
    assert_has!(doctor().stdout, "install Fabric Manager");

    site.sandbox.script_cuda(&[]);
    assert_has!(doctor().stdout, "GPU 0: a kernel filled 16 MiB correctly");
    admin.until_gpu(0, "state", "free");
}
