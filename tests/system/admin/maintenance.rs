//! Drains, labels, the admin's scripts, log levels, disk clean-up, and mixing releases.

use std::fs;

use remuda_harness::{Image, Process, Setup, USER_ID, assert_has, docker, until};

use crate::{cluster, cluster_with, gate};

#[test]
fn nodes_and_gpus_are_drained_labelled_and_resumed() {
    let mut cluster = cluster(&[2, 1]);
    let admin = cluster.admin.clone();
    let alice = cluster.alice.clone();
    let states = || -> Vec<_> {
        let nodes = admin.json(&["nodes"]);
        nodes.as_array().unwrap().iter().map(|node| node["state"].clone()).collect()
    };
    assert_has!(admin.call(&["drain", "a,c"]).fails_with(2), "there is no node c");
    assert_eq!(states(), ["ready", "ready"]);

    admin.call(&["drain", "b", "--at", "1h", "--reason", "new disk"]).ok();
    admin.call(&["drain", "a:0"]).ok();
    let running = alice.submit("--gpus 1", &gate("go"));
    assert_eq!(alice.until_job(&running, "state", "running")["tasks"][0]["gpus"][0], "GPU-a1");
    let long = alice.submit("--gpus 1 --hosts b --time 2h", "true");
    alice.until_job(&long, "reason", "by root: new disk");
    assert_eq!(alice.run("--gpus 1 --time 10m", "echo $REMUDA_NODE").ok(), "b\n");

    let mut wait = admin.spawn(&["drain", "a,b", "--wait"]);
    wait.until_output("b is drained");
    assert_eq!(states(), ["draining", "drained"]);
    assert!(!wait.has_ended());
    cluster.open_gate("go");
    wait.finish().ok();
    admin.call(&["resume", "a", "b"]).ok();
    alice.call(&["wait", &long]).ok();

    admin.call(&["node", "label", "a", "rack=", "disk=ssd"]).ok();
    assert_eq!(admin.json(&["nodes"])[0]["labels"], serde_json::json!({ "disk": "ssd" }));
    for flags in [&[][..], &["--node", "a"]] {
        admin.call(&[&["log-level", "debug"], flags].concat()).ok();
    }
    cluster.coordinator.until_output("DEBUG");
    cluster.agents.get_mut("a").unwrap().until_output("DEBUG");
    assert!(!cluster.agents["b"].stderr().contains("DEBUG"));
}

#[test]
fn the_admins_scripts_run_once_around_each_attempt_and_their_failures_are_the_nodes() {
    let agent_keys = "scripts.before = 'echo before $REMUDA_JOB_ID $REMUDA_UID $REMUDA_GPUS $(id -u) >> ran; ! rm no-before'\n\
                      scripts.after = 'echo after $REMUDA_JOB_ID $REMUDA_EXIT_CODE >> ran; ! { rm no-after && echo scratch is stuck; }'\n";
    let mut cluster =
        cluster_with(Setup { agent_keys: agent_keys.to_owned(), ..Setup::with_gpus(&[1]) });
    let job = cluster.alice.submit("--gpus 1", &format!("{}; exit 3", gate("go")));
    cluster.alice.until_job(&job, "state", "running");
    cluster.kill_agent("a");
    cluster.start_agent("a");
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &job]).fails_with(3);
    assert_eq!(cluster.alice.read("ran"), format!("before 1 {USER_ID} GPU-a0 0\nafter 1 3\n"));

    cluster.open_gate("no-before");
    assert_eq!(cluster.alice.run("", "echo $REMUDA_ATTEMPT; touch no-after").ok(), "2\n");
    assert_has!(cluster.admin.call(&["events"]).ok(), "its script before an attempt failed");
    let node = cluster.admin.until_node("state", "drained");
    assert_eq!(
        node["reason"],
        "a is drained by remuda: its script after job 2 failed: scratch is stuck"
    );
}

