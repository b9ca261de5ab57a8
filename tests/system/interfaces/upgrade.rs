//! Upgrades from an earlier release, with its real binary, while jobs run.
//!
//! `tests/run --upgrade COMMIT` builds that release, and runs these tests.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use remuda_harness::{Cli, HEADS, Process, Sandbox, Site, ThreeHeads, assert_has, until};
use serde_json::{Map, Value};

use super::formats::{until_answers_are_kept, words};
use crate::{SMALL, gate, noise};

const NEW_BINARY: &str = env!("CARGO_BIN_EXE_remuda");
const NODES: [&str; 2] = ["gpu01", "gpu02"];
/// The number of lines in the log of the first finished job.
const LOG_LINES: u32 = 300_000;

fn old_sandbox() -> Sandbox {
    Sandbox::new(env::var("REMUDA_OLD_BINARY").expect("tests/run --upgrade sets this"))
}

fn numbers_up_to(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Shell that prints numbered lines until the file `go` is in this directory, and then their count
/// on stderr.
fn count_until_go(directory: &Path) -> String {
    let go = directory.join("go");
    let go = go.display();
    format!("n=0; until [ -e {go} ]; do n=$((n + 1)); echo $n; sleep 0.05; done; echo $n >&2")
}

/// Asserts that a job of [`count_until_go`] has succeeded at its first attempt, with its whole log.
#[track_caller]
fn assert_counted_without_a_gap(user: &Cli, job: &str, flags: &[&str]) {
    user.call(&["wait", job]).ok();
    let log = user.call(&[&["logs", job], flags].concat());
    let count = log.stderr.trim().parse().unwrap_or_else(|_| panic!("{log:?}"));
    assert_eq!(log.ok(), numbers_up_to(count));
    for task in user.show(job)["tasks"].as_array().unwrap() {
        assert_eq!(task["attempt"], 1, "{task}");
    }
}

/// What commands print about things that no longer change.
fn record_answers(root: &Cli) -> Map<String, Value> {
    let commands = [
        "show 1",
        "show 2",
        "show 3",
        "show 4",
        "user list",
        "token list",
        "node list",
        "policy show",
        "reserve list",
        "usage --by job --since 2020-01-01",
        "events --job 1",
        "audit",
    ];
    let mut answers: Map<String, Value> =
        commands.iter().map(|command| (command.to_string(), root.json(&words(command)))).collect();
    // The room for a waiting job depends on what runs.
    answers["show 4"]["waiting"].as_object_mut().unwrap().remove("room_for");
    // An upgrade gives people's tokens an expiry.
    for token in answers["token list"].as_array_mut().unwrap() {
        if token["user"] == "bob" {
            token.as_object_mut().unwrap().remove("expires_at");
        }
    }
    answers
}

/// Leaves one of each kind of thing that is stored. Jobs 1 to 3 have finished, and job 4 is held.
fn fill(root: &Cli, alice: &Cli) {
    let policy = "access.users = ['@lab']\nclasses.default = {}\nclasses.vision.weight = 200\nclasses.booked.policy = 'reserve'";
    root.call_with_input(&words("policy apply -"), policy).ok();
    alice.call_with_input(&["secret", "set", "KEY"], "hush").ok();
    for line in [
        "user add ci --service --uid 990",
        "token create --monitor",
        "node label gpu01 rack=r1",
        "reserve create --nodes 1 --start 30d --time 1h --guests alice",
    ] {
        root.call(&words(line)).ok();
    }
    alice.write("project/data", noise(1, 3 << 20));
    let script = format!("cp data copy; seq {LOG_LINES}; printf '\\377end' >&2");
    alice.run(&format!("{SMALL} --gpus 1 --upload project --outputs copy"), &script).ok();
    alice
        .run(&format!("{SMALL} --retries 1 --retry-delay 1s"), "echo failing; exit 3")
        .fails_with(3);
    alice.run(&format!("{SMALL} --array 1-3 --gpus 0.5"), "true").ok();
    let flags = format!("{SMALL} --hold --upload project --input job:1 --secret KEY");
    alice.with_env("LR", "0.1").submit(&flags, "cmp data $(find . -name copy) && echo $KEY $LR");
}

/// Checks the logs, the files and the secret that [`fill`] has left.
#[track_caller]
fn assert_contents_are_kept(alice: &Cli, fetch_into: &str) {
    let log = alice.call(&["logs", "1"]);
    assert_eq!(log.stderr_bytes, b"\xffend");
    assert!(log.ok() == numbers_up_to(LOG_LINES));
    alice.call(&["fetch", "1", fetch_into]).ok();
    assert!(fs::read(alice.directory.join(fetch_into).join("copy")).unwrap() == noise(1, 3 << 20));
    alice.call(&["release", "4"]).ok();
    assert_eq!(alice.call(&["logs", "-f", "4"]).ok(), "hush 0.1\n");
}

/// The jobs that run while their cluster is upgraded.
struct Running {
    gang: String,
    with_files: String,
    array: String,
    ends_unattended: String,
    attached: Process,
}

impl Running {
    fn start(alice: &Cli, shared: &Path) -> Self {
        let count = count_until_go(shared);
        // Without a time limit, the gang would be kept off the node that is booked.
        let gang = alice.submit(&format!("{SMALL} --nodes 2 --gpus 1 --time 1h"), &count);
        let dataset = shared.join("dataset");
        fs::create_dir(&dataset).unwrap();
        fs::write(dataset.join("row"), "precious").unwrap();
        let flags = format!(
            "{SMALL} --upload project --outputs model --checkpoint state --mount {0}:{0} --mount {1}:/data:ro",
            shared.display(),
            dataset.display()
        );
        let with_files = alice.submit(&flags, &format!("{count}; cp /data/row model"));
        let array = alice.submit(&format!("{SMALL} --array 1-4%1"), &count);
        let ends_unattended = alice.submit(SMALL, &format!("echo 1; {}; echo 2", gate("end")));
        let mut attached = alice.script("run", SMALL, &count);
        attached.until_output("3");
        for job in [&gang, &with_files, &array, &ends_unattended] {
            alice.until_job(job, "state", "running");
        }
        Self { gang, with_files, array, ends_unattended, attached }
    }

    fn assert_all_end_well(mut self, alice: &Cli) {
        for task in ["main.0", "main.1"] {
            assert_counted_without_a_gap(alice, &self.gang, &["--task", task]);
        }
        assert_counted_without_a_gap(alice, &self.with_files, &[]);
        alice.call(&["fetch", &self.with_files, "trained"]).ok();
        assert_eq!(alice.read("trained/model"), "precious");
        assert_counted_without_a_gap(alice, &self.array, &["--task", "1"]);
        alice.call(&["wait", &self.ends_unattended]).ok();
        assert_eq!(alice.call(&["logs", &self.ends_unattended]).ok(), "1\n2\n");

        let attached = self.attached.finish();
        let count = attached.stderr.lines().find_map(|line| line.parse().ok()).unwrap();
        assert_eq!(attached.ok(), numbers_up_to(count));
    }
}

fn mounts_under(directory: &Path) -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let points = table.lines().filter_map(|line| line.split(' ').nth(1)).map(PathBuf::from);
    points.filter(|point| point.starts_with(directory)).collect()
}

