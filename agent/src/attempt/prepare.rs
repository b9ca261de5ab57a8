//! Makes and starts one attempt's container.

use std::sync::{Arc, atomic::Ordering};

use remuda_common::{
    base::{
        ids::GpuUuid,
        units::{Bytes, yes_or_no},
    },
    job::ending::NextTry,
    protocol::agent::{Assignment, Launch, LaunchAnswer, Progress},
};
use remuda_wire::exit_marker;

use crate::{
    Node,
    attempt::{cpusets, diagnosis, layout::Layout, prolog_epilog},
    failure::Failure,
    files,
    gpu::nvidia::{image_requirement, toolkit::Injector},
    node::{disks, image_gc},
    off_thread,
    runtime::docker::{self, Owner, images::Image, pull::pull_failure},
    trace::Trace,
};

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
    if let Err(error) = image_gc::remove_images(node).await {
        tracing::warn!("cannot remove unused images: {error:#}");
    }
    let least = node.config.limits.least_free_for_pulls;
    match image_gc::free_for_docker(node).await? {
        Some((directory, free)) if free < least => Err(Failure::Retry(
            format!("the disk of {directory} is too full for a pull: less than {least} is free"),
            NextTry::Later,
        )),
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
    let user = launch.user.name.clone();
    let login = launch.registry_login.as_ref();
    let found = node.engine.find_image(name).await.map_err(|error| pull_failure(name, error))?;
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
    Ok(off_thread(move || image_gc::note_use(&node, &image, is_new_here).map(|()| image)).await?)
}

fn require_cuda(
    node: &Node,
    assignment: &Assignment,
    launch: &Launch,
    image: &Image,
) -> Result<(), Failure> {
    let variable =
        |name: &str| launch.role.env.get(name).map(String::as_str).or(image.variable(name));
    let is_waived =
        variable(image_requirement::WAIVER).is_some_and(|value| yes_or_no(value) == Ok(true));
    if assignment.gpus.is_empty() || is_waived {
        return Ok(());
    }
    let probe = node.probe.borrow();
    let needed = probe.as_ref().and_then(|probe| {
        let requirement = variable(image_requirement::REQUIREMENT)?;
        image_requirement::beyond_the_driver(
            requirement,
            probe.cuda_version?,
            probe.driver_version.as_ref()?,
        )
    });
    needed.map_or(Ok(()), |version| Err(image_requirement::failure(version)))
}

