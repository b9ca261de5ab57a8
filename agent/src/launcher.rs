//! Makes and starts one attempt's container.

use std::{
    fs::File,
    path::Path,
    sync::{Arc, atomic::Ordering},
};

use bollard::models::ContainerCreateBody;
use remuda_bundles::make_folders;
use remuda_common::{
    control::{Assignment, Launch, LaunchAnswer, Main, Progress},
    files::WORKSPACE,
    units::{Bytes, Cpus},
};
use remuda_init::{setup::STEP_KEY, verdict};

use crate::{
    Node,
    account::Account,
    cleanup,
    devices::{self, GpuAccess, cdi_name},
    disks,
    docker::{
        self, CONFLICT, Owner,
        images::{Image, pull_failure},
        request::{Container, private},
    },
    failure::Failure,
    files,
    mounts::View,
    network, off_thread, scripts,
    trace::Trace,
};

/// Docker's words for a mount that does not suit its target, or a limit too small to start under.
const OF_THE_JOB: [&str; 5] =
    ["not a directory", "is a directory", "duplicate mount point", "oom-killed", "memory limit"];

fn docker_failure(error: docker::Error) -> Failure {
    let text = error.to_string();
    match error {
        docker::Error::NoAnswer { .. } => error.into(),
        docker::Error::Refused { status: CONFLICT, .. } => Failure::Passing(text),
        _ if OF_THE_JOB.iter().any(|words| text.to_lowercase().contains(words)) => {
            // The cause is at the end, behind the name of every layer that passed it on.
            let of_mount =
                text.split_once("to rootfs at ").map(|(_, end)| format!("cannot mount at {end}"));
            Failure::Job(of_mount.unwrap_or(text))
        }
        _ => Failure::Node(text),
    }
}

pub(crate) struct Prepared {
    launch: Arc<Launch>,
    image: Image,
    borrowed: files::Borrowed,
    trace: Trace,
    /// Keeps the image from being cleaned away.
    in_hand: Arc<String>,
}

impl Prepared {
    pub fn memory(&self) -> Bytes {
        self.launch.memory
    }
}

/// A pull that fills Docker's disk harms the jobs that run.
async fn require_room_to_pull(node: &Arc<Node>) -> Result<(), Failure> {
    if let Err(error) = cleanup::remove_images(node).await {
        tracing::warn!("cannot remove unused images: {error:#}");
    }
    let least = node.config.limits.least_free_for_pulls;
    match cleanup::free_for_docker(node).await? {
        Some((folder, free)) if free < least => Err(Failure::Node(format!(
            "the disk of {folder} is too full for a pull: less than {least} is free"
        ))),
        _ => Ok(()),
    }
}

/// An image that somebody pulled with their login is not for others just because it is here.
async fn image_for(
    node: &Arc<Node>,
    launch: &Launch,
    trace: &Trace,
    show: impl FnMut(Progress),
) -> Result<Image, Failure> {
    let Some(name) = &launch.role.image else { return node.engine.node_image().await };
    let (user, login) = (launch.user.name.clone(), launch.registry_login.as_ref());
    let found = node.engine.find_image(name).await.map_err(pull_failure)?;
    let is_new_here = found.is_none();
    if let Some(image) = found {
        let asked = (node.clone(), image.id.clone(), user.clone());
        if off_thread(move || asked.0.store.may_use_image(&asked.1, &asked.2)).await? {
            trace.say(format!("the node has the image {name}")).await;
            return note_use(node, image, false).await;
        }
    }
    require_room_to_pull(node).await?;
    trace.say(format!("pulling {name}")).await;
    let image = node.engine.pull(name, login, node.config.limits.pull_stall, show).await?;
    let pulled = (node.clone(), image.id.clone(), login.is_some());
    off_thread(move || pulled.0.store.note_pull(&pulled.1, &user, pulled.2)).await?;
    note_use(node, image, is_new_here).await
}

async fn note_use(node: &Arc<Node>, image: Image, is_new_here: bool) -> Result<Image, Failure> {
    let node = node.clone();
    Ok(off_thread(move || cleanup::note_use(&node, &image, is_new_here).map(|()| image)).await?)
}

