//! The directory of a `remuda dev`. It has the admin's login, a monitor's credential and `state/`, and
//! no job may see any of them.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::Context;
use remuda_client::files::if_present;
use remuda_common::base::error::UserError;
use serde::{Deserialize, Serialize};

use crate::{client::login, local::files};

/// What stays the same from one start to the next, so that clients and monitors carry on.
#[derive(Serialize, Deserialize)]
pub struct SavedSettings {
    /// Makes the name of the NATS container unique to this directory.
    pub id: String,
    pub port: u16,
    pub nats_port: u16,
}

/// The directory, locked for as long as this value lives.
pub struct Directory {
    pub root: PathBuf,
    pub saved: SavedSettings,
    _lock: File,
}

fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl Directory {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        let open = || {
            fs::create_dir_all(root)?;
            DirBuilder::new().recursive(true).mode(0o700).create(root.join("state/nats"))?;
            io::Result::Ok((root.canonicalize()?, File::create(root.join("state/lock"))?))
        };
        let (root, lock) = open().with_context(|| format!("cannot use {}", root.display()))?;
        lock.try_lock().map_err(|_| {
            UserError::new(format!("another `remuda dev` is running in {}", root.display()))
                .hint("use that one, or give this one its own --dir and --port")
        })?;
        let file = root.join("state/dev.toml");
        let saved = if file.exists() {
            files::read_toml(&file)?
        } else {
            SavedSettings { id: random_id(), port: 0, nats_port: 0 }
        };
        let directory = Self { root, saved, _lock: lock };
        // The login file is the sign that the cluster can take jobs, so it is absent until then.
        if_present(fs::remove_file(directory.client_file()))?;
        Ok(directory)
    }

    pub fn state(&self, name: &str) -> PathBuf {
        self.root.join("state").join(name)
    }

    pub fn client_file(&self) -> PathBuf {
        self.root.join(login::FILE)
    }

    pub fn monitor_file(&self) -> PathBuf {
        self.root.join("monitor.creds")
    }

    /// The paths that are masked in every job's container.
    pub fn hidden(&self) -> Vec<PathBuf> {
        vec![self.root.join("state"), self.client_file(), self.monitor_file()]
    }

    pub fn save(&self) -> anyhow::Result<()> {
        files::write_private(&self.state("dev.toml"), &toml::to_string(&self.saved)?)
    }

    /// Lets this user's commands find the cluster with no `REMUDA_CONFIG`.
    pub fn advertise(&self) -> io::Result<()> {
        let link = login::running_dev_link()
            .ok_or_else(|| io::Error::other("there is no home directory"))?;
        fs::create_dir_all(link.parent().unwrap_or(&link))?;
        if_present(fs::remove_file(&link))?;
        symlink(self.client_file(), link)
    }

    /// Undoes [`Self::advertise`], unless another `remuda dev` has advertised itself since.
    pub fn withdraw(&self) -> io::Result<()> {
        if let Some(link) = login::running_dev_link()
            && fs::read_link(&link).is_ok_and(|target| target == self.client_file())
        {
            fs::remove_file(link)?;
        }
        Ok(())
    }
}
