//! The fence: an attempt on a lost node never writes beside the attempt that replaces it.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use remuda_harness::{Cluster, Image, Setup, USER_ID, until};

use super::lost_nodes::cluster_with_short_timeouts;
use crate::{SMALL, cluster_with, nodes::disks::serve_nfs, sandbox};

/// Writes to `PREFIX` followed by the task's index. The first attempt writes `old` for ever.
/// A later attempt writes `new` for a second.
fn writer(prefix: impl AsRef<Path>) -> String {
    format!(
        "rows={}$REMUDA_TASK_INDEX
        if [ -s $rows ]; then for i in 1 2 3 4 5; do echo new >> $rows; sleep 0.2; done; exit; fi
        while :; do echo old >> $rows; sleep 0.1; done",
        prefix.as_ref().display()
    )
}

fn rows(file: &Path) -> Vec<String> {
    fs::read_to_string(file).unwrap_or_default().lines().map(str::to_owned).collect()
}

fn until_written(files: &[PathBuf]) {
    until("each task writes", || files.iter().all(|file| !rows(file).is_empty()));
}

#[track_caller]
fn assert_no_overlap(files: &[PathBuf]) {
    for file in files {
        let mut writers = rows(file);
        writers.dedup();
        assert_eq!(writers, ["old", "new"], "the writers of {}", file.display());
    }
}

fn marks_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.starts_with(".remuda")).collect()
}

/// Submits jobs while a node is drained, so that they can later move there.
fn while_drained<T>(cluster: &Cluster, node: &str, submit: impl FnOnce() -> T) -> T {
    cluster.admin.call(&["drain", node]).ok();
    let submitted = submit();
    cluster.admin.call(&["resume", node]).ok();
    submitted
}

#[test]
fn attempts_that_outlive_their_agent_never_write_beside_their_successors() {
    let image = Image::of(&["/bin/sh", "/bin/sleep"], &[]);
    let sandbox = sandbox();
    // Alice cannot write to the top of this second shared directory.
    let data = sandbox.directory("data");
    fs::set_permissions(&data, Permissions::from_mode(0o755)).unwrap();
    let own = data.join("alice");
    fs::create_dir(&own).unwrap();
    chown(&own, Some(USER_ID), None).unwrap();
    let setup = Setup {
        coordinator_limits: "suspect_after = '4s'\nlost_after = '6s'",
        more_shared: vec![data.clone()],
        ..Setup::with_gpus(&[0, 0])
    };
    let mut cluster = Cluster::start(sandbox, setup);
    let directories = [cluster.shared(""), own.clone(), cluster.sandbox.path("home-alice")];
    let files = [
        cluster.shared("array0"),
        cluster.shared("array1"),
        own.join("plain0"),
        own.join("image0"),
    ];
    let [array, plain, in_image] = while_drained(&cluster, "b", || {
        let image =
            format!("--image {} --workdir /tmp --mount {}:/data", image.name, data.display());
        let jobs = [
            ("--array 0-1", writer("array")),
            ("", writer(own.join("plain"))),
            (&image[..], writer("/data/alice/image")),
        ];
        let jobs =
            jobs.map(|(flags, script)| cluster.alice.submit(&format!("{SMALL} {flags}"), &script));
        until_written(&files);
        jobs
    });
    assert!(directories.iter().all(|directory| marks_in(directory).is_empty()));

    cluster.kill_agent("a");
    cluster.alice.call(&["wait", &array, &plain, &in_image]).ok();
    assert_no_overlap(&files);
    until("the old attempts have removed their marks", || {
        directories.iter().all(|directory| marks_in(directory).is_empty())
    });
}

#[test]
fn no_task_of_a_gang_starts_while_a_task_under_a_paused_agent_can_write() {
    let cluster = cluster_with_short_timeouts(&[0, 0, 0]);
    let script =
        "tag=$([ $REMUDA_ATTEMPT = 1 ] && echo old || echo new); touch up$REMUDA_TASK_INDEX
        for i in 1 2 3 4 5; do echo $tag >> rows; sleep 0.2; done
        while [ $tag = old ]; do echo $tag >> rows; sleep 0.1; done";
    let job = while_drained(&cluster, "c", || {
        let job = cluster.alice.submit(&format!("{SMALL} --nodes 2"), script);
        until("both tasks run", || ["up0", "up1"].iter().all(|name| cluster.shared(name).exists()));
        job
    });
    cluster.agents["a"].signal(Signal::SIGSTOP);
    cluster.alice.call(&["wait", &job]).ok();
    assert_no_overlap(&[cluster.shared("rows")]);
}

