//! Quotas, allotments, and the resources that are kept for a class.

use remuda_common::{
    api::policy_reason::{PolicyReason, Quota},
    base::{
        ids::{JobId, UserName},
        units::Bytes,
    },
    job::spec::Accepted,
    node::resources::{Resource, Resources},
};

use crate::{
    fair_share::ShareView,
    nodes::free_resources::WHOLE_GPU,
    policy::{
        accounts::{ChargeKey, QuotaScope},
        compiled::{ClassIndex, CompiledPolicy, ShareGroup, Tier, WorkKind},
    },
};

/// A proportional allotment allows this many times the CPUs and memory that come with its GPUs,
/// since a job may well want more.
const PROPORTIONAL_SLACK: u64 = 2;

/// Quota that is held for a job that has waited. Without a hold, small jobs would take each piece
/// of the quota as it came free.
#[derive(Clone, Copy)]
pub(crate) struct QuotaHold {
    pub job: JobId,
    pub charge_key: ChargeKey,
    pub amount: Resources,
    /// The one quota that is held. `None` holds every quota that counts the job.
    pub only: Option<QuotaScope>,
}

impl QuotaHold {
    pub fn tier(&self) -> Tier {
        self.charge_key.account.group.tier()
    }
}

/// One quota, and how much of it is in use.
#[derive(Clone)]
struct Limit {
    scope: QuotaScope,
    /// Set if the limit keeps room for a class. That class's own work does not count.
    kept_for: Option<ClassIndex>,
    max: Resources,
    held: Resources,
    /// What is held for waiting jobs, on top of `held`.
    promised: Resources,
    /// The first of those waiting jobs.
    promised_to: Option<JobId>,
}

impl Limit {
    fn counts(&self, key: ChargeKey) -> bool {
        key.quota_scopes().any(|scope| scope == self.scope)
            && self.kept_for != Some(key.account.group.class)
    }

    /// The resource of which too little is left for `wanted`.
    fn shortage(&self, wanted: Resources) -> Option<Resource> {
        self.max.exceeded_by(self.held + self.promised, wanted)
    }

    fn quota(&self, rules: &CompiledPolicy, user: &UserName) -> Quota {
        let name = |class: ClassIndex| rules.classes[class].0.clone();
        match self.scope {
            QuotaScope::Allotment(_, class) => {
                Quota::Allotment { user: user.clone(), class: class.map(name) }
            }
            QuotaScope::OwnAllotment(_) => Quota::Allotment { user: user.clone(), class: None },
            QuotaScope::Class(class) => Quota::Class { class: name(class) },
            QuotaScope::All => Quota::Beside { class: name(self.kept_for.unwrap_or_default()) },
        }
    }
}

/// The quotas that one job or booking is under, the narrowest first.
#[derive(Default, Clone)]
pub(crate) struct Headroom(Vec<Limit>);

impl Headroom {
    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    /// Leaves out the room that is kept for other classes, which depends on what runs at the time.
    #[must_use]
    pub fn without_kept_room(mut self) -> Self {
        self.0.retain(|limit| limit.kept_for.is_none());
        self
    }

    /// The headroom if nothing were held.
    #[must_use]
    pub fn emptied(mut self) -> Self {
        for limit in &mut self.0 {
            limit.held = Resources::default();
        }
        self
    }

    pub fn allows(&self, wanted: Resources) -> bool {
        self.0.iter().all(|limit| limit.shortage(wanted).is_none())
    }

    /// The most of each resource that every quota still allows.
    pub fn left(&self) -> Resources {
        let mut left = Resources::default().combine(Resources::default(), |_, _| u64::MAX);
        for limit in &self.0 {
            let of_limit = limit.max.combine(limit.held + limit.promised, |max, used| match max {
                0 => u64::MAX,
                max => max.saturating_sub(used),
            });
            left = left.combine(of_limit, u64::min);
        }
        left
    }

    /// Whether `wanted` would be allowed if nothing else were held.
    pub fn could_allow(&self, wanted: Resources) -> bool {
        self.0.iter().all(|limit| limit.max.exceeded_by(Resources::default(), wanted).is_none())
    }

    /// The narrowest quota that is too full for `wanted`, even without what is promised.
    pub fn first_full(&self, wanted: Resources) -> Option<QuotaScope> {
        let full = self.0.iter().find(|limit| limit.max.exceeded_by(limit.held, wanted).is_some());
        full.map(|limit| limit.scope)
    }

    /// Whether work that is charged to `key` and holds `held` is part of what keeps `wanted` out.
    pub fn is_filled_by(&self, key: ChargeKey, held: Resources, wanted: Resources) -> bool {
        let limits = self.0.iter().filter(|limit| limit.counts(key));
        limits.filter_map(|limit| limit.shortage(wanted)).any(|resource| held.amount(resource) > 0)
    }

