//! Which work is preempted, when, and for whom.

use remuda_common::{
    base::{signal::Signal, units::Seconds},
    job::{
        ending::Exit,
        spec::{JobSpec, RoleSpec},
        state::JobState::{Pending, Running, Starting, Succeeded},
    },
    protocol::agent::{StopCause, StopOrder},
};

use crate::tests::scenario::{Scenario, gpus, job, name, of_class, opportunistic, tasks};

const BY_PRIORITY: &str = "min_run = '1m'\nclasses.default = {}\nclasses.high.priority = 1\nclasses.fixed.policy = 'fixed-share'";
const BY_SHARE: &str = "preempt = 'share'\nmin_run = '1m'";
const SAVED: Exit = Exit::Interrupted { code: Some(0) };

fn on(node: &str, gpus: u64) -> JobSpec {
    job(RoleSpec { hosts: [name(node)].into(), ..tasks(1, gpus) })
}

#[test]
fn with_no_policy_only_opportunistic_work_is_preempted_and_at_once() {
    let mut cluster = Scenario::with_gpus(&[2]);
    cluster.by("ann").run(gpus(1));
    let idler = cluster.run(JobSpec { signal: Signal::Usr1, ..opportunistic(gpus(1)) });
    let [other_idler, first, second] =
        [opportunistic(gpus(1)), gpus(1), gpus(1)].map(|spec| cluster.by("bo").submit(spec));
    let halts: Vec<_> =
        cluster.scheduler.assignments(&name("a")).into_iter().map(|own| own.stop).collect();
    assert_eq!(
        halts,
        [None, Some(StopOrder { signal: Signal::Usr1, cause: StopCause::Preempted })]
    );
    assert_eq!(cluster.reason(first), "waiting for job 2 to stop");
    cluster.run_for(3600);
    assert_eq!(
        [idler, other_idler, first, second].map(|id| cluster.state(id)),
        [Pending, Pending, Running, Pending]
    );
    assert!(cluster.reason(idler).starts_with("preempted for job 4; waiting for room"));
}

#[test]
fn the_least_invested_work_is_preempted_after_its_minimum_run_and_comes_back() {
    let mut cluster = Scenario::under(BY_PRIORITY, &[3]);
    let old = cluster.run(gpus(1));
    cluster.advance_by(5);
    let young = cluster.run(gpus(1));
    cluster.advance_by(5);
    cluster.run(of_class("fixed", gpus(1)));
    cluster.advance_by(60);
    let high = cluster.submit(of_class("high", gpus(1)));
    assert_eq!(cluster.stopping(), [young]);
    // More often than a job's starts may fail.
    for attempt in 2..9 {
        cluster.exit(young, SAVED);
        for attempt in cluster.live().iter().filter(|attempt| attempt.id.job >= high) {
            cluster.finish(attempt.id.job);
        }
        cluster.start(young);
        assert_eq!(
            (cluster.state(young), cluster.view(young).tasks[0].attempt),
            (Running, attempt)
        );
        cluster.submit(of_class("high", on("a", 2)));
        cluster.advance_by(59);
        assert_eq!(cluster.stopping(), []);
        cluster.advance_by(1);
        cluster.exit(old, SAVED);
    }
}

#[test]
fn nothing_is_preempted_unless_that_lets_the_job_start() {
    let mut cluster = Scenario::under(BY_PRIORITY, &[2, 2]);
    for node in ["a", "b"] {
        cluster.run(on(node, 1));
        cluster.run(of_class("fixed", on(node, 1)));
    }
    let wide = cluster.submit(of_class("high", gpus(2)));
    cluster.run_for(600);
    assert_eq!((cluster.state(wide), cluster.preemptions()), (Pending, 0));
}

#[test]
fn freed_gpus_are_held_for_the_preemptor_while_its_victims_leave_one_by_one() {
    for restarts in [false, true] {
        let mut cluster = Scenario::under(BY_PRIORITY, &[2]);
        let victims = [(); 2].map(|()| cluster.run(gpus(1)));
        cluster.advance_by(60);
        let high = cluster.submit(of_class("high", gpus(2)));
        cluster.exit(victims[0], SAVED);
        if restarts {
            cluster.restart();
        }
        let rival = cluster.by("bo").submit(of_class("high", gpus(1)));
        cluster.advance_by(30);
        assert_eq!([victims[0], rival].map(|id| cluster.state(id)), [Pending; 2]);
        assert!(cluster.reason(rival).contains("a is held for job 3"), "{}", cluster.reason(rival));
        cluster.exit(victims[1], SAVED);
        cluster.run_for(600);
        assert_eq!((cluster.state(high), cluster.preemptions()), (Running, 2));
    }
}

