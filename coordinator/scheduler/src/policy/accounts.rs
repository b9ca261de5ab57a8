//! The keys under which work is charged to shares and quotas.

use remuda_common::job::spec::JobSpec;

use crate::policy::compiled::{ClassIndex, CompiledPolicy, ShareGroup, WorkKind};

/// A user's number, in the order in which the scheduler first saw the users.
pub(crate) type UserIndex = usize;

/// One user's work in one share group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Account {
    pub group: ShareGroup,
    pub user: UserIndex,
}

/// Everything that one job or booking is charged to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ChargeKey {
    pub account: Account,
    /// Set for work that is never preempted.
    pub allotment: Option<QuotaScope>,
}

/// A set of work that a quota can limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum QuotaScope {
    All,
    Class(ClassIndex),
    /// A user's work that is never preempted, in one class that has its own allotment, or else in
    /// all classes that have none.
    Allotment(UserIndex, Option<ClassIndex>),
    /// All of a user's work that is never preempted.
    OwnAllotment(UserIndex),
}

impl ChargeKey {
    /// `is_fixed` says that the work is never preempted.
    pub fn new(rules: &CompiledPolicy, account: Account, is_fixed: bool) -> Self {
        let class = account.group.class;
        let has_own_allotment = rules.classes[class].1.allotment.is_stated();
        let allotment = QuotaScope::Allotment(account.user, has_own_allotment.then_some(class));
        Self { account, allotment: is_fixed.then_some(allotment) }
    }

    pub fn of_job(rules: &CompiledPolicy, user: UserIndex, spec: &JobSpec) -> Self {
        let account = Account { group: rules.group_of(spec), user };
        Self::new(rules, account, !rules.is_preemptible(spec))
    }

    /// The quota scopes that count this work. Opportunistic work and work in a booking are in none.
    pub fn quota_scopes(self) -> impl Iterator<Item = QuotaScope> {
        let ShareGroup { kind, class, .. } = self.account.group;
        let personal_allotment =
            self.allotment.map(|_| QuotaScope::OwnAllotment(self.account.user));
        let scopes = if kind == WorkKind::Regular {
            [
                Some(QuotaScope::All),
                Some(QuotaScope::Class(class)),
                self.allotment,
                personal_allotment,
            ]
        } else {
            [None; 4]
        };
        scopes.into_iter().flatten()
    }
}
