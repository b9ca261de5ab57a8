//! Running work outlives remuda, and nothing that was acknowledged is lost.

use std::{
    fs,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, net::UnixDatagram},
    time::Duration,
};

use remuda_harness::{Cluster, Sandbox, Setup, assert_has, docker, proxy::Fault, until};
use serde_json::Value;

use crate::{cluster, cluster_with, gate, sandbox};

/// Causes an outage with `stop`, ends it with `start`, and checks three jobs. One runs throughout
/// with `remuda run` attached, one ends during the outage, and one is queued.
fn survives(stop: fn(&mut Cluster), start: fn(&mut Cluster)) {
    let mut cluster = cluster(&[2]);
    let script = format!(
        "echo $$ >> starts; echo before; {}; echo during; touch written; {}; echo after",
        gate("down"),
        gate("up")
    );
    let mut attached = cluster.alice.script("run", "--gpus 1", &script);
    attached.until_output("before");
    let ends = cluster.alice.submit(
        "--gpus 1",
        &format!("echo $$ >> starts; echo up; {}; echo end; exit 9", gate("down")),
    );
    cluster.alice.until_log(&ends, "up");
    let waits = cluster.alice.submit("--gpus 2", "echo $$ >> starts; echo queued");

    stop(&mut cluster);
    cluster.open_gate("down");
    let name =
        cluster.sandbox.containers().into_iter().find(|name| name.ends_with("-2-0-1")).unwrap();
    assert_eq!(docker(&["wait", &name]), "9\n");
    until("the first job has written", || cluster.shared("written").exists());
    start(&mut cluster);

    cluster.alice.call(&["wait", &ends]).fails_with(9);
    assert_eq!(cluster.alice.show("1")["state"], "running");
    cluster.open_gate("up");
    assert_eq!(attached.finish().ok(), "before\nduring\nafter\n");
    for (job, log) in
        [(&*waits, "queued\n"), (&ends, "up\nend\n"), ("1", "before\nduring\nafter\n")]
    {
        assert_eq!(cluster.alice.call(&["logs", "-f", job]).ok(), log);
    }
    assert_eq!(fs::read_to_string(cluster.shared("starts")).unwrap().lines().count(), 3);
    assert_eq!(cluster.docker.creates().len(), 3, "each job had one container");
}

#[test]
fn jobs_survive_kill_9_of_the_agent() {
    survives(|cluster| cluster.kill_agent("a"), |cluster| cluster.start_agent("a"));
}

#[test]
fn jobs_survive_kill_9_of_the_coordinator() {
    survives(|cluster| cluster.coordinator.kill(), Cluster::start_coordinator);
}

#[test]
fn jobs_survive_kill_9_of_nats() {
    survives(|cluster| cluster.nats.kill(), Cluster::start_nats);
}

#[test]
fn jobs_survive_kill_9_of_everything_at_once() {
    let stop = |cluster: &mut Cluster| {
        cluster.nats.kill();
        cluster.coordinator.kill();
        cluster.kill_agent("a");
    };
    survives(stop, |cluster| {
        cluster.start_agent("a");
        cluster.start_nats();
        cluster.start_coordinator();
    });
}

#[test]
fn jobs_survive_an_outage_of_dockers_socket() {
    let stop = |cluster: &mut Cluster| {
        cluster.docker.close();
        assert_has!(
            cluster.alice.until_node("state", "faulty")["reason"],
            "Docker does not answer at"
        );
    };
    survives(stop, |cluster| cluster.docker.open());
}

#[test]
fn a_container_pruned_while_the_agent_is_down_keeps_its_result_and_is_not_run_again() {
    let mut cluster = cluster(&[0]);
    let job = cluster.alice.submit("", &format!("echo up; {}; exit 4", gate("go")));
    cluster.alice.until_log(&job, "up");
    cluster.kill_agent("a");
    cluster.open_gate("go");
    let name = &cluster.sandbox.containers()[0];
    docker(&["wait", name]);
    docker(&["rm", name]);
    cluster.start_agent("a");
    cluster.alice.call(&["wait", &job]).fails_with(4);
    assert_eq!(cluster.alice.call(&["logs", &job]).ok(), "up\n");
}

#[test]
fn a_job_still_runs_if_the_agent_crashes_during_its_start() {
    let mut cluster = cluster(&[0]);
    for was_removed in [false, true] {
        cluster.docker.inject("/start", Fault::Hang);
        let job = cluster.alice.submit("", "echo ran");
        until("the start is under way", || cluster.docker.faults_left() == 0);
        cluster.kill_agent("a");
        if was_removed {
            let name =
                cluster.sandbox.containers().into_iter().find(|name| name.ends_with("-2-0-1"));
            docker(&["rm", &name.unwrap()]);
        }
        cluster.start_agent("a");
        assert_eq!(cluster.alice.call(&["logs", "-f", &job]).ok(), "ran\n");
    }
}

