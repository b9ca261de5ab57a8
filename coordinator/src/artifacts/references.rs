//! Which bundles a user's jobs have brought and left, and which of them are still wanted. All of
//! it follows from the journal and the history.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, UserName},
        time::Timestamp,
        units::{Bytes, Seconds},
    },
    job::{
        bundle::{Bundle, StoredJob},
        state::JobState,
    },
};
use remuda_scheduler::{Attempt, Job, Stop};
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use crate::{Services, history::archive::as_key};

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS holdings (
        user TEXT, job INTEGER, record TEXT, PRIMARY KEY (user, job, record)
    ) WITHOUT ROWID;
";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Upload,
    Outputs,
    Checkpoint,
    /// Of a copy of a task that has lost.
    Superseded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub kind: Kind,
    /// Of an upload, only the job counts.
    pub from: AttemptId,
    pub bundle: Bundle,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct End {
    job: JobId,
    at: Timestamp,
    has_succeeded: bool,
    retry_of: Option<JobId>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    Holds(Holding),
    Ended(End),
}

pub(crate) fn of_job(job: &Job) -> Vec<Record> {
    let spec = &job.accepted.spec;
    let from = AttemptId { job: job.id, task: 0, number: 0 };
    let uploads = spec.files.uploads().into_iter().filter_map(|upload| upload.bundle);
    let end = job.finish.as_ref().filter(|_| !spec.files.is_empty()).map(|finish| End {
        job: job.id,
        at: finish.at,
        has_succeeded: job.state() == JobState::Succeeded,
        retry_of: spec.retry_of,
    });
    uploads
        .map(|bundle| Record::Holds(Holding { kind: Kind::Upload, from, bundle }))
        .chain(end.map(Record::Ended))
        .collect()
}

pub(crate) fn of_attempt(attempt: &Attempt) -> Vec<Record> {
    let saved = attempt
        .saved
        .iter()
        .flat_map(|saved| [(Kind::Outputs, saved.outputs), (Kind::Checkpoint, saved.checkpoint)]);
    let records = saved.filter_map(|(kind, bundle)| {
        let kind = if attempt.stop == Some(Stop::Superseded) { Kind::Superseded } else { kind };
        Some(Record::Holds(Holding { kind, from: attempt.id, bundle: bundle? }))
    });
    records.collect()
}

pub(crate) fn add(index: &Connection, user: &UserName, records: Vec<Record>) -> anyhow::Result<()> {
    for record in records {
        let (Record::Holds(Holding { from: AttemptId { job, .. }, .. })
        | Record::Ended(End { job, .. })) = record;
        let values = params![user.as_str(), as_key(job), serde_json::to_string(&record)?];
        index.prepare_cached("INSERT OR IGNORE INTO holdings VALUES (?, ?, ?)")?.execute(values)?;
    }
    Ok(())
}

/// Of one user.
#[derive(Default)]
pub(crate) struct Holdings {
    all: BTreeSet<Holding>,
    ends: BTreeMap<JobId, End>,
    /// Jobs whose outputs or checkpoints unfinished jobs will take, each with one such job.
    pub sources: BTreeMap<JobId, JobId>,
    pub live_attempts: BTreeSet<AttemptId>,
    /// Those that have been deleted or have expired.
    gone: BTreeSet<JobId>,
    retention: Seconds,
}

impl Holdings {
    /// With `only`, it knows of no other job's bundles.
    pub async fn of(
        services: &Services,
        user: &UserName,
        only: Option<JobId>,
    ) -> anyhow::Result<Self> {
        let whose = user.clone();
        // The leader is asked first: nothing leaves it before history has it.
        let live = services.leader.read(move |cluster| {
            let state = cluster.scheduler().state();
            let mut known = Self::default();
            let has_files = |job: &&Job| !job.accepted.spec.files.is_empty();
            for job in state.jobs_of(&whose, JobId::NONE).filter(has_files) {
                let spec = &job.accepted.spec;
                known.take(of_job(job));
                known.live_attempts.extend(job.live_attempts().map(|attempt| attempt.id));
                let sources =
                    spec.files.source_jobs().chain(spec.retry_of).filter(|_| job.finish.is_none());
                known.sources.extend(sources.map(|source| (source, job.id)));
            }
            let spent = state.spent().filter(|spent| spent.consumer.user.as_ref() == Some(&whose));
            for attempt in spent.filter_map(|spent| spent.attempt.as_ref()) {
                known.take(of_attempt(attempt));
            }
            known.gone = cluster.registry().deleted_files.keys().copied().collect();
            known
        });
        let mut known = live.await?;
        let whose = user.clone();
        let now = services.clock.now();
        let retention = services.config.store.retention;
        let read = services.history.with_index(move |index| {
            let mut query = index.prepare_cached(
                "SELECT record FROM holdings WHERE user = ? AND job BETWEEN ? AND ?",
            )?;
            let values =
                params![whose.as_str(), only.map_or(0, as_key), only.map_or(i64::MAX, as_key)];
            for json in query.query_map(values, |row| row.get::<_, String>(0))? {
                known.take([serde_json::from_str(&json?)?]);
            }
            known.expire(now, retention);
            Ok(known)
        });
        read.await
    }

    fn take(&mut self, records: impl IntoIterator<Item = Record>) {
        for record in records {
            match record {
                Record::Holds(holding) => _ = self.all.insert(holding),
                Record::Ended(end) => _ = self.ends.insert(end.job, end),
            }
        }
    }

