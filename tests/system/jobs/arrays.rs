//! Arrays and elastic roles, in real containers.

use remuda_harness::{assert_has, until};
use serde_json::json;

use crate::{SMALL, cluster, gate};

#[test]
fn an_array_runs_each_index_once_and_keeps_each_result_and_log() {
    let cluster = cluster(&[2]);
    let alice = &cluster.alice;
    let outcome = alice.run(
        "--array 1-7:2%2 --gpus 1",
        "echo $REMUDA_TASK_INDEX of $REMUDA_REPLICAS; test $REMUDA_TASK_INDEX != 5 || exit 9",
    );
    let mut lines: Vec<_> = outcome.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["[main.1] 1 of 4", "[main.3] 3 of 4", "[main.5] 5 of 4", "[main.7] 7 of 4"]);
    assert_has!(outcome.fails_with(9), "1 of its 4 tasks failed; task 5: exited with code 9");
    let tasks = alice.show("1")["tasks"].take();
    assert_eq!([0, 1, 2, 3].map(|task| tasks[task]["exit_code"].as_i64()), [0, 0, 9, 0].map(Some));
    assert_eq!(alice.call(&["logs", "1", "--task", "7"]).ok(), "7 of 4\n");
    assert_has!(alice.call(&["logs", "1", "--task", "2"]).fails_with(2), "it has 1-7:2%2");
}

#[test]
fn an_array_starts_all_its_tasks_at_once_unless_its_class_turns_a_brake_on() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let flags = format!("{SMALL} --array 0-5");
    let free = alice.submit(&flags, &gate("go"));
    let shown = alice.show(&free);
    assert_eq!(shown["array"]["running"], 6, "{}", shown["reason"]);

    cluster.apply_policy("classes.default.brakes = { initial_cap = 2, prove_after = '1h' }");
    let braked = alice.submit(&flags, &gate("go"));
    let shown = alice.show(&braked);
    assert_eq!(shown["array"]["running"], 2);
    assert_has!(shown["reason"], "its initialisation cap is 2 tasks");
    cluster.open_gate("go");
    alice.call(&["wait", &free, &braked]).ok();
}

#[test]
fn a_grid_whose_first_points_are_bad_runs_the_rest() {
    let cluster = cluster(&[0]);
    let outcome =
        cluster.alice.run(&format!("{SMALL} --array 0-7%2"), "test $REMUDA_TASK_INDEX -ge 6");
    assert_has!(outcome.fails_with(1), "6 of its 8 tasks failed");
    assert_eq!(cluster.alice.show("1")["array"]["succeeded"], 2);
}

#[test]
fn a_broken_sweep_stops_early_unless_it_is_to_keep_going() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let flags = format!("{SMALL} --array 0-29%3");
    let broken = alice.submit(&flags, "exit 1");
    assert_has!(alice.call(&["wait", &broken]).fails_with(1), "of its 30 tasks never ran");
    let failed = alice.show(&broken)["array"]["failed"].as_u64().unwrap();
    assert!((25..=27).contains(&failed), "{failed}");
    assert_eq!(alice.json(&["show", &broken, "--from", "29"])["tasks"][0]["state"], "cancelled");

    let kept_going = alice.submit(&format!("{flags} --keep-going"), "exit 1");
    assert_has!(alice.call(&["wait", &kept_going]).fails_with(1), "30 of its 30 tasks failed");
}

#[test]
fn an_elastic_role_grows_shrinks_for_other_work_and_obeys_its_remaining_file() {
    let cluster = cluster(&[4]);
    let alice = &cluster.alice;
    let size = "--gpus 1 --cpus 0.1 --memory 64M";
    cluster
        .apply_policy("preempt = 'share'\nmin_run = 0\nclasses.default.brakes.prove_after = '1s'");
    let script = format!("{}; echo 0 > $REMUDA_REMAINING_FILE; {}", gate("nearly"), gate("done"));
    let job = alice.submit(&format!("{size} --replicas 1..8"), &script);
    until("the job has every GPU", || alice.show(&job)["gpu_count"] == 4);
    let other = alice.submit(size, &gate("go"));
    alice.until_job(&other, "state", "running");
    cluster.open_gate("nearly");
    alice.until_job(&job, "reason", "it stays at 3 tasks");
    cluster.open_gate("go");
    alice.call(&["wait", &other]).ok();
    let shown = alice.show(&job);
    assert_eq!([&shown["gpu_count"], &shown["tasks"][0]["attempt"]], [&json!(3), &json!(1)]);
    cluster.open_gate("done");
    alice.call(&["wait", &job]).ok();
}
