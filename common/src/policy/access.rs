//! The policy's rules about groups: who gets an account, and who may use a class. The groups come
//! from the head's name service.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Class, Policy};
use crate::{
    auth::users::AccessRole,
    base::{
        error::UserError,
        ids::{GroupName, UserName},
    },
};

/// A set of groups. The set of a user's groups holds each group twice: by name and by gid.
pub type Groups = BTreeSet<GroupName>;

/// For each access role, the groups whose members get an account when they first use the cluster.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub viewers: Groups,
    pub users: Groups,
    pub operators: Groups,
    pub admins: Groups,
    /// Whether users can see the commands of each other's jobs.
    pub show_commands: bool,
}

impl Access {
    /// Each access role, with the groups that grant it.
    pub fn by_role(&self) -> [(AccessRole, &Groups); 4] {
        [
            (AccessRole::Viewer, &self.viewers),
            (AccessRole::User, &self.users),
            (AccessRole::Operator, &self.operators),
            (AccessRole::Admin, &self.admins),
        ]
    }

    /// The highest access role that any of `user_groups` grants.
    pub fn role_of(&self, user_groups: &Groups) -> Option<AccessRole> {
        self.by_role()
            .into_iter()
            .rfind(|(_, groups)| !groups.is_disjoint(user_groups))
            .map(|(role, _)| role)
    }

    /// Every group that grants an access role.
    pub fn groups(&self) -> impl Iterator<Item = &GroupName> {
        self.by_role().into_iter().flat_map(|(_, groups)| groups)
    }
}

/// One entry in a class's list of users.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Member {
    User(UserName),
    /// Written `@NAME`.
    Group(GroupName),
}

impl FromStr for Member {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        match text.strip_prefix('@') {
            Some(group) => group.parse().map(Self::Group),
            None => text.parse().map(Self::User),
        }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(user) => user.fmt(f),
            Self::Group(group) => write!(f, "@{group}"),
        }
    }
}

stored_as_text!(Member);

impl Class {
    /// The groups in this class's list of users.
    pub fn groups(&self) -> impl Iterator<Item = &GroupName> {
        self.users.iter().flatten().filter_map(|member| match member {
            Member::Group(group) => Some(group),
            Member::User(_) => None,
        })
    }
}

impl Policy {
    /// The groups that any class lists among its users.
    pub fn groups_of_classes(&self) -> impl Iterator<Item = &GroupName> {
        self.classes.values().flat_map(Class::groups)
    }
}
