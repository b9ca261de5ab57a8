//! Decides which of the node's directories a container sees. Everything here blocks.
//!
//! The runtime resolves each path again, as root, when the container starts. So it is only ever given
//! paths that no user can change: the roots of the allow-list, and [`Pins`].
//!
//! Before Docker 25, the runtime makes only the top of a bind mount read-only, and not the mounts below
//! it. So it gets a pin that is read-only throughout or, where that is not possible, one read-only bind
//! for each mount.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use remuda_common::{
    job::{
        directories::{AllowList, SYSTEM},
        files::WORKSPACE,
        spec::Mount as JobMount,
    },
    protocol::agent::Launch,
};

use crate::{
    base::mount_table::{MountEntry, MountTable},
    failure::Failure,
    runtime::{Mount, pins::Pins},
    user::{Account, AllowedPaths, OpenPath, open_handle, path_of},
};

const APPTAINER_DIRECTORIES: [&str; 2] = ["/var/lib/apptainer", "/var/lib/singularity"];

/// Files that every container has its own copy of, even if the node has something mounted on them.
const CONTAINER_FILES: [&str; 5] =
    ["/etc/group", "/etc/hostname", "/etc/hosts", "/etc/passwd", "/etc/resolv.conf"];

/// How much of a bind is read-only.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReadOnly {
    No,
    /// The mounts below it need binds of their own.
    AtTheTop,
    Throughout,
}

/// One of the node's files or directories, mounted in a container.
pub struct Bind {
    /// The path that the runtime is given.
    source: PathBuf,
    pub target: PathBuf,
    read_only: ReadOnly,
    /// Later mounts on the node, such as those of autofs, appear in the container too.
    propagates: bool,
    /// The path on the node with its links resolved. It differs from `source` if that is a pin.
    real: PathBuf,
}

impl Bind {
    fn read_only_in_place(directory: PathBuf) -> Self {
        Self {
            source: directory.clone(),
            target: directory.clone(),
            read_only: ReadOnly::AtTheTop,
            propagates: false,
            real: directory,
        }
    }
}

/// What it takes to turn the node's paths into binds for one attempt.
struct Binder<'a> {
    account: &'a Account<'a>,
    allowed: AllowedPaths,
    pins: &'a Pins,
    init: &'a Path,
    mount_table: MountTable,
}

impl Binder<'_> {
    /// A bind of something that has been opened, which stays the same whatever happens to its path.
    fn bind(&self, opened: OpenPath, target: PathBuf, is_read_only: bool) -> io::Result<Bind> {
        let OpenPath { handle, real } = opened;
        let read_only = if is_read_only { ReadOnly::AtTheTop } else { ReadOnly::No };
        let in_place = Bind { source: real.clone(), target, read_only, propagates: false, real };
        // Whoever runs the agent can use the runtime directly anyway, so their paths need no pin.
        if self.account.runs_the_agent() {
            return Ok(in_place);
        }
        if is_read_only && let Some(source) = self.pins.add_read_only(&handle, self.init)? {
            return Ok(Bind { source, read_only: ReadOnly::Throughout, ..in_place });
        }
        Ok(Bind { source: self.pins.add(&handle)?, ..in_place })
    }

    fn writable_mounts_below<'b>(
        &'b self,
        directory: &'b Path,
    ) -> impl Iterator<Item = &'b MountEntry> {
        self.mount_table.below(directory).filter(|mount| {
            let is_covered = self.allowed.is_hidden(&mount.point)
                || CONTAINER_FILES.iter().any(|file| mount.point == Path::new(file));
            mount.is_writable && !is_covered
        })
    }

    /// Opens a mount point as the user. Returns `None` if the user cannot reach it, or if a link now
    /// stands in its path. Then the job cannot reach it by that path either.
    fn open_mount_point(&self, point: &Path) -> io::Result<Option<OpenPath>> {
        // Anyone can open another user's FUSE mount, but only its owner can go further.
        let open = || -> io::Result<File> {
            let handle = open_handle(point)?;
            handle.metadata()?;
            Ok(handle)
        };
        let Ok(handle) = self.account.run(open)? else { return Ok(None) };
        let real = fs::read_link(path_of(&handle))?;
        Ok((real == point).then_some(OpenPath { handle, real }))
    }
}

