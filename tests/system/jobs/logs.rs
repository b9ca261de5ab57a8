//! Logs: live, exact, bounded, and kept.

use std::{fs, os::unix::fs::MetadataExt};

use remuda_harness::{Cluster, Image, Setup, USER_ID, assert_has, until};

use crate::{cluster, cluster_with, gate};

fn until_logs_are_stored(cluster: &Cluster) {
    let attempts = cluster.agent_state("a").join("attempts");
    until("the logs are stored", || fs::read_dir(&attempts).unwrap().next().is_none());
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
