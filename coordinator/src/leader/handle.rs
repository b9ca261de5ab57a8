//! How every other task reads the leader's state, and asks for changes to it.

use std::{sync::Arc, time::Duration};

use remuda_common::{
    base::{ids::NodeName, time::Timestamp},
    policy::Policy,
    protocol::heads::Roster,
};
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::{sleep, timeout},
};

use super::ELECTION;
use crate::{auth::accounts::Accounts, leader::state::Cluster};

const NODES_PER_READ: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(8);

/// Runs once the round is in the journal.
pub(super) type Answer = Box<dyn FnOnce(&mut Cluster) + Send>;
pub(super) type Request = Box<dyn FnOnce(&mut Cluster, Timestamp) -> Option<Answer> + Send>;

/// The leader cannot answer now. A change that was asked for may or may not have been made.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unavailable(pub String);

#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) requests: mpsc::Sender<Request>,
    pub(super) stuck: watch::Receiver<Option<String>>,
    pub(super) outage: Arc<dyn Fn() -> Option<String> + Send + Sync>,
    pub roster: watch::Receiver<Arc<Roster>>,
    /// The journal's sequence.
    pub written: watch::Receiver<u64>,
    /// As the journal has them, so that checking a token needs no round.
    pub accounts: watch::Receiver<Arc<Accounts>>,
    pub(super) policy: watch::Receiver<Arc<Policy>>,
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
        (self.outage)().or_else(|| self.stuck.borrow().clone())
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.roster.borrow().clone()
    }

    /// Where there are several heads, a write that is stuck most likely waits only for an election.
    async fn sit_out_election(&self) {
        let is_stuck = || self.stuck.borrow().is_some() && self.roster().is_shared();
        // By looking, since a channel wakes its waiters in an order that no simulation could repeat.
        for _ in 0..100 {
            if !is_stuck() {
                break;
            }
            sleep(ELECTION / 100).await;
        }
    }

    /// For what the journal cannot fence. It fails if another coordinator has taken over by now.
    pub async fn prove(&self) -> Result<(), Unavailable> {
        self.change(|cluster, _| cluster.wants_proof = true).await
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
        self.sit_out_election().await;
        self.ask(|_, _| (), |(), cluster| look(cluster)).await
    }

    /// Looks at each node, a few in each round, so that a large cluster holds up no start.
    pub async fn read_nodes<T: Send + 'static>(
        &self,
        look: impl Fn(&Cluster, &NodeName) -> T + Copy + Send + 'static,
    ) -> Result<Vec<T>, Unavailable> {
        let mut all = Vec::new();
        let mut last = None;
        loop {
            let some = self.read(move |cluster| {
                let names = cluster.scheduler.state().nodes_after(last.as_ref());
                let names: Vec<_> = names.take(NODES_PER_READ).collect();
                let seen: Vec<_> = names.iter().map(|name| look(cluster, name)).collect();
                (seen, names.get(NODES_PER_READ - 1).copied().cloned())
            });
            let (seen, until) = some.await?;
            all.extend(seen);
            last = until;
            if last.is_none() {
                return Ok(all);
            }
        }
    }

    /// Returns once the change is in the journal.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Cluster, Timestamp) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.sit_out_election().await;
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
        let stuck = self.stuck.borrow().clone();
        if let Some(trouble) = stuck {
            return Err(Unavailable(trouble));
        }
        let (reply, answer) = oneshot::channel();
        let request: Request = Box::new(|cluster, now| {
            let early = (!reply.is_closed()).then(|| before(cluster, now))?;
            Some(Box::new(|cluster| drop(reply.send(after(early, cluster)))))
        });
        let exchange = async { self.send(request).await.ok().and(answer.await.ok()) };
        let patience = if self.roster().is_shared() { TIMEOUT + ELECTION } else { TIMEOUT };
        timeout(patience, exchange).await.ok().flatten().ok_or_else(|| {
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
