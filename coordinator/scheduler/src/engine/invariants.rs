//! For tests: checks that what the parts derive from the state is right, by deriving it afresh.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::nodes::GpuView,
    base::{
        ids::{JobId, UserName},
        time::Timestamp,
    },
    node::resources::Resources,
};

use crate::{
    backfill::Reservation,
    engine::Scheduler,
    explain::node_fit::{NodeFit, node_fit, role_fit},
    nodes::free_resources::FreeResources,
    placement::gang::Gang,
    policy::compiled::ShareGroup,
    state::job::Job,
};

impl Scheduler {
    /// `fresh` is a new scheduler with the same state.
    pub(crate) fn check_parts(&self, now: Timestamp, fresh: &Self) {
        self.check_queue();
        self.check_nodes(fresh);
        assert_eq!(
            self.held_and_charged(),
            fresh.held_and_charged(),
            "a share or a quota has leaked"
        );
        let expected: BTreeSet<_> =
            self.backfill.expected_ends().in_order().map(|(_, id)| id).collect();
        let live = self.state.jobs_after(JobId::NONE).flat_map(Job::live_attempts);
        assert_eq!(expected, live.map(|attempt| attempt.id).collect());
        self.check_node_fit_short_cut(now);
    }

    fn check_queue(&self) {
        self.queue.check(self.nodes.index());
        let queued: Vec<JobId> = self.queue.entries().map(|entry| entry.job()).collect();
        let waiting = self.state.jobs_after(JobId::NONE).filter(|job| job.is_waiting());
        assert_eq!(queued, waiting.map(|job| job.id).collect::<Vec<_>>());
        for reservation in self.backfill.reservations() {
            let current = self.queue.entry(reservation.job()).map(|entry| entry.shape_class);
            assert_eq!(current, Some(reservation.entry.shape_class), "a reservation is stale");
        }
    }

    fn check_nodes(&self, fresh: &Self) {
        let outline = |room: &FreeResources| {
            (
                room.cpus,
                room.memory,
                room.scratch,
                room.tasks,
                room.gpus.iter().map(|gpu| gpu.free).collect::<Vec<_>>(),
            )
        };
        let fresh = fresh.nodes.index();
        for node in &self.nodes.index().nodes {
            let other = &fresh.nodes[fresh.position(&node.name).unwrap()];
            assert_eq!(outline(&node.room), outline(&other.room));
            assert_eq!(node.windows, other.windows);
            let unstarted = self
                .state
                .attempts_on(&node.name)
                .filter(|(_, attempt)| attempt.started_at.is_none());
            let starts = self.start_throttle.in_flight(&node.name).starts;
            assert!(starts as usize <= unstarted.count(), "a start in flight has leaked");
        }
    }

    fn held_and_charged(&self) -> BTreeMap<(ShareGroup, &UserName), (Resources, Resources)> {
        let accounting = self.shares().accounting;
        let accounts = accounting.accounts().iter();
        accounts
            .map(|(account, usage)| {
                ((account.group, accounting.name(account.user)), (usage.held, usage.charged))
            })
            .collect()
    }

    /// Looking at only some of the nodes must give what looking at them all would.
    fn check_node_fit_short_cut(&self, now: Timestamp) {
        let view = self.pass_view(now);
        let index = view.cluster.index;
        for entry in self.queue.entries() {
            let candidate = view.candidate(&entry).unwrap();
            let Some(NodeFit { role, reason }) = node_fit(&view, &candidate) else { continue };
            let shape = &candidate.class.shape;
            let position = shape.positions.iter().position(|position| *position == role).unwrap();
            let request = &Gang::new(shape, &index.kinds).requests[position];
            let whole = role_fit(view.cluster, request, index.positions(), candidate.eligibility);
            let nearest = whole
                .refusals
                .into_iter()
                .next()
                .map(|group| (index.nodes[group.node].name.clone(), group.refusal));
            assert_eq!(reason.room_for, whole.room_for);
            assert_eq!(reason.node.zip(reason.refusal), nearest);
        }
    }

    pub(crate) fn has_no_charges(&self) -> bool {
        let accounting = self.shares().accounting;
        accounting.accounts().is_empty() && accounting.groups().is_empty()
    }

    pub(crate) fn reservations(&self) -> &[Reservation] {
        self.backfill.reservations()
    }

    pub(crate) fn gpus(&self) -> Vec<GpuView> {
        self.state.nodes_after(None).flat_map(|node| self.gpus_of(node)).collect()
    }

    /// Breaks an invariant, as a bug might.
    pub(crate) fn lose_shape_class_of(&mut self, job: JobId) {
        self.queue.corrupt(job);
    }
}
