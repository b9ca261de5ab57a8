//! Whether the shared folders are there, and answer. A mount that hangs holds one thread of its own,
//! and nothing else.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use futures_util::future::join_all;
use nix::{errno::Errno, sys::statvfs::statvfs};
use remuda_common::{control::Launch, units::Span};
use remuda_link::lock;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::{Node, failure::Failure};

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Trouble {
    /// There is no such folder, and nothing says that there should be.
    Absent,
    /// There is no such folder, where an automounter would bring it.
    NotAutomounted,
    Broken(String),
}

type Answer = watch::Receiver<Option<Option<Trouble>>>;

#[derive(Default)]
pub(crate) struct Disks {
    /// Each with when it was asked for.
    looks: Mutex<BTreeMap<PathBuf, (Instant, Answer)>>,
    pub shared: watch::Sender<Vec<PathBuf>>,
    /// Homes that have failed a start. They are watched until they are well.
    suspects: watch::Sender<BTreeSet<PathBuf>>,
    pub fault: watch::Sender<Option<String>>,
}

/// A mount point at or above the folder that should have been mounted at boot.
fn unmounted(folder: &Path, fstab: &str, mounts: &str) -> Option<PathBuf> {
    let points = |table: &str| {
        let lines = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let entries = lines.filter(|fields| fields.len() > 3 && !fields[0].starts_with('#'));
        let entries =
            entries.filter(|fields| fields[3].split(',').all(|option| option != "noauto"));
        Vec::from_iter(entries.map(|fields| PathBuf::from(fields[1].replace("\\040", " "))))
    };
    let mounted = points(mounts);
    points(fstab).into_iter().find(|point| {
        point.parent().is_some() && folder.starts_with(point) && !mounted.contains(point)
    })
}

fn is_automounted(folder: &Path, mounts: &str) -> bool {
    let entries = mounts.lines().filter_map(|line| match Vec::from_iter(line.split(' '))[..] {
        [_, point, kind, ..] if folder.starts_with(point) => Some((point.len(), kind == "autofs")),
        _ => None,
    });
    entries.max_by_key(|(depth, _)| *depth).is_some_and(|(_, is_autofs)| is_autofs)
}

/// This blocks, perhaps for ever. It wakes an automounter, and no cache answers for the server.
fn look_at(folder: &Path) -> Option<Trouble> {
    let answer = statvfs(folder);
    let table = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let is_reached_by_a_link =
        |point: &PathBuf| point.canonicalize().is_ok_and(|real| real != *point);
    if let Some(point) = unmounted(folder, &table("/etc/fstab"), &table("/proc/self/mounts"))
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
        Err(Errno::ENOENT) if is_automounted(folder, &table("/proc/self/mounts")) => {
            Some(Trouble::NotAutomounted)
        }
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Some(Trouble::Absent),
        Err(error) => Some(Trouble::Broken(format!("has failed: {}", io::Error::from(error)))),
    }
}

impl Disks {
    pub async fn look(&self, folder: &Path, deadline: Span) -> Option<Trouble> {
        let (since, mut answer) = {
            let mut looks = lock(&self.looks);
            looks.retain(|_, (_, answer)| answer.borrow().is_none());
            let start = || {
                let ((sender, answer), folder) = (watch::channel(None), folder.to_owned());
                let for_thread = sender.clone();
                if let Err(error) = std::thread::Builder::new()
                    .spawn(move || for_thread.send(Some(look_at(&folder))))
                {
                    sender.send_replace(Some(Some(Trouble::Broken(format!(
                        "cannot be checked: {error}"
                    )))));
                }
                (Instant::now(), answer)
            };
            looks.entry(folder.to_owned()).or_insert_with(start).clone()
        };
        match timeout_at(since + deadline.duration(), answer.wait_for(Option::is_some)).await {
            Ok(Ok(found)) => found.clone().flatten(),
            _ => Some(Trouble::Broken(format!("has not answered for {deadline}"))),
        }
    }
}

pub(crate) fn describe(folder: &Path, trouble: &Trouble) -> String {
    match trouble {
        Trouble::Absent => format!("the shared folder {} is missing", folder.display()),
        Trouble::NotAutomounted => {
            format!("the shared folder {} is missing: autofs cannot mount it", folder.display())
        }
        Trouble::Broken(how) => format!("the shared folder {} {how}", folder.display()),
    }
}

/// A home that a node just does not have is no fault, or one user could close every node.
async fn fault_of(node: &Node, folder: &Path, is_needed: bool) -> Option<String> {
    let is_shared = node.disks.shared.borrow().iter().any(|shared| shared == folder);
    if node.config.not_mounted.iter().any(|lacking| lacking == folder) {
        return None;
    }
    let trouble = node.disks.look(folder, node.config.limits.mount_deadline).await;
    let is_broken = matches!(trouble, Some(Trouble::Broken(_)));
    node.disks.suspects.send_modify(|suspects| {
        suspects.remove(folder);
        suspects.extend((is_broken && !is_shared).then(|| folder.to_owned()));
    });
    let counts = |trouble: &Trouble| {
        is_shared || is_broken || (is_needed && *trouble == Trouble::NotAutomounted)
    };
    trouble.filter(counts).map(|trouble| describe(folder, &trouble))
}

async fn first_fault(node: &Node, folders: &[PathBuf], needed: &[&PathBuf]) -> Option<String> {
    let look = |folder| fault_of(node, folder, needed.iter().any(|path| path.starts_with(folder)));
    join_all(folders.iter().map(PathBuf::as_path).map(look)).await.into_iter().flatten().next()
}

pub(crate) async fn require(
    node: &Node,
    Launch { allowed, role, .. }: &Launch,
) -> Result<(), Failure> {
    let needed =
        Vec::from_iter(role.workdir.iter().chain(role.mounts.iter().map(|mount| &mount.source)));
    first_fault(node, allowed.roots(), &needed)
        .await
        .map_or(Ok(()), |fault| Err(Failure::Node(fault)))
}

pub(crate) async fn watch(node: &Arc<Node>) -> anyhow::Result<()> {
    let disks = &node.disks;
    disks.shared.send_replace(
        node.credential.borrow().welcome.iter().flat_map(|it| it.shared.clone()).collect(),
    );
    loop {
        let mut folders = disks.shared.borrow().clone();
        folders.extend(disks.suspects.borrow().clone());
        let fault = first_fault(node, &folders, &[]).await;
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
    fn only_a_folder_that_autofs_has_yet_to_mount_is_its_to_bring() {
        let mounts = "/dev/a / ext4 rw 0 0\nauto /home autofs rw 0 0\nauto /data autofs rw 0 0\ns:/d /data nfs rw 0 0\n";
        assert_eq!(
            ["/home/ann", "/data/set", "/homes/bo"]
                .map(|folder| is_automounted(folder.as_ref(), mounts)),
            [true, false, false]
        );
    }

    #[test]
    fn an_empty_mount_point_is_a_missing_mount() {
        let fstab = "# s:/old /old nfs defaults\nUUID=1 / ext4 defaults 0 1\ns:/d\t/my\\040data/ nfs rw 0 0\n\
                     s:/h /home nfs rw 0 0\ns:/u /usb vfat rw,noauto 0 0\n";
        let mounts = "s:/h /home nfs4 rw 0 0\n";
        for (folder, point) in [
            ("/my data/sets", Some("/my data")),
            ("/home/ann", None),
            ("/old", None),
            ("/usb", None),
        ] {
            assert_eq!(
                unmounted(folder.as_ref(), fstab, mounts),
                point.map(PathBuf::from),
                "{folder}"
            );
        }
    }
}
