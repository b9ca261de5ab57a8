//! The policy's use of the groups that the head's name service knows.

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

/// A user's are there both by name and by number.
pub type Groups = BTreeSet<GroupName>;

/// The groups whose members get an account at first use, for each access role.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub viewers: Groups,
    pub users: Groups,
    pub operators: Groups,
    pub admins: Groups,
    /// Whether users see the commands of each other's jobs.
    pub show_commands: bool,
}

impl Access {
    fn by_role(&self) -> [(AccessRole, &Groups); 4] {
        [
            (AccessRole::Viewer, &self.viewers),
            (AccessRole::User, &self.users),
            (AccessRole::Operator, &self.operators),
            (AccessRole::Admin, &self.admins),
        ]
    }

    pub fn role_of(&self, own: &Groups) -> Option<AccessRole> {
        self.by_role()
            .into_iter()
            .rfind(|(_, groups)| !groups.is_disjoint(own))
            .map(|(role, _)| role)
    }

    pub fn groups(&self) -> impl Iterator<Item = &GroupName> {
        self.by_role().into_iter().flat_map(|(_, groups)| groups)
    }
}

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
    pub fn groups(&self) -> impl Iterator<Item = &GroupName> {
        self.users.iter().flatten().filter_map(|member| match member {
            Member::Group(group) => Some(group),
            Member::User(_) => None,
        })
    }
}

impl Policy {
    pub fn groups_of_classes(&self) -> impl Iterator<Item = &GroupName> {
        self.classes.values().flat_map(Class::groups)
    }
}
