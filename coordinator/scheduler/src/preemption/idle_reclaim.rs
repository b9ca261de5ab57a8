//! Reclaims GPUs that are held and not used, while other jobs wait for them.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::Duration,
};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
        units::Seconds,
    },
    job::ending::Ending,
};

use crate::{
    allocation::PassView,
    invariant::Checked,
    nodes::{
        ClusterView,
        free_resources::{FreeResources, NodePosition},
        index::NodeIndex,
        snapshot::Load,
    },
    placement::gang::Gang,
    policy::compiled::CompiledPolicy,
    queue::entry::QueueEntry,
    state::{
        event::Event,
        job::{Attempt, Job, Stop},
    },
};

const REVIEW_EVERY: Seconds = Seconds(5);
/// A review considers this many of the jobs that have waited longest.
const MAX_WAITERS: usize = 64;
/// A longer gap between two samples ends an idle spell, since what the task did in the gap is
/// unknown.
const MAX_GAP: Seconds = Seconds::minutes(5);

/// The first and the latest of an unbroken series of idle readings.
#[derive(Clone, Copy)]
struct IdleSpell {
    first: Timestamp,
    latest: Timestamp,
}

impl IdleSpell {
    fn is_unbroken(&self, now: Timestamp) -> bool {
        now <= self.latest + MAX_GAP
    }
}

/// A unit that has been idle for long enough to be warned.
struct IdleUnit<'a> {
    job: &'a Job,
    task: Option<u32>,
    idle: Duration,
    warned_at: Option<Timestamp>,
    /// Whether the unit's notice is over, so that it may be stopped.
    is_due: bool,
}

/// A waiting job, and the nodes that it may use.
struct Waiter {
    gang: Gang,
    nodes: Vec<NodePosition>,
}

/// The nodes whose free resources would differ from what they are now.
type Freed = BTreeMap<NodePosition, FreeResources>;

/// The part that tracks idle GPUs.
#[derive(Clone)]
pub(crate) struct IdleReclaimer {
    spells: BTreeMap<AttemptId, IdleSpell>,
    reviewed_at: Timestamp,
}

impl IdleReclaimer {
    pub fn new(now: Timestamp) -> Self {
        Self { spells: BTreeMap::new(), reviewed_at: now }
    }

    /// The node's attempts whose idleness the sample bears on, each with whether it is idle. A
    /// missing reading counts as use.
    pub fn read_sample(
        &self,
        cluster: ClusterView<'_>,
        node: &NodeName,
        load: &Load,
    ) -> Vec<(AttemptId, bool)> {
        let mut readings = Vec::new();
        for (job, attempt) in cluster.state.attempts_on(node) {
            let policy = cluster.rules.class_of(&job.accepted.spec).1.idle;
            let is_watched = policy.warn_after.is_some() && job.accepted.spec.booking.is_none();
            let usage = load.attempts.iter().find(|usage| usage.id() == attempt.id);
            let percent = usage.and_then(|usage| usage.now.highest_gpu_percent());
            let is_idle =
                is_watched && percent.is_some_and(|percent| percent < policy.below_percent);
            let was_idle =
                attempt.idle_warned_at.is_some() || self.spells.contains_key(&attempt.id);
            if !attempt.grant.gpus.is_empty() && (is_idle || was_idle) {
                readings.push((attempt.id, is_idle));
            }
        }
        readings
    }

    /// Takes in one reading. Returns the event that lifts the attempt's warning, if its unit is no
    /// longer idle.
    pub fn on_reading(
        &mut self,
        now: Timestamp,
        cluster: ClusterView<'_>,
        id: AttemptId,
        is_idle: bool,
    ) -> Option<Event> {
        let earlier = self.spells.remove(&id).filter(|spell| spell.is_unbroken(now));
        if is_idle {
            self.spells.insert(
                id,
                IdleSpell { first: earlier.map_or(now, |spell| spell.first), latest: now },
            );
        }
        let (job, attempt) = cluster.state.live_attempt(id)?;
        let is_warned = attempt.idle_warned_at.is_some() && attempt.is_staying();
        if !is_warned || self.idle_unit(now, cluster.rules, job, attempt.unit()).is_some() {
            return None;
        }
        Some(Event::IdleWarning { job: id.job, task: attempt.unit(), at: None })
    }

    pub fn on_attempt_ended(&mut self, id: AttemptId) {
        self.spells.remove(&id);
    }

