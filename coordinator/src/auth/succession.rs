//! How the cluster's own certificate authority is replaced without locking anyone out.
//!
//! The old authority endorses the new one by signing its key, and a head serves that endorsement with
//! its certificate. So a client that trusts only the old authority still connects, is told of the new
//! one, and from then on trusts only that. An endorsement gives the old key no power over such a client.

use std::{fs, path::Path};

use anyhow::Context;
use rcgen::{BasicConstraints, IsCa, Issuer, KeyPair};
use remuda_client::files::if_present;
use serde::{Deserialize, Serialize};

use super::tls::{AUTHORITY, AUTHORITY_KEY, authority_key, authority_params};

pub(crate) const FILE: &str = "authority.former";
/// A client can catch up with this many rotations. TLS libraries limit the length of a chain.
const MAX_FORMER: usize = 4;

/// An authority that has been replaced. Its key is gone.
#[derive(Serialize, Deserialize)]
pub(crate) struct FormerAuthority {
    /// Its own certificate, in PEM.
    pub certificate: String,
    /// Its successor's certificate as it has signed it, in PEM.
    pub endorsement: String,
}

/// The former authorities, the latest first. This blocks.
pub(crate) fn read(state_dir: &Path) -> anyhow::Result<Vec<FormerAuthority>> {
    match if_present(fs::read(state_dir.join(FILE)))? {
        Some(text) => serde_json::from_slice(&text).with_context(|| format!("{FILE} is damaged")),
        None => Ok(Vec::new()),
    }
}

/// Whether `pem` is the certificate of a former authority. This blocks.
pub fn is_former(state_dir: &Path, pem: &str) -> anyhow::Result<bool> {
    Ok(read(state_dir)?.iter().any(|former| former.certificate.trim() == pem.trim()))
}

/// Makes the next authority, and returns the names and the contents of its files. This blocks.
pub(super) fn next_files(state_dir: &Path) -> anyhow::Result<[(&'static str, String); 3]> {
    let key = KeyPair::generate()?;
    let certificate = authority_params().self_signed(&key)?.pem();

    // Every authority has the same name, so an endorsement does not count against the old one's limit
    // on the length of a chain (RFC 5280, 4.2.1.9). The key identifiers tell the authorities apart.
    let mut params = authority_params();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.use_authority_key_identifier_extension = true;
    let old = Issuer::new(authority_params(), authority_key(state_dir)?);
    let replaced = FormerAuthority {
        certificate: fs::read_to_string(state_dir.join(AUTHORITY))?,
        endorsement: params.signed_by(&key, &old)?.pem(),
    };
    let mut former = read(state_dir)?;
    former.insert(0, replaced);
    former.truncate(MAX_FORMER);
    Ok([
        (AUTHORITY, certificate),
        (AUTHORITY_KEY, key.serialize_pem()),
        (FILE, serde_json::to_string(&former)?),
    ])
}
