//! The one task that owns the cluster's state. Each round drains the requests, decides, writes the
//! journal, and only then answers anyone or tells any agent.

pub(crate) mod agent_sessions;
mod handle;
pub(crate) mod queue_size;
pub(crate) mod state;
pub(crate) mod time_series;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use remuda_common::{
    api::jobs::TraceLine,
    base::{time::Timestamp, units::Bytes},
    policy::Policy,
    protocol::{agent::Generation, heads::Roster, subjects},
};
use remuda_scheduler::Input;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

pub(crate) use self::handle::{Handle, Unavailable};
use self::{
    handle::{Answer, Request},
    state::Cluster,
};
use crate::{
    Config,
    auth::accounts::Accounts,
    journal::{
        append_log::Log,
        record::Change,
        snapshots::Snapshots,
        writer::{Journal, Replica},
    },
    logs::traces,
    monitoring::events::EventLog,
    nats::connection::Post,
    util::clock::Clock,
};

const REQUESTS_PER_ROUND: usize = 1024;
const MAX_IDLE: Duration = Duration::from_secs(1);
/// A longer gap between rounds means that this process, or its journal, was stalled.
const MAX_GAP: Duration = Duration::from_secs(5);
const RENEWALS_PER_LEASE: u32 = 3;
const PULSE_EVERY: Duration = Duration::from_secs(2);
/// Longer than NATS takes to choose another server to lead a stream.
const ELECTION: Duration = Duration::from_secs(12);

/// It may be the one head that is cut off, so it sends its clients on to the others.
#[derive(Debug, thiserror::Error)]
#[error("this head stands down, since {0}")]
pub(crate) struct CutOff(String);

pub(crate) struct Leader<L, P> {
    cluster: Cluster,
    journal: Journal<L>,
    snapshots: Snapshots<L>,
    /// At most one, which gives the size of what it has saved.
    saving: JoinSet<Bytes>,
    last_snapshot_size: Bytes,
    snapshot_every: Bytes,
    renew_every: Duration,
    /// When the last write began.
    renewed_at: Instant,
    post: P,
    clock: Clock,
    requests: mpsc::Receiver<Request>,
    accounts: watch::Sender<Arc<Accounts>>,
    policy: watch::Sender<Arc<Policy>>,
    roster: watch::Sender<Arc<Roster>>,
    written: watch::Sender<u64>,
    has_history: Arc<Notify>,
    has_webhook: Arc<Notify>,
    traces: traces::Sender,
    events: EventLog,
}

impl<L: Log, P: Post> Leader<L, P> {
    pub fn new(
        config: &Config,
        (Replica { journal, registry, state, .. }, clock): (Replica<L>, Clock),
        snapshots: Snapshots<L>,
        post: P,
        (traces, events): (traces::Sender, EventLog),
    ) -> anyhow::Result<(Self, Handle)> {
        let (id, incarnation) = registry.identity.clone().context("it has not taken over")?;
        let newest = Generation { incarnation, sequence: journal.sequence, term: journal.term };
        let cluster = Cluster::new(
            clock.now(),
            config.settings(),
            config.shared.clone(),
            (registry, state),
            (id, newest),
        );
        let (sender, requests) = mpsc::channel(4 * REQUESTS_PER_ROUND);
        let leader = Self {
            accounts: watch::Sender::new(cluster.registry.accounts.clone()),
            policy: watch::Sender::new(cluster.scheduler.state().shared_policy()),
            roster: watch::Sender::new(cluster.registry.roster.clone()),
            written: watch::Sender::new(journal.sequence),
            cluster,
            journal,
            snapshots,
            saving: JoinSet::new(),
            last_snapshot_size: Bytes(0),
            snapshot_every: config.limits.snapshot_every,
            renew_every: config.limits.lease.duration() / RENEWALS_PER_LEASE,
            renewed_at: Instant::now(),
            post: post.clone(),
            clock,
            requests,
            has_history: Arc::default(),
            has_webhook: Arc::default(),
            traces,
            events,
        };
        let handle = Handle {
            requests: sender,
            stuck: leader.journal.log.trouble().subscribe(),
            outage: Arc::new(move || post.outage()),
            roster: leader.roster.subscribe(),
            written: leader.written.subscribe(),
            accounts: leader.accounts.subscribe(),
            policy: leader.policy.subscribe(),
            has_history: leader.has_history.clone(),
            has_webhook: leader.has_webhook.clone(),
        };
        Ok((leader, handle))
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        let epoch = self.journal.sequence;
        let mut connection = None;
        let mut last_round = Instant::now();
        let mut last_pulse = Instant::now();
        let mut requests = Vec::new();
        let mut idle_time = Duration::ZERO;
        loop {
            tokio::select! {
                biased;
                _ = self.requests.recv_many(&mut requests, REQUESTS_PER_ROUND) => {}
                () = self.post.reconnected() => {}
                () = sleep(idle_time) => {}
            }
            let now = self.clock.now();
            let was = connection;
            connection = self.post.outage().is_none().then(|| self.post.times_connected());
            if connection != was || last_round.elapsed() > MAX_GAP {
                self.cluster.handle(now, Input::Listening);
                // The server may have come back with an older store.
                self.cluster.wants_proof |= connection.is_some() && self.journal.sequence > epoch;
                self.post.publish(subjects::ROLL_CALL.to_owned(), &epoch).await;
            }
            last_round = Instant::now();

            let answers = requests.drain(..).filter_map(|request| request(&mut self.cluster, now));
            let answers: Vec<Answer> = answers.collect();
            // While NATS is away, silence means nothing and no decision could be written.
            if connection.is_some() {
                self.cluster.advance(now);
            }
            self.conclude(now, answers).await?;
            if self.is_one_of_several() && last_pulse.elapsed() >= PULSE_EVERY {
                self.post.publish(subjects::PULSE.to_owned(), &epoch).await;
                last_pulse = Instant::now();
            }
            self.snapshot_if_due(now)?;
            idle_time = self.idle_time(connection.is_some());
        }
    }

