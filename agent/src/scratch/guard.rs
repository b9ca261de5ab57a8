//! Watches the disks that tasks write to, and stops the tasks that take too much of them.

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream};
use remuda_client::lock;
use remuda_common::{
    base::{ids::AttemptId, units::Bytes},
    job::ending::{Exit, NextTry, ScratchExcess},
    protocol::agent::Ended,
};
use remuda_wire::uptime::Uptime;
use tokio::time::sleep;

use super::{
    freezer::Hold,
    shares::{Holding, Offender, capacity, find_offender},
    task::{Container, ShareTerms, Task},
    walks::{Measured, Walk, collect_walks, measure_one, wait_for_walks},
};
use crate::{
    base::{Trigger, off_thread},
    config::Limits,
    disk::{Ballast, Device, DiskResource, Level, Levels},
    failure::Failure,
    files::Cache,
    runtime::{ContainerEngine, ContainerName},
    state_dir::{AttemptDirectory, StateDir},
};

/// A disk is read the more often, the sooner tasks could reach its reserve.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A disk that stays low is judged again each time that it has lost this part of its reserve.
const STEPS_PER_RESERVE: u64 = 16;
/// How long the other tasks stay frozen while one task's files are counted.
const MAX_WAIT_FOR_WALKS: Duration = Duration::from_secs(3);
/// How long the other tasks stay frozen while an offender's files are removed.
const MAX_HOLD: Duration = Duration::from_secs(10);
/// The time between two updates of a frozen task's freezer.
const FREEZE_INTERVAL: Duration = Duration::from_millis(50);
/// The time between two checks of the tasks' stated limits.
const LIMIT_INTERVAL: Duration = Duration::from_secs(1);
/// After measuring tasks that are running, the guard rests for this many times as long.
const REST_FACTOR: u32 = 10;
const MEASURED_AT_ONCE: usize = 8;

/// The time during which a disk is low on one resource.
struct Shortage {
    /// The most that has been free since the tasks were last judged.
    free_when_judged: u64,
    used_at_first: BTreeMap<AttemptId, u64>,
}

/// One resource of a disk, as it was when the tasks were last measured with room to spare. It shows
/// whose growth has caused a shortage.
struct Survey {
    free: u64,
    capacity: u64,
    used: BTreeMap<AttemptId, u64>,
}

/// What one check of the disks leaves for the next.
#[derive(Default)]
struct CheckState {
    shortages: BTreeMap<(Device, DiskResource), Shortage>,
    /// The walks that a judgement has not waited for. Each keeps only its own task frozen.
    slow_walks: BTreeMap<AttemptId, Walk>,
}

/// Holds each task to its share of the node's disks, and keeps a reserve on each.
pub struct DiskGuard {
    engine: Arc<dyn ContainerEngine>,
    cache: Arc<Cache>,
    stated_reserve: Option<Bytes>,
    /// How much of a log directory does not count as its task's.
    log_allowance: Bytes,
    uptime: Arc<Uptime>,
    /// The disk of the state directory, which has the ballast and the cache.
    own_device: Device,
    /// A lasting directory on each disk that tasks have been seen to write to.
    disks: Mutex<BTreeMap<Device, PathBuf>>,
    ballast: Mutex<Ballast>,
    tasks: Mutex<BTreeMap<AttemptId, Arc<Task>>>,
    has_new_task: Trigger,
    has_frozen_task: Trigger,
    must_judge_again: AtomicBool,
    must_survey_again: AtomicBool,
    surveys: Mutex<BTreeMap<(Device, DiskResource), Survey>>,
    /// Held while the disks are checked.
    check_state: tokio::sync::Mutex<CheckState>,
}

