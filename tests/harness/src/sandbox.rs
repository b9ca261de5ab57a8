//! A test's own folder, and the cleaning up of whatever was mounted or started from it.

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use nix::mount::{MntFlags, umount2};
use tempfile::TempDir;

use crate::{Cli, docker};

pub struct Sandbox {
    folder: TempDir,
    pub binary: PathBuf,
    /// Variables for each `remuda` that is started from here, daemons too.
    env: Vec<(OsString, OsString)>,
}

/// The name under which `tests/run` installs a second, later nats-server.
const NEWER_NATS: &str = "nats-server-newer";

/// Cargo builds it beside the test that depends on it.
pub fn stand_in_nvml() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libstand_in_nvml.so")
}

impl Sandbox {
    pub fn new(binary: impl AsRef<Path>) -> Self {
        let folder = tempfile::Builder::new().prefix("remuda-test-").tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        Self { folder, binary: binary.as_ref().to_owned(), env: Vec::new() }
    }

    #[must_use]
    pub fn with_env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Makes `remuda nats` run the later of the two servers that `tests/run` installs.
    #[must_use]
    pub fn with_newer_nats(self) -> Self {
        let mut directories = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap()));
        let program = directories
            .iter()
            .map(|directory| directory.join(NEWER_NATS))
            .find(|program| program.exists())
            .unwrap_or_else(|| panic!("{NEWER_NATS} is not on the PATH; tests/run installs it"));
        let directory = self.folder("newer-nats");
        symlink(program, directory.join("nats-server")).unwrap();
        directories.insert(0, directory);
        self.with_env("PATH", env::join_paths(directories).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A folder that any user may write to.
    pub fn folder(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        path
    }

    /// Whole or not at all, since a running agent may read it at any moment.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, draft) = (self.path(name), self.path(&format!("{name}.new")));
        fs::write(&draft, content).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    /// Makes a folder a small disk of its own.
    pub fn small_disk(&self, name: &str, size: &str) -> PathBuf {
        let path = self.folder(name);
        let mut mount = Command::new("mount");
        assert!(
            mount
                .args(["-t", "tmpfs", "-o", &format!("size={size}"), "test"])
                .arg(&path)
                .status()
                .unwrap()
                .success()
        );
        path
    }

    /// The CLI, with a login file or with none.
    pub fn cli(&self, login: Option<PathBuf>) -> Cli {
        let mut cli = Cli::new(self, login);
        cli.env.extend(self.env.iter().cloned());
        cli
    }

    /// Containers are this test's if they mount something from its folder.
    pub fn containers(&self) -> Vec<String> {
        let own = self.folder.path().to_str().unwrap();
        let listed = docker(&["ps", "--all", "--no-trunc", "--format", "{{.Names}} {{.Mounts}}"]);
        let lines = listed.lines().filter(|line| line.contains(own));
        lines.filter_map(|line| Some(line.split_once(' ')?.0.to_owned())).collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = fs::read_dir(self.path("daemons")).into_iter().flatten().flatten();
            for path in logs.map(|entry| entry.path()) {
                eprintln!(
                    "--- {}\n{}",
                    path.display(),
                    fs::read_to_string(&path).unwrap_or_default()
                );
            }
        }
        for container in self.containers() {
            // Docker may be removing it already, for an agent that was killed.
            Command::new("docker")
                .args(["rm", "--force", "--volumes", &container])
                .output()
                .unwrap();
        }
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        for point in mounts.lines().rev().filter_map(|line| line.split(' ').nth(1)) {
            if Path::new(point).starts_with(self.folder.path()) {
                umount2(point, MntFlags::MNT_DETACH).unwrap();
            }
        }
    }
}
