//! Changing, holding and releasing a job.

use remuda_common::{
    api::{booking::BookingRequest, job_updates::JobUpdate},
    base::{ids::JobId, units::Seconds},
    job::{
        spec::JobSpec,
        state::JobState::{Failed, Pending, Running, Starting},
    },
};

use crate::tests::scenario::{Scenario, gpus, limited, of_class};

fn update(cluster: &mut Scenario, job: JobId, update: JobUpdate) -> Result<(), String> {
    let outcome = cluster.scheduler.update(cluster.now, job, update, false);
    cluster.settle();
    outcome.map_err(|error| error.message)
}

fn time(seconds: u64) -> JobUpdate {
    JobUpdate { time_limit: Some(Seconds(seconds)), ..JobUpdate::default() }
}

fn class(name: &str) -> JobUpdate {
    JobUpdate { class: name.parse().ok(), ..JobUpdate::default() }
}

#[test]
fn a_running_job_keeps_its_gpus_through_every_update() {
    let mut cluster = Scenario::under("classes.default = {}\nclasses.other = {}", &[2]);
    let id = cluster.run(limited(gpus(1), 100));
    let held = cluster.held(id);
    for change in
        [time(300), class("other"), JobUpdate { priority: Some(5), ..JobUpdate::default() }]
    {
        update(&mut cluster, id, change).unwrap();
    }
    let next = cluster.run(gpus(1));
    assert_eq!(cluster.held(id), held);
    assert_ne!(cluster.held(next), held);
    cluster.run_for(290);
    assert_eq!(cluster.state(id), Running);
    cluster.run_for(10);
    assert_eq!(
        (cluster.state(id), cluster.reason(id).as_str()),
        (Failed, "reached its time limit of 5m")
    );
}

#[test]
fn an_update_stays_within_the_terms_of_the_class() {
    let policy = "pools.far.nodes = 'b'
        classes.default.max_time = '1h'
        classes.closed.users = []
        classes.small.quota.gpus = 1
        classes.far.pool = 'far'";
    let mut cluster = Scenario::under(policy, &[2, 2]);
    let id = cluster.run(gpus(2));
    cluster.advance_by(60);
    for (change, says) in [
        (time(7200), "a time limit of at most 1h"),
        (time(30), "it has already run for 1m"),
        (class("closed"), "may not use class closed"),
        (class("small"), "over the quota of class small"),
        (class("far"), "it runs on a"),
    ] {
        let refusal = update(&mut cluster, id, change).unwrap_err();
        assert!(refusal.contains(says), "{refusal}");
    }
    let waiting = cluster.submit(gpus(2));
    update(&mut cluster, waiting, class("far")).unwrap();
    assert_eq!(cluster.state(waiting), Starting);
}

#[test]
fn a_longer_limit_breaks_no_promise_to_a_job_or_a_booking() {
    let mut cluster = Scenario::under("order = 'first-come'\npatience = 0", &[2]);
    cluster.run(limited(gpus(1), 1000));
    cluster.submit(gpus(2));
    let backfilled = cluster.run(limited(gpus(1), 100));
    update(&mut cluster, backfilled, time(900)).unwrap();
    assert!(
        update(&mut cluster, backfilled, time(1100)).unwrap_err().contains("would delay job 2")
    );

    let mut cluster =
        Scenario::under("classes.default = {}\nclasses.booked.policy = 'reserve'", &[2]);
    let id = cluster.run(limited(gpus(1), 100));
    let request = BookingRequest {
        start: Some(cluster.now + Seconds(600)),
        length: Some(Seconds(600)),
        ..BookingRequest::default()
    };
    cluster.scheduler.book(cluster.now, "ann".parse().unwrap(), request, false).unwrap();
    assert!(update(&mut cluster, id, time(700)).unwrap_err().contains("run into booking 1"));
}

#[test]
fn a_held_job_is_passed_and_only_an_admin_lifts_an_admins_hold() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let first = cluster.run(gpus(1));
    let held = cluster.submit(gpus(1));
    let later = cluster.submit(gpus(1));
    for by in ["admin", "user"] {
        cluster.scheduler.hold(cluster.now, held, by.parse().unwrap()).unwrap();
    }
    cluster.finish(first);
    cluster.finish(later);
    assert_eq!(
        (cluster.state(held), cluster.reason(held).as_str()),
        (Pending, "held by admin, until `remuda release`")
    );
    assert!(cluster.scheduler.release(cluster.now, held, false).is_err());
    cluster.scheduler.release(cluster.now, held, true).unwrap();
    cluster.settle();
    assert_eq!(cluster.state(held), Starting);
}

#[test]
fn a_shell_has_a_time_limit_and_is_never_preempted() {
    let mut cluster =
        Scenario::under("min_run = '0'\nclasses.default = {}\nclasses.high.priority = 1", &[1]);
    let shell = JobSpec { shell: true, ..gpus(1) };
    let id = cluster.run(shell.clone());
    assert_eq!(cluster.view(id).spec.unwrap().time_limit, Some(Seconds(8 * 3600)));
    cluster.submit(of_class("high", gpus(1)));
    cluster.run_for(60);
    assert_eq!((cluster.state(id), cluster.preemptions()), (Running, 0));
    assert!(
        cluster
            .try_submit(limited(shell, 3 * 86_400), false)
            .unwrap_err()
            .message
            .contains("at most 2d")
    );
}

#[test]
fn a_job_neither_starts_nor_restarts_while_its_user_has_no_access() {
    let mut cluster = Scenario::under("", &[1, 1]);
    let running = cluster.run(gpus(1));
    let other = cluster.run(limited(gpus(1), 100));
    let waiting = cluster.submit(gpus(1));
    let set_access = |cluster: &mut Scenario, has_access| {
        for job in [running, waiting] {
            cluster.scheduler.set_owner_access(cluster.now, job, has_access);
        }
        cluster.settle();
    };
    set_access(&mut cluster, false);
    cluster.run_for(200);
    assert_eq!([running, other, waiting].map(|job| cluster.state(job)), [Running, Failed, Pending]);
    assert!(cluster.reason(waiting).ends_with("has lost access"));
    assert!(cluster.scheduler.release(cluster.now, waiting, true).is_err());

    let node = cluster.scheduler.state().job(running).unwrap().summary().nodes.remove(0);
    cluster.scheduler.remove_node(cluster.now, &node);
    cluster.run_for(200);
    assert_eq!(cluster.state(running), Pending);
    cluster.cancel(waiting);
    set_access(&mut cluster, true);
    cluster.run_for(10);
    assert_eq!(cluster.state(running), Running);
}
