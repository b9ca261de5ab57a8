//! `remuda run -- true` on an idle cluster, beside `docker run --rm` of the same container.

use std::{cell::RefCell, fs, process::Command, time::Instant};

use remuda_harness::{
    Dev, Image, Sandbox, docker,
    figures::{interleave, median, millis},
    until,
};
use serde_json::Value;

use crate::table;

const TURNS: usize = 40;

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Inspects a container that remuda has made, and returns the arguments with which `docker`
/// makes the same container.
fn same_container(sandbox: &Sandbox, dev: &Dev) -> Vec<String> {
    let job = dev.cli.call(&["submit", "--", "sleep", "1000"]).ok().trim().to_owned();
    dev.cli.until_job(&job, "state", "running");
    let inspected: Value =
        serde_json::from_str(&docker(&["inspect", &sandbox.containers()[0]])).unwrap();
    let config = &inspected[0]["Config"];
    let host = &inspected[0]["HostConfig"];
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
        // Docker's API takes the filter itself, but its CLI takes a file.
        let option = match option.strip_prefix("seccomp=") {
            Some(filter) => format!("seccomp={}", sandbox.write("filter.json", filter).display()),
            None => option,
        };
        arguments.push(format!("--security-opt={option}"));
    }
    arguments.extend(
        items(&host["Ulimits"])
            .map(|limit| format!("--ulimit={}={}", text(&limit["Name"]), limit["Hard"])),
    );
    for mount in items(&host["Mounts"]) {
        let source = mount["Source"]
            .as_str()
            .map(|path| format!(",source={}", path.replace(&attempt, &copy)));
        let kind = text(&mount["Type"]);
        let target = text(&mount["Target"]);
        let read_only = mount["ReadOnly"] == true;
        arguments.push(format!(
            "--mount=type={kind},target={target},readonly={read_only}{}",
            source.unwrap_or_default()
        ));
    }
    arguments.push(text(&config["Image"]));
    arguments.extend(items(&config["Cmd"]).map(text));
    arguments
}

/// Returns the median time of each command, in milliseconds.
fn compare(sandbox: &Sandbox, commands: [Command; 2]) -> [f64; 2] {
    let commands = commands.map(RefCell::new);
    let time = |command: &RefCell<Command>| {
        // Neither side pays for the removal of the other's container.
        until("the cluster is idle", || sandbox.containers().is_empty());
        // The agent would create these files for each start.
        fs::remove_dir_all(sandbox.directory("attempt/scratch/run")).unwrap();
        fs::write(sandbox.directory("attempt/scratch/run").join("secrets"), "").unwrap();
        fs::write(sandbox.path("attempt/scratch/run/command"), "true\0").unwrap();
        fs::write(sandbox.path("attempt/log/expected"), "").unwrap();
        let start = Instant::now();
        let output = command.borrow_mut().output().unwrap();
        let elapsed = start.elapsed();
        assert!(output.status.success(), "{output:?}");
        millis(elapsed)
    };
    // The first turn only warms the caches.
    interleave(&commands, 1, time);
    interleave(&commands, TURNS, time).map(median)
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
    let other = "`docker run --rm` of the same container";
    table::compared("`remuda run -- true`", " ms", ours, other, Some(theirs));
    let ours = dev.cli.command(&["run", "--image", &image.name, "--", "true"]);
    let [ours, theirs] =
        compare(&sandbox, [ours, docker_command(&["run", "--rm", &image.name, "true"])]);
    let measure = "`remuda run --image IMAGE -- true`";
    table::compared(measure, " ms", ours, "a bare `docker run --rm`", Some(theirs));
}
