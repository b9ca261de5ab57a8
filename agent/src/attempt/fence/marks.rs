//! Writes the marks of the attempts that a new attempt supersedes, as the job's user.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use remuda_common::{
    base::{secrets::Secret, units::Seconds},
    job::ending::NextTry,
    protocol::agent::Launch,
};
use remuda_wire::fence::leads_nowhere;
use tokio::time::timeout;

use super::directories;
use crate::{
    base::off_thread,
    failure::Failure,
    user::{Account, AllowedPaths},
};

/// Writes the marks of this node's new attempts.
pub struct Marker {
    /// The paths that no job may see.
    pub hidden: Vec<PathBuf>,
    pub timeout: Seconds,
}

impl Marker {
    /// Returns how long the attempt must now wait, if it has written any mark.
    pub async fn mark_superseded(&self, launch: &Arc<Launch>) -> Result<Option<Duration>, Failure> {
        let Some(fence) = launch.fence.as_ref().filter(|fence| !fence.supersedes.is_empty()) else {
            return Ok(None);
        };
        let for_thread = launch.clone();
        let marks = fence.supersedes.clone();
        let hidden = self.hidden.clone();
        let work = off_thread(move || mark_each_disk(&for_thread, &marks, &hidden));
        let has_marked =
            timeout(self.timeout.duration(), work).await.unwrap_or_else(|_elapsed| {
                Err(cannot_mark(&format!("a directory has not answered for {}", self.timeout)))
            })?;
        Ok(has_marked.then(|| fence.wait.duration()))
    }
}

fn cannot_mark(cause: &str) -> Failure {
    let detail = format!("cannot mark its earlier attempt as superseded: {cause}");
    Failure::Retry(detail, NextTry::Later)
}

/// Marks the first directory that the user can write to on each disk of each root of the allow-list.
/// One mark for a whole disk would not do, because a file server may export only some of its roots.
///
/// Returns whether it has written any mark. This blocks, perhaps for ever.
fn mark_each_disk(launch: &Launch, marks: &[Secret], hidden: &[PathBuf]) -> Result<bool, Failure> {
    let account = Account::look_up(&launch.user)?;
    let allowed = AllowedPaths::new(&launch.allowed, hidden, &account);
    let mut marked_disks = BTreeSet::new();
    let mut has_marked = false;
    let mut lack_of_space = None;
    for directory in directories::of(launch) {
        let path = &directory.on_node;
        let Some(root) = allowed.roots.iter().find(|root| path.starts_with(&root.path)) else {
            continue;
        };
        let marked = allowed.open(&account, path)?.and_then(|opened| {
            let disk = (&root.path, opened.handle.metadata()?.dev());
            if marked_disks.contains(&disk) {
                return Ok(());
            }
            account.run_in(&opened.handle, || create_here(marks))??;
            has_marked = true;
            // A link may lead nowhere in the earlier attempt's container, so another mark follows.
            if opened.real.strip_prefix(&root.real).ok() == path.strip_prefix(&root.path).ok() {
                marked_disks.insert(disk);
            }
            Ok(())
        });
        let Err(error) = marked else { continue };
        let failure = cannot_mark(&format!("{}: {error}", path.display()));
        if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            lack_of_space = Some(failure);
        } else if !is_closed_to_the_user(&error) {
            return Err(failure);
        }
    }
    // Any one mark stops the earlier attempt, so a home that is over its quota need not stop this one.
    match lack_of_space {
        Some(failure) if !has_marked => Err(failure),
        _ => Ok(has_marked),
    }
}

/// Whether the job could not write there either. A path off the allow-list has no error number.
fn is_closed_to_the_user(error: &io::Error) -> bool {
    error.raw_os_error().is_none()
        || leads_nowhere(error)
        || matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}

/// Creates the marks in the working directory. A mark is empty, so it needs no block of the disk.
fn create_here(marks: &[Secret]) -> io::Result<()> {
    for mark in marks {
        match File::create_new(Path::new(&mark.0)) {
            // Another task of the gang has been first.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => drop(created?),
        }
    }
    Ok(())
}

#[cfg(test)]
#[test]
fn a_path_that_leads_nowhere_is_skipped_and_a_failing_disk_is_not() {
    use nix::errno::Errno;

    let is_skipped = |errno: Errno| is_closed_to_the_user(&errno.into());
    assert!(is_skipped(Errno::ELOOP));
    assert!(is_skipped(Errno::ENAMETOOLONG));
    assert!(!is_skipped(Errno::EIO));
    assert!(!is_skipped(Errno::EKEYEXPIRED), "the earlier attempt's node may have a ticket");
}
