//! What monitoring tools get: the subjects' schemas, Prometheus, and events.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    path::PathBuf,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use remuda_harness::{Cluster, Setup, assert_has, eventually, until};
use serde_json::{Value, json};

use crate::{SMALL, cluster, cluster_with, gate, interfaces::nats::Monitor};

fn repository_path(path: &str) -> String {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path).display().to_string()
}

#[test]
fn every_subject_keeps_to_its_schema() {
    let cluster = cluster(&[2]);
    let subjects = [
        ("heartbeat", "remuda.heartbeat.*", "GPU-a1"),
        ("metrics-node", "remuda.metrics.node.*", "\"owner\":\"task\""),
        ("metrics-cluster", "remuda.metrics.cluster", "\"running\":1"),
        ("events-job", "remuda.events.job.*", "running"),
        ("events-node", "remuda.events.node.*", "quarantined"),
    ];
    let monitors =
        subjects.map(|(name, subject, words)| (name, Monitor::new(&cluster, subject), words));
    let job = cluster.alice.submit("--gpus 1", &gate("go"));
    let mut script = stand_in_nvml::Script::with_gpus("a", 2);
    script.gpus[0].processes = vec![(cluster.pid_of(&job), 1 << 30)];
    cluster.script_gpus("a", &script);
    cluster.raise_xids("a", &[(1, 48)]);

    for (name, mut monitor, words) in monitors {
        let mut message = monitor.until(|message| message.to_string().contains(words));
        let validate = |message: &Value| {
            cluster.admin.write("message.json", message.to_string());
            let arguments = [
                "-m",
                "jsonschema",
                "-i",
                "message.json",
                &repository_path(&format!("docs/schemas/{name}.json")),
            ];
            cluster.admin.other("/usr/bin/python3", &arguments).finish()
        };
        validate(&message).ok();
        message["time"] = json!(5);
        assert_has!(validate(&message).fails_with(1), "is not of type");
    }
}

/// The series that Prometheus has for an expression.
fn query(cluster: &Cluster, expression: &str) -> Vec<Value> {
    let url = reqwest::Url::parse_with_params(
        &format!("http://{}/api/v1/query", cluster.spare_address()),
        [("query", expression)],
    );
    // Prometheus refuses connections, and then answers 503, while it starts.
    let Some((status, body)) = cluster.fetch("GET", url.unwrap().as_str(), &[], None) else {
        return Vec::new();
    };
    if status == 503 {
        return Vec::new();
    }
    assert_eq!(status, 200, "{expression}: {body}");
    let response: Value = serde_json::from_str(&body).unwrap();
    response["data"]["result"].as_array().unwrap().clone()
}

#[test]
fn prometheus_scrapes_both_and_the_rules_and_the_dashboard_work() {
    let cluster = cluster_with(Setup { serves_metrics: true, ..Setup::with_gpus(&[2]) });
    let admin = &cluster.admin;
    let rules = repository_path("deploy/monitoring/alerts.yml");
    let shipped = fs::read_to_string(repository_path("deploy/monitoring/prometheus.yml")).unwrap();
    let config = shipped
        .replace("head:7460", &cluster.rest_address().to_string())
        .replace("gpu01:7461, gpu02:7461", &cluster.metrics_address("a").to_string())
        .replace("scheme: https", "")
        .replace("tls_config: {ca_file: authority.pem}", "")
        .replace("alerts.yml", &rules)
        .replace("15s", "1s");
    admin.write("prometheus.yml", config);
    let listen = format!("--web.listen-address={}", cluster.spare_address());
    let _prometheus = admin.other(
        "prometheus",
        &["--config.file=prometheus.yml", "--storage.tsdb.path=series", &listen],
    );

    cluster.alice.run("", "true").ok();
    let job = cluster.alice.submit("--gpus 1", &gate("go"));
    cluster.raise_xids("a", &[(1, 48)]);
    let temperature_query = format!("DCGM_FI_DEV_GPU_TEMP{{job_id='{job}', user='alice'}}");
    let series = eventually("the agent is scraped", || query(&cluster, &temperature_query).pop());
    assert_eq!(
        [&series["metric"]["UUID"], &series["metric"]["modelName"], &series["value"][1]],
        ["GPU-a0", "NVIDIA H100 80GB HBM3", "41"]
    );
    let firing = "ALERTS{alertname='RemudaGpuFaulty', UUID='GPU-a1'}";
    until("the coordinator is scraped, and the alert is raised", || {
        !query(&cluster, firing).is_empty()
    });

    let dashboard: Value = serde_json::from_slice(
        &fs::read(repository_path("deploy/monitoring/grafana.json")).unwrap(),
    )
    .unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let expression = target["expr"].as_str().unwrap().replace("$node", ".*");
        until(&format!("{expression} has data"), || !query(&cluster, &expression).is_empty());
    }

    let pages = [cluster.rest_address(), cluster.metrics_address("a")].map(|address| {
        cluster.fetch("GET", &format!("http://{address}/metrics"), &[], None).unwrap().1
    });
    for page in &pages {
        admin.write("page", page);
        admin.other("/bin/sh", &["-c", "promtool check metrics < page"]).finish().ok();
    }
    admin
        .other(
            "promtool",
            &["check", "config", &repository_path("deploy/monitoring/prometheus.yml")],
        )
        .finish()
        .ok();
    admin.other("promtool", &["check", "rules", &rules]).finish().ok();
    let text = fs::read_to_string(rules).unwrap();
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("remuda_") || word.starts_with("DCGM_")) {
        assert_has!(pages.concat(), format!("# TYPE {name} "));
    }
}

