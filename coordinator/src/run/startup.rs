//! A coordinator's way to leading: it connects, restores or repairs if asked to, opens the streams,
//! and stands by until it can take the journal over.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use backon::Retryable;
use tokio::time::sleep;

use super::{head::Head, tasks::Tasks};
use crate::{
    error::RunError,
    ha::{
        StandbyCache,
        standby::{self, Candidate, Takeover},
    },
    history::{
        History,
        audit::{Audit, AuditWriter},
    },
    journal::{jetstream, snapshots::Snapshots},
    logs::{
        events::EventLog,
        store::LogStore,
        traces::{TraceWriter, Traces},
    },
    monitoring::charts::Charts,
    nats::{
        connection::{Bus, ConnectError, Traffic},
        stream::Stream,
        system_account::SystemAccount,
    },
    recovery::{backup::restoring, repair},
    util::{clock::Clock, clock_file, retry::backoff},
};

/// How often a waiting head checks whether another service or another head has done its part.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// A coordinator's three connections to NATS.
pub(super) struct Connections {
    pub control: Bus,
    pub monitoring: Bus,
    pub system: SystemAccount,
}

/// The streams that a leader uses. They are opened before the takeover, because a head's failure
/// may leave them without a leader for a while.
pub(super) struct Streams {
    pub snapshots: Snapshots<Stream>,
    pub logs: Arc<LogStore>,
    pub audit: Arc<Audit>,
    pub traces: Traces,
    pub trace_writer: TraceWriter,
    pub events: [Stream; 2],
    pub charts: Charts,
}

/// Everything that a coordinator begins to lead with.
pub(super) struct NewTerm {
    pub connections: Connections,
    pub streams: Streams,
    pub takeover: Takeover<Stream>,
    pub history: History,
    /// What has just been restored from a backup, if anything.
    pub restored: Option<String>,
}

/// Returns once this coordinator is the journal's only writer. It adds to `tasks` what must keep
/// running from before that moment.
pub(super) async fn take_over(head: &Head, tasks: &mut Tasks) -> Result<NewTerm, RunError> {
    let state_dir = &head.config.state_dir;
    let migration = head.migration();
    head.membership.get().require_member().map_err(RunError::NeedsAdmin)?;
    migration.copy_if_begun().await?;
    let (system, bus) = connect(head).await?;
    let candidate = candidate(head).await?;
    wait_for_journal(head, &bus, &candidate).await?;
    let restored = restoring::if_pending(&head.config, &head.login).await;
    let restored = restored.context("cannot restore the backup")?;

    let monitoring =
        Bus::connect(&head.login, Traffic::Monitoring).await.map_err(anyhow::Error::from)?;
    let connections = Connections { control: bus.clone(), monitoring, system };
    let (streams, audit_writer) =
        retry_jetstream(head, &bus, || open_streams(head, &connections)).await?;
    tasks.spawn(audit_writer.run());
    let repaired =
        retry_jetstream(head, &bus, || repair::run_if_wanted(state_dir, &streams.snapshots));
    if let Some(summary) = repaired.await? {
        let now = Clock::start().now();
        streams.audit.add_from_the_head(now, "repair the journal", "remuda repair", summary).await;
    }
    tasks.spawn(repair::watch_for_consent(state_dir.clone()));

    let mut cache =
        StandbyCache::new(bus, head.mark.clone(), head.roles.clone(), migration.clone());
    let takeover = tokio::select! {
        takeover = standby::take_over(&streams.snapshots, &candidate, &mut cache) => takeover?,
        error = tasks.first_failure() => return Err(error),
    };
    head.roles.stop_following();
    migration.finish().await?;
    migration.begin_if_ready(&takeover.replica, takeover.clock).await?;
    let history = cache.into_history(&takeover.replica).await?;
    Ok(NewTerm { connections, streams, takeover, history, restored })
}

