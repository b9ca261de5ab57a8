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
        ids::{JobId, NodeName},
        time::Timestamp,
        units::Seconds,
    },
    job::ending::Ending,
};

use crate::{
    Scheduler,
    event::Event,
    fleet::{NodeIndex, Room},
    gang::Gang,
    host::Load,
    job::{Attempt, Job, Stop},
    queue::Entry,
    scoring::Scorer,
};

const REVIEW_EVERY: Seconds = Seconds(5);
/// Of the jobs that have waited longest.
const WAITERS_HEARD: usize = 64;

/// A unit that has been idle for long enough to be warned.
struct Idler<'a> {
    job: &'a Job,
    task: Option<u32>,
    idle: Duration,
    warned_at: Option<Timestamp>,
    /// Its notice is over.
    is_due: bool,
}

/// A waiting job, and the nodes that it may use.
struct Waiter {
    gang: Gang,
    nodes: Vec<NodeIndex>,
}

/// The rooms that differ from what they are now.
type Freed = BTreeMap<NodeIndex, Room>;

/// What a task did in a longer gap between two samples is not known.
const MAX_GAP: Seconds = Seconds::minutes(5);

/// The first and the latest of an unbroken series of idle readings.
pub(crate) type IdleSpell = [Timestamp; 2];

impl Scheduler {
    /// A reading that is missing ends a spell, as one of use does.
    pub(crate) fn watch_idleness(&mut self, now: Timestamp, node: &NodeName, load: &Load) {
        let watched = self.state.attempts_on(node).filter_map(|(job, attempt)| {
            let idle = self.rules.class_of(&job.accepted.spec).1.idle;
            let is_watched = idle.warn_after.is_some() && job.accepted.spec.booking.is_none();
            let usage = load.attempts.iter().find(|usage| usage.id() == attempt.id);
            let percent = usage.and_then(|usage| usage.now.highest_gpu_percent());
            let is_idle = is_watched && percent.is_some_and(|percent| percent < idle.below_percent);
            let is_known =
                attempt.idle_warned_at.is_some() || self.idle_since.contains_key(&attempt.id);
            (!attempt.grant.gpus.is_empty() && (is_idle || is_known))
                .then_some((attempt.id, is_idle))
        });
        for (id, is_idle) in Vec::from_iter(watched) {
            let before = self.idle_since.remove(&id).filter(|[_, latest]| now <= *latest + MAX_GAP);
            self.idle_since
                .extend(is_idle.then(|| (id, [before.map_or(now, |[first, _]| first), now])));
            let warned = self
                .state
                .live_attempt(id)
                .filter(|(_, own)| own.idle_warned_at.is_some() && own.is_staying());
            if let Some((job, attempt)) = warned
                && self.idler(now, job, attempt.unit()).is_none()
            {
                self.decide(
                    now,
                    Event::IdleWarning { job: id.job, task: attempt.unit(), at: None },
                );
            }
        }
        if !self.idle_since.is_empty() && self.idlers_reviewed_at + REVIEW_EVERY <= now {
            self.idlers_reviewed_at = now;
            for event in self.review_idlers(now) {
                self.decide(now, event);
            }
        }
    }

    /// For how long none of the unit's GPUs has been used.
    fn idle_for(&self, now: Timestamp, job: &Job, unit: Option<u32>) -> Option<Duration> {
        let holders = job.attempts_of(unit).filter(|attempt| !attempt.grant.gpus.is_empty());
        let spells = holders.map(|attempt| {
            let spell =
                self.idle_since.get(&attempt.id).filter(|[_, latest]| now <= *latest + MAX_GAP);
            spell.map(|[first, latest]| latest.since(*first))
        });
        // `None` sorts first.
        spells.min()?
    }

