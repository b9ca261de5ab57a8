//! Which bundles a user's jobs have uploaded and saved, and which of those are still wanted. All
//! of this is derived from the journal and the history.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, UserName},
        time::Timestamp,
        units::{Bytes, Seconds},
    },
    job::bundle::{Bundle, StoredJob},
};
use remuda_scheduler::Job;

use crate::{
    history::{
        History,
        artifact_records::{self, ArtifactRecord, BundleKind, JobEnd, Reference},
    },
    journal::record::LateResults,
    leader::{Cluster, Handle},
    util::clock::Clock,
};

/// Finds a user's [`References`], from the leader and from history.
#[derive(Clone)]
pub(crate) struct ReferenceFinder {
    pub leader: Handle,
    pub history: Arc<History>,
    pub clock: Clock,
    /// How long a finished job's files are kept.
    pub retention: Seconds,
}

impl ReferenceFinder {
    /// With `only_job`, the result may lack the bundles of other jobs.
    pub async fn find(
        &self,
        user: &UserName,
        only_job: Option<JobId>,
    ) -> anyhow::Result<References> {
        let owner = user.clone();
        // The leader is asked first, because nothing leaves the leader before history has it.
        let mut references =
            self.leader.read(move |cluster| References::in_leader(cluster, &owner)).await?;
        let past = self.history.artifact_records(user.clone(), only_job).await?;
        let clock = self.clock;
        let retention = self.retention;
        // A user may have very many records.
        let merged = tokio::task::spawn_blocking(move || {
            references.add(past);
            for end in references.ends.values_mut() {
                end.at = clock.ages_from(end.at);
            }
            references.expire(clock.now(), retention);
            references
        });
        Ok(merged.await?)
    }
}

/// The bundles that one user's jobs refer to.
#[derive(Default)]
pub(crate) struct References {
    all: BTreeSet<Reference>,
    ends: BTreeMap<JobId, JobEnd>,
    /// The jobs whose outputs or checkpoints an unfinished job will take, each with one such
    /// unfinished job.
    pub sources: BTreeMap<JobId, JobId>,
    pub live_attempts: BTreeSet<AttemptId>,
    /// The attempts whose outputs the store did not take when they ended.
    unstored: BTreeSet<AttemptId>,
    /// When a node last stored results of a job that it had kept.
    stored_late_at: BTreeMap<JobId, Timestamp>,
    /// The jobs whose files have been deleted or have expired.
    gone: BTreeSet<JobId>,
    retention: Seconds,
}

impl References {
    fn in_leader(cluster: &Cluster, user: &UserName) -> Self {
        let state = cluster.scheduler().state();
        let mut references = Self::default();
        for (&from, late) in cluster.registry().late_results.iter() {
            if late.user == *user {
                references.add_late(from, late);
            }
        }
        for job in state.jobs_of(user, JobId::NONE) {
            let spec = &job.accepted.spec;
            if spec.files.is_empty() {
                continue;
            }
            references.add(artifact_records::of_job(job));
            references.live_attempts.extend(job.live_attempts().map(|attempt| attempt.id));
            if job.finish.is_none() {
                references.add(offered_checkpoints(cluster, job));
                for source in spec.files.source_jobs().chain(spec.retry_of) {
                    references.sources.insert(source, job.id);
                }
            }
        }
        for record in state.spent() {
            if record.consumer.user.as_ref() == Some(user)
                && let Some(attempt) = &record.attempt
            {
                references.add(artifact_records::of_attempt(attempt));
            }
        }
        references.gone = cluster.registry().deleted_files.keys().copied().collect();
        references
    }

    fn add_late(&mut self, from: AttemptId, late: &LateResults) {
        for (kind, bundle) in
            [(BundleKind::Outputs, late.outputs), (BundleKind::Checkpoint, late.checkpoint)]
        {
            self.all.extend(bundle.map(|bundle| Reference { kind, from, bundle }));
        }
        let latest = self.stored_late_at.entry(from.job).or_insert(late.at);
        *latest = late.at.max(*latest);
    }

