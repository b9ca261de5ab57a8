//! Nodes that stop sending heartbeats, and each choice of `--on-node-loss`.

use std::time::Duration;

use nix::sys::signal::Signal;
use remuda_harness::{Cluster, Setup, Site, assert_has, docker, until};

use crate::{SMALL, cluster, cluster_with, gate, sandbox};

pub fn cluster_with_short_timeouts(gpus: &[u32]) -> Cluster {
    cluster_with(Setup {
        coordinator_limits: "suspect_after = '4s'\nlost_after = '6s'",
        ..Setup::with_gpus(gpus)
    })
}

#[test]
fn a_job_set_to_fail_on_node_loss_fails_and_is_stopped_when_its_node_returns() {
    let mut cluster = cluster_with_short_timeouts(&[1]);
    let job = cluster.alice.submit(
        "--gpus 1 --on-node-loss fail",
        "mkdir held; trap 'rmdir held; exit' TERM; echo up; sleep 1000 & wait",
    );
    until("its log is stored", || crate::jobs::logs::stored_bytes(&cluster) > 0);
    cluster.kill_agent("a");
    assert_has!(
        cluster.alice.call(&["wait", &job]).fails_with(125),
        "node lost: a stopped answering"
    );
    let log = cluster.alice.call(&["logs", &job]);
    assert_has!(log.stderr, "a is lost, so the end of this log may be missing");
    assert_eq!(log.ok(), "up\n");

    let next = cluster.alice.submit("--gpus 1", "mkdir held");
    cluster.start_agent("a");
    cluster.alice.call(&["wait", &next]).ok();
    assert_eq!(cluster.alice.call(&["logs", &job]).ok(), "up\n");
}

#[test]
fn a_minute_with_no_network_costs_a_job_nothing() {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    let token = site.init("head", &["--group", "lab"]);
    site.host("gpu01").set_up(&["join", &token]);
    site.until_ready("head", 1);
    let alice = site.user_on("head", "alice");
    let mut attached = alice.script(
        "run",
        &format!("{SMALL} --gpus 1"),
        &format!("echo one; {}; echo two", gate("go")),
    );
    attached.until_output("one");
    site.hosts["gpu01"].cut_off_from(&[site.hosts["head"].address.clone()]);
    // A minute makes the node suspect, but not lost.
    std::thread::sleep(Duration::from_secs(60));
    assert_has!(alice.until_node("state", "suspect")["reason"], "gpu01");
    site.hosts["gpu01"].cut_off_from(&[]);
    alice.write("go", "");
    assert_eq!(attached.finish().ok(), "one\ntwo\n");
    assert_eq!(alice.show("1")["tasks"][0]["attempt"], 1);
    alice.run(&format!("{SMALL} --gpus 1"), "true").ok();
}

#[test]
fn a_frozen_agent_rejoins_and_stops_only_what_was_superseded() {
    let cluster = cluster_with_short_timeouts(&[2, 0]);
    cluster.admin.call(&["drain", "b"]).ok();
    let script = format!("echo up $REMUDA_ATTEMPT; {}", gate("go"));
    let [moves, waits] = ["", "--on-node-loss wait"].map(|choice| {
        let job = cluster.alice.submit(&format!("{SMALL} {choice}"), &script);
        cluster.alice.until_log(&job, "up 1");
        job
    });
    cluster.admin.call(&["resume", "b"]).ok();
    cluster.agents["a"].signal(Signal::SIGSTOP);
    cluster.alice.until_job(&waits, "reason", "a is lost, and the job waits");
    until("it runs elsewhere", || cluster.alice.call(&["logs", &moves]).stdout.contains("up 2"));

    cluster.agents["a"].signal(Signal::SIGCONT);
    until("the first attempt is removed", || {
        let first = format!("-{moves}-0-1");
        cluster.sandbox.containers().iter().all(|name| !name.ends_with(&first))
    });
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &moves, &waits]).ok();
    let attempt = |job| cluster.alice.show(job)["tasks"][0]["attempt"].take();
    assert_eq!([attempt(&moves), attempt(&waits)], [2, 1]);
    cluster.alice.until_node("state", "ready");
}

#[test]
fn a_node_that_has_rebooted_is_not_waited_for() {
    let mut cluster = cluster(&[1]);
    let job = cluster
        .alice
        .submit("--gpus 1 --on-node-loss wait", "echo up; [ $REMUDA_ATTEMPT = 2 ] || sleep 1000");
    cluster.alice.until_log(&job, "up");
    cluster.kill_agent("a");
    docker(&["kill", &cluster.sandbox.containers()[0]]);
    cluster.start_agent("a");
    // `lost_after` is longer than this call may take, so the job cannot have waited for it.
    cluster.alice.call(&["wait", &job]).ok();
}

#[test]
fn when_every_node_falls_silent_requeueing_pauses_until_an_operator_says_otherwise() {
    let mut cluster = cluster_with_short_timeouts(&[0, 0, 0]);
    let job = cluster.alice.submit("", "echo up; [ $REMUDA_ATTEMPT = 2 ] || sleep 1000");
    cluster.alice.until_log(&job, "up");
    let node = cluster.alice.show(&job)["tasks"][0]["node"].as_str().unwrap().to_owned();
    assert_has!(cluster.admin.call(&["node", "lost", &node]).fails_with(2), "is not silent");
    for name in ["a", "b", "c"] {
        cluster.kill_agent(name);
    }
    cluster.alice.until_job(&job, "reason", "requeueing is paused");
    assert_has!(cluster.admin.call(&["status"]).ok(), "3 of 3 nodes are silent");
    let metrics = format!("http://{}/metrics", cluster.rest_address());
    assert_has!(cluster.fetch("GET", &metrics, &[], None).unwrap().1, "remuda_requeueing_paused 1");
    cluster.admin.call(&["node", "lost", &node]).ok();
    cluster.start_agent(if node == "a" { "b" } else { "a" });
    cluster.alice.call(&["wait", &job]).ok();
}