/// What the supervisors tell the guard.
impl DiskGuard {
    pub async fn open(
        state_dir: Arc<StateDir>,
        engine: Arc<dyn ContainerEngine>,
        cache: Arc<Cache>,
        uptime: Arc<Uptime>,
        limits: Limits,
    ) -> io::Result<Arc<Self>> {
        let root = state_dir.root.clone();
        let own_device = tokio::fs::metadata(&root).await?.dev();
        let for_tasks = uptime.clone();
        let tasks = off_thread(move || recover_tasks(&state_dir, &for_tasks)).await?;
        Ok(Arc::new(Self {
            engine,
            cache,
            stated_reserve: limits.reserve_disk,
            log_allowance: limits.log_buffer,
            uptime,
            own_device,
            ballast: Mutex::new(Ballast::new(root.clone())),
            disks: Mutex::new(BTreeMap::from([(own_device, root)])),
            tasks: Mutex::new(tasks),
            must_judge_again: AtomicBool::new(false),
            has_new_task: Trigger::default(),
            has_frozen_task: Trigger::default(),
            must_survey_again: AtomicBool::new(false),
            surveys: Mutex::default(),
            check_state: tokio::sync::Mutex::default(),
        }))
    }

    fn task(&self, directory: &AttemptDirectory) -> Arc<Task> {
        let new = || {
            self.has_new_task.fire();
            Arc::new(Task::new(directory.clone(), self.uptime.clone()))
        };
        lock(&self.tasks).entry(directory.id).or_insert_with(new).clone()
    }

    /// Runs an attempt's preparation, and drops it if its inputs take too much of the disk.
    pub async fn while_preparing<T>(
        &self,
        directory: &AttemptDirectory,
        preparing: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.forget(directory.id);
        let mut excess = self.task(directory).excess.subscribe();
        let stopped = async { excess.wait_for(Option::is_some).await.ok().and_then(|why| *why) };
        tokio::select! {
            prepared = preparing => prepared,
            Some(excess) = stopped => {
                let detail = format!("staging was stopped for {excess}");
                Err(match excess {
                    ScratchExcess::Limit { .. } => Failure::Staging(detail),
                    _ => Failure::Retry(detail, NextTry::Later),
                })
            }
        }
    }

    pub async fn on_running(
        &self,
        directory: &AttemptDirectory,
        name: ContainerName,
        init_pid: Option<u32>,
    ) {
        let task = self.task(directory);
        if task.state().container.is_some() {
            return;
        }
        let to_attach = task.clone();
        if let Some(pid) = init_pid
            && let Err(error) = off_thread(move || to_attach.attach(pid)).await
        {
            tracing::warn!(attempt = %directory.id, "cannot note its cgroup: {error}");
        }
        lock(&task.state).container = Some(Container { name, since: Instant::now() });
        if task.state().is_partly_measured {
            self.must_judge_again.store(true, Ordering::Relaxed);
        }
        // The task may have been judged while its container was starting.
        let excess = *task.excess.borrow();
        if let Some(excess) = excess {
            task.stop(excess, &*self.engine).await;
        }
    }

    /// Gives the reason if the task was stopped here, and then frees its space without waiting for a
    /// head. A head on the same disk may need that space to record the ending.
    pub async fn on_ended(self: &Arc<Self>, directory: &AttemptDirectory, ended: &mut Ended) {
        let task = self.task(directory);
        let has_failed = ended.ran.is_some() && ended.exit != Exit::SUCCESS;
        if has_failed {
            // The task may have filled the disk and failed of that, between two checks.
            self.check_disks().await;
        }
        lock(&task.state).has_ended = true;
        if !has_failed {
            return;
        }
        let excess = off_thread(move || {
            let excess = task.recorded_excess()?;
            if let Err(error) = task.directory.remove_temporary_files() {
                tracing::warn!(attempt = %task.directory.id, "cannot free its space yet: {error}");
            }
            Some(excess)
        });
        if let Some(excess) = excess.await {
            ended.exit = Exit::OverScratch { excess };
        }
    }

    /// The attempt's files are gone.
    pub fn forget(&self, id: AttemptId) {
        lock(&self.tasks).remove(&id);
    }
}