    fn add(&mut self, records: impl IntoIterator<Item = ArtifactRecord>) {
        for record in records {
            match record {
                ArtifactRecord::Holds(reference) => {
                    self.all.insert(reference);
                }
                ArtifactRecord::Ended(end) => {
                    // Files that were stored late are kept for as long as any others.
                    let stored_at = self.stored_late_at.get(&end.job).unwrap_or(&end.at);
                    self.ends.insert(end.job, JobEnd { at: end.at.max(*stored_at), ..end });
                }
                ArtifactRecord::UnstoredOutputs(attempt) => {
                    self.unstored.insert(attempt);
                }
            }
        }
    }

    /// Marks as gone the jobs whose retention is over, unless an unfinished job needs their files.
    fn expire(&mut self, now: Timestamp, retention: Seconds) {
        let is_source = |end: &JobEnd| {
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

    /// The jobs that have ended, and of whose files nothing is wanted or journalled any more.
    pub fn expired_jobs(&self) -> Vec<JobId> {
        let ended = self.ends.keys().copied();
        ended.filter(|job| self.is_gone(*job) && !self.stored_late_at.contains_key(job)).collect()
    }

    /// Each reference, and whether its bundle is still wanted. Of a task's outputs and checkpoints,
    /// only the latest are.
    pub fn judged(&self) -> impl Iterator<Item = (&Reference, bool)> {
        // The set's order puts the attempts of one task next to each other, with the latest last.
        let successors = self.all.iter().skip(1).map(Some).chain([None]);
        self.all.iter().zip(successors).map(|(reference, next)| {
            let task_of =
                |reference: &Reference| (reference.kind, reference.from.job, reference.from.task);
            let is_latest = next.is_none_or(|next| task_of(next) != task_of(reference));
            let is_wanted = match reference.kind {
                BundleKind::Upload | BundleKind::Offered => true,
                BundleKind::Outputs | BundleKind::Checkpoint => is_latest,
                BundleKind::Superseded => false,
            };
            (reference, is_wanted && !self.is_gone(reference.from.job))
        })
    }

    pub fn wanted(&self, kind: BundleKind) -> impl Iterator<Item = &Reference> {
        self.judged().filter_map(move |(reference, is_wanted)| {
            (is_wanted && reference.kind == kind).then_some(reference)
        })
    }

    /// For each task of a job, its latest attempt whose outputs the store did not take at its end.
    pub fn unstored_outputs(&self, job: JobId) -> BTreeMap<u32, AttemptId> {
        let attempts = self.unstored.iter().filter(|attempt| attempt.job == job);
        attempts.map(|attempt| (attempt.task, *attempt)).collect()
    }

    /// Each task's latest checkpoint, from `job` itself or from an earlier job in its chain of
    /// retries.
    pub fn checkpoints(&self, job: JobId, retry_of: Option<JobId>) -> BTreeMap<u32, Bundle> {
        let is_in_chain = |other: JobId| {
            other == job
                || retry_of.is_some_and(|first| {
                    other == first
                        || self.ends.get(&other).is_some_and(|end| end.retry_of == retry_of)
                })
        };
        // A success has used its checkpoint up, and that is kept only to be fetched.
        let has_succeeded = |other| self.ends.get(&other).is_some_and(|end| end.has_succeeded);
        let checkpoints = self.wanted(BundleKind::Checkpoint).filter(|reference| {
            let other = reference.from.job;
            other <= job && is_in_chain(other) && !has_succeeded(other)
        });
        checkpoints.map(|reference| (reference.from.task, reference.bundle)).collect()
    }

    /// The sizes of the wanted bundles, summed for each job.
    pub fn by_job(&self) -> Vec<StoredJob> {
        let mut jobs = BTreeMap::new();
        for (reference, _) in self.judged().filter(|(_, is_wanted)| *is_wanted) {
            let job = reference.from.job;
            let empty = StoredJob {
                job,
                uploads_bytes: Bytes(0),
                outputs_bytes: Bytes(0),
                checkpoints_bytes: Bytes(0),
                kept_until: self.kept_until(job),
            };
            let sums = jobs.entry(job).or_insert(empty);
            let sum = match reference.kind {
                BundleKind::Upload => &mut sums.uploads_bytes,
                BundleKind::Offered => continue,
                BundleKind::Checkpoint => &mut sums.checkpoints_bytes,
                BundleKind::Outputs | BundleKind::Superseded => &mut sums.outputs_bytes,
            };
            *sum += reference.bundle.size;
        }
        jobs.into_values().collect()
    }
}

/// The parts of a checkpoint that an unfinished job's tasks have stored, and that may yet count.
fn offered_checkpoints(cluster: &Cluster, job: &Job) -> Vec<ArtifactRecord> {
    let mut records = Vec::new();
    if job.live_attempts().next().is_none() {
        return records;
    }
    for attempt in job.attempts() {
        let last_part = attempt.saved.as_ref().and_then(|saved| saved.checkpoint_part);
        let offered = cluster.scheduler().offered_checkpoint(attempt.id);
        if let Some(bundle) = offered.or(last_part.map(|part| part.bundle)) {
            let kind = BundleKind::Offered;
            records.push(ArtifactRecord::Holds(Reference { kind, from: attempt.id, bundle }));
        }
    }
    records
}

#[cfg(test)]
mod tests {
    use remuda_common::job::bundle::Digest;

    use super::*;

    /// A reference to a bundle. The tests tell bundles apart by their size.
    fn holds(kind: BundleKind, from: &str, size: u64) -> ArtifactRecord {
        ArtifactRecord::Holds(Reference {
            kind,
            from: from.parse().unwrap(),
            bundle: Bundle { manifest: Digest([0; 32]), size: Bytes(size) },
        })
    }

    fn ended(job: u64, has_succeeded: bool, retry_of: Option<u64>) -> ArtifactRecord {
        ArtifactRecord::Ended(JobEnd {
            job: JobId(job),
            at: Timestamp::from_millis(0),
            has_succeeded,
            retry_of: retry_of.map(JobId),
        })
    }

    fn wanted(references: &References) -> Vec<u64> {
        references
            .judged()
            .filter(|(_, is_wanted)| *is_wanted)
            .map(|(reference, _)| reference.bundle.size.0)
            .collect()
    }

    #[test]
    fn only_the_latest_of_a_task_is_kept_even_after_a_success() {
        let mut references = References::default();
        references.add([
            holds(BundleKind::Outputs, "1-0-1", 1),
            holds(BundleKind::Outputs, "1-0-2", 2),
            holds(BundleKind::Superseded, "1-0-3", 3),
            holds(BundleKind::Outputs, "1-1-1", 4),
            holds(BundleKind::Checkpoint, "1-0-1", 5),
            holds(BundleKind::Checkpoint, "1-0-2", 6),
        ]);
        assert_eq!(wanted(&references), [2, 4, 6]);
        references.add([ended(1, true, None)]);
        assert_eq!(wanted(&references), [2, 4, 6]);
        assert!(references.checkpoints(JobId(2), Some(JobId(1))).is_empty());
    }

    #[test]
    fn files_expire_unless_an_unfinished_job_will_take_them() {
        let mut references =
            References { sources: [(JobId(2), JobId(5))].into(), ..References::default() };
        references.add([
            holds(BundleKind::Upload, "1-0-0", 1),
            holds(BundleKind::Upload, "4-0-0", 4),
            ended(1, true, None),
        ]);
        references.add([
            holds(BundleKind::Checkpoint, "2-0-7", 2),
            holds(BundleKind::Checkpoint, "3-0-1", 3),
            ended(2, false, None),
            ended(3, false, Some(2)),
        ]);
        references.expire(Timestamp::from_millis(10_000), Seconds(10));
        assert_eq!(wanted(&references), [4, 2, 3]);
        assert_eq!(references.checkpoints(JobId(5), Some(JobId(2)))[&0].size, Bytes(3));
        assert!(references.checkpoints(JobId(4), None).is_empty());
    }
}
