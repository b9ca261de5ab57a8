//! The client's file, which says where the cluster is and who the user is.

use std::{env, net::SocketAddr, path::PathBuf};

use nix::unistd::{User, getegid, geteuid};
use remuda_common::{folders::check_shareable, mistake::Mistake, spec::Identity};
use serde::{Deserialize, Serialize};

use crate::files;

pub const FILE: &str = "client.toml";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub url: String,
    pub token: String,
}

fn own_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let stated = env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(stated.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("remuda"))
}

pub fn default_dev_folder() -> Option<PathBuf> {
    Some(own_folder("XDG_STATE_HOME", ".local/state")?.join("dev"))
}

/// A link to the file of the `remuda dev` that this user started last.
pub fn running_dev_link() -> Option<PathBuf> {
    Some(own_folder("XDG_STATE_HOME", ".local/state")?.join("running-dev.toml"))
}

impl Login {
    pub fn local(mut address: SocketAddr, token: &str) -> Self {
        if address.ip().is_unspecified() {
            address.set_ip([127, 0, 0, 1].into());
        }
        Self { url: format!("http://{address}"), token: token.to_owned() }
    }

    pub fn find() -> Result<Self, Mistake> {
        let stated =
            env::var_os("REMUDA_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        let usual = [
            own_folder("XDG_CONFIG_HOME", ".config").map(|folder| folder.join(FILE)),
            running_dev_link(),
            default_dev_folder().map(|folder| folder.join(FILE)),
        ];
        let path = stated.or_else(|| usual.into_iter().flatten().find(|path| path.exists()));
        files::read_toml(&path.ok_or_else(|| {
            Mistake::new("no cluster is set up for you").hint(
                "start one on this machine with `remuda dev`, \
                 or save your login as ~/.config/remuda/client.toml",
            )
        })?)
    }
}

/// Whoever runs this process, as a user of the cluster.
pub fn own_identity() -> anyhow::Result<Identity> {
    let (uid, gid) = (geteuid(), getegid());
    let name = User::from_uid(uid)?.and_then(|user| user.name.parse().ok());
    Ok(Identity {
        name: name.map_or_else(|| format!("uid{uid}").parse(), Ok)?,
        uid: uid.as_raw(),
        gid: gid.as_raw(),
        home: env::home_dir().filter(|home| check_shareable(home).is_ok()),
    })
}
