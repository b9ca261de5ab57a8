//! A unit's shape: everything about it that decides whether it can start.

use std::collections::BTreeMap;

use remuda_common::{
    base::units::Seconds,
    job::spec::{Demand, JobSpec, Locality},
    node::resources::Resources,
};

use crate::{
    nodes::ClusterView,
    policy::compiled::{CompiledPolicy, NodeScope},
    state::job::Job,
};

/// Units of the same shape fit in the same places, so the scheduler tries only one of them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub roles: Vec<Demand>,
    pub locality: Locality,
    /// The positions of `roles` in the job.
    pub positions: Vec<usize>,
    pub scope: NodeScope,
    /// The job's time limit plus its grace period.
    pub max_duration: Option<Seconds>,
    /// Set if a booking of a higher class priority may evict the job. Holds the job's class
    /// priority, and the shortest time for which it is worth starting.
    pub yields: Option<(i32, Seconds)>,
}

impl Shape {
    /// The shape of the job's gang, or of one more task of its growing role if `is_alone`.
    pub fn of_unit(job: &Job, is_alone: bool, rules: &CompiledPolicy) -> Self {
        let spec = &job.accepted.spec;
        match spec.growing_role() {
            Some((position, role)) if is_alone => {
                let demand = Demand { replicas: 1, max_replicas: 1, ..role.demand() };
                Self::new(spec, vec![position], vec![demand], rules)
            }
            _ => Self::of_stage(spec, job.stage, rules),
        }
    }

    /// The same as [`Self::of_unit`], without the nodes that cannot start this job or this user's
    /// jobs.
    pub fn avoiding_unfit_nodes(job: &Job, is_alone: bool, cluster: ClusterView<'_>) -> Self {
        let mut shape = Self::of_unit(job, is_alone, cluster.rules);
        let mut unfit_nodes = BTreeMap::new();
        for (name, unfit) in &job.unfit_nodes {
            unfit_nodes.insert(name.clone(), unfit.detail.clone());
        }
        for node in cluster.index.with_failed_homes() {
            if let Some(detail) = node.inventory.failed_homes.get(&job.accepted.user.name) {
                unfit_nodes.insert(node.name.clone(), detail.clone());
            }
        }
        for demand in &mut shape.roles {
            demand.unfit_nodes.clone_from(&unfit_nodes);
        }
        shape
    }

    pub fn of_stage(spec: &JobSpec, stage: u32, rules: &CompiledPolicy) -> Self {
        let positions = spec.roles_of_stage(stage);
        let roles = positions.iter().map(|position| spec.roles[*position].demand()).collect();
        Self::new(spec, positions, roles, rules)
    }

    /// Given one item for each of the job's roles, picks the items of this shape's roles.
    pub fn pick<'a, T>(&'a self, of_roles: &'a [T]) -> impl Iterator<Item = &'a T> {
        self.positions.iter().map(|position| &of_roles[*position])
    }

    /// The total of all the tasks, given what one task of each of the job's roles amounts to.
    pub fn total(&self, per_task: &[Resources]) -> Resources {
        self.roles
            .iter()
            .zip(self.pick(per_task))
            .map(|(role, amount)| amount.times(role.replicas))
            .sum()
    }

    fn new(
        spec: &JobSpec,
        positions: Vec<usize>,
        roles: Vec<Demand>,
        rules: &CompiledPolicy,
    ) -> Self {
        let min_run = if spec.opportunistic { Seconds(0) } else { rules.policy.min_run };
        Self {
            roles,
            locality: spec.locality,
            positions,
            scope: rules.scope_of(spec),
            max_duration: spec.time_limit.map(|limit| Seconds(limit.0 + spec.grace.0)),
            yields: rules
                .yields_above(spec)
                .map(|priority| (priority, Seconds(min_run.0 + spec.grace.0))),
        }
    }
}
