//! Finds resources for one waiting job, within its quotas and around the reservations.
//!
//! The resources may be free now (`free_slots.rs`), claimed from preempted jobs (`claims.rs`), or
//! about to be handed over by a job that is winding down (`gpu_handover.rs`).

pub(crate) mod claims;
pub(crate) mod free_slots;
pub(crate) mod gpu_handover;

use remuda_common::base::time::Timestamp;

use crate::{
    backfill::{
        Backfill,
        eligibility::{Eligibility, binding_reservations},
    },
    fair_share::{
        ShareView,
        quota::{Headroom, QuotaHold},
    },
    invariant::Checked,
    nodes::{ClusterView, free_resources::Slot, index::NodeIndex},
    placement::{Placer, score::Scorer, shape::Shape},
    queue::{
        Queue,
        entry::{BypassMask, QueueEntry},
        shape_class::ShapeClass,
    },
    state::{event::Grant, job::Job},
};

/// A read-only view of what decides where a waiting job may start. Planners read it, and return a
/// plan for the engine to commit.
#[derive(Clone, Copy)]
pub(crate) struct PassView<'a> {
    pub now: Timestamp,
    pub cluster: ClusterView<'a>,
    pub shares: ShareView<'a>,
    pub quota_holds: &'a [QuotaHold],
    pub placer: &'a Placer,
    pub queue: &'a Queue,
    pub backfill: &'a Backfill,
}

/// A waiting job that is being considered, with what every planner needs to know about it.
pub(crate) struct Candidate<'a> {
    pub entry: QueueEntry,
    pub job: &'a Job,
    pub class: &'a ShapeClass,
    pub bypass: BypassMask,
    pub eligibility: Eligibility<'a>,
}

impl Candidate<'_> {
    pub fn grants(&self, index: &NodeIndex, slots: &[Slot]) -> Vec<Grant> {
        slots
            .iter()
            .map(|slot| index.nodes[slot.node].grant(slot, self.class.shape.positions[slot.role]))
            .collect()
    }
}

impl<'a> PassView<'a> {
    pub fn candidate(&self, entry: &QueueEntry) -> Checked<Candidate<'a>> {
        let job = self.cluster.state.require_job(entry.job())?;
        let class = self.queue.class_of(entry)?;
        let bypass = self.bypass_mask(entry);
        Ok(Candidate {
            entry: *entry,
            job,
            class,
            bypass,
            eligibility: self.eligibility(&class.shape, bypass),
        })
    }

    pub fn bypass_mask(&self, entry: &QueueEntry) -> BypassMask {
        self.backfill.bypass_mask(self.now, &self.shares, entry)
    }

    pub fn eligibility(&self, shape: &Shape, bypass: BypassMask) -> Eligibility<'a> {
        self.backfill.eligibility(self.now, self.cluster.index, shape, bypass)
    }

    pub fn scorer(&self) -> Scorer<'a> {
        self.placer.scorer(self.cluster)
    }

    pub fn first_fit(&self) -> Scorer<'a> {
        self.placer.first_fit(self.cluster.index)
    }

    /// What the job's quotas leave for it, less what is promised to other jobs that have waited.
    pub fn headroom(&self, entry: &QueueEntry, bypass: BypassMask) -> Headroom {
        let mut headroom = self.shares.headroom(entry.charge_key);
        if headroom.is_unlimited() {
            return headroom;
        }
        if !entry.is_listed
            && let Some(job) = self.cluster.state.job(entry.job())
        {
            headroom.release(entry.charge_key, job.claimed());
        }
        // Reservations were made within the quotas, so they need not respect each other or a later
        // hold.
        if self.backfill.public_reservation_of(entry.job()).is_some() {
            return headroom;
        }
        for reservation in binding_reservations(self.backfill.reservations(), bypass) {
            let amount = self.cluster.index.charge(&reservation.plan.slots);
            headroom.promise(QuotaHold {
                job: reservation.job(),
                charge_key: reservation.entry.charge_key,
                amount,
                only: None,
            });
        }
        // A job respects no hold that is later than its own, or two jobs could wait for each other.
        for hold in self.quota_holds.iter().take_while(|hold| hold.job != entry.job()) {
            if hold.tier() <= entry.tier() {
                headroom.promise(*hold);
            }
        }
        headroom
    }
}
