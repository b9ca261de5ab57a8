//! The state of the other heads, as the leader sees it.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use futures_util::{TryStreamExt, future::try_join_all};
use remuda_client::lock;
use remuda_common::protocol::heads::{
    Head, HeadId, HeadReport, HeadState, HeadView, REPLICAS, Roster,
};
use tokio::time::Instant;

use super::HeadStatus;
use crate::nats::connection::Bus;

const SILENT_AFTER: Duration = Duration::from_secs(8);

struct LastReport {
    at: Instant,
    report: HeadReport,
}

/// The servers that are up to date with one stream.
struct CurrentReplicas {
    stream: String,
    servers: Vec<String>,
}

/// The reports that a leader has had from the other heads.
pub(crate) struct Peers {
    bus: Bus,
    own_status: HeadStatus,
    /// When this leader began. A head that has never reported counts as silent since then.
    since: Instant,
    reports: Mutex<BTreeMap<HeadId, LastReport>>,
    /// Why the store has not moved to all three heads yet.
    migration_blocker: Mutex<Option<String>>,
}

impl Peers {
    pub fn new(bus: Bus, own_status: HeadStatus) -> Self {
        Self {
            bus,
            own_status,
            since: Instant::now(),
            reports: Mutex::default(),
            migration_blocker: Mutex::default(),
        }
    }

    /// Keeps a head's report. Returns whether that head has just begun to want a snapshot.
    pub fn on_report(&self, roster: &Roster, report: HeadReport) -> bool {
        let mut reports = lock(&self.reports);
        let has_wanted = reports
            .get(&report.id)
            .is_some_and(|last| last.report.wants_snapshot && last.at.elapsed() <= SILENT_AFTER);
        let is_new_request = report.wants_snapshot && !has_wanted;
        reports.insert(report.id.clone(), LastReport { at: Instant::now(), report });
        reports.retain(|id, _| roster.head(id).is_some());
        is_new_request
    }

    pub(super) fn set_migration_blocker(&self, blocker: String) {
        *lock(&self.migration_blocker) = Some(blocker);
    }

    pub fn is_silent(&self, head: &HeadId) -> bool {
        let last_seen = lock(&self.reports).get(head).map_or(self.since, |last| last.at);
        last_seen.elapsed() > SILENT_AFTER
    }

    /// The number of other heads that do not report.
    pub fn count_silent(&self, roster: &Roster) -> usize {
        let own_id = self.own_status.report().id;
        roster.heads.iter().filter(|head| head.id != own_id && self.is_silent(&head.id)).count()
    }

    /// Describes every head. The list is empty for a cluster with one head.
    pub async fn views(&self, roster: &Roster) -> Vec<HeadView> {
        if !roster.is_shared() {
            return Vec::new();
        }
        let leader = self.own_status.report();
        let replicas =
            if roster.is_replicated { current_replicas(&self.bus).await } else { Ok(Vec::new()) };
        let mut views = Vec::new();
        for head in &roster.heads {
            let store_problem = if head.nats.is_some() && !roster.is_replicated {
                (head.id != leader.id)
                    .then(|| "the store has not moved to three heads yet".to_owned())
            } else {
                replica_problem(head, &replicas)
            };
            views.push(self.view(head, &leader, store_problem));
        }
        views
    }

    fn view(&self, head: &Head, leader: &HeadReport, store_problem: Option<String>) -> HeadView {
        let is_leader = head.id == leader.id;
        let report = if is_leader {
            Some(leader.clone())
        } else {
            lock(&self.reports).get(&head.id).map(|last| last.report.clone())
        };
        let (state, reason) = match &report {
            _ if is_leader => (HeadState::Leading, store_problem),
            _ if self.is_silent(&head.id) => {
                (HeadState::Silent, Some("its coordinator does not answer".to_owned()))
            }
            None => (HeadState::Waiting, Some("it has not spoken to this leader yet".to_owned())),
            Some(report) => match store_problem.or(report.trouble.clone()) {
                Some(problem) => (HeadState::Waiting, Some(problem)),
                None if report.settings != leader.settings => {
                    let warning = "its coordinator.toml has other settings than the leader's";
                    (HeadState::Standby, Some(warning.to_owned()))
                }
                None => (HeadState::Standby, None),
            },
        };
        HeadView {
            name: head.name.clone(),
            url: head.url.clone(),
            state,
            reason,
            version: report.map(|report| report.version),
        }
    }

    /// What `remuda status` warns of about the heads.
    pub fn problems(&self, roster: &Roster, views: &[HeadView]) -> Vec<String> {
        let mut problems = Vec::new();
        let has_own_nats = roster.heads.iter().any(|head| head.nats.is_some());
        if has_own_nats && roster.is_shared() && roster.heads.len() < REPLICAS {
            problems.push(
                "two heads do not outlast a failure; `remuda token create --head` and `remuda join --head` add a third".to_owned(),
            );
        }
        if roster.is_ready_to_replicate()
            && let Some(blocker) = &*lock(&self.migration_blocker)
        {
            problems.push(format!("the store cannot move to three heads yet: {blocker}"));
        }
        // Until the store has moved, the new heads are expected to wait.
        let awaits_migration = has_own_nats && !roster.is_replicated;
        for view in views {
            if let Some(reason) = &view.reason
                && (view.state == HeadState::Silent || !awaits_migration)
            {
                problems.push(format!("head {}: {reason}", view.name));
            }
        }
        problems
    }
}

fn replica_problem(head: &Head, replicas: &anyhow::Result<Vec<CurrentReplicas>>) -> Option<String> {
    match replicas {
        Ok(streams) => {
            let lacking = streams.iter().find(|current| !current.servers.contains(&head.id.0))?;
            Some(format!("its nats-server has no current copy of {}", lacking.stream))
        }
        Err(error) => {
            Some(format!("NATS does not say which copies are current: {}", error.root_cause()))
        }
    }
}

async fn current_replicas(bus: &Bus) -> anyhow::Result<Vec<CurrentReplicas>> {
    let context = bus.jetstream();
    let names: Vec<String> = context.stream_names().try_collect().await?;
    let streams = names.into_iter().map(async |stream| {
        let cluster =
            context.get_stream(&stream).await?.cached_info().cluster.clone().unwrap_or_default();
        let followers = cluster.replicas.into_iter().filter(|peer| peer.current && !peer.offline);
        let servers = followers.map(|peer| peer.name).chain(cluster.leader).collect();
        Ok(CurrentReplicas { stream, servers })
    });
    try_join_all(streams).await
}
