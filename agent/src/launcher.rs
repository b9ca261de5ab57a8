//! Makes and starts one attempt's container.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
};

use bollard::models::ContainerCreateBody;
use remuda_common::{
    control::{Assignment, Launch, Progress},
    units::Cpus,
};
use remuda_init::verdict;

use crate::{
    Node,
    account::Account,
    devices::{self, GpuAccess, cdi_name},
    docker::{
        self, CONFLICT, Owner,
        images::Image,
        request::{Container, private},
    },
    failure::Failure,
    mounts::{self, View},
    off_thread,
};

/// Docker's words for a mount that does not suit its target, or a limit too small to start under.
const OF_THE_JOB: [&str; 5] =
    ["not a directory", "is a directory", "duplicate mount point", "oom-killed", "memory limit"];

fn docker_failure(error: docker::Error) -> Failure {
    let text = error.to_string();
    match error {
        docker::Error::NoAnswer { .. } | docker::Error::Refused { status: CONFLICT, .. } => {
            Failure::Passing(text)
        }
        _ if OF_THE_JOB.iter().any(|words| text.to_lowercase().contains(words)) => {
            // The cause is at the end, behind the name of every layer that passed it on.
            let of_mount =
                text.split_once("to rootfs at ").map(|(_, end)| format!("cannot mount at {end}"));
            Failure::Job(of_mount.unwrap_or(text))
        }
        _ => Failure::Node(text),
    }
}

/// Everything up to the request for the container. This may be abandoned at any point.
pub(crate) async fn prepare(
    node: &Arc<Node>,
    owner: &Owner,
    assignment: &Assignment,
    show: impl FnMut(Progress),
) -> Result<(Launch, Image), Failure> {
    let launch = node.bus.fetch_launch(assignment.id).await;
    let launch =
        launch.ok_or_else(|| Failure::Node(format!("it is no longer {}'s", owner.node)))?;
    let image = match &launch.role.image {
        Some(name) => node.engine.image(name, node.config.limits.pull_stall, show).await?,
        None => node.engine.node_image().await?,
    };
    Ok((launch, image))
}

/// After a failure the container may exist and may even run. Only inspecting it can tell.
pub(crate) async fn start(
    node: &Arc<Node>,
    owner: &Owner,
    assignment: &Assignment,
    (launch, image): (Launch, Image),
) -> Result<(), Failure> {
    let name = owner.container_name(assignment.id);
    let log = node.store.attempt(assignment.id).log();
    let lock_memory = !node.memlock_refused.load(Ordering::Relaxed);
    let facts = Facts {
        engine_cpus: engine_cpus(node).await?,
        has_cdi: has_cdi(node, assignment, &launch).await?,
        lock_memory,
    };
    let work = (node.clone(), owner.clone(), assignment.clone());
    let request = off_thread(move || lay_out(&work.0, &work.1, &work.2, &launch, &image, facts));
    node.engine.create(&name, request.await?).await.map_err(docker_failure)?;
    off_thread(move || verdict::expect(&log)).await?;
    node.engine.start(&name).await.map_err(|error| {
        if lock_memory && error.to_string().contains("rlimit") {
            node.memlock_refused.store(true, Ordering::Relaxed);
            node.recheck.notify_one();
            return Failure::Passing(error.to_string());
        }
        docker_failure(error)
    })
}

/// What the engine can do.
#[derive(Clone, Copy)]
struct Facts {
    engine_cpus: Cpus,
    has_cdi: bool,
    lock_memory: bool,
}

async fn engine_cpus(node: &Node) -> Result<Cpus, Failure> {
    let ask = async || {
        let count = node.engine.info().await.map_err(docker_failure)?.ncpu;
        Ok(Cpus::whole(count.unwrap_or(1).unsigned_abs()))
    };
    node.engine_cpus.get_or_try_init(ask).await.copied()
}

/// CDI is preferred, because GPUs that the runtime's hook adds can vanish at a daemon-reload.
async fn has_cdi(node: &Node, assignment: &Assignment, launch: &Launch) -> Result<bool, Failure> {
    if assignment.gpus.is_empty() || launch.role.image.is_none() {
        return Ok(false);
    }
    let known = node.engine.info().await.map_err(docker_failure)?.discovered_devices;
    let known: Vec<String> = known.into_iter().flatten().filter_map(|device| device.id).collect();
    Ok(assignment.gpus.iter().all(|gpu| known.contains(&cdi_name(gpu))))
}

/// Makes the attempt's files and pins, and describes the container that uses them. This blocks.
fn lay_out(
    node: &Node,
    owner: &Owner,
    assignment: &Assignment,
    launch: &Launch,
    image: &Image,
    facts: Facts,
) -> Result<ContainerCreateBody, Failure> {
    let account = Account::look_up(&launch.user)?;
    if !account.runs_the_agent() && !nix::unistd::geteuid().is_root() {
        return Err(Failure::Job(format!(
            "the agent on {} is not root, so it runs the jobs of its own user only",
            owner.node
        )));
    }
    let with_image = launch.role.image.is_some();
    let gpu_access = match () {
        () if assignment.gpus.is_empty() || node.config.fake_gpus.is_some() => GpuAccess::None,
        () if facts.has_cdi => GpuAccess::Cdi,
        () if with_image => GpuAccess::NvidiaRuntime,
        () => {
            let probe = node.probe.borrow().clone().unwrap_or_default();
            GpuAccess::DeviceFiles(devices::device_files(&assignment.gpus, &probe)?)
        }
    };

    let folder = node.store.attempt(assignment.id);
    let log_limit = node.config.limits.log_size;
    folder.create(&launch.user, log_limit)?;
    mounts::unpin_all(&folder.pins)?;
    let hidden = [node.config.hidden.as_slice(), std::slice::from_ref(&node.store.root)].concat();
    let view = View::build(launch, &account, &hidden, &folder.pins)?;
    // Docker would make these as root, and an agent that is not root could never remove them.
    for inside in
        view.binds.iter().filter_map(|bind| bind.target.parent()?.strip_prefix("/tmp").ok())
    {
        std::fs::create_dir_all(folder.scratch("tmp").join(inside))?;
    }

    // An image gets a spare home, or packages in the real one would override the image's.
    let is_mounted =
        |home: &Path| !with_image && view.on_host(home).is_some_and(|real| real.is_dir());
    let home =
        launch.user.home.clone().filter(|home| launch.allowed.allows(home) && is_mounted(home));
    let home = home.unwrap_or_else(|| private("home"));
    let (passwd, group) = account.files(&home, with_image)?;
    folder.write_scratch("passwd", &passwd)?;
    folder.write_scratch("group", &group)?;

    let container = Container {
        owner,
        assignment,
        launch,
        image,
        gpu_access,
        view,
        home,
        groups: account.groups.iter().map(ToString::to_string).collect(),
        folder: &folder,
        init: &node.store.init,
        log_limit,
        engine_cpus: facts.engine_cpus,
        lock_memory: facts.lock_memory,
    };
    container.request()
}
