//! What a waiting job's class, share and bookings mean for it.

use remuda_common::{
    api::explanation::Reason,
    base::time::Timestamp,
    node::resources::{Resource, Resources},
    policy::{Order, Preempt, share::Share},
};

use crate::{
    Scheduler,
    books::{Holder, Tally},
    queue::Entry,
    rules::{Group, Kind},
    terms::listed,
};

impl Scheduler {
    /// Where other classes in its tree of pools go before or after it.
    pub(crate) fn priority_reasons(&self, entry: &Entry) -> Vec<Reason> {
        let own = entry.payer.account.group;
        let policy = &self.rules.policy;
        let tree = self.rules.tree_of(own);
        let classes = |is_wanted: &dyn Fn(&Group, &Tally) -> bool| {
            let groups = self.books.groups.iter().filter(|(group, tally)| {
                group.kind == Kind::Regular
                    && self.rules.tree_of(**group) == tree
                    && is_wanted(group, tally)
            });
            let mut names: Vec<_> = groups.map(|(it, _)| &self.rules.classes[it.class].0).collect();
            names.sort();
            names.dedup();
            (!names.is_empty()).then(|| listed(names))
        };
        let above = classes(&|group, tally| {
            group.tier() < own.tier() && !(tally.held + tally.waiting).is_zero()
        });
        let below = classes(&|group, tally| group.tier() > own.tier() && tally.held != tally.fixed)
            .filter(|_| policy.preempt >= Preempt::Priority);
        let reasons = [
            above.map(|classes| format!("work of a higher class priority goes first: {classes}")),
            below.map(|classes| {
                format!(
                    "where that lets it start, it preempts fair-share work that has run for {} in \
                     classes of a lower priority: {classes}",
                    policy.min_run
                )
            }),
        ];
        reasons.into_iter().flatten().map(Reason::plain).collect()
    }

    /// Where others of its priority compete, how its user stands and what follows from that.
    pub(crate) fn share_reason(&self, entry: &Entry, share: Share) -> Option<Reason> {
        let account = entry.payer.account;
        let policy = &self.rules.policy;
        let mut accounts = self.books.accounts.keys();
        accounts.find(|other| **other != account && other.group.tier() == account.group.tier())?;
        let entitled = Resources {
            gpus: share.entitled_gpus,
            cpus: share.entitled_cpus,
            ..Resources::default()
        };
        let resource = if entry.ask.gpus.0 > 0 { Resource::Gpus } else { Resource::Cpus };
        let so = match (self.is_within_share(entry), policy.preempt) {
            (false, _) if policy.order == Order::Fair => {
                "with this job that would be over their share, so those who hold less go first"
                    .to_owned()
            }
            (false, _) => "with this job that would be over their share".to_owned(),
            (true, Preempt::Share) => format!(
                "this job may preempt work that is over its share, once that has run for {}",
                policy.min_run
            ),
            (true, _) => {
                "this job is within that share, but the policy preempts nothing to even out shares"
                    .to_owned()
            }
        };
        let user = self.books.name(account.user);
        let class = &self.rules.classes[account.group.class].0;
        let [held, entitled] = [share.held, entitled].map(|of| of.describe(resource));
        Some(Reason::plain(format!(
            "{user} holds {held} in class {class}, and is entitled to {entitled}; {so}"
        )))
    }

    /// The bookings among what fills its quota.
    pub(crate) fn booking_reasons(
        &self,
        now: Timestamp,
        fills: impl Fn(Holder) -> bool,
    ) -> impl Iterator<Item = Reason> {
        let counted =
            self.state.bookings().filter(move |booking| fills(Holder::Booking(booking.id)));
        counted.take(crate::explain::HOLDERS_SHOWN).map(move |booking| {
            let early = if booking.start > now { ", though it has not begun" } else { "" };
            Reason::plain(format!(
                "booking {} counts against that until {:#}{early}",
                booking.id, booking.end
            ))
        })
    }
}