/// Everything up to the request for the container. This may be abandoned at any point.
pub(crate) async fn prepare(
    node: &Arc<Node>,
    owner: &Owner,
    assignment: &Assignment,
    mut show: impl FnMut(Progress),
) -> Result<Prepared, Failure> {
    let answer = node.bus.fetch_launch(assignment.id).await;
    let answer = answer.map_err(|error| {
        Failure::Retry(format!("the node's agent is too old for this job: {error}"), NextTry::Later)
    })?;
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
    prolog_epilog::before(node, assignment, &launch, || show(Progress::RunningScript)).await?;
    disks::require(node, &launch).await?;
    let image = image_for(node, &launch, &trace, &mut show).await?;
    require_cuda(node, assignment, &launch, &image)?;
    let in_hand = Arc::new(image.id.clone());
    node.images_in_hand.send_modify(|all| {
        all.retain(|held| held.strong_count() > 0);
        all.push(Arc::downgrade(&in_hand));
    });

    let directory = node.store.attempt(assignment.id);
    let log_limit = node.config.limits.log_size;
    let made = (directory.clone(), launch.user.clone());
    off_thread(move || made.0.create(&made.1, log_limit)).await?;
    let borrowed = files::stage(node, &directory, &launch, &trace, show).await?;
    let staged = (node.clone(), launch.clone());
    let note = move || {
        let node = &staged.0;
        let Launch { user, staging, .. } = &*staged.1;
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

/// The task's own GPUs and, if it has them whole, those of its gang's other tasks on this node.
fn gpus_to_open(assignment: &Assignment, launch: &Launch) -> Vec<GpuUuid> {
    let mut gpus = assignment.gpus.clone();
    let colocated = launch.network.as_ref().and_then(|network| network.colocated.as_ref());
    if let Some(gang) = colocated
        && !gpus.is_empty()
        && assignment.gpu_share.is_whole()
    {
        gpus.extend(gang.gpus.iter().filter(|gpu| !assignment.gpus.contains(gpu)).cloned());
    }
    gpus
}

async fn injector_for(
    node: &Node,
    launch: &Launch,
    gpus: &[GpuUuid],
) -> Result<Option<Injector>, Failure> {
    if gpus.is_empty() || launch.role.image.is_none() {
        return Ok(None);
    }
    if let Some(injector) = node.toolkit.choose(&node.engine.info().await?, gpus) {
        return Ok(Some(injector));
    }
    let next_try = node.announce(|inventory| inventory.has_toolkit == Some(false)).await;
    Err(Failure::Retry("the node has no working NVIDIA container toolkit".to_owned(), next_try))
}

/// After a failure the container may exist and may even run. Only inspecting it can tell.
pub(crate) async fn start(
    node: &Arc<Node>,
    owner: &Owner,
    assignment: &Assignment,
    Prepared { launch, image, borrowed, trace, in_hand: _in_hand }: Prepared,
) -> Result<(), Failure> {
    trace.say("making its container".to_owned()).await;
    let engine = node.engine_facts().await?;
    let has_fake_gpus = node.config.fake_gpus.is_some();
    let gpus = if has_fake_gpus { Vec::new() } else { gpus_to_open(assignment, &launch) };
    let injector = injector_for(node, &launch, &gpus).await?;
    node.gpu_tests.until_done_with(&assignment.gpus).await;

    let probe = node.probe.borrow().clone().unwrap_or_default();
    let may_pin = engine.has_cpusets && !node.pinning_refused.load(Ordering::Relaxed);
    let near_cpus = cpusets::near(&assignment.gpus, &probe);
    let pinning =
        if may_pin { node.cpusets.assign(assignment.id, launch.cpus, &near_cpus) } else { None };
    let is_pinned = pinning.is_some();
    let lock_memory = !node.memlock_refused.load(Ordering::Relaxed);
    let layout = Layout {
        node: node.clone(),
        owner: owner.clone(),
        assignment: assignment.clone(),
        launch,
        image,
        probe,
        engine,
        gpus,
        injector,
        pinning,
        lock_memory,
    };
    // The shared directories and the home have answered, so a directory that hangs now is this job's own.
    let patience = node.config.limits.mount_deadline;
    let hung = |_| {
        Failure::Retry(
            format!("a folder of the task's has not answered for {patience}"),
            NextTry::Later,
        )
    };
    let laid_out = off_thread(move || layout.make(borrowed));
    let (request, devices) =
        tokio::time::timeout(patience.duration(), laid_out).await.map_err(hung)??;
    if devices.injector == Some(Injector::Hook) {
        node.has_fragile_gpus.store(devices.are_fragile, Ordering::Relaxed);
    }

    let failure = |error: docker::Error| {
        let text = error.to_string();
        // Docker may be confined to other CPUs than the agent is.
        if is_pinned
            && ["CPUs are not available", "cpuset"].iter().any(|words| text.contains(words))
        {
            tracing::warn!("tasks will not be kept on CPUs of their own: {text}");
            node.pinning_refused.store(true, Ordering::Relaxed);
            return Failure::Passing(text);
        }
        if lock_memory && text.contains("rlimit") {
            node.memlock_refused.store(true, Ordering::Relaxed);
            node.recheck.notify_one();
            return Failure::Passing(text);
        }
        diagnosis::classify(error, &devices)
    };
    let name = owner.container_name(assignment.id);
    node.engine.create(&name, request).await.map_err(failure)?;
    let log = node.store.attempt(assignment.id).log();
    off_thread(move || exit_marker::expect(&log)).await?;
    node.engine.start(&name).await.map_err(failure)
}
