//! Moves finished work from the leader to the history's stream, and answers queries from the index.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use backon::Retryable;
use futures_util::TryStreamExt;
use remuda_client::lock;
use remuda_common::{
    api::{
        jobs::JobSummary,
        portal::JobSearch,
        shares::{Usage, UsageBy},
        slurm::{JobQuery, Row},
    },
    base::{
        ids::{JobId, UserName},
        time::Timestamp,
        units::Bytes,
    },
};
use remuda_scheduler::{Attempt, Job};
use rusqlite::Connection;
use tokio::task::spawn_blocking;

use super::{
    accounting::{self, Period, UnrecordedUsage},
    artifact_records,
    entry::Entry,
    index::{self, IndexError, IndexResult, Progress},
    search, slurm,
};
use crate::{
    error::RunError,
    journal::{
        append_log::AppendLog,
        envelope::{pack, seal},
    },
    leader::Handle,
    nats::{
        connection::Bus,
        stream::{Bounds, Stream, WhenFull},
    },
    util::retry::backoff,
};

const STREAM_LIMIT: Bytes = Bytes::gib(2);
const TOTALS_LIMIT: Bytes = Bytes::gib(1);
const ENTRIES_PER_BATCH: usize = 1024;
/// The pause after a batch that was not full. Each batch is synced to disk, and the journal must
/// not queue behind many of them.
const BATCH_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

/// The history's stream, and this head's index of it.
pub(crate) struct History {
    stream: Stream,
    /// The stream of [`super::totals`].
    pub(super) totals: Stream,
    pub(super) has_read_totals: tokio::sync::OnceCell<()>,
    index_file: PathBuf,
    index: Arc<Mutex<Connection>>,
    /// Held while entries move from the leader to the stream.
    archiving: tokio::sync::Mutex<()>,
}

impl History {
    /// Opens the stream and the index. The index may be behind until [`Self::catch_up`] has run.
    pub async fn open(bus: &Bus, index_file: PathBuf) -> Result<Self, RunError> {
        let stream = Stream::open(bus, "history", STREAM_LIMIT, WhenFull::DropOldest).await?;
        let totals = Stream::open(bus, "usage", TOTALS_LIMIT, WhenFull::Refuse).await?;
        let file = index_file.clone();
        let context = format!("cannot open {}", index_file.display());
        let index = match spawn_blocking(move || index::open_or_rebuild(&file)).await? {
            Ok(index) => Arc::new(Mutex::new(index)),
            Err(IndexError::NewerFormat(error)) => {
                return Err(RunError::NeedsAdmin(error.at(context)));
            }
            Err(error) => return Err(anyhow::Error::from(error).context(context).into()),
        };
        Ok(Self {
            stream,
            totals,
            has_read_totals: Default::default(),
            index_file,
            index,
            archiving: Default::default(),
        })
    }

    pub fn index_file(&self) -> &Path {
        &self.index_file
    }

