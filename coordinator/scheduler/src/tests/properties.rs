//! Properties that must hold under random sequences of inputs.

use std::collections::BTreeMap;

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{RngSeed, TestRunner},
};
use remuda_common::{
    api::booking::BookingRequest,
    base::{
        ids::JobId,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        ending::Exit,
        spec::{JobSpec, Locality, RoleSpec},
        state::JobState,
    },
    protocol::agent::{Ended, Observed},
};

use super::scenario::{Scenario, array, gang, gpus, name, of_class};

const CLUSTER: [u32; 4] = [4, 2, 4, 0];

fn role() -> impl Strategy<Value = RoleSpec> {
    let size = (
        select(vec![0, 250, 600, 1000, 1000, 2000, 4000]),
        option::of(1..9u64),
        option::of(1..65u64),
    );
    let count = (select(vec![1, 1, 1, 2, 3]), option::weighted(0.2, 0..3u32), any::<bool>());
    (size, count, option::weighted(0.2, select(vec!["a", "c"]))).prop_map(
        |((gpus, cpus, memory), (replicas, more, one_per_node), exclude)| RoleSpec {
            gpus: Gpus(gpus),
            cpus: cpus.map(Cpus::whole),
            memory: memory.map(Bytes::gib),
            replicas,
            max_replicas: more.map(|more| replicas + more),
            one_per_node,
            exclude: exclude.into_iter().map(name).collect(),
            ..RoleSpec::default()
        },
    )
}

fn spec() -> impl Strategy<Value = JobSpec> {
    let roles = prop_oneof![4 => vec(role(), 1), 1 => vec(role(), 2)];
    (roles, option::weighted(0.9, 1..900u64), select(Locality::ALL)).prop_map(
        |(roles, limit, locality)| JobSpec {
            time_limit: limit.map(Seconds),
            locality,
            ..gang(&roles)
        },
    )
}

fn queueing() -> impl Strategy<Value = String> {
    let order = select(vec![
        "",
        "",
        "order = 'priority'",
        "order = 'first-come'\npatience = 0",
        "order = 'first-come'\nbackfill = false",
    ]);
    (order, select(vec!["least-waste", "best-fit", "spread", "fgd"]))
        .prop_map(|(order, placement)| format!("{order}\nplacement = '{placement}'\n"))
}

/// In thousandths of a GPU.
const TEAM_QUOTA: u64 = 5000;
const ALLOTMENT: u64 = 4000;
const USERS: [&str; 3] = ["ann", "bo", "cy"];

fn policy() -> impl Strategy<Value = String> {
    (
        queueing(),
        select(vec!["share", "share", "priority", "opportunistic"]),
        select(vec!["0", "30s"]),
        1..400u32,
    )
        .prop_map(|(queueing, preempt, min_run, weight)| {
            format!(
                "{queueing}preempt = '{preempt}'\nmin_run = '{min_run}'\nallotment.gpus = 4
            pools.sub = {{ parent = 'default', nodes = 'b', quantum = '3G' }}
            classes.default.idle = {{ warn_after = '10s', stop_after = '20s' }}
                 scores = {{ throttle = 1, most_starts = 5 }}
                 health.hold_after = 0
            classes.team = {{ weight = {weight}, quota.gpus = 5, queue_jumping = true }}
            classes.sub.pool = 'sub'
            classes.high.priority = 1
            classes.fixed.policy = 'fixed-share'
            classes.whole = {{ policy = 'reserve', priority = 2 }}"
            )
        })
}

