//! Asks the container's cgroup whether it ran out of memory or of processes. Docker's own flag for
//! memory is not enough: on cgroup v2, the event that sets the flag may come after the container has exited.

use std::fs;

const ROOT: &str = "/sys/fs/cgroup";

/// The container's directory under cgroup v2.
fn v2_directory(own_cgroups: &str) -> String {
    // The path is `/` unless the container shares the host's cgroup namespace.
    let path = own_cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    format!("{ROOT}{}", path.trim_end_matches('/'))
}

/// The files that count the container's out-of-memory kills, under cgroup v2 and under v1.
fn counter_files(own_cgroups: &str) -> [String; 2] {
    let v2 = v2_directory(own_cgroups);
    [format!("{v2}/memory.events"), format!("{ROOT}/memory/memory.oom_control")]
}

fn counts_a_kill(counters: &str) -> bool {
    counters.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
}

/// Whether the kernel has killed any of the container's processes for lack of memory.
pub fn has_oom_kill() -> bool {
    let own_cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let counters =
        counter_files(&own_cgroups).into_iter().find_map(|file| fs::read_to_string(file).ok());
    counters.is_some_and(|counters| counts_a_kill(&counters))
}

/// The container's limit on processes, if the kernel has refused a process or a thread because of it.
pub fn exceeded_process_limit() -> Option<u64> {
    let own_cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let directories = [v2_directory(&own_cgroups), format!("{ROOT}/pids")];
    let read = |name: &str| {
        directories.iter().find_map(|path| fs::read_to_string(format!("{path}/{name}")).ok())
    };
    let events = read("pids.events")?;
    let refusals = events.lines().find_map(|line| line.strip_prefix("max "))?;
    if refusals == "0" {
        return None;
    }
    read("pids.max")?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kill_counts_under_either_cgroup_version() {
        assert!(counts_a_kill("low 0\nhigh 0\nmax 31\noom 1\noom_kill 1\noom_group_kill 0\n"));
        assert!(!counts_a_kill("low 0\nhigh 0\nmax 31\noom 1\noom_kill 0\n"));
        assert!(!counts_a_kill("oom_kill_disable 1\nunder_oom 0\noom_kill 0\n"));
        assert_eq!(counter_files("0::/\n")[0], "/sys/fs/cgroup/memory.events");
        assert_eq!(counter_files("0::/docker/ab\n")[0], "/sys/fs/cgroup/docker/ab/memory.events");
    }
}
