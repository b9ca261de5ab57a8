//! What becomes of a job once it is placed: starts, exits, cancels and time limits.

use remuda_common::{
    control::{Ended, Observed},
    ending::{Ending, Exit},
    ids::{AttemptId, JobId, NodeName, UserName},
    time::Timestamp,
    units::Span,
};

use crate::{
    Scheduler,
    event::{Event, Sequel},
    job::{Attempt, Job, Stop},
    node::{Rest, Strikes},
};

/// A job that this many nodes could not start is probably the cause itself.
const MOST_ATTEMPTS: u32 = 5;
const LONGEST_REST: Span = Span::minutes(5);

/// What an exit means for a job that nobody has asked to stop. A success means nothing yet.
fn verdict(job: &Job, attempt: &Attempt, exit: &Exit) -> Option<Stop> {
    let node = attempt.grant.node.clone();
    Some(Stop::End(match exit {
        Exit::Finished { code: 0 } => return None,
        Exit::Finished { code } => Ending::Exited { code: *code },
        Exit::OutOfMemory { code } => {
            Ending::OutOfMemory { limit_bytes: attempt.grant.memory, code: *code }
        }
        Exit::NodeLost => Ending::NodeLost { node },
        Exit::Interrupted { .. } => Ending::Interrupted { node },
        Exit::ImageMissing { detail } => {
            let image =
                job.accepted.spec.roles.get(attempt.grant.role).and_then(|role| role.image.clone());
            Ending::ImageMissing { image: image.unwrap_or_default(), detail: detail.clone() }
        }
        Exit::CannotStart { detail } => Ending::CannotStart { detail: detail.clone() },
        Exit::NodeFault { .. }
            if attempt.id.number < MOST_ATTEMPTS && attempt.started_at.is_none() =>
        {
            return Some(Stop::Requeue);
        }
        Exit::NodeFault { detail } => {
            Ending::NodeFault { node, attempts: attempt.id.number, detail: detail.clone() }
        }
    }))
}

/// The first failure decides how a gang ends, and stops the rest of it.
fn sequel(job: &Job, attempt: &Attempt, exit: &Exit) -> Sequel {
    let others = || job.attempts.iter().filter(|other| other.id != attempt.id);
    if others().any(|other| other.exit.is_none()) {
        let stop = verdict(job, attempt, exit).filter(|_| job.stopping.is_none());
        return stop.map_or(Sequel::GoOn, Sequel::StopTheRest);
    }
    let exits = || {
        others().filter_map(|other| Some((other, other.exit.as_ref()?))).chain([(attempt, exit)])
    };
    let by_themselves =
        exits().all(|(_, exit)| matches!(exit, Exit::Finished { .. } | Exit::OutOfMemory { .. }));
    let requested = job.stopping.clone().filter(|stop| match stop {
        // The request came too late to be the cause.
        Stop::End(Ending::Cancelled { .. }) => !by_themselves,
        Stop::End(Ending::TimeLimit { .. }) => !by_themselves && *exit != Exit::NodeLost,
        _ => true,
    });
    match requested
        .or_else(|| exits().rev().find_map(|(attempt, exit)| verdict(job, attempt, exit)))
    {
        Some(Stop::Requeue) => Sequel::Requeue,
        Some(Stop::End(ending)) => Sequel::Finish(ending),
        None => Sequel::Finish(Ending::Exited { code: 0 }),
    }
}

impl Scheduler {
    pub(crate) fn cancel(&mut self, now: Timestamp, id: JobId, by: UserName) {
        let Some(job) = self.state.job(id) else { return };
        if job.finish.is_some() || matches!(job.stopping, Some(Stop::End(_))) {
            return;
        }
        let ending = Ending::Cancelled { by };
        let holds_nothing = job.live_attempts().next().is_none();
        self.decide(
            now,
            match holds_nothing {
                true => Event::JobWithdrawn { at: now, job: id, ending },
                false => Event::StopRequested { job: id, ending },
            },
        );
    }

    pub(crate) fn enforce_time_limits(&mut self, now: Timestamp) {
        let due = self.state.index().time_limits.iter().take_while(|(at, _)| *at <= now);
        let limits =
            due.filter_map(|&(_, id)| Some((id, self.state.job(id)?.accepted.spec.time_limit?)));
        for (job, limit_s) in limits.collect::<Vec<_>>() {
            self.decide(now, Event::StopRequested { job, ending: Ending::TimeLimit { limit_s } });
        }
    }

    pub(crate) fn observe(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        id: AttemptId,
        seen: Observed,
    ) {
        if self.state.live_attempt(id).is_none_or(|(_, attempt)| attempt.grant.node != *node) {
            return;
        }
        match seen {
            Observed::Preparing(progress) => drop(self.progress.insert(id, progress)),
            Observed::Running { since } => self.note_start(now, id, since),
            Observed::Ended(ended) => {
                if let Some((since, _)) = ended.ran {
                    self.note_start(now, id, since);
                }
                if let Exit::NodeFault { detail } = &ended.exit {
                    self.strike(now, node, detail);
                }
                self.end_attempt(now, id, ended);
            }
        }
    }

    fn note_start(&mut self, now: Timestamp, id: AttemptId, since: Timestamp) {
        let Some((_, attempt)) = self.state.live_attempt(id) else { return };
        if attempt.started_at.is_some() {
            return;
        }
        // The node's clock is believed only where it could be right.
        let at = if (attempt.placed_at..=now).contains(&since) { since } else { now };
        let node = attempt.grant.node.clone();
        self.decide(now, Event::AttemptStarted { at, attempt: id });
        if self.host(&node).is_some_and(|host| host.node.strikes != Strikes::default()) {
            self.decide(now, Event::NodeStrikes { node, strikes: Strikes::default() });
        }
    }

    pub(crate) fn end_attempt(&mut self, now: Timestamp, id: AttemptId, ended: Ended) {
        let Some((job, attempt)) = self.state.live_attempt(id) else { return };
        let Ended { exit, ran, log_bytes } = ended;
        // News of an exit can be hours late, and a job is not charged for that.
        let at = ran.zip(attempt.started_at);
        let at = at.map_or(now, |((from, to), started)| now.min(started + to.since(from)));
        let then = sequel(job, attempt, &exit);
        self.progress.remove(&id);
        self.decide(now, Event::AttemptEnded { at, attempt: id, exit, log_bytes, then });
    }

    fn strike(&mut self, now: Timestamp, node: &NodeName, detail: &str) {
        // Starts that fail together are one strike.
        let Some(host) = self.host(node).filter(|host| host.node.strikes.rest.is_none()) else {
            return;
        };
        let count = host.node.strikes.count;
        let until = now + Span(2u64.saturating_pow(count)).min(LONGEST_REST);
        let rest = Some(Rest { until, detail: detail.to_owned() });
        let strikes = Strikes { count: count.saturating_add(1), rest };
        self.decide(now, Event::NodeStrikes { node: node.clone(), strikes });
    }

    pub(crate) fn end_rests(&mut self, now: Timestamp) {
        let due = self.state.index().rests.iter().take_while(|(until, _)| *until <= now);
        let rested = due.filter_map(|(_, n)| Some((n.clone(), self.host(n)?.node.strikes.count)));
        for (node, count) in rested.collect::<Vec<_>>() {
            self.decide(now, Event::NodeStrikes { node, strikes: Strikes { count, rest: None } });
        }
    }
}
