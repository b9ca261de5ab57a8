//! The audit log, totals of usage and charts: what outlives a flood, a restart and old age.

use std::{fs, thread};

use async_nats::jetstream;
use remuda_harness::{
    Cli, Cluster, Dev, RECOVERY_KEY, Setup, USER_ID, assert_has, eventually, until,
};
use serde_json::{Value, json};

use crate::{
    SMALL, cluster, cluster_with, gate,
    jobs::logs::{jetstream_of, stream},
    sandbox,
};

/// Sends the same request as alice, this many times.
fn repeat_request(cluster: &Cluster, count: usize, method: &str, path: &str, body: &Value) {
    let token = format!("Bearer {}", cluster.token("alice"));
    thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| {
                for _ in 0..count / 10 {
                    let (status, answer) =
                        cluster.request(method, path, &[("authorization", &token)], Some(body));
                    assert!(status < 300, "{answer}");
                }
            });
        }
    });
}

fn restart_without_index(cluster: &mut Cluster) {
    cluster.coordinator.kill();
    for file in fs::read_dir(cluster.sandbox.path("coordinator")).unwrap() {
        let file = file.unwrap();
        if file.file_name().to_string_lossy().starts_with("history-") {
            fs::remove_file(file.path()).unwrap();
        }
    }
    cluster.start_coordinator();
}

