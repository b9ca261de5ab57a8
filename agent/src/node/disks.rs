//! Whether the shared directories are there, and answer. A mount that hangs holds one thread of its own,
//! and nothing else.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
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

use crate::{Node, failure::Failure};

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Trouble {
    /// There is no such directory, and nothing says that there should be.
    Absent,
    /// There is no such directory, where an automounter would bring it.
    NotAutomounted,
    Broken(String),
}

#[derive(Clone)]
struct FailedHome {
    folder: PathBuf,
    detail: String,
}

/// Bounds the node's inventory, which is journalled.
const MAX_FAILED_HOMES: usize = 128;

type Answer = watch::Receiver<Option<Option<Trouble>>>;

#[derive(Default)]
pub(crate) struct Disks {
    /// Each with when it was asked for.
    looks: Mutex<BTreeMap<PathBuf, (Instant, Answer)>>,
    pub shared: watch::Sender<Vec<PathBuf>>,
    /// They keep only their own users' jobs away, and are watched until they work again.
    failed_homes: watch::Sender<BTreeMap<UserName, FailedHome>>,
    pub fault: watch::Sender<Option<String>>,
}

/// A mount point at or above the directory that should have been mounted at boot.
fn unmounted(directory: &Path, fstab: &str, mounts: &str) -> Option<PathBuf> {
    let points = |table: &str| {
        let lines = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let entries = lines.filter(|fields| fields.len() > 3 && !fields[0].starts_with('#'));
        let entries =
            entries.filter(|fields| fields[3].split(',').all(|option| option != "noauto"));
        entries.map(|fields| PathBuf::from(fields[1].replace("\\040", " "))).collect::<Vec<_>>()
    };
    let mounted = points(mounts);
    points(fstab).into_iter().find(|point| {
        point.parent().is_some() && directory.starts_with(point) && !mounted.contains(point)
    })
}

fn is_automounted(directory: &Path, mounts: &str) -> bool {
    let entries = mounts.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, point, kind, ..] if directory.starts_with(point) => {
            Some((point.len(), kind == "autofs"))
        }
        _ => None,
    });
    entries.max_by_key(|(depth, _)| *depth).is_some_and(|(_, is_autofs)| is_autofs)
}

/// This blocks, perhaps for ever. It wakes an automounter, and no cache answers for the server.
fn look_at(directory: &Path) -> Option<Trouble> {
    let answer = statvfs(directory);
    let table = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let is_reached_by_a_link =
        |point: &PathBuf| point.canonicalize().is_ok_and(|real| real != *point);
    if let Some(point) = unmounted(directory, &table("/etc/fstab"), &table("/proc/self/mounts"))
        .filter(|it| !is_reached_by_a_link(it))
    {
        return Some(Trouble::Broken(format!(
            "is missing: /etc/fstab has {}, which is not mounted",
            point.display()
        )));
    }
    match answer {
        // Root is a stranger to a server that squashes it.
        Ok(_) | Err(Errno::EACCES | Errno::EPERM) => None,
        Err(Errno::ENOENT) if is_automounted(directory, &table("/proc/self/mounts")) => {
            Some(Trouble::NotAutomounted)
        }
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Some(Trouble::Absent),
        Err(error) => Some(Trouble::Broken(format!("has failed: {}", io::Error::from(error)))),
    }
}

impl Disks {
    pub fn failed_homes(&self) -> BTreeMap<UserName, String> {
        let homes = self.failed_homes.borrow();
        homes.iter().map(|(user, home)| (user.clone(), home.detail.clone())).collect()
    }

    pub async fn look(&self, directory: &Path, deadline: Seconds) -> Option<Trouble> {
        let (since, mut answer) = {
            let mut looks = lock(&self.looks);
            looks.retain(|_, (_, answer)| answer.borrow().is_none());
            let start = || {
                let (sender, answer) = watch::channel(None);
                let directory = directory.to_owned();
                let for_thread = sender.clone();
                if let Err(error) = std::thread::Builder::new()
                    .spawn(move || for_thread.send(Some(look_at(&directory))))
                {
                    sender.send_replace(Some(Some(Trouble::Broken(format!(
                        "cannot be checked: {error}"
                    )))));
                }
                (Instant::now(), answer)
            };
            looks.entry(directory.to_owned()).or_insert_with(start).clone()
        };
        match timeout_at(since + deadline.duration(), answer.wait_for(Option::is_some)).await {
            Ok(Ok(found)) => found.clone().flatten(),
            _ => Some(Trouble::Broken(format!("has not answered for {deadline}"))),
        }
    }
}