    fn expire(&mut self, now: Timestamp, retention: Seconds) {
        let is_source = |end: &End| {
            [end.job].into_iter().chain(end.retry_of).any(|job| self.sources.contains_key(&job))
        };
        let expired = self.ends.values().filter(|end| end.at + retention <= now && !is_source(end));
        self.gone.extend(expired.map(|end| end.job));
        self.retention = retention;
    }

    pub fn kept_until(&self, job: JobId) -> Option<Timestamp> {
        Some(self.ends.get(&job)?.at + self.retention)
    }

    pub fn is_gone(&self, job: JobId) -> bool {
        self.gone.contains(&job)
    }

    /// Each, and whether it is still wanted. Of a task's outputs and checkpoints, only the latest is.
    pub fn judged(&self) -> impl Iterator<Item = (&Holding, bool)> {
        let nexts = self.all.iter().skip(1).map(Some).chain([None]);
        self.all.iter().zip(nexts).map(|(holding, next)| {
            let of_task = |it: &Holding| (it.kind, it.from.job, it.from.task);
            let is_latest = next.is_none_or(|next| of_task(next) != of_task(holding));
            let is_wanted = match holding.kind {
                Kind::Upload => true,
                Kind::Outputs => is_latest,
                Kind::Checkpoint => {
                    is_latest
                        && self.ends.get(&holding.from.job).is_none_or(|end| !end.has_succeeded)
                }
                Kind::Superseded => false,
            };
            (holding, is_wanted && !self.is_gone(holding.from.job))
        })
    }

    pub fn wanted(&self, kind: Kind) -> impl Iterator<Item = &Holding> {
        self.judged().filter_map(move |(holding, is_wanted)| {
            (is_wanted && holding.kind == kind).then_some(holding)
        })
    }

    /// By task, the latest of a job and of those that it retries.
    pub fn checkpoints(&self, job: JobId, retry_of: Option<JobId>) -> BTreeMap<u32, Bundle> {
        let is_kin = |other: JobId| {
            other == job
                || retry_of.is_some_and(|first| {
                    other == first
                        || self.ends.get(&other).is_some_and(|end| end.retry_of == retry_of)
                })
        };
        let own = self
            .wanted(Kind::Checkpoint)
            .filter(|holding| holding.from.job <= job && is_kin(holding.from.job));
        own.map(|holding| (holding.from.task, holding.bundle)).collect()
    }

    pub fn by_job(&self) -> Vec<StoredJob> {
        let mut jobs = BTreeMap::new();
        for (holding, _) in self.judged().filter(|(_, is_wanted)| *is_wanted) {
            let job = holding.from.job;
            let none = Bytes(0);
            let empty = StoredJob {
                job,
                uploads_bytes: none,
                outputs_bytes: none,
                checkpoints_bytes: none,
                kept_until: self.kept_until(job),
            };
            let sums = jobs.entry(job).or_insert(empty);
            *match holding.kind {
                Kind::Upload => &mut sums.uploads_bytes,
                Kind::Checkpoint => &mut sums.checkpoints_bytes,
                Kind::Outputs | Kind::Superseded => &mut sums.outputs_bytes,
            } += holding.bundle.size;
        }
        jobs.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::job::bundle::Digest;

    use super::*;

    /// Its size stands for its name.
    fn holds(kind: Kind, from: &str, size: u64) -> Record {
        Record::Holds(Holding {
            kind,
            from: from.parse().unwrap(),
            bundle: Bundle { manifest: Digest([0; 32]), size: Bytes(size) },
        })
    }

    fn ended(job: u64, has_succeeded: bool, retry_of: Option<u64>) -> Record {
        Record::Ended(End {
            job: JobId(job),
            at: Timestamp::from_millis(0),
            has_succeeded,
            retry_of: retry_of.map(JobId),
        })
    }

    fn wanted(known: &Holdings) -> Vec<u64> {
        known
            .judged()
            .filter(|(_, is_wanted)| *is_wanted)
            .map(|(holding, _)| holding.bundle.size.0)
            .collect()
    }

    #[test]
    fn only_the_latest_of_a_task_is_kept_and_no_checkpoint_of_a_success() {
        let mut known = Holdings::default();
        known.take([
            holds(Kind::Outputs, "1-0-1", 1),
            holds(Kind::Outputs, "1-0-2", 2),
            holds(Kind::Superseded, "1-0-3", 3),
            holds(Kind::Outputs, "1-1-1", 4),
            holds(Kind::Checkpoint, "1-0-1", 5),
            holds(Kind::Checkpoint, "1-0-2", 6),
        ]);
        assert_eq!(wanted(&known), [2, 4, 6]);
        known.take([ended(1, true, None)]);
        assert_eq!(wanted(&known), [2, 4]);
    }

    #[test]
    fn files_expire_unless_an_unfinished_job_will_take_them() {
        let mut known = Holdings { sources: [(JobId(2), JobId(5))].into(), ..Holdings::default() };
        known.take([
            holds(Kind::Upload, "1-0-0", 1),
            holds(Kind::Upload, "4-0-0", 4),
            ended(1, true, None),
        ]);
        known.take([
            holds(Kind::Checkpoint, "2-0-7", 2),
            holds(Kind::Checkpoint, "3-0-1", 3),
            ended(2, false, None),
            ended(3, false, Some(2)),
        ]);
        known.expire(Timestamp::from_millis(10_000), Seconds(10));
        assert_eq!(wanted(&known), [4, 2, 3]);
        assert_eq!(known.checkpoints(JobId(5), Some(JobId(2)))[&0].size, Bytes(3));
        assert!(known.checkpoints(JobId(4), None).is_empty());
    }
}
