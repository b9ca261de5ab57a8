//! What agents report about attempts: progress, starts, checkpoints and exits.

use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        time::Timestamp,
    },
    job::{bundle::Bundle, ending::Exit},
    protocol::agent::{CheckpointStatus, Ended, Observed, Progress},
};

use crate::{
    admission::auto_size::size_up,
    engine::Scheduler,
    invariant::Checked,
    lifecycle::{
        after_restore::release_on_evidence,
        attempt::{self, end_time, start_time},
        attempt_outcome::next_action,
        checkpoints::at_end_of_gang,
        failed_starts::plan_next_try,
    },
    nodes::drain::after_script_failure,
    scaling::brakes::{Proof, widen_on_proof},
    state::event::Event,
};

use crate::nodes::score;

impl Scheduler {
    pub(super) fn on_report(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        id: AttemptId,
        observed: Observed,
    ) {
        let Some((job, attempt)) = self.state.live_attempt(id) else { return };
        if attempt.grant.node != *node {
            return;
        }
        self.commit_all(now, release_on_evidence(now, job, &observed));
        let result = self.apply_report(now, node, id, observed);
        self.or_report(result);
    }

    fn apply_report(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        id: AttemptId,
        observed: Observed,
    ) -> Checked<()> {
        match observed {
            Observed::Preparing(progress) => self.on_progress(now, node, id, progress),
            Observed::Running { since } => self.on_running(now, node, id, since)?,
            Observed::Saving { since, progress, release } => {
                self.on_running(now, node, id, since)?;
                self.on_progress(now, node, id, progress);
                if let Some(release) = release {
                    let (job, saving) = self.state.require_attempt(id)?;
                    self.commit_all(now, attempt::release(now, job, saving, since, &release));
                }
            }
            Observed::Ended(ended) => {
                if let Some((since, _)) = ended.ran {
                    self.on_running(now, node, id, since)?;
                }
                if ended.leaves_processes {
                    self.implicate(now, id.job, node.to_string());
                }
                if let Some(failure) = &ended.script_failure {
                    self.commit_all(now, after_script_failure(now, &self.state, node, failure));
                }
                let exit = ended.exit.clone();
                self.end_attempt(now, id, ended);
                if let Exit::NodeFault { detail, lapse } = exit {
                    self.penalize_node(now, node, lapse, Some(&detail));
                }
            }
        }
        Ok(())
    }

    fn on_progress(&mut self, now: Timestamp, node: &NodeName, id: AttemptId, progress: Progress) {
        // A backoff withdraws the attempts that wait, but a change of leader may have come between.
        let record = self.state.records().nodes.get(node);
        if progress == Progress::Throttled
            && !self.start_throttle.may_start(node, id)
            && record.is_some_and(|record| record.reputation.backoff.is_some())
        {
            self.commit_all(now, attempt::withdraw(&self.state, id));
        }
        if self.start_throttle.on_progress(now, node, id, progress) {
            self.rescore(node);
        }
    }

    fn on_running(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        id: AttemptId,
        since: Timestamp,
    ) -> Checked<()> {
        let (_, attempt) = self.state.require_attempt(id)?;
        if attempt.started_at.is_some() {
            return Ok(());
        }
        let at = start_time(now, attempt, since);
        let took = self.start_throttle.creation_time(node, id, at);
        let score = score::after_start(now, &self.state, node, took);
        self.start_throttle.remove(node, id);
        self.commit(now, Event::AttemptStarted { at, attempt: id, score });
        Ok(())
    }

    /// Takes a report on a running attempt's checkpoint. It counts for nothing once the attempt's
    /// command has ended, or the scheduler has given the attempt up.
    pub fn on_checkpoint(&mut self, now: Timestamp, id: AttemptId, status: CheckpointStatus) {
        let live = self.state.live_attempt(id);
        let Some((job, attempt)) = live.filter(|(_, attempt)| attempt.released.is_none()) else {
            return;
        };
        let event = match status {
            CheckpointStatus::Stored { part, unchanged_for } => {
                self.checkpoint_offers.offer(now, job, attempt, part, unchanged_for)
            }
            CheckpointStatus::Blocked(reason)
                if attempt.checkpoint_problem.as_ref() != Some(&reason) =>
            {
                Some(Event::CheckpointBlocked { attempt: id, reason })
            }
            CheckpointStatus::Blocked(_) | CheckpointStatus::Changed => None,
        };
        self.commit_all(now, event);
    }

    /// The checkpoint that a running attempt has last stored. It may yet come to count.
    pub fn offered_checkpoint(&self, id: AttemptId) -> Option<Bundle> {
        self.checkpoint_offers.bundle_of(id)
    }

    /// Ends an attempt, which must be live.
    pub(super) fn end_attempt(&mut self, now: Timestamp, id: AttemptId, ended: Ended) {
        let result = self.commit_end(now, id, ended);
        self.or_report(result);
    }

    fn commit_end(&mut self, now: Timestamp, id: AttemptId, ended: Ended) -> Checked<()> {
        let Ended { mut exit, ran, log_bytes, mut saved, mut used, .. } = ended;
        if let (Exit::OverGpuMemory { used: peak, .. }, Some(used)) = (&exit, &mut used) {
            used.peak_gpu_memory_bytes = used.peak_gpu_memory_bytes.max(Some(*peak));
        }
        self.commit_all(now, size_up(self.admission_view(), id, &exit));
        if let Exit::CannotStart { next_try, .. } = &mut exit
            && let Some(suggested) = *next_try
        {
            let (job, attempt) = self.state.require_attempt(id)?;
            let plan = plan_next_try(self.admission_view(), job, attempt, suggested);
            *next_try = plan.next_try;
            self.commit_all(now, plan.amendment);
        }

        let (job, attempt) = self.state.require_attempt(id)?;
        let is_array = job.is_array();
        let node = attempt.grant.node.clone();
        let at = end_time(now, attempt, ran);
        let then = next_action(now, job, attempt, &exit);
        let proof = if exit == Exit::SUCCESS {
            Proof::Succeeded
        } else {
            Proof::RanFor(at.since(attempt.started_at.unwrap_or(at)))
        };
        let gangs_checkpoint = at_end_of_gang(job, attempt, &mut saved, &then);
        self.commit_all(now, gangs_checkpoint);
        self.checkpoint_offers.remove(id);
        self.commit_all(now, widen_on_proof(self.cluster(), id, proof));
        self.start_throttle.remove(&node, id);
        self.idle_reclaimer.on_attempt_ended(id);
        self.commit(
            now,
            Event::AttemptEnded { at, attempt: id, exit, log_bytes, saved, used, then },
        );
        if is_array {
            self.review_job(now, id.job);
        }
        Ok(())
    }
}
