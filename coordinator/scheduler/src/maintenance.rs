//! What operators do to nodes: drains, labels and removal.

use std::collections::BTreeSet;

use remuda_common::{
    base::{
        error::{UserError, excerpt, quoted},
        ids::{GpuUuid, NodeName, UserName},
        limits,
        time::Timestamp,
        units::Seconds,
    },
    job::ending::Exit,
    node::{
        inventory::{Gpu, check_labels},
        maintenance::{Drain, DrainRequest, LabelChanges},
    },
    protocol::agent::Ended,
};

use crate::{Scheduler, State, event::Event, fleet::Fleet, host::Host};

/// A time that was typed as `now` has passed when it arrives.
const JUST_NOW: Seconds = Seconds::minutes(5);

impl Host<'_> {
    pub fn drain_warnings(self, state: &State) -> Vec<String> {
        let Some(drain) = &self.node.drain else { return Vec::new() };
        let booked = state.bookings_on(self.name).filter(|booking| booking.end > drain.at);
        let booked =
            booked.map(|booking| format!("booking {} has it until {:#}", booking.id, booking.end));
        let late = state.attempts_on(self.name).filter(|(job, attempt)| {
            !drain.has_begun && job.latest_end(attempt).is_none_or(|end| end > drain.at)
        });
        let late: BTreeSet<_> = late.map(|(job, _)| job.id).collect();
        let late = (!late.is_empty()).then(|| {
            format!(
                "these jobs may still run by then: {}",
                crate::terms::listed(Vec::from_iter(late))
            )
        });
        (!drain.has_begun)
            .then(|| drain.to_string())
            .into_iter()
            .chain(late)
            .chain(booked)
            .collect()
    }
}

impl Scheduler {
    /// The card that an index or a UUID names, or else all of the node's.
    pub(crate) fn find_cards(
        &self,
        node: &NodeName,
        gpu: Option<&str>,
    ) -> Result<(Host<'_>, BTreeSet<GpuUuid>), UserError> {
        let host = self.host(node).ok_or_else(|| {
            UserError::new(format!("there is no node {node}")).hint("`remuda nodes` lists them")
        })?;
        let is_meant = |own: &&Gpu| {
            gpu.is_none_or(|gpu| {
                gpu.parse() == Ok(own.index)
                    || [&own.uuid, own.card()]
                        .iter()
                        .any(|uuid| uuid.as_str().eq_ignore_ascii_case(gpu))
            })
        };
        let cards: BTreeSet<_> =
            host.inventory().gpus.iter().filter(is_meant).map(|own| own.card().clone()).collect();
        match gpu.filter(|_| cards.is_empty()) {
            Some(gpu) => Err(UserError::new(format!("{node} has no GPU {}", quoted(gpu)))
                .hint("`remuda gpus` lists them")),
            None => Ok((host, cards)),
        }
    }

    /// It stops no job, and takes the place of any earlier drain of the same node or card.
    pub fn drain(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        by: UserName,
        request: DrainRequest,
    ) -> Result<(), UserError> {
        let DrainRequest { gpu, at, reason } = request;
        let (host, cards) = self.find_cards(node, gpu.as_deref())?;
        let at = at.unwrap_or(now);
        if at + JUST_NOW < now || at > now + limits::TIME {
            return Err(UserError::new(format!(
                "{at:#} is past, or more than {} away",
                limits::TIME
            )));
        }
        let reason = reason.map(|reason| excerpt(&reason, limits::DETAIL_CHARACTERS));
        let drain = Drain { at: at.max(now), has_begun: at <= now, reason, by };
        let targets = if gpu.is_some() {
            cards.into_iter().map(Some).collect::<Vec<_>>()
        } else {
            vec![None]
        };
        let is_meant = |card: Option<&GpuUuid>| targets.contains(&card.cloned());
        if let Some((_, old)) = host
            .node
            .drains()
            .find(|(card, old)| old.has_begun && !drain.has_begun && is_meant(*card))
        {
            let name = gpu.map_or(node.to_string(), |gpu| format!("{node}:{gpu}"));
            return Err(UserError::new(format!("{name} is already {old}"))
                .hint("to set a later time, resume it first"));
        }
        for card in targets {
            self.decide(
                now,
                Event::DrainSet { node: node.clone(), card, drain: Some(drain.clone()) },
            );
        }
        Ok(())
    }

    /// The next job must not find what the last one has left.
    pub(crate) fn drain_after(&mut self, now: Timestamp, node: &NodeName, failure: &str) {
        if self
            .host(node)
            .is_some_and(|host| host.node.drain.as_ref().is_none_or(|drain| !drain.has_begun))
        {
            let planned = self
                .host(node)
                .and_then(|host| Some(format!("; it was also {}", host.node.drain.as_ref()?)));
            let reason =
                Some(excerpt(failure, limits::DETAIL_CHARACTERS) + &planned.unwrap_or_default());
            let drain = Some(Drain { at: now, has_begun: true, reason, by: UserName::scheduler() });
            self.decide(now, Event::DrainSet { node: node.clone(), card: None, drain });
        }
    }

    fn due_drain(&self, now: Timestamp) -> Option<Event> {
        let (_, node) = self.state.index().drains.first().filter(|(at, _)| *at <= now)?;
        let (card, drain) = self
            .host(node)?
            .node
            .drains()
            .find(|(_, drain)| !drain.has_begun && drain.at <= now)?;
        let drain = Some(Drain { has_begun: true, ..drain.clone() });
        Some(Event::DrainSet { node: node.clone(), card: card.cloned(), drain })
    }

    pub(crate) fn begin_drains(&mut self, now: Timestamp) {
        while let Some(begun) = self.due_drain(now) {
            self.decide(now, begun);
        }
    }

    pub fn label(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        changes: LabelChanges,
    ) -> Result<(), UserError> {
        let (host, _) = self.find_cards(node, None)?;
        let own = &host.node.described.labels;
        let mut labels = host.node.labels.clone();
        labels.extend(changes);
        labels.retain(|key, value| own.get(key) != value.as_ref());
        let mut after = host.node.clone();
        after.labels.clone_from(&labels);
        after.rebuild_inventory();
        check_labels(&after.inventory.labels)?;
        if labels != host.node.labels {
            self.decide(now, Event::NodeLabelled { node: node.clone(), labels });
        }
        Ok(())
    }

    /// Its jobs fare as if it were lost. False if there is no such node.
    pub fn remove_node(&mut self, now: Timestamp, node: &NodeName) -> bool {
        if self.host(node).is_none() {
            return false;
        }
        for attempt in self.state.ledger(node).attempts.clone() {
            self.end_attempt(now, attempt, Ended::without_running(Exit::NodeLost));
        }
        loop {
            let claimant =
                self.state.claims_on(node).next().and_then(|(job, _)| self.state.job(job));
            let claim = claimant.and_then(|job| {
                let is_here = |claim: &crate::job::Claim| {
                    claim.grants.iter().any(|grant| grant.node == *node)
                };
                Some(Event::ClaimDropped {
                    job: job.id,
                    position: job.claims.iter().position(is_here)?,
                })
            });
            let Some(dropped) = claim else { break };
            self.decide(now, dropped);
        }
        self.decide(now, Event::NodeRemoved { node: node.clone() });
        true
    }

    /// The other nodes get new positions, so all that refers to one is made afresh.
    pub(crate) fn forget_node(&mut self, now: Timestamp, node: &NodeName) {
        self.hearing.forget(node);
        self.samples.remove(node);
        self.fleet = Fleet::default();
        self.file_everything(now);
    }
}
