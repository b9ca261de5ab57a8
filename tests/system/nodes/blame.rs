//! A failed start is blamed on the job or on the node, and one user's job never costs others a node.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use remuda_harness::{AgentSetup, Cluster, Image, Setup, assert_has, proxy::Fault, until};
use serde_json::json;
use stand_in_nvml::Script;

use crate::{
    SMALL, cluster, cluster_with,
    nodes::disks::{BOB, serve_nfs},
    sandbox,
};

const NO_TOOLKIT: &str = r#"could not select device driver "nvidia" with capabilities: [[gpu]]"#;

#[track_caller]
fn assert_no_node_is_blamed(cluster: &Cluster) {
    for node in cluster.alice.json(&["nodes"]).as_array().unwrap() {
        assert_eq!(node["state"], "ready", "{node}");
        assert!(node["score"].as_f64() > Some(-1.0), "{node}");
    }
    assert!(!cluster.alice.call(&["events"]).ok().contains("faulty"));
}

#[test]
fn an_unknown_start_error_is_the_jobs_fault_if_a_known_good_container_starts() {
    let cluster = cluster(&[1]);
    let image = Image::with_shell(&[]);
    cluster.docker.refuse_image(&image.name, "something that nobody has seen");
    let stderr = cluster.alice.run(&format!("--image {}", image.name), "true").fails_with(125);
    assert_has!(stderr, "something that nobody has seen");
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn an_unknown_start_error_is_the_nodes_fault_if_a_known_good_container_fails_too() {
    let cluster = cluster(&[1, 1]);
    cluster.docker.break_next_start("cannot make a cgroup");
    let second_attempt = cluster.alice.run("--gpus 1", "echo $REMUDA_ATTEMPT $REMUDA_NODE").ok();
    let (position, blamed) = if second_attempt == "2 a\n" { (1, "b") } else { (0, "a") };
    assert!(
        cluster.alice.json(&["nodes"])[position]["score"].as_f64() < Some(-2.0),
        "{second_attempt}"
    );
    assert_has!(cluster.alice.call(&["events", "--node", blamed]).ok(), "cannot make a cgroup");
}

#[test]
fn a_node_without_the_toolkit_gets_only_the_jobs_that_need_none() {
    let cluster = cluster(&[1]);
    let image = Image::with_shell(&[]);
    let with_image = format!("--gpus 1 --image {}", image.name);
    cluster.docker.refuse_gpus("nvidia", NO_TOOLKIT);
    let job = cluster.alice.submit(&with_image, "true");
    cluster.alice.until_job(&job, "reason", "has no working NVIDIA container toolkit");
    assert_has!(cluster.alice.call(&["nodes"]).ok(), "no GPUs for images");
    cluster.alice.run("--gpus 1", "true").ok();
    cluster.alice.run(&format!("--image {}", image.name), "true").ok();
    assert_no_node_is_blamed(&cluster);

    cluster.docker.give_gpus_again();
    cluster.admin.call(&["node", "test"]).ok();
    cluster.alice.call(&["wait", &job]).ok();
}

#[test]
fn one_gpu_that_the_toolkit_fails_with_does_not_keep_images_off_the_others() {
    let cluster = cluster(&[2]);
    let image = Image::with_shell(&[]);
    cluster.alice.until_node("has_toolkit", "true");
    cluster.docker.refuse_gpu("GPU-a0", "nvidia-container-cli: device error: unknown device");
    let flags = format!("--gpus 1 --image {}", image.name);
    assert_eq!(cluster.alice.run(&flags, "echo $REMUDA_GPUS").ok(), "GPU-a1\n");
    cluster.alice.until_gpu(0, "reason", "the NVIDIA container toolkit fails with it");

    cluster.docker.give_gpus_again();
    cluster.admin.call(&["node", "test"]);
    cluster.alice.until_gpu(0, "state", "free");
}

#[test]
fn a_missing_toolkit_is_in_the_inventory_before_any_job_needs_it() {
    let cluster = cluster(&[1]);
    let image = Image::with_shell(&[]);
    cluster.alice.until_node("has_toolkit", "true");
    cluster.docker.refuse_gpus("nvidia", NO_TOOLKIT);
    cluster.sandbox.remove_toolkit();
    cluster.alice.until_node("has_toolkit", "false");
    let refused = cluster.alice.run(&format!("--gpus 1 --image {}", image.name), "true");
    assert_has!(refused.fails_with(2), "has no working NVIDIA container toolkit");
}

#[test]
fn a_stale_cdi_specification_falls_back_on_the_hook_and_names_the_remedy() {
    let cluster = cluster(&[1]);
    let image = Image::with_shell(&[]);
    cluster.alice.run("", "true").ok();
    cluster.docker.refuse_gpus("cdi", "failed to stat CDI host device /dev/nvidia-uvm");
    let cdi = json!({ "DiscoveredDevices": [{ "Source": "cdi", "ID": "nvidia.com/gpu=GPU-a0" }] });
    cluster.docker.inject("/info", Fault::Answer(200, cdi));
    let flags = format!("--gpus 1 --image {}", image.name);
    let printed = cluster.alice.run(&flags, "echo $REMUDA_ATTEMPT $NVIDIA_VISIBLE_DEVICES").ok();
    assert_eq!(printed, "1 GPU-a0\n");
    cluster.alice.until_node("warnings", "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml");
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn an_image_that_needs_a_newer_cuda_goes_to_a_node_that_has_it_or_fails_alone() {
    let newer = Script { cuda_version: Some(13_000), ..Script::with_gpus("b", 2) };
    let mut setup = Setup::with_gpus(&[1]);
    setup.agents.push(AgentSetup { name: "b", gpus: newer });
    let cluster = cluster_with(setup);
    assert_eq!(cluster.alice.json(&["nodes"])[0]["cuda_version"], "12.8");
    assert_eq!(cluster.alice.run("--gpus 1 --cuda 13", "echo $REMUDA_NODE").ok(), "b\n");

    let image = Image::with_shell(&["ENV NVIDIA_REQUIRE_CUDA=cuda>=13.0"]);
    let flags = format!("--gpus 1 --image {}", image.name);
    assert_eq!(cluster.alice.run(&flags, "echo $REMUDA_NODE").ok(), "b\n");
    let stderr = cluster.alice.run(&format!("{flags} --hosts a"), "true").fails_with(125);
    assert_has!(stderr, "its image needs CUDA 13.0");

    let refused_by_the_hook = Image::with_shell(&[]);
    let message = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.2, please update your driver";
    cluster.docker.refuse_image(&refused_by_the_hook.name, message);
    let flags = format!("--gpus 1 --image {}", refused_by_the_hook.name);
    assert_has!(cluster.alice.run(&flags, "true").fails_with(125), "its image needs CUDA 13.2");
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn a_pull_that_reports_no_new_bytes_has_stalled() {
    let cluster =
        cluster_with(Setup { agent_limits: "pull_stall = '2s'", ..Setup::with_gpus(&[0]) });
    let frames = cluster.docker.feed_pull();
    let detail = json!({ "current": 1 << 20, "total": 1 << 30 });
    let frame = json!({ "status": "Downloading", "id": "layer", "progressDetail": detail });
    thread::spawn(move || {
        while frames.blocking_send(frame.clone()).is_ok() {
            thread::sleep(Duration::from_millis(100));
        }
    });
    let mut run = cluster.alice.script("run", &format!("--image {}", Image::unused_name()), "true");
    run.until_output("the pull stalled for 2s");
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn a_job_whose_registry_is_down_is_tried_again() {
    let cluster = cluster(&[0]);
    let job = cluster.alice.submit(&format!("--image {}", Image::unused_name()), "true");
    cluster.alice.until_job(&job, "reason", "connection refused");
    cluster.alice.until_job(&job, "tasks", "\"attempt\":2");
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn a_long_pull_delays_no_other_start() {
    let cluster = cluster(&[0]);
    cluster.apply_policy("scores = { most_starts = 1 }");
    let _pull = cluster.docker.feed_pull();
    let pulling =
        cluster.alice.submit(&format!("{SMALL} --image {}", Image::unused_name()), "true");
    until("the pull has begun", || cluster.docker.faults_left() == 0);
    cluster.alice.run(SMALL, "true").ok();
    assert_has!(cluster.alice.show(&pulling)["reason"], "pulling");
}

#[test]
fn a_hung_home_directory_blocks_only_its_own_user() {
    let sandbox = sandbox();
    sandbox.directory("export/bob");
    let server = serve_nfs(&sandbox);
    let setup = Setup { agent_limits: "mount_deadline = '2s'", ..Setup::with_gpus(&[0]) };
    let cluster = Cluster::start(sandbox, setup);
    // Declared again so that it is dropped before the cluster, whose cleanup would hang on the mount.
    let server = server;
    let home = cluster.sandbox.path("nfs/bob").display().to_string();
    let add = ["user", "add", "bob", "--uid", &BOB.to_string(), "--home", &home];
    let bob = cluster.log_in("bob", &cluster.admin.call(&add).ok());

    server.signal(Signal::SIGSTOP);
    let job = bob.submit("", "true");
    bob.until_job(&job, "reason", &format!("the home directory {home} has not answered for 2s"));
    cluster.alice.run("", "true").ok();
    assert_no_node_is_blamed(&cluster);

    server.signal(Signal::SIGCONT);
    bob.call(&["wait", &job]).ok();
    assert_eq!(bob.show(&job)["retries"], 0);
}
