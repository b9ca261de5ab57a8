//! Quotas, allotments, and the room that is kept for a class.

use remuda_common::{
    api::policy_reason::{PolicyReason, Quota},
    base::{
        ids::{JobId, UserName},
        units::Bytes,
    },
    node::resources::Resources,
};

use crate::{
    Scheduler,
    books::{Account, Meter, Payer},
    fleet::WHOLE,
    rules::{ClassIndex, Kind},
};

/// A job may well want more memory or CPUs than come with its GPUs.
const PROPORTIONAL_SLACK: u64 = 2;

/// Quota that is held for a job that has waited.
#[derive(Clone, Copy)]
pub(crate) struct Hold {
    pub job: JobId,
    pub payer: Payer,
    pub amount: Resources,
    /// Without it, it is held on every meter that counts the job.
    pub only: Option<Meter>,
}

#[derive(Clone)]
struct Limit {
    meter: Meter,
    /// Whose work the meter leaves out.
    but_for: Option<ClassIndex>,
    most: Resources,
    held: Resources,
    /// Beside that, with the first job that it is held for.
    promised: (Resources, Option<JobId>),
}

impl Limit {
    fn counts(&self, payer: Payer) -> bool {
        payer.meters().any(|meter| meter == self.meter)
            && self.but_for != Some(payer.account.group.class)
    }

    fn refuses(&self, wanted: Resources) -> bool {
        self.most.exceeded_by(self.held + self.promised.0, wanted).is_some()
    }
}

/// The limits that one payer is under.
#[derive(Default, Clone)]
pub(crate) struct Headroom(Vec<Limit>);

impl Headroom {
    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    /// Without the room that is kept for other classes, which depends on what runs at the time.
    #[must_use]
    pub fn of_its_own(mut self) -> Self {
        self.0.retain(|limit| limit.but_for.is_none());
        self
    }

    /// As it would be with nothing held.
    #[must_use]
    pub fn emptied(mut self) -> Self {
        for limit in &mut self.0 {
            limit.held = Resources::default();
        }
        self
    }

    pub fn allows(&self, wanted: Resources) -> bool {
        !self.0.iter().any(|limit| limit.refuses(wanted))
    }

    /// The narrowest that is too full by itself.
    pub fn first_full(&self, wanted: Resources) -> Option<Meter> {
        self.0
            .iter()
            .find(|limit| limit.most.exceeded_by(limit.held, wanted).is_some())
            .map(|limit| limit.meter)
    }

    /// Whether it would, if nothing else were held.
    pub fn could_allow(&self, wanted: Resources) -> bool {
        self.0.iter().all(|limit| limit.most.exceeded_by(Resources::default(), wanted).is_none())
    }

    /// Whether this payer's work is part of what stands in the way.
    pub fn is_filled_by(&self, payer: Payer, held: Resources, wanted: Resources) -> bool {
        self.0.iter().filter(|limit| limit.counts(payer)).any(|limit| {
            limit
                .most
                .exceeded_by(limit.held + limit.promised.0, wanted)
                .is_some_and(|resource| held.amount(resource) > 0)
        })
    }

    pub fn release(&mut self, payer: Payer, amount: Resources) {
        for limit in self.0.iter_mut().filter(|limit| limit.counts(payer)) {
            limit.held -= amount;
        }
    }

    pub fn promise(&mut self, hold: Hold) {
        for limit in self.0.iter_mut().filter(|limit| {
            limit.counts(hold.payer) && hold.only.is_none_or(|only| only == limit.meter)
        }) {
            limit.promised = (limit.promised.0 + hold.amount, limit.promised.1.or(Some(hold.job)));
        }
    }
}

impl Scheduler {
    /// Whole GPUs, and the CPUs and memory that come with them.
    pub(crate) fn kept_for(&self, class: ClassIndex) -> Resources {
        let part =
            self.census.total().gpus.share(self.rules.classes[class].1.keep_percent.into(), 100);
        let kept = self.census.rates.of_gpu.times((part.0 / 1000) as u32);
        Resources { gpu_memory: Bytes(0), ..kept }
    }

