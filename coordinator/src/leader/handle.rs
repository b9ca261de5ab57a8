//! How other tasks reach the leader: the transport of requests, and read-only queries.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use remuda_client::lock;
use remuda_common::{
    api::explanation::Explanation,
    base::{
        ids::{JobId, NodeName},
        time::Timestamp,
    },
    policy::Policy,
    protocol::heads::Roster,
};
use remuda_scheduler::{Job, StartForecast};
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{durable::DurableState, state::Cluster};
use crate::{
    auth::accounts::Accounts, nats::connection::ELECTION_TIMEOUT, util::unavailable::Unavailable,
};

const NODES_PER_READ: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(8);
const POLLS_PER_ELECTION: u32 = 100;
/// A write that has taken this long counts as stuck, although it has not failed.
const SLOW_WRITE: Duration = Duration::from_secs(2);
const STUCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A write that an outage of NATS has held up gets through within this time of the outage's end.
const RECOVERY_TIME: Duration = Duration::from_secs(2);

/// The part of a request that runs before the round is written. It may change the state.
pub(super) type Request = Box<dyn FnOnce(&mut Cluster, Timestamp) -> Option<Answer> + Send>;
/// The part of a request that runs once the round is in the journal.
pub(super) type Answer = Box<dyn FnOnce(&mut Cluster) + Send>;

/// A notice of the next change to one job. It also fires when the leader stops.
pub(crate) struct JobChange(Option<watch::Receiver<()>>);

impl JobChange {
    /// The notice of a finished job, which never changes.
    pub const NEVER: Self = Self(None);

    pub async fn wait(&mut self) {
        match &mut self.0 {
            // The leader sends nothing on this channel. It drops the sender.
            Some(receiver) => while receiver.changed().await.is_ok() {},
            None => std::future::pending().await,
        }
    }

    pub fn has_happened(&self) -> bool {
        self.0.as_ref().is_some_and(|receiver| receiver.has_changed().is_err())
    }
}

/// A connection to the leader's task. Its commands are in [`super::commands`].
#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) requests: mpsc::Sender<Request>,
    /// Why a write to the journal is stuck, while one is.
    pub(super) write_trouble: watch::Receiver<Option<String>>,
    /// Returns why NATS cannot be reached, during an outage.
    pub(super) outage: Arc<dyn Fn() -> Option<String> + Send + Sync>,
    pub(super) roster: watch::Receiver<Arc<Roster>>,
    pub(super) written: watch::Receiver<u64>,
    pub(super) writing_since: watch::Receiver<Option<Instant>>,
    pub(super) durable: Arc<Mutex<DurableState>>,
    /// Whether queries are answered from `durable` while a write is stuck.
    pub(super) reads_while_stuck: bool,
    pub(super) accounts: watch::Receiver<Arc<Accounts>>,
    pub(super) policy: watch::Receiver<Arc<Policy>>,
    pub(super) history_due: Arc<Notify>,
    pub(super) webhook_due: Arc<Notify>,
}

/// Copies of the state as the journal has it. Reading them costs no round.
impl Handle {
    pub fn accounts(&self) -> Arc<Accounts> {
        self.accounts.borrow().clone()
    }

    pub fn watch_accounts(&self) -> watch::Receiver<Arc<Accounts>> {
        self.accounts.clone()
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.roster.borrow().clone()
    }

    pub fn watch_roster(&self) -> watch::Receiver<Arc<Roster>> {
        self.roster.clone()
    }

    /// Follows the sequence of the last record that the leader has written.
    pub fn watch_journal_sequence(&self) -> watch::Receiver<u64> {
        self.written.clone()
    }

    /// Why no change can be made at the moment, if that is so.
    pub fn trouble(&self) -> Option<String> {
        (self.outage)().or_else(|| self.write_trouble.borrow().clone())
    }

    /// Waits until the leader holds finished jobs or attempts that history should take.
    pub async fn history_due(&self) {
        self.history_due.notified().await;
    }

    /// Waits until a job that has a webhook finishes.
    pub async fn webhook_due(&self) {
        self.webhook_due.notified().await;
    }
}

