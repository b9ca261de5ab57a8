//! What goes over NATS, and who may hear and say it.

use std::{fs, sync::mpsc, time::Duration};

use futures_util::StreamExt;
use remuda_harness::{Cluster, Setup, assert_has, eventually, until};
use serde_json::{Value, json};

use crate::{cluster, cluster_with, gate, logs::noise};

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

    #[track_caller]
    pub fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually("the message comes", || self.0.try_iter().find(&wanted))
    }
}

#[test]
fn a_monitor_sees_heartbeats_usage_and_events() {
    let cluster = cluster(&[2]);
    let subjects = [
        "remuda.heartbeat.*",
        "remuda.metrics.node.*",
        "remuda.events.job.*",
        "remuda.metrics.cluster",
    ];
    let [mut beats, mut usage, mut events, mut totals] =
        subjects.map(|subject| Monitor::new(&cluster, subject));
    let beat = beats.until(|_| true);
    assert_eq!((&beat["schema"], &beat["node"]), (&json!(1), &json!("a")));
    assert_eq!(beat["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(beat["inventory"]["gpus"][1]["uuid"], "GPU-a1");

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

#[test]
fn a_credential_reaches_only_its_own_subjects() {
    let cluster = cluster(&[0, 0]);
    for (user, publish, subscribe) in [
        ("monitor", "remuda.heartbeat.a", "remuda.control.desired.a"),
        ("monitor", "$JS.API.STREAM.LIST", "remuda.store.>"),
        ("node.b", "remuda.control.report.a", "_INBOX.node.a.>"),
    ] {
        let (sender, errors) = mpsc::channel();
        let options = cluster.nats_options(user).event_callback(move |event| {
            drop(sender.send(event.to_string().to_lowercase()));
            std::future::ready(())
        });
        let _kept = cluster.runtime.block_on(async {
            let client = options.connect(cluster.nats_url()).await.unwrap();
            client.publish(publish, "{}".into()).await.unwrap();
            (client.subscribe(subscribe).await.unwrap(), client)
        });
        for refused in [format!("publish to \"{publish}"), format!("subscription to \"{subscribe}")]
        {
            let mut said = std::iter::from_fn(|| errors.recv_timeout(Duration::from_secs(60)).ok());
            assert!(
                said.any(|error| error.contains(&refused.to_lowercase())),
                "{user} may {refused}"
            );
        }
    }
    assert!(cluster.runtime.block_on(async_nats::connect(cluster.nats_url())).is_err());
}

#[test]
fn b1_nothing_outgrows_a_small_max_payload() {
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
            scope.spawn(move || (0..100).for_each(|_| submit()));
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
fn b2_a_node_name_that_would_change_a_subject_is_refused() {
    let mut cluster = cluster(&[]);
    for name in ["a b", "a.b", "*"] {
        cluster.write_agent_config("odd", name);
        cluster.start_agent("odd");
        let said = cluster.agents.get_mut("odd").unwrap().finish().fails_with(2);
        assert_has!(said, format!("odd.toml: line 1: `{name}` is not a valid node name"));
    }
}