#[test]
fn a_filling_disk_loses_the_cache_and_the_unused_images_that_remuda_pulled() {
    let admins_image = Image::with_shell(&[]);
    let pulled = Image::with_shell(&["ENV PULLED=yes"]);
    let cluster =
        cluster_with(Setup { agent_limits: "clean_below = '1000T'", ..Setup::with_gpus(&[0]) });
    let exists = |image: &Image| !docker(&["images", "--quiet", &image.name]).is_empty();
    let laptop = cluster.alice.on_laptop(&cluster.sandbox);
    laptop.write("data", "rows");
    laptop.run(&format!("--image {} --upload .", admins_image.name), "cat data").ok();

    let name = Image::unused_name();
    let pull = cluster.docker.feed_pull();
    let job = cluster.alice.submit(&format!("--image {name}"), "until [ -e go ]; do :; done");
    until("the pull has begun", || cluster.docker.faults_left() == 0);
    docker(&["tag", &pulled.name, &name]);
    drop(pull);
    cluster.alice.until_job(&job, "state", "running");
    until("the cache is empty", || {
        fs::read_dir(cluster.agent_state("a").join("cache"))
            .unwrap()
            .flatten()
            .all(|file| file.metadata().is_ok_and(|metadata| metadata.len() == 0))
    });
    assert!(!docker(&["images", "--quiet", &name]).is_empty(), "an image that is in use stays");
    cluster.open_gate("go");
    until("the image is gone", || docker(&["images", "--quiet", &name]).is_empty());
    assert!(exists(&admins_image) && exists(&pulled), "a name that the admin has given stays");
}

#[test]
fn an_agent_one_release_apart_works_and_a_larger_gap_is_named_and_stops_no_job() {
    let mut cluster = cluster(&[1]);
    let alice = cluster.alice.clone();
    let config = cluster.sandbox.path("a.toml");
    let job = alice.submit("", &gate("go"));
    alice.until_job(&job, "state", "running");
    cluster.kill_agent("a");
    let agent_with = |protocol: &str| -> Process {
        let cli = alice
            .with_env("REMUDA_PROTOCOL", protocol)
            .with_env(stand_in_nvml::SCRIPT_VARIABLE, cluster.sandbox.path("a.gpus"));
        cli.spawn(&["agent", "--config", config.to_str().unwrap()])
    };
    let mut distant_agent = agent_with("4");
    distant_agent.until_output("more than one release apart");
    let node = alice.until_node("reason", "(protocol 4) and the coordinator remuda");
    assert_has!(node["reason"], "upgrade remuda on the head");
    assert_eq!([&node["state"], &alice.show(&job)["state"]], ["faulty", "running"]);
    distant_agent.kill();
    for protocol in ["3", "1"] {
        let _agent = agent_with(protocol);
        assert_eq!(
            alice.run("--gpus 1 --cpus 0.1 --memory 128M", "echo $REMUDA_GPUS").ok(),
            "GPU-a0\n"
        );
        cluster.open_gate("go");
        alice.call(&["wait", &job]).ok();
    }
}

#[test]
fn data_of_a_newer_format_is_refused_untouched() {
    let mut cluster = cluster(&[0]);
    cluster.kill_agent("a");
    let file = cluster.agent_state("a").join("credential.json");
    let newer = fs::read_to_string(&file).unwrap().replace("\"format\": 1", "\"format\": 2");
    fs::write(&file, &newer).unwrap();
    cluster.start_agent("a");
    assert_has!(
        cluster.agents.get_mut("a").unwrap().finish().fails_with(2),
        "a newer release wrote it, in format 2"
    );
    assert_eq!(fs::read_to_string(file).unwrap(), newer);

    cluster.coordinator.kill();
    let last = cluster.runtime.block_on(async {
        let client = cluster.nats_options("coordinator").connect(cluster.nats_url()).await.unwrap();
        let jetstream = async_nats::jetstream::new(client);
        // The first byte is the record's format, and the next four are its checksum.
        let record = b"\x03\x55\x3c\x59\x24 of the future";
        let published = jetstream.publish("remuda.store.journal.record", record[..].into()).await;
        published.unwrap().await.unwrap().sequence
    });
    assert_has!(
        cluster.spawn_coordinator().finish().fails_with(2),
        "a newer release wrote the journal, in format 3"
    );
    assert_eq!(crate::faults::crashes::stream_info(&cluster, "REMUDA_JOURNAL").last_sequence, last);
}
