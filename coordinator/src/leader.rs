//! The one task that owns the cluster's state. Each round drains the requests, decides, writes the
//! journal, and only then answers anyone or tells any agent.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use remuda_common::{api::TraceLine, policy::Policy, subjects, time::Timestamp, units::Bytes};
use remuda_scheduler::Input;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{
    accounts::Accounts, bus::Bus, cluster::Cluster, event_log::EventLog, fold::Change,
    journal::Journal, snapshots::Snapshots, stream::Stream, traces,
};

const REQUESTS_PER_ROUND: usize = 1024;
const LONGEST_IDLE: Duration = Duration::from_secs(1);
/// A longer gap between rounds means that this process, or its journal, was stalled.
const LONGEST_GAP: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(8);

/// The wall clock at the start, moved on by the monotonic one, so that no jump of the date can
/// lose a node or end a job.
#[derive(Clone, Copy)]
pub(crate) struct Clock(Timestamp, Instant);

impl Clock {
    pub fn start() -> Self {
        Self(SystemTime::now().into(), Instant::now())
    }

    pub fn now(self) -> Timestamp {
        self.0 + self.1.elapsed()
    }

    /// For what others check by their own clocks, which may have jumped with the head's or not.
    pub fn latest(self) -> Timestamp {
        self.now().max(SystemTime::now().into())
    }
}

/// Runs once the round is in the journal.
type Answer = Box<dyn FnOnce(&mut Cluster) + Send>;
type Request = Box<dyn FnOnce(&mut Cluster, Timestamp) -> Option<Answer> + Send>;

/// The leader cannot answer now. A change that was asked for may or may not have been made.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unavailable(pub String);

#[derive(Clone)]
pub(crate) struct Handle {
    requests: mpsc::Sender<Request>,
    journal: Stream,
    /// As the journal has them, so that checking a token needs no round.
    pub accounts: watch::Receiver<Arc<Accounts>>,
    policy: watch::Receiver<Arc<Policy>>,
    pub has_history: Arc<Notify>,
    /// Marked when a job has ended whose webhook is to be called.
    pub has_webhook: Arc<Notify>,
}

impl Handle {
    pub fn accounts(&self) -> Arc<Accounts> {
        self.accounts.borrow().clone()
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    /// Why no change can be made, if that is so.
    pub fn trouble(&self) -> Option<String> {
        self.journal.bus.outage().or_else(|| self.journal.trouble())
    }

    /// Passes on news that needs no answer.
    pub async fn tell(
        &self,
        news: impl FnOnce(&mut Cluster, Timestamp) + Send + 'static,
    ) -> Result<(), Unavailable> {
        self.send(Box::new(|cluster, now| {
            news(cluster, now);
            None
        }))
        .await
    }

    /// Looks at the state as the journal has it.
    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&mut Cluster) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.ask(|_, _| (), |(), cluster| look(cluster)).await
    }

    /// Returns once the change is in the journal.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Cluster, Timestamp) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        match self.trouble() {
            Some(trouble) => Err(Unavailable(trouble)),
            None => self.ask(change, |result, _| result).await,
        }
    }

    async fn ask<Early: Send + 'static, T: Send + 'static>(
        &self,
        before: impl FnOnce(&mut Cluster, Timestamp) -> Early + Send + 'static,
        after: impl FnOnce(Early, &mut Cluster) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        // The leader is stuck on a write, and what it holds is not yet durable.
        if let Some(trouble) = self.journal.trouble() {
            return Err(Unavailable(trouble));
        }
        let (reply, answer) = oneshot::channel();
        let request: Request = Box::new(|cluster, now| {
            let early = (!reply.is_closed()).then(|| before(cluster, now))?;
            Some(Box::new(|cluster| drop(reply.send(after(early, cluster)))))
        });
        let exchange = async { self.send(request).await.ok().and(answer.await.ok()) };
        timeout(PATIENCE, exchange).await.ok().flatten().ok_or_else(|| {
            Unavailable(
                self.trouble().unwrap_or_else(|| "the coordinator is overloaded".to_owned()),
            )
        })
    }

    async fn send(&self, request: Request) -> Result<(), Unavailable> {
        let sent = self.requests.send(request).await;
        sent.map_err(|_| Unavailable("the coordinator is stopping".to_owned()))
    }
}

enum Snapshotting {
    Idle(Box<Snapshots>),
    Saving(JoinHandle<Box<Snapshots>>),
}

pub(crate) struct Leader {
    cluster: Cluster,
    journal: Journal,
    bus: Bus,
    clock: Clock,
    requests: mpsc::Receiver<Request>,
    accounts: watch::Sender<Arc<Accounts>>,
    policy: watch::Sender<Arc<Policy>>,
    has_history: Arc<Notify>,
    has_webhook: Arc<Notify>,
    traces: traces::Sender,
    events: EventLog,
}

