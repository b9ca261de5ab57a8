//! Generating and replaying SYNTH workloads.

use remuda_common::base::units::Gpus;

use super::{assert_within, read, source};
use crate::{
    ReplayOptions, Sizing, replay,
    synth::{Job, Workload},
};

/// A SYNTH file with one class of job. `class` adds keys to that class.
fn synth(class: &str, jobs: u32) -> String {
    format!(
        r#"{{ "num_nodes": 1, "num_jobs": {jobs}, "rand_seed": 7, // as in the manual
        "workloads": [{{ "workload_weight": 1, "queue_name": "q", "job_classes": [{{ "class_name": "c", "class_weight": 1,
        "duration": {{"val": 60}}, "reservation": {{"val": 1}}, "deadline_factor": {{"val": 10}}, {class} }}],
        "time_distribution": [{{"time": 1, "weight": 66}}, {{"time": 60, "weight": 33}}, {{"time": 120, "jobs": 0}},] }}] }}"#
    )
}

/// A type of task that fills a node for 25 s. `more` adds keys to it.
fn task(kind: &str, more: &str) -> String {
    format!(
        r#"{{"type": "{kind}", "time": {{"val": 25000}}, "max_memory": {{"val": 1}}, "max_vcores": {{"val": 10}}, {more}}}"#
    )
}

#[test]
fn synth_draws_by_its_weights_and_its_seed() {
    let more = r#""count": {"val": 5, "std": 2, "dist": "NORM"}, "gpus": {"discrete": [0.5, "2"], "weights": [3, 1]}"#;
    let file = source(synth(&format!(r#""tasks": [{}]"#, task("map", more)), 3000));
    let workload = Workload::generate(&file, None).unwrap();
    assert_eq!(workload, Workload::generate(&file, Some(7)).unwrap());
    assert_ne!(workload.jobs, Workload::generate(&file, Some(8)).unwrap().jobs);
    assert_eq!(workload.unknown_keys, ["workloads[0].time_distribution[2].jobs"]);

    let share_of_jobs = |predicate: &dyn Fn(&Job) -> bool| {
        workload.jobs.iter().filter(|job| predicate(job)).count() as f64 / 3000.0
    };
    assert_within(share_of_jobs(&|job| job.submit_ms < 60_000), 2.0 / 3.0, 0.03);
    assert_within(
        share_of_jobs(&|job| job.tasks.iter().all(|task| task.gpus == Gpus(500))),
        0.75,
        0.03,
    );
    assert_within(
        workload.jobs.iter().map(|job| job.tasks.len() as f64).sum::<f64>() / 3000.0,
        5.0,
        0.15,
    );
    assert_eq!(
        share_of_jobs(&|job| (1000..120_000).contains(&job.submit_ms)
            && job.deadline_ms == Some(job.submit_ms + 600_000)),
        1.0
    );
    assert_eq!(
        (workload.jobs[12].name.as_str(), workload.jobs[12].tasks[0].memory_mb),
        ("c_000012", 1024)
    );
}

/// Each task fills the one node, so the order of their starts shows.
#[test]
fn synth_tasks_run_by_stage_execution_type_and_priority_and_streams_repeat() {
    let tasks = [
        ("reduce", r#""priority": 1, "gpus": 1"#),
        ("map", r#""priority": 1, "gpus": 2, "execution_type": "OPPORTUNISTIC""#),
        ("map", r#""priority": 30, "gpus": 3"#),
        ("map", r#""priority": 20, "gpus": 4"#),
    ];
    let tasks = tasks.map(|(kind, more)| task(kind, &format!(r#""count": 1, {more}"#))).join(",");
    let trace = read(synth(&format!(r#""tasks": [{tasks}]"#), 1), &Sizing::default()).unwrap();
    let record = replay(&trace, &ReplayOptions::default(), &|| {}).unwrap();
    assert_eq!(
        record.runs.iter().map(|run| run.gpus).collect::<Vec<_>>(),
        [4000, 3000, 2000, 1000]
    );
    assert_eq!(
        (record.metrics(&trace).max_wait_s, record.metrics(&trace).max_task_wait_s),
        (0.0, 50.0)
    );
    assert_eq!(
        (record.metrics(&trace).mean_completion_s, record.metrics(&trace).deadlines_met),
        (100.0, 1)
    );

    let stream =
        synth(&format!(r#""type": "stream", "tasks": [{}]"#, task("stream", r#""count": 1"#)), 1);
    let record =
        replay(&read(stream, &Sizing::default()).unwrap(), &ReplayOptions::fifo(), &|| {}).unwrap();
    assert_eq!(
        record.runs.iter().map(|run| run.until_ms - run.from_ms).collect::<Vec<_>>(),
        [25_000, 25_000, 10_000]
    );
}

#[test]
fn a_bad_synth_sample_is_refused_with_its_path() {
    for (count, message) in [
        (r#"{"val": 1, "discrete": [1]}"#, "tasks[0].count: is not a sample"),
        (r#"{"val": 1, "dist": "NORM"}"#, "tasks[0].count: is not a sample"),
        (r#"{"val": -1, "std": 1}"#, "count.val: expected a number, zero or more"),
        (r#"{"val": 1, "std": 1, "dist": "ZIPF"}"#, "neither LOGNORM nor NORM"),
        (r#"{"discrete": [1, 2], "weights": [1]}"#, "count.weights: must be as many"),
        ("null", "tasks[0].count: is missing"),
        ("1e12", "more than 2000000 jobs or tasks"),
    ] {
        let file = source(synth(
            &format!(r#""tasks": [{}]"#, task("map", &format!(r#""count": {count}"#))),
            1,
        ));
        let error = Workload::generate(&file, None).unwrap_err();
        assert!(error.message.contains(message), "{error}");
    }
}
