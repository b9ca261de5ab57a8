//! Setting machines up: `init`, `join`, `restore`, `repair` and `doctor`.

pub mod backup;
mod config_file;
pub mod doctor;
mod head;
pub mod init;
pub mod join;
mod join_head;
mod live_restore;
pub mod repair;
mod services;

use remuda_common::base::error::UserError;

fn act_as_root(command: &str) -> Result<(), UserError> {
    if nix::unistd::geteuid().is_root() {
        // The services' own user must get through the directories that this makes.
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
        Ok(())
    } else {
        Err(UserError::new(format!("`remuda {command}` needs root"))
            .hint("run it with sudo; `remuda dev` needs none"))
    }
}
