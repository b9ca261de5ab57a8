//! The starts, pulls and transfers that are in flight, and whose turn it is to start.
//!
//! A task is placed first and throttled afterwards, so a throttle never changes where it goes. All
//! counts are taken from the live attempts, and so nothing can be left behind, however they end.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        time::Timestamp,
    },
    protocol::agent::Progress,
};

use crate::{Scheduler, event::Event, job::Stop};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Turn {
    Waiting,
    Starting,
    /// It is saving its files, or takes over a GPU in its own time.
    NotNeeded,
}

#[derive(Clone)]
struct Flight {
    placed_at: Timestamp,
    turn: Turn,
    /// It has an image or files to fetch.
    fetches: bool,
    /// What its agent last said, and since when.
    progress: Option<(Timestamp, Progress)>,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct InFlight {
    pub starts: u32,
    pub pulls: u32,
    pub transfers: u32,
}

#[derive(Default, Clone)]
pub(crate) struct Flights {
    on: BTreeMap<NodeName, BTreeMap<AttemptId, Flight>>,
    /// The nodes on which something may now start.
    due: BTreeSet<NodeName>,
    /// Those whose desired set has changed with no event.
    stirred: BTreeSet<NodeName>,
}

fn is_fetching(progress: &Progress) -> bool {
    matches!(progress, Progress::Pulling { .. } | Progress::Cloning | Progress::Staging { .. })
}

impl Flight {
    /// A pull or a download may take hours, so it gives up its place among the starts meanwhile.
    fn counts_as_start(&self) -> bool {
        self.turn == Turn::Starting
            && !self.progress.as_ref().is_some_and(|(_, it)| is_fetching(it))
    }

    fn counts_as_transfer(&self) -> bool {
        (self.turn == Turn::Starting && self.fetches)
            || matches!(self.progress, Some((_, Progress::Saving { .. })))
    }
}

impl Flights {
    fn get(&self, node: &NodeName, id: AttemptId) -> Option<&Flight> {
        self.on.get(node)?.get(&id)
    }

    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn may_start(&self, node: &NodeName, id: AttemptId) -> bool {
        self.get(node, id).is_none_or(|flight| flight.turn != Turn::Waiting)
    }

    pub fn progress(&self, node: &NodeName, id: AttemptId) -> Progress {
        match self.get(node, id) {
            Some(Flight { turn: Turn::Waiting, .. }) => Progress::WaitingItsTurn,
            Some(Flight { progress: Some((_, progress)), .. }) => progress.clone(),
            _ => Progress::Starting,
        }
    }

    /// How long its container has been in the making, by then.
    pub fn making_for(&self, node: &NodeName, id: AttemptId, at: Timestamp) -> Option<Duration> {
        let (since, progress) = self.get(node, id)?.progress.as_ref()?;
        (*progress == Progress::Starting).then(|| at.since(*since))
    }

