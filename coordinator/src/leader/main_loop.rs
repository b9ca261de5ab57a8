//! The task that owns the cluster's state. Each round drains the requests, decides, writes the
//! journal, and only then answers callers and sends to agents.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use remuda_client::lock;
use remuda_common::{
    api::jobs::TraceLine,
    base::{time::Timestamp, units::Bytes},
    policy::Policy,
    protocol::{agent::Generation, heads::Roster, subjects},
};
use remuda_scheduler::{ClockStep, Event, Input};
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    durable::DurableState,
    handle::{Answer, Handle, Request},
    state::Cluster,
};
use crate::{
    auth::accounts::Accounts,
    config::Config,
    error::RunError,
    journal::{
        append_log::AppendLog, record::Change, replica::Replica, snapshots::Snapshots,
        writer::Journal,
    },
    logs::{events::EventLog, traces},
    nats::connection::{ELECTION_TIMEOUT, Publisher},
    util::clock::{Clock, system_date},
};

const REQUESTS_PER_ROUND: usize = 1024;
const MAX_IDLE: Duration = Duration::from_secs(1);
/// A longer gap between rounds means that this process, or its journal, was stalled.
const MAX_GAP: Duration = Duration::from_secs(5);
const RENEWALS_PER_LEASE: u32 = 3;
/// Weighing the date takes time in proportion to the nodes, so it is not done in every round.
const TIME_REVIEW_INTERVAL: Duration = Duration::from_millis(200);
const PULSE_INTERVAL: Duration = Duration::from_secs(2);

/// Where a leader sends what it has decided, once that is in the journal.
pub(crate) struct Outputs<P> {
    /// Carries messages to agents.
    pub publisher: P,
    pub traces: traces::Sender,
    pub events: EventLog,
}

/// The leader's task. It is generic so that the fault simulation can replace JetStream and NATS.
pub(crate) struct Leader<L, P> {
    cluster: Cluster,
    journal: Journal<L>,
    snapshots: Snapshots<L>,
    outputs: Outputs<P>,
    clock: Clock,
    /// Reads this machine's date. The fault simulation replaces it.
    pub own_date: Box<dyn Fn() -> Timestamp + Send + Sync>,
    next_time_review: Instant,
    /// This round's step of the clock, which others may see only once it is in the journal.
    unwritten_step: Option<ClockStep>,
    requests: mpsc::Receiver<Request>,

    /// The task that is saving a snapshot, if there is one. It returns the snapshot's size.
    saving: JoinSet<Bytes>,
    last_snapshot_size: Bytes,
    snapshot_every: Bytes,
    /// How often a leader among several heads must write in order to keep its lease.
    renew_every: Duration,
    /// When the last write began.
    renewed_at: Instant,

    // The senders behind the receivers and notifications of `Handle`.
    accounts: watch::Sender<Arc<Accounts>>,
    policy: watch::Sender<Arc<Policy>>,
    roster: watch::Sender<Arc<Roster>>,
    written: watch::Sender<u64>,
    /// When the write that is under way began.
    writing_since: watch::Sender<Option<Instant>>,
    durable: Arc<Mutex<DurableState>>,
    history_due: Arc<Notify>,
    webhook_due: Arc<Notify>,
}

fn is_clock_step(change: &Change) -> bool {
    matches!(change, Change::Decided { event: Event::ClockStepped { .. }, .. })
}

impl<L: AppendLog, P: Publisher> Leader<L, P> {
    /// Makes a leader from a replica that has just taken the journal over.
    pub fn new(
        config: &Config,
        replica: Replica<L>,
        clock: Clock,
        snapshots: Snapshots<L>,
        outputs: Outputs<P>,
    ) -> anyhow::Result<(Self, Handle)> {
        let Replica { journal, registry, state, .. } = replica;
        let (id, incarnation) = registry.identity.clone().context("it has not taken over")?;
        let generation = Generation { incarnation, sequence: journal.sequence, term: journal.term };
        let cluster = Cluster::new(clock.now(), config, registry, state, id.clone(), generation);
        let base = cluster.snapshot(journal.sequence, clock.now());
        let durable = DurableState::new(config, id, generation, clock, base);
        let (sender, requests) = mpsc::channel(4 * REQUESTS_PER_ROUND);
        let publisher = outputs.publisher.clone();
        let leader = Self {
            accounts: watch::Sender::new(cluster.registry().accounts.clone()),
            policy: watch::Sender::new(cluster.scheduler().state().shared_policy()),
            roster: watch::Sender::new(cluster.registry().roster.clone()),
            written: watch::Sender::new(journal.sequence),
            writing_since: watch::Sender::new(None),
            durable: Arc::new(Mutex::new(durable)),
            history_due: Arc::default(),
            webhook_due: Arc::default(),
            cluster,
            journal,
            snapshots,
            outputs,
            clock,
            own_date: Box::new(system_date),
            next_time_review: Instant::now(),
            unwritten_step: None,
            requests,
            saving: JoinSet::new(),
            last_snapshot_size: Bytes(0),
            snapshot_every: config.limits.snapshot_every,
            renew_every: config.limits.lease.duration() / RENEWALS_PER_LEASE,
            renewed_at: Instant::now(),
        };
        let handle = Handle {
            requests: sender,
            write_trouble: leader.journal.log.trouble().subscribe(),
            outage: Arc::new(move || publisher.outage()),
            roster: leader.roster.subscribe(),
            written: leader.written.subscribe(),
            writing_since: leader.writing_since.subscribe(),
            durable: leader.durable.clone(),
            reads_while_stuck: false,
            accounts: leader.accounts.subscribe(),
            policy: leader.policy.subscribe(),
            history_due: leader.history_due.clone(),
            webhook_due: leader.webhook_due.clone(),
        };
        Ok((leader, handle))
    }

