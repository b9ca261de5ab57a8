//! What becomes of a job once it is placed: starts, exits, cancels and time limits.

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
    },
    job::ending::{Ending, Exit},
    protocol::agent::{Ended, Observed},
};

use crate::{Scheduler, event::Event, job::Stop, sequel::sequel};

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
            Observed::Preparing(progress) => self.note_progress(now, node, id, progress),
            Observed::Running { since } => self.note_start(now, id, since),
            Observed::Saving { since, progress } => {
                self.note_start(now, id, since);
                self.note_progress(now, node, id, progress);
            }
            Observed::Ended(ended) => {
                if let Some((since, _)) = ended.ran {
                    self.note_start(now, id, since);
                }
                if ended.leaves_processes {
                    self.note_harm(now, id.job, node.to_string());
                }
                if let Some(failure) = &ended.script_failure {
                    self.drain_after(now, node, failure);
                }
                let exit = ended.exit.clone();
                self.end_attempt(now, id, ended);
                if let Exit::NodeFault { detail, lapse } = exit {
                    self.blame(now, node, lapse, Some(&detail));
                }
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
        let score = self.score_after_start(now, &node, self.flights.making_for(&node, id, at));
        self.flights.land(&node, id);
        self.decide(now, Event::AttemptStarted { at, attempt: id, score });
    }

    pub(crate) fn end_attempt(&mut self, now: Timestamp, id: AttemptId, ended: Ended) {
        let Ended { mut exit, ran, log_bytes, saved, mut used, .. } = ended;
        if let (Exit::OverGpuMemory { used: taken, .. }, Some(used)) = (&exit, &mut used) {
            used.peak_gpu_memory_bytes = used.peak_gpu_memory_bytes.max(Some(*taken));
        }
        self.size_up(now, id, &exit);
        if let Exit::CannotStart { next_try, .. } = &mut exit {
            *next_try = next_try.and_then(|suggested| self.choose_next_try(now, id, suggested));
        }
        let Some((job, attempt)) = self.state.live_attempt(id) else { return };
        let node = attempt.grant.node.clone();
        // News of an exit can be hours late, and a job is not charged for that.
        let at = ran.zip(attempt.started_at);
        let at = at.map_or(now, |((from, to), started)| now.min(started + to.since(from)));
        let then = sequel(now, job, attempt, &exit);
        let is_array = job.is_array();
        let ran_for = at.since(attempt.started_at.unwrap_or(at));
        self.prove(now, id, (exit != Exit::SUCCESS).then_some(ran_for));
        self.flights.land(&node, id);
        self.idle_since.remove(&id);
        self.decide(
            now,
            Event::AttemptEnded { at, attempt: id, exit, log_bytes, saved, used, then },
        );
        if is_array {
            self.review_job(now, id.job);
        }
    }
}
