//! Users and their tokens. Only a token's hash is kept.

use std::collections::BTreeMap;

use remuda_common::{
    api::User, folders::check_shareable, ids::UserName, mistake::Mistake, spec::Identity,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

/// 244 random bits, so a fast hash protects it well enough.
pub(crate) fn new_token() -> String {
    format!("remuda_{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TokenHash(String);

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(hex::encode(Sha256::digest(token)))
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Accounts {
    users: BTreeMap<UserName, User>,
    tokens: BTreeMap<TokenHash, UserName>,
}

impl Accounts {
    pub fn user(&self, name: &UserName) -> Option<&User> {
        self.users.get(name)
    }

    pub fn users(&self) -> impl Iterator<Item = &User> {
        self.users.values()
    }

    pub fn holder_of(&self, token: &TokenHash) -> Option<&User> {
        self.user(self.tokens.get(token)?)
    }

    /// Any token that the user had before stops working.
    pub fn set(&mut self, user: User, token: TokenHash) {
        let name = user.identity.name.clone();
        self.tokens.retain(|_, holder| *holder != name);
        self.tokens.insert(token, name.clone());
        self.users.insert(name, user);
    }
}

/// Checks that jobs may run as this identity.
pub(crate) fn check_identity(identity: &Identity, allow_root: bool) -> Result<(), Mistake> {
    let Identity { name, uid, gid, home } = identity;
    if (*uid == 0 || *gid == 0) && !allow_root {
        return Err(Mistake::new(format!("{name} has uid or gid 0, and no job runs as root"))
            .hint("make an ordinary user with `remuda user add NAME`, and use its token"));
    }
    if i32::try_from(*uid.max(gid)).is_err() {
        return Err(Mistake::new(format!("Docker takes no uid or gid above {}", i32::MAX)));
    }
    match home {
        // It goes into the container's /etc/passwd.
        Some(home) if home.to_string_lossy().contains(':') => {
            Err(Mistake::new("a home folder cannot have `:` in its path"))
        }
        Some(home) => check_shareable(home),
        None => Ok(()),
    }
}
