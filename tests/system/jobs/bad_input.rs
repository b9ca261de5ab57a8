//! Errors in a user's input, as the CLI reports them.

use std::fs;

use remuda_harness::assert_has;
use serde_json::json;

use crate::{cluster, sandbox};

#[test]
fn a_user_error_exits_with_2_before_any_cluster_is_needed() {
    let sandbox = sandbox();
    let cli = sandbox.cli(None);
    sandbox.write("shared/job.yaml", "command: a\n\ngpu: 1\n");
    for (arguments, printed) in [
        (
            &["job.yaml"][..],
            "job.yaml: line 3, column 1: unknown key `gpu`\nhint: did you mean `gpus`?",
        ),
        (
            &["--time", "24:00:00", "--", "a"],
            "--time: the duration `24:00:00` has no unit\nhint: write `1d`",
        ),
        (&["--memory", "16", "--", "a"], "--memory: the size `16` has no unit"),
        (&["--gpus", "-1", "--", "a"], "--gpus: `-1` is negative"),
        (&["--env", "UNSET", "--", "a"], "--env: `UNSET` has no value"),
        (&["/dev/zero"], "a job file is at most 1 MiB"),
        (&["python"], "a command goes after `--`"),
        (&["python", "train.py"], "a command goes after `--`"),
        (&[], "the job has no command"),
        (&["--", "a"], "start one on this machine with `remuda dev`"),
    ] {
        let outcome = cli.call(&[&["submit"], arguments].concat());
        assert_eq!(outcome.stdout, "");
        assert_has!(outcome.fails_with(2), printed);
    }
    let value = "v".repeat(100_000);
    let large = cli.with_env("V0", &value).with_env("V1", &value).with_env("V2", &value);
    assert_has!(large.run("", "true").fails_with(2), "the limit is 256 KiB");
}

#[test]
fn an_impossible_shape_is_explained_at_submission() {
    let cluster = cluster(&[8]);
    let printed = cluster.alice.run("--gpus 12", "true").fails_with(2);
    assert_has!(printed, "a has 8 GPUs, of 12 wanted\nhint: the nearest that fits is `--gpus 8`");
    assert_eq!(cluster.alice.json(&["jobs", "--finished"]), json!([]));
    let job = cluster.alice.submit("--gpus 12 --wait-for-nodes", "true");
    assert_eq!(
        cluster.alice.show(&job)["waiting"]["refusal"],
        json!({ "kind": "too_few_gpus", "wanted": 12, "total": 8 })
    );
}

#[test]
fn a_dry_run_shows_the_defaults_that_the_job_then_gets() {
    let cluster = cluster(&[4]);
    fs::write(
        cluster.shared("job.yaml"),
        "\u{feff}GPUs: '1' # one\r\ntime: 90 min\r\ncommand: [true]\r\n",
    )
    .unwrap();
    let plan = cluster.alice.json(&["submit", "--dry-run", "job.yaml"]);
    assert_eq!(plan["time_limit_s"], 5400);
    assert_eq!(plan["grace_s"], 30);
    assert_eq!(plan["name"], "true");
    assert_eq!(plan["roles"][0]["workdir"], json!(cluster.alice.directory));
    let node = cluster.alice.json(&["nodes"])[0].take();
    assert_eq!(plan["roles"][0]["memory_bytes"], node["memory_total_bytes"].as_u64().unwrap() / 4);
    assert_eq!(cluster.alice.json(&["jobs", "--finished"]), json!([]));

    cluster.alice.call(&["run", "job.yaml"]).ok();
    let task = cluster.alice.show("1")["tasks"][0].take();
    for key in ["cpus", "memory_bytes"] {
        assert_eq!(task[key], plan["roles"][0][key]);
    }
}
