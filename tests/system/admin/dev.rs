//! `remuda dev`: a whole cluster in one process.

use std::{fs, net::TcpListener, process::Command};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use remuda_harness::{Dev, Image, USER_ID, assert_has, until};
use serde_json::json;

use crate::{gate, sandbox};

#[test]
fn fake_nodes_take_jobs_and_are_labelled_as_fake() {
    let sandbox = sandbox();
    let dev = Dev::start(&sandbox, &["--fake-gpus", "A100:80G:2,T4:16G:1", "--fake-nodes", "2"]);
    let node = dev.cli.json(&["nodes"])[1].take();
    assert_eq!(node["cpus_total"], 36);
    assert_eq!(node["memory_total_bytes"], json!(288u64 << 30));
    assert_has!(dev.cli.call(&["gpus"]).ok(), "fake-2:2  T4 (fake)    16 GiB");

    let script =
        "echo $REMUDA_GPUS; touch here $HOME/there ../tmp/too; cat dev/*.toml; ls dev/state";
    assert_has!(
        dev.cli.run("--gpus t4:1", script).ok().replace("fake-2", "fake-1"),
        "GPU-fake-1-2\n"
    );
    assert_eq!(
        dev.cli.call(&["logs", "1"]).ok().lines().count(),
        1,
        "the logins and the state are masked"
    );
    assert!(
        ["shared/here", "home/there", "tmp/too"].iter().all(|file| sandbox.path(file).exists())
    );

    let monitor = fs::read_to_string(sandbox.path("shared/dev/monitor.creds")).unwrap();
    let url = monitor.lines().next().unwrap().trim_start_matches("NATS_URL=");
    let connect = async_nats::ConnectOptions::with_credentials(&monitor).unwrap().connect(url);
    tokio::runtime::Runtime::new().unwrap().block_on(connect).unwrap();
}

#[test]
fn dev_carries_on_after_kill_9_of_itself_or_of_its_nats() {
    let sandbox = sandbox();
    let mut dev = Dev::start(&sandbox, &[]);
    let mut run = dev.cli.script("run", "", &format!("echo one; {}; echo two", gate("go")));
    run.until_output("one");
    dev.process.kill();
    let mut dev = Dev::start(&sandbox, &[]);

    let children =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", dev.process.id())).unwrap();
    let nats = children.split_whitespace().next().unwrap().parse().unwrap();
    kill(Pid::from_raw(nats), Signal::SIGKILL).unwrap();
    dev.process.until_output("starting it again");
    sandbox.write("shared/go", "");
    assert_eq!(run.finish().ok(), "one\ntwo\n");

    dev.process.signal(Signal::SIGINT);
    dev.process.finish().ok();
}

#[test]
fn a_port_or_a_directory_in_use_is_named() {
    let sandbox = sandbox();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let printed = sandbox.cli(None).call(&["dev", "--port", &port]).fails_with(2);
    assert_has!(printed, format!("port {port} is already in use"));

    let dev = Dev::start(&sandbox, &["--fake-gpus", "1"]);
    assert_has!(
        dev.cli.call(&["dev", "--dir", "dev", "--port", "0"]).fails_with(2),
        "another `remuda dev` is running"
    );
    dev.cli.call(&["status"]).ok();
}

/// Like the official image, the test's image has the server as its entry point.
#[test]
fn nats_can_run_from_an_image() {
    let found = Command::new("sh").args(["-c", "command -v nats-server"]).output().unwrap().stdout;
    let server = String::from_utf8(found).unwrap().trim().to_owned();
    let image = Image::of(&[&server], &[&format!("ENTRYPOINT [{server:?}]")]);
    let sandbox = sandbox();
    let flags = ["--nats-image", &image.name, "--fake-gpus", "1"];
    let mut dev = Dev::start(&sandbox, &flags);
    assert_eq!(dev.cli.run("--gpus 1", "echo hello").ok(), "hello\n");
    assert!(sandbox.containers().iter().any(|name| name.starts_with("remuda-nats-")));

    dev.process.kill();
    let mut dev = Dev::start(&sandbox, &flags);
    assert_eq!(dev.cli.call(&["logs", "-f", "1"]).ok(), "hello\n");
    dev.process.signal(Signal::SIGTERM);
    dev.process.finish().ok();
    until("the server's container is gone", || {
        !sandbox.containers().iter().any(|name| name.contains("nats"))
    });
}

#[test]
fn an_ordinary_user_can_run_dev_and_it_cleans_up_after_their_jobs() {
    let image = Image::of(&["/bin/sh", "/bin/mkdir"], &[]);
    let mut sandbox = sandbox();
    let dev = Dev::start_unprivileged(&mut sandbox, &["--fake-gpus", "1"]);

    let script = "mkdir $HOME/cache; echo $USER";
    assert_eq!(
        dev.cli.run(&format!("--image {}", image.name), script).ok(),
        format!("uid{USER_ID}\n")
    );
    dev.cli.run("--mount .:/tmp/deep/er", "mkdir -p /tmp/a/b && chmod 555 /tmp/a").ok();
    let attempts = sandbox.path("shared/dev/state/nodes/fake-1/attempts");
    until("the attempts' directories are removed", || {
        fs::read_dir(&attempts).unwrap().next().is_none()
    });
}
