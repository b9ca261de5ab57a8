//! The examples in deploy/, run as their first lines say.

use std::{
    fs,
    path::{Path, PathBuf},
};

use remuda_harness::{Cli, Dev, Sandbox, assert_has};

use crate::sandbox;

pub fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/examples").join(name)
}

/// In a copy of the example's folder.
fn inside(dev: &Dev, sandbox: &Sandbox, name: &str) -> Cli {
    let mut cli = dev.cli.on_laptop(sandbox);
    cli.other("cp", &["-r", folder(name).to_str().unwrap(), "."]).finish().ok();
    cli.folder.push(name);
    cli
}

#[test]
fn the_examples_run_on_a_pretended_cluster() {
    let sandbox = sandbox();
    let dev = Dev::start(&sandbox, &["--fake-nodes", "2"]);
    let sweep = inside(&dev, &sandbox, "sweep");
    sweep.call(&["submit", "sweep.yaml"]).ok();
    assert_has!(
        sweep.call(&["run", "best.yaml", "--after-ok", "1", "--input", "job:1,to=trials"]).ok(),
        "the best of 6 trials"
    );
    assert_has!(
        inside(&dev, &sandbox, "ps-workers").call(&["run", "job.yaml"]).ok(),
        "the slope is 3.00"
    );

    // These need images, so they are only planned here.
    for name in ["notebook", "torchrun"] {
        assert_has!(
            inside(&dev, &sandbox, name).call(&["submit", "job.yaml", "--dry-run"]).ok(),
            "/workspace"
        );
    }
    for shell in ["bash", "zsh", "fish"] {
        assert_has!(dev.cli.call(&["completions", shell]).ok(), "after-ok");
    }
}

#[test]
fn the_first_steps_of_the_manual_run_as_typed() {
    let (sandbox, root) = (crate::sandbox(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let dev = Dev::start(&sandbox, &["--fake-gpus", "4"]);
    let page = fs::read_to_string(root.join("docs/start.md")).unwrap();
    let steps = page.split("```sh\n").nth(2).unwrap().split("```").next().unwrap();
    let path = format!("{}:/usr/bin:/bin", sandbox.binary.parent().unwrap().display());
    let cli = dev.cli.with_env("PATH", path);
    assert_has!(cli.other("sh", &["-ec", steps]).finish().ok(), "trial 3");
    assert_has!(cli.call(&["squeue"]).fails_with(2), "use `remuda jobs --all`");
}
