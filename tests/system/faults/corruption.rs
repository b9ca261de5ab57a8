//! Stored state that is corrupt, truncated or rolled back, and a NATS that acknowledges what it has
//! not stored.

use std::{fs, path::PathBuf, process::Command};

use async_nats::jetstream::{self, stream::Stream};
use futures_util::StreamExt;
use remuda_harness::{Cluster, Setup, assert_has, until};
use serde_json::Value;

use crate::{SMALL, cluster, cluster_with, faults::crashes::stream_info, gate};

fn with_stream<T>(cluster: &Cluster, name: &str, work: impl AsyncFnOnce(Stream) -> T) -> T {
    cluster.runtime.block_on(async {
        let client = cluster.nats_options("coordinator").connect(cluster.nats_url()).await.unwrap();
        work(jetstream::new(client).get_stream(name).await.unwrap()).await
    })
}

fn journal_length(cluster: &Cluster) -> u64 {
    stream_info(cluster, "REMUDA_JOURNAL").last_sequence
}

/// The newest record of the journal that holds `text`. A node's report can follow any record at once,
/// so the last record need not be the one that a test has just caused.
fn record_that_holds(cluster: &Cluster, text: &str) -> u64 {
    let length = journal_length(cluster);
    with_stream(cluster, "REMUDA_JOURNAL", async |journal| {
        for sequence in (1..=length).rev() {
            let record = journal.get_raw_message(sequence).await.unwrap();
            if String::from_utf8_lossy(&record.payload).contains(text) {
                return sequence;
            }
        }
        panic!("no record holds {text}");
    })
}

fn until_high_water_mark_is_saved(cluster: &Cluster) {
    let length = journal_length(cluster);
    let file = cluster.sandbox.path("coordinator/journal.mark");
    until("the head has saved the journal's length", || {
        let mark = serde_json::from_slice::<Value>(&fs::read(&file).unwrap_or_default());
        mark.is_ok_and(|mark| mark["sequence"].as_u64() >= Some(length))
    });
}

fn repair(cluster: &Cluster, flags: &[&str]) -> String {
    let root = cluster.sandbox.directory("root/etc/remuda");
    fs::copy(cluster.sandbox.path("coordinator.toml"), root.join("coordinator.toml")).unwrap();
    let output = cluster
        .admin
        .with_env("REMUDA_ROOT", cluster.sandbox.path("root"))
        .call(&[&["repair"], flags].concat());
    assert_eq!(output.code, Some(0), "{}", output.stderr);
    output.stderr
}

/// Asserts that the coordinator refuses to start, for this cause, until `remuda repair --yes` has
/// run. Returns the log of the coordinator that then starts.
fn refuses_until_repaired(cluster: &mut Cluster, cause: &str) -> String {
    for _ in 0..2 {
        let stderr = cluster.spawn_coordinator().finish().fails_with(1);
        assert_has!(stderr, cause);
        assert_has!(stderr, "`remuda repair`");
        assert_has!(repair(cluster, &[]), cause);
    }
    repair(cluster, &["--yes"]);
    cluster.start_coordinator();
    cluster.admin.call(&["review", "--confirm"]).ok();
    cluster.coordinator.stderr()
}

/// Starts a job that runs until the gate `go` opens.
fn run_until_go(cluster: &Cluster) -> String {
    let job = cluster.alice.submit(
        &format!("{SMALL} --gpus 1"),
        &format!("echo up; {}; touch ended-$REMUDA_JOB_ID", gate("go")),
    );
    cluster.alice.until_log(&job, "up");
    job
}

