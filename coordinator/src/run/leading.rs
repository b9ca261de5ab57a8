//! A coordinator's term as leader: builds the leader, its background tasks and REST.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use remuda_common::{
    base::ids::{AttemptId, ClusterId},
    protocol::subjects,
};
use tokio::time::timeout;

use super::{
    head::Head,
    startup::{Connections, NewTerm},
    tasks::Tasks,
};
use crate::{
    agents::{
        launch::LaunchBuilder, log_shipping::LogShipper, revocations::Revocations,
        subscriber::Subscriptions, usage_ingest,
    },
    api::{Services, Throttle, watch_for_leavers},
    artifacts::{
        self, Store,
        gc::{self, GarbageCollector},
        references::ReferenceFinder,
    },
    auth::vault::Vault,
    bootstrap,
    error::RunError,
    ha::{Peers, Rotator, removed_servers, standby::Takeover},
    history::{History, audit::Audit},
    journal::{high_water_mark::JournalPosition, replica::Replica},
    leader::{Handle, Leader, Outputs},
    logs::{events::EventLog, store::LogStore, traces::Traces},
    monitoring::{metrics::MetricsPage, publisher, webhooks::Webhooks},
    nats::stream::Stream,
    portal_backend::{self, PortalRouter},
    recovery::backup::{self, saving::LiveBackup},
    util::{clock::Clock, clock_file},
};

/// When a background task has failed, the leader gets this long to fail too.
const LEADER_ERROR_TIMEOUT: Duration = Duration::from_millis(100);

/// What the other parts need to know of the state at the takeover, which then goes to the leader.
struct TermStart {
    cluster: ClusterId,
    /// The sequence of the term's first record.
    epoch: u64,
    position: JournalPosition,
    /// The name that the cluster's files are stored under.
    store_name: ClusterId,
    attempts_with_files: BTreeSet<AttemptId>,
}

impl TermStart {
    fn of(replica: &Replica<Stream>) -> anyhow::Result<Self> {
        let registry = &replica.registry;
        let epoch = replica.journal.sequence;
        let (cluster, _) = registry.identity.clone().context("it has not taken over")?;
        Ok(Self {
            cluster,
            epoch,
            position: JournalPosition::of(registry, epoch).context("it has not taken over")?,
            store_name: artifacts::namespace_of(registry)?,
            attempts_with_files: gc::attempts_with_files(&replica.state),
        })
    }
}

/// What a leader keeps outside the journal.
struct Records {
    history: Arc<History>,
    audit: Arc<Audit>,
    logs: Arc<LogStore>,
    traces: Traces,
    events: EventLog,
}

/// Leads until the leader or one of its tasks fails.
pub(super) async fn lead(
    head: Arc<Head>,
    term: NewTerm,
    mut tasks: Tasks,
    portal: PortalRouter,
) -> Result<(), RunError> {
    let NewTerm { connections, streams, takeover: Takeover { replica, clock }, history, restored } =
        term;
    let start = TermStart::of(&replica)?;
    let subscriptions = Subscriptions::open(&connections.control).await?;
    let usage_samples = connections.monitoring.client.subscribe(subjects::NODE_USAGE.all()).await;
    let usage_samples = usage_samples.map_err(anyhow::Error::from)?;
    let events = EventLog::new(clock.now());
    tasks.spawn(events.writer(streams.events));
    tasks.spawn(streams.trace_writer.run());

    let outputs = Outputs {
        publisher: connections.control.clone(),
        traces: streams.traces.sender.clone(),
        events: events.clone(),
    };
    let (leader, handle) = Leader::new(&head.config, replica, clock, streams.snapshots, outputs)?;
    let records = Records {
        history: history.into(),
        audit: streams.audit,
        logs: streams.logs,
        traces: streams.traces,
        events,
    };
    let services =
        Arc::new(build_services(&head, &connections, &start, clock, handle.clone(), records)?);
    let launch_builder = Arc::new(LaunchBuilder {
        config: head.config.clone(),
        vault: services.vault.clone(),
        endpoints: head.endpoints.clone(),
    });

    let mut leader_task = Tasks::default();
    leader_task.spawn(leader.run());
    tasks.spawn(subscriptions.run(
        handle.clone(),
        LogShipper::new(services.logs.clone(), handle.clone(), services.history.clone()).into(),
        launch_builder,
        start.epoch,
    ));
    tasks.spawn(streams.charts.run(handle.clone(), clock));
    tasks.spawn(usage_ingest::run(usage_samples, handle.clone()));
    tasks.spawn(publisher::publish_totals(connections.monitoring, handle.clone(), clock));
    tasks.spawn(head.mark.clone().follow(start.position, handle.watch_journal_sequence()));
    tasks.spawn(clock_file::keep_saved(head.config.state_dir.clone(), clock));
    spawn_housekeeping(&mut tasks, &services);
    tasks.spawn(watch_for_leavers(services.clone()));
    tasks.spawn(serve(head, services, restored, portal));

    let task_error = tokio::select! {
        error = leader_task.first_failure() => return Err(error),
        error = tasks.first_failure() => error,
    };
    // A task may have failed only because the leader has, and then the leader's error says why.
    Err(timeout(LEADER_ERROR_TIMEOUT, leader_task.first_failure()).await.unwrap_or(task_error))
}