    fn idler<'a>(&self, now: Timestamp, job: &'a Job, task: Option<u32>) -> Option<Idler<'a>> {
        let policy = self.rules.class_of(&job.accepted.spec).1.idle;
        let (idle, warn_after) = self.idle_for(now, job, task).zip(policy.warn_after)?;
        let warned_at = job.attempts_of(task).find_map(|attempt| attempt.idle_warned_at);
        // However long it was idle with nobody waiting, it gets its whole notice.
        let is_due = warned_at
            .zip(policy.stop_after)
            .is_some_and(|(at, after)| now >= at + (after - warn_after));
        (idle >= warn_after.duration()).then_some(Idler { job, task, idle, warned_at, is_due })
    }

    /// All are warned whose room would help a waiting job to start. Only as many are stopped as one needs.
    fn review_idlers(&self, now: Timestamp) -> Vec<Event> {
        let staying = self
            .idle_since
            .keys()
            .filter_map(|id| self.state.live_attempt(*id))
            .filter(|(_, own)| own.is_staying());
        let units: BTreeSet<(JobId, Option<u32>)> =
            staying.map(|(job, own)| (job.id, own.unit())).collect();
        let mut idlers: Vec<_> = units
            .into_iter()
            .filter_map(|(job, task)| self.idler(now, self.state.job(job)?, task))
            .collect();
        if idlers.is_empty() {
            return Vec::new();
        }
        idlers.sort_by_key(|idler| Reverse(idler.idle));
        let leaving = self
            .hosts()
            .flat_map(|host| self.state.attempts_on(host.name))
            .map(|(_, own)| own)
            .filter(|own| !own.is_staying());
        let soon = self.without(Freed::new(), leaving);
        let emptied = self.without_idlers(&soon, &idlers);
        let mut waiters = self.waiters(now, &idlers);
        waiters.retain(|waiter| self.fits(waiter, &emptied) && !self.fits(waiter, &Freed::new()));

        // Room that is on its way must first have been taken.
        let is_settled = waiters.iter().all(|waiter| !self.fits(waiter, &soon));
        let mut served = waiters.iter().filter(|_| is_settled).filter_map(|waiter| {
            self.fewest(
                waiter,
                &soon,
                idlers
                    .iter()
                    .filter(|idler| idler.is_due && self.is_in_the_way(idler, waiter, &emptied)),
            )
        });
        let stops = served.next().into_iter().flatten().map(|idler| Event::StopRequested {
            job: idler.job.id,
            task: idler.task,
            stop: Stop::End(Ending::Idle { idle_s: idler.idle.into() }),
        });
        let warnings = idlers.iter().filter_map(|idler| {
            let is_wanted =
                waiters.iter().any(|waiter| self.is_in_the_way(idler, waiter, &emptied));
            (is_wanted != idler.warned_at.is_some()).then(|| Event::IdleWarning {
                job: idler.job.id,
                task: idler.task,
                at: is_wanted.then_some(now),
            })
        });
        warnings.chain(stops).collect()
    }

    /// Those that want GPUs, that their quotas would let start, and that are not idle themselves.
    fn waiters(&self, now: Timestamp, idlers: &[Idler<'_>]) -> Vec<Waiter> {
        let heads = self.queue.lines.values().flat_map(|line| line.heads(Bound::Unbounded));
        let mut entries: Vec<Entry> =
            heads.filter_map(|(ticket, _)| self.queue.entry(ticket.job)).collect();
        let idle: BTreeSet<_> = idlers.iter().map(|idler| idler.job.id).collect();
        entries.retain(|entry| {
            entry.ask.gpus.0 > 0 && !idle.contains(&entry.job()) && !self.rules.policy.paused
        });
        entries.sort_by_key(|entry| entry.standing.submitted_at);
        let waiters = entries.iter().take(WAITERS_HEARD).filter_map(|entry| {
            let shape = &self.queue.lane(entry.lane)?.shape;
            let gang = Gang::new(shape, &self.fleet.kinds);
            let access = self.access(now, shape, self.leave(now, entry));
            let nodes = (0..self.fleet.machines.len())
                .filter(|node| self.fleet.machines[*node].open && access.admits(*node));
            self.headroom(entry.payer)
                .allows(gang.least_charge(&self.fleet))
                .then(|| Waiter { gang, nodes: nodes.collect() })
        });
        waiters.collect()
    }

    fn without<'a>(&self, mut freed: Freed, attempts: impl Iterator<Item = &'a Attempt>) -> Freed {
        for (attempt, node) in
            attempts.filter_map(|own| Some((own, self.fleet.position(&own.grant.node)?)))
        {
            let machine = &self.fleet.machines[node];
            freed
                .entry(node)
                .or_insert_with(|| machine.room.clone())
                .give_back(&attempt.grant, &machine.inventory);
        }
        freed
    }

    fn without_idlers<'a>(
        &self,
        freed: &Freed,
        idlers: impl IntoIterator<Item = &'a Idler<'a>>,
    ) -> Freed {
        self.without(
            freed.clone(),
            idlers.into_iter().flat_map(|idler| idler.job.attempts_of(idler.task)),
        )
    }

    fn fits(&self, waiter: &Waiter, freed: &Freed) -> bool {
        let room = |node: &NodeIndex| {
            (*node, Cow::Borrowed(freed.get(node).unwrap_or(&self.fleet.machines[*node].room)))
        };
        waiter
            .gang
            .fits(&Scorer::new(None, &self.fleet, &self.mix.lessons), waiter.nodes.iter().map(room))
    }

    fn is_in_the_way(&self, idler: &Idler<'_>, waiter: &Waiter, emptied: &Freed) -> bool {
        let mut nodes = idler
            .job
            .attempts_of(idler.task)
            .filter_map(|own| self.fleet.position(&own.grant.node));
        nodes.any(|node| {
            waiter.nodes.binary_search(&node).is_ok()
                && emptied.get(&node).is_some_and(|room| {
                    waiter.gang.slots(&self.fleet, node, room).any(|slots| slots > 0)
                })
        })
    }

    /// The first that together make room, less any that the rest can do without.
    fn fewest<'a>(
        &self,
        waiter: &Waiter,
        soon: &Freed,
        mut idlers: impl Iterator<Item = &'a Idler<'a>>,
    ) -> Option<Vec<&'a Idler<'a>>> {
        let mut chosen = Vec::new();
        let mut freed = soon.clone();
        while !self.fits(waiter, &freed) {
            let next = idlers.next()?;
            freed = self.without(freed, next.job.attempts_of(next.task));
            chosen.push(next);
        }
        for position in (0..chosen.len()).rev() {
            let spared = chosen.remove(position);
            if !self.fits(waiter, &self.without_idlers(soon, chosen.iter().copied())) {
                chosen.insert(position, spared);
            }
        }
        Some(chosen)
    }

    /// What a job that has been warned is told.
    pub fn idle_warning(&self, job: &Job) -> Option<String> {
        let policy = self.rules.class_of(&job.accepted.spec).1.idle;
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
}
