//! Deletes from the store what no job wants any more.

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
    job::bundle::{Digest, MAX_CHUNK},
};
use remuda_scheduler::State;

use super::{
    Pin, Store,
    references::{ReferenceFinder, References},
    user_index::UPLOAD_IDLE_TIMEOUT,
};

const SWEEP_INTERVAL: Seconds = Seconds::minutes(10);

/// A leader's garbage collector for the store.
pub(crate) struct GarbageCollector {
    store: Arc<Store>,
    references: ReferenceFinder,
    started_at: Timestamp,
    /// See [`attempts_with_files`].
    inherited_attempts: BTreeSet<AttemptId>,
}

/// The live attempts that may be saving files. Pins are kept in memory alone, so a new leader does
/// not know which chunks these attempts have stored already.
pub(crate) fn attempts_with_files(state: &State) -> BTreeSet<AttemptId> {
    let jobs = state.jobs_after(JobId::NONE).filter(|job| !job.accepted.spec.files.is_empty());
    jobs.flat_map(|job| job.live_attempts().map(|attempt| attempt.id)).collect()
}

impl GarbageCollector {
    /// `inherited_attempts` are the [`attempts_with_files`] at the moment of taking over.
    pub fn new(
        store: Arc<Store>,
        references: ReferenceFinder,
        inherited_attempts: BTreeSet<AttemptId>,
    ) -> Self {
        let started_at = store.clock.now();
        Self { store, references, started_at, inherited_attempts }
    }

    /// Sweeps at each interval, and whenever the store asks for it.
    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let interval = SWEEP_INTERVAL.min(self.references.retention);
        loop {
            tokio::select! {
                () = tokio::time::sleep(interval.duration()) => {}
                () = self.store.wants_sweep.notified() => {}
            }
            if let Err(error) = self.sweep_all().await {
                tracing::warn!("expired files stay for now: {error:#}");
            }
        }
    }

    /// Frees space for a user whose chunk has been refused. If the whole store is full, the space
    /// may be held by what other users no longer want.
    pub async fn make_room(&self, user: &UserName) -> anyhow::Result<()> {
        let total: Bytes =
            self.store.with_users(|users| users.values().map(|state| state.index.used).sum());
        if total + Bytes::of(MAX_CHUNK) > self.store.config.store.size {
            self.sweep_all().await
        } else {
            self.sweep(user).await
        }
    }

    /// Stops counting a user's chunks that are no longer wanted. A sweep deletes them later. Returns
    /// the references that it went by.
    pub async fn release(&self, user: &UserName) -> anyhow::Result<References> {
        let store = &self.store;
        let idle_cutoff = store.clock.cutoff(UPLOAD_IDLE_TIMEOUT);
        store.backend().await?;
        // Reading manifests is slow the first time, so it is done before uploads are held up.
        self.survey(user).await?;
        let _exclusive = store.sweep_lock(user).write_owned().await;
        let (references, manifests) = self.survey(user).await?;
        let is_pin_live = |pin: &Pin, used_at: Timestamp| match pin {
            Pin::Upload(_) => idle_cutoff < used_at,
            Pin::Attempt(attempt) => references.live_attempts.contains(attempt),
        };
        // An attempt that was saving before a restart may be reported at any time while it lives.
        let spares_inherited = idle_cutoff < self.started_at
            || !references.live_attempts.is_disjoint(&self.inherited_attempts);
        store.with_index(user, |index| index.sweep(&manifests, is_pin_live, spares_inherited));
        Ok(references)
    }

    /// Returns a user's references, and for each manifest among them whether any job still wants
    /// it. It also reads those manifests, so that the store knows their chunks.
    async fn survey(
        &self,
        user: &UserName,
    ) -> anyhow::Result<(References, BTreeMap<Digest, bool>)> {
        let references = self.references.find(user, None).await?;
        let mut manifests = BTreeMap::new();
        for (reference, is_wanted) in references.judged() {
            *manifests.entry(reference.bundle.manifest).or_default() |= is_wanted;
        }
        for manifest in manifests.keys() {
            self.store.chunks_of(user, *manifest).await?;
        }
        Ok((references, manifests))
    }

    async fn sweep(&self, user: &UserName) -> anyhow::Result<()> {
        let expired = self.release(user).await?.expired_jobs();
        let store = &self.store;
        let backend = store.backend().await?;
        if store.with_index(user, |index| !index.garbage.is_empty()) {
            // A leader that has been superseded knows nothing of the jobs that want the chunks by now.
            self.references.leader.confirm_leadership().await?;
        }
        while let Some(name) = store.with_index(user, |index| index.garbage.last().copied()) {
            backend.delete(user, name).await?;
            store.with_index(user, |index| {
                if let Some(position) = index.garbage.iter().rposition(|other| *other == name) {
                    index.garbage.remove(position);
                }
            });
        }
        self.references.history.prune_artifact_records(user.clone(), expired).await
    }

    async fn sweep_all(&self) -> anyhow::Result<()> {
        self.store.backend().await?;
        for user in self.store.with_users(|users| users.keys().cloned().collect::<Vec<_>>()) {
            self.sweep(&user).await?;
        }
        Ok(())
    }
}
