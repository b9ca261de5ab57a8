//! Pins. A pin is a bind mount, inside the state directory, of something that a job's user has opened.
//! The user cannot change where a pin leads, so it is safe to give its path to the container runtime.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
};
use remuda_client::files::if_present;

/// Mounts an open file or directory at `pin`.
pub fn create(handle: &File, pin: &Path) -> io::Result<()> {
    const NONE: Option<&str> = None;
    fs::create_dir_all(pin.parent().unwrap_or(pin))?;
    if handle.metadata()?.is_dir() {
        fs::create_dir(pin)?;
    } else {
        File::create_new(pin)?;
    }
    let source = format!("/proc/self/fd/{}", handle.as_raw_fd());
    mount(Some(source.as_str()), pin, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
    // Otherwise unmounting the pin would also unmount whatever is mounted inside the original.
    mount(NONE, pin, NONE, MsFlags::MS_SLAVE | MsFlags::MS_REC, NONE)?;
    Ok(())
}

/// Removes a directory of pins. It never deletes recursively, because a pin that is still mounted
/// holds a user's data.
pub(super) fn remove_all(pins: &Path) -> io::Result<()> {
    let Some(entries) = if_present(fs::read_dir(pins))? else { return Ok(()) };
    for entry in entries {
        let pin = entry?.path();
        match umount2(&pin, MntFlags::MNT_DETACH) {
            // EINVAL means that the pin is not mounted, as after a reboot.
            Ok(()) | Err(Errno::EINVAL) => {}
            Err(error) => return Err(error.into()),
        }
        if pin.is_dir() {
            fs::remove_dir(pin)?;
        } else {
            fs::remove_file(pin)?;
        }
    }
    fs::remove_dir(pins)
}