/// A path in the container that is covered, because a hidden path of the node would show there.
struct Mask {
    target: PathBuf,
    is_directory: bool,
}

/// What a container sees of the node's file system.
pub struct MountPlan {
    pub binds: Vec<Bind>,
    masks: Vec<Mask>,
}

impl MountPlan {
    pub fn build(
        launch: &Launch,
        account: &Account<'_>,
        hidden: &[PathBuf],
        pins: &Pins,
        init: &Path,
    ) -> Result<Self, Failure> {
        let allowed = AllowedPaths::new(&launch.allowed, hidden, account);
        let binder = Binder { account, allowed, pins, init, mount_table: MountTable::read()? };
        let mut plan = Self { binds: Vec::new(), masks: Vec::new() };
        if launch.role.image.is_none() {
            plan.add_system_directories(&binder)?;
            plan.add_allowed_roots(&binder)?;
            if launch.has_workspace() {
                plan.binds.retain(|bind| !bind.target.starts_with(WORKSPACE));
            }
        }
        for mount in job_mounts(launch, account)? {
            plan.add_job_mount(mount, &binder)?;
        }
        plan.add_read_only_sub_mounts(&binder)?;
        plan.add_masks(&binder.allowed.hidden);
        Ok(plan)
    }

    /// Apptainer builds its containers on an empty directory of its own under /var.
    pub fn add_apptainer_directories(&mut self) {
        for directory in APPTAINER_DIRECTORIES.map(PathBuf::from) {
            if directory.is_dir() && self.on_node(&directory).is_none() {
                self.binds.push(Bind::read_only_in_place(directory));
            }
        }
    }

    /// The bind that a path in the container is in.
    fn innermost(&self, path: &Path) -> Option<&Bind> {
        let enclosing = self.binds.iter().filter(|bind| path.starts_with(&bind.target));
        enclosing.max_by_key(|bind| bind.target.as_os_str().len())
    }

    /// Where a path in the container really is, if it is in one of the node's directories.
    pub fn on_node(&self, path: &Path) -> Option<PathBuf> {
        let innermost = self.innermost(path)?;
        let rest = path.strip_prefix(&innermost.target).ok()?;
        Some(innermost.real.components().chain(rest.components()).collect())
    }

    pub fn to_mounts(&self) -> impl Iterator<Item = Mount> {
        let binds = self.binds.iter().map(|bind| Mount::Bind {
            source: bind.source.clone(),
            target: bind.target.clone(),
            read_only: bind.read_only != ReadOnly::No,
            propagates: bind.propagates,
        });
        let masks = self.masks.iter().map(|mask| {
            if mask.is_directory {
                Mount::EmptyDirectory { target: mask.target.clone() }
            } else {
                Mount::read_only("/dev/null", &mask.target)
            }
        });
        binds.chain(masks)
    }

    /// Adds the node's software, for a job without an image.
    fn add_system_directories(&mut self, binder: &Binder<'_>) -> io::Result<()> {
        // The node image repeats those system directories that are links, such as /bin.
        let system =
            SYSTEM.iter().map(PathBuf::from).filter(|path| path.is_dir() && !path.is_symlink());
        for directory in system {
            if binder.writable_mounts_below(&directory).next().is_none() {
                self.binds.push(Bind::read_only_in_place(directory));
                continue;
            }
            let opened = OpenPath { handle: open_handle(&directory)?, real: directory.clone() };
            self.binds.push(binder.bind(opened, directory, true)?);
        }
        Ok(())
    }

    /// Adds the allow-list's roots, for a job without an image.
    fn add_allowed_roots(&mut self, binder: &Binder<'_>) -> io::Result<()> {
        for root in &binder.allowed.roots {
            let mut bind = Bind {
                source: root.real.clone(),
                target: root.path.clone(),
                read_only: ReadOnly::No,
                propagates: binder.mount_table.propagates(&root.real),
                real: root.real.clone(),
            };
            // If root cannot reach the directory by its path, the runtime cannot either.
            if root.real.metadata().is_err() {
                let opened = binder.allowed.open(binder.account, &root.path)??;
                bind.source = binder.pins.add(&opened.handle)?;
                bind.propagates = false;
            }
            self.binds.push(bind);
        }
        Ok(())
    }