    /// Runs rounds until this coordinator can no longer write the journal.
    pub async fn run(mut self) -> Result<(), RunError> {
        let publisher = self.outputs.publisher.clone();
        let epoch = self.journal.sequence;
        // The number of the current connection to NATS, or `None` during an outage.
        let mut connection = None;
        let mut last_round = Instant::now();
        let mut is_first_round = true;
        let mut last_pulse = Instant::now();
        let mut requests = Vec::new();
        let mut idle_time = Duration::ZERO;
        loop {
            tokio::select! {
                biased;
                _ = self.requests.recv_many(&mut requests, REQUESTS_PER_ROUND) => {}
                () = publisher.reconnected() => {}
                () = sleep(idle_time) => {}
            }
            let mut now = self.clock.now();
            let previous_connection = connection;
            let is_connected = publisher.outage().is_none();
            connection = is_connected.then(|| publisher.times_connected());
            if connection != previous_connection || last_round.elapsed() > MAX_GAP {
                // Heartbeats may have been missed, so no node's silence counts until now.
                self.cluster.handle(now, Input::Listening);
                // The server may have come back with an older store, and another coordinator may have
                // taken over. A write reveals both, before any lease is renewed.
                if is_connected && !is_first_round {
                    self.cluster.force_write();
                }
                publisher.publish(subjects::ROLL_CALL.to_owned(), &epoch).await;
            }
            last_round = Instant::now();
            is_first_round = false;

            let mut answers = Vec::new();
            for request in requests.drain(..) {
                answers.extend(request(&mut self.cluster, now));
            }
            // While NATS is down, silence means nothing and no decision could be written.
            if is_connected {
                self.unwritten_step = self.review_time();
                if let Some(step) = self.unwritten_step {
                    now = step.to;
                    publisher.publish(subjects::ROLL_CALL.to_owned(), &epoch).await;
                }
                self.cluster.advance(now);
            }
            self.commit_round(now, answers).await?;
            if self.has_other_heads() && last_pulse.elapsed() >= PULSE_INTERVAL {
                publisher.publish(subjects::LEADER_HEARTBEAT.to_owned(), &epoch).await;
                last_pulse = Instant::now();
            }
            self.snapshot_if_due(now)?;
            idle_time = self.idle_time(is_connected);
        }
    }

    /// Steps the state's time if the evidence calls for that, and returns the step.
    fn review_time(&mut self) -> Option<ClockStep> {
        if Instant::now() < self.next_time_review {
            return None;
        }
        self.next_time_review = Instant::now() + TIME_REVIEW_INTERVAL;
        // The round may have been stalled, so the two clocks are read together.
        self.cluster.review_time(self.clock.now(), (self.own_date)())
    }

    fn has_other_heads(&self) -> bool {
        self.cluster.registry().roster.is_shared()
    }

    /// How long to wait for a request before the next round must run anyway.
    fn idle_time(&self, is_connected: bool) -> Duration {
        let now = self.clock.now();
        let mut idle_time = MAX_IDLE;
        if is_connected
            && !self.cluster.is_settling(now)
            && !self.cluster.waits_for_clock(now)
            && let Some(deadline) = self.cluster.scheduler().next_deadline(now)
        {
            idle_time = idle_time.min(deadline.since(now));
        }
        if self.has_other_heads() {
            idle_time = idle_time.min(self.renew_every.saturating_sub(self.renewed_at.elapsed()));
        }
        idle_time
    }

