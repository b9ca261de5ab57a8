//! How the other heads stand, as the leader sees them.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use futures_util::TryStreamExt;
use remuda_client::lock;
use remuda_common::protocol::heads::{
    Head, HeadId, HeadReport, HeadState, HeadView, REPLICAS, Roster,
};
use tokio::time::Instant;

use crate::Services;

const SILENT_AFTER: Duration = Duration::from_secs(8);

pub(crate) struct Others {
    since: Instant,
    heard: Mutex<BTreeMap<HeadId, (Instant, HeadReport)>>,
    /// Why the store has not moved to all three yet.
    pub growth: tokio::sync::watch::Sender<Option<String>>,
}

impl Others {
    pub fn new() -> Self {
        Self { since: Instant::now(), heard: Mutex::default(), growth: Default::default() }
    }

    fn heard(&self) -> MutexGuard<'_, BTreeMap<HeadId, (Instant, HeadReport)>> {
        lock(&self.heard)
    }

    /// Says whether it has begun to want a snapshot.
    pub fn hear(&self, roster: &Roster, report: HeadReport) -> bool {
        let mut heard = self.heard();
        let wants = report.wants_snapshot;
        let before = heard.insert(report.id.clone(), (Instant::now(), report));
        heard.retain(|id, _| roster.head(id).is_some());
        wants
            && before
                .is_none_or(|(at, before)| !before.wants_snapshot || at.elapsed() > SILENT_AFTER)
    }

    pub fn is_silent(&self, head: &HeadId) -> bool {
        self.heard().get(head).map_or(self.since, |(at, _)| *at).elapsed() > SILENT_AFTER
    }

    /// None of a head that is alone.
    pub async fn views(&self, services: &Services) -> Vec<HeadView> {
        let roster = services.leader.roster();
        let own = services.head.report.borrow().clone();
        if !roster.is_shared() {
            return Vec::new();
        }
        let copies =
            if roster.is_replicated { whole_copies(services).await } else { Ok(Vec::new()) };
        let view = |head: &Head| {
            let heard = self.heard().get(&head.id).map(|(_, report)| report.clone());
            let report = if head.id == own.id { Some(own.clone()) } else { heard };
            let lack = match &copies {
                _ if head.nats.is_some() && !roster.is_replicated => (head.id != own.id)
                    .then(|| "the store has not moved to three heads yet".to_owned()),
                Ok(streams) => streams
                    .iter()
                    .find(|(_, peers)| !peers.contains(&head.id.0))
                    .map(|(name, _)| format!("its nats-server has no current copy of {name}")),
                Err(error) => Some(format!(
                    "NATS does not say which copies are current: {}",
                    error.root_cause()
                )),
            };
            let (state, reason) = match &report {
                _ if head.id == own.id => (HeadState::Leading, lack),
                _ if self.is_silent(&head.id) => {
                    (HeadState::Silent, Some("its coordinator does not answer".to_owned()))
                }
                None => {
                    (HeadState::Waiting, Some("it has not spoken to this leader yet".to_owned()))
                }
                Some(report) => match lack.or(report.trouble.clone()) {
                    Some(why) => (HeadState::Waiting, Some(why)),
                    None => (
                        HeadState::Standby,
                        (report.settings != own.settings).then(|| {
                            "its coordinator.toml has other settings than the leader's".to_owned()
                        }),
                    ),
                },
            };
            HeadView {
                name: head.name.clone(),
                url: head.url.clone(),
                state,
                reason,
                version: report.map(|it| it.version),
            }
        };
        roster.heads.iter().map(view).collect()
    }

    pub fn problems(&self, roster: &Roster, views: &[HeadView]) -> Vec<String> {
        let has_own_nats = roster.heads.iter().any(|head| head.nats.is_some());
        let too_few = (has_own_nats && roster.is_shared() && roster.heads.len() < REPLICAS).then(|| {
            "two heads do not outlast a failure; `remuda token create --head` and `remuda join --head` add a third".to_owned()
        });
        let growth = self
            .growth
            .borrow()
            .as_ref()
            .filter(|_| roster.is_ready_to_grow())
            .map(|why| format!("the store cannot move to three heads yet: {why}"));
        let of_heads = views.iter().filter(|view| {
            view.state == HeadState::Silent || roster.is_replicated || !has_own_nats
        });
        let of_heads = of_heads
            .filter_map(|view| Some(format!("head {}: {}", view.name, view.reason.as_ref()?)));
        too_few.into_iter().chain(growth).chain(of_heads).collect()
    }
}

/// For each stream, the servers that are up to date with it.
async fn whole_copies(services: &Services) -> anyhow::Result<Vec<(String, Vec<String>)>> {
    let context = services.bus.jetstream();
    let names: Vec<String> = context.stream_names().try_collect().await?;
    let copies = names.into_iter().map(async |name| {
        let cluster =
            context.get_stream(&name).await?.cached_info().cluster.clone().unwrap_or_default();
        let current = cluster.replicas.into_iter().filter(|peer| peer.current && !peer.offline);
        Ok((name, current.map(|peer| peer.name).chain(cluster.leader).collect()))
    });
    futures_util::future::try_join_all(copies).await
}
