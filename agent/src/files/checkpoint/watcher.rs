//! Saves the checkpoint of each running attempt whenever the job has completed a new one.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use remuda_bundles::{Error, StoreClient};
use remuda_client::routes;
use remuda_common::{
    base::ids::{AttemptId, IdempotencyKey},
    job::bundle::CheckpointPart,
    protocol::agent::{CHECKPOINT_SETTLE_TIME, CheckpointReport, CheckpointStatus},
};
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep, timeout},
};

use super::{
    CheckpointState, Scan,
    completeness::{BeforeStop, Rhythm},
    writers::has_writer,
};
use crate::{
    base::off_thread,
    files::{
        Transfers, outputs,
        plan::Plan,
        results::{Results, new_upload_key, reason},
    },
    gpu::task_usage::RunningTask,
    state_dir::{AttemptDirectory, StateDir},
};

const SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a scan is at least this many times as long as the scan took.
const SCAN_PAUSE_FACTOR: u32 = 20;
/// The pause after a save is at least this long, and at least so many times as long as the save took.
const MIN_SAVE_PAUSE: Duration = Duration::from_secs(20);
const SAVE_PAUSE_FACTOR: u32 = 4;
/// The pause after finding a file open for writing, since the search reads much of /proc.
const WRITER_PAUSE: Duration = Duration::from_secs(3);
const ERROR_PAUSE: Duration = Duration::from_secs(30);
/// The user is told once a checkpoint has had changes that are not saved for this long.
const UNSAVED_WARNING_AFTER: Duration = Duration::from_secs(600);
const STORE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stop signal may wait for a look at the checkpoint.
const STOP_SCAN_TIMEOUT: Duration = Duration::from_secs(5);

fn has_checkpoint(plan: &Plan) -> bool {
    plan.checkpoint.is_some()
}

/// Watches the checkpoints of all running attempts.
pub async fn watch_checkpoints(
    transfers: Arc<Transfers>,
    state_dir: Arc<StateDir>,
    running: watch::Receiver<Vec<RunningTask>>,
) -> anyhow::Result<()> {
    tokio::select! {
        outcome = transfers.renames.clone().follow() => Ok(outcome?),
        outcome = keep_watchers(transfers, state_dir, running) => outcome,
    }
}

/// Keeps one watcher for each running attempt.
async fn keep_watchers(
    transfers: Arc<Transfers>,
    state_dir: Arc<StateDir>,
    mut running: watch::Receiver<Vec<RunningTask>>,
) -> anyhow::Result<()> {
    let mut tasks = JoinSet::new();
    let mut watchers = BTreeMap::<AttemptId, AbortHandle>::new();
    loop {
        let ids: Vec<_> =
            running.borrow_and_update().iter().map(|task| task.assignment.id).collect();
        for (_, watcher) in watchers.extract_if(.., |id, _| !ids.contains(id)) {
            watcher.abort();
        }
        for id in ids {
            let watch = || tasks.spawn(watch_attempt(transfers.clone(), state_dir.attempt(id)));
            watchers.entry(id).or_insert_with(watch);
        }
        while let Some(ended) = tasks.try_join_next() {
            if let Err(error) = ended
                && error.is_panic()
            {
                return Err(anyhow::Error::from(error).context("a checkpoint's watcher failed"));
            }
        }
        running.changed().await?;
    }
}

async fn watch_attempt(transfers: Arc<Transfers>, directory: AttemptDirectory) {
    let id = directory.id;
    match Results::open(&transfers, &directory, has_checkpoint).await {
        Ok(Some(results)) => Watcher::new(id, results).run().await,
        Ok(None) => {}
        Err(error) => tracing::warn!(attempt = %id, "cannot watch its checkpoint: {error}"),
    }
}

async fn is_being_written(results: &Results, scan: &Scan) -> io::Result<bool> {
    let uid = results.plan.user.uid;
    let inodes = scan.inodes.clone();
    off_thread(move || has_writer(uid, &inodes)).await
}

