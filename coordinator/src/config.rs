//! The coordinator's configuration file. docs/operations.md explains each key.

use std::{net::SocketAddr, path::PathBuf};

use remuda_common::{
    control::BusLogin,
    folders::check_shareable,
    mistake::Mistake,
    units::{Bytes, Span, typed},
};
use remuda_scheduler::Settings;
use serde::Deserialize;

pub const DEFAULT_PORT: u16 = 7460;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "loopback")]
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    pub nats: BusLogin,
    /// Folders that every job may use.
    #[serde(default)]
    pub shared: Vec<PathBuf>,
    /// Whether a job may use its user's home.
    #[serde(default = "yes")]
    pub homes: bool,
    /// Machines with no agent that share the nodes' folders and software.
    #[serde(default)]
    pub login_hosts: Vec<String>,
    #[serde(default)]
    pub limits: Limits,
    /// Only a `remuda dev` that root started sets this.
    #[serde(skip)]
    pub allow_root: bool,
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], DEFAULT_PORT).into()
}

fn yes() -> bool {
    true
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    #[serde(deserialize_with = "typed::<_, Span, _>")]
    pub suspect_after: Span,
    #[serde(deserialize_with = "typed::<_, Span, _>")]
    pub lost_after: Span,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub snapshot_every: Bytes,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub log_store: Bytes,
    #[serde(deserialize_with = "typed::<_, Bytes, _>")]
    pub least_free_disk: Bytes,
}

impl Default for Limits {
    fn default() -> Self {
        let Settings { suspect_after, lost_after, .. } = Settings::default();
        Self {
            suspect_after,
            lost_after,
            snapshot_every: Bytes::mib(8),
            log_store: Bytes::gib(8),
            least_free_disk: Bytes::mib(64),
        }
    }
}

impl Config {
    pub(crate) fn check(&self) -> Result<(), Mistake> {
        self.shared.iter().try_for_each(|folder| check_shareable(folder))?;
        let limits = self.limits;
        let rule = match () {
            () if limits.suspect_after < Span(1) => "suspect_after must be at least 1s",
            () if limits.lost_after < limits.suspect_after => {
                "lost_after must be at least suspect_after"
            }
            () if limits.snapshot_every > Bytes::mib(256) => "snapshot_every must be at most 256M",
            () if limits.log_store < Bytes::mib(1) => "log_store must be at least 1M",
            () => return Ok(()),
        };
        Err(Mistake::new(format!("limits.{rule}")))
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings {
            suspect_after: self.limits.suspect_after,
            lost_after: self.limits.lost_after,
            ..Settings::default()
        }
    }
}
