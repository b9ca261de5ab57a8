//! Checks that the shared directories and the users' homes are mounted, and answer. A mount that hangs
//! holds up one thread, and nothing else.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use futures_util::future::join_all;
use nix::{errno::Errno, sys::statvfs::statvfs};
use remuda_client::lock;
use remuda_common::{
    base::{error::excerpt, ids::UserName, limits::DETAIL_CHARACTERS, units::Seconds},
    job::ending::NextTry,
    protocol::agent::Launch,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::inventory::InventoryWatch;
use crate::{base::send_if_changed, failure::Failure};

/// Bounds the node's inventory, which is journalled.
const MAX_FAILED_HOMES: usize = 128;

/// What is wrong with a directory.
#[derive(Clone, PartialEq, Eq)]
pub enum MountProblem {
    /// There is no such directory, and nothing says that there should be.
    Absent,
    /// There is no such directory, in a place where an automounter would mount it.
    NotAutomounted,
    /// The text continues a sentence that begins with the directory's name.
    Broken(String),
}

impl MountProblem {
    pub fn describe_shared(&self, directory: &Path) -> String {
        let directory = directory.display();
        match self {
            Self::Absent => format!("the shared directory {directory} is missing"),
            Self::NotAutomounted => {
                format!("the shared directory {directory} is missing: autofs cannot mount it")
            }
            Self::Broken(how) => format!("the shared directory {directory} {how}"),
        }
    }
}

/// The mount points in a table such as /etc/fstab, except those marked `noauto`.
fn mount_points(table: &str) -> Vec<PathBuf> {
    let mut points = Vec::new();
    for line in table.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if let [source, point, _, options, ..] = fields[..]
            && !source.starts_with('#')
            && options.split(',').all(|option| option != "noauto")
        {
            points.push(PathBuf::from(point.replace("\\040", " ")));
        }
    }
    points
}

/// A mount point at or above the directory that should have been mounted at boot, and is not.
fn unmounted(directory: &Path, fstab: &str, mounts: &str) -> Option<PathBuf> {
    let mounted = mount_points(mounts);
    mount_points(fstab).into_iter().find(|point| {
        point.parent().is_some() && directory.starts_with(point) && !mounted.contains(point)
    })
}

/// Whether the innermost mount around a directory is an automounter's.
fn is_automounted(directory: &Path, mounts: &str) -> bool {
    let entries = mounts.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, point, kind, ..] if directory.starts_with(point) => {
            Some((point.len(), kind == "autofs"))
        }
        _ => None,
    });
    entries.max_by_key(|(depth, _)| *depth).is_some_and(|(_, is_autofs)| is_autofs)
}

/// This blocks, perhaps for ever. `statvfs` wakes an automounter, and is never answered from a cache.
fn examine(directory: &Path) -> Result<(), MountProblem> {
    let answer = statvfs(directory);
    let table = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let mounts = table("/proc/self/mounts");
    // The kernel lists a mount point that fstab names through a link under its real path.
    let is_through_link = |point: &Path| point.canonicalize().is_ok_and(|real| real != point);
    if let Some(point) = unmounted(directory, &table("/etc/fstab"), &mounts)
        && !is_through_link(&point)
    {
        let how = format!("is missing: /etc/fstab has {}, which is not mounted", point.display());
        return Err(MountProblem::Broken(how));
    }
    match answer {
        // A server that squashes root may deny the agent access, which still shows that it answers.
        Ok(_) | Err(Errno::EACCES | Errno::EPERM) => Ok(()),
        Err(Errno::ENOENT) if is_automounted(directory, &mounts) => {
            Err(MountProblem::NotAutomounted)
        }
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Err(MountProblem::Absent),
        Err(error) => Err(MountProblem::Broken(format!("has failed: {}", io::Error::from(error)))),
    }
}

/// A thread that is examining one directory.
#[derive(Clone)]
struct PendingCheck {
    began: Instant,
    result: watch::Receiver<Option<Result<(), MountProblem>>>,
}

impl PendingCheck {
    fn start(directory: PathBuf) -> Self {
        let (sender, result) = watch::channel(None);
        let for_thread = sender.clone();
        let spawned =
            std::thread::Builder::new().spawn(move || for_thread.send(Some(examine(&directory))));
        if let Err(error) = spawned {
            sender.send_replace(Some(Err(MountProblem::Broken(format!(
                "cannot be checked: {error}"
            )))));
        }
        Self { began: Instant::now(), result }
    }
}

/// Checks directories, with at most one thread for each.
pub struct MountChecker {
    timeout: Seconds,
    pending: Mutex<BTreeMap<PathBuf, PendingCheck>>,
}

impl MountChecker {
    pub fn new(timeout: Seconds) -> Self {
        Self { timeout, pending: Mutex::default() }
    }

    /// If an earlier check of the directory has not ended, this waits for that one.
    pub async fn check(&self, directory: &Path) -> Result<(), MountProblem> {
        let mut check = {
            let mut pending = lock(&self.pending);
            pending.retain(|_, check| check.result.borrow().is_none());
            let start = || PendingCheck::start(directory.to_owned());
            pending.entry(directory.to_owned()).or_insert_with(start).clone()
        };
        let deadline = check.began + self.timeout.duration();
        if let Ok(Ok(answer)) = timeout_at(deadline, check.result.wait_for(Option::is_some)).await
            && let Some(result) = answer.clone()
        {
            return result;
        }
        Err(MountProblem::Broken(format!("has not answered for {}", self.timeout)))
    }
}

/// A user's home that is broken on this node. It keeps only that user's jobs away.
#[derive(Clone)]
pub struct FailedHome {
    directory: PathBuf,
    pub detail: String,
}