fn build_services(
    head: &Head,
    connections: &Connections,
    start: &TermStart,
    clock: Clock,
    leader: Handle,
    records: Records,
) -> anyhow::Result<Services> {
    let config = &head.config;
    let Records { history, audit, logs, traces, events } = records;
    let store =
        Arc::new(Store::new(config.clone(), head.login.clone(), start.store_name.clone(), clock));
    let references = ReferenceFinder {
        leader: leader.clone(),
        history: history.clone(),
        clock,
        retention: config.store.retention,
    };
    let garbage_collector =
        GarbageCollector::new(store.clone(), references.clone(), start.attempts_with_files.clone());
    let backup = LiveBackup {
        config: config.clone(),
        login: head.login.clone(),
        leader: leader.clone(),
        history: history.clone(),
        store: store.clone(),
        clock,
    };
    let system = connections.system.clone();
    let revocations =
        Revocations::new(system.clone(), leader.clone(), head.credentials.clone(), clock);
    let rotator = Rotator::new(
        config.clone(),
        head.credentials.clone(),
        head.membership.clone(),
        head.handover.clone(),
        leader.clone(),
    );
    Ok(Services {
        config: config.clone(),
        cluster: start.cluster.clone(),
        clock,
        metrics: MetricsPage::new(leader.clone(), clock),
        leader: leader.for_users(),
        founder: head.founder.clone(),
        credentials: head.credentials.clone(),
        certificate: head.watch_certificate(),
        name_service: Default::default(),
        vault: Vault::new(&head.credentials.vault_key, &start.cluster)?.into(),
        revocations: revocations.into(),
        challenges: Default::default(),
        rotator,
        bus: connections.control.clone(),
        system,
        membership: head.membership.clone(),
        endpoints: head.endpoints.clone(),
        peers: Peers::new(connections.control.clone(), head.status.clone()).into(),
        history,
        audit,
        logs,
        traces,
        events,
        store,
        references,
        garbage_collector: garbage_collector.into(),
        backup,
        relayed: head.relayed.clone(),
        throttle: Throttle::new(config.limits.requests_per_second),
        sessions: Default::default(),
        login_links: Default::default(),
        forecast: Default::default(),
        had_disk_space_at: Default::default(),
    })
}

/// Starts the background tasks of the parts that REST shares.
fn spawn_housekeeping(tasks: &mut Tasks, services: &Services) {
    let leader = &services.leader.for_background_work();
    let webhooks = Webhooks {
        leader: leader.clone(),
        history: services.history.clone(),
        traces: services.traces.sender.clone(),
        clock: services.clock,
    };
    tasks.spawn(Arc::new(webhooks).run());
    tasks.spawn(services.audit.clone().run_copier(leader.clone()));
    tasks.spawn(services.audit.clone().run_indexer(services.history.clone()));
    let retention = services.config.limits.history_retention;
    tasks.spawn(services.history.clone().run_retention(services.clock, retention));
    tasks.spawn(services.revocations.clone().keep_enforced());
    tasks.spawn(services.garbage_collector.clone().run());
    tasks.spawn(removed_servers::keep_out(services.system.clone(), leader.clone()));
}

/// Makes the changes that must come before any request, and then serves requests.
async fn serve(
    head: Arc<Head>,
    services: Arc<Services>,
    restored: Option<String>,
    portal: PortalRouter,
) -> Result<(), RunError> {
    let leader = &services.leader.for_background_work();
    if services.rotator.resume().await? {
        let now = services.clock.now();
        let summary = "the old keys are refused from now on".to_owned();
        services.audit.add_from_the_head(now, "switch to new keys", "remuda rotate", summary).await;
    }
    let head_id = head.membership.get().id.clone();
    leader
        .admit_founder(head.founder.clone(), head_id, head.credentials.admin_token.0.clone())
        .await?;
    bootstrap::apply(&head.config, leader, &services.audit, services.clock).await?;
    if let Some(summary) = restored {
        // The site's NATS may still have had the cluster, with heads that are gone.
        if leader.roster().is_shared() {
            leader.forget_other_heads().await?;
        }
        let now = services.clock.now();
        services.audit.add_from_the_head(now, "restore a backup", "remuda restore", summary).await;
        tokio::fs::remove_file(head.config.state_dir.join(backup::PENDING)).await?;
    }

    head.status.clear_trouble();
    head.roles.lead(portal_backend::router(services.clone(), portal));
    if leader.roster().is_shared() {
        tracing::info!("this head leads");
    }
    tokio::select! {
        stopped = services.history.clone().run_archiver(leader.clone()) => Ok(stopped?),
        stopped = services.rotator.run() => stopped,
        stopped = head.migration().watch(leader.watch_roster(), services.peers.clone()) => stopped,
    }
}
