//! Limits how many starts, image pulls and file transfers are in flight, on each node and in the
//! cluster.
//!
//! A task is placed first and throttled afterwards, so the throttle never changes where a task
//! goes. Every count is taken from the live attempts, so nothing can be left behind, however they
//! end.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        time::Timestamp,
    },
    policy::Scores,
    protocol::agent::Progress,
};

use crate::{
    nodes::{
        ClusterView,
        liveness::HeartbeatTracker,
        score::{InFlight, starts_allowed},
    },
    state::job::{Attempt, Job},
};

/// Whether an attempt may start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Permit {
    Waiting,
    Given,
    /// The attempt is saving its files, or takes over a GPU in its own time.
    NotNeeded,
}

/// An attempt that has yet to start, or that is saving its files.
#[derive(Clone)]
struct Flight {
    placed_at: Timestamp,
    permit: Permit,
    /// Whether the attempt has an image or files to fetch.
    fetches: bool,
    /// What the agent last reported, and since when.
    progress: Option<(Timestamp, Progress)>,
}

fn is_fetching(progress: &Progress) -> bool {
    matches!(progress, Progress::Pulling { .. } | Progress::Cloning | Progress::Staging { .. })
}

impl Flight {
    /// A pull or a download may take hours, and the wait for a fence puts no load on the node. So
    /// the attempt does not count as a start meanwhile.
    fn counts_as_start(&self) -> bool {
        let is_aside =
            |progress: &Progress| is_fetching(progress) || *progress == Progress::Fencing;
        self.permit == Permit::Given
            && !self.progress.as_ref().is_some_and(|(_, progress)| is_aside(progress))
    }

    fn counts_as_transfer(&self) -> bool {
        (self.permit == Permit::Given && self.fetches)
            || matches!(self.progress, Some((_, Progress::Saving { .. })))
    }
}

/// What the cluster-wide caps still allow.
struct Budget {
    starts: u32,
    transfers: u32,
}

/// The part that lets placed attempts start.
#[derive(Default, Clone)]
pub(crate) struct StartThrottle {
    flights: BTreeMap<NodeName, BTreeMap<AttemptId, Flight>>,
    /// The nodes on which some attempt may now be able to start.
    due: BTreeSet<NodeName>,
    /// The nodes whose assignments have changed with no event.
    changed: BTreeSet<NodeName>,
}

impl StartThrottle {
    fn get(&self, node: &NodeName, id: AttemptId) -> Option<&Flight> {
        self.flights.get(node)?.get(&id)
    }

    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn may_start(&self, node: &NodeName, id: AttemptId) -> bool {
        self.get(node, id).is_none_or(|flight| flight.permit != Permit::Waiting)
    }

    pub fn progress(&self, node: &NodeName, id: AttemptId) -> Progress {
        match self.get(node, id) {
            Some(Flight { permit: Permit::Waiting, .. }) => Progress::Throttled,
            Some(Flight { progress: Some((_, progress)), .. }) => progress.clone(),
            _ => Progress::Starting,
        }
    }

    /// How long the agent has been creating the attempt's container, at the time `at`.
    pub fn creation_time(&self, node: &NodeName, id: AttemptId, at: Timestamp) -> Option<Duration> {
        let (since, progress) = self.get(node, id)?.progress.as_ref()?;
        (*progress == Progress::Starting).then(|| at.since(*since))
    }

    pub fn in_flight(&self, node: &NodeName) -> InFlight {
        let mut count = InFlight::default();
        for flight in self.flights.get(node).into_iter().flat_map(BTreeMap::values) {
            count.starts += u32::from(flight.counts_as_start());
            match flight.progress {
                Some((_, Progress::Pulling { .. })) => count.pulls += 1,
                Some((
                    _,
                    Progress::Cloning | Progress::Staging { .. } | Progress::Saving { .. },
                )) => count.transfers += 1,
                _ => {}
            }
        }
        count
    }

    /// Forgets an attempt that has started or ended.
    pub fn remove(&mut self, node: &NodeName, id: AttemptId) {
        let Some(flights) = self.flights.get_mut(node) else { return };
        if flights.remove(&id).is_some() {
            if flights.is_empty() {
                self.flights.remove(node);
            }
            self.due.insert(node.clone());
        }
    }

    pub fn on_node_changed(&mut self, node: &NodeName) {
        if self.flights.contains_key(node) {
            self.due.insert(node.clone());
        }
    }