/// Of any class, and of any kind.
fn any_spec() -> impl Strategy<Value = JobSpec> {
    let class = select(vec![
        "default", "default", "default", "team", "team", "sub", "high", "fixed", "whole",
    ]);
    (spec(), class, 0..12usize, -1..2i32, option::weighted(0.2, 0..900_000i64)).prop_map(
        |(mut spec, class, kind, priority, deadline)| {
            let first = spec.roles[0].clone();
            match kind {
                0 => spec.opportunistic = true,
                1 => spec.no_preempt = true,
                2 | 3 => {
                    spec = array(
                        ["0-5", "0-8%3"][kind - 2],
                        gang(&[RoleSpec { replicas: 1, max_replicas: None, ..first }]),
                    )
                }
                6 => {
                    let earlier = [spec.roles[0].name.clone()].into();
                    let later =
                        RoleSpec { name: "later".parse().unwrap(), after: earlier, ..first };
                    for role in spec.roles.iter_mut().skip(1) {
                        role.auxiliary = true;
                    }
                    spec.roles.push(later);
                }
                7 => spec.lead = Some(first.name),
                4 | 5 => {
                    spec.roles[0] = RoleSpec {
                        elastic: true,
                        one_per_node: false,
                        max_replicas: Some(6),
                        ..first
                    }
                }
                _ => {}
            }
            spec.speculate = spec.array.is_some();
            spec.retries.count = priority.unsigned_abs();
            JobSpec {
                priority,
                deadline: deadline.map(Timestamp::from_millis),
                ..of_class(class, spec)
            }
        },
    )
}

fn assert_within_quotas(cluster: &Scenario) {
    let held = |counts: &dyn Fn(&crate::Job) -> bool| {
        let jobs = cluster
            .scheduler
            .state()
            .records()
            .jobs
            .values()
            .filter(|job| counts(job) && !job.accepted.spec.opportunistic);
        jobs.flat_map(|job| job.live_attempts())
            .map(|attempt| attempt.grant.gpu_amount().0)
            .sum::<u64>()
    };
    assert!(held(&|job| job.class().as_str() == "team") <= TEAM_QUOTA);
    for user in USERS {
        let is_fixed = |job: &crate::Job| {
            job.accepted.spec.no_preempt || ["fixed", "whole"].contains(&job.class().as_str())
        };
        let booked: u64 = cluster
            .scheduler
            .state()
            .bookings()
            .filter(|booking| booking.user.as_str() == user)
            .map(|booking| booking.charge.gpus.0)
            .sum();
        assert!(
            held(&|job| job.accepted.user.name.as_str() == user && is_fixed(job)) + booked
                <= ALLOTMENT
        );
    }
}

fn assert_new_attempts_end_before_any_drain(cluster: &Scenario, before: &[crate::Attempt]) {
    let state = cluster.scheduler.state();
    for attempt in cluster.live().iter().filter(|new| before.iter().all(|old| old.id != new.id)) {
        let job = state.job(attempt.id.job).unwrap();
        let node = &state.records().nodes[&attempt.grant.node];
        let end = job.accepted.spec.time_limit.map(|limit| attempt.placed_at + limit);
        for (_, drain) in node
            .drains()
            .filter(|(card, _)| card.is_none_or(|card| attempt.grant.gpus.contains(card)))
        {
            assert!(end.is_some_and(|end| end <= drain.at), "{} outlasts a drain", attempt.id);
        }
    }
}

