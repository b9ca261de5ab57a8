//! The order of the queue, reservations and backfill.

use std::collections::VecDeque;

use remuda_common::{
    base::units::{Bytes, Seconds},
    job::{
        ending::Exit,
        spec::{JobSpec, RoleSpec},
        state::JobState::{self, Pending, Running, Starting},
    },
};

use crate::tests::scenario::{Scenario, gpus, job, limited, tasks};

const HOUR: u64 = 3600;

fn named(name: &str, spec: JobSpec) -> JobSpec {
    JobSpec { name: name.into(), ..spec }
}

#[test]
fn a_wide_job_starts_amid_endless_small_ones() {
    // Each small job runs for 80 s. With no limits they earn it a hold after ten typical runs.
    for (priority, limit, starts_within) in
        [(0, None, 880), (0, Some(80), 880), (1, None, 90), (1, Some(80), 90)]
    {
        let mut cluster = Scenario::with_gpus(&[8]);
        let small = JobSpec { time_limit: limit.map(Seconds), ..gpus(1) };
        cluster.teach_run_time(small.clone(), 80);
        let mut smalls = VecDeque::new();
        for _ in 0..8 {
            smalls.push_back(cluster.run(small.clone()));
            cluster.advance_by(10);
        }
        let wide = cluster.submit(JobSpec { priority, ..gpus(8) });
        let submitted = cluster.now;
        while cluster.state(wide) == Pending {
            assert!(
                cluster.now <= submitted + Seconds(starts_within),
                "priority {priority}, limit {limit:?}"
            );
            smalls.push_back(cluster.submit(small.clone()));
            cluster.finish(smalls.pop_front().unwrap());
            for &id in smalls.iter() {
                cluster.start(id);
            }
            cluster.advance_by(10);
        }
    }
}

#[test]
fn others_backfill_only_where_they_cannot_delay_the_reservation() {
    let mut cluster = Scenario::with_gpus(&[8]);
    let blocker = cluster.run(limited(gpus(4), HOUR));
    let wide = cluster.submit(gpus(7));
    assert!(cluster.reason(wide).ends_with("it starts by 1970-01-01T01:00:00Z"));

    let left_over = cluster.submit(gpus(1));
    let endless = cluster.submit(gpus(1));
    let too_long = cluster.submit(limited(gpus(1), HOUR + 1));
    let slow_to_stop = cluster.submit(JobSpec { grace: Seconds(1), ..limited(gpus(1), HOUR) });
    let in_time = cluster.submit(limited(gpus(3), HOUR));
    let states = [left_over, endless, too_long, slow_to_stop, in_time].map(|id| cluster.state(id));
    assert_eq!(states, [Starting, Pending, Pending, Pending, Starting]);

    cluster.finish(in_time);
    assert_eq!(
        cluster.reason(endless),
        "waiting for room: a is reserved for job 2 from 1970-01-01T01:00:00Z"
    );
    cluster.finish(blocker);
    assert_eq!(cluster.state(wide), Starting);
}

#[test]
fn with_no_time_limits_one_node_is_held_and_others_backfill_elsewhere() {
    let mut cluster = Scenario::with_gpus(&[4, 4]);
    let [first, second] = [3, 3].map(|count| cluster.run(gpus(count)));
    let wide = cluster.submit(gpus(4));
    assert!(cluster.reason(wide).ends_with("nodes are held for it"));
    let [elsewhere, held_off] = [(); 2].map(|()| cluster.submit(limited(gpus(1), 1)));
    assert_eq!(
        [cluster.nodes_of(first), cluster.nodes_of(second), cluster.nodes_of(elsewhere)],
        ["a", "b", "b"]
    );
    assert!(cluster.reason(held_off).contains("a is held for job 3"));
    assert!(cluster.why(wide).is_guess);
}

#[test]
fn a_hold_moves_off_a_node_whose_job_turns_out_to_be_long() {
    let mut cluster = Scenario::with_gpus(&[4, 4]);
    cluster.run(gpus(3));
    cluster.advance_by(HOUR / 2);
    cluster.run(gpus(3));
    let wide = cluster.submit(gpus(4));
    let held = |cluster: &Scenario| cluster.why(wide).reservation.unwrap().nodes[0].to_string();
    assert_eq!(held(&cluster), "a");
    cluster.advance_by(HOUR);
    assert_eq!(held(&cluster), "b");
}

#[test]
fn a_higher_priority_goes_first_and_takes_a_reservation_over() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let blocker = cluster.run(limited(gpus(2), HOUR));
    let [usual, urgent] = [0, 1].map(|priority| cluster.submit(JobSpec { priority, ..gpus(2) }));
    assert!(cluster.why(usual).reservation.is_none() && cluster.why(urgent).reservation.is_some());
    cluster.finish(blocker);
    assert_eq!([cluster.state(usual), cluster.state(urgent)], [Pending, Starting]);
}

#[test]
fn endless_jobs_of_a_higher_priority_do_not_keep_a_wide_job_waiting_for_ever() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let small = JobSpec { priority: 1, ..limited(gpus(1), 9 * HOUR) };
    let mut smalls = VecDeque::from([cluster.run(small.clone()), cluster.run(small.clone())]);
    let wide = cluster.submit(gpus(2));
    while cluster.state(wide) == Pending {
        assert!(cluster.now.millis() < 72 * 3_600_000);
        smalls.push_back(cluster.submit(small.clone()));
        cluster.advance_by(4 * HOUR);
        cluster.finish(smalls.pop_front().unwrap());
        for &id in smalls.iter() {
            cluster.start(id);
        }
    }
}