/// What happens while the journal cannot be written.
impl Handle {
    /// A handle whose queries are then answered from what the journal already has.
    pub fn for_users(&self) -> Self {
        Self { reads_while_stuck: true, ..self.clone() }
    }

    /// A handle whose queries then fail. A background task needs that, since it would otherwise repeat
    /// work that it cannot record as done.
    pub fn for_background_work(&self) -> Self {
        Self { reads_while_stuck: false, ..self.clone() }
    }

    /// Why a lone head's write is stuck, if it is. A leader among several heads stands down instead,
    /// and another may have gone on from its state.
    pub fn stuck_write(&self) -> Option<String> {
        if self.roster().is_shared() {
            return None;
        }
        let since = (*self.writing_since.borrow())?;
        let trouble = self.write_trouble.borrow().clone();
        let is_slow = since.elapsed() >= SLOW_WRITE;
        trouble.or_else(|| {
            is_slow.then(|| "JetStream has not confirmed a write to the journal".into())
        })
    }

    /// Why JetStream refuses writes, if it does so although NATS can be reached.
    pub async fn lasting_write_failure(&self) -> Option<String> {
        let deadline = Instant::now() + RECOVERY_TIME;
        loop {
            if self.roster().is_shared() || (self.outage)().is_some() {
                return None;
            }
            let trouble = self.write_trouble.borrow().clone()?;
            if Instant::now() >= deadline {
                return Some(trouble);
            }
            sleep(STUCK_POLL_INTERVAL).await;
        }
    }

    /// Runs `step` on the leader's state or, once a write is stuck, on the durable state.
    async fn after_write_or_durable<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Cluster) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        // The step runs once, for whichever side takes it first.
        let step = Arc::new(Mutex::new(Some(step)));
        if self.stuck_write().is_none() {
            let for_leader = step.clone();
            let run = move |(), cluster: &mut Cluster| {
                let step = lock(&for_leader).take();
                step.map(|step| step(cluster))
            };
            let gets_stuck = async {
                while self.stuck_write().is_none() {
                    sleep(STUCK_POLL_INTERVAL).await;
                }
            };
            tokio::select! {
                biased;
                answer = self.call(|_, _| (), run) => match answer {
                    Ok(Some(result)) => return Ok(result),
                    Err(error) if self.stuck_write().is_none() => return Err(error),
                    Ok(None) | Err(_) => {}
                },
                () = gets_stuck => {}
            }
        }
        let step = lock(&step).take();
        let step = step.ok_or_else(|| Unavailable("the journal has only just recovered".into()))?;
        let durable = self.durable.clone();
        let answer = spawn_blocking(move || lock(&durable).cluster().map(step));
        answer.await.map_err(|error| Unavailable(error.to_string()))?
    }
}

/// Queries. Each runs after its round has been written, so it sees only what is durable.
impl Handle {
    /// Runs `query` on the leader's task. The leader does nothing else meanwhile, so keep it short.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Cluster) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.after_write(|cluster| query(cluster)).await
    }

    /// Runs `query` for each node, a few in each round, so that a large cluster delays no start.
    pub async fn read_nodes<T: Send + 'static>(
        &self,
        query: impl Fn(&Cluster, &NodeName) -> T + Copy + Send + 'static,
    ) -> Result<Vec<T>, Unavailable> {
        let mut results = Vec::new();
        let mut after = None;
        loop {
            let page = self.read(move |cluster| {
                let names = cluster.scheduler().state().nodes_after(after.as_ref());
                let names: Vec<_> = names.take(NODES_PER_READ).collect();
                let page: Vec<_> = names.iter().map(|name| query(cluster, name)).collect();
                let last_of_full_page = names.get(NODES_PER_READ - 1).copied().cloned();
                (page, last_of_full_page)
            });
            let (page, last_of_full_page) = page.await?;
            results.extend(page);
            if last_of_full_page.is_none() {
                return Ok(results);
            }
            after = last_of_full_page;
        }
    }

    /// Runs `query` on a job, and subscribes to the job's next change in the same round, so that
    /// no change is missed. Returns `None` if the leader does not have the job.
    pub async fn watch_job<T: Send + 'static>(
        &self,
        id: JobId,
        query: impl FnOnce(&Cluster, &Job) -> T + Send + 'static,
    ) -> Result<Option<(T, JobChange)>, Unavailable> {
        self.after_write(move |cluster| {
            let result = query(cluster, cluster.scheduler().state().job(id)?);
            Some((result, JobChange(cluster.watch(id))))
        })
        .await
    }

    /// Explains why a job waits, with its start taken from a forecast that was made earlier.
    pub async fn explain_job(
        &self,
        job: JobId,
        now: Timestamp,
        starts: Arc<StartForecast>,
    ) -> Result<Option<Explanation>, Unavailable> {
        self.after_write(move |cluster| cluster.explain(now, job, &starts)).await
    }
}