    pub fn count(&self, node: &NodeName) -> InFlight {
        let mut count = InFlight::default();
        for flight in self.on.get(node).into_iter().flat_map(BTreeMap::values) {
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

    /// It has started, or it has ended.
    pub fn land(&mut self, node: &NodeName, id: AttemptId) {
        let Some(flights) = self.on.get_mut(node) else { return };
        if flights.remove(&id).is_some() {
            if flights.is_empty() {
                self.on.remove(node);
            }
            self.due.insert(node.clone());
        }
    }

    pub fn look_again(&mut self, node: &NodeName) {
        if self.on.contains_key(node) {
            self.due.insert(node.clone());
        }
    }
}

impl Scheduler {
    /// The nodes whose assignments have changed since the last call, though no decision says so.
    pub fn take_changed_nodes(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.flights.stirred)
    }

    /// Enters an attempt that has yet to start, unless it is entered already.
    pub(crate) fn line_up(&mut self, id: AttemptId) {
        let Some((job, attempt)) =
            self.state.live_attempt(id).filter(|(_, own)| own.started_at.is_none())
        else {
            return;
        };
        let node = &attempt.grant.node;
        let spec = &job.accepted.spec;
        if self.flights.get(node, id).is_some() {
            return;
        }
        let role = &spec.roles[attempt.grant.role];
        let has = |image: &str| self.host(node).is_some_and(|host| host.has_image(image));
        let flight = Flight {
            placed_at: attempt.placed_at,
            turn: if attempt.grant.follows.is_some() { Turn::NotNeeded } else { Turn::Waiting },
            fetches: role.image.as_deref().is_some_and(|image| !has(image))
                || spec.files.workspace.is_some()
                || !spec.files.inputs.is_empty(),
            progress: None,
        };
        self.flights.on.entry(node.clone()).or_default().insert(id, flight);
        self.flights.due.insert(node.clone());
    }

    pub(crate) fn note_progress(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        id: AttemptId,
        progress: Progress,
    ) {
        let is_saving = matches!(progress, Progress::Saving { .. });
        if is_saving {
            let flight =
                Flight { placed_at: now, turn: Turn::NotNeeded, fetches: false, progress: None };
            self.flights.on.entry(node.clone()).or_default().entry(id).or_insert(flight);
        }
        let Some(flight) = self.flights.on.get_mut(node).and_then(|all| all.get_mut(&id)) else {
            return;
        };
        // An earlier coordinator has let it start.
        if is_fetching(&progress) && flight.turn == Turn::Waiting {
            flight.turn = Turn::Starting;
            self.flights.stirred.insert(node.clone());
        }
        if flight.progress.as_ref().is_none_or(|(_, known)| *known != progress) {
            let held_a_place = flight.counts_as_start();
            flight.progress = Some((now, progress));
            if held_a_place && !flight.counts_as_start() {
                self.flights.due.insert(node.clone());
            }
            self.rescore(node);
        }
    }

    /// Lets the oldest start, as far as their nodes' scores and the cluster's caps allow.
    pub(crate) fn give_turns(&mut self) {
        let policy = self.rules.policy.scores;
        let mut nodes = std::mem::take(&mut self.flights.due);
        let [mut starts_left, mut transfers_left] = [u32::MAX; 2];
        if !nodes.is_empty() && (policy.most_starts > 0 || policy.most_transfers > 0) {
            nodes.extend(self.flights.on.keys().cloned());
            // What a silent node has in flight must not hold up the others.
            let heard = self.flights.on.iter().filter(|(node, _)| self.hearing.is_answering(node));
            let all = heard.flat_map(|(_, flights)| flights.values());
            let left = |cap: u32, taken: usize| {
                if cap == 0 { u32::MAX } else { cap.saturating_sub(taken as u32) }
            };
            starts_left = left(
                policy.most_starts,
                all.clone().filter(|flight| flight.counts_as_start()).count(),
            );
            transfers_left = left(
                policy.most_transfers,
                all.filter(|flight| flight.counts_as_transfer()).count(),
            );
        }
        let nodes = Vec::from_iter(nodes);
        let mut waiting = Vec::new();
        let mut places = vec![0; nodes.len()];
        for (position, node) in nodes.iter().enumerate() {
            let Some(flights) = self.flights.on.get(node) else { continue };
            let allowed = self
                .host(node)
                .filter(|host| host.answering)
                .map_or(0, |host| self.starts_allowed(host));
            places[position] = allowed.saturating_sub(self.flights.count(node).starts);
            let own = flights
                .iter()
                .filter(|(_, flight)| places[position] > 0 && flight.turn == Turn::Waiting);
            waiting.extend(own.map(|(id, flight)| (flight.placed_at, *id, position)));
        }
        waiting.sort_unstable();
        for (_, id, position) in waiting {
            let node = &nodes[position];
            if let Some(flight) = self.flights.on.get_mut(node).and_then(|all| all.get_mut(&id))
                && places[position].min(starts_left) > 0
                && transfers_left >= flight.fetches.into()
            {
                flight.turn = Turn::Starting;
                places[position] -= 1;
                starts_left -= 1;
                transfers_left -= u32::from(flight.fetches);
                self.flights.stirred.insert(node.clone());
            }
        }
        for node in nodes.iter() {
            self.rescore(node);
        }
    }

    /// They would only sit out the node's back-off.
    pub(crate) fn withdraw_waiting_starts(&mut self, now: Timestamp, node: &NodeName) {
        let flights = self.flights.on.get(node).into_iter().flatten();
        for id in flights
            .filter(|(_, flight)| flight.turn == Turn::Waiting)
            .map(|(id, _)| *id)
            .collect::<Vec<_>>()
        {
            self.withdraw(now, id);
        }
    }

    /// Sends an attempt back to the queue, with its gang, at no cost.
    pub(crate) fn withdraw(&mut self, now: Timestamp, id: AttemptId) {
        let Some((job, attempt)) = self.state.live_attempt(id).filter(|(_, own)| own.is_staying())
        else {
            return;
        };
        let event = if job.twins.contains_key(&id.task) {
            Event::DuplicateDropped { attempt: id }
        } else {
            Event::StopRequested { job: id.job, task: attempt.unit(), stop: Stop::Withdrawn }
        };
        self.decide(now, event);
    }
}