fn length(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

/// The GPU-hours of all rows together.
fn gpu_hours(cli: &Cli, by: &str) -> f64 {
    let rows = cli.json(&["usage", "--by", by]);
    rows.as_array().unwrap().iter().map(|row| row["gpu_hours"].as_f64().unwrap()).sum()
}

#[track_caller]
fn assert_total(cli: &Cli, expected: f64) {
    for by in ["user", "class", "job"] {
        let total = gpu_hours(cli, by);
        assert!((total / expected - 1.0).abs() < 1e-9, "{total} by {by}, and not {expected}");
    }
}

#[test]
fn one_users_flood_pushes_out_only_their_own_audit_entries() {
    let mut cluster = cluster_with(Setup::default());
    let bob = cluster.add_user("bob", USER_ID + 1);
    bob.submit("--wait-for-nodes --hold", "true");
    cluster.admin.json(&["audit"]);
    // The stream is made small, so that a few hundred requests fill it.
    let config = stream(&cluster, "REMUDA_AUDIT").cached_info().config.clone();
    let small = jetstream::stream::Config { max_bytes: 40_000, ..config };
    cluster.runtime.block_on(jetstream_of(&cluster).update_stream(small)).unwrap();
    thread::sleep(std::time::Duration::from_secs(1));

    repeat_request(&cluster, 400, "PUT", "/api/v1/secrets/KEY", &json!("hush"));
    for is_rebuilt in [false, true] {
        if is_rebuilt {
            restart_without_index(&mut cluster);
        }
        let of = |user| cluster.admin.json(&["audit", "--user", user, "-n", "1000"]);
        assert_eq!(length(&of("bob")), 1);
        assert_has!(of("root"), "PUT /api/v1/users/alice");
        assert!((50..400).contains(&length(&of("alice"))));
    }
}

#[test]
fn the_whole_audit_log_is_exported() {
    let cluster = cluster_with(Setup::default());
    let entry = |number: usize| {
        json!({
            "time": "2020-05-17T09:00:00.000Z", "who": "ann", "from": "here", "action": "count",
            "request": number.to_string(), "outcome": "done", "detail": null,
        })
    };
    // These are records as an earlier release wrote them, with more entries than a page holds.
    let context = jetstream_of(&cluster);
    for first in (0..12_000).step_by(1000) {
        let content =
            serde_json::to_vec(&Vec::from_iter((first..first + 1000).map(entry))).unwrap();
        let checksum = crc32fast::hash(&[&[1][..], &content].concat()).to_be_bytes();
        let record = [&[1][..], &checksum, &content].concat();
        let publish = context.publish("remuda.store.audit.all", record.into());
        cluster.runtime.block_on(async { publish.await.unwrap().await.unwrap() });
    }
    let export =
        |flags: &[&str]| cluster.admin.json(&[&["audit", "--user", "ann"], flags].concat());
    let all = export(&[]);
    assert_eq!(length(&all), 12_000);
    assert!(all == Value::from_iter((0..12_000).map(entry)));
    assert!(export(&["-n", "11000"]) == Value::from_iter((1000..12_000).map(entry)));
}

#[test]
fn usage_outlives_the_history_that_a_flood_has_pushed_out() {
    let mut cluster = cluster(&[2]);
    cluster.alice.run("--gpus 2", "sleep 0.5").ok();
    let total = gpu_hours(&cluster.alice, "user");
    assert!(total > 0.0);
    let records =
        |cluster: &Cluster| stream(cluster, "REMUDA_HISTORY").cached_info().state.messages;
    until("the job is in history", || records(&cluster) > 0);
    let before = records(&cluster);
    let held = cluster.alice.submit("--hold", "true");
    cluster.alice.call(&["cancel", &held]).ok();
    until("the next job is in history", || records(&cluster) > before);

    // This is what a cluster is like when it is upgraded: its index has more than its stream.
    cluster.coordinator.kill();
    let history = stream(&cluster, "REMUDA_HISTORY");
    cluster.runtime.block_on(history.purge().keep(1).into_future()).unwrap();
    cluster.start_coordinator();
    assert_total(&cluster.alice, total);
    let context = jetstream_of(&cluster);
    until("the totals are saved, if there is a place for them", || {
        let totals = cluster.runtime.block_on(context.get_stream("REMUDA_USAGE"));
        !totals.is_ok_and(|totals| totals.cached_info().state.messages == 0)
    });
    assert_total(&cluster.alice, total);

    restart_without_index(&mut cluster);
    assert_total(&cluster.alice, total);
}

#[test]
fn usage_is_in_backups_once() {
    let sandbox = sandbox();
    let nodes = ["--fake-nodes", "1"];
    let mut dev = Dev::start(&sandbox, &nodes);
    dev.cli.run(&format!("{SMALL} --gpus 2"), "sleep 0.5").ok();
    let total = gpu_hours(&dev.cli, "user");
    dev.cli.back_up("dev.backup");
    dev.process.kill();
    fs::rename(sandbox.path("shared/dev"), sandbox.path("first")).unwrap();
    dev.cli.call(&["restore", "dev.backup", "--dir", "dev", "--key", RECOVERY_KEY]).ok();
    assert_total(&Dev::start(&sandbox, &nodes).cli, total);
}

#[test]
fn old_jobs_are_pruned_and_their_usage_stays() {
    let mut cluster = cluster_with(Setup {
        coordinator_limits: "history_retention = '5s'",
        ..Setup::with_gpus(&[2])
    });
    let job = cluster.alice.submit("--name ancient --gpus 2", "sleep 0.5");
    let total = eventually("the job is pruned", || {
        let rows = cluster.alice.json(&["usage", "--by", "job"]);
        let is_summed = length(&rows) == 1 && rows[0]["job"].is_null();
        is_summed.then(|| rows[0]["gpu_hours"].as_f64().unwrap())
    });
    assert!(
        (1.0..120.0).contains(&(total * 3600.0)),
        "two GPUs were held for half a second or more"
    );
    for is_rebuilt in [false, true] {
        if is_rebuilt {
            restart_without_index(&mut cluster);
        }
        until("the job is gone", || cluster.alice.call(&["show", &job]).code == Some(2));
        assert_total(&cluster.alice, total);
    }
}

#[test]
fn usage_that_was_not_measured_shows_a_dash() {
    let cluster = cluster(&[0]);
    cluster.alice.run("", "true").ok();
    let table = cluster.alice.call(&["usage"]).ok();
    let cells: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(cells[..5], ["alice", "0.00", "0.00", "-", "0.00"]);
}

#[test]
fn charts_survive_a_restart() {
    let mut cluster = cluster(&[1]);
    let job = cluster.alice.submit("--gpus 1", &gate("go"));
    let first_points = |cluster: &Cluster| {
        [format!("jobs/{job}/usage"), "pools/usage".to_owned()]
            .map(|path| cluster.get(&path)[0]["points"][0].clone())
    };
    until("there are points", || first_points(&cluster).iter().all(Value::is_object));
    let before = first_points(&cluster);
    let context = jetstream_of(&cluster);
    let records = || {
        let charts = cluster.runtime.block_on(context.get_stream("REMUDA_CHARTS"));
        charts.ok().map(|charts| charts.cached_info().state.messages)
    };
    // One save may be under way, and each takes a record for the pool and one for the job.
    let earlier = records();
    until("they are stored, if there is a place for them", || {
        records() >= earlier.map(|count| count + 4)
    });
    cluster.coordinator.kill();
    cluster.start_coordinator();
    until("the first points are back", || first_points(&cluster) == before);
}