/// Tracks which of the directories that jobs use are broken.
pub struct Disks {
    checker: MountChecker,
    /// The cluster's shared directories.
    shared: watch::Receiver<Vec<PathBuf>>,
    /// The directories that this node is meant to lack.
    not_mounted: Vec<PathBuf>,
    inventory: InventoryWatch,
    failed_homes: watch::Sender<BTreeMap<UserName, FailedHome>>,
    fault: watch::Sender<Option<String>>,
}

impl Disks {
    pub fn new(
        checker: MountChecker,
        shared: watch::Receiver<Vec<PathBuf>>,
        not_mounted: Vec<PathBuf>,
        inventory: InventoryWatch,
    ) -> Self {
        Self {
            checker,
            shared,
            not_mounted,
            inventory,
            failed_homes: watch::Sender::default(),
            fault: watch::Sender::default(),
        }
    }

    pub fn failed_homes(&self) -> watch::Receiver<BTreeMap<UserName, FailedHome>> {
        self.failed_homes.subscribe()
    }

    /// What is wrong with a shared directory, if anything is.
    pub fn fault(&self) -> watch::Receiver<Option<String>> {
        self.fault.subscribe()
    }

    /// Checks the shared directories at intervals, and each failed home until it works again.
    pub async fn watch(&self, interval: Seconds) -> anyhow::Result<()> {
        loop {
            let (fault, ()) = tokio::join!(self.check_shared(), self.forget_repaired_homes());
            if send_if_changed(&self.fault, fault.err()) {
                self.inventory.recheck.fire();
            }
            sleep(interval.duration()).await;
        }
    }

    /// Checks the directories that a task is about to use.
    pub async fn require(&self, launch: &Launch) -> Result<(), Failure> {
        // Every job may use a shared directory, so a problem with one is the node's fault.
        self.check_shared().await.map_err(Failure::Node)?;
        self.require_home(launch).await
    }

    async fn check(&self, directory: &Path) -> Result<(), MountProblem> {
        if self.not_mounted.iter().any(|lacking| lacking == directory) {
            return Ok(());
        }
        self.checker.check(directory).await
    }

    /// The error describes the first shared directory that has a problem.
    async fn check_shared(&self) -> Result<(), String> {
        let directories = self.shared.borrow().clone();
        let results = join_all(directories.iter().map(|directory| self.check(directory))).await;
        for (directory, result) in directories.iter().zip(results) {
            result.map_err(|problem| problem.describe_shared(directory))?;
        }
        Ok(())
    }

    /// A job can do without a home that the node simply lacks, unless the job works there.
    async fn require_home(&self, launch: &Launch) -> Result<(), Failure> {
        let Some(home) = launch.user.home.as_ref().filter(|home| launch.allowed.allows(home))
        else {
            return Ok(());
        };
        let role = &launch.role;
        let mut needed = role.workdir.iter().chain(role.mounts.iter().map(|mount| &mount.source));
        match self.check(home).await {
            Err(MountProblem::Broken(how)) => {
                let detail = format!("the home directory {} {how}", home.display());
                let detail = excerpt(&detail, DETAIL_CHARACTERS / 2);
                let user = &launch.user.name;
                let failed = FailedHome { directory: home.clone(), detail: detail.clone() };
                self.failed_homes.send_modify(|homes| {
                    if homes.len() < MAX_FAILED_HOMES {
                        homes.insert(user.clone(), failed);
                    }
                });
                let shown =
                    self.inventory.wait_until_shown(|shown| shown.failed_homes.contains_key(user));
                Err(Failure::Retry(detail, shown.await))
            }
            Err(MountProblem::NotAutomounted) if needed.any(|path| path.starts_with(home)) => {
                let detail = format!("autofs cannot mount the home directory {}", home.display());
                Err(Failure::Retry(detail, NextTry::Later))
            }
            _ => Ok(()),
        }
    }

    async fn forget_repaired_homes(&self) {
        let homes = self.failed_homes.borrow().clone();
        join_all(homes.iter().map(|(user, home)| self.forget_if_repaired(user, home))).await;
    }

    async fn forget_if_repaired(&self, user: &UserName, home: &FailedHome) {
        if !matches!(self.check(&home.directory).await, Err(MountProblem::Broken(_))) {
            self.failed_homes.send_if_modified(|homes| homes.remove(user).is_some());
            self.inventory.recheck.fire();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_directory_that_autofs_has_yet_to_mount_is_its_to_bring() {
        let mounts = "/dev/a / ext4 rw 0 0\nauto /home autofs rw 0 0\nauto /data autofs rw 0 0\ns:/d /data nfs rw 0 0\n";
        assert_eq!(
            ["/home/ann", "/data/set", "/homes/bo"]
                .map(|directory| is_automounted(directory.as_ref(), mounts)),
            [true, false, false]
        );
    }

    #[test]
    fn an_empty_mount_point_is_a_missing_mount() {
        let fstab = "# s:/old /old nfs defaults\nUUID=1 / ext4 defaults 0 1\ns:/d\t/my\\040data/ nfs rw 0 0\n\
                     s:/h /home nfs rw 0 0\ns:/u /usb vfat rw,noauto 0 0\n";
        let mounts = "s:/h /home nfs4 rw 0 0\n";
        for (directory, point) in [
            ("/my data/sets", Some("/my data")),
            ("/home/ann", None),
            ("/old", None),
            ("/usb", None),
        ] {
            assert_eq!(
                unmounted(directory.as_ref(), fstab, mounts),
                point.map(PathBuf::from),
                "{directory}"
            );
        }
    }
}
