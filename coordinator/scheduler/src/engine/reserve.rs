//! The steps of a pass that make, serve and drop reservations and quota holds.

use remuda_common::base::{ids::JobId, time::Timestamp};

use crate::{
    backfill::{
        Reservation,
        plan::{ReservationPlan, ReservationPlanner},
        reserve::{Earned, overdue_jobs},
    },
    engine::{Scheduler, start::StartOutcome},
    fair_share::quota::QuotaHold,
    invariant::Checked,
    nodes::ClusterView,
    policy::compiled::Tier,
    queue::entry::{BypassMask, QueueEntry},
};

use super::cycle::Pass;

impl Scheduler {
    /// Tries the tier's jobs that have reservations, and then its overdue jobs. Returns whether one
    /// started.
    pub(super) fn serve_reservations(
        &mut self,
        now: Timestamp,
        tier: Tier,
        pass: &mut Pass,
    ) -> bool {
        let of_tier = self
            .backfill
            .reservations()
            .iter()
            .filter(|reservation| reservation.entry.tier() == tier);
        let jobs: Vec<(JobId, bool)> =
            of_tier.map(|reservation| (reservation.job(), reservation.is_private)).collect();
        let mut any_started = false;
        for (job, is_private) in jobs {
            let Some(entry) = self.queue.entry(job) else { continue };
            if !is_private {
                let result = self.try_to_start(now, &entry);
                any_started |= self.or_report(result) == Some(StartOutcome::Started);
            }
            let result = self.review_reservation(now, &entry);
            self.or_report(result);
        }
        if any_started || !self.rules.policy.backfill {
            return any_started;
        }
        let result = self.serve_overdue(now, tier, pass);
        self.or_report(result) == Some(true)
    }

    /// Shares decide who may have a reservation, and age decides who gets it. In the order of
    /// turns, a heavy user's wide job would lose it to lighter users again and again. Returns
    /// whether a job started.
    fn serve_overdue(&mut self, now: Timestamp, tier: Tier, pass: &mut Pass) -> Checked<bool> {
        let overdue = overdue_jobs(now, &self.queue, tier);
        for entry in &overdue {
            if self.backfill.has_first_pick(now, &self.shares(), entry)
                && self.try_to_start(now, entry)? == StartOutcome::Started
            {
                return Ok(true);
            }
        }
        for entry in &overdue {
            if self.backfill.has_free_reservation(now, &self.rules, entry)
                && self.lacks_only_room(now, entry)?
            {
                self.try_to_reserve(now, entry, pass)?;
            }
        }
        Ok(false)
    }

    pub(super) fn try_to_reserve(
        &mut self,
        now: Timestamp,
        entry: &QueueEntry,
        pass: &mut Pass,
    ) -> Checked<()> {
        let is_public = self.backfill.has_free_reservation(now, &self.rules, entry)
            && self.has_earned(now, entry, pass);
        let may_reserve =
            is_public || self.backfill.may_reserve_privately(now, &self.rules, &self.queue, entry);
        if !may_reserve || self.backfill.is_full() || !self.is_possible(entry)? {
            return Ok(());
        }
        if let Some(plan) = self.find_plan(now, entry, !is_public)? {
            let reservation =
                self.backfill.new_reservation(now, &self.shares(), entry, plan, !is_public);
            self.install_reservation(now, reservation);
        } else if is_public {
            self.backfill.on_no_nodes_to_reserve(self.rules.root_pool_of(entry.queue.group));
        }
        Ok(())
    }

    fn has_earned(&self, now: Timestamp, entry: &QueueEntry, pass: &mut Pass) -> bool {
        match self.backfill.has_earned(now, &self.shares(), &self.queue, entry) {
            Earned::Yes => true,
            Earned::NotBefore(at) => {
                pass.wake_by(at);
                false
            }
            Earned::No => false,
        }
    }

    /// Moves the job's reservation to nodes that have become a better bet, if its review is due.
    fn review_reservation(&mut self, now: Timestamp, entry: &QueueEntry) -> Checked<()> {
        let Some(reservation) = self
            .backfill
            .reservation_of(entry.job())
            .filter(|reservation| reservation.review_at <= now)
        else {
            return Ok(());
        };
        let found = self.find_plan(now, entry, reservation.is_private)?;
        if let Some(moved) = self.backfill.review(now, entry.job(), found) {
            self.install_reservation(now, moved);
        }
        Ok(())
    }

