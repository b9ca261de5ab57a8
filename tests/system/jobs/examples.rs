//! The examples in deploy/, run as their first lines say, and those in the manual.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use remuda_harness::{Cli, Dev, Sandbox, assert_has};

use crate::sandbox;

pub fn example_directory(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/examples").join(name)
}

/// A CLI whose working directory is a copy of an example's directory.
fn in_example(dev: &Dev, sandbox: &Sandbox, name: &str) -> Cli {
    let mut cli = dev.cli.on_laptop(sandbox);
    cli.other("cp", &["-r", example_directory(name).to_str().unwrap(), "."]).finish().ok();
    cli.directory.push(name);
    cli
}

#[test]
fn the_examples_run_on_fake_nodes() {
    let sandbox = sandbox();
    let dev = Dev::start(&sandbox, &["--fake-nodes", "2"]);
    let sweep = in_example(&dev, &sandbox, "sweep");
    sweep.call(&["submit", "sweep.yaml"]).ok();
    assert_has!(
        sweep.call(&["run", "best.yaml", "--after-ok", "1", "--input", "job:1,to=trials"]).ok(),
        "the best of 6 trials"
    );
    assert_has!(
        in_example(&dev, &sandbox, "ps-workers").call(&["run", "job.yaml"]).ok(),
        "the slope is 3.00"
    );

    // These need images, so they are only planned here.
    for name in ["notebook", "torchrun"] {
        assert_has!(
            in_example(&dev, &sandbox, name).call(&["submit", "job.yaml", "--dry-run"]).ok(),
            "/workspace"
        );
    }
    for shell in ["bash", "zsh", "fish"] {
        assert_has!(dev.cli.call(&["completions", shell]).ok(), "after-ok");
    }
}

/// Runs every command that the manual shows with its output. The script describes the conventions.
#[test]
fn the_manual_shows_real_output() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/manual/check_output.py");
    let output = Command::new(script).arg(env!("CARGO_BIN_EXE_remuda")).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stdout}{stderr}");
}