    fn add_job_mount(&mut self, mount: JobMount, binder: &Binder<'_>) -> Result<(), Failure> {
        let account = binder.account;
        let cannot_mount = |cause: String| {
            Failure::Job(format!("cannot mount {}: {cause}", mount.source.display()))
        };
        let opened = binder.allowed.open(account, &mount.source)?;
        let opened = opened.map_err(|error| cannot_mount(error.to_string()))?;
        // The runtime would make a missing target itself, as root, in the node's directory.
        if let Some(target_on_node) = self.on_node(&mount.target)
            && let Err(error) = account.run(|| open_handle(&target_on_node))?
        {
            let target = mount.target.display();
            return Err(cannot_mount(format!(
                "{target} is in a node's directory, so it must exist: {error}"
            )));
        }
        self.binds.retain(|bind| bind.target != mount.target);
        self.binds.push(binder.bind(opened, mount.target, mount.read_only)?);
        Ok(())
    }

    /// Gives a read-only bind to each writable mount that shows inside a bind whose top alone is read-only.
    fn add_read_only_sub_mounts(&mut self, binder: &Binder<'_>) -> io::Result<()> {
        let mut sub_mounts = Vec::new();
        for bind in self.binds.iter().filter(|bind| bind.read_only == ReadOnly::AtTheTop) {
            // Opening an automounter's own mount would set it off, and nothing can be written to it.
            let writable =
                binder.writable_mounts_below(&bind.real).filter(|mount| !mount.is_autofs);
            let points: BTreeSet<_> = writable.map(|mount| &mount.point).collect();
            for point in points {
                let Ok(rest) = point.strip_prefix(&bind.real) else { continue };
                let target = bind.target.join(rest);
                let is_visible =
                    self.innermost(&target).is_some_and(|top| top.target == bind.target);
                if is_visible && let Some(opened) = binder.open_mount_point(point)? {
                    sub_mounts.push(binder.bind(opened, target, true)?);
                }
            }
        }
        self.binds.extend(sub_mounts);
        Ok(())
    }

    fn add_masks(&mut self, hidden: &[PathBuf]) {
        // An allow-list keeps only the outermost of nested paths.
        for path in AllowList::new(hidden.iter().cloned()).roots() {
            for bind in &self.binds {
                let Ok(rest) = path.strip_prefix(&bind.real) else { continue };
                let target = bind.target.join(rest);
                let is_visible = self.on_node(&target).as_ref() == Some(path);
                if is_visible && self.masks.iter().all(|mask| mask.target != target) {
                    self.masks.push(Mask { target, is_directory: path.is_dir() });
                }
            }
        }
    }
}

/// The job's own mounts, outermost first. A job with an image sees none of the allow-list's roots, so it
/// also gets its working directory, and the directories of its output files and its checkpoint.
fn job_mounts(launch: &Launch, account: &Account<'_>) -> Result<Vec<JobMount>, Failure> {
    let mut mounts = launch.role.mounts.clone();
    let implied =
        if launch.role.image.is_some() { implied_directories(launch) } else { Vec::new() };
    for directory in implied {
        let is_mounted = mounts.iter().any(|mount| directory.starts_with(&mount.target))
            || (launch.has_workspace() && directory.starts_with(WORKSPACE));
        if is_mounted || !launch.allowed.allows(&directory) {
            continue;
        }
        if launch.role.workdir.as_ref() != Some(&directory) {
            let made = account.make_directories(&directory, launch.process.umask)?;
            made.map_err(|error| {
                Failure::Job(format!("cannot make {}: {error}", directory.display()))
            })?;
        }
        mounts.push(JobMount { source: directory.clone(), target: directory, read_only: false });
    }
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(mounts)
}

fn implied_directories(launch: &Launch) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    directories.extend(launch.role.workdir.clone());
    if let Some(output) = &launch.output {
        let files = [&output.path].into_iter().chain(&output.errors);
        directories.extend(files.filter_map(|file| file.parent()).map(Path::to_owned));
    }
    directories.extend(launch.checkpoint());
    directories
}
