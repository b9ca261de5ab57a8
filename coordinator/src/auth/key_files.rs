//! The key files in a state directory, which identify its cluster. A backup and a new head each get a copy.

use std::{collections::BTreeMap, io, path::Path};

use anyhow::Context;
use remuda_client::files::{PRIVATE, if_present, replace};

use crate::auth::{credentials::ADMIN_TOKEN, keys, succession, tls, vault};

/// A cluster need not have all of these files.
const NAMES: [&str; 9] = [
    keys::NATS_KEY,
    keys::SITE_SIGNING_KEY,
    keys::SITE_SYSTEM_USER,
    keys::SITE_AUTHORITY,
    tls::AUTHORITY,
    tls::AUTHORITY_KEY,
    succession::FILE,
    vault::KEY_FILE,
    ADMIN_TOKEN,
];

/// The content of each key file that exists, by its name.
pub(crate) async fn read(state_dir: &Path) -> anyhow::Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    for name in NAMES {
        let content = if_present(tokio::fs::read_to_string(state_dir.join(name)).await);
        let content = content.with_context(|| format!("cannot read {name}"))?;
        if let Some(content) = content {
            found.insert(name.to_owned(), content);
        }
    }
    Ok(found)
}

/// Writes each key file that `content_of` has. The NATS key marks a directory as a cluster's, and
/// is written last, so that an interrupted copy starts again. This blocks.
pub fn write<'a>(
    state_dir: &Path,
    content_of: impl Fn(&str) -> Option<&'a String>,
) -> io::Result<()> {
    for name in NAMES.into_iter().rev() {
        if let Some(content) = content_of(name) {
            replace(&state_dir.join(name), content.as_bytes(), PRIVATE)?;
        }
    }
    Ok(())
}
