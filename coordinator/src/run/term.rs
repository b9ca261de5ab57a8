//! One coordinator's life: it connects, stands by, and then leads until it cannot.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use remuda_common::{
    base::{error::UserError, ids::JobId},
    job::spec::Identity,
    protocol::subjects,
};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    Services,
    agents::{subscriber::Inbox, usage_ingest},
    api,
    artifacts::{self, Store, gc},
    auth::{nss::Directory, vault::Vault},
    bootstrap, first_failure,
    ha::{
        Others, Role, ThisHead, migrate,
        standby::{self, Candidate},
        standby_cache::Following,
    },
    history::audit::{self, Audit},
    journal::{
        high_water_mark::{self, Mark},
        snapshots::Snapshots,
        writer,
    },
    leader::{Leader, Outputs},
    logs::{events::EventLog, store::LogStore, traces::Traces},
    monitoring::{metrics, publisher, webhooks},
    nats::{
        connection::{self, Bus, Login, Traffic},
        system_account::{self, System},
    },
    portal_backend::{self, PortalRouter},
    recovery::{backup, repair},
    util::clock::Clock,
};

const RETRY_AFTER: Duration = Duration::from_millis(500);

async fn connect(head: &ThisHead) -> anyhow::Result<(System, Bus)> {
    let keys = &head.keys;
    let login = &head.login;
    if !keys.uses_site_nats() && !head.seat().is_first() && head.seat().group().is_none() {
        head.set_trouble(Some("it waits for a third head".to_owned()));
        return std::future::pending().await;
    }
    loop {
        let system = System::connect(&Login { pass: keys.system_pass()?, ..login.clone() }).await?;
        let bus = match Bus::connect(login, Traffic::Control).await {
            // A site's NATS has yet to hear of remuda's account. Sending that each time would undo revocations.
            Err(error) if error.is::<connection::Refused>() => {
                system.set_account(keys, Clock::start().now(), &[]).await?;
                Bus::connect(login, Traffic::Control).await?
            }
            other => other?,
        };
        // `remuda nats` may not have caught up with the seat yet.
        let is_right = bus.client.server_info().cluster.as_deref() == head.seat().group();
        if is_right || keys.uses_site_nats() || !head.seat().roster.is_shared() {
            return Ok((system, bus));
        }
        head.set_trouble(Some("it waits for `remuda nats` to restart its server".to_owned()));
        sleep(RETRY_AFTER).await;
    }
}

/// Replicas may be choosing a leader, or waiting for a second server. What a lone one refuses is an error.
async fn patiently<T, Try: Future<Output = anyhow::Result<T>>>(
    head: &ThisHead,
    bus: &Bus,
    attempt: impl Fn() -> Try,
) -> anyhow::Result<T> {
    loop {
        match attempt().await {
            Err(error) if bus.replicas() > 1 && !error.is::<UserError>() => head.set_trouble(Some(
                format!("it waits for JetStream, which needs two of its three servers: {error:#}"),
            )),
            other => return other,
        }
        sleep(RETRY_AFTER).await;
    }
}