#[test]
fn an_operators_word_that_a_node_is_gone_causes_no_overlap() {
    let mut cluster = cluster_with(Setup {
        coordinator_limits: "suspect_after = '4s'",
        ..Setup::with_gpus(&[0, 0, 0])
    });
    let files = [cluster.shared("a0"), cluster.shared("b0")];
    let [on_a, on_b] = while_drained(&cluster, "c", || {
        let submit = |node: &str, file: &PathBuf| {
            let job = cluster.alice.submit(&format!("{SMALL} --on-node-loss wait"), &writer(node));
            until_written(std::slice::from_ref(file));
            job
        };
        let on_a = while_drained(&cluster, "b", || submit("a", &files[0]));
        cluster.admin.call(&["drain", "a"]).ok();
        [on_a, submit("b", &files[1])]
    });
    cluster.kill_agent("a");
    cluster.kill_agent("b");
    cluster.admin.call(&["node", "remove", "b"]).ok();
    until("a is silent", || cluster.admin.call(&["node", "lost", "a"]).code == Some(0));
    cluster.alice.call(&["wait", &on_a, &on_b]).ok();
    assert_no_overlap(&files);
}

#[test]
fn the_retry_of_a_job_that_was_cancelled_on_a_silent_node_does_not_run_beside_it() {
    let mut cluster = cluster_with_short_timeouts(&[0, 0]);
    let files = [cluster.shared("rows0")];
    let job = while_drained(&cluster, "b", || {
        let job = cluster.alice.submit(SMALL, &writer("rows"));
        until_written(&files);
        job
    });
    cluster.kill_agent("a");
    cluster.alice.call(&["cancel", &job]).ok();
    until("the job has ended", || cluster.alice.show(&job)["state"] == "cancelled");
    let retry = cluster.alice.call(&["retry", &job]).ok();
    cluster.alice.call(&["wait", retry.trim()]).ok();
    assert_no_overlap(&files);
}

#[test]
fn an_attempt_is_frozen_only_while_both_the_heads_and_a_shared_disk_are_away() {
    const LEASE: Duration = Duration::from_secs(4);
    let sandbox = sandbox();
    sandbox.directory("export/bob");
    let server = serve_nfs(&sandbox);
    let setup = Setup {
        coordinator_limits: "suspect_after = '4s'",
        more_shared: vec![sandbox.path("nfs")],
        ..Setup::with_gpus(&[0])
    };
    let mut cluster = Cluster::start(sandbox, setup);
    let file = cluster.shared("rows");
    let job = cluster.alice.submit(SMALL, "until [ -e go ]; do echo >> rows; sleep 0.1; done");
    let init = cluster.pid_of(&job);
    until_written(std::slice::from_ref(&file));
    let is_frozen = || {
        let children = fs::read_to_string(format!("/proc/{init}/task/{init}/children")).unwrap();
        let command = children.split(' ').next().unwrap();
        fs::read_to_string(format!("/proc/{command}/status")).unwrap().contains("T (stopped)")
    };
    let assert_it_outlasts_a_lease = || {
        let began = Instant::now();
        until("a lease has passed", || began.elapsed() > LEASE * 3 / 2);
        let written = rows(&file).len();
        until("it still writes", || rows(&file).len() > written + 2);
    };

    server.signal(Signal::SIGSTOP);
    assert_it_outlasts_a_lease();
    cluster.coordinator.kill();
    until("it is frozen", is_frozen);

    // Another user knows the attempt's id, but not the rest of its mark's name.
    let forged = format!(".remuda-superseded-{job}-0-1");
    cluster.open_gate(&forged);
    cluster.open_gate(&format!("{forged}-{}", "0".repeat(24)));
    server.signal(Signal::SIGCONT);
    assert_it_outlasts_a_lease();

    cluster.start_coordinator();
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &job]).ok();
    assert_eq!(cluster.alice.show(&job)["tasks"][0]["attempt"], 1);
}
