//! What a container may do: no capabilities, no new privileges, and a filter on system calls.
//!
//! remuda has its own filter because Docker's refuses calls that ordinary programs make on a host, and
//! differs from one release to the next. NCCL needs the NUMA calls, and profilers `perf_event_open`.

use bollard::models::{HostConfig, SystemInfo};
use nix::libc;
use serde_json::{Value, json};

/// The calls that any job may make, on 64-bit and 32-bit machines. The kernel still checks each one.
const ORDINARY_CALLS: &str = include_str!("system_calls.txt");
/// io_uring is off by default. A ring's operations bypass the filter, and have been the way in for many exploits.
const IO_URING_CALLS: [&str; 3] = ["io_uring_enter", "io_uring_register", "io_uring_setup"];
/// The calls that a container runtime inside a job needs.
const NAMESPACE_CALLS: &str = "chroot clone clone3 fsconfig fsmount fsopen fspick mount mount_setattr \
    move_mount open_tree pivot_root setdomainname sethostname setns umount umount2 unshare";
const NAMESPACE_FLAGS: i32 = libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS;
const AF_XDP: i32 = 44;
/// The socket families that a job may use. The others, such as the kernel's ciphers and a hypervisor's sockets, are closed.
const SOCKET_FAMILIES: [i32; 9] = [
    libc::AF_UNIX,
    libc::AF_INET,
    libc::AF_INET6,
    libc::AF_NETLINK,
    libc::AF_PACKET,
    libc::AF_IB,
    libc::AF_CAN,
    libc::AF_BLUETOOTH,
    AF_XDP,
];

/// What the admin allows jobs beyond the default.
#[derive(Default, Clone, Copy)]
pub struct Allowances {
    pub user_namespaces: bool,
    pub io_uring: bool,
}

/// The confinement of every container on this node.
#[derive(Clone, Copy)]
pub struct Security {
    /// Whether remuda's filter is used. It is not if Docker has no seccomp, or if Docker has a profile
    /// that the admin chose and nothing needs to be allowed beyond that.
    has_own_filter: bool,
    allowances: Allowances,
}

fn allow(names: impl IntoIterator<Item = &'static str>) -> Value {
    let names: Vec<_> = names.into_iter().collect();
    json!({ "names": names, "action": "SCMP_ACT_ALLOW" })
}

fn allow_if(name: &str, argument: &Value) -> Value {
    json!({ "names": [name], "action": "SCMP_ACT_ALLOW", "args": [argument] })
}

/// Fails these calls with `ENOSYS`, which makes libraries fall back on older calls.
fn pretend_absent(names: &[&str]) -> Value {
    json!({ "names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS })
}

impl Security {
    pub fn new(allowances: Allowances, info: &SystemInfo) -> Self {
        let mut options = info.security_options.iter().flatten();
        let profile = options.find_map(|option| option.strip_prefix("name=seccomp,profile="));
        let is_widened = allowances.user_namespaces || allowances.io_uring;
        Self {
            has_own_filter: profile
                .is_some_and(|name| is_widened || ["default", "builtin"].contains(&name)),
            allowances,
        }
    }

    fn filter(self) -> Value {
        let mut rules = vec![allow(ORDINARY_CALLS.split_whitespace())];
        for family in SOCKET_FAMILIES {
            rules.push(allow_if(
                "socket",
                &json!({ "index": 0, "value": family, "op": "SCMP_CMP_EQ" }),
            ));
        }
        if self.allowances.user_namespaces {
            rules.push(allow(NAMESPACE_CALLS.split_whitespace()));
        } else {
            let makes_no_namespace = json!({
                "index": 0, "value": NAMESPACE_FLAGS, "valueTwo": 0, "op": "SCMP_CMP_MASKED_EQ"
            });
            rules.push(allow_if("clone", &makes_no_namespace));
            // The flags of `clone3` are in memory, where a filter cannot read them.
            rules.push(pretend_absent(&["clone3"]));
        }
        rules.push(if self.allowances.io_uring {
            allow(IO_URING_CALLS)
        } else {
            pretend_absent(&IO_URING_CALLS)
        });
        json!({
            "defaultAction": "SCMP_ACT_ERRNO",
            "archMap": [{ "architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"] }],
            "syscalls": rules,
        })
    }

    /// The part of a request that confines its container.
    pub fn host_config(self) -> HostConfig {
        let mut options = vec!["no-new-privileges".to_owned()];
        if self.has_own_filter {
            options.push(format!("seccomp={}", self.filter()));
        }
        let mut config =
            HostConfig { cap_drop: Some(vec!["ALL".to_owned()]), ..HostConfig::default() };
        if self.allowances.user_namespaces {
            // Docker's AppArmor profile forbids every mount, and the kernel mounts no new /proc while
            // parts of the old one are covered.
            options.push("apparmor=unconfined".to_owned());
            config.masked_paths = Some(Vec::new());
            config.readonly_paths = Some(Vec::new());
        }
        config.security_opt = Some(options);
        config
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_that_the_admin_gave_docker_stays_in_force() {
        let has_own_filter = |profile: &str| {
            let options = vec![format!("name=seccomp,profile={profile}")];
            let info = SystemInfo { security_options: Some(options), ..SystemInfo::default() };
            Security::new(Allowances::default(), &info).has_own_filter
        };
        assert_eq!(
            ["default", "builtin", "/etc/strict.json"].map(has_own_filter),
            [true, true, false]
        );
    }
}
