//! What must hold after every step of every scenario.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{ids::NodeName, units::Gpus},
    node::resources::Resources,
};

use super::scenario::Scenario;
use crate::{Job, Scheduler, Settings, State};

impl Scenario {
    pub(super) fn check(&self) {
        let state = self.scheduler.state();
        assert_eq!(*state, self.replayed, "the journal replays to the same state");
        assert_eq!(*state, State::from(state.records().clone()), "indexes agree with records");
        let fresh = Scheduler::new(self.now, Settings::default(), state.clone());
        self.scheduler.check_parts(self.now, &fresh);
        for job in state.records().jobs.values() {
            check_job(job);
        }

        let mut held = BTreeMap::<_, Gpus>::new();
        // The two attempts in a handover hold the same resources, so they are left out.
        let grants: Vec<_> = self
            .live()
            .into_iter()
            .filter(|attempt| !state.overlaps(attempt))
            .map(|attempt| attempt.grant)
            .collect();
        for grant in grants.clone() {
            for gpu in grant.gpus {
                *held.entry(gpu).or_default() += grant.gpu_share;
            }
        }
        assert!(held.values().all(|share| *share <= Gpus::whole(1)), "a GPU is overcommitted");
        for (name, node) in &state.records().nodes {
            let ports: Vec<_> =
                state.attempts_on(name).filter_map(|(_, attempt)| attempt.ports).collect();
            assert_eq!(BTreeSet::from_iter(&ports).len(), ports.len(), "two tasks have one port");
            let on_node = grants.iter().filter(|grant| grant.node == *name);
            let granted: Resources = on_node.map(|grant| grant.resources()).sum();
            assert!(granted.cpus <= node.inventory.cpus, "CPUs are overcommitted");
            assert!(granted.memory <= node.inventory.memory, "memory is overcommitted");
        }
    }
}

fn check_job(job: &Job) {
    let granted: Resources = job.live_attempts().map(|attempt| attempt.grant.resources()).sum();
    let leaving = job.live_attempts().filter(|attempt| !attempt.is_staying()).count();
    assert_eq!(
        (job.live.granted, job.live.tasks as usize, job.live.leaving as usize),
        (granted, job.live_attempts().count(), leaving)
    );
    let released = job.live_attempts().filter(|attempt| attempt.released.is_some()).count();
    assert_eq!(job.live.released as usize, released);
    let limit = job.accepted.spec.array.as_ref().and_then(|array| array.limit);
    assert!(limit.is_none_or(|limit| job.live.tasks <= limit), "an array is over its limit");
    for (position, role) in job.accepted.spec.roles.iter().enumerate().filter(|(position, _)| {
        job.round > 0
            && job.live.tasks > 0
            && job.accepted.spec.roles_of_stage(job.stage).contains(position)
    }) {
        let of_role = job.attempts().filter(|attempt| attempt.grant.role == position);
        let nodes: Vec<&NodeName> = of_role.map(|attempt| &attempt.grant.node).collect();
        assert!(
            (role.replicas..=role.replica_limit()).contains(&(nodes.len() as u32)),
            "a gang is partial"
        );
        assert!(!role.one_per_node || BTreeSet::from_iter(&nodes).len() == nodes.len());
        assert!(nodes.iter().all(|node| !role.exclude.contains(node)));
    }
}
