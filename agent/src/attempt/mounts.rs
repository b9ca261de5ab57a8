//! Decides which of the node's directories a container sees. Everything here blocks.
//!
//! The runtime resolves each path again, as root, when the container starts. So it is only ever given
//! paths that no user can change: the roots of the allow-list, and [`pins`].

use std::{
    fs, io,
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
    failure::Failure,
    runtime::Mount,
    state_dir::pins,
    user::{Account, AllowedPaths, OpenPath, open_handle},
};

const APPTAINER_DIRECTORIES: [&str; 2] = ["/var/lib/apptainer", "/var/lib/singularity"];

/// One of the node's files or directories, mounted in a container.
pub struct Bind {
    /// The path that the runtime is given.
    source: PathBuf,
    pub target: PathBuf,
    read_only: bool,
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
            read_only: true,
            propagates: false,
            real: directory,
        }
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
        pin_directory: &Path,
    ) -> Result<Self, Failure> {
        let allowed = AllowedPaths::new(&launch.allowed, hidden, account);
        let mut plan = Self { binds: Vec::new(), masks: Vec::new() };
        if launch.role.image.is_none() {
            plan.add_node_directories(&allowed, account, pin_directory)?;
            if launch.has_workspace() {
                plan.binds.retain(|bind| !bind.target.starts_with(WORKSPACE));
            }
        }
        for (number, mount) in job_mounts(launch, account)?.into_iter().enumerate() {
            plan.add_job_mount(mount, &allowed, account, pin_directory.join(number.to_string()))?;
        }
        plan.add_masks(&allowed.hidden);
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

    /// Where a path in the container really is, if it is in one of the node's directories.
    pub fn on_node(&self, path: &Path) -> Option<PathBuf> {
        let enclosing = self.binds.iter().filter(|bind| path.starts_with(&bind.target));
        let innermost = enclosing.max_by_key(|bind| bind.target.as_os_str().len())?;
        let rest = path.strip_prefix(&innermost.target).ok()?;
        Some(innermost.real.components().chain(rest.components()).collect())
    }

    pub fn to_mounts(&self) -> impl Iterator<Item = Mount> {
        let binds = self.binds.iter().map(|bind| Mount::Bind {
            source: bind.source.clone(),
            target: bind.target.clone(),
            read_only: bind.read_only,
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

    /// Adds what a job without an image sees: the system's directories, and the allow-list's roots.
    fn add_node_directories(
        &mut self,
        allowed: &AllowedPaths,
        account: &Account<'_>,
        pin_directory: &Path,
    ) -> io::Result<()> {
        // The node image repeats those system directories that are links, such as /bin.
        let system =
            SYSTEM.iter().map(PathBuf::from).filter(|path| path.is_dir() && !path.is_symlink());
        self.binds.extend(system.map(Bind::read_only_in_place));

        let mount_table = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
        for root in &allowed.roots {
            let mut bind = Bind {
                source: root.real.clone(),
                target: root.path.clone(),
                read_only: false,
                propagates: propagates(&mount_table, &root.real),
                real: root.real.clone(),
            };
            // If root cannot reach the directory by its path, the runtime cannot either.
            if root.real.metadata().is_err() {
                let opened = allowed.open(account, &root.path)??;
                bind.source = pin_directory.join(format!("root-{}", self.binds.len()));
                bind.propagates = false;
                pins::create(&opened.handle, &bind.source)?;
            }
            self.binds.push(bind);
        }
        Ok(())
    }

    fn add_job_mount(
        &mut self,
        mount: JobMount,
        allowed: &AllowedPaths,
        account: &Account<'_>,
        pin: PathBuf,
    ) -> Result<(), Failure> {
        let cannot_mount = |cause: String| {
            Failure::Job(format!("cannot mount {}: {cause}", mount.source.display()))
        };
        let opened = allowed.open(account, &mount.source)?;
        let OpenPath { handle, real } = opened.map_err(|error| cannot_mount(error.to_string()))?;
        // The runtime would make a missing target itself, as root, in the node's directory.
        if let Some(target_on_node) = self.on_node(&mount.target)
            && let Err(error) = account.run(|| open_handle(&target_on_node))?
        {
            let target = mount.target.display();
            return Err(cannot_mount(format!(
                "{target} is in a node's directory, so it must exist: {error}"
            )));
        }
        // Whoever runs the agent can use the runtime directly anyway, so their paths need no pin.
        let source = if account.runs_the_agent() {
            real.clone()
        } else {
            pins::create(&handle, &pin)?;
            pin
        };
        let JobMount { target, read_only, .. } = mount;
        self.binds.retain(|bind| bind.target != target);
        self.binds.push(Bind { source, target, read_only, propagates: false, real });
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

/// Whether later mounts under a directory can propagate. A runtime refuses to try on a private mount.
fn propagates(mount_table: &str, directory: &Path) -> bool {
    let mounts = mount_table.lines().filter_map(|line| {
        let mut fields = line.split(" - ").next()?.split(' ');
        let point = fields.nth(4)?.replace("\\040", " ");
        let shared = fields.any(|tag| tag.starts_with("shared:") || tag.starts_with("master:"));
        directory.starts_with(&point).then_some((point.len(), shared))
    });
    mounts.max_by_key(|(depth, _)| *depth).is_some_and(|(_, shared)| shared)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_decides_propagation() {
        let table = "25 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
                     31 25 0:9 / /my\\040data rw - nfs4 shared:/export rw\n\
                     32 25 0:8 / /home rw master:4 - autofs auto.home rw\n";
        for (directory, expected) in [("/srv", true), ("/my data/sets", false), ("/home/u", true)] {
            assert_eq!(propagates(table, Path::new(directory)), expected, "{directory}");
        }
    }
}
