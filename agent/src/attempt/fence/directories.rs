//! Where an attempt's marks may be. No I/O.
//!
//! The list depends only on the job, so an attempt looks wherever a later attempt may write. It has
//! several directories of each disk, because the user may be able to write to only one of them.

use std::path::{Path, PathBuf};

use remuda_common::{job::files::WORKSPACE, protocol::agent::Launch};

/// A shared directory that the attempt may be able to write to.
#[derive(PartialEq, Eq)]
pub struct MarkDirectory {
    pub on_node: PathBuf,
    pub in_container: PathBuf,
}

/// The directories, best first. The job's own come last, because a job may list or empty those.
pub fn of(launch: &Launch) -> Vec<MarkDirectory> {
    let role = &launch.role;
    let mut paths = Vec::new();
    let mut mount_points = Vec::new();
    if role.image.is_none() {
        paths.extend(launch.user.home.clone());
        mount_points.extend(launch.allowed.roots());
    }
    mount_points.extend(role.mounts.iter().map(|mount| &mount.target));
    for mount_point in mount_points {
        // Many sites close the top of a shared directory, and give each user a directory in it.
        paths.push(mount_point.join(launch.user.name.as_str()));
        paths.push(mount_point.clone());
    }
    paths.extend(role.workdir.clone());
    if let Some(output) = &launch.output {
        let files = [&output.path].into_iter().chain(&output.errors);
        paths.extend(files.filter_map(|file| file.parent()).map(Path::to_owned));
    }
    paths.extend(launch.checkpoint());

    let mut directories = Vec::new();
    for in_container in paths {
        let Some(on_node) = writable_on_node(launch, &in_container) else { continue };
        let directory = MarkDirectory { on_node, in_container };
        if !directories.contains(&directory) {
            directories.push(directory);
        }
    }
    directories
}

/// Where a path of the container is on the node, unless it is private or read-only.
fn writable_on_node(launch: &Launch, path: &Path) -> Option<PathBuf> {
    let enclosing = launch.role.mounts.iter().filter(|mount| path.starts_with(&mount.target));
    if let Some(mount) = enclosing.max_by_key(|mount| mount.target.as_os_str().len()) {
        let rest = path.strip_prefix(&mount.target).ok()?;
        let on_node = mount.source.components().chain(rest.components()).collect();
        return (!mount.read_only).then_some(on_node);
    }
    let is_private = launch.has_workspace() && path.starts_with(WORKSPACE);
    (launch.allowed.allows(path) && !is_private).then(|| path.to_owned())
}
