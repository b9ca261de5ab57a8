//! `retry` runs the same experiment, or refuses.

use remuda_harness::{Cli, assert_has};
use serde_json::{Value, json};

use crate::cluster;

const PRINT_SETTINGS: &str = "echo $LR ${OTHER:-none} $STATED $(umask) $(ulimit -n) ${PWD##*/}";

/// Runs `remuda ARGUMENTS` from a shell with a umask and a limit of its own, and returns stdout.
fn from_unusual_shell(cli: &Cli, arguments: &[&str]) -> String {
    let script = "mkdir -p first; cd first; umask 027; ulimit -Sn 321; exec \"$0\" \"$@\"";
    let words = [&["-c", script, cli.binary.to_str().unwrap()], arguments].concat();
    cli.other("sh", &words).finish().ok()
}

fn output_of(cli: &Cli, job: &str) -> String {
    cli.call(&["attach", job.trim()]).ok()
}

#[test]
fn a_retry_runs_the_original_whatever_the_shell_has_now() {
    let mut cluster = cluster(&[0]);
    let alice = cluster.alice.clone();
    let run = ["run", "--env", "STATED=yes", "--", "sh", "-c", PRINT_SETTINGS];
    let original = from_unusual_shell(&alice.with_env("LR", "0.1"), &run);
    assert_eq!(original, "0.1 none yes 0027 321 first\n");
    cluster.until_history_has_a_job();
    cluster.coordinator.kill();
    cluster.start_coordinator();

    let changed = alice.with_env("LR", "0.5").with_env("OTHER", "new");
    let again = changed.call(&["retry", "1", "--time", "2h"]).ok();
    assert_eq!(output_of(&alice, &again), original);
    assert_eq!(alice.show(again.trim())["spec"]["time_limit_s"], 7200);

    let login = format!("Bearer {}", cluster.token("alice"));
    let (_, answer) =
        cluster.rest("/api/v1/jobs/2/retry", &[("authorization", &login)], Some(&json!({})));
    let by_rest = serde_json::from_str::<Value>(&answer).unwrap()["id"].to_string();
    let by_operator = cluster.admin.call(&["retry", "1"]).ok();
    assert_eq!([by_rest, by_operator].map(|job| output_of(&alice, &job)), [original.as_str(); 2]);

    let on_request = changed.call(&["retry", "1", "--current-env"]).ok();
    assert_eq!(output_of(&alice, &on_request), "0.5 none yes 0027 321 first\n");
}

#[test]
fn a_retry_that_could_not_be_the_same_is_refused() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    assert_eq!(alice.call_with_input(&["run", "--", "wc", "-l"], "a\nb\n").ok(), "2\n");
    assert_has!(alice.call(&["retry", "1"]).fails_with(2), "`remuda retry 1 --no-stdin`");
    assert_eq!(output_of(alice, &alice.call(&["retry", "1", "--no-stdin"]).ok()), "0\n");

    // The repository cannot be read at submission, so its branch is not pinned.
    alice.run("--git http://127.0.0.1:1/none.git --ref main", "true").fails_with(125);
    assert_has!(alice.call(&["retry", "3"]).fails_with(2), "was not pinned to a commit");
    assert_eq!(alice.call(&["retry", "3", "--latest-commit"]).ok(), "4\n");
}

#[test]
fn a_job_for_another_user_takes_nothing_from_the_admins_shell() {
    let cluster = cluster(&[0]);
    let admin = cluster.admin.with_env("LR", "hush");
    let run =
        ["run", "--user", "alice", "--", "sh", "-c", "echo ${LR:-none} $(umask) $(ulimit -n)"];
    let printed = from_unusual_shell(&admin, &run);
    assert!(printed.starts_with("none 0022 ") && !printed.ends_with(" 321\n"), "{printed}");
}
