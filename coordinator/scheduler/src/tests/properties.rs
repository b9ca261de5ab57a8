use std::collections::BTreeMap;

use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::RngSeed};
use remuda_common::{
    api::{JobState, Locality},
    control::{Ended, Observed},
    ending::Exit,
    ids::JobId,
    spec::{JobSpec, RoleSpec},
    time::Timestamp,
    units::{Bytes, Cpus, Gpus, Span},
};

use super::scenario::{Scenario, gang, name};
use crate::{Placement, Queueing, Settings};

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
            time_limit: limit.map(Span),
            locality,
            ..gang(&roles)
        },
    )
}

fn settings() -> impl Strategy<Value = Settings> {
    let queueing =
        select(vec![Queueing::Default, Queueing::Default, Queueing::Easy, Queueing::Fifo]);
    let placement =
        select(vec![Placement::LeastWaste, Placement::BestFit, Placement::Spread, Placement::Fgd]);
    (queueing, placement).prop_map(|(queueing, placement)| Settings {
        queueing,
        placement,
        ..Settings::default()
    })
}

#[derive(Debug, Clone)]
enum Step {
    Submit(JobSpec),
    Start(u64),
    Exit(u64, usize, Exit),
    Cancel(u64),
    Pass(u64),
    Silence(&'static str),
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let spec = (spec(), -1..2i32, option::weighted(0.2, 0..900_000i64)).prop_map(
        |(spec, priority, deadline)| JobSpec {
            priority,
            deadline: deadline.map(Timestamp::from_millis),
            ..spec
        },
    );
    let exit = select(vec![
        Exit::Finished { code: 0 },
        Exit::Finished { code: 1 },
        Exit::Interrupted { code: None },
        Exit::NodeFault { detail: String::new() },
    ]);
    prop_oneof![
        6 => spec.prop_map(Step::Submit),
        3 => (1..16u64).prop_map(Step::Start),
        6 => (1..16u64, select(vec![0, 0, 1, 2]), exit).prop_map(|(job, task, exit)| Step::Exit(job, task, exit)),
        2 => (1..16u64).prop_map(Step::Cancel),
        2 => (1..200u64).prop_map(Step::Pass),
        1 => select(vec!["a", "b"]).prop_map(Step::Silence),
        1 => Just(Step::Restart),
    ]
}

fn placed(cluster: &Scenario, jobs: &[JobId]) -> Vec<JobId> {
    let is_placed =
        |id: &JobId| cluster.scheduler.state().job(*id).unwrap().live_attempts().next().is_some();
    jobs.iter().copied().filter(is_placed).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    /// After every step, `Scenario` checks that nothing is overcommitted, no gang is partial, the
    /// indexes agree with the records, and the events replay to the same state.
    #[test]
    fn any_history_is_safe_and_then_drains(settings in settings(), steps in vec(step(), 0..70)) {
        let mut cluster = Scenario::under(settings, &CLUSTER);
        let (everyone, mut jobs) = (cluster.beating.clone(), Vec::new());
        for step in steps {
            match step {
                Step::Submit(spec) => jobs.extend(cluster.try_submit(spec, false)),
                Step::Start(job) => cluster.start(JobId(job)),
                Step::Exit(job, task, exit) => cluster.report_task(JobId(job), task, Observed::Ended(Ended::without_running(exit))),
                Step::Cancel(job) => cluster.cancel(JobId(job)),
                Step::Pass(seconds) => cluster.pass(seconds),
                Step::Silence(node) => drop(cluster.beating.remove(&name(node))),
                Step::Restart => cluster.restart(),
            }
        }
        for &job in &jobs {
            prop_assert!(cluster.state(job) != JobState::Pending || !cluster.why(job).reasons.is_empty());
        }
        cluster.beating = everyone;
        cluster.pass(300);
        while let Some(&job) = placed(&cluster, &jobs).first() {
            cluster.finish(job);
        }
        prop_assert!(jobs.iter().all(|job| cluster.state(*job).is_final()));
    }
}

/// Jobs start at once and keep to their limits, so every promise of a start must be kept.
#[test]
fn backfill_delays_no_reservation() {
    let config = ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Default::default()
    };
    let passed_a_reservation = std::cell::Cell::new(0);
    let workload = vec((spec(), 0..40u64, 1..900u64), 10..40);
    let outcome = proptest::test_runner::TestRunner::new(config).run(
        &(settings(), workload),
        |(settings, workload)| {
            let mut cluster = Scenario::under(settings, &CLUSTER);
            let (mut runs, mut ends, mut promises) =
                (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
            let (mut arrivals, mut next_arrival) = (workload.into_iter().peekable(), cluster.now);
            while let Some(next) =
                ends.values().copied().chain(arrivals.peek().map(|_| next_arrival)).min()
            {
                // In step with the scheduler's own timers, so that no job is placed unnoticed.
                let next = next.min(cluster.scheduler.next_deadline(cluster.now).unwrap_or(next));
                cluster.pass(next.since(cluster.now).as_secs());
                if let Some((&job, _)) = ends.iter().find(|(_, end)| **end <= cluster.now) {
                    ends.remove(&job);
                    cluster.finish(job);
                } else if let Some((spec, gap, run)) =
                    arrivals.next_if(|_| next_arrival <= cluster.now)
                {
                    let run = Span(run).min(spec.time_limit.unwrap_or(Span(run)));
                    runs.extend(cluster.try_submit(spec, false).map(|job| (job, run)));
                    next_arrival = cluster.now + Span(gap);
                }
                for job in placed(&cluster, &Vec::from_iter(runs.keys().copied())) {
                    prop_assert!(
                        promises.remove(&job).is_none_or(|by| cluster.now <= by),
                        "job {job} is late"
                    );
                    passed_a_reservation.set(passed_a_reservation.get() + promises.len());
                    ends.insert(job, cluster.now + runs.remove(&job).unwrap());
                    cluster.start(job);
                }
                for held in &cluster.scheduler.reservations {
                    if let Some(at) = held.plan.at {
                        promises
                            .entry(held.job)
                            .and_modify(|by: &mut Timestamp| *by = at.min(*by))
                            .or_insert(at);
                    }
                }
            }
            prop_assert!(runs.is_empty(), "a job never started");
            Ok(())
        },
    );
    outcome.unwrap();
    assert!(passed_a_reservation.get() > 500, "too little backfill to prove anything");
}
