//! Whose each process on a GPU is. NVML gives the host's process ids, and the host's cgroups say
//! which container each is in.

use std::{collections::BTreeMap, fs, time::Duration};

use nix::unistd::{Uid, User};
use remuda_common::{
    base::{error::excerpt, ids::AttemptId},
    protocol::telemetry::{GpuProcess, ProcessOwner},
};
use tokio::time::timeout;

use super::Probe;
use crate::{Node, base::lookup::Lookup, runtime::docker::Tenant};

/// As the kernel has them, cut to 15 bytes.
const SERVICES: [&str; 12] = [
    "X",
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "gnome-remote-de",
    "kwin_x11",
    "kwin_wayland",
    "plasmashell",
    "sddm-greeter",
    "nvidia-cuda-mps",
    "nvidia-persiste",
    "nv-hostengine",
];
const COMMAND_BYTES: usize = 15;
const DEADLINE: Duration = Duration::from_secs(3);

struct Facts {
    container: Option<String>,
    user: String,
    command: String,
}

/// Where Docker itself runs in a container, that one comes first.
pub(super) fn containers_in(cgroups: &str) -> impl Iterator<Item = &str> {
    cgroups.split(|c: char| !c.is_ascii_hexdigit()).filter(|word| word.len() == 64)
}

/// This blocks.
fn facts(pid: u32) -> Option<Facts> {
    let read = |name: &str| {
        fs::read(format!("/proc/{pid}/{name}"))
            .ok()
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    let status = read("status")?;
    let uid = status
        .lines()
        .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok())?;
    let user = User::from_uid(Uid::from_raw(uid))
        .ok()
        .flatten()
        .map_or(format!("uid {uid}"), |user| user.name);
    let container =
        read("cgroup")?.lines().find_map(|line| containers_in(line).last().map(str::to_owned));
    Some(Facts { container, user, command: excerpt(read("comm")?.trim(), COMMAND_BYTES + 1) })
}

fn is_service(facts: &Facts, services: &[String]) -> bool {
    let is_named = |name: &str| name.get(..COMMAND_BYTES).unwrap_or(name) == facts.command;
    SERVICES.into_iter().chain(services.iter().map(String::as_str)).any(is_named)
}

fn mark_outside(process: &mut GpuProcess, facts: &Facts, services: &[String]) {
    let is_service = process.owner == ProcessOwner::Service || is_service(facts, services);
    process.owner = if is_service { ProcessOwner::Service } else { ProcessOwner::Outsider };
    process.user = Some(facts.user.clone());
    process.command = Some(facts.command.clone());
}

fn each_process(probe: &mut Probe) -> impl Iterator<Item = &mut GpuProcess> {
    probe.gpus.iter_mut().flat_map(|reading| reading.processes.iter_mut().flatten())
}

/// Gives each process its user and command, and marks the services, without asking Docker. This blocks.
pub fn describe_outsiders(probe: &mut Probe, services: &[String]) {
    for process in each_process(probe) {
        if let Some(facts) = facts(process.pid) {
            if is_service(&facts, services) {
                process.owner = ProcessOwner::Service;
            }
            process.user = Some(facts.user);
            process.command = Some(facts.command);
        }
    }
}

/// The container and the attempt of each task's process, for as long as NVML lists that process. One
/// that is dying has left its cgroup already.
#[derive(Default)]
pub(crate) struct Owners {
    of_tasks: BTreeMap<u32, (String, AttemptId)>,
    lookup: Lookup<BTreeMap<u32, Facts>>,
}

impl Owners {
    pub async fn attribute(&mut self, node: &Node, probe: &mut Probe) {
        let pids: Vec<_> = probe.processes().map(|process| process.pid).collect();
        if probe.is_complete && probe.gpus.iter().all(|reading| reading.processes.is_some()) {
            self.of_tasks.retain(|pid, _| pids.contains(pid));
        }
        // Looking up a user may need a directory server.
        let look = move || {
            pids.into_iter().filter_map(|pid| Some((pid, facts(pid)?))).collect::<BTreeMap<_, _>>()
        };
        let all_facts = self.lookup.within(DEADLINE, look).await.unwrap_or_default();
        let mut tenants = BTreeMap::new();
        let mut docker_answers = true;
        for process in each_process(probe) {
            let facts = all_facts.get(&process.pid);
            let known = self.of_tasks.get(&process.pid).cloned();
            let container = known
                .as_ref()
                .map(|(id, _)| id)
                .or(facts.and_then(|it| it.container.as_ref()))
                .cloned();
            if let Some(id) =
                container.as_ref().filter(|id| docker_answers && !tenants.contains_key(*id))
            {
                match timeout(DEADLINE, node.engine.tenant(id, &node.name)).await {
                    Ok(Ok(tenant)) => drop(tenants.insert(id.clone(), tenant)),
                    _ => docker_answers = false,
                }
            }
            let tenant =
                container.as_ref().map_or(Some(Tenant::Other), |id| tenants.get(id).copied());
            let (attempt, is_running) = match (tenant, known) {
                (Some(Tenant::Attempt { id, is_running }), _) => (id, is_running),
                (tenant, Some((_, id))) => (id, tenant.is_none()),
                (Some(Tenant::Other), None) => {
                    if let Some(facts) = facts {
                        mark_outside(process, facts, &node.config.gpu_services);
                    }
                    continue;
                }
                (None, None) => continue,
            };
            process.owner = if is_running { ProcessOwner::Task } else { ProcessOwner::Leftover };
            process.attempt = Some(attempt);
            self.of_tasks.extend(container.map(|container| (process.pid, (container, attempt))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::containers_in;

    #[test]
    fn a_container_is_found_under_either_cgroup_version_and_driver() {
        let id = "0123456789abcdef".repeat(4);
        for line in
            [format!("4:memory:/docker/{id}"), format!("0::/system.slice/docker-{id}.scope")]
        {
            assert_eq!(containers_in(&line).last(), Some(id.as_str()));
        }
        assert_eq!(containers_in("0::/user.slice/user-1000.slice/session-4.scope").next(), None);
    }
}