#[test]
fn a_victim_that_finishes_before_its_signal_has_succeeded() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let victim = cluster.run(opportunistic(gpus(1)));
    let next = cluster.submit(gpus(1));
    cluster.finish(victim);
    assert_eq!([cluster.state(victim), cluster.state(next)], [Succeeded, Starting]);
}

#[test]
fn a_gang_is_preempted_whole_and_one_victim_serves_several_jobs() {
    let mut cluster = Scenario::under(BY_PRIORITY, &[2, 2, 1]);
    let gang = cluster.run(job(tasks(2, 2)));
    cluster.advance_by(1);
    cluster.run(gpus(1));
    cluster.advance_by(60);
    let high = [2, 1, 1].map(|count| cluster.submit(of_class("high", gpus(count))));
    assert_eq!(cluster.stopping(), [gang]);
    cluster.obey();
    assert_eq!((high.map(|id| cluster.state(id)), cluster.preemptions()), ([Running; 3], 1));
}

#[test]
fn lent_gpus_come_back_up_to_the_share_and_no_further() {
    for (gpus_in_all, users, held) in [(8, 2, &[4, 4][..]), (8, 3, &[3, 3, 2]), (2, 3, &[1, 1, 0])]
    {
        let mut cluster = Scenario::under(BY_SHARE, &[gpus_in_all]);
        for user in 0..users {
            for _ in 0..8 {
                cluster.by(&format!("u{user}")).submit(gpus(1));
            }
        }
        cluster.run_for(600);
        let mut got: Vec<_> = (0..users).map(|user| cluster.held_by(&format!("u{user}"))).collect();
        got.sort_by(|a, b| b.cmp(a));
        assert_eq!(
            (&got[..], u64::from(cluster.preemptions())),
            (held, u64::from(gpus_in_all) - cluster.held_by("u0"))
        );
    }
}

#[test]
fn a_share_of_a_classs_quota_comes_back_too() {
    let mut cluster = Scenario::under(&format!("{BY_SHARE}\nclasses.default.quota.gpus = 4"), &[8]);
    for user in ["ann", "bo"] {
        for _ in 0..4 {
            cluster.by(user).submit(gpus(1));
        }
    }
    cluster.run_for(600);
    assert_eq!([cluster.held_by("ann"), cluster.held_by("bo")], [2, 2]);
}

#[test]
fn small_work_is_moved_for_a_wide_job_that_is_below_its_share() {
    for (policy, moves) in [(BY_SHARE, 1), ("min_run = 0", 0)] {
        let mut cluster = Scenario::under(&format!("{policy}\nplacement = 'spread'"), &[4, 4]);
        let small = [(); 2].map(|()| cluster.by("ann").run(gpus(1)));
        let wide = cluster.by("bo").submit(gpus(4));
        cluster.run_for(600);
        assert_eq!(
            (small.map(|id| cluster.state(id)), cluster.preemptions()),
            ([Running; 2], moves)
        );
        assert_eq!(cluster.state(wide) == Running, moves > 0);
    }
}

#[test]
fn a_job_larger_than_its_share_that_has_waited_gets_a_turn_as_long() {
    let mut cluster = Scenario::under(BY_SHARE, &[4]);
    let first = cluster.by("ann").run(gpus(2));
    let wide = cluster.by("bo").submit(gpus(4));
    cluster.run_for(1000);
    cluster.by("ann").submit(gpus(4));
    cluster.finish(first);
    let small = cluster.submit(gpus(1));
    cluster.run_for(990);
    assert_eq!([cluster.state(wide), cluster.state(small)], [Running, Pending]);
    cluster.run_for(20);
    assert_eq!([cluster.state(wide), cluster.state(small)], [Pending, Running]);
}

#[test]
fn a_forecast_foresees_a_preemption() {
    let mut cluster = Scenario::under(BY_PRIORITY, &[1]);
    cluster.run(JobSpec { grace: Seconds(30), ..gpus(1) });
    let high = cluster.submit(of_class("high", gpus(1)));
    assert_eq!(cluster.why(high).expected_start.unwrap().millis(), 90_000);
}
