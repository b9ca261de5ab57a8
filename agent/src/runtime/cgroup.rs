//! Reads which container a process is in from its cgroups.

use std::path::PathBuf;

const CONTAINER_ID_LENGTH: usize = 64;

/// The id of the container in a line of `/proc/PID/cgroup`. If the engine itself runs in a container,
/// the line has two ids, and this returns the inner one.
pub fn container_id(cgroup: &str) -> Option<&str> {
    let mut words = cgroup.split(|c: char| !c.is_ascii_hexdigit());
    words.rfind(|word| word.len() == CONTAINER_ID_LENGTH)
}

/// Where cgroup v2 is mounted, alone or beside v1. This blocks.
pub fn v2_root() -> Option<PathBuf> {
    let candidates = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(PathBuf::from);
    candidates.into_iter().find(|root| root.join("cgroup.controllers").exists())
}

#[cfg(test)]
mod tests {
    use super::container_id;

    #[test]
    fn a_container_is_found_under_either_cgroup_version_and_driver() {
        let id = "0123456789abcdef".repeat(4);
        for line in
            [format!("4:memory:/docker/{id}"), format!("0::/system.slice/docker-{id}.scope")]
        {
            assert_eq!(container_id(&line), Some(id.as_str()));
        }
        assert_eq!(container_id("0::/user.slice/user-1000.slice/session-4.scope"), None);
    }
}