#[test]
fn a_run_that_failed_teaches_nothing_and_a_new_name_goes_by_its_limit() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.teach_run_time(named("train", gpus(1)), HOUR);
    let crash = cluster.run(named("train", gpus(1)));
    cluster.exit(crash, Exit::with_code(1));
    cluster.run(gpus(1));
    let jobs = [named("train", gpus(1)), named("new", limited(gpus(1), 9 * HOUR))]
        .map(|spec| cluster.submit(spec));
    assert_eq!(jobs.map(|id| cluster.why(id).expected_run), [Seconds(HOUR), Seconds(9 * HOUR)]);
}

#[test]
fn a_day_of_waiting_is_worth_a_point_of_priority() {
    for (waited, first_is_older) in [(23 * HOUR, false), (25 * HOUR, true)] {
        let mut cluster = Scenario::with_gpus(&[1]);
        cluster.run(gpus(1));
        let older = cluster.submit(JobSpec { priority: -1, ..gpus(1) });
        cluster.advance_by(waited);
        cluster.submit(gpus(1));
        assert_eq!(cluster.why(older).jobs_ahead == 0, first_is_older);
    }
}

#[test]
fn a_job_rises_as_its_slack_shrinks_and_is_told_when_it_is_too_late() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.run(gpus(1));
    for priority in [0, 1, 2] {
        cluster.submit(JobSpec { priority, ..limited(gpus(1), HOUR) });
    }
    cluster.advance_by(1);
    let due = cluster.submit(JobSpec {
        deadline: Some(cluster.now + Seconds(49 * HOUR)),
        ..limited(gpus(1), HOUR)
    });
    let mut ahead = Vec::new();
    for hours in [0, 25, 12, 6, 3] {
        cluster.advance_by(hours * HOUR);
        ahead.push(cluster.why(due).jobs_ahead);
    }
    assert_eq!(ahead, [3, 2, 1, 0, 0]);
    assert!(!cluster.reason(due).contains("deadline"));
    cluster.advance_by(3 * HOUR);
    assert!(cluster.reason(due).ends_with("it cannot make its deadline"));
    assert_eq!(cluster.why(due).meets_deadline, Some(false));
}

#[test]
fn what_is_predicted_to_be_short_goes_first_and_is_never_stopped_for_running_long() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.teach_run_time(named("train", gpus(1)), 4 * HOUR);
    cluster.teach_run_time(named("eval", gpus(1)), 60);
    cluster.teach_run_time(named("eval", gpus(1)), 120);
    cluster.restart();
    cluster.advance_by(1);
    let blocker = cluster.run(gpus(1));
    let [train, eval] = ["train", "eval"].map(|name| cluster.submit(named(name, gpus(1))));
    assert_eq!(
        [train, eval].map(|id| cluster.why(id).expected_run),
        [Seconds(4 * HOUR), Seconds(85)]
    );

    cluster.finish(blocker);
    cluster.start(eval);
    cluster.advance_by(HOUR);
    assert_eq!(
        (cluster.state(train), cluster.state(eval), cluster.view(eval).summary.reason),
        (Pending, Running, None)
    );
}

#[test]
fn a_pass_that_runs_out_of_budget_goes_on_where_it_stopped() {
    let mut cluster = Scenario::with_gpus(&[2]);
    cluster.run(limited(gpus(1), HOUR));
    let template = cluster
        .scheduler
        .state()
        .jobs_after(remuda_common::base::ids::JobId(0))
        .next()
        .unwrap()
        .accepted
        .clone();
    for size in 0..10_000 {
        let spec = job(RoleSpec { memory: Some(Bytes::mib(100 + size)), ..tasks(1, 2) });
        cluster
            .scheduler
            .submit(
                cluster.now,
                remuda_common::job::spec::Accepted { spec, ..(*template).clone() },
                false,
            )
            .unwrap();
    }
    let last = cluster.submit(JobSpec { priority: -5, ..limited(gpus(1), 60) });
    assert_eq!(cluster.state(last), Starting);
}

#[test]
fn a_long_overdue_wide_job_has_first_pick_of_the_gap_before_a_reservation() {
    let mut cluster = Scenario::with_gpus(&[4]);
    cluster.by("ann").run(limited(gpus(1), 96 * HOUR));
    let blocker = cluster.by("bo").run(limited(gpus(3), 72 * HOUR));
    cluster.by("cy").submit(limited(gpus(4), HOUR));
    cluster.advance_by(24 * HOUR);
    let wide = cluster.by("bo").submit(limited(gpus(3), HOUR));
    cluster.advance_by(47 * HOUR);
    let narrow = cluster.by("di").submit(limited(gpus(1), 20 * HOUR));
    cluster.finish(blocker);
    assert_eq!([cluster.nodes_of(wide), cluster.nodes_of(narrow)], ["a", ""]);
}

#[test]
fn a_policy_that_is_set_while_nothing_may_start_starts_nothing() {
    let mut cluster = Scenario::under("paused = true", &[1]);
    let job = cluster.submit(gpus(1));
    let effect = cluster.scheduler.set_policy(cluster.now, Default::default(), false).unwrap();
    assert_eq!((effect.start, cluster.state(job)), (vec![], JobState::Pending));
}

#[test]
fn the_longest_wait_leaves_out_the_time_for_which_a_job_is_held() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.run(gpus(1));
    let held = cluster.submit(gpus(1));
    cluster.scheduler.hold(cluster.now, held, "op".parse().unwrap()).unwrap();
    cluster.advance_by(HOUR);
    cluster.submit(gpus(1));
    cluster.advance_by(60);
    assert_eq!(cluster.scheduler.longest_wait(cluster.now).as_secs(), 60);
}