pub(crate) fn describe(directory: &Path, trouble: &Trouble) -> String {
    match trouble {
        Trouble::Absent => format!("the shared folder {} is missing", directory.display()),
        Trouble::NotAutomounted => {
            format!("the shared folder {} is missing: autofs cannot mount it", directory.display())
        }
        Trouble::Broken(how) => format!("the shared folder {} {how}", directory.display()),
    }
}

async fn look_unless_lacking(node: &Node, directory: &Path) -> Option<Trouble> {
    if node.config.not_mounted.iter().any(|lacking| lacking == directory) {
        return None;
    }
    node.disks.look(directory, node.config.limits.mount_deadline).await
}

/// Every job may use a shared directory, so trouble with one is the node's.
async fn fault_of_shared_directories(node: &Node) -> Option<String> {
    let directories = node.disks.shared.borrow().clone();
    let look = async |directory: &PathBuf| {
        Some(describe(directory, &look_unless_lacking(node, directory).await?))
    };
    join_all(directories.iter().map(look)).await.into_iter().flatten().next()
}

/// A job can do without a home that the node just does not have, unless it works there.
async fn require_home(node: &Node, launch: &Launch) -> Result<(), Failure> {
    let Some(home) = launch.user.home.as_ref().filter(|home| launch.allowed.allows(home)) else {
        return Ok(());
    };
    let role = &launch.role;
    let mut needed = role.workdir.iter().chain(role.mounts.iter().map(|mount| &mount.source));
    match look_unless_lacking(node, home).await {
        Some(Trouble::Broken(how)) => {
            let detail = excerpt(
                &format!("the home folder {} {how}", home.display()),
                DETAIL_CHARACTERS / 2,
            );
            let user = &launch.user.name;
            node.disks.failed_homes.send_modify(|homes| {
                if homes.len() < MAX_FAILED_HOMES {
                    homes.insert(
                        user.clone(),
                        FailedHome { folder: home.clone(), detail: detail.clone() },
                    );
                }
            });
            let next_try =
                node.announce(|inventory| inventory.failed_homes.contains_key(user)).await;
            Err(Failure::Retry(detail, next_try))
        }
        Some(Trouble::NotAutomounted) if needed.any(|path| path.starts_with(home)) => {
            let detail = format!("autofs cannot mount the home folder {}", home.display());
            Err(Failure::Retry(detail, NextTry::Later))
        }
        _ => Ok(()),
    }
}

pub(crate) async fn require(node: &Node, launch: &Launch) -> Result<(), Failure> {
    match fault_of_shared_directories(node).await {
        Some(fault) => Err(Failure::Node(fault)),
        None => require_home(node, launch).await,
    }
}

async fn forget_mended_homes(node: &Node) {
    let homes = node.disks.failed_homes.borrow().clone();
    let look = async |(user, home): (&UserName, &FailedHome)| {
        if !matches!(look_unless_lacking(node, &home.folder).await, Some(Trouble::Broken(_))) {
            node.disks.failed_homes.send_modify(|homes| drop(homes.remove(user)));
            node.recheck.notify_one();
        }
    };
    join_all(homes.iter().map(look)).await;
}

pub(crate) async fn watch(node: &Arc<Node>) -> anyhow::Result<()> {
    let disks = &node.disks;
    disks.shared.send_replace(
        node.credential.borrow().welcome.iter().flat_map(|it| it.shared.clone()).collect(),
    );
    loop {
        let (fault, ()) =
            tokio::join!(fault_of_shared_directories(node), forget_mended_homes(node));
        if disks.fault.send_replace(fault.clone()) != fault {
            node.recheck.notify_one();
        }
        sleep(node.config.limits.heartbeat_every.duration()).await;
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