    fn is_one_of_several(&self) -> bool {
        self.cluster.registry.roster.is_shared()
    }

    fn idle_time(&self, connected: bool) -> Duration {
        let now = self.clock.now();
        let deadline = self
            .cluster
            .scheduler
            .next_deadline(now)
            .filter(|_| connected && !self.cluster.is_settling(now));
        let renewal = self
            .is_one_of_several()
            .then(|| self.renew_every.saturating_sub(self.renewed_at.elapsed()));
        deadline.map(|at| at.since(now)).into_iter().chain(renewal).fold(MAX_IDLE, Duration::min)
    }

    async fn write(&mut self, now: Timestamp, changes: &[Change]) -> anyhow::Result<()> {
        let is_shared = self.is_one_of_several();
        let wants_proof = std::mem::take(&mut self.cluster.wants_proof);
        if changes.is_empty()
            && !wants_proof
            && !(is_shared && self.renewed_at.elapsed() >= self.renew_every)
        {
            return Ok(());
        }
        self.renewed_at = Instant::now();
        match timeout(
            if is_shared { ELECTION } else { Duration::MAX },
            self.journal.append(now, changes),
        )
        .await
        {
            Ok(outcome) => outcome?,
            Err(late) => Err(CutOff(
                self.journal
                    .log
                    .trouble()
                    .borrow()
                    .clone()
                    .unwrap_or(format!("the journal's {late}")),
            ))?,
        }
        self.written.send_replace(self.journal.sequence);
        Ok(())
    }

    async fn conclude(&mut self, now: Timestamp, answers: Vec<Answer>) -> anyhow::Result<()> {
        let (changes, news) = self.cluster.take_unwritten(now);
        self.write(now, &changes).await?;

        let cluster = &mut self.cluster;
        let roster = &cluster.registry.roster;
        for (node, set) in
            cluster.agents.take_owed(&cluster.scheduler, self.journal.sequence, roster.revision)
        {
            self.post.publish(subjects::DESIRED.of(&node), &set).await;
        }
        for (node, errand) in cluster.agents.take_errands() {
            self.post.publish(subjects::ERRAND.of(&node), &errand).await;
        }
        self.roster.send_if_modified(|known| {
            !Arc::ptr_eq(&std::mem::replace(known, roster.clone()), known)
        });
        self.accounts.send_if_modified(|known| {
            !Arc::ptr_eq(&std::mem::replace(known, cluster.registry.accounts.clone()), known)
        });
        self.policy.send_replace(cluster.scheduler.state().shared_policy());
        self.events.add(news);
        cluster.wake_watchers();
        for answer in answers {
            answer(cluster);
        }

        for (job, time, message) in cluster.scheduler.take_trace() {
            self.traces.add(job, TraceLine { time, node: None, message });
        }
        let mut ended = changes.iter().filter_map(|change| match change {
            Change::Decided { event, .. } => event.finished_job(),
            _ => None,
        });
        if ended.any(|job| cluster.registry.webhooks.contains(&job)) {
            self.has_webhook.notify_one();
        }
        let state = cluster.scheduler.state();
        if !changes.is_empty()
            && (state.finished_jobs().next().is_some() || state.spent().next().is_some())
        {
            self.has_history.notify_one();
        }
        Ok(())
    }

    fn snapshot_if_due(&mut self, now: Timestamp) -> anyhow::Result<()> {
        if let Some(saved) = self.saving.try_join_next() {
            self.last_snapshot_size = saved?;
        }
        // A large state is saved less often, so snapshots never cost more than the journal does.
        let is_due = self.journal.since_snapshot > self.snapshot_every.max(self.last_snapshot_size);
        if self.saving.is_empty() && (std::mem::take(&mut self.cluster.wants_snapshot) || is_due) {
            self.journal.since_snapshot = Bytes(0);
            let snapshots = self.snapshots.clone();
            let snapshot = self.cluster.snapshot(self.journal.sequence, now);
            self.saving.spawn(async move {
                snapshots.save(snapshot).await.unwrap_or_else(|error| {
                    tracing::error!("a snapshot failed, so the journal is kept whole: {error:#}");
                    Bytes(0)
                })
            });
        }
        Ok(())
    }
}
