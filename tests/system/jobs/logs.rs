//! Logs: live, exact, bounded, and kept.

use std::{fs, os::unix::fs::MetadataExt, time::SystemTime};

use async_nats::jetstream;
use futures_util::StreamExt;
use remuda_common::base::time::Timestamp;
use remuda_harness::{Cluster, Image, Setup, USER_ID, assert_has, until};

use crate::{cluster, cluster_with, gate, sandbox};

fn until_logs_are_stored(cluster: &Cluster) {
    let attempts = cluster.agent_state("a").join("attempts");
    until("the logs are stored", || fs::read_dir(&attempts).unwrap().next().is_none());
}

/// One of the cluster's streams, as the coordinator sees it.
pub fn stream(cluster: &Cluster, name: &str) -> jetstream::stream::Stream {
    let context = jetstream_of(cluster);
    cluster.runtime.block_on(context.get_stream(name)).unwrap()
}

pub fn jetstream_of(cluster: &Cluster) -> jetstream::Context {
    let options = cluster.nats_options("coordinator");
    cluster
        .runtime
        .block_on(async { jetstream::new(options.connect(cluster.nats_url()).await.unwrap()) })
}

/// The size of the log store.
pub fn stored_bytes(cluster: &Cluster) -> u64 {
    stream(cluster, "REMUDA_LOGS").cached_info().state.bytes
}

/// Runs a line of shell as alice, with `$0` for remuda, and returns its stdout.
fn in_shell(cluster: &Cluster, line: &str) -> String {
    let alice = &cluster.alice;
    alice.other("/bin/sh", &["-c", line, alice.binary.to_str().unwrap()]).finish().ok()
}

/// Every byte value, in no simple order.
pub fn noise(length: u32) -> Vec<u8> {
    (0..length).map(|n| (n.wrapping_mul(2_654_435_761) >> 13) as u8).collect()
}

#[test]
fn a_log_is_live_byte_for_byte_and_outlives_its_container_and_node() {
    let mut cluster = cluster(&[0]);
    let bytes = noise(3_000_000);
    fs::write(cluster.shared("noise"), &bytes).unwrap();
    let script =
        format!(r"printf '\r 10%%' >&2; {}; cat noise; printf '\r100%%\377' >&2", gate("go"));
    let mut run = cluster.alice.script("run", "", &script);
    run.until_output("\r 10%");
    assert_eq!(
        cluster.alice.call(&["logs", "1"]).stderr,
        "\r 10%",
        "without -f it returns at once"
    );
    cluster.open_gate("go");
    let live = run.finish();

    until_logs_are_stored(&cluster);
    cluster.kill_agent("a");
    for outcome in
        [live, cluster.alice.call(&["logs", "1"]), cluster.alice.call(&["logs", "-f", "1"])]
    {
        assert_eq!(outcome.code, Some(0));
        assert_eq!(&outcome.stderr_bytes[..], &b"\r 10%\r100%\xff"[..]);
        assert!(outcome.stdout_bytes == bytes);
    }
}

#[test]
fn a_log_past_its_limit_drops_its_middle_and_the_output_file_does_not() {
    let cluster =
        cluster_with(Setup { agent_limits: "log_size = '64K'", ..Setup::with_gpus(&[0]) });
    let job = cluster.alice.submit("--name ../n --output out/%x-%j.log", "seq 200000");
    cluster.alice.call(&["wait", &job]).ok();
    let whole: String = (1..=200_000).map(|n| format!("{n}\n")).collect();
    let file = cluster.shared("out/___n-1.log");
    assert!(fs::read_to_string(&file).unwrap() == whole);
    assert_eq!(file.metadata().unwrap().uid(), USER_ID);

    until_logs_are_stored(&cluster);
    let log = cluster.alice.call(&["logs", &job]);
    assert!(log.stdout.starts_with("1\n2\n3\n") && log.stdout.ends_with("199999\n200000\n"));
    assert!((48_000..=65_536).contains(&log.stdout.len()), "{}", log.stdout.len());
    assert_has!(
        log.stderr,
        format!("{} bytes of this log were dropped", whole.len() - log.stdout.len())
    );
}

#[test]
fn a_run_with_a_slow_reader_loses_nothing() {
    let cluster = cluster(&[0]);
    let line = format!(
        "$0 run -- sh -c 'seq -f %0999g 200000; touch printed' | (timeout 30 sh -c '{}'; wc -l)",
        gate("printed")
    );
    assert_eq!(in_shell(&cluster, &line), "200000\n");
}