#[test]
fn every_job_runs_once_however_often_the_agent_is_killed() {
    let mut cluster = cluster(&[0]);
    cluster.docker.keep_memlock();
    let jobs: Vec<String> = (0..16)
        .map(|_| cluster.alice.submit("--cpus 0.4", "echo $REMUDA_JOB_ID >> runs"))
        .collect();
    // The pauses vary, so that the kills land at different steps of a start.
    for pause in (1..=16).map(|step| Duration::from_millis(step * 37)) {
        std::thread::sleep(pause);
        cluster.kill_agent("a");
        cluster.start_agent("a");
    }
    for job in &jobs {
        cluster.alice.call(&["wait", job]).ok();
    }
    assert_eq!(fs::read_to_string(cluster.shared("runs")).unwrap().lines().count(), 16);
}

pub fn stream_info(cluster: &Cluster, name: &str) -> async_nats::jetstream::stream::State {
    cluster.runtime.block_on(async {
        let client = cluster.nats_options("coordinator").connect(cluster.nats_url()).await.unwrap();
        async_nats::jetstream::new(client)
            .get_stream(name)
            .await
            .unwrap()
            .cached_info()
            .state
            .clone()
    })
}

fn states(cluster: &Cluster) -> Vec<(Value, Value)> {
    let jobs = cluster.alice.json(&["jobs", "--finished"]);
    jobs.as_array().unwrap().iter().map(|job| (job["id"].clone(), job["state"].clone())).collect()
}

#[test]
fn snapshots_trim_the_journal_and_a_deleted_index_is_rebuilt() {
    let mut cluster =
        cluster_with(Setup { coordinator_limits: "snapshot_every = '1K'", ..Setup::default() });
    for round in 0..40 {
        let job = cluster.alice.submit("--wait-for-nodes", "true");
        if round % 4 != 0 {
            cluster.alice.call(&["cancel", &job]).ok();
        }
    }
    until("the journal is trimmed", || stream_info(&cluster, "REMUDA_JOURNAL").first_sequence > 10);
    let before = states(&cluster);
    assert_eq!(before.len(), 40);

    cluster.coordinator.kill();
    for file in fs::read_dir(cluster.sandbox.path("coordinator")).unwrap().flatten() {
        if file.file_name().to_string_lossy().contains(".sqlite") {
            fs::remove_file(file.path()).unwrap();
        }
    }
    cluster.start_coordinator();
    assert_eq!(states(&cluster), before);
    assert_eq!(cluster.alice.submit("--wait-for-nodes", "true"), "41");
}

#[test]
fn a_second_coordinator_makes_the_first_step_down() {
    let mut cluster = cluster(&[]);
    let config = fs::read_to_string(cluster.sandbox.path("coordinator.toml")).unwrap();
    cluster.sandbox.write("coordinator.toml", config.replace(":27460", ":0"));
    let mut second = cluster.spawn_coordinator();
    assert_has!(cluster.coordinator.finish().fails_with(1), "another coordinator has taken over");
    second.until_output("serving");
    assert_has!(cluster.admin.call(&["user", "list"]).ok(), "alice");
}

#[test]
fn a_clone_of_a_live_node_is_refused_and_both_are_named() {
    let mut cluster = cluster(&[1]);
    cluster.write_agent_config("twin", "a");
    let config = fs::read_to_string(cluster.sandbox.path("twin.toml")).unwrap();
    let host = cluster.rest_address().ip();
    cluster.sandbox.write(
        "twin.toml",
        config.replace(&format!("address = '{host}'"), "address = '127.9.9.9'"),
    );
    let [original, copy] = ["a", "twin"].map(|name| cluster.agent_state(name));
    assert!(
        std::process::Command::new("cp")
            .arg("-a")
            .args([original, copy])
            .status()
            .unwrap()
            .success()
    );
    cluster.script_gpus("twin", &stand_in_nvml::Script::with_gpus("twin", 4));
    cluster.start_agent("twin");
    let stderr = cluster.agents.get_mut("twin").unwrap().finish().fails_with(2);
    for text in [stderr, cluster.admin.call(&["status"]).ok()] {
        assert_has!(text, format!("({host}) keeps it"));
        assert_has!(text, "(127.9.9.9) is refused as a clone");
    }
    assert_eq!(cluster.alice.run("--gpus 1", "echo $REMUDA_GPUS").ok(), "GPU-a0\n");
}

#[test]
fn with_nats_down_the_cause_is_named_and_nothing_is_half_done() {
    let mut cluster = cluster(&[]);
    let kill_nats = |cluster: &mut Cluster| {
        cluster.nats.kill();
        until("the coordinator notices", || cluster.rest("/healthz", &[], None).0 == 503);
    };
    // This comes before any job. A write follows each submission, and reads wait for that write.
    kill_nats(&mut cluster);
    assert_has!(cluster.alice.call(&["status"]).ok(), "NATS is down");
    cluster.start_nats();

    let kept = cluster.alice.submit("--wait-for-nodes", "true");
    kill_nats(&mut cluster);
    assert_has!(cluster.alice.call(&["cancel", &kept]).fails_with(1), "NATS is down");
    let mut submit = cluster.alice.script("submit", "--wait-for-nodes", "true");
    submit.until_output("NATS is down");
    cluster.start_nats();
    assert_eq!(submit.finish().ok(), "2\n");
    assert_eq!(cluster.alice.json(&["jobs"]).as_array().unwrap().len(), 2);

    cluster.coordinator.kill();
    assert_has!(cluster.alice.call(&["jobs"]).fails_with(1), "cannot reach the coordinator at");
    cluster.nats.kill();
    let mut coordinator = cluster.spawn_coordinator();
    coordinator.until_output("cannot connect to NATS at");
    cluster.start_nats();
    coordinator.until_output("serving");
}