    pub fn take_changed_nodes(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.changed)
    }

    /// The attempts on a node that wait for permission to start.
    pub fn waiting_on(&self, node: &NodeName) -> Vec<AttemptId> {
        let flights = self.flights.get(node).into_iter().flatten();
        flights.filter(|(_, flight)| flight.permit == Permit::Waiting).map(|(id, _)| *id).collect()
    }

    /// Queues an attempt that has yet to start, unless it is queued already.
    pub fn enqueue_start(&mut self, cluster: ClusterView<'_>, job: &Job, attempt: &Attempt) {
        let node = &attempt.grant.node;
        if attempt.started_at.is_some() || self.get(node, attempt.id).is_some() {
            return;
        }
        let spec = &job.accepted.spec;
        let image = spec.roles[attempt.grant.role].image.as_deref();
        let must_pull = image
            .is_some_and(|image| !cluster.node(node).is_some_and(|node| node.has_image(image)));
        let flight = Flight {
            placed_at: attempt.placed_at,
            permit: if attempt.grant.follows.is_some() {
                Permit::NotNeeded
            } else {
                Permit::Waiting
            },
            fetches: must_pull || spec.files.workspace.is_some() || !spec.files.inputs.is_empty(),
            progress: None,
        };
        self.flights.entry(node.clone()).or_default().insert(attempt.id, flight);
        self.due.insert(node.clone());
    }

    /// Takes in an agent's report. Returns whether the attempt's progress has changed.
    pub fn on_progress(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        id: AttemptId,
        progress: Progress,
    ) -> bool {
        if matches!(progress, Progress::Saving { .. }) {
            let flight = Flight {
                placed_at: now,
                permit: Permit::NotNeeded,
                fetches: false,
                progress: None,
            };
            self.flights.entry(node.clone()).or_default().entry(id).or_insert(flight);
        }
        let Some(flight) = self.flights.get_mut(node).and_then(|flights| flights.get_mut(&id))
        else {
            return false;
        };
        // An earlier coordinator has let the attempt start.
        if is_fetching(&progress) && flight.permit == Permit::Waiting {
            flight.permit = Permit::Given;
            self.changed.insert(node.clone());
        }
        if flight.progress.as_ref().is_some_and(|(_, known)| *known == progress) {
            return false;
        }
        let counted_as_start = flight.counts_as_start();
        flight.progress = Some((now, progress));
        if counted_as_start && !flight.counts_as_start() {
            self.due.insert(node.clone());
        }
        true
    }

    /// Lets the oldest attempts start, as far as their nodes' scores and the cluster's caps allow.
    /// Returns the nodes that it has looked at.
    pub fn release_starts(&mut self, now: Timestamp, cluster: ClusterView<'_>) -> Vec<NodeName> {
        let policy = &cluster.rules.policy.scores;
        let mut nodes = std::mem::take(&mut self.due);
        let mut budget = Budget { starts: u32::MAX, transfers: u32::MAX };
        if !nodes.is_empty() && (policy.most_starts > 0 || policy.most_transfers > 0) {
            nodes.extend(self.flights.keys().cloned());
            budget = self.budget(policy, cluster.nodes.heartbeats());
        }
        let nodes: Vec<NodeName> = nodes.into_iter().collect();
        let mut starts_left = vec![0; nodes.len()];
        let mut waiting = Vec::new();
        for (position, name) in nodes.iter().enumerate() {
            let Some(flights) = self.flights.get(name) else { continue };
            let Some(node) = cluster.node(name).filter(|node| node.answering) else { continue };
            starts_left[position] =
                starts_allowed(now, policy, node).saturating_sub(self.in_flight(name).starts);
            if starts_left[position] > 0 {
                let flights = flights.iter().filter(|(_, flight)| flight.permit == Permit::Waiting);
                waiting.extend(flights.map(|(id, flight)| (flight.placed_at, *id, position)));
            }
        }
        waiting.sort_unstable();
        for (_, id, position) in waiting {
            let node = &nodes[position];
            if let Some(flight) =
                self.flights.get_mut(node).and_then(|flights| flights.get_mut(&id))
                && starts_left[position] > 0
                && budget.starts > 0
                && budget.transfers >= flight.fetches.into()
            {
                flight.permit = Permit::Given;
                starts_left[position] -= 1;
                budget.starts -= 1;
                budget.transfers -= u32::from(flight.fetches);
                self.changed.insert(node.clone());
            }
        }
        nodes
    }

    fn budget(&self, policy: &Scores, heartbeats: &HeartbeatTracker) -> Budget {
        // What a silent node has in flight must not hold up the other nodes.
        let answering = self.flights.iter().filter(|(node, _)| heartbeats.is_answering(node));
        let flights = answering.flat_map(|(_, flights)| flights.values());
        let starts = flights.clone().filter(|flight| flight.counts_as_start()).count();
        let transfers = flights.filter(|flight| flight.counts_as_transfer()).count();
        let left = |cap: u32, taken: usize| {
            if cap == 0 { u32::MAX } else { cap.saturating_sub(taken as u32) }
        };
        Budget {
            starts: left(policy.most_starts, starts),
            transfers: left(policy.most_transfers, transfers),
        }
    }
}
