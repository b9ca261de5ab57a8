//! Deletes from the store what no job wants any more.

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    base::{
        ids::UserName,
        time::Timestamp,
        units::{Bytes, Seconds},
    },
    job::bundle::{Digest, MAX_CHUNK},
};

use super::{Pin, references::Holdings, user_index::IDLE};
use crate::Services;

const SWEEP_EVERY: Seconds = Seconds::minutes(10);

/// Each manifest that a job has had, and whether any still wants it. Afterwards all have been read.
async fn survey(
    services: &Services,
    user: &UserName,
) -> anyhow::Result<(Holdings, BTreeMap<Digest, bool>)> {
    let holdings = Holdings::of(services, user, None).await?;
    let mut manifests = BTreeMap::new();
    for (holding, is_wanted) in holdings.judged() {
        *manifests.entry(holding.bundle.manifest).or_default() |= is_wanted;
    }
    for manifest in manifests.keys() {
        services.store.chunks_of(user, *manifest).await?;
    }
    Ok((holdings, manifests))
}

/// Stops counting what is no longer wanted. It is still to be deleted.
pub(crate) async fn release(services: &Services, user: &UserName) -> anyhow::Result<()> {
    let store = &services.store;
    let now = services.clock.now();
    store.backend().await?;
    // Reading manifests is slow the first time, so it is done before uploads are held up.
    survey(services, user).await?;
    let _alone = store.gate(user).write_owned().await;
    let (holdings, manifests) = survey(services, user).await?;
    let keeps = |pin: &Pin, used_at: Timestamp| match pin {
        Pin::Upload(_) => now < used_at + IDLE,
        Pin::Attempt(attempt) => holdings.live_attempts.contains(attempt),
    };
    // An attempt that was saving before a restart may be reported any time while it lives.
    let spares_inherited = now < services.started_at + IDLE
        || holdings.live_attempts.iter().any(|attempt| services.found_running.contains(attempt));
    store.with_shelf(user, |shelf| shelf.sweep(&manifests, keeps, spares_inherited));
    Ok(())
}

async fn sweep(services: &Services, user: &UserName) -> anyhow::Result<()> {
    release(services, user).await?;
    let store = &services.store;
    let backend = services.store.backend().await?;
    if store.with_shelf(user, |shelf| !shelf.litter.is_empty()) {
        // A leader that has been superseded knows nothing of the jobs that want them by now.
        services.leader.confirm_leadership().await?;
    }
    while let Some(name) = store.with_shelf(user, |shelf| shelf.litter.last().copied()) {
        backend.delete(user, name).await?;
        store.with_shelf(user, |shelf| {
            shelf.litter.iter().rposition(|other| *other == name).map(|at| shelf.litter.remove(at))
        });
    }
    Ok(())
}

async fn sweep_all(services: &Services) -> anyhow::Result<()> {
    services.store.backend().await?;
    for user in services.store.with_shelves(|all| all.keys().cloned().collect::<Vec<_>>()) {
        sweep(services, &user).await?;
    }
    Ok(())
}

/// For a user whose chunk has been refused. If the whole store is full, it may be of what others no
/// longer want.
pub(crate) async fn make_room(services: &Services, user: &UserName) -> anyhow::Result<()> {
    let total: Bytes =
        services.store.with_shelves(|all| all.values().map(|(shelf, _)| shelf.used).sum());
    if total + Bytes::of(MAX_CHUNK) > services.config.store.size {
        sweep_all(services).await
    } else {
        sweep(services, user).await
    }
}

pub(crate) async fn sweep_for_ever(services: Arc<Services>) -> anyhow::Result<()> {
    loop {
        tokio::select! {
            () = tokio::time::sleep(SWEEP_EVERY.min(services.config.store.retention).duration()) => {}
            () = services.store.wants_sweep.notified() => {}
        }
        if let Err(error) = sweep_all(&services).await {
            tracing::warn!("expired files stay for now: {error:#}");
        }
    }
}
