//! What becomes of a job once it is placed: starts, exits, cancels and time limits.

use remuda_common::{
    control::{Ended, Observed},
    ending::{Ending, Exit},
    ids::{AttemptId, JobId, NodeName},
    time::Timestamp,
    units::Span,
};

use crate::{
    Scheduler,
    event::Event,
    job::Stop,
    node::{Rest, Strikes},
    sequel::sequel,
};

const LONGEST_REST: Span = Span::minutes(5);

impl Scheduler {
    pub(crate) fn end_job(&mut self, now: Timestamp, id: JobId, ending: Ending) {
        let Some(job) = self.state.job(id) else { return };
        if job.finish.is_some() || job.is_ending() {
            return;
        }
        let event = match job.live.tasks {
            0 => Event::JobEnded { at: now, job: id, ending },
            _ => Event::StopRequested { job: id, task: None, stop: Stop::End(ending) },
        };
        self.decide(now, event);
    }

    pub(crate) fn kill(&mut self, now: Timestamp, id: JobId) {
        if self
            .state
            .job(id)
            .is_some_and(|job| job.live.tasks > 0 && !job.is_killed && job.is_ending())
        {
            self.decide(now, Event::JobKilled { job: id });
        }
    }

    pub(crate) fn enforce_time_limits(&mut self, now: Timestamp) {
        while let Some(attempt) = self.warnings.take_due(now) {
            self.decide(now, Event::AttemptWarned { attempt });
        }
        while let Some(&(_, id)) =
            self.state.index().time_limits.first().filter(|(at, _)| *at <= now)
            && let Some(job) = self.state.job(id.job)
        {
            let stop = Stop::End(Ending::TimeLimit {
                limit_s: job.accepted.spec.time_limit.unwrap_or_default(),
            });
            let task = job.is_array().then_some(id.task);
            self.decide(now, Event::StopRequested { job: id.job, task, stop });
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
            Observed::Saving { since, progress } => {
                self.note_start(now, id, since);
                self.progress.insert(id, progress);
            }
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
        let Ended { exit, ran, log_bytes, saved } = ended;
        // News of an exit can be hours late, and a job is not charged for that.
        let at = ran.zip(attempt.started_at);
        let at = at.map_or(now, |((from, to), started)| now.min(started + to.since(from)));
        let then = sequel(now, job, attempt, &exit);
        let (is_array, ran_for) = (job.is_array(), at.since(attempt.started_at.unwrap_or(at)));
        self.prove(now, id, (exit != Exit::Finished { code: 0 }).then_some(ran_for));
        self.progress.remove(&id);
        self.decide(now, Event::AttemptEnded { at, attempt: id, exit, log_bytes, saved, then });
        if is_array {
            self.review_job(now, id.job);
        }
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