#[test]
fn a_run_loses_nothing_past_every_limit_and_its_job_waits_for_the_reader() {
    let cluster = cluster_with(Setup {
        agent_limits: "log_size = '64K'\nlog_buffer = '1M'",
        coordinator_limits: "log_store = '1M'",
        ..Setup::with_gpus(&[0])
    });
    let run = "$0 run -- sh -c 'touch started; seq -f %0999g 40000; touch printed'";
    let reader = format!("{}; sleep 3; [ -e printed ] || cksum", gate("started"));
    assert_eq!(
        in_shell(&cluster, &format!("{run} | ({reader})")),
        in_shell(&cluster, "seq -f %0999g 40000 | cksum")
    );
    until_logs_are_stored(&cluster);
    assert!(cluster.alice.call(&["logs", "1"]).stdout.len() <= 65_536);
}

#[test]
fn a_run_whose_output_has_a_gap_fails() {
    let cluster = cluster(&[0]);
    // This frame has one byte at offset 99, so the 93 bytes before it are missing.
    let frame = r"\1\0\0\0\0\0\0\0\143\0\0\0\1x";
    let script = format!("echo hello; printf '{frame}' > /.remuda/log/99.log");
    assert_has!(cluster.alice.run("", &script).fails_with(1), "not whole: it lacks 93 bytes");
}

#[test]
fn a_log_that_is_larger_than_its_nodes_disk_is_stored_whole_and_compressed() {
    let sandbox = sandbox();
    sandbox.small_disk("shared/state-a", "64m");
    let setup = Setup { agent_limits: "least_free_disk = '1M'", ..Setup::with_gpus(&[0]) };
    let cluster = Cluster::start(sandbox, setup);
    let script = "seq -f %0999g 80000; du -sm /.remuda/log | cut -f1 > megabytes";
    let job = cluster.alice.submit("", script);
    cluster.alice.call(&["wait", &job]).ok();
    until_logs_are_stored(&cluster);
    assert_eq!(
        in_shell(&cluster, "$0 logs 1 | cksum"),
        in_shell(&cluster, "seq -f %0999g 80000 | cksum")
    );
    assert!(cluster.alice.read("megabytes").trim().parse::<u32>().unwrap() <= 10);
    assert!(stored_bytes(&cluster) < 8_000_000);
}

#[test]
fn a_running_jobs_log_is_read_while_its_node_is_down() {
    let mut cluster = cluster(&[0]);
    let script = format!("echo one; {}; seq 100000; {}; echo end", gate("more"), gate("end"));
    let job = cluster.alice.submit("", &script);
    until("the first line is stored", || stored_bytes(&cluster) > 0);
    cluster.kill_agent("a");
    let so_far = cluster.alice.call(&["logs", &job]);
    assert_eq!(so_far.stdout, "one\n");
    assert_has!(so_far.fails_with(1), "the log is on a, which is not answering");

    cluster.start_agent("a");
    cluster.open_gate("more");
    cluster.alice.until_log(&job, "100000");
    cluster.coordinator.kill();
    cluster.start_coordinator();
    cluster.open_gate("end");
    until_logs_are_stored(&cluster);
    let lines: String = (1..=100_000).map(|n| format!("{n}\n")).collect();
    assert!(cluster.alice.call(&["logs", &job]).ok() == format!("one\n{lines}end\n"));
}

#[test]
fn each_line_has_the_time_at_which_it_was_written() {
    let cluster = cluster(&[0]);
    let now = || Timestamp::from(SystemTime::now());
    let start = now();
    let job =
        cluster.alice.submit("", &format!("printf 'one\\ntw'; {}; echo o; echo three", gate("go")));
    cluster.alice.until_log(&job, "tw");
    let between = now();
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &job]).ok();
    until_logs_are_stored(&cluster);

    let log = cluster.alice.call(&["logs", "--timestamps", &job]).ok();
    let lines = log.lines().map(|line| line.split_once(' ').unwrap());
    let (times, texts): (Vec<Timestamp>, Vec<_>) =
        lines.map(|(time, text)| (time.parse::<Timestamp>().unwrap(), text)).unzip();
    assert_eq!(texts, ["one", "two", "three"]);
    assert!([start, times[0], times[1], between, times[2], now()].is_sorted(), "{log}");

    let token = format!("Bearer {}", cluster.token("alice"));
    let get = |query| {
        cluster.rest(&format!("/api/v1/jobs/1/log?{query}"), &[("authorization", &token)], None).1
    };
    assert_eq!(get("timestamps=true"), log);
    assert!(get("format=frames").starts_with("\x01\0\0\0\0\0\0\0\0\0\0\0\x06one\ntw"));
}

