//! Allotments: how much each user may hold in work that is never preempted.

use serde::{Deserialize, Serialize};

use super::{Class, Policy};
use crate::{
    base::{
        ids::{ClassName, UserName},
        units::{Bytes, Cpus, Gpus},
    },
    node::resources::Resources,
};

/// The values of an allotment that a class or a user sets. `None` inherits the value.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllotmentOverrides {
    pub gpus: Option<Gpus>,
    pub gpu_memory: Option<Bytes>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Bytes>,
}

impl AllotmentOverrides {
    /// Whether any value is overridden.
    pub fn is_stated(self) -> bool {
        self != Self::default()
    }

    /// `base`, with the overridden values replaced.
    fn applied_to(self, base: Resources) -> Resources {
        Resources {
            gpus: self.gpus.unwrap_or(base.gpus),
            gpu_memory: self.gpu_memory.unwrap_or(base.gpu_memory),
            cpus: self.cpus.unwrap_or(base.cpus),
            memory: self.memory.unwrap_or(base.memory),
        }
    }
}

/// The policy's settings for one user.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserSettings {
    /// The class of the user's jobs that name none.
    pub class: Option<ClassName>,
    /// Overrides both the top-level allotment and the class's.
    pub allotment: AllotmentOverrides,
}

impl Policy {
    fn overrides_of(&self, user: &UserName) -> AllotmentOverrides {
        self.users.get(user).map(|terms| terms.allotment).unwrap_or_default()
    }

    /// The allotment of `user` in `class`. The user's own values override the class's, which
    /// override the top-level ones.
    pub fn allotment_of(&self, user: &UserName, class: &Class) -> Resources {
        let of_class = class.allotment.applied_to(self.allotment);
        self.overrides_of(user).applied_to(of_class)
    }

    /// The values of the allotment that are set for `user` personally. They limit the user's total
    /// across all classes.
    pub fn personal_allotment(&self, user: &UserName) -> Resources {
        self.overrides_of(user).applied_to(Resources::default())
    }

    /// Whether the policy gives `user` an allotment in `class`. An unlimited allotment counts only
    /// if the user's or the class's settings state its `gpus`.
    pub fn has_explicit_allotment(&self, user: &UserName, class: &Class) -> bool {
        self.overrides_of(user).gpus.or(class.allotment.gpus).is_some()
            || !self.allotment_of(user, class).is_zero()
    }
}
