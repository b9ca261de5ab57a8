//! Replays and reports of small traces, whose figures can be worked out by hand.

use remuda_common::{base::units::Seconds, policy::Policy};

use super::{JOBS, assert_within, metrics, node_count, read};
use crate::{ReplayOptions, chart, replay};

#[test]
fn a_run_time_is_judged_by_what_had_finished_before_its_submission() {
    let rows = "user,gpu_num,submit_time,duration\na,1,0,100\na,1,50,300\na,1,200,400\na,1,500,200";
    let result =
        metrics(&read(rows, &node_count(1)).unwrap(), ReplayOptions::default()).run_times.unwrap();
    // The baseline predicts 100 s for the third job, and 200 s for the fourth.
    assert_eq!((result.jobs, result.mean_of_last_two.mean_absolute_s), (2, 150.0));
    assert_within(result.mean_of_last_two.typical_factor, 2.0, 1e-9);
}

#[test]
fn a_policy_makes_classes_of_queues_and_preemption_loses_what_was_not_saved() {
    let trace = read(
        "user,vc,gpu_num,submit_time,duration\nann,low,8,0,7200\nbo,HIGH,8,5400,600",
        &node_count(1),
    )
    .unwrap();
    let policy = Policy::read("[classes.low]\n[classes.high]\npriority = 1").unwrap().0;
    for (checkpoint_every, lost, ann_ends) in
        [(None, 12.0, 13_200.0), (Some(Seconds(3600)), 4.0, 9600.0)]
    {
        let result = metrics(&trace, ReplayOptions { checkpoint_every, ..policy.clone().into() });
        assert_eq!(
            (result.preemptions, result.gpu_hours_lost, result.max_wait_s),
            (1, lost, 600.0)
        );
        assert_eq!(result.mean_completion_s, (ann_ends + 600.0) / 2.0);
    }
}

#[test]
fn a_paused_policy_is_refused_by_name() {
    let trace = read("gpu_num,submit_time,duration\n1,0,60", &node_count(1)).unwrap();
    let paused = Policy { paused: true, ..Policy::default() };
    let refusal = replay(&trace, &paused.into(), &|| {}).err().unwrap();
    assert!(refusal.message.contains("`paused = true`"), "{refusal}");
}

#[test]
fn a_small_trace_gives_the_figures_worked_out_by_hand() {
    let result = metrics(&read(JOBS, &node_count(2)).unwrap(), ReplayOptions::fifo());
    assert_eq!((result.jobs, result.mean_wait_s, result.max_wait_s), (3, 300.0, 900.0));
    assert_eq!((result.mean_completion_s, result.mean_bounded_slowdown), (4500.5 / 3.0, 4.0));
    assert_within(result.utilization, (8000.0 + 1200.0 + 2500.5) / (16.0 * 49_300.5), 1e-9);
    assert_eq!((result.by_user["bo"].mean_wait_s, result.by_queue["b"].jobs), (450.0, 1));
}

#[test]
fn a_chart_has_three_lines_for_each_replay_and_shows_names_as_text() {
    let trace = read(JOBS, &node_count(2)).unwrap();
    let named = |name: &str, options| (name.to_owned(), replay(&trace, &options, &|| {}).unwrap());
    let replays = [named("<b>fifo", ReplayOptions::fifo()), named("sjf", ReplayOptions::sjf())];
    let svg = chart("<script>a & b\0", &trace, &replays).unwrap();
    assert_eq!(svg.matches("<polyline").count(), 6);
    for text in ["&lt;script&gt;a &amp; b", "&lt;b&gt;fifo", "Jobs waiting", "100%", "10m"] {
        assert!(svg.contains(text), "{text} is not in {svg}");
    }
    assert!(!svg.contains(['\0']) && !svg.contains("<script") && !svg.contains("<b>"));
}