#[test]
fn a_full_store_evicts_from_the_heaviest_user() {
    let cluster =
        cluster_with(Setup { coordinator_limits: "log_store = '2M'", ..Setup::with_gpus(&[0]) });
    let bob = cluster.add_user("bob", USER_ID + 1);
    let carol = cluster.add_user("carol", USER_ID + 2);
    bob.run("", "echo kept").ok();
    carol.run("", "true").ok();
    // An earlier release's keys name no user. Bob has a little under such a key, and carol a lot.
    let context = jetstream_of(&cluster);
    for key in ["1-0-9.a"].into_iter().chain(["2-0-9.a"; 15]) {
        let payload = vec![0; 100_000].into();
        let publish = context.publish(format!("remuda.store.logs.{key}"), payload);
        cluster.runtime.block_on(async { publish.await.unwrap().await.unwrap() });
    }

    let job = cluster.alice.submit("", "head -c 4000000 /dev/urandom; echo last");
    cluster.alice.call(&["wait", &job]).ok();
    until_logs_are_stored(&cluster);
    assert_eq!(bob.call(&["logs", "1"]).ok(), "kept\n");
    let flood = cluster.alice.call(&["logs", &job]);
    assert!(flood.stdout_bytes.ends_with(b"last\n"));
    assert_has!(flood.stderr, "dropped here, for lack of room");
    let logs = stream(&cluster, "REMUDA_LOGS");
    let old_messages = |key: &str| {
        let subjects = logs.info_with_subjects(format!("remuda.store.logs.{key}"));
        cluster.runtime.block_on(async { subjects.await.unwrap().next().await.unwrap().unwrap().1 })
    };
    assert_eq!(old_messages("1-0-9.a"), 1);
    assert!((8..=10).contains(&old_messages("2-0-9.a")), "carol and alice end with equal shares");
}

#[test]
fn the_store_stops_growing_on_a_head_that_is_short_of_disk() {
    let store = "keep_free = '900T'".to_owned();
    let cluster = cluster_with(Setup { store, ..Setup::with_gpus(&[0]) });
    let job = cluster.alice.submit("", "head -c 30000000 /dev/urandom; echo last");
    cluster.alice.call(&["wait", &job]).ok();
    until_logs_are_stored(&cluster);
    assert!((15 << 20..=18 << 20).contains(&stored_bytes(&cluster)));
    assert!(cluster.alice.call(&["logs", &job]).stdout_bytes.ends_with(b"last\n"));
}

#[test]
fn a_job_with_an_image_writes_its_output_file_too() {
    let cluster = cluster(&[0]);
    let image = Image::with_shell(&[]);
    let file = cluster.sandbox.path("home-alice/logs/out");
    let flags = format!("--image {} --output {}", image.name, file.display());
    assert_eq!(cluster.alice.run(&flags, "echo both").ok(), "both\n");
    assert_eq!(fs::read_to_string(file).unwrap(), "both\n");
    assert_has!(
        cluster.alice.run("--output /etc/out", "true").fails_with(2),
        "not on the allow-list"
    );
}

#[test]
fn a_job_cannot_make_the_agent_read_another_file() {
    let cluster = cluster(&[0]);
    // The file holds a valid log frame, so it would be shown if the agent followed the link.
    let frame = [&[1, 0, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0, 6][..], b"secret"].concat();
    let secret = cluster.sandbox.write("secret", frame);
    let script =
        format!("echo hello; cd /.remuda/log; ln -s {} 9.log; mkfifo 8.log", secret.display());
    assert_eq!(cluster.alice.run("", &script).ok(), "hello\n");
    until_logs_are_stored(&cluster);
    assert_eq!(cluster.alice.call(&["logs", "1"]).ok(), "hello\n");
}

#[test]
fn a_run_whose_reader_has_gone_cancels_its_job() {
    let cluster = cluster(&[0]);
    let mut shell = cluster.alice.clone();
    shell.binary = "/bin/sh".into();
    let line = format!(
        "{} run -- sh -c 'while echo y; do sleep 0.1; done' | head -1",
        cluster.alice.binary.display()
    );
    assert_eq!(shell.call(&["-c", &line]).ok(), "y\n");
    cluster.alice.until_job("1", "state", "cancelled");
}

#[test]
fn a_process_that_outlives_the_command_may_finish_writing_but_cannot_keep_the_job() {
    let cluster = cluster(&[0]);
    let script = "sleep 1000 & exec > >(sleep 0.3; tee copy); echo last";
    assert_eq!(cluster.alice.call(&["run", "--", "bash", "-c", script]).ok(), "last\n");
}