#[derive(Debug, Clone)]
enum Step {
    Submit(&'static str, Box<JobSpec>),
    Book(&'static str, u64),
    Obey,
    Start(u64),
    Exit(u64, usize, Exit),
    Cancel(u64),
    Pass(u64),
    Silence(&'static str),
    Xid(&'static str, u32),
    Sample(Option<u32>),
    Restart,
    Drain(&'static str, u64),
    Remove(&'static str),
}

fn step() -> impl Strategy<Value = Step> {
    let exit = select(vec![
        Exit::SUCCESS,
        Exit::with_code(1),
        Exit::Interrupted { code: None },
        super::scenario::node_fault(),
    ]);
    prop_oneof![
        8 => (select(&USERS[..]), any_spec()).prop_map(|(user, spec)| Step::Submit(user, spec.into())),
        1 => (select(&USERS[..]), 0..200u64).prop_map(|(user, after)| Step::Book(user, after)),
        3 => Just(Step::Obey),
        3 => (1..16u64).prop_map(Step::Start),
        6 => (1..16u64, select(vec![0, 0, 1, 2]), exit).prop_map(|(job, task, exit)| Step::Exit(job, task, exit)),
        2 => (1..16u64).prop_map(Step::Cancel),
        2 => (1..200u64).prop_map(Step::Pass),
        1 => select(vec!["a", "b"]).prop_map(Step::Silence),
        1 => Just(Step::Restart),
        2 => (select(vec!["a", "a:0", "a:2", "c", "c:1"]), 0..600u64).prop_map(|(target, after)| Step::Drain(target, after)),
        1 => select(vec!["a", "b"]).prop_map(Step::Remove),
        1 => (select(vec!["a-0", "a-3", "b-1", "c-0"]), select(vec![13, 94, 95])).prop_map(|(gpu, xid)| Step::Xid(gpu, xid)),
        3 => option::weighted(0.9, 0..6u32).prop_map(Step::Sample),
    ]
}

fn placed(cluster: &Scenario, jobs: &[JobId]) -> Vec<JobId> {
    let is_placed =
        |id: &JobId| cluster.scheduler.state().job(*id).unwrap().live_attempts().next().is_some();
    jobs.iter().copied().filter(is_placed).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    /// After every step, `Scenario` checks that nothing is overcommitted, no gang is partial, the
    /// indexes agree with the records, and the events replay to the same state.
    #[test]
    fn any_history_is_safe_and_then_drains(policy in policy(), steps in vec(step(), 0..70)) {
        let mut cluster = Scenario::under(&policy, &CLUSTER);
        let (everyone, mut jobs) = (cluster.heartbeating.clone(), Vec::new());
        for step in steps {
            let before = cluster.live();
            take(&mut cluster, step, &mut jobs);
            assert_within_quotas(&cluster);
            assert_new_attempts_end_before_any_drain(&cluster, &before);
        }
        for &job in &jobs {
            prop_assert!(cluster.state(job) != JobState::Pending || !cluster.why(job).reasons.is_empty());
        }
        cluster.heartbeating = everyone.clone();
        cluster.advance_by(400);
        for node in everyone.keys() {
            cluster.scheduler.resume(cluster.now, node, None).unwrap();
        }
        cluster.apply(&policy.replace("gpus = 4", "gpus = 0").replace("gpus = 5", "gpus = 0")).unwrap();
        loop {
            let backs_off = |id: &JobId| cluster.scheduler.state().job(*id).is_some_and(|job| job.finish.is_none() && !job.backoffs.is_empty());
            match placed(&cluster, &jobs).first() {
                Some(&job) => cluster.finish(job),
                None if jobs.iter().any(backs_off) => cluster.advance_by(60),
                None => break,
            }
        }
        prop_assert!(jobs.iter().all(|job| cluster.state(*job).is_final()));
        prop_assert!(cluster.scheduler.has_no_charges(), "a share or a quota has leaked");
    }

    #[test]
    fn splitting_work_into_more_jobs_gains_a_user_nothing(pieces in 2..13u32, others in vec((1..3u64, 1..9u32), 1..3), comes_first: bool, preempts: bool) {
        let held = |pieces: u32| {
            let policy = format!("paused = {}\npreempt = 'share'\nmin_run = 0\nclasses.default.brakes.initial_cap = 99", !preempts);
            let mut cluster = Scenario::under(&policy, &[4, 4, 4]);
            let mut work = vec![("ann", 1, 24u32.div_ceil(pieces)); pieces as usize];
            let position = if comes_first { work.len() } else { 0 };
            work.splice(position..position, USERS[1..].iter().zip(&others).map(|(user, (size, count))| (*user, *size, *count)));
            for own in work.chunk_by(|a, b| a.0 == b.0) {
                for (user, size, count) in own {
                    cluster.by(user).submit(array(&format!("1-{count}"), gpus(*size)));
                }
                cluster.run_for(10);
            }
            cluster.set("paused", "false");
            cluster.run_for(30);
            cluster.held_by("ann")
        };
        prop_assert!(held(pieces) <= held(1));
    }
}

fn take(cluster: &mut Scenario, step: Step, jobs: &mut Vec<JobId>) {
    match step {
        Step::Submit(user, spec) => jobs.extend(cluster.by(user).try_submit(*spec, false)),
        Step::Book(user, after) => {
            let request = BookingRequest {
                start: Some(cluster.now + Seconds(after)),
                length: Some(Seconds(100)),
                ..BookingRequest::default()
            };
            drop(cluster.scheduler.book(cluster.now, user.parse().unwrap(), request, false));
            cluster.settle();
        }
        Step::Obey => cluster.obey(),
        Step::Start(job) => cluster.start(JobId(job)),
        Step::Exit(job, task, exit) => {
            cluster.report_task(JobId(job), task, Observed::Ended(Ended::without_running(exit)))
        }
        Step::Cancel(job) => cluster.cancel(JobId(job)),
        Step::Pass(seconds) => cluster.advance_by(seconds),
        Step::Silence(node) => drop(cluster.heartbeating.remove(&name(node))),
        Step::Restart => cluster.restart(),
        Step::Drain(target, after) => drop(cluster.drain(target, after)),
        Step::Remove(node) => cluster.remove(node),
        Step::Xid(gpu, xid) => cluster.xid(gpu, xid),
        Step::Sample(percent) => cluster.sample(jobs, percent),
    }
}

fn seeded(seed: u64) -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Default::default()
    })
}

/// Nothing ends and nothing arrives, so a preemption late on could only be part of a loop.
#[test]
fn decisions_settle_with_no_preemption_loop() {
    let preemptions = std::cell::Cell::new(0);
    let workload = vec((select(&USERS[..]), any_spec(), 0..40u64), 5..25);
    let outcome = seeded(4).run(&(policy(), workload), |(policy, workload)| {
        let mut cluster = Scenario::under(&policy, &CLUSTER);
        for (user, spec, gap) in workload {
            drop(cluster.by(user).try_submit(JobSpec { time_limit: None, ..spec }, false));
            cluster.run_for(gap);
            assert_within_quotas(&cluster);
        }
        cluster.run_for(1200);
        let decisions = cluster.journal.len();
        cluster.run_for(1200);
        prop_assert_eq!(&cluster.journal[decisions..], []);
        preemptions.set(preemptions.get() + cluster.preemptions());
        Ok(())
    });
    outcome.unwrap();
    assert!(preemptions.get() > 300, "too few preemptions to prove anything");
}

/// Jobs start at once and keep to their limits, so every promise of a start must be kept.
#[test]
fn backfill_delays_no_reservation() {
    let passed_a_reservation = std::cell::Cell::new(0);
    let workload = vec((spec(), 0..40u64, 1..900u64), 10..40);
    let outcome = seeded(3).run(&(queueing(), workload), |(policy, workload)| {
        let mut cluster = Scenario::under(&policy, &CLUSTER);
        let mut runs = BTreeMap::new();
        let mut ends = BTreeMap::new();
        let mut promises = BTreeMap::new();
        let mut arrivals = workload.into_iter().peekable();
        let mut next_arrival = cluster.now;
        while let Some(next) =
            ends.values().copied().chain(arrivals.peek().map(|_| next_arrival)).min()
        {
            // In step with the scheduler's own timers, so that no job is placed unnoticed.
            let next = next.min(cluster.scheduler.next_deadline(cluster.now).unwrap_or(next));
            cluster.advance_by(next.since(cluster.now).as_secs());
            if let Some((&job, _)) = ends.iter().find(|(_, end)| **end <= cluster.now) {
                ends.remove(&job);
                cluster.finish(job);
            } else if let Some((spec, gap, run)) = arrivals.next_if(|_| next_arrival <= cluster.now)
            {
                let run = Seconds(run).min(spec.time_limit.unwrap_or(Seconds(run)));
                runs.extend(cluster.try_submit(spec, false).map(|job| (job, run)));
                next_arrival = cluster.now + Seconds(gap);
            }
            for job in placed(&cluster, &runs.keys().copied().collect::<Vec<_>>()) {
                prop_assert!(
                    promises.remove(&job).is_none_or(|by| cluster.now <= by),
                    "job {job} is late"
                );
                passed_a_reservation.set(passed_a_reservation.get() + promises.len());
                ends.insert(job, cluster.now + runs.remove(&job).unwrap());
                cluster.start(job);
            }
            for held in cluster.scheduler.reservations() {
                if let Some(at) = held.plan.at {
                    promises
                        .entry(held.entry.job())
                        .and_modify(|by: &mut Timestamp| *by = at.min(*by))
                        .or_insert(at);
                }
            }
        }
        prop_assert!(runs.is_empty(), "a job never started");
        Ok(())
    });
    outcome.unwrap();
    assert!(passed_a_reservation.get() > 500, "too little backfill to prove anything");
}
