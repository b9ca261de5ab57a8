//! The groups that each user is in, which decide the classes that the user may use.

use std::collections::BTreeMap;

use remuda_common::{base::ids::UserName, policy::Groups};

/// What the name service last reported. It is sent again before each use, and so is not stored.
#[derive(Default, Clone)]
pub(crate) struct UserGroups(BTreeMap<UserName, Groups>);

impl UserGroups {
    pub fn set(&mut self, user: UserName, groups: Groups) {
        self.0.insert(user, groups);
    }

    pub fn of(&self, user: &UserName) -> &Groups {
        static NONE: Groups = Groups::new();
        self.0.get(user).unwrap_or(&NONE)
    }
}