/// The guard's own work.
impl DiskGuard {
    pub async fn run(self: &Arc<Self>) -> anyhow::Result<()> {
        let watch_disks = async {
            loop {
                if self.all_tasks().is_empty() {
                    self.has_new_task.fired().await;
                }
                let interval = self.check_disks().await;
                sleep(interval).await;
            }
        };
        let watch_limits = async {
            loop {
                let began = Instant::now();
                self.check_limits().await;
                sleep(LIMIT_INTERVAL.max(began.elapsed() * REST_FACTOR)).await;
            }
        };
        let watch_containers = async {
            loop {
                sleep(LIMIT_INTERVAL).await;
                self.find_new_disks().await;
            }
        };
        let watch_growth = async {
            loop {
                let began = Instant::now();
                self.survey().await;
                sleep(LIMIT_INTERVAL.max(began.elapsed() * REST_FACTOR)).await;
            }
        };
        let watch_frozen = async {
            loop {
                while self.update_freezes().await {
                    sleep(FREEZE_INTERVAL).await;
                }
                self.has_frozen_task.fired().await;
            }
        };
        tokio::select! {
            never = watch_growth => never,
            never = watch_frozen => never,
            never = watch_disks => never,
            never = watch_limits => never,
            never = watch_containers => never,
        }
    }

    fn all_tasks(&self) -> Vec<Arc<Task>> {
        lock(&self.tasks).values().cloned().collect()
    }

    /// Freezes the tasks that are held, and thaws the others. Returns whether any is frozen or held.
    async fn update_freezes(&self) -> bool {
        let tasks = self.all_tasks();
        off_thread(move || {
            let mut is_any_frozen = false;
            for task in tasks {
                is_any_frozen |= task.update_freeze();
            }
            is_any_frozen
        })
        .await
    }

    /// Finds the engine's disks. A container that ends at once costs no call to the engine.
    async fn find_new_disks(&self) {
        for task in self.all_tasks() {
            let state = task.state();
            let has_lasted =
                state.container.is_some_and(|one| one.since.elapsed() > LIMIT_INTERVAL);
            if !has_lasted || state.has_ended || state.are_disks_watched {
                continue;
            }
            task.find_storage(&*self.engine).await;
            if task.state().storage.is_none() {
                continue;
            }
            lock(&task.state).are_disks_watched = true;
            let mount_points = off_thread(move || {
                let directories = task.directories().into_iter();
                directories.map(|(device, path)| (device, mount_point(device, path))).collect()
            });
            let mount_points: Vec<_> = mount_points.await;
            for (device, directory) in mount_points {
                lock(&self.disks).entry(device).or_insert(directory);
            }
            self.must_survey_again.store(true, Ordering::Relaxed);
        }
    }

    /// Measures tasks while they run.
    async fn measure(&self, tasks: Vec<Arc<Task>>) -> Vec<Measured> {
        let log_allowance = self.log_allowance;
        let walks = stream::iter(tasks).map(move |task| measure_one(task, log_allowance));
        walks.buffered(MEASURED_AT_ONCE).collect().await
    }

    /// Notes what the tasks use of each disk that has room to spare, if such a disk has changed.
    async fn survey(self: &Arc<Self>) {
        let tasks = self.all_tasks();
        if tasks.is_empty() {
            lock(&self.surveys).clear();
            return;
        }
        let before = self.read_disks_off_thread().await;
        let is_forced = self.must_survey_again.swap(false, Ordering::Relaxed);
        if !is_forced && !self.is_survey_stale(&before) {
            return;
        }
        let measured = self.measure(tasks).await;
        for (device, levels) in self.read_disks_off_thread().await {
            let Some(earlier) = before.get(&device) else { continue };
            for resource in DiskResource::ALL {
                let earlier = earlier.of(resource);
                let mut level = levels.of(resource);
                if earlier.is_low() || level.is_low() {
                    continue;
                }
                let mut used = BTreeMap::new();
                for one in &measured {
                    used.insert(one.task.directory.id, one.used(device, resource).unwrap_or(0));
                }
                level.free = level.free.max(earlier.free);
                let capacity = capacity(level, used.values().sum());
                let survey = Survey { free: earlier.free, capacity, used };
                lock(&self.surveys).insert((device, resource), survey);
            }
        }
    }