impl Leader {
    pub fn new(
        cluster: Cluster,
        journal: Journal,
        clock: Clock,
        traces: traces::Sender,
        events: EventLog,
    ) -> (Self, Handle) {
        let (sender, requests) = mpsc::channel(4 * REQUESTS_PER_ROUND);
        let accounts = watch::Sender::new(cluster.registry.accounts.clone());
        let policy = watch::Sender::new(cluster.scheduler.state().shared_policy());
        let handle = Handle {
            policy: policy.subscribe(),
            requests: sender,
            journal: journal.stream.clone(),
            accounts: accounts.subscribe(),
            has_history: Arc::default(),
            has_webhook: Arc::default(),
        };
        let (bus, has_history) = (journal.stream.bus.clone(), handle.has_history.clone());
        let has_webhook = handle.has_webhook.clone();
        (
            Self {
                cluster,
                journal,
                bus,
                clock,
                requests,
                accounts,
                policy,
                has_history,
                has_webhook,
                traces,
                events,
            },
            handle,
        )
    }

    pub async fn run(mut self, snapshots: Snapshots, snapshot_every: Bytes) -> anyhow::Result<()> {
        let epoch = self.journal.sequence;
        let mut snapshotting = Snapshotting::Idle(Box::new(snapshots));
        let (mut connection, mut last_round) = (None, Instant::now());
        let mut requests = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = self.requests.recv_many(&mut requests, REQUESTS_PER_ROUND) => {}
                () = self.bus.reconnected.notified() => {}
                () = sleep(Self::idle_time(&self.cluster, self.clock, connection.is_some())) => {}
            }
            let now = self.clock.now();
            let was = connection;
            connection = self.bus.outage().is_none().then(|| self.bus.times_connected());
            if connection != was || last_round.elapsed() > LONGEST_GAP {
                self.cluster.handle(now, Input::Listening);
                self.bus.publish(subjects::ROLL_CALL.to_owned(), &epoch).await;
            }
            last_round = Instant::now();

            let answers = requests.drain(..).filter_map(|request| request(&mut self.cluster, now));
            let answers: Vec<Answer> = answers.collect();
            // While NATS is away, silence means nothing and no decision could be written.
            if connection.is_some() {
                self.cluster.advance(now);
            }
            self.conclude(now, answers).await?;
            snapshotting = self.snapshot_if_due(snapshotting, snapshot_every).await?;
        }
    }

    fn idle_time(cluster: &Cluster, clock: Clock, connected: bool) -> Duration {
        let deadline = cluster
            .scheduler
            .next_deadline(clock.now())
            .filter(|_| connected && !cluster.is_settling(clock.now()));
        deadline.map_or(LONGEST_IDLE, |at| at.since(clock.now()).min(LONGEST_IDLE))
    }

    async fn conclude(&mut self, now: Timestamp, answers: Vec<Answer>) -> anyhow::Result<()> {
        let (changes, news) = self.cluster.take_unwritten(now);
        self.journal.append(&changes).await?;

        let cluster = &mut self.cluster;
        for (node, set) in cluster.agents.take_owed(&cluster.scheduler, self.journal.sequence) {
            self.bus.publish(subjects::DESIRED.of(&node), &set).await;
        }
        for (node, errand) in cluster.agents.take_errands() {
            self.bus.publish(subjects::ERRAND.of(&node), &errand).await;
        }
        self.accounts.send_if_modified(|known| {
            !Arc::ptr_eq(&std::mem::replace(known, cluster.registry.accounts.clone()), known)
        });
        self.policy.send_replace(cluster.scheduler.state().shared_policy());
        self.events.add(news);
        cluster.wake_watchers();
        answers.into_iter().for_each(|answer| answer(cluster));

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

    async fn snapshot_if_due(
        &mut self,
        snapshotting: Snapshotting,
        every: Bytes,
    ) -> anyhow::Result<Snapshotting> {
        let mut snapshots = match snapshotting {
            Snapshotting::Idle(snapshots) => snapshots,
            Snapshotting::Saving(task) if task.is_finished() => task.await?,
            saving @ Snapshotting::Saving(_) => return Ok(saving),
        };
        // A large state is saved less often, so snapshots never cost more than the journal does.
        if self.journal.since_snapshot <= every.max(snapshots.last_size()) {
            return Ok(Snapshotting::Idle(snapshots));
        }
        self.journal.since_snapshot = Bytes(0);
        let snapshot = self.cluster.snapshot(self.journal.sequence);
        Ok(Snapshotting::Saving(tokio::spawn(async move {
            if let Err(error) = snapshots.save(snapshot).await {
                tracing::error!("a snapshot failed, so the journal is kept whole: {error:#}");
            }
            snapshots
        })))
    }
}