/// Looks at an attempt's checkpoint just before the attempt gets its stop signal. Once the signal has
/// killed the job, nothing shows any more whether a file was open.
pub async fn look_before_stop(transfers: &Arc<Transfers>, directory: &AttemptDirectory) {
    let look = async {
        let Some(results) = Results::open(transfers, directory, has_checkpoint).await? else {
            return Ok(());
        };
        let scan = results.list_checkpoint().await?;
        if !is_being_written(&results, &scan).await? {
            transfers.observe(directory.id, |seen| {
                let last_complete = seen.complete.as_ref().unwrap_or(&results.baseline.restored);
                let was_complete = scan.state == *last_complete;
                seen.before_stop = Some(BeforeStop { state: scan.state, was_complete });
            });
        }
        Ok::<_, Error>(())
    };
    if let Err(error) = timeout(STOP_SCAN_TIMEOUT, look)
        .await
        .unwrap_or_else(|late| Err(io::Error::from(late).into()))
    {
        tracing::warn!(attempt = %directory.id, "cannot look at its checkpoint: {error}");
    }
}

/// The watcher of one attempt's checkpoint.
struct Watcher {
    id: AttemptId,
    results: Results,
    /// What the latest scan has found, and when that was first found.
    state: CheckpointState,
    state_since: Instant,
    is_complete: bool,
    rhythm: Rhythm,
    /// `state` as it is in the store, and when the coordinator was last told so.
    stored: Option<(CheckpointPart, Instant)>,
    /// Since when the checkpoint has had changes that are not saved.
    unsaved_since: Option<Instant>,
    next_save_at: Instant,
}

impl Watcher {
    fn new(id: AttemptId, results: Results) -> Self {
        let now = Instant::now();
        Self {
            id,
            state: results.baseline.restored.clone(),
            results,
            state_since: now,
            is_complete: false,
            rhythm: Rhythm::default(),
            stored: None,
            unsaved_since: None,
            next_save_at: now,
        }
    }

    async fn run(mut self) {
        let mut pause = SCAN_INTERVAL;
        loop {
            sleep(pause).await;
            pause = match self.step().await {
                Ok(pause) => pause,
                Err(error) => {
                    let reason = reason(error);
                    tracing::warn!(attempt = %self.id, "its checkpoint is not saved: {reason}");
                    self.report_blocked(&reason).await;
                    ERROR_PAUSE
                }
            };
        }
    }

    /// Looks at the checkpoint, and saves it if that is due. Returns the pause before the next look.
    async fn step(&mut self) -> Result<Duration, Error> {
        let began = Instant::now();
        let scan = self.results.list_checkpoint_with_renames(self.id).await?;
        let pause = SCAN_INTERVAL.max(began.elapsed() * SCAN_PAUSE_FACTOR).min(ERROR_PAUSE);
        if scan.state != self.state {
            self.on_change(scan.state.clone());
        }
        let unchanged_for = began.saturating_duration_since(self.state_since);
        let has_settled = unchanged_for >= CHECKPOINT_SETTLE_TIME;
        if has_settled {
            self.rhythm = Rhythm::default();
        }
        let is_in_rhythm = scan.burst.as_ref().is_some_and(|burst| self.rhythm.follows(burst));
        if self.stored.is_some() {
            self.repeat_offer(unchanged_for).await?;
            return Ok(pause);
        }
        // The rest of a gang needs to hear even from a task that has written nothing.
        if self.unsaved_since.is_none() && !self.results.plan.is_in_gang {
            return Ok(pause);
        }
        if self.unsaved_since.is_some_and(|since| since.elapsed() > UNSAVED_WARNING_AFTER) {
            self.unsaved_since = Some(Instant::now());
            self.report_blocked("it keeps changing, or one of its files stays open for writing")
                .await;
        }

        let is_due = Instant::now() >= self.next_save_at;
        if !self.is_complete && (has_settled || (is_in_rhythm && is_due)) {
            if is_being_written(&self.results, &scan).await? {
                return Ok(pause.max(WRITER_PAUSE));
            }
            self.is_complete = true;
            self.results
                .transfers
                .observe(self.id, |seen| seen.complete = Some(scan.state.clone()));
        }
        if self.is_complete && is_due {
            self.save(scan).await?;
        }
        Ok(pause)
    }