    /// Returns whether a review is due, and counts it as done if so.
    pub fn take_due_review(&mut self, now: Timestamp) -> bool {
        let is_due = !self.spells.is_empty() && self.reviewed_at + REVIEW_EVERY <= now;
        if is_due {
            self.reviewed_at = now;
        }
        is_due
    }

    /// Warns every idle unit whose resources would help a waiting job to start, and stops only as
    /// many as one waiting job needs.
    pub fn review(&self, view: &PassView<'_>) -> Checked<Vec<Event>> {
        let idle_units = self.idle_units(view.now, view.cluster);
        if idle_units.is_empty() {
            return Ok(Vec::new());
        }
        let ClusterView { state, index, .. } = view.cluster;
        let attempts = index.nodes.iter().flat_map(|node| state.attempts_on(&node.name));
        let leaving = attempts.map(|(_, attempt)| attempt).filter(|attempt| !attempt.is_staying());
        let soon = without(index, Freed::new(), leaving);
        let emptied = without_units(index, &soon, &idle_units);
        let mut waiters = waiters(view, &idle_units)?;
        waiters.retain(|waiter| waiter.fits(view, &emptied) && !waiter.fits(view, &Freed::new()));

        let mut events = Vec::new();
        for unit in &idle_units {
            let is_wanted =
                waiters.iter().any(|waiter| waiter.is_blocked_by(index, unit, &emptied));
            if is_wanted != unit.warned_at.is_some() {
                events.push(Event::IdleWarning {
                    job: unit.job.id,
                    task: unit.task,
                    at: is_wanted.then_some(view.now),
                });
            }
        }
        // Resources that are already coming free must be taken before more units are stopped.
        if waiters.iter().any(|waiter| waiter.fits(view, &soon)) {
            return Ok(events);
        }
        let to_stop = waiters.iter().find_map(|waiter| {
            let stoppable = idle_units
                .iter()
                .filter(|unit| unit.is_due && waiter.is_blocked_by(index, unit, &emptied));
            waiter.fewest_to_stop(view, &soon, stoppable)
        });
        for unit in to_stop.unwrap_or_default() {
            let stop = Stop::End(Ending::Idle { idle_s: unit.idle.into() });
            events.push(Event::StopRequested { job: unit.job.id, task: unit.task, stop });
        }
        Ok(events)
    }

    /// The longest idle comes first.
    fn idle_units<'a>(&self, now: Timestamp, cluster: ClusterView<'a>) -> Vec<IdleUnit<'a>> {
        let mut units = BTreeMap::new();
        for (job, attempt) in self.spells.keys().filter_map(|id| cluster.state.live_attempt(*id)) {
            if attempt.is_staying() {
                units.insert((job.id, attempt.unit()), job);
            }
        }
        let mut idle: Vec<_> = units
            .into_iter()
            .filter_map(|((_, task), job)| self.idle_unit(now, cluster.rules, job, task))
            .collect();
        idle.sort_by_key(|unit| Reverse(unit.idle));
        idle
    }

    fn idle_unit<'a>(
        &self,
        now: Timestamp,
        rules: &CompiledPolicy,
        job: &'a Job,
        task: Option<u32>,
    ) -> Option<IdleUnit<'a>> {
        let policy = rules.class_of(&job.accepted.spec).1.idle;
        let warn_after = policy.warn_after?;
        let idle = self.idle_for(now, job, task).filter(|idle| *idle >= warn_after.duration())?;
        let warned_at = job.attempts_of(task).find_map(|attempt| attempt.idle_warned_at);
        // However long the unit was idle with nobody waiting, it gets its whole notice.
        let is_due = warned_at
            .zip(policy.stop_after)
            .is_some_and(|(at, stop_after)| now >= at + (stop_after - warn_after));
        Some(IdleUnit { job, task, idle, warned_at, is_due })
    }

    /// For how long none of the unit's GPUs has been used.
    fn idle_for(&self, now: Timestamp, job: &Job, unit: Option<u32>) -> Option<Duration> {
        let mut shortest: Option<Duration> = None;
        for attempt in job.attempts_of(unit).filter(|attempt| !attempt.grant.gpus.is_empty()) {
            let spell = self.spells.get(&attempt.id).filter(|spell| spell.is_unbroken(now))?;
            let length = spell.latest.since(spell.first);
            shortest = Some(shortest.map_or(length, |known| known.min(length)));
        }
        shortest
    }
}

