//! Finds a nats-server that is new enough, and keeps it from outliving remuda.

use std::{env, path::PathBuf};

use nix::sys::{prctl::set_pdeathsig, signal::Signal};
use remuda_common::base::error::UserError;
use remuda_coordinator::nats::server_config::{MIN_VERSION, is_new_enough};
use tokio::process::Command;

/// How to install a nats-server.
pub const INSTALL_HINT: &str =
    "run /usr/share/remuda/install-nats, which the source has as deploy/install-nats";

/// The first nats-server that is new enough, on `PATH` or in the usual directories.
pub async fn require() -> Result<PathBuf, UserError> {
    let mut directories: Vec<PathBuf> =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    directories.extend(["/usr/local/bin", "/usr/sbin"].map(PathBuf::from));
    directories.extend(env::home_dir().map(|home| home.join(".local/bin")));
    for path in directories.iter().map(|directory| directory.join("nats-server")) {
        let Ok(output) = Command::new(&path).arg("--version").output().await else { continue };
        if String::from_utf8_lossy(&output.stdout).split_whitespace().any(is_new_enough) {
            return Ok(path);
        }
    }
    let [major, minor, patch] = MIN_VERSION;
    Err(UserError::new(format!("no nats-server {major}.{minor}.{patch} or later is installed"))
        .hint(INSTALL_HINT))
}

/// Has the kernel send `signal` to a child when the thread that spawns it ends, so spawn the child from
/// the main thread. The child gets its own process group, so that Ctrl-C reaches it only through remuda.
pub fn end_with_this_thread(command: &mut Command, signal: Signal) {
    command.process_group(0).kill_on_drop(true);
    // SAFETY: prctl is safe to call between fork and exec.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(move || Ok(set_pdeathsig(signal)?));
    }
}
