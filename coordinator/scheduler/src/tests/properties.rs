use proptest::{prelude::*, test_runner::RngSeed};
use remuda_common::{
    api::JobState,
    ending::Exit,
    ids::JobId,
    spec::{JobSpec, RoleSpec},
    units::{Bytes, Cpus, Span},
};

use super::scenario::{Scenario, job, name};

#[derive(Debug, Clone)]
enum Step {
    Submit(JobSpec),
    Start(u64),
    Exit(u64, Exit),
    Cancel(u64),
    Pass(u64),
    Silence(&'static str),
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let maybe = |range: std::ops::Range<u64>| proptest::option::of(range);
    let spec = (0..5u32, maybe(1..17), maybe(1..129), maybe(1..60));
    let spec = spec.prop_map(|(gpus, cpus, memory, limit)| {
        let (cpus, memory) = (cpus.map(Cpus::whole), memory.map(Bytes::gib));
        let role = RoleSpec { gpus, cpus, memory, ..RoleSpec::default() };
        JobSpec { time_limit: limit.map(Span), ..job(role) }
    });
    let exit = proptest::sample::select(vec![
        Exit::Finished { code: 0 },
        Exit::Interrupted { code: None },
        Exit::NodeFault { detail: String::new() },
    ]);
    prop_oneof![
        6 => spec.prop_map(Step::Submit),
        3 => (1..16u64).prop_map(Step::Start),
        4 => (1..16u64, exit).prop_map(|(job, exit)| Step::Exit(job, exit)),
        2 => (1..16u64).prop_map(Step::Cancel),
        2 => (1..200u64).prop_map(Step::Pass),
        1 => proptest::sample::select(vec!["a", "b"]).prop_map(Step::Silence),
        1 => Just(Step::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96, rng_seed: RngSeed::Fixed(2), ..Default::default()
    })]

    /// `Scenario` checks safety after every step. This adds that the queue then drains.
    #[test]
    fn any_history_is_safe_and_drains(steps in proptest::collection::vec(step(), 0..60)) {
        let mut cluster = Scenario::with_gpus(&[4, 2, 0]);
        let everyone = cluster.beating.clone();
        let mut jobs = Vec::new();
        for step in steps {
            match step {
                Step::Submit(spec) => jobs.push(cluster.submit(spec)),
                Step::Start(job) => cluster.start(JobId(job)),
                Step::Exit(job, exit) => cluster.exit(JobId(job), exit),
                Step::Cancel(job) => cluster.cancel(JobId(job)),
                Step::Pass(seconds) => cluster.pass(seconds),
                Step::Silence(node) => drop(cluster.beating.remove(&name(node))),
                Step::Restart => cluster.restart(),
            }
        }
        cluster.beating = everyone;
        cluster.pass(300);
        for &id in &jobs {
            prop_assert_ne!(cluster.state(id), JobState::Pending, "the oldest job must have begun");
            cluster.exit(id, Exit::Finished { code: 0 });
        }
        prop_assert!(cluster.scheduler.nodes().iter().all(|node| node.jobs.is_empty()));
    }
}
