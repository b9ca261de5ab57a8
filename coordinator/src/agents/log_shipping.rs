//! Decides which logs are copied from the nodes to the store. Each log that a node reports gets a
//! task, which runs until the node has deleted the log.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use backon::BackoffBuilder;
use remuda_client::lock;
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        units::Bytes,
    },
    protocol::{
        agent::{Observed, Report},
        telemetry::AgentId,
    },
};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use super::log_shipment::{self, Outcome};
use crate::{history::History, leader::Handle, logs::store::LogStore, util::retry::backoff};

/// How many logs are copied at once, in all and from one node. The second limit keeps a node that
/// is slow to answer from taking every turn.
const TURNS: usize = 16;
const TURNS_PER_NODE: usize = 2;
/// No more of one node's logs get a task. The node goes on reporting the others.
const MAX_LOGS_PER_NODE: usize = 16_384;
/// A task that ends sooner than this has its log copied only once.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The pause between two small pieces of a log. Each piece is synced to disk, so the pause grows
/// with the number of logs.
const MIN_PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(15);
const PAUSE_PER_LOG: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);
/// The tasks of a node that has sent no report for this long end. Its next report starts them again.
const MAX_SILENCE: Duration = Duration::from_secs(120);

/// How a log stands on its node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Growing,
    /// The attempt has ended. The node reports the log again once the container is gone, unless
    /// the log is empty.
    Unreported,
    Finished,
}

/// What a node's latest report says about one log.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Status {
    pub phase: Phase,
    /// See [`Report::log_limit`].
    pub limit: Option<Bytes>,
    /// An agent that has restarted will not answer the requests that it was holding.
    agent: AgentId,
}

/// The logs of one node that have a task.
struct NodeLogs {
    logs: BTreeMap<AttemptId, watch::Sender<Status>>,
    turns: Arc<Semaphore>,
    reported_at: Instant,
}

/// One log on one node, as its task knows it.
pub(super) struct Source {
    pub node: NodeName,
    pub attempt: AttemptId,
    pub status: watch::Receiver<Status>,
    pub node_turns: Arc<Semaphore>,
}

/// The tasks that copy logs, and what they share.
pub(crate) struct LogShipper {
    pub(super) store: Arc<LogStore>,
    pub(super) leader: Handle,
    pub(super) history: Arc<History>,
    pub(super) turns: Semaphore,
    nodes: Mutex<BTreeMap<NodeName, NodeLogs>>,
    task_count: AtomicU32,
}

impl LogShipper {
    pub fn new(store: Arc<LogStore>, leader: Handle, history: Arc<History>) -> Self {
        Self {
            store,
            leader,
            history,
            turns: Semaphore::new(TURNS),
            nodes: Mutex::default(),
            task_count: AtomicU32::new(0),
        }
    }

    /// Starts a task for each log that has none, and tells the other tasks what has changed.
    pub fn on_report(self: &Arc<Self>, node: &NodeName, report: &Report) {
        let mut growing: BTreeSet<_> = report.strays.iter().flatten().copied().collect();
        for (attempt, observed) in &report.attempts {
            if matches!(observed, Observed::Running { .. } | Observed::Saving { .. }) {
                growing.insert(*attempt);
            }
        }
        let status = |attempt: &AttemptId, was: Phase| {
            let phase = if growing.contains(attempt) {
                Phase::Growing
            } else if was == Phase::Finished || report.logs.contains(attempt) {
                // A report lists only some of the finished logs.
                Phase::Finished
            } else {
                Phase::Unreported
            };
            Status { phase, limit: report.log_limit, agent: report.agent.clone() }
        };

        let mut nodes = lock(&self.nodes);
        let known = nodes.entry(node.clone()).or_insert_with(|| NodeLogs {
            logs: BTreeMap::new(),
            turns: Semaphore::new(TURNS_PER_NODE).into(),
            reported_at: Instant::now(),
        });
        known.reported_at = Instant::now();
        for (attempt, sender) in &known.logs {
            sender.send_if_modified(|current| {
                let latest = status(attempt, current.phase);
                let has_changed = latest != *current;
                *current = latest;
                has_changed
            });
        }
        for attempt in growing.iter().chain(&report.logs) {
            if known.logs.contains_key(attempt) || known.logs.len() >= MAX_LOGS_PER_NODE {
                continue;
            }
            let (sender, status) = watch::channel(status(attempt, Phase::Unreported));
            known.logs.insert(*attempt, sender);
            let node_turns = known.turns.clone();
            let source = Source { node: node.clone(), attempt: *attempt, status, node_turns };
            tokio::spawn(self.clone().run(source));
        }
    }

    /// The pause between two small pieces of a log.
    pub(super) fn pause(&self) -> Duration {
        (PAUSE_PER_LOG * self.task_count.load(Ordering::Relaxed)).clamp(MIN_PAUSE, MAX_PAUSE)
    }

    async fn run(self: Arc<Self>, mut source: Source) {
        self.task_count.fetch_add(1, Ordering::Relaxed);
        if source.status.borrow().phase == Phase::Growing {
            let _changed_or_not = timeout(FIRST_PAUSE, source.status.changed()).await;
        }
        let mut has_warned = false;
        let mut delays = backoff(MAX_RETRY_DELAY).build();
        loop {
            let outcome = log_shipment::ship(&self, &mut source).await;
            if self.retire(&source, outcome.as_ref().ok()) {
                break;
            }
            if let Err(error) = outcome {
                let Source { attempt, node, .. } = &source;
                if source.status.borrow().phase == Phase::Finished && !has_warned {
                    tracing::warn!(%attempt, "its log stays on {node} for now: {error:#}");
                    has_warned = true;
                } else {
                    tracing::debug!(%attempt, "its log is stored later: {error:#}");
                }
                tokio::select! {
                    () = sleep(delays.next().unwrap_or(MAX_RETRY_DELAY)) => {}
                    Ok(()) = source.status.changed() => {}
                }
            }
        }
        self.task_count.fetch_sub(1, Ordering::Relaxed);
    }

    /// Removes a log's entry, and returns true, if its task has no more to do. Reports take the same
    /// lock, so a log that is reported as finished just now is not missed.
    fn retire(&self, source: &Source, outcome: Option<&Outcome>) -> bool {
        let mut nodes = lock(&self.nodes);
        let Some(known) = nodes.get_mut(&source.node) else { return true };
        let is_done = outcome == Some(&Outcome::Released)
            || source.status.borrow().phase == Phase::Unreported
            || known.reported_at.elapsed() > MAX_SILENCE;
        if is_done {
            known.logs.remove(&source.attempt);
        }
        is_done
    }
}
