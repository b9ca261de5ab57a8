//! The commands that set a machine up or work on its own files: `init`, `join`, `backup`, `restore`,
//! `repair`, `doctor` and `uninstall`. Each checks all that it can before it changes anything, and can be
//! run again.

pub mod backup;
mod config_file;
pub mod doctor;
mod head;
pub mod init;
pub mod join;
mod join_head;
mod live_restore;
pub mod repair;
pub mod restore;
mod services;
pub mod uninstall;

use remuda_common::base::error::UserError;

/// Fails unless this process is root, and sets the umask for the files that `command` creates.
fn act_as_root(command: &str) -> Result<(), UserError> {
    if !nix::unistd::geteuid().is_root() {
        return Err(UserError::new(format!("`remuda {command}` needs root"))
            .hint("run it with sudo; `remuda dev` needs none"));
    }
    // The services' own user must be able to enter the directories that the command creates.
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    Ok(())
}
