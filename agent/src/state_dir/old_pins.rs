//! Removes the bind mounts of users' directories that an older agent has left at `pins/ATTEMPT/N`.
//! A running container has its own copy of each, so it loses nothing.
//!
//! Nothing here deletes recursively, because a pin that is still mounted holds a user's data.

use std::{fs, io, path::Path};

use nix::{
    errno::Errno,
    mount::{MntFlags, umount2},
};
use remuda_client::files::if_present;

pub fn remove(state_dir: &Path) -> io::Result<()> {
    let root = state_dir.join("pins");
    let Some(attempts) = if_present(fs::read_dir(&root))? else { return Ok(()) };
    for attempt in attempts {
        let attempt = attempt?.path();
        for pin in fs::read_dir(&attempt)? {
            let pin = pin?.path();
            remove_one(&pin).map_err(|error| {
                io::Error::other(format!("cannot remove the mount {}: {error}", pin.display()))
            })?;
        }
        fs::remove_dir(attempt)?;
    }
    fs::remove_dir(root)
}

fn remove_one(pin: &Path) -> io::Result<()> {
    match umount2(pin, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
        // EINVAL means that the pin is not mounted, as after a reboot.
        Ok(()) | Err(Errno::EINVAL) => {}
        Err(error) => return Err(error.into()),
    }
    // Removing the mount point also removes the copies of the pin in other mount namespaces.
    if pin.is_dir() { fs::remove_dir(pin) } else { fs::remove_file(pin) }
}