    fn find_plan(
        &mut self,
        now: Timestamp,
        entry: &QueueEntry,
        is_private: bool,
    ) -> Checked<Option<ReservationPlan>> {
        // Attempts that have outrun their expected ends get new ones first.
        let outrun: Vec<_> =
            self.backfill.expected_ends().in_order().take_while(|(at, _)| *at < now).collect();
        for (_, id) in outrun {
            self.on_attempt_changed(now, id);
        }
        let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
        let class = self.queue.refresh_class(entry, cluster.index)?;
        let planner = ReservationPlanner { now, cluster, placer: &self.placer, gang: &class.gang };
        Ok(self.backfill.find_plan(&planner, entry, class, is_private))
    }

    fn install_reservation(&mut self, now: Timestamp, reservation: Reservation) {
        let has_freed_nodes = self.backfill.install(now, reservation);
        if has_freed_nodes {
            self.queue.begin_sweep();
        }
    }

    /// Works out again when each reservation whose nodes have changed will be ready.
    pub(super) fn retime_reservations(&mut self, now: Timestamp) {
        let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
        for position in 0..self.backfill.reservations().len() {
            let Reservation { entry, plan, .. } = &self.backfill.reservations()[position];
            if !plan.is_current(cluster.index)
                && let Ok(class) = self.queue.refresh_class(entry, cluster.index)
            {
                let planner =
                    ReservationPlanner { now, cluster, placer: &self.placer, gang: &class.gang };
                let retimed = planner.time_slots(plan.slots.clone());
                self.backfill.set_plan(position, retimed);
            }
        }
    }

    pub(super) fn drop_lapsed_reservations(&mut self, now: Timestamp) {
        let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
        let shares = self.fair_share.view(cluster);
        let mut lapsed = Vec::new();
        for reservation in self.backfill.reservations() {
            let entry = &reservation.entry;
            let has_lapsed = match (
                self.queue.min_charge(entry, cluster.index),
                self.queue.find_class(entry.shape_class),
            ) {
                (Ok(min_charge), Some(class)) => {
                    let eligibility = self.backfill.eligibility(
                        now,
                        cluster.index,
                        &class.shape,
                        BypassMask::NONE,
                    );
                    reservation.has_lapsed(&shares, eligibility, min_charge)
                }
                _ => true,
            };
            if has_lapsed {
                lapsed.push(entry.job());
            }
        }
        for job in lapsed {
            self.backfill.release(job);
        }
    }

    /// Holds the quota that a job is short of, so that small jobs do not take each piece as it
    /// comes free.
    pub(super) fn try_to_hold_quota(
        &mut self,
        now: Timestamp,
        entry: &QueueEntry,
        pass: &mut Pass,
    ) -> Checked<()> {
        let amount = self.min_charge(entry)?;
        let headroom = self.shares().headroom(entry.charge_key);
        if let Some(scope) = headroom.first_full(amount)
            && headroom.could_allow(amount)
            && !self.fair_share.is_quota_held(scope, entry.tier())
            && (!self.rules.policy.backfill || self.has_earned(now, entry, pass))
            && self.is_possible(entry)?
        {
            self.fair_share.add_quota_hold(QuotaHold {
                job: entry.job(),
                charge_key: entry.charge_key,
                amount,
                only: Some(scope),
            });
        }
        Ok(())
    }

    pub(super) fn drop_lapsed_quota_holds(&mut self) {
        let mut holds = self.fair_share.quota_holds().to_vec();
        holds.retain(|hold| {
            let result = self.is_hold_still_earned(hold);
            self.or_report(result) == Some(true)
        });
        self.fair_share.set_quota_holds(holds);
    }

    fn is_hold_still_earned(&mut self, hold: &QuotaHold) -> Checked<bool> {
        let Some(entry) = self.queue.listed_entry(hold.job) else { return Ok(false) };
        let shares = self.shares();
        Ok(!shares.is_over_share(&entry)
            && shares.headroom(entry.charge_key).could_allow(hold.amount)
            && self.is_possible(&entry)?)
    }
}