#[test]
#[ignore = "needs an earlier release: tests/run --upgrade COMMIT"]
fn an_upgrade_loses_nothing_and_stops_no_job_and_the_old_backup_restores() {
    let mut site = Site::new(old_sandbox(), &["head", NODES[0], NODES[1]]);
    let shared = site.sandbox.directory("shared");
    let token = site.init("head", &["--group", "lab", "--shared", shared.to_str().unwrap()]);
    for node in NODES {
        site.host(node).set_up(&["join", &token]);
        site.host(node).set_limits("agent", "subtract_outside_use = false\nclean_below = '1M'");
    }
    site.until_ready("head", 2);
    let old_root = site.hosts["head"].root.clone();
    let old_alice = site.user_on("head", "alice");
    let bob = site.user_on("gpu01", "bob");
    bob.call(&["login", &old_root.call(&words("user add bob --role admin")).ok()]).ok();
    fill(&old_root, &old_alice);
    until("the logs are stored", || site.sandbox.containers().len() == site.hosts.len());
    let answers = record_answers(&old_root);
    old_root.call(&["backup", "old.backup"]).ok();
    let running = Running::start(&old_alice, &shared);

    // The head comes first. It must work with the nodes and the clients of the earlier release.
    site.host("head").upgrade_to(NEW_BINARY.as_ref());
    site.hosts["head"].until_serving();
    let root = site.hosts["head"].root.clone();
    let alice = site.user_on("head", "alice");
    site.until_ready("head", 2);
    until_answers_are_kept(&root, &answers);
    assert_eq!(bob.json(&["status"])["role"], "admin");
    for user in [&old_alice, &alice] {
        let flags = format!("{SMALL} --secret KEY");
        assert_eq!(user.with_env("LR", "0.2").run(&flags, "echo $KEY $LR").ok(), "hush 0.2\n");
    }

    // One job ends while no agent runs.
    for node in NODES {
        site.host(node).signal("agent", nix::sys::signal::Signal::SIGKILL);
    }
    alice.write("end", "");
    for node in NODES {
        site.host(node).upgrade_to(NEW_BINARY.as_ref());
    }
    alice.call(&["wait", &running.ends_unattended]).ok();
    site.until_ready("head", 2);
    for node in NODES {
        let state = site.hosts[node].path("var/lib/remuda");
        until("no user's directory is mounted in the state", || mounts_under(&state).is_empty());
    }
    fs::write(shared.join("go"), "").unwrap();
    running.assert_all_end_well(&alice);
    until_answers_are_kept(&root, &answers);
    assert_contents_are_kept(&alice, "after-upgrade");
    assert_eq!(alice.run(&format!("{SMALL} --gpus 1"), "echo new").ok(), "new\n");

    let head = site.host("head");
    head.services.clear();
    for directory in ["etc", "var", "run"] {
        fs::remove_dir_all(head.path(directory)).unwrap();
    }
    head.set_up(&["restore", "old.backup"]);
    head.until_serving();
    site.until_ready("head", 2);
    assert_has!(root.call(&["review", "--confirm"]).stderr, "access is back");
    until_answers_are_kept(&root, &answers);
    assert_contents_are_kept(&alice, "after-restore");
}