    /// Appends the round's changes. With none, it writes only to renew the lease or if asked to.
    async fn write(&mut self, now: Timestamp, changes: &[Change]) -> Result<(), RunError> {
        let has_other_heads = self.has_other_heads();
        let is_forced = self.cluster.take_forced_write();
        let must_renew = has_other_heads && self.renewed_at.elapsed() >= self.renew_every;
        if changes.is_empty() && !is_forced && !must_renew {
            return Ok(());
        }
        self.renewed_at = Instant::now();
        self.writing_since.send_replace(Some(self.renewed_at));
        // A lone head has nobody to give way to, so it waits for as long as the write takes.
        let limit = if has_other_heads { ELECTION_TIMEOUT } else { Duration::MAX };
        match timeout(limit, self.journal.append(now, changes)).await {
            Ok(outcome) => outcome?,
            Err(elapsed) => {
                let trouble = self.journal.log.trouble().borrow().clone();
                let cause = trouble.unwrap_or_else(|| format!("the journal's {elapsed}"));
                return Err(RunError::CutOff(cause));
            }
        }
        self.written.send_replace(self.journal.sequence);
        Ok(())
    }

    /// Writes the round to the journal, and only then lets anyone see its effects.
    async fn commit_round(&mut self, now: Timestamp, answers: Vec<Answer>) -> Result<(), RunError> {
        let changes = self.cluster.take_unwritten();
        let events = self.cluster.take_events(now);
        // A new leader goes on from the last record's time, which must not be ahead of its step.
        let (before_step, rest) =
            changes.split_at(changes.iter().position(is_clock_step).unwrap_or(0));
        if let Some(step) = self.unwritten_step
            && !before_step.is_empty()
        {
            self.write(step.from, before_step).await?;
        }
        self.write(now, rest).await?;
        if let Some(step) = self.unwritten_step.take() {
            // The tokens' expiries have moved too, and must not be read against the other time.
            self.publish_state();
            self.clock.step(step);
        }
        self.wake_background_tasks(&changes);
        // No caller is answered before this, so the durable state is never behind what anyone has seen.
        if self.writing_since.send_replace(None).is_some() {
            lock(&self.durable).add(changes);
        }

        self.send_to_agents().await;
        self.publish_state();
        self.outputs.events.add(events);
        self.cluster.wake_watchers();
        for answer in answers {
            answer(&mut self.cluster);
        }
        for (job, time, message) in self.cluster.take_trace() {
            self.outputs.traces.add(job, TraceLine { time, node: None, message });
        }
        Ok(())
    }

    async fn send_to_agents(&mut self) {
        let publisher = &self.outputs.publisher;
        for (node, set) in self.cluster.take_desired_sets(self.journal.sequence) {
            publisher.publish(subjects::DESIRED.of(&node), &set).await;
        }
        let time = (!self.clock.is_held_back()).then(|| self.clock.now());
        for (node, renewal) in self.cluster.agents_mut().take_lease_renewals(time) {
            publisher.publish(subjects::lease_renewals(&node), &renewal).await;
        }
        for (node, command) in self.cluster.agents_mut().take_commands() {
            publisher.publish(subjects::COMMAND.of(&node), &command).await;
        }
    }

    /// Updates the copies that handles read without a round.
    fn publish_state(&self) {
        let registry = self.cluster.registry();
        send_if_new(&self.roster, &registry.roster);
        send_if_new(&self.accounts, &registry.accounts);
        self.policy.send_replace(self.cluster.scheduler().state().shared_policy());
    }

    fn wake_background_tasks(&self, changes: &[Change]) {
        let mut finished_jobs = changes.iter().filter_map(|change| match change {
            Change::Decided { event, .. } => event.finished_job(),
            _ => None,
        });
        if finished_jobs.any(|job| self.cluster.registry().webhooks.contains(&job)) {
            self.webhook_due.notify_one();
        }
        let state = self.cluster.scheduler().state();
        let has_history = state.finished_jobs().next().is_some() || state.spent().next().is_some();
        if has_history && !changes.is_empty() {
            self.history_due.notify_one();
        }
    }

    fn snapshot_if_due(&mut self, now: Timestamp) -> Result<(), RunError> {
        if let Some(saved) = self.saving.try_join_next() {
            self.last_snapshot_size = saved?;
        }
        if !self.saving.is_empty() {
            return Ok(());
        }
        // A large state is saved less often, so snapshots never cost more than the journal does.
        let is_due = self.journal.since_snapshot > self.snapshot_every.max(self.last_snapshot_size);
        if self.cluster.take_snapshot_request() || is_due {
            self.journal.since_snapshot = Bytes(0);
            let snapshots = self.snapshots.clone();
            let snapshot = self.cluster.snapshot(self.journal.sequence, now);
            lock(&self.durable).rebase(snapshot.clone());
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

/// Wakes the receivers only if `value` is another allocation than the one that they have.
fn send_if_new<T>(sender: &watch::Sender<Arc<T>>, value: &Arc<T>) {
    let is_new = !Arc::ptr_eq(&sender.borrow(), value);
    if is_new {
        sender.send_replace(value.clone());
    }
}