    fn is_survey_stale(&self, disks: &BTreeMap<Device, Levels>) -> bool {
        let surveys = lock(&self.surveys);
        for (device, levels) in disks {
            for resource in DiskResource::ALL {
                let level = levels.of(resource);
                let step = level.reserve / STEPS_PER_RESERVE;
                let survey = surveys.get(&(*device, resource));
                let has_moved = survey.is_none_or(|survey| survey.free.abs_diff(level.free) > step);
                if has_moved && level.reserve > 0 && !level.is_low() {
                    return true;
                }
            }
        }
        false
    }

    /// Stops the tasks that have passed the size that they asked for.
    async fn check_limits(&self) {
        let mut tasks = self.all_tasks();
        if tasks.is_empty() {
            return;
        }
        let limited = off_thread(move || {
            tasks.retain(|task| {
                let stated = ShareTerms::load(&task.directory).and_then(|terms| terms.stated);
                stated.is_some() && !task.is_leaving()
            });
            tasks
        });
        let limited = limited.await;
        join_all(limited.iter().map(|task| task.find_storage(&*self.engine))).await;
        for Measured { task, terms, usage } in self.measure(limited).await {
            let Some(limit_bytes) = terms.and_then(|terms| terms.stated) else { continue };
            let by_disk = usage.unwrap_or_default().by_disk;
            let used_bytes: Bytes = by_disk.values().map(|on_disk| on_disk.bytes).sum();
            if used_bytes > limit_bytes && !task.is_leaving() {
                task.stop(ScratchExcess::Limit { used_bytes, limit_bytes }, &*self.engine).await;
            }
        }
    }

    /// This blocks.
    fn read_disks(&self) -> BTreeMap<Device, Levels> {
        let disks = lock(&self.disks).clone();
        // A disk that cannot be read cannot be written either, and the node's status names that fault.
        let read = |(device, directory): (Device, PathBuf)| {
            Some((device, Levels::read(&directory, self.stated_reserve).ok()?))
        };
        disks.into_iter().filter_map(read).collect()
    }

    /// Judges the tasks if a disk has fallen low, or lower. Returns when the next check is due.
    async fn check_disks(self: &Arc<Self>) -> Duration {
        let mut state = self.check_state.lock().await;
        let has_slow_walk_ended = state.slow_walks.values().any(Walk::has_ended);
        let shortages = &mut state.shortages;
        let guard = self.clone();
        let disks = off_thread(move || {
            let disks = guard.read_disks();
            if let Some(own) = disks.get(&guard.own_device) {
                lock(&guard.ballast).refill(own.space);
            }
            disks
        });
        let mut interval = MAX_POLL_INTERVAL;
        let mut is_due =
            self.must_judge_again.swap(false, Ordering::Relaxed) && !shortages.is_empty();
        for (device, levels) in disks.await {
            for resource in DiskResource::ALL {
                let level = levels.of(resource);
                if !level.is_low() {
                    shortages.remove(&(device, resource));
                }
                let threshold = match shortages.get_mut(&(device, resource)) {
                    None => level.reserve,
                    Some(shortage) => {
                        shortage.free_when_judged = shortage.free_when_judged.max(level.free);
                        shortage.free_when_judged.saturating_sub(level.reserve / STEPS_PER_RESERVE)
                    }
                };
                is_due |= level.free < threshold;
                if threshold > 0 {
                    let margin = level.free.saturating_sub(threshold);
                    let seconds = (margin as f64 / resource.max_rate() as f64).min(1.0);
                    interval = interval.min(Duration::from_secs_f64(seconds));
                }
            }
        }
        if is_due || has_slow_walk_ended {
            self.judge(&mut state).await;
        }
        interval.max(MIN_POLL_INTERVAL)
    }

