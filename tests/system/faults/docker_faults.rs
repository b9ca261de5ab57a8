//! A Docker that fails, gives wrong answers, or stalls.

use std::{fs, time::Duration};

use remuda_harness::{Cluster, Image, Setup, assert_has, docker, proxy::Fault, until};
use serde_json::json;

use crate::{cluster, cluster_with, gate};

fn runs_exactly_once(cluster: &Cluster) {
    let job = cluster.alice.submit("", "echo ran >> runs; echo log");
    assert_eq!(cluster.alice.call(&["logs", "-f", &job]).ok(), "log\n");
    assert_eq!(cluster.alice.show(&job)["state"], "succeeded");
    assert_eq!(cluster.docker.faults_left(), 0, "the fault was injected");
    until("no container is left", || cluster.sandbox.containers().is_empty());
    assert_eq!(fs::read_to_string(cluster.shared("runs")).unwrap(), "ran\n");
    fs::remove_file(cluster.shared("runs")).unwrap();
}

#[test]
fn a_name_that_is_taken_does_not_block_a_start() {
    let cluster = cluster(&[0]);
    for fault in [Fault::Deny(409), Fault::error(409, "Conflict. The name is already in use")] {
        cluster.docker.inject("/containers/create", fault);
        runs_exactly_once(&cluster);
    }
}

#[test]
fn a_job_runs_once_if_a_call_succeeds_but_reports_an_error() {
    let cluster = cluster(&[0]);
    for path in ["/start", "/containers/create", "/wait"] {
        cluster.docker.inject(path, Fault::Deny(500));
        if path == "/wait" {
            let job = cluster.alice.submit("", &gate("go"));
            until("the wait has failed", || cluster.docker.faults_left() == 0);
            cluster.open_gate("go");
            cluster.alice.call(&["wait", &job]).ok();
        }
        runs_exactly_once(&cluster);
    }
}

#[test]
fn only_this_nodes_own_stray_containers_are_removed() {
    let image = Image::with_shell(&[]);
    let mut cluster = cluster(&[0]);
    let cluster_id = cluster.alice.json(&["status"])["cluster"].as_str().unwrap().to_owned();
    let volume = format!("--volume={}:/shared", cluster.shared("").display());
    let stray = |cluster: &str, node: &str| {
        let name = format!("remuda-{cluster}-{node}-99-0-1");
        let labels = [
            ("cluster", cluster),
            ("node", node),
            ("attempt", "99-0-1"),
            ("gpus", ""),
            ("gpu-share", "1"),
            ("grace", "0s"),
            ("incarnation", "1"),
        ];
        let labels = labels.map(|(key, value)| format!("--label=remuda.{key}={value}"));
        let labels: Vec<&str> = labels.iter().map(String::as_str).collect();
        docker(
            &[&["run", "-di", "--name", &name, &volume], &labels[..], &[&image.name, "cat"]]
                .concat(),
        );
        name
    };
    cluster.kill_agent("a");
    let ours = stray(&cluster_id, "a");
    let others = [stray(&cluster_id, "b"), stray(&format!("x{cluster_id}"), "a")];
    cluster.start_agent("a");
    until("the stray is gone", || !cluster.sandbox.containers().contains(&ours));
    for name in others {
        assert_eq!(docker(&["inspect", "--format={{.State.Running}}", &name]), "true\n");
    }
}

#[test]
fn with_docker_down_a_job_waits_and_is_told_why() {
    let mut cluster = cluster(&[0]);
    cluster.docker.close();
    let mut run = cluster.alice.script("run", "", "echo at last");
    run.until_output("a cannot start jobs: Docker does not answer at");
    cluster.docker.open();
    assert_eq!(run.finish().ok(), "at last\n");
}

#[test]
fn a_job_is_told_why_it_waits_if_docker_goes_down_during_the_agents_first_listing() {
    let mut cluster = cluster(&[0]);
    cluster.kill_agent("a");
    cluster.docker.inject("/containers/json", Fault::Hang);
    cluster.start_agent("a");
    until("the listing is under way", || cluster.docker.faults_left() == 0);
    let mut run = cluster.alice.script("run", "", "echo at last");
    run.until_output("waiting for Docker");
    cluster.docker.close();
    run.until_output("a cannot start jobs: Docker does not answer at");
    cluster.docker.open();
    assert_eq!(run.finish().ok(), "at last\n");
}

#[test]
fn a_late_start_by_docker_runs_nothing_once_its_task_has_been_requeued() {
    let mut cluster = cluster(&[0]);
    cluster.docker.inject("/start", Fault::Hang);
    let mut run = cluster.alice.script("run", "", "echo $REMUDA_ATTEMPT >> runs");
    until("the start is under way", || cluster.docker.faults_left() == 0);
    cluster.docker.close();
    run.until_output("a cannot start jobs: Docker does not answer at");
    let [late] = <[_; 1]>::try_from(cluster.sandbox.containers()).unwrap();
    docker(&["start", &late]);
    docker(&["wait", &late]);
    cluster.docker.open();
    run.finish().ok();
    assert_eq!(fs::read_to_string(cluster.shared("runs")).unwrap(), "2\n");
}

