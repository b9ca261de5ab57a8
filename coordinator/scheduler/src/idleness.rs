//! Reclaims GPUs that are held and not used, while other jobs wait for them.

use std::{ops::Bound, time::Duration};

use remuda_common::{
    ending::Ending,
    ids::{AttemptId, NodeName},
    time::Timestamp,
    units::Span,
};

use crate::{
    Scheduler,
    event::Event,
    gang::Gang,
    host::Load,
    job::{Attempt, Job, Stop},
};

/// What a task did in a longer gap between two samples is not known.
const LONGEST_GAP: Span = Span::minutes(5);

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
            let before =
                self.idle_since.remove(&id).filter(|[_, latest]| now <= *latest + LONGEST_GAP);
            self.idle_since
                .extend(is_idle.then(|| (id, [before.map_or(now, |[first, _]| first), now])));
            if let Some(event) = self.idle_verdict(now, id) {
                self.decide(now, event);
            }
        }
    }

    /// For how long none of the unit's GPUs has been used.
    fn idle_for(&self, now: Timestamp, job: &Job, unit: Option<u32>) -> Option<Duration> {
        let holders = job.attempts_of(unit).filter(|attempt| !attempt.grant.gpus.is_empty());
        let spells = holders.map(|attempt| {
            let spell =
                self.idle_since.get(&attempt.id).filter(|[_, latest]| now <= *latest + LONGEST_GAP);
            spell.map(|[first, latest]| latest.since(*first))
        });
        // `None` sorts first.
        spells.min()?
    }

    fn idle_verdict(&self, now: Timestamp, id: AttemptId) -> Option<Event> {
        let (job, attempt) = self.state.live_attempt(id).filter(|(_, own)| own.is_staying())?;
        let (policy, task) = (self.rules.class_of(&job.accepted.spec).1.idle, attempt.unit());
        let spell = self.idle_for(now, job, task).zip(policy.warn_after);
        let Some((idle, warn_after)) = spell.filter(|(idle, least)| *idle >= least.duration())
        else {
            return attempt.idle_warned_at.map(|_| Event::IdleWarning {
                job: job.id,
                task,
                at: None,
            });
        };
        let event = match attempt.idle_warned_at {
            None => Event::IdleWarning { job: job.id, task, at: Some(now) },
            // However long it was idle with nobody waiting, it gets its whole notice.
            Some(at) if now >= at + (policy.stop_after? - warn_after) => Event::StopRequested {
                job: job.id,
                task,
                stop: Stop::End(Ending::Idle { idle_s: idle.into() }),
            },
            Some(_) => return None,
        };
        self.is_waited_for(job, attempt).then_some(event)
    }

    /// Whether another job that its quota would let start could use such GPUs on this node.
    fn is_waited_for(&self, job: &Job, attempt: &Attempt) -> bool {
        let Some(machine) =
            self.fleet.position(&attempt.grant.node).map(|node| &self.fleet.machines[node])
        else {
            return false;
        };
        let heads = self.queue.lines.values().flat_map(|line| line.heads(Bound::Unbounded));
        let mut others = heads.filter(|(ticket, _)| ticket.job != job.id);
        !self.rules.policy.paused
            && machine.open
            && others.any(|(ticket, lane)| {
                self.queue.entry(ticket.job).zip(self.queue.lane(lane)).is_some_and(
                    |(entry, lane)| {
                        let gang = Gang::new(&lane.shape, &self.fleet.kinds);
                        gang.wants.iter().any(|want| {
                            want.devices > 0 && want.slots(machine, &machine.idle).is_ok()
                        }) && self.headroom(entry.payer).allows(gang.least_charge(&self.fleet))
                    },
                )
            })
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
