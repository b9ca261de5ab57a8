//! Lets a job prepare on a GPU whose last job is predicted to be winding down. The agent starts its
//! container only when the GPU has gone quiet and has room, or the other job has left.

use remuda_common::{
    api::prediction::Estimate,
    base::{
        ids::AttemptId,
        time::Timestamp,
        units::{Gpus, Seconds},
    },
    job::spec::JobSpec,
    protocol::agent::Handover,
};

use crate::{
    Scheduler,
    event::Grant,
    job::{Attempt, Job},
    pass::Pass,
    queue::Entry,
    sizing::enough,
};

/// For making the newcomer's container.
const LEAD: Seconds = Seconds(15);
/// After the predicted end, a newcomer has so long, started or not, before it goes back to the queue.
const TIMEOUT: Seconds = Seconds::minutes(2);

fn seconds(estimate: Option<&Estimate>) -> Seconds {
    Seconds(estimate.map_or(0, |it| it.likely as u64))
}

fn predicted_end(job: &Job, attempt: &Attempt) -> Timestamp {
    attempt.began_at() + job.predicted
}

impl Scheduler {
    fn may_overlap(&self, spec: &JobSpec) -> bool {
        self.rules.class_of(spec).1.packing.overlap
            && spec.most_tasks() == 1
            && spec.roles[0].gpus == Gpus::whole(1)
            && !(spec.shell || spec.speculate || self.rules.scope_of(spec).whole_machines)
    }

    /// Files when the attempt should be done with its GPU, or else how long it may wait for one.
    pub(crate) fn file_overlap(&mut self, id: AttemptId) {
        let live = self.state.live_attempt(id).filter(|(_, attempt)| attempt.is_staying());
        let running = live
            .filter(|(job, own)| own.started_at.is_some() && self.may_overlap(&job.accepted.spec));
        let winds_down = running.and_then(|(job, attempt)| {
            let prediction = self.prediction(&job.accepted);
            let after_busy = prediction.roles.first()?.after_busy_s.as_ref()?;
            Some(predicted_end(job, attempt) - seconds(Some(after_busy)))
        });
        let waiting = live.and_then(|(_, own)| own.grant.follows);
        let gives_up = waiting.and_then(|handover| self.state.live_attempt(handover.from));
        let gives_up = gives_up.map(|(job, attempt)| predicted_end(job, attempt) + TIMEOUT);
        self.wind_downs.set(id, winds_down);
        self.handovers.set(id, gives_up);
        if winds_down.is_some() {
            self.begin_pass();
        }
    }

    pub(crate) fn give_up_handovers(&mut self, now: Timestamp) {
        while let Some(id) = self.handovers.take_due(now) {
            if self.state.live_attempt(id).is_some_and(|(_, attempt)| self.state.overlaps(attempt))
            {
                self.withdraw(now, id);
            }
        }
    }

    pub(crate) fn try_to_overlap(
        &mut self,
        now: Timestamp,
        entry: &Entry,
        pass: &mut Pass,
    ) -> bool {
        let grant = self.wind_downs.next().and_then(|_| self.handover_for(now, entry, pass));
        grant.map(|grant| self.place(now, entry, vec![grant])).is_some()
    }

    fn handover_for(&self, now: Timestamp, entry: &Entry, pass: &mut Pass) -> Option<Grant> {
        let job = self.state.job(entry.job()).filter(|job| self.may_overlap(&job.accepted.spec))?;
        // It may have to give the GPU back.
        if job.accepted.spec.no_preempt || job.accepted.spec.retries.requeue == Some(false) {
            return None;
        }
        let lane = self.queue.lane(entry.lane)?;
        let leave = self.leave(now, entry);
        let access = self.access(now, &lane.shape, leave);
        let prediction = self.prediction(&job.accepted);
        let needs = prediction.roles.first()?;
        let lead = Seconds(seconds(needs.before_busy_s.as_ref()).0 + LEAD.0);
        for (winds_down, id) in self.wind_downs.in_order() {
            if winds_down - lead > now {
                pass.wake_by(winds_down - lead);
                break;
            }
            let (other, attempt) = self.state.live_attempt(id)?;
            let node = self.fleet.position(&attempt.grant.node)?;
            let machine = &self.fleet.machines[node];
            let is_promised = self
                .reservations
                .iter()
                .any(|held| held.entry.job() != job.id && held.plan.spare.contains_key(&node))
                || self.state.claims_on(&machine.name).next().is_some();
            if now > predicted_end(other, attempt)
                || self.state.overlaps(attempt)
                || is_promised
                || !access.admits(node)
            {
                continue;
            }
            let mut room = machine.room.clone();
            for gpu in &mut room.gpus {
                gpu.free = 0;
            }
            room.give_back(&attempt.grant, &machine.inventory);
            let Some(seat) = lane
                .gang
                .seat(&mut self.scorer(), &[(node, &room)])
                .and_then(|mut seats| seats.pop())
            else {
                continue;
            };
            // Beside another handover, the node's ledger overstates what this one would get back.
            let fits_in_its_place =
                seat.cpus <= attempt.grant.cpus && seat.memory <= attempt.grant.memory;
            let is_only_one =
                || !self.state.attempts_on(&machine.name).any(|(_, own)| self.state.overlaps(own));
            if (fits_in_its_place || is_only_one())
                && self.headroom_of(entry, leave).allows(machine.charge(&seat))
            {
                let gpu_memory = enough(needs.gpu_memory_bytes.as_ref());
                return Some(Grant {
                    follows: Some(Handover { from: id, gpu_memory }),
                    ..machine.grant(&seat, 0)
                });
            }
        }
        None
    }
}