#[test]
fn gpu_memory_and_the_hosts_label_are_as_dcgm_exporter_has_them() {
    let mut setup = Setup { serves_metrics: true, ..Setup::with_gpus(&[1]) };
    setup.agents[0].gpus.gpus[0].memory_reserved = 500 << 20;
    let cluster = cluster_with(setup);
    let url = format!("http://{}/metrics", cluster.metrics_address("a"));
    let page =
        eventually("the agent serves its metrics", || cluster.fetch("GET", &url, &[], None)).1;
    for (name, mebibytes) in [("USED", 3), ("RESERVED", 500), ("FREE", 81_920 - 503)] {
        let series = format!("DCGM_FI_DEV_FB_{name}{{");
        let line = page.lines().find(|line| line.starts_with(&series)).unwrap();
        assert!(line.ends_with(&format!(" {mebibytes}")), "{line}");
        assert_has!(line, r#"Hostname="a",hostname="a""#);
    }
}

#[test]
fn events_are_listed_followed_and_kept() {
    let mut cluster = cluster(&[0, 0]);
    let mut follower = cluster.alice.spawn(&["events", "--follow", "--node", "b"]);
    cluster.alice.run("--hosts a", "true").ok();
    cluster.alice.run("--hosts b", "exit 3").fails_with(3);
    follower.until_output("exited with code 3");
    assert!(!follower.stdout().contains("job 1 "), "{}", follower.stdout());

    let states = |cluster: &Cluster| -> Vec<Value> {
        let events = cluster.alice.json(&["events", "--job", "1"]);
        events.as_array().unwrap().iter().map(|event| event["state"].clone()).collect()
    };
    assert_eq!(states(&cluster), ["pending", "starting", "running", "succeeded"]);
    assert_has!(cluster.alice.call(&["events", "--node", "c"]).fails_with(2), "no node c");

    // Events are stored once a second, so they are all stored after a few heartbeats.
    let mut heartbeats = Monitor::new(&cluster, "remuda.heartbeat.a");
    for _ in 0..4 {
        heartbeats.until(|_| true);
    }
    cluster.coordinator.kill();
    cluster.start_coordinator();
    assert_eq!(states(&cluster).len(), 4);
    cluster.alice.run("--hosts b", "exit 4").fails_with(4);
    follower.until_output("exited with code 4");
}

/// Subscribes to all that a monitor may, by speaking NATS's protocol directly. A client library would
/// read the messages, and this connection must not.
fn subscribe_without_reading(cluster: &Cluster) -> TcpStream {
    let mut connection =
        TcpStream::connect(cluster.nats_url().trim_start_matches("nats://")).unwrap();
    let mut info = String::new();
    BufReader::new(&connection).read_line(&mut info).unwrap();
    let nonce =
        serde_json::from_str::<Value>(info.trim_start_matches("INFO ")).unwrap()["nonce"].take();
    let credentials = cluster.keys().dev_monitor_credentials().unwrap();
    let signature = nkeys::KeyPair::from_seed(&credentials.seed)
        .unwrap()
        .sign(nonce.as_str().unwrap().as_bytes())
        .unwrap();
    let login = json!({ "jwt": credentials.jwt, "sig": BASE64_URL_SAFE_NO_PAD.encode(signature), "verbose": false });
    write!(connection, "CONNECT {login}\r\nSUB remuda.metrics.> 1\r\nSUB remuda.heartbeat.* 2\r\nSUB remuda.events.> 3\r\n").unwrap();
    connection
}

#[test]
fn a_flood_of_metrics_and_a_stalled_subscriber_hold_up_no_job() {
    let mut cluster = cluster_with(Setup {
        coordinator_limits: "suspect_after = '5s'",
        ..Setup::with_gpus(&[1, 0])
    });
    let mut sample = Monitor::new(&cluster, "remuda.metrics.node.b").until(|_| true);
    sample["padding"] = "x".repeat(50_000).into();
    let _stalled = subscribe_without_reading(&cluster);

    let connect = cluster.nats_options("b").connect(cluster.nats_url());
    let payload = bytes::Bytes::from(sample.to_string());
    let flood = cluster.runtime.spawn(async move {
        let client = connect.await.unwrap();
        loop {
            for _ in 0..20 {
                client.publish("remuda.metrics.node.b", payload.clone()).await.unwrap();
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    });
    while !cluster.nats.stderr().contains("Slow Consumer") {
        assert!(!flood.is_finished());
        cluster.alice.run(&format!("--gpus 1 {SMALL}"), "true").ok();
    }
    cluster.alice.run(&format!("--gpus 1 {SMALL}"), "true").ok();
    flood.abort();
    assert!(!cluster.alice.call(&["events", "-n", "1000"]).ok().contains("suspect"));
    assert!(!cluster.coordinator.has_ended());
}