fn copy(from: PathBuf, to: PathBuf) {
    let _may_not_exist = fs::remove_dir_all(&to);
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

#[test]
fn a_gap_in_the_journal_is_never_skipped_and_a_repair_saves_what_follows_it() {
    let mut cluster = cluster(&[1]);
    let running = run_until_go(&cluster);
    let lost = cluster.alice.submit("--gpus 1 --name in-the-gap", "true");
    let gap = record_that_holds(&cluster, "in-the-gap");
    let later = cluster.alice.submit("--gpus 1 --name later", "true");
    let bob = cluster.add_user("bob", 42_421);
    cluster.coordinator.kill();
    with_stream(&cluster, "REMUDA_JOURNAL", async |journal| {
        journal.delete_message(gap).await.unwrap()
    });

    let stderr =
        refuses_until_repaired(&mut cluster, &format!("record {gap} of the journal is missing"));
    assert_has!(stderr, "1 could not be read");
    assert_has!(stderr, format!("`remuda cancel`: {later}"));
    assert_has!(cluster.admin.call(&["audit"]).ok(), "repair the journal");
    bob.call(&["show", &lost]).fails_with(2);
    assert_eq!(bob.show(&later)["held_by"], "remuda");
    cluster.open_gate("go");
    cluster.admin.call(&["release", &later]).ok();
    cluster.alice.call(&["wait", &running, &later]).ok();
    assert_eq!(cluster.alice.show(&running)["tasks"][0]["attempt"], 1);

    cluster.coordinator.kill();
    cluster.start_coordinator();
    assert!(
        cluster.alice.submit("", "true").parse::<u64>().unwrap() > 1000,
        "an id could be given twice"
    );
}

#[test]
fn a_monitor_is_cut_off_from_a_repair_until_its_review() {
    let mut cluster = cluster(&[]);
    let [during, after] = [(); 2].map(|()| cluster.nats_options("monitor"));
    let events = cluster.runtime.block_on(during.connect(cluster.nats_url())).unwrap();
    cluster.coordinator.kill();
    repair(&cluster, &["--yes"]);
    cluster.start_coordinator();
    until("NATS has cut the monitor off", || {
        events.connection_state() != async_nats::connection::State::Connected
    });
    cluster.admin.call(&["review", "--confirm"]).ok();
    cluster.runtime.block_on(after.connect(cluster.nats_url())).unwrap();
}

#[test]
fn zeroed_or_missing_blocks_of_the_journal_stop_the_coordinator_until_it_is_repaired() {
    let corruptions: [fn(&mut Vec<u8>, usize); 2] = [
        |block, from| block[from + 200..from + 700].fill(0),
        |block, from| block.truncate(from + 200),
    ];
    for corrupt in corruptions {
        let mut cluster = cluster(&[]);
        let account = fs::read_dir(cluster.sandbox.path("nats/jetstream"))
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        let file = account.join("streams/REMUDA_JOURNAL/msgs/1.blk");
        let kept = cluster.alice.submit("--wait-for-nodes --name kept", "true");
        let intact_length = fs::read(&file).unwrap().len();
        for _ in 0..3 {
            cluster.alice.submit("--wait-for-nodes", "true");
        }
        until_high_water_mark_is_saved(&cluster);
        cluster.coordinator.kill();
        cluster.nats.kill();
        let mut block = fs::read(&file).unwrap();
        corrupt(&mut block, intact_length);
        fs::write(&file, block).unwrap();
        cluster.start_nats();

        refuses_until_repaired(&mut cluster, "the journal");
        assert_eq!(cluster.alice.show(&kept)["name"], "kept");
    }
}

#[test]
fn a_rolled_back_store_is_detected_and_jobs_that_started_since_keep_running() {
    for is_whole_head_rolled_back in [false, true] {
        let mut cluster = cluster(&[2]);
        let known = run_until_go(&cluster);
        let directories =
            if is_whole_head_rolled_back { &["nats", "coordinator"][..] } else { &["nats"] };
        until_high_water_mark_is_saved(&cluster);
        for name in directories {
            copy(cluster.sandbox.path(name), cluster.sandbox.path(&format!("old-{name}")))
        }
        let unknown = run_until_go(&cluster);
        until_high_water_mark_is_saved(&cluster);
        if is_whole_head_rolled_back {
            cluster.coordinator.kill();
        }
        cluster.nats.kill();
        for name in directories {
            copy(cluster.sandbox.path(&format!("old-{name}")), cluster.sandbox.path(name))
        }
        cluster.start_nats();

        if is_whole_head_rolled_back {
            // The high-water mark was rolled back too, so only the node knows of the later job. It
            // must still know after a restart of its agent.
            cluster.kill_agent("a");
            cluster.start_agent("a");
            cluster.start_coordinator();
            cluster.alice.until_node("reason", "`remuda repair`");
            repair(&cluster, &["--yes"]);
            cluster.coordinator.until_output("the journal is repaired");
            until("the coordinator serves again", || {
                cluster.admin.call(&["review", "--confirm"]).code == Some(0)
            });
        } else {
            assert_has!(cluster.coordinator.finish().fails_with(1), "though it has had");
            refuses_until_repaired(&mut cluster, "though it has had");
        }
        cluster.alice.until_node("warnings", &format!("job {unknown} began"));
        cluster.open_gate("go");
        cluster.alice.call(&["wait", &known]).ok();
        until("the other has ended too", || cluster.shared(&format!("ended-{unknown}")).exists());
        assert_eq!(cluster.docker.creates().len(), 2);
    }
}

#[test]
fn a_damaged_snapshot_falls_back_to_an_older_one_and_a_damaged_index_is_rebuilt() {
    let mut cluster =
        cluster_with(Setup { coordinator_limits: "snapshot_every = '1K'", ..Setup::default() });
    until("the journal is trimmed", || {
        cluster.alice.call(&["cancel", &cluster.alice.submit("--wait-for-nodes", "true")]).ok();
        stream_info(&cluster, "REMUDA_SNAPSHOTS").first_sequence > 1
    });
    let before = cluster.alice.json(&["jobs", "--finished"]);
    let lose_newest = |cluster: &mut Cluster, count: usize| {
        cluster.coordinator.kill();
        with_stream(cluster, "REMUDA_SNAPSHOTS", async |snapshots| {
            let mut manifests = Vec::new();
            let mut from = 1;
            while let Ok(found) = snapshots
                .get_first_raw_message_by_subject("remuda.store.snapshots.manifest", from)
                .await
            {
                manifests.push(found.sequence);
                from = found.sequence + 1;
            }
            for manifest in manifests.iter().rev().take(count) {
                drop(snapshots.delete_message(manifest - 1).await);
            }
        });
    };
    lose_newest(&mut cluster, 1);
    for file in fs::read_dir(cluster.sandbox.path("coordinator")).unwrap().flatten() {
        if file.file_name().to_string_lossy().contains(".sqlite") {
            fs::write(file.path(), [7; 8192]).unwrap();
        }
    }
    cluster.start_coordinator();
    assert_has!(cluster.coordinator.stderr(), "passing over a damaged snapshot");
    assert_eq!(cluster.alice.json(&["jobs", "--finished"]), before);

    lose_newest(&mut cluster, usize::MAX);
    assert_has!(
        cluster.spawn_coordinator().finish().fails_with(1),
        "record 1 of the journal is missing"
    );
    repair(&cluster, &["--yes"]);
    assert_has!(cluster.spawn_coordinator().finish().fails_with(2), "`remuda restore`");
}

#[test]
fn an_acknowledgement_with_sequence_0_confirms_nothing() {
    let mut cluster = cluster(&[]);
    let subjects = "remuda.store.journal.>";
    let length = journal_length(&cluster);
    let client = cluster
        .runtime
        .block_on(cluster.nats_options("coordinator").connect(cluster.nats_url()))
        .unwrap();
    let listen_on = |subject: &str| {
        let config = with_stream(&cluster, "REMUDA_JOURNAL", async |journal| {
            journal.cached_info().config.clone()
        });
        let config = jetstream::stream::Config { subjects: vec![subject.to_owned()], ..config };
        cluster.runtime.block_on(async {
            jetstream::new(client.clone()).update_stream(config).await.unwrap()
        });
    };
    // The test takes the stream's place, and answers as a replicated stream does for a message that
    // it has dropped.
    listen_on("elsewhere");
    let mut appends = cluster.runtime.block_on(client.subscribe(subjects)).unwrap();
    let mut submit = cluster.alice.script("submit", "--wait-for-nodes --name kept", "true");
    cluster.runtime.block_on(async {
        for _ in 0..3 {
            let reply = appends.next().await.unwrap().reply.unwrap();
            client
                .publish(reply, r#"{"stream":"REMUDA_JOURNAL","seq":0,"duplicate":true}"#.into())
                .await
                .unwrap();
        }
        appends.unsubscribe().await.unwrap();
    });
    assert!(submit.stdout().is_empty() && journal_length(&cluster) == length);

    listen_on(subjects);
    assert_eq!(submit.finish().ok(), "1\n");
    cluster.coordinator.kill();
    cluster.start_coordinator();
    assert_eq!(cluster.alice.show("1")["name"], "kept");
}