/// Fills the disk that a directory is on, and returns the file that fills it.
fn fill(sandbox: &Sandbox, directory: &str) -> std::path::PathBuf {
    let file = sandbox.path(directory).join("filler");
    let full = std::io::copy(&mut std::io::repeat(1), &mut fs::File::create(&file).unwrap());
    assert_eq!(full.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    file
}

#[test]
fn a_full_disk_on_a_node_is_named_and_stops_no_job() {
    let sandbox = sandbox();
    sandbox.small_disk("shared/state-a", "8m");
    let cluster = Cluster::start(
        sandbox,
        Setup { agent_limits: "least_free_disk = '1M'", ..Setup::with_gpus(&[2]) },
    );
    let script = format!(
        "echo up; {}; seq 100000; touch written; {}; echo end",
        gate("full"),
        gate("freed")
    );
    let running = cluster.alice.submit("--gpus 1", &script);
    cluster.alice.until_log(&running, "up");

    let filler = fill(&cluster.sandbox, "shared/state-a");
    cluster.alice.until_node("reason", "is full");
    let waiting = cluster.alice.submit("--gpus 1", "true");
    cluster.alice.until_job(&waiting, "reason", "is full");
    cluster.open_gate("full");
    until("the job has written", || cluster.shared("written").exists());
    fs::remove_file(filler).unwrap();
    cluster.open_gate("freed");

    cluster.alice.call(&["wait", &running, &waiting]).ok();
    let log = cluster.alice.call(&["logs", &running]);
    assert!(log.stdout.starts_with("up\n") && log.stdout.ends_with("end\n"));
    assert_has!(log.stderr, "dropped here, for lack of room");
}

#[test]
fn a_full_disk_on_the_coordinator_refuses_new_jobs_and_keeps_the_old() {
    let sandbox = sandbox();
    sandbox.small_disk("coordinator", "8m");
    let cluster = Cluster::start(
        sandbox,
        Setup { coordinator_limits: "least_free_disk = '1M'", ..Setup::with_gpus(&[0]) },
    );
    let running = cluster.alice.submit("", &format!("{}; echo done", gate("go")));
    let filler = fill(&cluster.sandbox, "coordinator");
    assert_has!(cluster.alice.run("", "true").fails_with(1), "the coordinator's disk is full");
    cluster.open_gate("go");
    assert_eq!(cluster.alice.call(&["logs", "-f", &running]).ok(), "done\n");
    fs::remove_file(filler).unwrap();
    cluster.alice.run("", "true").ok();
    assert_eq!(states(&cluster).len(), 2);
}

#[test]
fn a_full_disk_under_nats_is_named_and_loses_no_acknowledged_job() {
    let sandbox = sandbox();
    sandbox.small_disk("nats", "8m");
    let mut cluster = Cluster::start(sandbox, Setup::default());
    let kept = cluster.alice.submit("--wait-for-nodes --name kept", "true");
    let filler = fill(&cluster.sandbox, "nats");
    let mut submit = cluster.alice.script("submit", "--wait-for-nodes", &"x".repeat(100_000));
    submit.until_output("no space left on device");
    submit.kill();

    fs::remove_file(filler).unwrap();
    cluster.nats.kill();
    cluster.start_nats();
    until("the coordinator has recovered", || cluster.rest("/healthz", &[], None).0 == 200);
    cluster.coordinator.kill();
    cluster.start_coordinator();
    assert_eq!(cluster.alice.show(&kept)["name"], "kept");
}

/// Otherwise `systemctl start` would wait for a NATS, or for other heads, that are started later.
#[test]
fn a_coordinator_is_ready_for_systemd_while_it_still_waits_for_nats() {
    let sandbox = sandbox();
    let silent_nats = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = format!(
        "listen = '127.0.0.1:0'\nstate_dir = '{}'\nnats = 'nats://{}'",
        sandbox.directory("state").display(),
        silent_nats.local_addr().unwrap()
    );
    let config = sandbox.write("coordinator.toml", config);
    let socket = sandbox.path("notify");
    let systemd = UnixDatagram::bind(&socket).unwrap();
    fs::set_permissions(&socket, fs::Permissions::from_mode(0o666)).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(30))).unwrap();

    let cli = sandbox.cli(None).with_env("NOTIFY_SOCKET", &socket);
    let _coordinator = cli.spawn(&["coordinator", "--config", config.to_str().unwrap()]);
    let mut notice = [0; 64];
    let length = systemd.recv(&mut notice).unwrap();
    assert_eq!(String::from_utf8_lossy(&notice[..length]).trim(), "READY=1");
}