    fn on_change(&mut self, state: CheckpointState) {
        self.state = state;
        self.state_since = Instant::now();
        self.is_complete = false;
        self.stored = None;
        // The wait for the next save is remuda's own, and no reason to warn the user.
        self.unsaved_since.get_or_insert(self.state_since.max(self.next_save_at));
    }

    async fn save(&mut self, scan: Scan) -> Result<(), Error> {
        let began = Instant::now();
        let upload = new_upload_key()?;
        let store = self.results.store(STORE_TIMEOUT).await?.for_upload(upload.clone());
        let sent = self.send(&store, scan).await;
        let min_pause = if matches!(sent, Ok(None)) { Duration::ZERO } else { MIN_SAVE_PAUSE };
        self.next_save_at = Instant::now() + min_pause.max(began.elapsed() * SAVE_PAUSE_FACTOR);
        match sent {
            Ok(Some((part, read_at))) => {
                let unchanged_for = read_at.saturating_duration_since(self.state_since);
                self.offer(&store, Some(upload), part, unchanged_for).await
            }
            // Closing the upload frees the chunks that it has sent.
            unsaved => {
                let report =
                    CheckpointReport { upload: Some(upload), status: CheckpointStatus::Changed };
                store.call(routes::agent::report_checkpoint(&report)).await?;
                unsaved.map(drop)
            }
        }
    }

    /// Returns the part and when it had been read, or `None` if the job has changed it meanwhile.
    async fn send(
        &self,
        store: &StoreClient,
        scan: Scan,
    ) -> Result<Option<(CheckpointPart, Instant)>, Error> {
        let results = &self.results;
        let mut listing = scan.listing;
        // Logs and empty directories do not make a task one of its gang's writers.
        if scan.state.files.is_empty() {
            listing = results.read(|results, _| outputs::nothing(&results.plan)).await?;
        }
        let look_again =
            |results: &Results, _| Ok((results.scan_checkpoint()?.state, Instant::now()));
        match results.send(store, "checkpoint", listing, look_again, |_| {}).await {
            Ok((bundle, (state, read_at))) if state == scan.state => {
                let is_as_restored = state == results.baseline.restored;
                Ok(Some((CheckpointPart { bundle, is_as_restored }, read_at)))
            }
            Ok(_) => Ok(None),
            // A file that is rewritten while it is read may fail the read.
            Err(Error::Io(_)) if results.list_checkpoint().await?.state != scan.state => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn offer(
        &mut self,
        store: &StoreClient,
        upload: Option<IdempotencyKey>,
        part: CheckpointPart,
        unchanged_for: Duration,
    ) -> Result<(), Error> {
        let report =
            CheckpointReport { upload, status: CheckpointStatus::Stored { part, unchanged_for } };
        // If the store has dropped a chunk, as it may under a new leader, the part is sent again.
        let is_taken = store.call(routes::agent::report_checkpoint(&report)).await?.is_some();
        self.stored = is_taken.then(|| (part, Instant::now()));
        if is_taken {
            self.unsaved_since = None;
        }
        Ok(())
    }

    /// A gang's checkpoint counts once all its parts have been unchanged at the same time, so each task
    /// keeps saying that its own still is.
    async fn repeat_offer(&mut self, unchanged_for: Duration) -> Result<(), Error> {
        let Some((part, offered_at)) = self.stored else { return Ok(()) };
        if !self.results.plan.is_in_gang || offered_at.elapsed() < CHECKPOINT_SETTLE_TIME / 2 {
            return Ok(());
        }
        let store = self.results.store(STORE_TIMEOUT).await?;
        self.offer(&store, None, part, unchanged_for).await
    }

    /// Puts a note on the task, which `remuda show` prints.
    async fn report_blocked(&self, reason: &str) {
        let status =
            CheckpointStatus::Blocked(format!("its latest checkpoint is not saved: {reason}"));
        let report = CheckpointReport { upload: None, status };
        let send = async {
            self.results
                .store(STORE_TIMEOUT)
                .await?
                .call(routes::agent::report_checkpoint(&report))
                .await
        };
        if let Err(error) = send.await {
            tracing::debug!(attempt = %self.id, "cannot say why its checkpoint is not saved: {error}");
        }
    }
}
