//! Gives each init its plan, and passes the heads' renewals on to it.

use std::{
    collections::BTreeSet,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    sync::Arc,
};

use remuda_client::files::{PUBLIC, if_present};
use remuda_common::{base::ids::AttemptId, protocol::agent::Launch};
use remuda_wire::fence::{DIRECTORY, LEASE, Lease, PLAN, Plan};
use tokio::sync::watch;

use super::directories;
use crate::{
    base::off_thread,
    runtime::Mount,
    state_dir::{AttemptDirectory, StateDir},
};

/// The latest lease that the heads have granted, and the attempts that it is for.
#[derive(Default, Clone)]
pub struct Granted {
    pub lease: Option<Lease>,
    pub attempts: BTreeSet<AttemptId>,
}

impl Granted {
    pub fn lease_of(&self, attempt: AttemptId) -> Option<Lease> {
        if self.attempts.contains(&attempt) { self.lease } else { None }
    }
}

/// Writes an attempt's plan and its first lease. Returns their mount, unless the attempt can write
/// to no shared directory. This blocks.
pub fn lay_out(
    directory: &AttemptDirectory,
    launch: &Launch,
    granted: Option<Lease>,
) -> io::Result<Option<Mount>> {
    // The directory is made in any case, since it also shows that the init is not an old one.
    let path = directory.fence();
    fs::create_dir_all(&path)?;
    let directories: Vec<_> =
        directories::of(launch).into_iter().map(|directory| directory.in_container).collect();
    let Some(fence) = &launch.fence else { return Ok(None) };
    if directories.is_empty() {
        return Ok(None);
    }
    let plan = Plan { mark: fence.mark.0.clone(), directories };
    let lease = granted.unwrap_or(Lease { confirmed_at: None, length: fence.lease.duration() });
    fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    for (name, content) in [(PLAN, plan.to_bytes()), (LEASE, lease.to_bytes())] {
        fs::write(path.join(name), content)?;
        fs::set_permissions(path.join(name), Permissions::from_mode(PUBLIC))?;
    }
    Ok(Some(Mount::read_only(path, DIRECTORY)))
}

/// Writes each new lease to the attempts that it is for.
pub async fn pass_on(
    mut grants: watch::Receiver<Granted>,
    state_dir: Arc<StateDir>,
) -> anyhow::Result<()> {
    loop {
        grants.changed().await?;
        let Granted { lease, attempts } = grants.borrow_and_update().clone();
        let Some(lease) = lease else { continue };
        let state_dir = state_dir.clone();
        let write_all = move || {
            for attempt in attempts {
                if let Err(error) = overwrite(&state_dir.attempt(attempt).fence(), lease) {
                    tracing::debug!(%attempt, "its init must renew its lease itself: {error}");
                }
            }
        };
        off_thread(write_all).await;
    }
}

fn overwrite(directory: &Path, lease: Lease) -> io::Result<()> {
    match if_present(File::options().write(true).open(directory.join(LEASE)))? {
        Some(file) => file.write_all_at(&lease.to_bytes(), 0),
        None => Ok(()),
    }
}
