//! One waiting job's entry in the queue.

use remuda_common::{
    base::{ids::JobId, time::Timestamp},
    job::spec::JobSpec,
    node::resources::Resources,
    policy::Order,
};

use crate::{
    policy::{
        accounts::{Account, ChargeKey, UserIndex},
        compiled::{CompiledPolicy, ShareGroup, Tier},
    },
    queue::{priority::QueuePriority, shape_class::ShapeClassId},
};

/// Names one queue: that of a user in a share group, or the group's shared queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueKey {
    pub group: ShareGroup,
    /// `None` for the shared queue, which goes before the users' own.
    pub user: Option<UserIndex>,
}

impl QueueKey {
    /// Under fair share each user has a queue, which only urgent jobs of some classes may jump.
    /// Under any other order the group shares one.
    pub fn of_job(
        rules: &CompiledPolicy,
        spec: &JobSpec,
        account: Account,
        priority: &QueuePriority,
    ) -> Self {
        let jumps = priority.points > 0 && rules.class_of(spec).1.queue_jumping;
        let is_shared = rules.policy.order != Order::Fair || jumps;
        Self { group: account.group, user: if is_shared { None } else { Some(account.user) } }
    }
}

/// A job's next unit, as it waits.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueueEntry {
    pub priority: QueuePriority,
    pub queue: QueueKey,
    pub shape_class: ShapeClassId,
    pub charge_key: ChargeKey,
    /// How much of a share the unit would use.
    pub ask: Resources,
    /// Whether the job gets turns. It gets none while a brake is on, or once it has claimed all
    /// that it needs.
    pub is_listed: bool,
}

impl QueueEntry {
    pub fn job(&self) -> JobId {
        self.priority.sort_key.job
    }

    pub fn account(&self) -> Account {
        self.charge_key.account
    }

    pub fn tier(&self) -> Tier {
        self.queue.group.tier()
    }

    /// Whether this job may take what the other has reserved.
    pub fn outranks(&self, other: &Self, now: Timestamp) -> bool {
        if self.tier() < other.tier() {
            return true;
        }
        // A job that only waits to grow keeps no place in its queue.
        let key = self.priority.sort_key;
        let other_key = other.priority.sort_key;
        if self.queue == other.queue
            && other_key.is_for_growth()
            && key < other_key
            && key.job != other_key.job
        {
            return true;
        }
        // A job's own priority counts only in its queue, or in its class if the queue is shared.
        let priorities_compete = match (self.queue.user, other.queue.user) {
            (None, None) => self.tier() == other.tier(),
            (None, _) => self.queue.group == other.queue.group,
            _ => self.queue == other.queue,
        };
        priorities_compete && i64::from(self.priority.base) > other.priority.aged_priority(now)
    }
}

/// The reservations that a job may ignore, with one bit for each position in the list of
/// reservations.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BypassMask(u128);

impl BypassMask {
    pub const NONE: Self = Self(0);
    pub const MAX_RESERVATIONS: usize = u128::BITS as usize;

    pub fn insert(&mut self, position: usize) {
        self.0 |= 1 << position;
    }

    pub fn contains(self, position: usize) -> bool {
        self.0 >> position & 1 == 1
    }

    pub fn is_subset_of(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }
}