    /// Runs `work` on a blocking thread, with the index to itself.
    pub(super) async fn with_index<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> IndexResult<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let index = self.index.clone();
        match spawn_blocking(move || work(&mut lock(&index))).await? {
            Ok(result) => Ok(result),
            Err(error) if error.is_corruption() => {
                Err(anyhow::Error::from(error).context(format!(
                    "delete {} and restart the coordinator, which builds it afresh",
                    self.index_file.display()
                )))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Indexes what is new in the stream. No decision rests on history, so a damaged record is
    /// counted and shown, and stops nothing.
    pub async fn catch_up(&self) -> anyhow::Result<Progress> {
        let known = self.progress().await?;
        let Bounds { first, last } = self.stream.bounds().await?;
        let mut records = self.stream.scan(first.max(known.sequence + 1)..=last);
        while let Some((sequence, sealed)) = records.try_next().await? {
            self.with_index(move |index| index::add_record(index, sequence, sealed.as_deref()))
                .await?;
        }
        self.progress().await
    }

    /// No job moves from the leader to history while the guard is held.
    pub async fn pause_archiving(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.archiving.lock().await
    }

    /// Moves finished work out of the leader's state, for as long as this head leads.
    pub async fn run_archiver(self: Arc<Self>, leader: Handle) -> anyhow::Result<()> {
        let warn = |error: &anyhow::Error, _| {
            // If the leader is in trouble too, that has been logged.
            if leader.trouble().is_none() {
                tracing::warn!("cannot copy finished jobs to history yet: {error:#}");
            }
        };
        loop {
            let archive = || self.archive_batch(&leader);
            match archive.retry(backoff(MAX_RETRY_DELAY)).notify(warn).await? {
                0 => leader.history_due().await,
                ENTRIES_PER_BATCH => {}
                _ => tokio::time::sleep(BATCH_DELAY).await,
            }
        }
    }

    /// Returns the number of entries that the leader has given.
    async fn archive_batch(&self, leader: &Handle) -> anyhow::Result<usize> {
        let _archiving = self.archiving.lock().await;
        let entries =
            leader.read(|cluster| Entry::oldest_of(cluster.scheduler().state(), ENTRIES_PER_BATCH));
        let mut entries = entries.await?;
        let count = entries.len();
        if count == 0 {
            return Ok(0);
        }
        // After a restart, the journal brings back entries that have been copied already.
        let Progress { mut sequence, ordinal: copied, .. } = self.catch_up().await?;
        entries.retain(|entry| entry.ordinal() > copied);
        let room = self.stream.bus.record_room();
        let encoded = entries.into_iter().map(|entry| entry.encode(room));
        for record in pack(encoded.collect::<Result<_, _>>()?, room) {
            sequence = self.stream.append("jobs", sequence, seal(record.as_bytes())).await?;
        }
        let indexed = self.catch_up().await?.ordinal;
        leader.forget_finished(indexed).await?;
        Ok(count)
    }
}

/// Queries of the index.
impl History {
    pub async fn progress(&self) -> anyhow::Result<Progress> {
        self.with_index(|index| index::progress(index)).await
    }

    pub async fn job(&self, id: JobId) -> anyhow::Result<Option<Job>> {
        let next = self.jobs(None, JobId(id.0.saturating_sub(1)), 1, |job| job).await?;
        Ok(next.into_iter().find(|job| job.id == id))
    }

    /// Jobs with an id above `after`, in order. `summarise` cuts each down as soon as it is read.
    pub async fn jobs<T: Send + 'static>(
        &self,
        user: Option<UserName>,
        after: JobId,
        limit: usize,
        summarise: fn(Job) -> T,
    ) -> anyhow::Result<Vec<T>> {
        self.with_index(move |index| index::jobs(index, user.as_ref(), after, limit, summarise))
            .await
    }

    /// The jobs that pass the filters, newest first.
    pub async fn search(&self, filters: JobSearch) -> anyhow::Result<Vec<JobSummary>> {
        self.with_index(move |index| search::in_history(&filters, index)).await
    }

    /// Up to `limit` jobs that have ended since `since`, and that the query may select.
    pub async fn ended_jobs<T: Send + 'static>(
        &self,
        query: JobQuery,
        since: Timestamp,
        limit: usize,
        describe: impl Fn(&Job) -> T + Send + 'static,
    ) -> anyhow::Result<Vec<T>> {
        self.with_index(move |index| slurm::ended_jobs(index, &query, since, limit, describe)).await
    }

    /// The rows of an array's tasks, from the first to the last of `tasks`, that have ended since `since`.
    pub async fn ended_tasks(
        &self,
        job: JobId,
        tasks: (u32, u32),
        since: Timestamp,
        limit: usize,
    ) -> anyhow::Result<Vec<Row>> {
        self.with_index(move |index| slurm::ended_tasks(index, job, tasks, since, limit)).await
    }

    /// The ended attempts of some of a job's tasks.
    pub async fn attempts(
        &self,
        job: JobId,
        tasks: RangeInclusive<u32>,
    ) -> anyhow::Result<Vec<Attempt>> {
        self.with_index(move |index| accounting::attempts(index, job, tasks)).await
    }

    /// Sums up usage in a period. It stops one row past [`accounting::MAX_ROWS`].
    pub async fn usage(
        &self,
        by: UsageBy,
        period: Period,
        unrecorded: UnrecordedUsage,
    ) -> anyhow::Result<Vec<Usage>> {
        self.require_totals().await?;
        self.with_index(move |index| accounting::usage(index, by, period, unrecorded)).await
    }

    /// What a user's finished jobs and attempts have in the store, or only what one job has.
    pub async fn artifact_records(
        &self,
        user: UserName,
        only_job: Option<JobId>,
    ) -> anyhow::Result<Vec<artifact_records::ArtifactRecord>> {
        self.with_index(move |index| artifact_records::read(index, &user, only_job)).await
    }

    /// Forgets the bundles of those of a user's `expired` jobs that history itself has forgotten.
    pub async fn prune_artifact_records(
        &self,
        user: UserName,
        expired: Vec<JobId>,
    ) -> anyhow::Result<()> {
        self.with_index(move |index| artifact_records::prune(index, &user, &expired)).await
    }
}
