//! `remuda run -- true` on an idle cluster, beside `docker run --rm` of the same container.

use std::{fs, process::Command, time::Instant};

use remuda_harness::{
    Dev, Image, Sandbox, docker,
    figures::{median, millis},
    until,
};
use serde_json::Value;

use crate::table::{self, Target};

const PAIRS: usize = 40;

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The `docker run` that makes the container that remuda makes, from a look at a real one.
fn same_container(sandbox: &Sandbox, dev: &Dev) -> Vec<String> {
    let job = dev.cli.call(&["submit", "--", "sleep", "1000"]).ok().trim().to_owned();
    dev.cli.until_job(&job, "state", "running");
    let found: Value =
        serde_json::from_str(&docker(&["inspect", &sandbox.containers()[0]])).unwrap();
    let config = &found[0]["Config"];
    let host = &found[0]["HostConfig"];
    let log = items(&host["Mounts"]).find(|mount| mount["Target"] == "/.remuda/log").unwrap();
    let attempt = text(&log["Source"]).trim_end_matches("/log").to_owned();
    let copy = text(&serde_json::json!(sandbox.path("attempt")));
    assert!(Command::new("cp").args(["-a", &attempt, &copy]).status().unwrap().success());
    dev.cli.call(&["cancel", &job]).ok();

    let mut arguments: Vec<String> = ["run", "--rm", "--log-driver=none"].map(String::from).into();
    let cpus = Value::from(host["NanoCpus"].as_f64().unwrap() / 1e9);
    for (flag, values) in [
        ("user", vec![&config["User"]]),
        ("hostname", vec![&config["Hostname"]]),
        ("cpus", vec![&cpus]),
        ("memory", vec![&host["Memory"]]),
        ("memory-swap", vec![&host["MemorySwap"]]),
        ("shm-size", vec![&host["ShmSize"]]),
        ("env", items(&config["Env"]).collect()),
        ("entrypoint", items(&config["Entrypoint"]).collect()),
        ("cap-drop", items(&host["CapDrop"]).collect()),
        ("cpuset-cpus", vec![&host["CpusetCpus"]]),
        ("group-add", items(&host["GroupAdd"]).collect()),
    ] {
        arguments.extend(values.into_iter().map(|value| format!("--{flag}={}", text(value))));
    }
    for option in items(&host["SecurityOpt"]).map(text) {
        // Docker's API takes the filter itself, and its CLI a file.
        let option = match option.strip_prefix("seccomp=") {
            Some(filter) => format!("seccomp={}", sandbox.write("filter.json", filter).display()),
            None => option,
        };
        arguments.push(format!("--security-opt={option}"));
    }
    arguments.extend(
        items(&host["Ulimits"]).map(|l| format!("--ulimit={}={}", text(&l["Name"]), l["Hard"])),
    );
    for mount in items(&host["Mounts"]) {
        let source =
            mount["Source"].as_str().map(|s| format!(",source={}", s.replace(&attempt, &copy)));
        let kind = text(&mount["Type"]);
        let target = text(&mount["Target"]);
        let read_only = mount["ReadOnly"] == true;
        arguments.push(format!(
            "--mount=type={kind},target={target},readonly={read_only}{}",
            source.unwrap_or_default()
        ));
    }
    arguments.push(text(&config["Image"]));
    arguments.extend(items(&config["Cmd"]).map(text).take_while(|word| word != "sleep"));
    arguments.push("true".to_owned());
    arguments
}

/// Each side starts only once the other's container has been removed, so neither pays for the other.
fn compare(sandbox: &Sandbox, mut commands: [Command; 2]) -> [f64; 2] {
    let mut times: [Vec<f64>; 2] = Default::default();
    for pair in 0..=PAIRS {
        for side in [pair % 2, 1 - pair % 2] {
            until("the cluster is idle", || sandbox.containers().is_empty());
            // What the agent would make afresh for each start.
            fs::remove_dir_all(sandbox.folder("attempt/scratch/run")).unwrap();
            fs::write(sandbox.folder("attempt/scratch/run").join("secrets"), "").unwrap();
            fs::write(sandbox.path("attempt/log/expected"), "").unwrap();
            let start = Instant::now();
            let output = commands[side].output().unwrap();
            // The first pair only warms caches.
            times[side].extend((pair > 0).then(|| millis(start.elapsed())));
            assert!(output.status.success(), "{output:?}");
        }
    }
    times.map(median)
}

fn docker_command(arguments: &[impl AsRef<std::ffi::OsStr>]) -> Command {
    let mut command = Command::new("docker");
    command.args(arguments);
    command
}

pub fn measure() {
    let image = Image::with_shell(&[]);
    let sandbox = crate::sandbox();
    let dev = Dev::start(&sandbox, &[]);
    let same = docker_command(&same_container(&sandbox, &dev));
    let [ours, theirs] = compare(&sandbox, [dev.cli.command(&["run", "--", "true"]), same]);
    let beside = ("`docker run --rm` of the same container", Some(theirs));
    table::ratio("`remuda run -- true`", " ms", ours, beside, Target::AtMost(1.05));
    let ours = dev.cli.command(&["run", "--image", &image.name, "--", "true"]);
    let [ours, theirs] =
        compare(&sandbox, [ours, docker_command(&["run", "--rm", &image.name, "true"])]);
    let beside = ("a bare `docker run --rm`", Some(theirs));
    table::ratio("The same, with an image", " ms", ours, beside, Target::None);
}
