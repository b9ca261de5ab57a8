//! The status of the cluster as a whole, with everything that an admin should look into.

use std::time::{Duration, Instant};

use axum::{Json, extract::State, http::StatusCode};
use remuda_common::{
    VERSION,
    api::{nodes::NodeView, status::Status},
    auth::users::User,
    base::{error::UserError, ids::NodeName, text::counted, time::Timestamp},
    node::state::NodeState,
    protocol::enrollment::{CLOCK_SKEW_HINT, skew},
};

use crate::{
    api::{ApiError, Services, Shared, server::access::Caller},
    leader::Cluster,
    util::{
        clock::{Clock, system_date},
        disk::free_space,
    },
};

/// How long a check of the disk holds. Each check needs a blocking thread, which would slow down a
/// flood of submissions.
const DISK_CHECK_LIFE: Duration = Duration::from_millis(10);

const AWAITING_REVIEW: &str = "after the restore or repair, access is suspended and nothing starts; `remuda review` shows what to confirm";
const SETTLING: &str = "after the restore or repair, nothing starts until each node has said what it runs, is removed, or is lost";
const JOURNAL_IS_STUCK: &str =
    "nothing can change until that is mended, and jobs are shown as the journal last had them";
const MASS_SILENCE_HINT: &str =
    "mend the network, or give up those that are down with `remuda node lost`";

/// Sum up the cluster
#[utoipa::path(get, path = "/status", responses((status = 200, body = Status)))]
pub(crate) async fn status(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<Status>, ApiError> {
    let mut status = status_for(&services, &caller.user).await?;
    status.problems.extend(super::keys::problems(&services, &caller.user).await?);
    Ok(Json(status))
}

pub(crate) async fn status_for(services: &Services, user: &User) -> Result<Status, ApiError> {
    let now = services.clock.now();
    let overall = services
        .leader
        .read(move |cluster| (cluster.scheduler().totals(), scheduling_warnings(cluster, now)));
    let (totals, scheduling_warnings) = overall.await?;
    let nodes =
        services.leader.read_nodes(move |cluster, name| NodeProblems::of(cluster, name, now));
    let nodes = nodes.await?;
    let heads = services.peers.views(&services.leader.roster()).await;

    let mut problems = Vec::new();
    match services.leader.stuck_write() {
        Some(cause) => problems.push(format!("{cause}; {JOURNAL_IS_STUCK}")),
        None => problems.extend(services.leader.trouble()),
    }
    if let Err(full) = require_disk_space(services).await {
        problems.push(full.into_body().message);
    }
    problems.extend(services.peers.problems(&services.leader.roster(), &heads));
    problems.extend(history_problem(services).await);
    problems.extend(services.name_service.trouble());
    if services.leader.policy().paused {
        problems.push("the scheduler is paused, so nothing starts".to_owned());
    }
    problems.extend(date_problem(services.clock));
    if let Some(certificate) = &services.certificate {
        problems.extend(certificate.borrow().trouble.clone());
    }
    problems.extend(nodes.iter().filter_map(|node| node.state.clone()));
    problems.extend(scheduling_warnings);
    problems.extend(nodes.into_iter().flat_map(|node| node.agent));
    Ok(Status {
        heads,
        cluster: services.cluster.clone(),
        version: VERSION.to_owned(),
        user: user.identity.name.clone(),
        role: user.role,
        totals,
        problems,
    })
}

fn date_problem(clock: Clock) -> Option<String> {
    let now = clock.now();
    if clock.is_held_back() {
        return Some(format!(
            "the cluster's time is held back at {now:#}, until the nodes confirm how long the heads were down"
        ));
    }
    let skew = skew(system_date(), now)?;
    Some(format!(
        "the head's date has jumped, and is {skew} the cluster's time, which follows only if most nodes agree; {CLOCK_SKEW_HINT}"
    ))
}

fn scheduling_warnings(cluster: &Cluster, now: Timestamp) -> Vec<String> {
    let mut warnings = Vec::new();
    if cluster.registry().accounts.suspension().is_some() {
        warnings.push(AWAITING_REVIEW.to_owned());
    }
    if cluster.is_settling(now) {
        warnings.push(SETTLING.to_owned());
    }
    if let Some((silent, all)) = cluster.scheduler().mass_silence() {
        warnings.push(format!(
            "{silent} of {all} nodes are silent, so requeueing is paused; {MASS_SILENCE_HINT}"
        ));
    }
    warnings
}

struct NodeProblems {
    /// Why the node, or a part of it, takes no jobs.
    state: Option<String>,
    /// Warnings about the node's agent.
    agent: Vec<String>,
}

impl NodeProblems {
    fn of(cluster: &Cluster, name: &NodeName, now: Timestamp) -> Self {
        let describe = |node: NodeView| match node.state {
            // A node that never had a GPU is no problem.
            NodeState::Ready if node.gpus_total == 0 => None,
            NodeState::Ready => Some(format!("{name}: {}", node.reason?)),
            _ => node.reason,
        };
        let warnings = cluster.agents().warnings(now, name);
        Self {
            state: cluster.scheduler().node(name).and_then(describe),
            agent: warnings.iter().map(|warning| format!("{name}: {warning}")).collect(),
        }
    }
}

async fn history_problem(services: &Services) -> Option<String> {
    match services.history.progress().await {
        Ok(progress) if progress.lost == 0 => None,
        Ok(progress) => Some(format!(
            "history has {} that cannot be read, so some finished jobs are missing",
            counted(progress.lost, "record")
        )),
        Err(error) => Some(format!("{error:#}")),
    }
}

/// A full disk disables JetStream, so the last of the space is kept for work already accepted.
pub(crate) async fn require_disk_space(services: &Services) -> Result<(), ApiError> {
    let min_free = services.config.limits.least_free_disk;
    if services.had_disk_space_at.borrow().is_some_and(|at| at.elapsed() < DISK_CHECK_LIFE) {
        return Ok(());
    }
    if free_space(&services.config.state_dir).await? >= min_free {
        services.had_disk_space_at.send_replace(Some(Instant::now()));
        return Ok(());
    }
    let directory = services.config.state_dir.display();
    let error = UserError::new(format!(
        "the coordinator's disk is full: {directory} has under {min_free} free"
    ))
    .hint("free some space; running jobs go on meanwhile");
    Err(ApiError::new(StatusCode::INSUFFICIENT_STORAGE, error))
}
