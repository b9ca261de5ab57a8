//! remuda as users install it, away from its source.

use std::{path::Path, process::Command};

use remuda_harness::{Sandbox, Site, assert_has};

use crate::sandbox;

/// Runs a program that must succeed, and gives its stdout followed by its stderr.
#[track_caller]
fn run(command: &mut Command) -> String {
    let outcome = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[outcome.stdout, outcome.stderr].concat()).into_owned();
    assert!(outcome.status.success(), "{printed}");
    printed
}

/// Sets up a head that is also a node with this binary, and runs a job on it.
fn assert_runs_a_job(binary: &Path) {
    let mut site = Site::new(Sandbox::new(binary), &["head"]);
    let token = site.init("head", &["--group", "lab"]);
    site.host("head").set_up(&["join", &token]);
    site.until_ready("head", 1);
    assert_eq!(site.user_on("head", "alice").run("--gpus 1", "id -un").ok(), "alice\n");
}

#[test]
fn the_deb_has_its_units_and_manuals_and_runs_a_job() {
    let sandbox = sandbox();
    let deb = sandbox.path("remuda.deb");
    let root = sandbox.directory("root");
    let mut package = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/package"));
    run(package.arg(&deb).arg(&sandbox.binary).env("DPKG_DEB_COMPRESSOR_TYPE", "none"));
    run(Command::new("dpkg-deb").arg("--extract").args([&deb, &root]));
    let listed = run(Command::new("dpkg-deb").arg("--contents").arg(&deb));
    for file in [
        "man1/remuda.1.gz",
        "man1/remuda-token-create.1.gz",
        "completions/remuda",
        "vendor-completions/_remuda",
        "remuda.fish",
        "remuda-agent.service",
        "install-nats",
        "install.md",
    ] {
        assert_has!(listed, file);
    }
    // systemd rates how exposed a unit is from 0 to 100, and fails above the threshold.
    for unit in ["nats", "coordinator", "relay"] {
        let mut analyze = Command::new("systemd-analyze");
        run(analyze
            .args(["security", "--offline=true", "--threshold", "20"])
            .arg(root.join(format!("lib/systemd/system/remuda-{unit}.service"))));
    }
    assert_runs_a_job(&root.join("usr/bin/remuda"));
}

#[test]
#[ignore = "it builds a release; tests/run --install"]
fn cargo_installs_it_from_a_git_url() {
    let sandbox = sandbox();
    let url = concat!("file://", env!("CARGO_MANIFEST_DIR"));
    let mut install = Command::new(env!("CARGO"));
    run(install
        .args(["install", "--locked", "--git", url, "remuda", "--root"])
        .arg(sandbox.path(""))
        .current_dir(sandbox.path("")));
    assert_runs_a_job(&sandbox.path("bin/remuda"));
}
