//! The files that make a state directory one cluster's. A backup and a new head each get a copy.

use std::{collections::BTreeMap, io, path::Path};

use anyhow::Context;
use remuda_client::files::{PRIVATE, if_present, replace};

use crate::auth::{credentials::ADMIN_TOKEN, keys, tls, vault};

/// Not all of them need be there.
const NAMES: [&str; 8] = [
    keys::NATS_KEY,
    keys::SITE_SIGNING_KEY,
    keys::SITE_SYSTEM_USER,
    keys::SITE_AUTHORITY,
    tls::AUTHORITY,
    tls::AUTHORITY_KEY,
    vault::KEY_FILE,
    ADMIN_TOKEN,
];

pub(crate) async fn read(state_dir: &Path) -> anyhow::Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    for name in NAMES {
        let content = if_present(tokio::fs::read_to_string(state_dir.join(name)).await);
        let content = content.with_context(|| format!("cannot read {name}"))?;
        found.extend(content.map(|content| (name.to_owned(), content)));
    }
    Ok(found)
}

/// The key that marks a cluster comes last, so that a copy that is cut short begins again. This blocks.
pub fn write<'a>(
    state_dir: &Path,
    content_of: impl Fn(&str) -> Option<&'a String>,
) -> io::Result<()> {
    let mut given = NAMES.into_iter().rev().filter_map(|name| Some((name, content_of(name)?)));
    given
        .try_for_each(|(name, content)| replace(&state_dir.join(name), content.as_bytes(), PRIVATE))
}
