//! The state that the handlers of REST share.

use std::{sync::Arc, time::Instant};

use remuda_common::{base::ids::ClusterId, job::spec::Identity};
use remuda_scheduler::StartForecast;
use tokio::sync::watch;

use super::{LoginLinks, Relayed, Sessions, Throttle, cache::Cache};
use crate::{
    agents::revocations::Revocations,
    artifacts::{Store, gc::GarbageCollector, references::ReferenceFinder},
    auth::{
        challenges::Challenges, credentials::HeadCredentials, nss::NameService, tls, vault::Vault,
    },
    config::Config,
    ha::{Endpoints, MembershipStore, Peers, Rotator},
    history::{History, audit::Audit},
    leader::Handle,
    logs::{events::EventLog, store::LogStore, traces::Traces},
    monitoring::metrics::MetricsPage,
    nats::{connection::Bus, system_account::SystemAccount},
    recovery::backup::saving::LiveBackup,
    util::clock::Clock,
};

/// Everything that a request handler may use. Nothing below `api` takes this: a background task is
/// given only the parts that it needs.
pub(crate) struct Services {
    pub config: Arc<Config>,
    pub cluster: ClusterId,
    pub clock: Clock,
    pub leader: Handle,

    // Accounts and credentials
    /// The admin whose token is kept in the state directory.
    pub founder: Identity,
    pub credentials: Arc<HeadCredentials>,
    pub certificate: Option<watch::Receiver<tls::ServedCertificate>>,
    pub name_service: NameService,
    pub vault: Arc<Vault>,
    pub revocations: Arc<Revocations>,
    pub challenges: Challenges,
    pub rotator: Rotator,

    // NATS and the heads
    pub bus: Bus,
    pub system: SystemAccount,
    pub membership: MembershipStore,
    pub endpoints: Endpoints,
    pub peers: Arc<Peers>,

    // What is kept outside the journal
    pub history: Arc<History>,
    pub audit: Arc<Audit>,
    pub logs: Arc<LogStore>,
    pub traces: Traces,
    pub events: EventLog,
    pub metrics: MetricsPage,
    pub store: Arc<Store>,
    pub references: ReferenceFinder,
    pub garbage_collector: Arc<GarbageCollector>,
    pub backup: LiveBackup,

    // The API's own state
    pub relayed: Relayed,
    pub throttle: Throttle,
    pub sessions: Sessions,
    pub login_links: LoginLinks,
    /// The forecast that all explanations share on a large cluster.
    pub forecast: Cache<(), StartForecast>,
    /// When the state directory's disk was last found to have room.
    pub had_disk_space_at: watch::Sender<Option<Instant>>,
}

impl Services {
    /// The URLs of the NATS servers that currently hold this cluster's streams.
    pub fn nats_urls(&self) -> String {
        let roster = self.leader.roster();
        match roster.nats_urls() {
            Some(urls) if roster.is_replicated => urls,
            _ => self.config.nats.clone(),
        }
    }
}