    /// Freezes the tasks first, because measuring them can take longer than filling the reserve does.
    /// A task whose walk is slow stays frozen alone, and is judged when that walk has ended.
    async fn judge(self: &Arc<Self>, state: &mut CheckState) {
        let mut earlier_walks = std::mem::take(&mut state.slow_walks);
        let mut walks = Vec::new();
        let mut to_walk = Vec::new();
        for task in self.all_tasks() {
            if let Some(walk) = earlier_walks.remove(&task.directory.id) {
                walks.push(walk);
                continue;
            }
            {
                let mut task_state = lock(&task.state);
                task_state.is_partly_measured = task_state.container.is_none();
            }
            let hold = task.freezer.hold();
            to_walk.push((task, hold));
        }
        // This comes first, so that the tasks are thawed even if the judgement is cancelled.
        self.has_frozen_task.fire();
        self.update_freezes().await;
        let guard = self.clone();
        off_thread(move || guard.give_up_own_space()).await;

        // Files that are removed or added during the measurement must not make a disk look fuller.
        let before = self.read_disks_off_thread().await;
        let new_walks = to_walk
            .into_iter()
            .map(|(task, hold)| Walk::start(task, hold, self.engine.clone(), self.log_allowance));
        let mut new_walks: Vec<_> = new_walks.collect();
        wait_for_walks(&mut new_walks, MAX_WAIT_FOR_WALKS).await;
        walks.extend(new_walks);
        let (measured, holds) = collect_walks(walks, &mut state.slow_walks);
        let shortages = &mut state.shortages;
        let after = self.read_disks_off_thread().await;

        let mut has_stopped_any = false;
        for (device, levels) in after {
            for resource in DiskResource::ALL {
                let mut level = levels.of(resource);
                let earlier = before.get(&device).map_or(0, |levels| levels.of(resource).free);
                level.free = level.free.max(earlier);
                if level.is_low() {
                    let shortage = shortages.entry((device, resource)).or_insert_with(|| {
                        Shortage { free_when_judged: 0, used_at_first: BTreeMap::new() }
                    });
                    shortage.free_when_judged = level.free;
                    let (holdings, capacity_before) = {
                        let surveys = lock(&self.surveys);
                        let survey = surveys.get(&(device, resource));
                        let holdings = holdings(&measured, device, resource, shortage, survey);
                        (holdings, survey.map(|survey| survey.capacity))
                    };
                    has_stopped_any |= self
                        .stop_offenders(&measured, holdings, resource, level, capacity_before)
                        .await;
                }
            }
        }
        if has_stopped_any {
            self.hold_until_room(holds);
        }
    }

    async fn read_disks_off_thread(self: &Arc<Self>) -> BTreeMap<Device, Levels> {
        let guard = self.clone();
        off_thread(move || guard.read_disks()).await
    }

    /// Shrinks the cache before any task is blamed, and gives up the ballast if need be. This blocks.
    fn give_up_own_space(&self) {
        let Some(Levels { space, .. }) = self.read_disks().remove(&self.own_device) else { return };
        if space.is_critical() {
            lock(&self.ballast).release();
        }
        if space.is_low()
            && let Err(error) = self.cache.make_room(Bytes(space.reserve.saturating_mul(2)))
        {
            tracing::warn!("cannot shrink the cache: {error}");
        }
    }

