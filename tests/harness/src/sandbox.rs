//! A test's own directory, and the cleaning up of whatever was mounted or started from it.

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use nix::mount::{MntFlags, umount2};
use stand_in_nvml::{Code, cuda};
use tempfile::TempDir;

use crate::{Cli, docker};

/// A temporary directory. Dropping it removes the containers and mounts that use it, and prints
/// the daemons' logs if the test has failed.
pub struct Sandbox {
    root: TempDir,
    pub binary: PathBuf,
    /// Variables for each `remuda` that is started from here, daemons too.
    env: Vec<(OsString, OsString)>,
}

/// The name under which `tests/run` installs a second, later nats-server.
const NEWER_NATS: &str = "nats-server-newer";
const TOOLKIT_HOOK: &str = "nvidia-container-runtime-hook";

/// The path of the stand-in NVML library, which Cargo builds beside the test's executable.
pub fn stand_in_nvml() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libstand_in_nvml.so")
}

impl Sandbox {
    pub fn new(binary: impl AsRef<Path>) -> Self {
        let root = tempfile::Builder::new().prefix("remuda-test-").tempdir().unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let sandbox = Self { root, binary: binary.as_ref().to_owned(), env: Vec::new() };
        sandbox.install_toolkit();
        sandbox
    }

    /// Creates the file by which agents detect the NVIDIA container toolkit. Nothing runs that file.
    pub fn install_toolkit(&self) {
        fs::write(self.directory("bin").join(TOOLKIT_HOOK), "").unwrap();
    }

    pub fn remove_toolkit(&self) {
        fs::remove_file(self.path("bin").join(TOOLKIT_HOOK)).unwrap();
    }

    /// Puts the stand-in for CUDA into the directory `driver`. The same library serves as NVML.
    pub fn install_cuda(&self) -> PathBuf {
        let library = self.directory("driver").join("libcuda.so.1");
        if !library.exists() {
            // A link out of the directory would lead nowhere in a container.
            fs::copy(stand_in_nvml(), &library).unwrap();
        }
        library
    }

    /// Makes CUDA calls fail. Each entry is a GPU's UUID, a function's name, and the code to return.
    pub fn script_cuda(&self, faults: &[(&str, &str, Code)]) {
        let mut by_gpu = cuda::Faults::new();
        for &(gpu, call, code) in faults {
            by_gpu.entry(gpu.to_owned()).or_default().insert(call.to_owned(), code);
        }
        self.write(&format!("driver/{}", cuda::FAULTS_FILE), serde_json::to_vec(&by_gpu).unwrap());
    }

    /// The `PATH` of each `remuda` that is started from here.
    pub(crate) fn search_path(&self) -> OsString {
        let inherited = env::var_os("PATH").unwrap();
        env::join_paths([self.path("bin")].into_iter().chain(env::split_paths(&inherited))).unwrap()
    }

    #[must_use]
    pub fn with_env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Makes `remuda nats` run the later of the two servers that `tests/run` installs.
    #[must_use]
    pub fn with_newer_nats(self) -> Self {
        let program = env::split_paths(&self.search_path())
            .map(|directory| directory.join(NEWER_NATS))
            .find(|program| program.exists())
            .unwrap_or_else(|| panic!("{NEWER_NATS} is not on the PATH; tests/run installs it"));
        symlink(program, self.path("bin/nats-server")).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Creates a directory that any user may write to, unless it exists, and returns its path.
    pub fn directory(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        path
    }

    /// Writes a file atomically, because a running agent may read it at any moment.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        let temporary = self.path(&format!("{name}.new"));
        fs::write(&temporary, content).unwrap();
        fs::rename(temporary, &path).unwrap();
        path
    }

    /// Mounts a small tmpfs on a directory.
    pub fn small_disk(&self, name: &str, size: &str) -> PathBuf {
        let path = self.directory(name);
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", &format!("size={size}"), "test"]).arg(&path);
        assert!(mount.status().unwrap().success());
        path
    }

    /// The CLI, with a login file or with none.
    pub fn cli(&self, login: Option<PathBuf>) -> Cli {
        let mut cli = Cli::new(self, login);
        cli.env.extend(self.env.iter().cloned());
        cli
    }

    /// The names of this test's containers, which are those that mount something from the sandbox.
    pub fn containers(&self) -> Vec<String> {
        let root = self.root.path().to_str().unwrap();
        let listed = docker(&["ps", "--all", "--no-trunc", "--format", "{{.Names}} {{.Mounts}}"]);
        let lines = listed.lines().filter(|line| line.contains(root));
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
            if Path::new(point).starts_with(self.root.path()) {
                umount2(point.replace("\\040", " ").as_str(), MntFlags::MNT_DETACH).unwrap();
            }
        }
    }
}