/// Connects to NATS's system account and to remuda's own, once the right server is there.
async fn connect(head: &Head) -> anyhow::Result<(SystemAccount, Bus)> {
    let keys = &head.credentials.keys;
    let membership = head.membership.get();
    if !keys.uses_site_nats() && !membership.is_first() && membership.group().is_none() {
        // The roster that brings the third head restarts this coordinator.
        head.status.set_trouble("it waits for a third head");
        return std::future::pending().await;
    }
    loop {
        let system = match SystemAccount::connect(&head.system_login).await {
            Err(error) if keys.has_rotated_nats_keys() => {
                head.status.set_trouble(format!(
                    "it waits for `remuda nats` to restart its server with the new keys: {error:#}"
                ));
                sleep(POLL_INTERVAL).await;
                continue;
            }
            connected => connected?,
        };
        let bus = match Bus::connect(&head.login, Traffic::Control).await {
            // A site's NATS does not know remuda's account yet. The account is sent only in this
            // case, because sending it at each start would undo revocations.
            Err(ConnectError::Refused(_)) => {
                system.set_account(keys, Clock::start().now(), &[]).await?;
                Bus::connect(&head.login, Traffic::Control).await?
            }
            connected => connected?,
        };
        // `remuda nats` may not have caught up with the membership yet.
        let membership = head.membership.get();
        let is_right_server = bus.client.server_info().cluster.as_deref() == membership.group();
        if is_right_server || keys.uses_site_nats() || !membership.roster.is_shared() {
            return Ok((system, bus));
        }
        head.status.set_trouble("it waits for `remuda nats` to restart its server");
        sleep(POLL_INTERVAL).await;
    }
}

async fn candidate(head: &Head) -> anyhow::Result<Candidate> {
    let state_dir = head.config.state_dir.clone();
    let saved_time = tokio::task::spawn_blocking(move || clock_file::load(&state_dir)).await?;
    let membership = head.membership.get();
    let has_the_store = !membership.roster.is_shared()
        || membership.migration.is_some()
        || (membership.is_first() && !membership.roster.is_replicated);
    Ok(Candidate {
        head: membership.id.clone(),
        lease: head.config.limits.lease.duration(),
        may_start_journal: has_the_store,
        saved_time,
    })
}

/// Keeps a head that has just joined from making streams before the first head has filled them.
/// It also fails, before anything is changed, if a newer release has written the journal.
async fn wait_for_journal(head: &Head, bus: &Bus, candidate: &Candidate) -> Result<(), RunError> {
    loop {
        let is_blank = retry_jetstream(head, bus, || async { Ok(jetstream::is_blank(bus).await?) });
        // A head with a mark has seen a journal, so a blank store is damage for the standby to report.
        if !is_blank.await? || candidate.may_start_journal || head.mark.is_set() {
            return Ok(());
        }
        head.status.set_trouble("the store has not moved here yet");
        sleep(POLL_INTERVAL).await;
    }
}

async fn open_streams(
    head: &Head,
    connections: &Connections,
) -> Result<(Streams, AuditWriter), RunError> {
    let bus = &connections.control;
    let snapshots = Snapshots::open(bus).await?;
    // Logs have a connection of their own, so that no heartbeat waits behind them.
    let log_bus = Bus::connect(&head.login, Traffic::Logs).await.map_err(anyhow::Error::from)?;
    let logs = LogStore::open(&log_bus, &head.config).await?.into();
    let (audit, audit_writer) = Audit::open(bus).await?;
    let (traces, trace_writer) = Traces::open(bus).await?;
    let events = EventLog::open_streams(&connections.monitoring).await?;
    let charts = Charts::open(&connections.monitoring).await?;
    let streams =
        Streams { snapshots, logs, audit: audit.into(), traces, trace_writer, events, charts };
    Ok((streams, audit_writer))
}

/// Retries for as long as replicated JetStream fails, since its servers may be electing a leader
/// or waiting for a second server. An error of a lone server is final.
async fn retry_jetstream<T, Reply>(
    head: &Head,
    bus: &Bus,
    request: impl FnMut() -> Reply,
) -> Result<T, RunError>
where
    Reply: Future<Output = Result<T, RunError>>,
{
    request
        .retry(backoff(MAX_RETRY_DELAY))
        .when(|error| bus.replicas() > 1 && !matches!(error, RunError::NeedsAdmin(_)))
        .notify(|error, _| {
            head.status.set_trouble(format!(
                "it waits for JetStream, which needs two of its three servers: {error:#}"
            ));
        })
        .await
}
