//! Which running jobs hold what a waiting job needs, and until when.

use std::collections::BTreeSet;

use remuda_common::{
    api::explanation::BlockingJob,
    base::{
        ids::{JobId, NodeName},
        time::Timestamp,
    },
};

use crate::{
    allocation::PassView,
    nodes::index::IndexedNode,
    placement::{gang::Gang, shape::Shape},
};

/// A job that holds resources.
pub(crate) struct Occupant {
    pub job: JobId,
    /// When the job's first task is expected to end.
    end: Timestamp,
    pub has_time_limit: bool,
    pub nodes: Vec<NodeName>,
}

/// The jobs that hold resources, in the order in which they are expected to end.
pub(crate) fn occupants(view: &PassView<'_>) -> Vec<Occupant> {
    let jobs: BTreeSet<_> =
        view.backfill.expected_ends().in_order().map(|(_, attempt)| attempt.job).collect();
    let state = view.cluster.state;
    let mut occupants = Vec::new();
    for job in jobs.into_iter().filter_map(|id| state.job(id)) {
        let booking_end = state.booking_of(job).map(|booking| booking.end);
        let ends = job.live_attempts().map(|attempt| job.likely_end(attempt, view.now));
        let nodes: BTreeSet<_> = job.live_attempts().map(|attempt| &attempt.grant.node).collect();
        occupants.push(Occupant {
            job: job.id,
            end: ends.chain(booking_end).min().unwrap_or(view.now),
            has_time_limit: job.accepted.spec.time_limit.is_some() || booking_end.is_some(),
            nodes: nodes.into_iter().cloned().collect(),
        });
    }
    occupants.sort_by_key(|occupant| occupant.end);
    occupants
}

pub(crate) fn unsuitable_nodes<'a>(view: &PassView<'a>, shape: &Shape) -> BTreeSet<&'a NodeName> {
    let gang = Gang::new(shape, &view.cluster.index.kinds);
    let is_unsuitable =
        |node: &&IndexedNode| gang.requests.iter().all(|request| request.could_hold(node).is_err());
    view.cluster.index.nodes.iter().filter(is_unsuitable).map(|node| &node.name).collect()
}

/// Describes an occupant. `None` if the job has left since the list was made.
pub(crate) fn holder(view: &PassView<'_>, occupant: &Occupant) -> Option<BlockingJob> {
    let job = view.cluster.state.job(occupant.job).filter(|job| job.live.tasks > 0)?;
    let grants = || job.live_attempts().map(|attempt| &attempt.grant);
    Some(BlockingJob {
        job: job.id,
        user: job.accepted.user.name.clone(),
        nodes: occupant.nodes.clone(),
        gpus: grants().map(|grant| grant.gpu_amount()).sum(),
        cpus: grants().map(|grant| grant.cpus).sum(),
        memory_bytes: grants().map(|grant| grant.memory).sum(),
        expected_end: occupant.end.max(view.now),
        has_time_limit: occupant.has_time_limit,
    })
}
