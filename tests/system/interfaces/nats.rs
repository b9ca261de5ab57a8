//! The messages on NATS, and who may publish and subscribe to them.

use std::{fs, sync::mpsc, time::Duration};

use async_nats::ConnectOptions;
use futures_util::StreamExt;
use remuda_harness::{Cluster, Setup, assert_has, eventually, until};
use serde_json::{Value, json};

use crate::{cluster, cluster_with, gate, jobs::logs::noise};

/// A plain subscriber with the monitoring credential.
pub struct Monitor(mpsc::Receiver<Value>);

impl Monitor {
    pub fn new(cluster: &Cluster, subject: &'static str) -> Self {
        let (sender, messages) = mpsc::channel();
        let (client, mut subscription) = cluster.runtime.block_on(async {
            let client = cluster.nats_options("monitor").connect(cluster.nats_url()).await.unwrap();
            let subscription = client.subscribe(subject).await.unwrap();
            client.flush().await.unwrap();
            (client, subscription)
        });
        cluster.runtime.spawn(async move {
            while let Some(message) = subscription.next().await
                && sender.send(serde_json::from_slice(&message.payload).unwrap()).is_ok()
            {
            }
            drop(client);
        });
        Self(messages)
    }

    /// Waits for the next message that is `wanted`, and discards those before it.
    #[track_caller]
    pub fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually("the message comes", || self.0.try_iter().find(&wanted))
    }
}

