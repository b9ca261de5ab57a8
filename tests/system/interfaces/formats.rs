//! What one release has stored must open in every later one.
//!
//! Each directory in tests/formats is the fixture of one storage format, and is never changed. It holds
//! the state of a `remuda dev`, a backup of that state, and what some commands printed about it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use remuda_harness::{Cli, Dev, RECOVERY_KEY, until};
use serde_json::{Map, Value};

use crate::{SMALL, sandbox};

const FORMATS: [&str; 1] = ["1"];
const NODES: [&str; 2] = ["--fake-nodes", "2"];
/// The commands whose output a fixture records.
const RECORDED_COMMANDS: [&str; 13] = [
    "jobs --all --finished",
    "show 1",
    "show 2",
    "show 3",
    "show 4",
    "show 5",
    "user list",
    "token list",
    "secret list",
    "policy show",
    "usage --by job --since 2020-01-01",
    "events --job 1",
    "audit",
];

fn fixture(format: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(format).join(name)
}

pub fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// Describes each part of `old` that `new` lacks. A later release may add keys and rows, and may reword
/// a reason or a text. `home` differs because each sandbox has its own.
fn losses(place: &str, old: &Value, new: &Value) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), _) => old
            .iter()
            .filter(|(key, _)| !["reason", "text", "home"].contains(&key.as_str()))
            .flat_map(|(key, old)| losses(&format!("{place}.{key}"), old, &new[key]))
            .collect(),
        (Value::Array(old), Value::Array(rows)) if !rows.is_empty() => old
            .iter()
            .filter_map(|old| {
                let by_row = rows.iter().map(|row| losses(&format!("{place}[]"), old, row));
                by_row.min_by_key(Vec::len)
            })
            .flatten()
            .collect(),
        _ if old == new => Vec::new(),
        _ => vec![format!("{place} was {old}, and is {new}")],
    }
}

/// Waits until each command in `answers` prints all that it printed in an earlier release.
#[track_caller]
pub fn until_answers_are_kept(cli: &Cli, answers: &Map<String, Value>) {
    let mut printed = Vec::new();
    until("the commands print all that they did", || {
        let lost: Vec<String> = answers
            .iter()
            .flat_map(|(command, old)| losses(command, old, &cli.json(&words(command))))
            .collect();
        if lost != printed {
            eprintln!("still lost: {lost:#?}");
            printed = lost;
        }
        printed.is_empty()
    });
}

fn assert_data_is_intact(dev: &Dev, format: &str) {
    let answers = fs::read_to_string(fixture(format, "answers.json")).unwrap();
    until_answers_are_kept(&dev.cli, &serde_json::from_str(&answers).unwrap());
    let node = dev.cli.json(&["nodes"])[1].take();
    assert_eq!([&node["state"], &node["labels"]["rack"]], ["drained", "r2"]);
    assert_eq!(dev.cli.call(&["logs", "1"]).ok(), "made\n");
    dev.cli.call(&["release", "5"]).ok();
    assert_eq!(dev.cli.call(&["logs", "-f", "5"]).ok(), "uploaded\nsaved\nhush\n");
}

#[test]
fn a_state_directory_of_each_format_opens_with_all_its_data() {
    for format in FORMATS {
        let sandbox = sandbox();
        let archive = fixture(format, "dev.tar.gz");
        sandbox.cli(None).other("tar", &["-xf", archive.to_str().unwrap()]).finish().ok();
        assert_data_is_intact(&Dev::start(&sandbox, &NODES), format);
    }
}

#[test]
fn a_backup_of_each_format_is_restored_with_all_its_data() {
    for format in FORMATS {
        let sandbox = sandbox();
        let backup = fixture(format, "dev.backup");
        let mut restore = vec!["restore", backup.to_str().unwrap(), "--dir", "dev"];
        // The backup of format 1 is not encrypted.
        if format != "1" {
            restore.extend(["--key", RECOVERY_KEY]);
        }
        sandbox.cli(None).call(&restore).ok();
        let dev = Dev::start(&sandbox, &NODES);
        dev.cli.call(&["review", "--confirm"]).ok();
        assert_data_is_intact(&dev, format);
    }
}

/// Leaves one of each kind of thing that is stored: users, secrets, files, and jobs in several states.
fn populate(cli: &Cli) {
    cli.call(&words("user add ci --service --uid 990")).ok();
    cli.call_with_input(&["secret", "set", "KEY"], "hush").ok();
    cli.write("sent/note", "uploaded\n");
    cli.run(&format!("{SMALL} --gpus 1 --outputs result"), "echo saved > result; echo made").ok();
    cli.run(&format!("{SMALL} --retries 1 --retry-delay 1s"), "exit 3").fails_with(3);
    cli.run(&format!("{SMALL} --array 1-3 --gpus 0.5"), "true").ok();
    cli.run(&format!("{SMALL} --nodes 2 --gpus 2"), "true").ok();
    let flags = format!("{SMALL} --hold --upload sent --input job:1 --secret KEY");
    cli.submit(&flags, "cat $(find . -name note) $(find . -name result); echo $KEY");
}

#[test]
#[ignore = "for a new format: add it to FORMATS, then run tests/run --ignored write_the_newest"]
fn write_the_newest_format() {
    let sandbox = sandbox();
    let format = FORMATS[FORMATS.len() - 1];
    let path = |name| fixture(format, name).into_os_string().into_string().unwrap();
    assert!(!fixture(format, "answers.json").exists(), "that format has its fixture");
    fs::create_dir_all(path("")).unwrap();
    let mut dev = Dev::start(&sandbox, &NODES);
    fs::create_dir(dev.cli.directory.join("sent")).unwrap();
    populate(&dev.cli.with_env("PATH", "/usr/bin:/bin"));
    until("the logs are stored", || sandbox.containers().is_empty());

    // The fixture must have both snapshots and journal records. A restore writes snapshots, and the
    // changes after it go into the journal.
    dev.cli.back_up("first.backup");
    dev.process.kill();
    fs::rename(sandbox.path("shared/dev"), sandbox.path("first")).unwrap();
    dev.cli.call(&["restore", "first.backup", "--dir", "dev", "--key", RECOVERY_KEY]).ok();
    dev = Dev::start(&sandbox, &NODES);
    dev.cli.call(&["review", "--confirm"]).ok();
    let cli = dev.cli.with_env("PATH", "/usr/bin:/bin");
    let killed = cli.submit(&format!("{SMALL} --gpus 1"), "sleep 1000");
    cli.until_job(&killed, "state", "running");
    cli.call(&["cancel", "--kill", &killed]).ok();
    cli.call(&["wait", &killed]).fails_with(137);
    // Nothing that the recorded commands show may expire. Job 5 keeps the files of job 1 alive.
    let token = "token create --user ci";
    for line in ["policy set order first-come", "node label fake-2 rack=r2", "drain fake-2", token]
    {
        dev.cli.call(&words(line)).ok();
    }
    let answers = RECORDED_COMMANDS.map(|line| (line, dev.cli.json(&words(line))));
    fs::write(path("answers.json"), format!("{:#}\n", Value::from_iter(answers))).unwrap();
    dev.cli.back_up(&path("dev.backup"));
    dev.process.kill();
    let archive =
        ["--exclude=init-*", "--exclude=server.conf", "-czf", &path("dev.tar.gz"), "dev/state"];
    dev.cli.other("tar", &archive).finish().ok();
}