/// Everything up to the request for the container. This may be abandoned at any point.
pub(crate) async fn prepare(
    node: &Arc<Node>,
    owner: &Owner,
    assignment: &Assignment,
    mut show: impl FnMut(Progress),
) -> Result<Prepared, Failure> {
    let answer = node.bus.fetch_launch(assignment.id).await;
    let answer = answer
        .map_err(|error| Failure::Node(format!("its agent is too old for this job: {error}")))?;
    let launch: Arc<Launch> = match answer {
        LaunchAnswer::Go(launch) => launch.into(),
        LaunchAnswer::Refused(why) => return Err(Failure::Job(why)),
    };
    let own_uid = nix::unistd::geteuid();
    if own_uid.as_raw() != launch.user.uid && !own_uid.is_root() {
        return Err(Failure::Job(format!(
            "the agent on {} is not root, so it runs the jobs of its own user only",
            owner.node
        )));
    }
    let trace = Trace::new(&launch.link, launch.is_traced);
    scripts::before(node, assignment, &launch, || show(Progress::RunningScript)).await?;
    disks::require(node, &launch).await?;
    let image = image_for(node, &launch, &trace, &mut show).await?;
    let in_hand = Arc::new(image.id.clone());
    node.images_in_hand.send_modify(|all| {
        all.retain(|held| held.strong_count() > 0);
        all.push(Arc::downgrade(&in_hand));
    });

    let (folder, log_limit) = (node.store.attempt(assignment.id), node.config.limits.log_size);
    let made = (folder.clone(), launch.user.clone());
    off_thread(move || made.0.create(&made.1, log_limit)).await?;
    let borrowed = files::stage(node, &folder, &launch, &trace, show).await?;
    let staged = (node.clone(), launch.clone());
    let note = move || {
        let (node, Launch { user, staging, .. }) = (&staged.0, &*staged.1);
        staging
            .iter()
            .flat_map(|staging| staging.files.digests())
            .try_for_each(|digest| node.cache.note_whole(&user.name, digest))
    };
    if let Err(error) = off_thread(note).await {
        tracing::warn!("cannot note what is cached: {error}");
    }
    Ok(Prepared { launch, image, borrowed, trace, in_hand })
}

