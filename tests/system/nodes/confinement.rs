//! The system calls and devices that a job may use, by default and when an admin allows more.

use nix::libc;
use remuda_harness::{Cluster, Setup, assert_has};

use crate::{cluster, cluster_with};

fn cluster_with_agent_keys(agent_keys: &str) -> Cluster {
    cluster_with(Setup { agent_keys: agent_keys.to_owned(), ..Setup::with_gpus(&[0]) })
}

/// Makes each system call in a job, with invalid arguments, and returns its errno. `EINVAL` shows
/// that the call reached the kernel.
fn errors_of<const N: usize>(cluster: &Cluster, calls: [libc::c_long; N]) -> [i32; N] {
    let program = format!(
        "import ctypes
libc = ctypes.CDLL(None, use_errno=True)
for number in {calls:?}:
    libc.syscall(number, *[ctypes.c_long(-1)] * 6)
    print(ctypes.get_errno())"
    );
    let printed = cluster.alice.call(&["run", "--", "/usr/bin/python3", "-c", &program]).ok();
    let errors: Vec<_> = printed.lines().map(|line| line.parse().unwrap()).collect();
    errors.try_into().unwrap()
}

#[test]
fn the_calls_of_nccl_and_of_profilers_reach_the_kernel_and_dangerous_ones_do_not() {
    let cluster = cluster(&[0]);
    let allowed = [
        libc::SYS_get_mempolicy,
        libc::SYS_set_mempolicy,
        libc::SYS_mbind,
        libc::SYS_perf_event_open,
        libc::SYS_pidfd_getfd,
    ];
    assert_eq!(errors_of(&cluster, allowed), [libc::EINVAL; 5]);
    let blocked = [libc::SYS_unshare, libc::SYS_keyctl, libc::SYS_bpf, libc::SYS_io_uring_setup];
    assert_eq!(errors_of(&cluster, blocked), [libc::EPERM, libc::EPERM, libc::EPERM, libc::ENOSYS]);
    assert_has!(cluster.alice.run("", "unshare -Ur true").fails_with(1), "not permitted");
    assert_eq!(cluster.alice.run("", "ls /dev/fuse").code, Some(2));
    assert_eq!(cluster.docker.creates()[0]["HostConfig"]["CapAdd"], serde_json::Value::Null);
}

#[test]
fn an_admin_allows_what_apptainer_needs_and_io_uring() {
    let cluster = cluster_with_agent_keys("user_namespaces = true\nio_uring = true");
    let script = "unshare -Urmpf --mount-proc sh -ec 'mount -t tmpfs own /tmp; id -u; echo $$; ls /dev/fuse'";
    assert_eq!(cluster.alice.run("", script).ok(), "0\n1\n/dev/fuse\n");
    assert_eq!(
        errors_of(&cluster, [libc::SYS_io_uring_enter, libc::SYS_bpf]),
        [libc::EINVAL, libc::EPERM]
    );
}

#[test]
fn an_admin_gives_jobs_further_devices_and_is_warned_of_one_that_is_missing() {
    let cluster = cluster_with_agent_keys("devices = ['/dev/fuse', '/dev/no-such-device']");
    assert_eq!(cluster.alice.run("", "stat -c %F /dev/fuse").ok(), "character special file\n");
    cluster.alice.until_node("warnings", "/dev/no-such-device is missing, so jobs run without it");
}