#[test]
fn a_pull_can_fail_after_docker_has_answered_200() {
    let cluster = cluster(&[0]);
    let error = json!({ "errorDetail": { "message": "bad checksum" }, "error": "bad checksum" });
    for (last_frame, cause) in
        [(error, "bad checksum"), (json!({ "status": "Done" }), "Docker still lacks it")]
    {
        cluster.docker.feed_pull().try_send(last_frame).unwrap();
        let stderr =
            cluster.alice.run(&format!("--image {}", Image::unused_name()), "true").fails_with(125);
        assert_has!(stderr, "image missing");
        assert_has!(stderr, cause);
    }
    assert!(cluster.docker.creates().is_empty());
}

#[test]
fn a_pull_may_be_slow_but_may_not_stall() {
    let source = Image::with_shell(&[]);
    let wanted = Image::unused_name();
    let cluster =
        cluster_with(Setup { agent_limits: "pull_stall = '3s'", ..Setup::with_gpus(&[0]) });
    let _stalled = cluster.docker.feed_pull();
    let slow = cluster.docker.feed_pull();
    let mut run = cluster.alice.script("run", &format!("--image {wanted}"), "echo $REMUDA_ATTEMPT");
    run.until_output("the pull stalled for 3s");
    until("the second pull has begun", || cluster.docker.faults_left() == 0);

    // Together these frames take twice as long as `pull_stall`, but each shows progress.
    for gib in 1..=12u64 {
        let detail = json!({ "current": gib << 30, "total": 12u64 << 30 });
        slow.blocking_send(
            json!({ "status": "Downloading", "id": "layer", "progressDetail": detail }),
        )
        .unwrap();
        std::thread::sleep(Duration::from_millis(500));
    }
    cluster.alice.until_job("1", "reason", " GiB of 12 GiB) on a");
    docker(&["tag", &source.name, &wanted]);
    let _pulled = Image { name: wanted };
    drop(slow);
    assert_eq!(run.finish().ok(), "2\n");
}

#[test]
fn locked_memory_is_unlimited_or_the_node_warns() {
    let cluster = cluster(&[0]);
    cluster.docker.keep_memlock();
    let limit = cluster.alice.run("", "ulimit -l").ok();
    let ulimit = cluster.docker.creates()[0]["HostConfig"]["Ulimits"][0].take();
    assert_eq!(ulimit, json!({ "Name": "memlock", "Soft": -1, "Hard": -1 }));
    if limit == "unlimited\n" {
        assert_eq!(cluster.alice.json(&["nodes"])[0]["warnings"], json!([]));
        cluster.docker.inject(
            "/start",
            Fault::error(400, "error setting rlimit type 8: operation not permitted"),
        );
        runs_exactly_once(&cluster);
    }
    cluster.alice.until_node("warnings", "Docker refuses unlimited locked memory");
}

#[test]
fn odd_statistics_never_fail_a_job() {
    let cluster = cluster(&[0]);
    let job = cluster.alice.submit("", &gate("go"));
    let mut usage = crate::interfaces::nats::Monitor::new(&cluster, "remuda.metrics.node.a");
    for odd in [
        json!({}),
        json!({ "memory_stats": "soon" }),
        json!({ "new": 1, "memory_stats": { "usage": 4242, "new": [] } }),
    ] {
        cluster.docker.inject("/stats", Fault::Answer(200, odd));
    }
    usage.until(|message| message["attempts"][0]["memory_used_bytes"] == 4242);
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &job]).ok();
}

#[test]
fn a_pull_that_runs_out_of_space_moves_to_another_node() {
    let cluster = cluster(&[0, 0]);
    let full = json!({ "errorDetail": { "message": "write /var/lib/docker/tmp/layer: no space left on device" } });
    cluster.docker.feed_pull().blocking_send(full).unwrap();
    let second_pull = cluster.docker.feed_pull();
    let job = cluster.alice.submit(&format!("--image {}", Image::unused_name()), "true");
    let task = cluster.alice.until_job(&job, "tasks", "\"attempt\":2")["tasks"][0].take();
    let full_node = if task["node"] == "a" { "b" } else { "a" };
    assert_has!(cluster.alice.call(&["events", "--node", full_node]).ok(), "no space left");
    cluster.alice.run(&format!("--hosts {full_node}"), "true").ok();
    drop(second_pull);
}

#[test]
fn a_pull_is_stopped_when_its_disk_reaches_the_reserve() {
    let agent_limits = "least_free_for_pulls = '1M'";
    let cluster = cluster_with(Setup { agent_limits, ..Setup::with_gpus(&[0]) });
    let disk = cluster.sandbox.small_disk("images", "10m");
    cluster.docker.inject("/info", Fault::Answer(200, json!({ "DockerRootDir": disk })));
    let pull = cluster.docker.feed_pull();
    cluster.alice.submit(&format!("--image {}", Image::unused_name()), "true");
    pull.blocking_send(json!({ "id": "layer", "status": "Downloading" })).unwrap();
    until("the pull has begun", || pull.capacity() == pull.max_capacity());
    fs::write(disk.join("layer"), vec![1; 9 << 20]).unwrap();
    until("the node stops the pull", || {
        cluster.alice.call(&["events"]).ok().contains("has reached its reserve of 2 MiB")
    });
}

#[test]
fn no_pull_begins_on_a_disk_that_is_too_full() {
    let cluster = cluster(&[0]);
    let disk = cluster.sandbox.small_disk("images", "1m");
    cluster.docker.inject("/info", Fault::Answer(200, json!({ "DockerRootDir": disk })));
    let _pull = cluster.docker.feed_pull();
    cluster.alice.submit(&format!("--image {}", Image::unused_name()), "true");
    until("the node refuses the pull", || {
        cluster.alice.call(&["events"]).ok().contains("too full for a pull")
    });
}