#[test]
fn a_monitor_sees_heartbeats_usage_and_events() {
    let cluster = cluster(&[2]);
    let mut heartbeats = Monitor::new(&cluster, "remuda.heartbeat.*");
    let mut usage = Monitor::new(&cluster, "remuda.metrics.node.*");
    let mut events = Monitor::new(&cluster, "remuda.events.job.*");
    let mut totals = Monitor::new(&cluster, "remuda.metrics.cluster");
    let heartbeat = heartbeats.until(|_| true);
    assert_eq!(heartbeat["schema"], 1);
    assert_eq!(heartbeat["node"], "a");
    assert_eq!(heartbeat["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(heartbeat["inventory"]["gpus"][1]["uuid"], "GPU-a1");

    cluster.alice.submit("--gpus 1", &gate("go"));
    let sample = usage.until(|message| message["attempts"][0]["cpus_used"].is_number());
    assert_eq!(sample["gpus"][0]["temperature_celsius"], 41);
    assert_eq!(sample["attempts"][0]["gpus"], json!(["GPU-a0"]));
    assert!(sample["attempts"][0]["memory_used_bytes"].as_u64() > Some(0));
    assert!(sample["host"]["memory_used_bytes"].as_u64() > Some(0));
    let counts = totals.until(|message| message["jobs"]["running"] == 1);
    assert_eq!(counts["gpus"], json!({ "free": 1, "allocated": 1, "unavailable": 0 }));

    cluster.open_gate("go");
    for state in ["pending", "starting", "running", "succeeded"] {
        assert_eq!(events.until(|_| true)["state"], state);
    }
}

#[test]
fn a_monitor_sees_a_node_change_state() {
    let mut cluster = cluster(&[0]);
    let mut events = Monitor::new(&cluster, "remuda.events.node.a");
    cluster.docker.close();
    assert_has!(
        events.until(|event| event["state"] == "faulty")["reason"],
        "Docker does not answer"
    );
}

/// A NATS client, with the errors and other events that the server sends it.
struct Connection {
    client: async_nats::Client,
    /// In lower case.
    events: mpsc::Receiver<String>,
}

impl Connection {
    fn open(cluster: &Cluster, options: ConnectOptions) -> Self {
        let (sender, events) = mpsc::channel();
        let options = options.event_callback(move |event| {
            drop(sender.send(event.to_string().to_lowercase()));
            std::future::ready(())
        });
        let client = cluster.runtime.block_on(options.connect(cluster.nats_url())).unwrap();
        Self { client, events }
    }

    /// Waits for an event that has `words` in it.
    #[track_caller]
    fn expect_event(&self, words: &str) {
        while let Ok(event) = self.events.recv_timeout(Duration::from_secs(60)) {
            if event.contains(&words.to_lowercase()) {
                return;
            }
        }
        panic!("nats-server did not say: {words}");
    }
}

#[test]
fn a_credential_reaches_only_its_own_subjects() {
    let cluster = cluster(&[0, 0]);
    let journal = [
        "remuda.store.journal.record",
        "$JS.API.STREAM.DELETE.REMUDA_JOURNAL",
        "$JS.API.STREAM.MSG.GET.REMUDA_JOURNAL",
        "$SYS.REQ.CLAIMS.UPDATE",
    ];
    let subjects_of_node_a = [
        "heartbeat",
        "metrics.node",
        "control.report",
        "control.launch",
        "control.desired",
        "control.errand",
    ]
    .map(|family| format!("remuda.{family}.a"));
    let others =
        ["remuda.control.desired.b", "remuda.control.roll-call", "remuda.events.job.1", "_INBOX.x"];
    let private = [
        "remuda.control.desired.a",
        "remuda.control.log.a",
        "remuda.control.dial.a",
        "remuda.control.*.*",
        "remuda.store.>",
        "_INBOX.node.a.>",
        "_INBOX.>",
        "$SYS.>",
        ">",
    ];
    for user in ["b", "monitor"] {
        let connection = Connection::open(&cluster, cluster.nats_options(user));
        let client = &connection.client;
        let mut forbidden: Vec<_> =
            subjects_of_node_a.iter().map(String::as_str).chain(journal).chain(others).collect();
        if user == "monitor" {
            forbidden.push("remuda.heartbeat.b");
        }
        for subject in forbidden {
            cluster.runtime.block_on(client.publish(subject.to_owned(), "{}".into())).unwrap();
            connection.expect_event(&format!("violation for publish to \"{subject}"));
        }
        for subject in private {
            let subscription = cluster.runtime.block_on(client.subscribe(subject)).unwrap();
            connection.expect_event(&format!("violation for subscription to \"{subject}"));
            // Dropping a subscription needs a runtime.
            let _runtime = cluster.runtime.enter();
            drop(subscription);
        }
    }
    assert!(cluster.runtime.block_on(async_nats::connect(cluster.nats_url())).is_err());
}

#[test]
fn a_node_can_neither_fetch_another_nodes_launch_nor_redirect_the_reply() {
    let cluster = cluster(&[0, 0]);
    cluster.alice.call_with_input(&["secret", "set", "KEY"], "hush").ok();
    let job = cluster.alice.submit("--hosts a --secret KEY", &gate("go"));
    cluster.alice.until_job(&job, "state", "running");
    // Asks for the launch twice: with the reply aimed at the journal's stream, and then properly.
    let fetch_launch = |node: &str| {
        let options = cluster.nats_options(node).custom_inbox_prefix(format!("_INBOX.node.{node}"));
        let client = Connection::open(&cluster, options).client;
        let subject = format!("remuda.control.launch.{node}");
        let answer = cluster.runtime.block_on(async {
            client
                .publish_with_reply(
                    subject.clone(),
                    "$JS.API.STREAM.DELETE.REMUDA_JOURNAL",
                    "1-0-1".into(),
                )
                .await
                .unwrap();
            client.request(subject, "1-0-1".into()).await.unwrap()
        });
        String::from_utf8(answer.payload.into()).unwrap()
    };
    assert_has!(fetch_launch("a"), "hush");
    assert_eq!(fetch_launch("b"), "null");
    assert_has!(cluster.coordinator.stderr(), "ignoring a malformed request");
    cluster.alice.call(&["cancel", &job]).ok();
}

#[test]
fn a_revoked_credential_is_disconnected_at_once_and_stays_out_without_a_coordinator() {
    let mut cluster = cluster(&[0, 0]);
    let job = cluster.alice.submit("--hosts b --on-node-loss fail", "sleep 1000");
    cluster.alice.until_job(&job, "state", "running");
    let credentials = ["b", "monitor"].map(|user| cluster.nats_options(user));
    let connections = credentials.clone().map(|options| Connection::open(&cluster, options));
    let tokens = cluster.admin.json(&["token", "list"]);
    let monitor =
        tokens.as_array().unwrap().iter().find(|token| token["kind"] == "monitor").unwrap();
    cluster.admin.call(&["token", "revoke", monitor["id"].as_str().unwrap()]).ok();
    for _ in 0..2 {
        cluster.admin.call(&["node", "remove", "b"]).ok();
    }
    assert_has!(
        cluster.admin.call(&["node", "remove", "c"]).fails_with(2),
        "no machine has joined as c"
    );
    for connection in &connections {
        connection.expect_event("revoked");
    }
    assert_eq!(cluster.admin.json(&["nodes"]).as_array().unwrap().len(), 1);
    assert_eq!(cluster.alice.show(&job)["ending"]["kind"], "node_lost");
    cluster.agents.get_mut("b").unwrap().until_output("has been removed from the cluster");
    until("its container is gone", || cluster.sandbox.containers().is_empty());

    cluster.coordinator.kill();
    cluster.nats.kill();
    cluster.start_nats();
    let connects = |options: ConnectOptions| {
        cluster.runtime.block_on(options.connect(cluster.nats_url())).is_ok()
    };
    assert!(connects(cluster.nats_options("a")));
    assert_eq!(credentials.map(connects), [false; 2]);
}

#[test]
fn jobs_snapshots_and_logs_fit_a_small_max_payload() {
    let coordinator_limits = "snapshot_every = '200K'";
    let mut cluster = cluster_with(Setup {
        max_payload: Some(128 << 10),
        coordinator_limits,
        ..Setup::with_gpus(&[0])
    });
    let token = format!("Bearer {}", cluster.token("alice"));
    let job = json!({ "job": { "name": "wide", "roles": [{ "command": ["true"], "gpus": 99 }] }, "wait_for_nodes": true });
    std::thread::scope(|scope| {
        for _ in 0..11 {
            let submit = || {
                assert_eq!(
                    cluster.rest("/api/v1/jobs", &[("authorization", &token)], Some(&job)).0,
                    200
                )
            };
            scope.spawn(move || {
                for _ in 0..100 {
                    submit();
                }
            });
        }
    });
    let bytes = noise(1_000_000);
    fs::write(cluster.shared("noise"), &bytes).unwrap();
    let large = cluster.alice.with_env("A", "a".repeat(90_000));
    assert!(large.run("", "[ ${#A} = 90000 ] && cat noise").stdout_bytes == bytes);
    assert_has!(
        large.with_env("B", "b".repeat(90_000)).run("", "true").fails_with(2),
        "the limit is 99.1 KiB"
    );

    let attempts = cluster.agent_state("a").join("attempts");
    until("the log is stored", || fs::read_dir(&attempts).unwrap().next().is_none());
    cluster.coordinator.kill();
    cluster.start_coordinator();
    assert_eq!(cluster.alice.json(&["jobs", "--finished"]).as_array().unwrap().len(), 1101);
    assert!(cluster.alice.call(&["logs", "1101"]).stdout_bytes == bytes);
}

#[test]
fn a_node_name_that_would_change_a_subject_is_refused() {
    let sandbox = crate::sandbox();
    for name in ["a b", "a.b", "*"] {
        assert_has!(
            sandbox.cli(None).call(&["join", "TOKEN", "--name", name]).fails_with(2),
            format!("`{name}` is not a valid node name")
        );
    }
}
