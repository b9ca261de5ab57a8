//! The keys that are to replace a head's own, and the steps by which they do so. Everything here blocks.
//!
//! New keys are first **staged**: they lie in a directory, and nothing uses them. Several sets may be
//! staged, since each leader makes its own. One rename then **commits** a set. The coordinator restarts,
//! and **installs** that set before it reads any key. A crash at any point only repeats a step.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::Context;
use remuda_client::files::{self, PRIVATE, if_present};
use serde::{Deserialize, Serialize};

use super::{
    accounts::random_secret,
    credentials::{ADMIN_TOKEN, HeadCredentials},
    key_files,
    keys::{KeysId, NATS_KEY},
    succession, tls, vault,
};
use crate::{config::Config, util::clock_file};

const STAGED: &str = "next-keys";
const COMMITTED: &str = "next-keys.committed";

/// The key files that a rotation replaces on every head, by name.
#[derive(Serialize, Deserialize)]
pub(crate) struct NextKeys(BTreeMap<String, String>);

fn staged_file(state_dir: &Path, id: KeysId) -> PathBuf {
    state_dir.join(STAGED).join(id.0.to_string())
}

impl NextKeys {
    pub fn generate(config: &Config, current: &HeadCredentials) -> anyhow::Result<Self> {
        let mut files = vec![
            (NATS_KEY, current.keys.next_file()?),
            (vault::KEY_FILE, vault::with_new_key(&current.vault_key)),
        ];
        if current.own_authority.is_some() {
            files.extend(succession::next_files(&config.state_dir)?);
        }
        Ok(Self(files.into_iter().map(|(name, content)| (name.to_owned(), content)).collect()))
    }

    pub fn id(&self) -> anyhow::Result<KeysId> {
        KeysId::of_file(self.0.get(NATS_KEY).context("the next keys are incomplete")?)
    }

    pub fn stage(&self, state_dir: &Path) -> anyhow::Result<()> {
        files::private_directory(&state_dir.join(STAGED))?;
        files::replace(&staged_file(state_dir, self.id()?), &serde_json::to_vec(self)?, PRIVATE)?;
        Ok(File::open(state_dir)?.sync_all()?)
    }
}

pub(crate) fn staged(state_dir: &Path) -> anyhow::Result<BTreeSet<KeysId>> {
    let mut ids = BTreeSet::new();
    for entry in if_present(fs::read_dir(state_dir.join(STAGED)))?.into_iter().flatten() {
        // Any other name is that of a write that was cut short.
        if let Ok(digest) = entry?.file_name().to_string_lossy().parse() {
            ids.insert(KeysId(digest));
        }
    }
    Ok(ids)
}

pub(crate) fn commit(state_dir: &Path, id: KeysId) -> anyhow::Result<()> {
    let committed = state_dir.join(COMMITTED);
    // A new leader may learn of the switch from the journal and from another head at the same moment.
    if_present(fs::rename(staged_file(state_dir, id), &committed))?;
    anyhow::ensure!(committed.try_exists()?, "the next keys are gone from {STAGED}");
    Ok(File::open(state_dir)?.sync_all()?)
}

pub(crate) fn install_if_committed(config: &Config) -> anyhow::Result<()> {
    let state_dir = &config.state_dir;
    let Some(content) = if_present(fs::read(state_dir.join(COMMITTED)))? else { return Ok(()) };
    let NextKeys(mut files) = serde_json::from_slice(&content)?;
    // Each head has an admin token of its own.
    files.insert(ADMIN_TOKEN.to_owned(), random_secret());
    // `remuda nats` restarts its server when the NATS key changes, so the certificate must be ready by then.
    let nats_key = files.remove(NATS_KEY).context("the next keys are incomplete")?;
    key_files::write(state_dir, |name| files.get(name))?;
    if files.contains_key(tls::AUTHORITY) {
        tls::renew(config, clock_file::latest(state_dir))?;
    }
    files::replace(&state_dir.join(NATS_KEY), nats_key.as_bytes(), PRIVATE)?;
    if_present(fs::remove_dir_all(state_dir.join(STAGED)))?;
    fs::remove_file(state_dir.join(COMMITTED))?;
    File::open(state_dir)?.sync_all()?;
    tracing::info!("this head has the new keys");
    Ok(())
}
