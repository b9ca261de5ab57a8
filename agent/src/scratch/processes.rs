//! A container's processes, through its cgroup. The engine is not asked, because it is slow to freeze a
//! container and may be stuck on the same full disk. Everything here blocks.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Instant,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use remuda_bundles::tree::DiskUsage;
use remuda_common::base::units::Bytes;
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, makedev, statx};
use serde::{Deserialize, Serialize};

use crate::disk::Device;
use crate::runtime::cgroup;

/// The unit of `st_blocks`.
const BLOCK: u64 = 512;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum CgroupVersion {
    V1,
    V2,
}

/// The processes of one running container.
#[derive(Clone, Serialize, Deserialize)]
pub struct Processes {
    init: u32,
    /// The cgroup that can freeze them.
    cgroup: PathBuf,
    version: CgroupVersion,
}

/// Reads what the kernel has cached. A FUSE server or an NFS server might never answer.
fn cached_status(path: &Path) -> io::Result<Statx> {
    Ok(statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)?)
}

fn device_of(status: &Statx) -> Device {
    makedev(status.stx_dev_major, status.stx_dev_minor)
}

impl Processes {
    /// Returns `None` if the init has gone, or if the agent cannot see the container's cgroup.
    pub fn find(init: u32) -> Option<Self> {
        let cgroups = fs::read_to_string(format!("/proc/{init}/cgroup")).ok()?;
        let of_container = || cgroups.lines().filter(|line| cgroup::container_id(line).is_some());
        if let Some((_, path)) = of_container().find_map(|line| line.split_once(":freezer:/")) {
            let cgroup = Path::new("/sys/fs/cgroup/freezer").join(path);
            return cgroup.exists().then_some(Self { init, cgroup, version: CgroupVersion::V1 });
        }
        let path = of_container().find_map(|line| line.strip_prefix("0::/"))?;
        let cgroup = cgroup::v2_root()?.join(path);
        cgroup.exists().then_some(Self { init, cgroup, version: CgroupVersion::V2 })
    }

    /// Only root may do this.
    pub fn set_frozen(&self, is_frozen: bool) -> io::Result<()> {
        let (file, value) = match (self.version, is_frozen) {
            (CgroupVersion::V1, true) => ("freezer.state", "FROZEN"),
            (CgroupVersion::V1, false) => ("freezer.state", "THAWED"),
            (CgroupVersion::V2, true) => ("cgroup.freeze", "1"),
            (CgroupVersion::V2, false) => ("cgroup.freeze", "0"),
        };
        fs::write(self.cgroup.join(file), value)
    }

    /// Whether the cgroup is frozen, or is being frozen.
    pub fn is_frozen(&self) -> bool {
        let (file, thawed) = match self.version {
            CgroupVersion::V1 => ("freezer.state", "THAWED"),
            CgroupVersion::V2 => ("cgroup.freeze", "0"),
        };
        // The cgroup goes when its container ends.
        fs::read_to_string(self.cgroup.join(file)).is_ok_and(|state| state.trim() != thawed)
    }

    /// Processes whose cgroup is a plain directory.
    #[cfg(test)]
    pub fn in_cgroup(cgroup: &Path) -> Self {
        Self { init: 0, cgroup: cgroup.to_owned(), version: CgroupVersion::V2 }
    }

    fn pids(&self) -> Vec<i32> {
        let listed = fs::read_to_string(self.cgroup.join("cgroup.procs")).unwrap_or_default();
        // A process that is outside the agent's namespace is listed as 0.
        listed.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 0).collect()
    }

    /// Kills every process, so that none writes again when it is thawed. Returns whether that has
    /// reached the init.
    pub fn kill(&self) -> bool {
        let mut pids = self.pids();
        // The init goes first, or it would record the command's death as the command's own ending.
        let init = self.init.cast_signed();
        pids.sort_by_key(|pid| *pid != init);
        let mut has_reached_init = false;
        for pid in pids {
            has_reached_init |= kill(Pid::from_raw(pid), Signal::SIGKILL).is_ok() && pid == init;
        }
        has_reached_init
    }

    /// The writable layer of a container whose root is an overlay.
    pub fn upper_directory(&self) -> Option<PathBuf> {
        let mounts = fs::read(format!("/proc/{}/mounts", self.init)).ok()?;
        let mounts = String::from_utf8_lossy(&mounts);
        let root = mounts.lines().find(|line| line.split(' ').nth(1) == Some("/"))?;
        let mut options = root.split(' ').nth(3)?.split(',');
        options.find_map(|option| option.strip_prefix("upperdir=")).map(PathBuf::from)
    }

    /// The device that the files in the container's root report, which is not that of their disk.
    pub fn root_device(&self) -> Option<Device> {
        let root = cached_status(format!("/proc/{}/root", self.init).as_ref()).ok()?;
        Some(device_of(&root))
    }

    /// The files that have been deleted, and take up space because they are still open or mapped.
    pub fn deleted_files(&self, deadline: Instant) -> BTreeMap<(Device, u64), DiskUsage> {
        let tables = self.pids().into_iter().flat_map(|pid| {
            ["fd", "map_files"].map(|table| PathBuf::from(format!("/proc/{pid}/{table}")))
        });
        // Processes end, and close their files, while they are read.
        let links = tables.filter_map(|table| fs::read_dir(table).ok()).flatten().flatten();
        let mut files = BTreeMap::new();
        for link in links.map(|entry| entry.path()).take_while(|_| Instant::now() < deadline) {
            // A path that is too long to be shown may be that of a deleted file too.
            let has_name = fs::read_link(&link)
                .is_ok_and(|target| !target.as_os_str().as_bytes().ends_with(b" (deleted)"));
            if !has_name
                && let Ok(status) = cached_status(&link)
                && status.stx_nlink == 0
            {
                let bytes = Bytes(status.stx_blocks.saturating_mul(BLOCK));
                files.insert((device_of(&status), status.stx_ino), DiskUsage { bytes, files: 1 });
            }
        }
        files
    }
}