#[test]
#[ignore = "needs an earlier release: tests/run --upgrade COMMIT"]
fn three_heads_are_upgraded_one_at_a_time_while_a_job_runs() {
    let mut cluster = ThreeHeads::start(old_sandbox(), &NODES[..1], "");
    let alice = cluster.alice.clone();
    let finished = alice.submit(&cluster.flags(""), "echo before");
    alice.call(&["wait", &finished]).ok();
    let job = alice.submit(&cluster.flags("--gpus 1"), &count_until_go(&cluster.shared("")));
    alice.until_log(&job, "3");

    let leader = cluster.leader();
    let standbys = HEADS.into_iter().filter(|head| *head != leader);
    for head in standbys.chain([leader]) {
        cluster.site.host(head).upgrade_to(NEW_BINARY.as_ref());
        cluster.site.hosts[head].until_serving();
        cluster.until_standbys_are_ready();
        assert_eq!(alice.run(&cluster.flags(""), "echo during").ok(), "during\n");
    }
    cluster.site.host(NODES[0]).upgrade_to(NEW_BINARY.as_ref());
    fs::write(cluster.shared("go"), "").unwrap();
    assert_counted_without_a_gap(&alice, &job, &[]);
    assert_eq!(alice.call(&["logs", &finished]).ok(), "before\n");
}
