//! The account that this process runs as.

use std::env;

use nix::unistd::{User, getegid, geteuid};
use remuda_common::job::{directories::check_shareable, spec::Identity};

/// Whoever runs this process, as a user of the cluster. An account without a usable name gets one from
/// its uid.
pub fn own_identity() -> anyhow::Result<Identity> {
    let uid = geteuid();
    let name = match User::from_uid(uid)?.and_then(|user| user.name.parse().ok()) {
        Some(name) => name,
        None => format!("uid{uid}").parse()?,
    };
    Ok(Identity {
        name,
        uid: uid.as_raw(),
        gid: getegid().as_raw(),
        home: env::home_dir().filter(|home| check_shareable(home).is_ok()),
    })
}
