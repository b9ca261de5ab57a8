//! Jobs from submission to their end.

use std::{collections::BTreeMap, fs, process::Command};

use nix::sys::signal::Signal;
use remuda_harness::{Image, Process, assert_has, proxy::Fault, until};
use serde_json::{Value, json};

use crate::{cluster, gate};

#[test]
fn a_gpu_job_runs_and_its_output_and_code_come_back() {
    let cluster = cluster(&[2]);
    let script = "echo $REMUDA_JOB_ID $REMUDA_ROLE $REMUDA_TASK_INDEX $REMUDA_ATTEMPT $REMUDA_NODE \
                  $REMUDA_GPUS; echo oops >&2; exit 7";
    let outcome = cluster.alice.run("--gpus h100:2 --name first", script);
    assert_eq!(outcome.stdout, "1 main 0 1 a GPU-a0,GPU-a1\n");
    assert_eq!(outcome.fails_with(7), "oops\n");

    let job = cluster.alice.show("1");
    let expected = json!({
        "id": 1, "name": "first", "user": "alice", "class": "default", "state": "failed",
        "reason": "exited with code 7", "exit_code": 7, "ending_owner": "job",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(job[key], *value);
    }
    let expected = json!({
        "role": "main", "index": 0, "state": "failed", "attempt": 1, "node": "a",
        "gpus": ["GPU-a0", "GPU-a1"],
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(job["tasks"][0][key], *value);
    }
    assert_has!(cluster.alice.call(&["wait", "1"]).fails_with(7), "exited with code 7");
    assert_eq!(cluster.alice.json(&["jobs"]), json!([]));
    assert_has!(cluster.alice.call(&["jobs", "--finished"]).ok(), "first  alice  default  failed");
    until("the job's container is removed", || cluster.sandbox.containers().is_empty());
}

/// Docker's own events show when each container ran, and the agents' requests to Docker show its GPU.
#[test]
fn twelve_jobs_share_four_gpus_and_never_overlap() {
    let cluster = cluster(&[2, 2]);
    let label = format!(
        "label=remuda.cluster={}",
        cluster.alice.json(&["status"])["cluster"].as_str().unwrap()
    );
    let mut watch = Command::new("docker");
    watch.args([
        "events",
        "--since=1",
        "--filter=event=start",
        "--filter=event=die",
        "--filter",
        &label,
    ]);
    watch.arg(r#"--format={{.Action}} {{index .Actor.Attributes "remuda.attempt"}}"#);
    let events = Process::spawn(&mut watch, &cluster.sandbox.directory("outputs"), "events");

    let script = format!("mkdir $REMUDA_GPUS && {} && sleep 0.2 && rmdir $REMUDA_GPUS", gate("go"));
    let jobs: Vec<String> = (0..12).map(|_| cluster.alice.submit("--gpus 1", &script)).collect();
    until("four jobs run at once", || cluster.alice.json(&["status"])["jobs"]["running"] == 4);
    assert_eq!(cluster.alice.json(&["gpus", "--free"]), json!([]));
    cluster.open_gate("go");
    let ids: Vec<&str> = jobs.iter().map(String::as_str).collect();
    cluster.alice.call(&[&["wait"], &ids[..]].concat()).ok();

    let gpu_of = |create: &Value| {
        let labels = &create["Labels"];
        let devices = &create["HostConfig"]["Devices"];
        let gpu = format!("{} {}", labels["remuda.node"], devices[1]["PathOnHost"]);
        (labels["remuda.attempt"].as_str().unwrap().to_owned(), gpu)
    };
    let gpus: BTreeMap<String, String> = cluster.docker.creates().iter().map(gpu_of).collect();
    until("Docker has reported each start and each end", || events.stdout().lines().count() == 24);
    let mut in_use = BTreeMap::new();
    for (action, attempt) in events.stdout().lines().map(|line| line.split_once(' ').unwrap()) {
        let was_in_use = in_use.insert(&gpus[attempt], action == "start").unwrap_or(false);
        assert_eq!(was_in_use, action == "die", "{action} of {attempt} on {}", gpus[attempt]);
    }
    assert_eq!(gpus.len(), 12);
    assert_eq!(in_use.len(), 4);
}

#[test]
fn staggered_jobs_wait_for_the_gpus_that_others_hold() {
    let cluster = cluster(&[4]);
    let first = cluster.alice.submit("--gpus 2", &gate("one"));
    cluster.alice.until_job(&first, "state", "running");
    let second = cluster.alice.submit("--gpus 2", &gate("two"));
    let mut wide = cluster.alice.script("run", "--gpus 4", "echo $REMUDA_GPUS");
    wide.until_output("waiting for room: a has 0 GPUs free, of 4 wanted");
    assert_eq!(cluster.alice.show(&second)["tasks"][0]["gpus"], json!(["GPU-a2", "GPU-a3"]));

    cluster.open_gate("one");
    wide.until_output("a has 2 GPUs free");
    cluster.open_gate("two");
    assert_eq!(wide.finish().ok(), "GPU-a0,GPU-a1,GPU-a2,GPU-a3\n");
}

#[test]
fn cancelling_in_every_state_frees_everything() {
    let cluster = cluster(&[3]);
    let alice = &cluster.alice;
    alice.run("--gpus 1", "true").ok();
    let running = alice.submit("--gpus 1", "sleep 1000");
    alice.until_job(&running, "state", "running");
    let _stalled = cluster.docker.feed_pull();
    let starting = alice.submit(&format!("--gpus 1 --image {}", Image::unused_name()), "true");
    alice.until_job(&starting, "reason", "pulling");
    let pending = alice.submit("--gpus 3", "true");

    for _ in 0..2 {
        let printed = cluster.admin.call(&["cancel", &pending, &starting, &running, "1"]);
        assert_has!(printed.stderr, "job 1 had already succeeded");
        printed.ok();
    }
    for (job, code) in [(&pending, 130), (&starting, 130), (&running, 143)] {
        assert_has!(alice.call(&["wait", job]).fails_with(code), "was cancelled by root");
    }
    let node = &alice.json(&["nodes"])[0];
    assert_eq!(node["gpus_free"], 3);
    assert_eq!(node["cpus_free"], node["cpus_total"]);
    assert_eq!(node["memory_free_bytes"], node["memory_total_bytes"]);
    until("no container is left", || cluster.sandbox.containers().is_empty());
}

#[test]
fn ctrl_c_cancels_and_a_wrapped_program_still_gets_its_grace() {
    let cluster = cluster(&[0]);
    let inner =
        format!("trap '{}; echo saved; exit 0' TERM; echo up; sleep 1000 & wait", gate("disk"));
    fs::write(cluster.shared("train.sh"), inner).unwrap();
    let mut run = cluster.alice.script("run", "--grace 15m", "sh train.sh; echo unreachable");
    run.until_output("up");
    run.signal(Signal::SIGINT);
    cluster.alice.until_job("1", "reason", "stopping: cancelled by alice");
    cluster.open_gate("disk");
    let outcome = run.finish();
    assert_eq!(outcome.stdout, "up\nsaved\n");
    assert_has!(outcome.fails_with(143), "job 1 was cancelled by alice");
}

#[test]
fn cancel_with_kill_allows_no_grace_even_where_it_has_begun() {
    let cluster = cluster(&[0]);
    let ignores_sigterm = "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done";
    for (id, output) in [("1", "up\n"), ("2", "up\nasked\n")] {
        let mut run = cluster.alice.script("run", "--grace 15m", ignores_sigterm);
        run.until_output("up");
        if output.contains("asked") {
            cluster.alice.call(&["cancel", id]).ok();
            run.until_output("asked");
        }
        cluster.alice.call(&["cancel", "--kill", id]).ok();
        let outcome = run.finish();
        assert_eq!(outcome.stdout, output);
        assert_has!(outcome.fails_with(137), "was cancelled by alice");
    }
}

#[test]
fn a_finished_job_says_truthfully_why_it_ended() {
    let cluster = cluster(&[0]);
    let missing = format!("--image {}", Image::unused_name());
    cluster.docker.inject("/images/create", Fault::error(404, "manifest unknown"));
    for (flags, script, code, reason, owner) in [
        ("", "kill -9 $$", 137, "killed by signal 9", "job"),
        ("", "trap 'kill 0' EXIT; trap 'exit 5' TERM", 5, "exited with code 5", "job"),
        ("--memory 32M", "tail /dev/zero", 137, "out of memory (limit 32 MiB)", "limit"),
        ("--time 2s", "trap 'exit 0' TERM; sleep 1000 & wait", 124, "time limit of 2s", "limit"),
        ("--time 2s --grace 1s", "trap '' TERM; sleep 1000", 137, "time limit of 2s", "limit"),
        (
            "--memory 32M",
            "tail /dev/zero; sleep 1; exit 7",
            7,
            "code 7, after one of its processes ran out",
            "limit",
        ),
        ("--workdir /nope", "true", 125, "could not start: cannot enter /nope", "job"),
        ("--mount .:/etc/hosts", "true", 125, "could not start: cannot mount at", "job"),
        (&missing, "true", 125, "image missing: 127.0.0.1:1/remuda-test", "job"),
        ("--mount nowhere:/data", "true", 125, "could not start: cannot mount", "job"),
    ] {
        let id = cluster.alice.submit(flags, script);
        assert_has!(cluster.alice.call(&["wait", &id]).fails_with(code), reason);
        let job = cluster.alice.show(&id);
        assert_eq!(job["state"], "failed");
        assert_eq!(job["ending_owner"], owner);
        assert_eq!(job["tasks"][0]["attempt"], 1);
    }
    assert_has!(
        cluster.alice.call(&["run", "--", "pyhton"]).fails_with(127),
        "pyhton: command not found"
    );
}

#[test]
fn a_job_that_is_stopped_from_outside_has_not_succeeded() {
    let cluster = cluster(&[0]);
    let job = cluster
        .alice
        .submit("--on-node-loss fail", "trap 'exit 0' TERM; echo up; sleep 1000 & wait");
    cluster.alice.until_log(&job, "up");
    remuda_harness::docker(&["stop", &cluster.sandbox.containers()[0]]);
    assert_has!(cluster.alice.call(&["wait", &job]).fails_with(125), "from outside remuda");
}