pub(crate) async fn run(
    head: Arc<ThisHead>,
    founder: Identity,
    portal: PortalRouter,
) -> anyhow::Result<()> {
    let config = head.config.clone();
    let mut tasks = JoinSet::new();
    head.seat().require_member()?;
    migrate::resume(&head).await?;
    let (system, bus) = connect(&head).await?;
    let seat = head.seat();

    let may_found = !seat.roster.is_shared()
        || seat.growth.is_some()
        || (seat.is_first() && !seat.roster.is_replicated);
    while patiently(&head, &bus, || writer::is_blank(&bus)).await?
        && !may_found
        && head.mark.borrow().is_none()
    {
        head.set_trouble(Some("the store has not moved here yet".to_owned()));
        sleep(RETRY_AFTER).await;
    }
    let restored =
        backup::restoring::if_pending(&head).await.context("cannot restore the backup")?;
    let monitoring = Bus::connect(&head.login, Traffic::Monitoring).await?;
    // Before it takes over, since these streams may then have no leader for a while.
    let open = || async {
        let snapshots = Snapshots::open(&bus).await?;
        let logs = LogStore::open(&bus, config.limits.log_store).await?;
        Ok((
            snapshots,
            logs,
            Audit::open(&bus).await?,
            Traces::open(&bus).await?,
            EventLog::open_streams(&monitoring).await?,
        ))
    };
    let (snapshots, logs, (audit, audit_writer), (traces, trace_writer), event_streams) =
        patiently(&head, &bus, open).await?;
    tasks.spawn(audit_writer);
    if let Some(what) = patiently(&head, &bus, || repair::if_wanted(&config, &snapshots)).await? {
        audit
            .add_from_the_head(Clock::start().now(), "repair the journal", "remuda repair", what)
            .await;
    }
    tasks.spawn(repair::watch(head.clone()));

    let mut following = Following::new(head.clone(), bus.clone());
    let candidate =
        Candidate { head: seat.id.clone(), lease: config.limits.lease.duration(), may_found };
    let (replica, clock) = tokio::select! {
        taken = standby::take_over(&snapshots, &candidate, &mut following) => taken?,
        error = first_failure(&mut tasks) => return Err(error),
    };
    head.role.send_replace(Role::Waiting);
    migrate::finish(&head).await?;
    migrate::begin_if_ready(&head, &replica, clock).await?;
    following.history(&replica).await?;
    let history = following.into_history().context("it has no history")?;

    let inbox = Inbox::open(&bus.client).await?;
    let epoch = replica.journal.sequence;
    let usage = monitoring.client.subscribe(subjects::NODE_USAGE.all()).await?;
    let events = EventLog::new(clock.now());
    let event_writer = events.keep_in(event_streams);
    let with_files =
        replica.state.jobs_after(JobId::NONE).filter(|job| !job.accepted.spec.files.is_empty());
    let found_running =
        with_files.flat_map(|job| job.live_attempts().map(|attempt| attempt.id)).collect();
    let (cluster, _) = replica.registry.identity.clone().context("it has not taken over")?;
    let first_mark = Mark::of(&replica.registry, epoch).context("it has not taken over")?;
    let store = Store::new(
        config.clone(),
        head.login.clone(),
        artifacts::part_of(&replica.registry)?,
        clock,
    );
    let (leader, handle) = Leader::new(
        &config,
        replica,
        clock,
        snapshots,
        Outputs { publisher: bus.clone(), traces: traces.sender.clone(), events: events.clone() },
    )?;
    let services = Arc::new(Services {
        vault: Vault::new(&head.vault_key, &cluster)?,
        throttle: api::Throttle::new(config.limits.requests_per_second),
        metrics: metrics::Latest::default(),
        forecast: Default::default(),
        had_disk_space_at: Default::default(),
        dials: api::Dials::default(),
        links: api::Links::default(),
        directory: Directory::default(),
        others: Others::new(),
        started_at: clock.now(),
        head: head.clone(),
        leader: handle,
        logs: logs.into(),
        store,
        traces,
        events,
        system,
        audit,
        found_running,
        config,
        cluster,
        founder,
        bus,
        clock,
        history,
    });

    // Its error says why, and those of the tasks that it leaves without a leader do not.
    let mut leading = JoinSet::new();
    leading.spawn(leader.run());
    tasks.spawn(inbox.run(services.clone(), epoch));
    tasks.spawn(audit::copy_submissions_for_ever(services.clone()));
    tasks.spawn(audit::index_for_ever(services.clone()));
    tasks.spawn(trace_writer);
    tasks.spawn(event_writer);
    tasks.spawn(high_water_mark::follow(services.clone(), first_mark));
    tasks.spawn(system_account::keep_revocations_enforced(services.clone()));
    tasks.spawn(system_account::keep_strays_out(services.clone()));
    tasks.spawn(webhooks::call_all(services.clone()));
    tasks.spawn(gc::sweep_for_ever(services.clone()));
    tasks.spawn(usage_ingest::hear(usage, services.clone()));
    tasks.spawn(publisher::publish_totals(monitoring, services.leader.clone(), clock));
    tasks.spawn(async move {
        bootstrap::begin(&services, restored).await?;
        head.set_trouble(None);
        head.role.send_replace(Role::Leading(portal_backend::router(services.clone(), portal)));
        if services.leader.roster().is_shared() {
            tracing::info!("this head leads");
        }
        tokio::try_join!(
            services.history.archive(&services.leader),
            migrate::watch(services.clone())
        )
        .map(drop)
    });
    let error = tokio::select! {
        error = first_failure(&mut leading) => return Err(error),
        error = first_failure(&mut tasks) => error,
    };
    Err(tokio::time::timeout(Duration::from_millis(100), first_failure(&mut leading))
        .await
        .unwrap_or(error))
}
