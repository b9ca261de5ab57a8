//! Which of the node's directories a container sees. Everything here blocks.
//!
//! Docker resolves a path again, as root, when the container starts. So it is only ever handed
//! paths that no user can change: the allow-list's roots, and pins. A pin is a bind mount, in the
//! agent's own directory, of what the user could open.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::OFlag,
    mount::{MntFlags, MsFlags, mount, umount2},
};
use remuda_common::{
    job::{
        directories::{AllowList, SYSTEM},
        files::WORKSPACE,
        spec::Mount,
    },
    protocol::agent::Launch,
};

use crate::{failure::Failure, state_dir::if_present, user::account::Account};

const APPTAINER_DIRECTORIES: [&str; 2] = ["/var/lib/apptainer", "/var/lib/singularity"];

pub(crate) struct Bind {
    /// What Docker is handed.
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    /// Whether later mounts on the host, such as autofs makes, show through.
    pub follows_host: bool,
    /// Where it really is on the host.
    real: PathBuf,
}

/// A place in the container where one of remuda's own files would show.
pub(crate) struct Mask {
    pub target: PathBuf,
    pub is_directory: bool,
}

/// An allow-list, as this node has it.
pub(crate) struct Reachable {
    /// Each with where it really is.
    roots: Vec<(PathBuf, PathBuf)>,
    pub hidden: Vec<PathBuf>,
}

impl Reachable {
    pub fn new(allowed: &AllowList, hidden: &[PathBuf], account: &Account<'_>) -> Self {
        let mut this = Self {
            roots: Vec::new(),
            hidden: hidden.iter().filter_map(|path| path.canonicalize().ok()).collect(),
        };
        // A root that this node lacks is left out. A job that needs it is told so by its path.
        for root in allowed.roots() {
            // Where root is squashed, only the user may be able to get there.
            let handle = open_place(root).or_else(|_| account.act(|| open_place(root))?);
            let real = handle.and_then(|handle| fs::read_link(path_of(&handle))).ok();
            this.roots
                .extend(real.filter(|real| !this.hides(real)).map(|real| (root.clone(), real)));
        }
        this
    }

    fn hides(&self, path: &Path) -> bool {
        self.hidden.iter().any(|own| path.starts_with(own))
    }

    /// A handle on a place, and where that really is. The inner error is the job's own.
    pub fn open(
        &self,
        account: &Account<'_>,
        path: &Path,
    ) -> io::Result<io::Result<(File, PathBuf)>> {
        let handle = match account.act(|| open_place(path))? {
            Ok(handle) => handle,
            Err(error) => return Ok(Err(error)),
        };
        let real = fs::read_link(path_of(&handle))?;
        Ok(if self.roots.iter().any(|(_, root)| real.starts_with(root)) && !self.hides(&real) {
            Ok((handle, real))
        } else {
            Err(io::Error::other(format!("{} is not on the allow-list", real.display())))
        })
    }
}

pub(crate) struct View {
    pub binds: Vec<Bind>,
    pub masks: Vec<Mask>,
}

impl View {
    pub fn build(
        launch: &Launch,
        account: &Account<'_>,
        hidden: &[PathBuf],
        pins: &Path,
    ) -> Result<Self, Failure> {
        let reachable = Reachable::new(&launch.allowed, hidden, account);
        let mut view = Self { binds: Vec::new(), masks: Vec::new() };
        if launch.role.image.is_none() {
            view.add_node_directories(&reachable, account, pins)?;
            view.binds
                .retain(|bind| !(launch.has_workspace() && bind.target.starts_with(WORKSPACE)));
        }
        for (number, wanted) in wanted_mounts(launch, account)?.into_iter().enumerate() {
            let cannot = |why: &dyn std::fmt::Display| {
                Failure::Job(format!("cannot mount {}: {why}", wanted.source.display()))
            };
            let (handle, real) =
                reachable.open(account, &wanted.source)?.map_err(|error| cannot(&error))?;
            // Docker would make a missing target itself, as root, in the host's directory.
            if let Some(place) = view.on_host(&wanted.target)
                && let Err(error) = account.act(|| open_place(&place))?
            {
                let target = wanted.target.display();
                return Err(cannot(&format!(
                    "{target} is in a node's folder, so it must exist: {error}"
                )));
            }
            // Whoever runs the agent can use Docker anyway, so their paths need no pin.
            let source = if account.runs_the_agent() {
                real.clone()
            } else {
                pin(&handle, &pins.join(number.to_string()))?
            };
            let Mount { target, read_only, .. } = wanted;
            view.binds.retain(|bind| bind.target != target);
            view.binds.push(Bind { source, target, read_only, follows_host: false, real });
        }
        view.mask(&reachable.hidden);
        Ok(view)
    }

    /// Apptainer builds its containers on an empty directory of its own under /var.
    pub fn add_apptainer_directories(&mut self) {
        for directory in APPTAINER_DIRECTORIES.map(PathBuf::from) {
            if directory.is_dir() && self.on_host(&directory).is_none() {
                let bind = Bind {
                    source: directory.clone(),
                    target: directory.clone(),
                    read_only: true,
                    follows_host: false,
                    real: directory,
                };
                self.binds.push(bind);
            }
        }
    }