/// The three ways in which a request reaches the leader. Only the leader's own modules use them.
impl Handle {
    /// Applies a change, and returns once the change is in the journal.
    pub(super) async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Cluster, Timestamp) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.wait_out_election().await;
        match self.trouble() {
            Some(trouble) => Err(Unavailable(trouble)),
            None => self.call(change, |result, _| result).await,
        }
    }

    /// Queues a change, and does not wait for it to be applied.
    pub(super) async fn enqueue(
        &self,
        change: impl FnOnce(&mut Cluster, Timestamp) + Send + 'static,
    ) -> Result<(), Unavailable> {
        self.send(Box::new(|cluster, now| {
            change(cluster, now);
            None
        }))
        .await
    }

    /// Runs `step` once the round has been written. It must change nothing that is journalled.
    pub(super) async fn after_write<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Cluster) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.wait_out_election().await;
        if self.reads_while_stuck {
            return self.after_write_or_durable(step).await;
        }
        self.call(|_, _| (), |(), cluster| step(cluster)).await
    }

    /// With several heads, a stuck write most likely waits only for JetStream to elect a leader.
    async fn wait_out_election(&self) {
        let is_stuck = || self.write_trouble.borrow().is_some() && self.roster().is_shared();
        // This polls, because a channel wakes its waiters in an order that no simulation can repeat.
        for _ in 0..POLLS_PER_ELECTION {
            if !is_stuck() {
                break;
            }
            sleep(ELECTION_TIMEOUT / POLLS_PER_ELECTION).await;
        }
    }

    async fn call<Partial: Send + 'static, T: Send + 'static>(
        &self,
        before_write: impl FnOnce(&mut Cluster, Timestamp) -> Partial + Send + 'static,
        after_write: impl FnOnce(Partial, &mut Cluster) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        // While a write is stuck, the leader's state is not durable, so nobody may see it.
        let write_trouble = self.write_trouble.borrow().clone();
        if let Some(trouble) = write_trouble {
            return Err(Unavailable(trouble));
        }
        let (reply, answer) = oneshot::channel();
        let request: Request = Box::new(|cluster, now| {
            // The caller has given up, so its change is not made.
            if reply.is_closed() {
                return None;
            }
            let partial = before_write(cluster, now);
            Some(Box::new(|cluster| {
                let _caller_may_be_gone = reply.send(after_write(partial, cluster));
            }))
        });
        let exchange = async {
            // A request that cannot be sent is dropped, which closes `answer`.
            let _leader_may_be_gone = self.send(request).await;
            answer.await
        };
        let limit = if self.roster().is_shared() { TIMEOUT + ELECTION_TIMEOUT } else { TIMEOUT };
        match timeout(limit, exchange).await {
            Ok(Ok(result)) => Ok(result),
            Ok(Err(_)) | Err(_) => {
                let overloaded = || "the coordinator is overloaded".to_owned();
                Err(Unavailable(self.trouble().unwrap_or_else(overloaded)))
            }
        }
    }

    async fn send(&self, request: Request) -> Result<(), Unavailable> {
        let sent = self.requests.send(request).await;
        sent.map_err(|_| Unavailable("the coordinator is stopping".to_owned()))
    }
}
