//! Questions that change nothing. Each passes a read-only view to a function in `views` or
//! `explain`.

use std::{collections::BTreeMap, time::Duration};

use remuda_common::{
    api::{
        booking::Booking,
        monitoring::{PoolFigures, RunningTask},
        nodes::{GpuView, NodeView},
        prediction::Prediction,
        shares::ClassView,
    },
    base::{
        error::UserError,
        ids::{BookingId, ClassName, GpuUuid, NodeName, PoolName, UserName},
        time::Timestamp,
        units::{Bytes, Cpus, Seconds},
    },
    job::spec::{Accepted, JobSpec},
    protocol::{
        agent::Assignment,
        telemetry::{GpuReading, HostUsage, Totals},
    },
};

use crate::{
    engine::Scheduler,
    explain::node_fit::likely_size,
    preemption::idle_reclaim::idle_warning,
    state::{job::Job, usage::UsageRecord},
    views::{
        assignments::assignments,
        classes::class_views,
        jobs::Viewer,
        nodes::{gpu_view, node_view},
        pools::{pool_figures, running_tasks, unrecorded_use},
        totals::{longest_wait, totals},
    },
};

impl Scheduler {
    /// Describes jobs as they are at `now`.
    pub fn viewer(&self, now: Timestamp) -> Viewer<'_> {
        Viewer::new(self.status_view(now))
    }

    /// How long such a job is likely to run.
    pub fn predict(&self, job: &Accepted) -> Seconds {
        self.state.predictor().predict(job)
    }

    /// How long such a job is likely to run and what it is likely to use, with ranges.
    pub fn prediction(&self, job: &Accepted) -> Prediction {
        self.state.predictor().prediction(job)
    }

    /// The node where a task of this role would most likely start, and the CPUs and memory that it
    /// would get there.
    pub fn likely_size(
        &self,
        now: Timestamp,
        spec: &JobSpec,
        role: usize,
    ) -> Option<(NodeName, Cpus, Bytes)> {
        likely_size(&self.pass_view(now), spec, role)
    }

    /// The message for a job that has been warned about its idle GPUs.
    pub fn idle_warning(&self, job: &Job) -> Option<String> {
        idle_warning(&self.rules, job)
    }

    /// The longest wait of any job that has never run, and that waits only for resources.
    pub fn longest_wait(&self, now: Timestamp) -> Duration {
        longest_wait(&self.state, now)
    }

    pub fn booking(&self, id: BookingId) -> Result<&Booking, UserError> {
        self.state.find_booking(id)
    }

    pub fn node(&self, name: &NodeName) -> Option<NodeView> {
        Some(node_view(&self.status_view(self.clock), self.cluster().node(name)?))
    }

    pub fn nodes(&self) -> Vec<NodeView> {
        let view = self.status_view(self.clock);
        self.cluster().all_nodes().map(|node| node_view(&view, node)).collect()
    }

    pub fn gpus_of(&self, node: &NodeName) -> Vec<GpuView> {
        let Some(node) = self.cluster().node(node) else { return Vec::new() };
        node.inventory().gpus.iter().map(|gpu| gpu_view(node, gpu)).collect()
    }

    /// The index that a card has on its node.
    pub fn index_of(&self, node: &NodeName, card: &GpuUuid) -> Option<u32> {
        let gpus = &self.cluster().node(node)?.inventory().gpus;
        gpus.iter().find(|gpu| gpu.card() == card).map(|gpu| gpu.index)
    }

    /// A node's latest readings and those of its GPUs, unless the node is silent.
    pub fn readings(&self, node: &NodeName) -> Option<(HostUsage, Vec<GpuReading>)> {
        self.cluster().node(node).filter(|node| node.answering)?.readings()
    }

    /// The number of silent nodes and of all nodes, if so many are silent that no node is given up.
    pub fn mass_silence(&self) -> Option<(usize, usize)> {
        self.nodes.heartbeats().mass_silence()
    }

    /// Every attempt that should be on a node.
    pub fn assignments(&self, node: &NodeName) -> Vec<Assignment> {
        assignments(&self.state, &self.start_throttle, node)
    }

    pub fn classes(&self, now: Timestamp) -> Vec<ClassView> {
        class_views(now, self.shares())
    }

    /// The classes that a user may use, with their usual one first.
    pub fn classes_of(&self, user: &UserName) -> Vec<ClassName> {
        let policy = &self.rules.policy;
        let groups = self.user_groups.of(user);
        let usual = policy.default_class_of(user, groups);
        let allowed = policy.classes.iter().filter(|(_, class)| class.authorises(user, groups));
        let mut names: Vec<_> = allowed.map(|(name, _)| name.clone()).collect();
        names.sort_by_key(|name| name != usual);
        names
    }

    pub fn pools(&self) -> BTreeMap<PoolName, PoolFigures> {
        pool_figures(self.cluster())
    }

    pub fn totals(&self) -> Totals {
        totals(self.cluster(), self.shares())
    }

    /// Every task that has started. A silent node gives no figures.
    pub fn running_tasks(&self) -> impl Iterator<Item = RunningTask> {
        running_tasks(self.cluster())
    }

    /// The same as [`State::unrecorded_use`](crate::State::unrecorded_use), with what the running
    /// attempts have used so far.
    pub fn unrecorded_use(&self, now: Timestamp) -> (u64, Vec<UsageRecord>) {
        unrecorded_use(self.cluster(), now)
    }
}