    /// Returns whether there were any.
    async fn stop_offenders(
        &self,
        measured: &[Measured],
        mut holdings: Vec<Holding>,
        resource: DiskResource,
        level: Level,
        capacity_before: Option<u64>,
    ) -> bool {
        let mut has_stopped_any = false;
        while let Some(Offender { position, share }) =
            find_offender(level, capacity_before, resource.negligible(), &holdings)
        {
            let Holding { used, stated, .. } = holdings[position];
            let excess = match (resource, stated) {
                (DiskResource::Inodes, _) => ScratchExcess::Files { files: used, share },
                (DiskResource::Space, Some(_)) => {
                    ScratchExcess::Limit { used_bytes: Bytes(used), limit_bytes: Bytes(share) }
                }
                (DiskResource::Space, None) => {
                    ScratchExcess::Space { used_bytes: Bytes(used), share_bytes: Bytes(share) }
                }
            };
            measured[position].task.stop(excess, &*self.engine).await;
            holdings[position].is_leaving = true;
            has_stopped_any = true;
        }
        has_stopped_any
    }

    /// Keeps the other tasks frozen until the offenders' files have made room, so that none of their
    /// writes fails. It does not wait, because the offenders' ends are checked under the same lock.
    fn hold_until_room(self: &Arc<Self>, holds: Vec<Hold>) {
        let guard = self.clone();
        tokio::spawn(async move {
            let began = Instant::now();
            let is_critical =
                |levels: &Levels| levels.space.is_critical() || levels.inodes.is_critical();
            while began.elapsed() < MAX_HOLD
                && guard.all_tasks().iter().any(|task| task.excess.borrow().is_some())
                && guard.read_disks_off_thread().await.values().any(is_critical)
            {
                sleep(5 * MIN_POLL_INTERVAL).await;
            }
            drop(holds);
        });
    }
}

/// The attempts that still have their scratch files. This blocks.
fn recover_tasks(
    state_dir: &StateDir,
    uptime: &Arc<Uptime>,
) -> io::Result<BTreeMap<AttemptId, Arc<Task>>> {
    let mut tasks = BTreeMap::new();
    for id in state_dir.attempts()? {
        let directory = state_dir.attempt(id);
        if directory.scratch("run").exists() {
            tasks.insert(id, Arc::new(Task::recover(directory, uptime.clone())));
        }
    }
    Ok(tasks)
}

/// Each task's use of one resource of a disk, in the order of `measured`.
fn holdings(
    measured: &[Measured],
    device: Device,
    resource: DiskResource,
    shortage: &mut Shortage,
    survey: Option<&Survey>,
) -> Vec<Holding> {
    let largest = measured.iter().filter_map(|one| Some(one.terms?.memory.0)).max();
    let mut holdings = Vec::new();
    let mut used_at_first = BTreeMap::new();
    for one in measured {
        let Measured { task, terms, usage } = one;
        let id = task.directory.id;
        let used = one.used(device, resource);
        let at_first = shortage.used_at_first.get(&id).copied().or(used);
        if let Some(at_first) = at_first {
            used_at_first.insert(id, at_first);
        }
        let surveyed = survey.and_then(|survey| survey.used.get(&id).copied());
        let used_before = if task.is_recovered { surveyed.or(at_first) } else { surveyed };
        let stated = match resource {
            DiskResource::Space => terms.and_then(|terms| terms.stated),
            DiskResource::Inodes => None,
        };
        holdings.push(Holding {
            used: used.unwrap_or(0),
            stated: stated.map(|size| size.0),
            weight: terms.map(|terms| terms.memory.0).or(largest).unwrap_or(1),
            used_before: used_before.unwrap_or(0),
            used_at_first: at_first.unwrap_or(0),
            is_leaving: task.is_leaving(),
            is_partly_counted: !usage.as_ref().is_some_and(|usage| usage.is_whole),
        });
    }
    shortage.used_at_first = used_at_first;
    holdings
}

/// The outermost directory above `directory` that is on the same disk. This blocks.
fn mount_point(device: Device, mut directory: PathBuf) -> PathBuf {
    while let Some(parent) = directory.parent()
        && parent.metadata().is_ok_and(|metadata| metadata.dev() == device)
    {
        directory.pop();
    }
    directory
}