    pub fn release(&mut self, key: ChargeKey, amount: Resources) {
        for limit in self.0.iter_mut().filter(|limit| limit.counts(key)) {
            limit.held -= amount;
        }
    }

    pub fn promise(&mut self, hold: QuotaHold) {
        for limit in &mut self.0 {
            if limit.counts(hold.charge_key) && hold.only.is_none_or(|only| only == limit.scope) {
                limit.promised += hold.amount;
                limit.promised_to.get_or_insert(hold.job);
            }
        }
    }

    /// Why `user`, whose headroom this is, may not have `wanted`. `None` if they may.
    pub fn refusal(
        &self,
        rules: &CompiledPolicy,
        user: &UserName,
        wanted: Resources,
    ) -> Option<PolicyReason> {
        for limit in &self.0 {
            if let Some(resource) = limit.max.exceeded_by(limit.held, wanted) {
                return Some(PolicyReason::OverQuota {
                    quota: limit.quota(rules, user),
                    resource,
                    limit: limit.max,
                    held: limit.held,
                    wanted,
                });
            }
        }
        let limit = self.0.iter().find(|limit| limit.shortage(wanted).is_some())?;
        Some(PolicyReason::QuotaHeldFor {
            quota: limit.quota(rules, user),
            job: limit.promised_to?,
        })
    }
}

impl ShareView<'_> {
    /// The room that is kept for a class: whole GPUs, and the CPUs and memory that come with them.
    pub(super) fn kept_for(&self, class: ClassIndex) -> Resources {
        let percent = self.rules.classes[class].1.keep_percent;
        let gpus = self.capacity.total().gpus.share(percent.into(), 100);
        let kept = self.capacity.rates.of_gpu.times((gpus.0 / 1000) as u32);
        Resources { gpu_memory: Bytes(0), ..kept }
    }

    /// A user's allotment in a class, in two parts: the resources that the class or the whole
    /// policy limits, and those that the user's own entry limits instead.
    pub(super) fn allotments(&self, user: &UserName, class: ClassIndex) -> [Resources; 2] {
        let policy = &self.rules.policy;
        let whole = policy.allotment_of(user, &self.rules.classes[class].1);
        let personal = policy.personal_allotment(user);
        let richest = self.capacity.richest_gpu;
        [whole - personal, personal].map(|mut part| {
            let gpus = PROPORTIONAL_SLACK * part.gpus.0;
            if policy.proportional_allotments && whole.cpus.0 == 0 {
                part.cpus = richest.cpus.share(gpus, WHOLE_GPU.into());
            }
            if policy.proportional_allotments && whole.memory.0 == 0 {
                part.memory = richest.memory.share(gpus, WHOLE_GPU.into());
            }
            part
        })
    }

    pub fn headroom(&self, key: ChargeKey) -> Headroom {
        self.headroom_of_user(self.accounting.name(key.account.user), key)
    }

    /// The headroom of a job that is not queued yet, and whose user may be new.
    pub fn headroom_of_new_job(&self, job: &Accepted) -> Headroom {
        let user = &job.user.name;
        self.headroom_of_user(
            user,
            ChargeKey::of_job(self.rules, self.accounting.user_index(user), &job.spec),
        )
    }

    fn headroom_of_user(&self, user: &UserName, key: ChargeKey) -> Headroom {
        let ShareGroup { kind, class, .. } = key.account.group;
        if kind != WorkKind::Regular {
            return Headroom::default();
        }
        let charged = |scope| self.accounting.usage_in(scope).charged;
        let mut limits = Vec::new();
        let mut add = |scope, kept_for: Option<ClassIndex>, max: Resources| {
            if max.is_zero() {
                return;
            }
            let exempt =
                kept_for.map(|class| charged(QuotaScope::Class(class))).unwrap_or_default();
            let held = charged(scope) - exempt;
            limits.push(Limit {
                scope,
                kept_for,
                max,
                held,
                promised: Resources::default(),
                promised_to: None,
            });
        };
        if let Some(scope) = key.allotment {
            let [general, personal] = self.allotments(user, class);
            add(scope, None, general);
            add(QuotaScope::OwnAllotment(key.account.user), None, personal);
        }
        add(QuotaScope::Class(class), None, self.rules.classes[class].1.quota);
        for &other in self.rules.classes_with_kept_room.iter().filter(|other| **other != class) {
            let kept = self.kept_for(other);
            if !kept.is_zero() {
                let rest = self.capacity.total() - kept;
                add(QuotaScope::All, Some(other), Resources { gpu_memory: Bytes(0), ..rest });
            }
        }
        Headroom(limits)
    }
}