    /// What the class or the whole policy sets, and what the user's own terms set in place of that.
    pub(crate) fn allotments(&self, account: Account) -> [Resources; 2] {
        self.allotments_of(self.books.name(account.user), account)
    }

    fn allotments_of(&self, name: &UserName, Account { group, .. }: Account) -> [Resources; 2] {
        let policy = &self.rules.policy;
        let whole = policy.allotment_of(name, &self.rules.classes[group.class].1);
        let own = policy.own_allotment(name);
        [whole - own, own].map(|mut part| {
            let richest = self.census.richest_gpu;
            let gpus = PROPORTIONAL_SLACK * part.gpus.0;
            if policy.proportional_allotments && whole.cpus.0 == 0 {
                part.cpus = richest.cpus.share(gpus, WHOLE.into());
            }
            if policy.proportional_allotments && whole.memory.0 == 0 {
                part.memory = richest.memory.share(gpus, WHOLE.into());
            }
            part
        })
    }

    pub(crate) fn headroom(&self, payer: Payer) -> Headroom {
        self.headroom_as(self.books.name(payer.account.user), payer)
    }

    pub(crate) fn headroom_as(&self, name: &UserName, payer: Payer) -> Headroom {
        let group = payer.account.group;
        let class = &self.rules.classes[group.class].1;
        let charged = |meter| self.books.metered(meter).charged;
        let keepers = self
            .rules
            .keepers
            .iter()
            .filter(|&&keeper| keeper != group.class && !self.kept_for(keeper).is_zero());
        let beside = keepers.map(|&keeper| {
            let rest = self.census.total() - self.kept_for(keeper);
            (Meter::All, Some(keeper), Resources { gpu_memory: Bytes(0), ..rest })
        });
        let allotments = payer.allotment.into_iter().flat_map(|meter| {
            let meters = [meter, Meter::OwnAllotment(payer.account.user)];
            meters.into_iter().zip(self.allotments_of(name, payer.account))
        });
        let all = allotments
            .map(|(meter, most)| (meter, None, most))
            .chain([(Meter::Class(group.class), None, class.quota)])
            .chain(beside);
        let limits = all.filter(|(_, _, most)| group.kind == Kind::Regular && !most.is_zero()).map(
            |(meter, but_for, most)| {
                let held = charged(meter)
                    - but_for.map(|keeper| charged(Meter::Class(keeper))).unwrap_or_default();
                Limit { meter, but_for, most, held, promised: Default::default() }
            },
        );
        Headroom(limits.collect())
    }

    pub(crate) fn restraint_of(
        &self,
        headroom: &Headroom,
        wanted: Resources,
    ) -> Option<PolicyReason> {
        self.restraint_as(|user| self.books.name(user).clone(), headroom, wanted)
    }

    pub(crate) fn restraint_as(
        &self,
        name_of: impl Fn(usize) -> UserName,
        headroom: &Headroom,
        wanted: Resources,
    ) -> Option<PolicyReason> {
        let quota = |limit: &Limit| {
            let name = |class: ClassIndex| self.rules.classes[class].0.clone();
            match limit.meter {
                Meter::Allotment(user, class) => {
                    Quota::Allotment { user: name_of(user), class: class.map(name) }
                }
                Meter::OwnAllotment(user) => Quota::Allotment { user: name_of(user), class: None },
                Meter::Class(class) => Quota::Class { class: name(class) },
                Meter::All => Quota::Beside { class: name(limit.but_for.unwrap_or_default()) },
            }
        };
        let over = headroom.0.iter().find_map(|limit| {
            let resource = limit.most.exceeded_by(limit.held, wanted)?;
            Some(PolicyReason::OverQuota {
                quota: quota(limit),
                resource,
                limit: limit.most,
                held: limit.held,
                wanted,
            })
        });
        over.or_else(|| {
            let limit = headroom.0.iter().find(|limit| limit.refuses(wanted))?;
            Some(PolicyReason::QuotaHeldFor { quota: quota(limit), job: limit.promised.1? })
        })
    }
}