    fn add_node_directories(
        &mut self,
        reachable: &Reachable,
        account: &Account<'_>,
        pins: &Path,
    ) -> io::Result<()> {
        let mount_table = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
        // The node image repeats system directories that are links, such as /bin.
        let system = SYSTEM.iter().map(PathBuf::from).filter(|f| f.is_dir() && !f.is_symlink());
        let system = system.map(|directory| (directory.clone(), directory, true));
        let shared = reachable.roots.iter().map(|(root, real)| (root.clone(), real.clone(), false));
        for (target, real, read_only) in system.chain(shared) {
            let follows_host = !read_only && propagates(&mount_table, &real);
            // Docker could not get there by its path.
            let (source, follows_host) = if real.metadata().is_ok() {
                (real.clone(), follows_host)
            } else {
                let (handle, _) = reachable.open(account, &target)??;
                (pin(&handle, &pins.join(format!("root-{}", self.binds.len())))?, false)
            };
            self.binds.push(Bind { source, target, read_only, follows_host, real });
        }
        Ok(())
    }

    /// Where a path in the container really is, if it is in one of the node's directories.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let around =
            self.binds.iter().filter_map(|b| Some((b, path.strip_prefix(&b.target).ok()?)));
        let (bind, rest) = around.max_by_key(|(bind, _)| bind.target.as_os_str().len())?;
        Some(bind.real.components().chain(rest.components()).collect())
    }

    fn mask(&mut self, hidden: &[PathBuf]) {
        for own in AllowList::new(hidden.iter().cloned()).roots() {
            for bind in &self.binds {
                let Ok(rest) = own.strip_prefix(&bind.real) else { continue };
                let target = bind.target.join(rest);
                let shows = self.on_host(&target).as_ref() == Some(own);
                if shows && self.masks.iter().all(|mask| mask.target != target) {
                    self.masks.push(Mask { target, is_directory: own.is_dir() });
                }
            }
        }
    }
}

/// The job's own mounts, outermost first. A job with an image sees no roots, so it also gets its
/// working directory, and the directories of its output files and its checkpoint.
fn wanted_mounts(launch: &Launch, account: &Account<'_>) -> Result<Vec<Mount>, Failure> {
    let mut mounts = launch.role.mounts.clone();
    let workdir = launch.role.workdir.as_deref();
    let outputs =
        launch.output.iter().flat_map(|output| [&output.path].into_iter().chain(&output.errors));
    let checkpoint = launch.checkpoint();
    let implied = workdir
        .into_iter()
        .chain(outputs.filter_map(|file| file.parent()))
        .chain(checkpoint.as_deref());
    for directory in implied.filter(|f| launch.role.image.is_some() && launch.allowed.allows(f)) {
        if mounts.iter().any(|mount| directory.starts_with(&mount.target))
            || (launch.has_workspace() && directory.starts_with(WORKSPACE))
        {
            continue;
        }
        if Some(directory) != workdir {
            let cannot =
                |error| Failure::Job(format!("cannot make {}: {error}", directory.display()));
            account.make_directories(directory, launch.process.umask)?.map_err(cannot)?;
        }
        mounts.push(Mount { source: directory.into(), target: directory.into(), read_only: false });
    }
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(mounts)
}

/// A handle on where a path leads, which gives no access to the content.
fn open_place(path: &Path) -> io::Result<File> {
    let open = |flags: OFlag| File::options().read(true).custom_flags(flags.bits()).open(path);
    // Only asking for a directory wakes an automounter.
    match open(OFlag::O_PATH | OFlag::O_DIRECTORY) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => open(OFlag::O_PATH),
        other => other,
    }
}

pub(crate) fn path_of(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

fn pin(handle: &File, pin: &Path) -> io::Result<PathBuf> {
    const NONE: Option<&str> = None;
    fs::create_dir_all(pin.parent().unwrap_or(pin))?;
    if handle.metadata()?.is_dir() {
        fs::create_dir(pin)
    } else {
        File::create_new(pin).map(drop)
    }?;
    mount(Some(&path_of(handle)), pin, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
    // Otherwise unmounting the pin would also unmount whatever is mounted inside the original.
    mount(NONE, pin, NONE, MsFlags::MS_SLAVE | MsFlags::MS_REC, NONE)?;
    Ok(pin.to_owned())
}

/// Never deletes recursively: a pin that is still mounted holds a user's data.
pub(crate) fn unpin_all(pins: &Path) -> io::Result<()> {
    let Some(entries) = if_present(fs::read_dir(pins))? else { return Ok(()) };
    for entry in entries {
        let pin = entry?.path();
        match umount2(&pin, MntFlags::MNT_DETACH) {
            // Not mounted, as after a reboot.
            Ok(()) | Err(Errno::EINVAL) => {}
            Err(error) => return Err(error.into()),
        }
        if pin.is_dir() { fs::remove_dir(pin) } else { fs::remove_file(pin) }?;
    }
    fs::remove_dir(pins)
}

/// Docker refuses `rslave` for a directory on a private mount.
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