/// The waiting jobs that want GPUs, that their quotas would let start, and that are not idle
/// themselves.
fn waiters(view: &PassView<'_>, idle_units: &[IdleUnit<'_>]) -> Checked<Vec<Waiter>> {
    let ClusterView { rules, index, .. } = view.cluster;
    if rules.policy.paused || view.cluster.state.records().awaits_review {
        return Ok(Vec::new());
    }
    let idle_jobs: BTreeSet<JobId> = idle_units.iter().map(|unit| unit.job.id).collect();
    let heads = view.queue.user_queues().values().flat_map(|queue| queue.heads(Bound::Unbounded));
    let mut entries: Vec<QueueEntry> =
        heads.filter_map(|(key, _)| view.queue.entry(key.job)).collect();
    entries.retain(|entry| entry.ask.gpus.0 > 0 && !idle_jobs.contains(&entry.job()));
    entries.sort_by_key(|entry| entry.priority.submitted_at);

    let mut waiters = Vec::new();
    for entry in entries.iter().take(MAX_WAITERS) {
        let candidate = view.candidate(entry)?;
        let gang = Gang::new(&candidate.class.shape, &index.kinds);
        if view.shares.headroom(entry.charge_key).allows(gang.min_charge(index)) {
            let nodes =
                index.positions().filter(|node| candidate.eligibility.may_use_all_gpus(*node));
            waiters.push(Waiter { gang, nodes: nodes.collect() });
        }
    }
    Ok(waiters)
}

/// Adds what these attempts hold to `freed`.
fn without<'a>(
    index: &NodeIndex,
    mut freed: Freed,
    attempts: impl Iterator<Item = &'a Attempt>,
) -> Freed {
    for attempt in attempts {
        if let Some(position) = index.position(&attempt.grant.node) {
            let node = &index.nodes[position];
            freed
                .entry(position)
                .or_insert_with(|| node.room.clone())
                .give_back(&attempt.grant, &node.inventory);
        }
    }
    freed
}

fn without_units<'a>(
    index: &NodeIndex,
    freed: &Freed,
    units: impl IntoIterator<Item = &'a IdleUnit<'a>>,
) -> Freed {
    without(
        index,
        freed.clone(),
        units.into_iter().flat_map(|unit| unit.job.attempts_of(unit.task)),
    )
}

impl Waiter {
    fn fits(&self, view: &PassView<'_>, freed: &Freed) -> bool {
        let rooms = self.nodes.iter().map(|&node| {
            let room = freed.get(&node).unwrap_or(&view.cluster.index.nodes[node].room);
            (node, Cow::Borrowed(room))
        });
        self.gang.fits(&view.first_fit(), rooms)
    }

    /// Whether the unit is on a node that this job could use once all idle units had left.
    fn is_blocked_by(&self, index: &NodeIndex, unit: &IdleUnit<'_>, emptied: &Freed) -> bool {
        let mut nodes = unit
            .job
            .attempts_of(unit.task)
            .filter_map(|attempt| index.position(&attempt.grant.node));
        nodes.any(|node| {
            self.nodes.binary_search(&node).is_ok()
                && emptied.get(&node).is_some_and(|room| {
                    self.gang.slot_counts(index, node, room).any(|count| count > 0)
                })
        })
    }

    /// The first units that together make room for this job, less any that turn out not to be
    /// needed.
    fn fewest_to_stop<'a>(
        &self,
        view: &PassView<'_>,
        soon: &Freed,
        mut units: impl Iterator<Item = &'a IdleUnit<'a>>,
    ) -> Option<Vec<&'a IdleUnit<'a>>> {
        let index = view.cluster.index;
        let mut chosen = Vec::new();
        let mut freed = soon.clone();
        while !self.fits(view, &freed) {
            let next = units.next()?;
            freed = without(index, freed, next.job.attempts_of(next.task));
            chosen.push(next);
        }
        for position in (0..chosen.len()).rev() {
            let spared = chosen.remove(position);
            if !self.fits(view, &without_units(index, soon, chosen.iter().copied())) {
                chosen.insert(position, spared);
            }
        }
        Some(chosen)
    }
}

/// The message for a job that has been warned about its idle GPUs.
pub(crate) fn idle_warning(rules: &CompiledPolicy, job: &Job) -> Option<String> {
    let policy = rules.class_of(&job.accepted.spec).1.idle;
    let warn_after = policy.warn_after?;
    let at = job.live_attempts().filter_map(|attempt| attempt.idle_warned_at).min()?;
    let threat = policy
        .stop_after
        .map(|after| format!(", so it may be stopped from {:#}", at + (after - warn_after)));
    Some(format!(
        "its GPUs have been idle for over {warn_after} while other jobs wait{}",
        threat.unwrap_or_default()
    ))
}