/// After a failure the container may exist and may even run. Only inspecting it can tell.
pub(crate) async fn start(
    node: &Arc<Node>,
    owner: &Owner,
    assignment: &Assignment,
    Prepared { launch, image, borrowed, trace, in_hand: _in_hand }: Prepared,
) -> Result<(), Failure> {
    trace.say("making its container".to_owned()).await;
    let name = owner.container_name(assignment.id);
    let log = node.store.attempt(assignment.id).log();
    let lock_memory = !node.memlock_refused.load(Ordering::Relaxed);
    let facts = Facts {
        engine_cpus: engine_cpus(node).await?,
        has_cdi: has_cdi(node, assignment, &launch).await?,
        lock_memory,
    };
    let work = (node.clone(), owner.clone(), assignment.clone());
    let request =
        off_thread(move || lay_out(&work.0, &work.1, &work.2, &launch, &image, facts, borrowed));
    let patience = node.config.limits.mount_deadline;
    let hung =
        |_| Failure::TimedOut(format!("a folder of the task's has not answered for {patience}"));
    let request = tokio::time::timeout(patience.duration(), request).await.map_err(hung)??;
    let is_pinned = request.host_config.as_ref().is_some_and(|host| host.cpuset_cpus.is_some());
    // Docker may be confined to other CPUs than those near the GPUs.
    let failure = |error: docker::Error| {
        let text = error.to_string();
        if is_pinned
            && ["CPUs are not available", "cpuset"].iter().any(|words| text.contains(words))
        {
            tracing::warn!("tasks will not be kept near their GPUs: {text}");
            node.pinning_refused.store(true, Ordering::Relaxed);
            return Failure::Passing(text);
        }
        docker_failure(error)
    };
    node.engine.create(&name, request).await.map_err(failure)?;
    off_thread(move || verdict::expect(&log)).await?;
    node.engine.start(&name).await.map_err(|error| {
        if lock_memory && error.to_string().contains("rlimit") {
            node.memlock_refused.store(true, Ordering::Relaxed);
            node.recheck.notify_one();
            return Failure::Passing(error.to_string());
        }
        failure(error)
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
    borrowed: files::Borrowed,
) -> Result<ContainerCreateBody, Failure> {
    let account = Account::look_up(&launch.user)?;
    let with_image = launch.role.image.is_some();
    let probe = node.probe.borrow().clone().unwrap_or_default();
    let gpu_access = match () {
        () if assignment.gpus.is_empty() || node.config.fake_gpus.is_some() => GpuAccess::None,
        () if facts.has_cdi => GpuAccess::Cdi,
        () if with_image => {
            let files = devices::device_files(&assignment.gpus, &probe);
            node.has_fragile_gpus.store(files.is_err(), Ordering::Relaxed);
            GpuAccess::NvidiaRuntime(files.unwrap_or_default())
        }
        () => GpuAccess::DeviceFiles(devices::device_files(&assignment.gpus, &probe)?),
    };
    let folder = node.store.attempt(assignment.id);
    let view = View::build(launch, &account, &node.hidden(), &folder.pins)?;
    files::plan_saving(&folder, launch, &view, borrowed)?;
    // Docker would make these as root, and an agent that is not root could never remove them.
    for inside in
        view.binds.iter().filter_map(|bind| bind.target.parent()?.strip_prefix("/tmp").ok())
    {
        std::fs::create_dir_all(folder.scratch("tmp").join(inside))?;
    }

    let inside =
        view.binds.iter().filter_map(|bind| bind.target.parent()?.strip_prefix(WORKSPACE).ok());
    for inside in inside.filter(|_| launch.has_workspace()) {
        let made = account
            .act_in(&File::open(folder.workspace())?, || make_folders(".".as_ref(), inside))?;
        made.map_err(|error| Failure::Job(format!("cannot mount in {WORKSPACE}: {error}")))?;
    }

    // An image gets a spare home, or packages in the real one would override the image's.
    let is_mounted = |home: &Path| {
        !with_image
            && view.on_host(home).is_some_and(|real| account.act(|| real.is_dir()).unwrap_or(false))
    };
    let home =
        launch.user.home.clone().filter(|home| launch.allowed.allows(home) && is_mounted(home));
    let home = home.unwrap_or_else(|| private("home"));
    let (passwd, group) = account.files(&home, with_image)?;
    folder.write_scratch("passwd", &passwd, 0o644)?;
    folder.write_scratch("group", &group, 0o644)?;
    if let Some(network) = &launch.network {
        network::require_free(network.ports)?;
        folder.write_scratch("hosts", &network::hosts_file(network, &owner.node)?, 0o644)?;
    }
    let mut secrets =
        Vec::from_iter(launch.secrets.iter().map(|(name, value)| (name.as_str(), value)));
    if let Main::Slurm { script, step_key, .. } = &launch.main {
        secrets.push((STEP_KEY, step_key));
        folder.write_scratch("script", script.as_ref().map_or("", |(text, _)| text), 0o755)?;
    }
    folder.write_secrets(
        &launch.user,
        &String::from_iter(secrets.iter().map(|(name, value)| format!("{name}={}\0", value.0))),
    )?;

    let container = Container {
        owner,
        assignment,
        launch,
        image,
        gpu_access,
        near_cpus: devices::near_cpus(&assignment.gpus, &probe, launch.cpus)
            .filter(|_| !node.pinning_refused.load(Ordering::Relaxed)),
        view,
        home,
        groups: account.groups.iter().map(ToString::to_string).collect(),
        folder: &folder,
        init: &node.store.init,
        node_env: &node.config.env,
        infiniband: devices::infiniband(node.config.infiniband.as_deref())?,
        log_limit: node.config.limits.log_size,
        engine_cpus: facts.engine_cpus,
        lock_memory: facts.lock_memory,
    };
    container.request()
}
