//! Drains, labels and restores.

use remuda_common::{
    api::job_updates::JobUpdate,
    base::{ids::JobId, units::Seconds},
    job::state::JobState::{Pending, Running, Starting},
    node::state::NodeState,
};

use crate::Input;
use crate::tests::scenario::{Scenario, gpus, limited, name, of_class, opportunistic};

fn state_of_a(cluster: &Scenario) -> NodeState {
    cluster.scheduler.nodes()[0].state
}

#[test]
fn before_a_drain_only_jobs_that_end_in_time_start_and_none_is_stopped() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let endless = cluster.run(gpus(1));
    cluster.drain("a", 600).unwrap();
    assert!(
        cluster.scheduler.nodes()[0]
            .warnings
            .contains(&"these jobs may still run by then: 1".to_owned())
    );
    let too_long = cluster.submit(limited(gpus(1), 601));
    let short = cluster.run(limited(gpus(1), 600));
    assert!(
        cluster
            .reason(too_long)
            .ends_with("it is to be drained at 1970-01-01T00:10:00Z by op: driver")
    );
    let longer = JobUpdate { time_limit: Some(Seconds(700)), ..JobUpdate::default() };
    assert!(
        cluster
            .scheduler
            .update(cluster.now, short, longer, false)
            .unwrap_err()
            .message
            .contains("drained")
    );

    cluster.restart();
    cluster.run_for(590);
    assert_eq!(state_of_a(&cluster), NodeState::Ready);
    cluster.run_for(20);
    assert_eq!((state_of_a(&cluster), cluster.state(endless)), (NodeState::Draining, Running));
    cluster.finish(endless);
    assert_eq!(state_of_a(&cluster), NodeState::Drained);
    assert_eq!(
        cluster.reason(too_long),
        "waiting for maintenance to end: a is drained by op: driver"
    );

    cluster.scheduler.resume(cluster.now, &name("a"), None).unwrap();
    cluster.settle();
    assert_eq!(cluster.state(too_long), Starting);
}

#[test]
fn a_gpu_that_is_to_be_drained_leaves_the_others_to_any_job() {
    let mut cluster = Scenario::with_gpus(&[3]);
    cluster.drain("a:0", 100).unwrap();
    cluster.drain("a:1", 900).unwrap();
    let [endless, another, medium, short] =
        [gpus(1), gpus(1), limited(gpus(1), 500), limited(gpus(1), 100)]
            .map(|spec| cluster.submit(spec));
    assert_eq!([endless, medium, short].map(|job| cluster.held(job)), [["a-2"], ["a-1"], ["a-0"]]);
    cluster.finish(short);
    assert!(cluster.reason(another).contains("only to jobs whose time limit ends first"));
    cluster.run_for(100);
    assert_eq!(cluster.scheduler.gpus()[0].reason.as_deref(), Some("drained by op: driver"));
    cluster.scheduler.resume(cluster.now, &name("a"), Some("0")).unwrap();
    cluster.settle();
    assert_eq!(cluster.held(another), ["a-0"]);
    assert!(cluster.scheduler.gpus()[1].drain.is_some());
}

#[test]
fn a_long_job_preempts_only_on_a_gpu_that_stays() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let lent = [(); 2].map(|()| cluster.run(opportunistic(gpus(1))));
    let stays = lent.into_iter().find(|job| cluster.held(*job) == ["a-0"]).unwrap();
    cluster.drain("a:1", 600).unwrap();
    let owner = cluster.submit(gpus(1));
    assert_eq!(cluster.stopping(), [stays]);
    cluster.obey();
    assert_eq!(cluster.held(owner), ["a-0"]);
}

#[test]
fn labels_override_the_nodes_own_and_move_it_between_pools() {
    let mut cluster = Scenario::under("pools.big.labels = { size = 'big' }", &[1]);
    for (value, pool) in [(Some("big"), "big"), (None, "default")] {
        let changes = [("size".to_owned(), value.map(str::to_owned))].into();
        cluster.scheduler.label(cluster.now, &name("a"), changes).unwrap();
        cluster.advance_by(30);
        assert_eq!(cluster.scheduler.nodes()[0].pool.as_str(), pool);
    }
    assert!(
        cluster
            .scheduler
            .label(cluster.now, &name("a"), [("a=b".to_owned(), Some("c".to_owned()))].into())
            .is_err()
    );
}

#[test]
fn a_class_takes_the_members_of_a_group_as_they_are_now() {
    let mut cluster = Scenario::under("classes.vision.users = ['ann', '@cv']", &[4]);
    for (groups, is_taken) in [(&["staff"][..], false), (&["staff", "cv"], true), (&[], false)] {
        let groups = groups.iter().map(|group| group.parse().unwrap()).collect();
        cluster.input(Input::Groups { user: "bo".parse().unwrap(), groups });
        assert_eq!(
            cluster.by("bo").try_submit(of_class("vision", gpus(1)), false).is_ok(),
            is_taken
        );
    }
}

#[test]
fn only_what_began_after_the_backup_runs_on_as_a_stray() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let known = cluster.run(gpus(1));
    let waiting = cluster.submit(gpus(1));
    cluster.restore();
    let runs_on = |cluster: &mut Scenario, stray: &str| {
        cluster.scheduler.on_stray_attempt(cluster.now, stray.parse().unwrap())
    };
    for (stray, is_spared) in [("1-0-1", false), ("2-0-1", true), ("7-0-1", true)] {
        assert_eq!(runs_on(&mut cluster, stray), is_spared, "{stray}");
    }
    // The job that has a stray is not among those that the review releases.
    cluster.confirm_review(true);
    let later = cluster.submit(gpus(1));
    assert_eq!((later, runs_on(&mut cluster, "61003-0-1")), (JobId(61_003), false));
    cluster.finish(known);
    cluster.advance_by(5);
    assert_eq!([waiting, later].map(|job| cluster.state(job)), [Pending, Starting]);
}

#[test]
fn nothing_starts_and_no_node_is_lost_until_a_restore_is_reviewed() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let running = [cluster.run(gpus(1)), cluster.run(gpus(1))];
    let waiting = cluster.submit(gpus(1));
    cluster.restore();
    let later = cluster.submit(gpus(1));
    cluster.finish(running[0]);
    cluster.heartbeating.clear();
    cluster.advance_by(3600);
    assert_eq!(
        [running[1], waiting, later].map(|job| cluster.state(job)),
        [Running, Pending, Pending]
    );
    assert!(cluster.reason(later).contains("`remuda review`"), "{}", cluster.reason(later));

    cluster.confirm_review(false);
    cluster.advance_by(3600);
    // The job on the lost node may have finished there, so it is held like the one that waited.
    for job in [running[1], waiting] {
        assert_eq!(cluster.state(job), Pending);
        assert!(cluster.reason(job).contains("may have run"), "{}", cluster.reason(job));
    }
    cluster.scheduler.release(cluster.now, waiting, false).unwrap();
    assert_eq!(cluster.view(waiting).summary.held_by, None);
}

#[test]
fn a_drain_at_a_later_time_brings_no_drained_node_back() {
    let mut cluster = Scenario::with_gpus(&[1]);
    for target in ["a:0", "a"] {
        cluster.drain(target, 0).unwrap();
        assert!(
            cluster
                .drain(target, 600)
                .unwrap_err()
                .message
                .ends_with("is already drained by op: driver")
        );
    }
    assert_eq!(state_of_a(&cluster), NodeState::Drained);
}
