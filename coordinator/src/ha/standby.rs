//! Follows the journal, and takes it over when its leader stops writing.
//!
//! The journal is the lease: a leader among several heads writes at least three times in each lease
//! period. The lease only decides when a standby tries to take over. What makes one leader, and
//! stops the last, is the append at an expected sequence.

use std::time::Duration;

use anyhow::{Context, anyhow};
use remuda_common::{base::time::Timestamp, protocol::heads::HeadId};
use tokio::time::{Instant, sleep, timeout};

use super::takeover_time::{StartingTime, TimeEvidence};
use crate::{
    error::RunError,
    journal::{
        append_log::{AppendLog, CorruptionTimer},
        record::{Change, Term},
        replica::Replica,
        snapshots::Snapshots,
    },
    util::{
        clock::{Clock, Reading},
        clock_file::SavedTime,
    },
};

const POLLS_PER_LEASE: u32 = 12;
/// Only one of JetStream's replicas answers at a time, and the corruption may be in that one alone.
const SWITCH_REPLICA_AFTER: Duration = Duration::from_secs(3);

/// The head that is to take over.
pub(crate) struct Candidate {
    pub head: HeadId,
    pub lease: Duration,
    /// Whether this head may write a journal's first record. A head that has joined waits for that.
    pub may_start_journal: bool,
    pub saved_time: Option<SavedTime>,
}

/// What a standby does besides following the journal. The fault simulation has its own.
pub(crate) trait StandbyHooks<L>: Send {
    /// Runs after each read of the journal. The standby does not take over while this fails.
    /// `is_fresh` is set from the loading of a snapshot until this has succeeded once.
    fn after_read(
        &mut self,
        replica: &mut Replica<L>,
        is_fresh: bool,
    ) -> impl Future<Output = Result<(), RunError>> + Send;

    /// Receives the error of each poll, or `None` if the poll went well.
    fn report_trouble(&mut self, trouble: Option<&RunError>);

    /// The system's date.
    fn date(&self) -> Timestamp;

    fn random(&mut self) -> u64;
}

/// A journal that this coordinator has become the only writer of.
pub(crate) struct Takeover<L> {
    pub replica: Replica<L>,
    /// The clock to lead by.
    pub clock: Clock,
}

struct Standby<'a, L, H> {
    snapshots: &'a Snapshots<L>,
    candidate: &'a Candidate,
    hooks: &'a mut H,
    replica: Option<Replica<L>>,
    is_fresh: bool,
    /// Since when the journal has been readable and has had nothing new.
    quiet_since: Option<Instant>,
    /// The latest time that this head has had from a leader, which may be its own earlier self.
    leaders_time: Option<SavedTime>,
}

/// Stands by until this coordinator has taken the journal over.
pub(crate) async fn take_over<L: AppendLog>(
    snapshots: &Snapshots<L>,
    candidate: &Candidate,
    hooks: &mut impl StandbyHooks<L>,
) -> Result<Takeover<L>, RunError> {
    let mut standby = Standby {
        snapshots,
        candidate,
        hooks,
        replica: None,
        is_fresh: true,
        quiet_since: None,
        leaders_time: candidate.saved_time,
    };
    let mut corruption = CorruptionTimer::default();
    // The corruption timer's reading at the last switch of replicas.
    let mut switched_at = Duration::ZERO;
    loop {
        let outcome = standby.poll().await;
        standby.hooks.report_trouble(match &outcome {
            // It is no trouble if another standby has won the race to take over.
            Ok(_) | Err(RunError::Superseded) => None,
            Err(error) => Some(error),
        });
        match outcome {
            Ok(Some(takeover)) => return Ok(takeover),
            Ok(None) => {
                corruption = CorruptionTimer::default();
                switched_at = Duration::ZERO;
            }
            Err(error @ (RunError::NeedsAdmin(_) | RunError::Restart(_))) => return Err(error),
            Err(error @ RunError::Corrupt(_)) => {
                let corrupt_for = corruption.observe();
                if corrupt_for > snapshots.journal.max_lag() {
                    return Err(error);
                }
                // A newer snapshot may lead past the bad record, as it does past trimmed records.
                standby.replica = None;
                standby.quiet_since = None;
                if corrupt_for > switched_at + SWITCH_REPLICA_AFTER {
                    switched_at = corrupt_for;
                    switch_replicas(snapshots).await;
                }
            }
            Err(
                RunError::Superseded
                | RunError::CutOff(_)
                | RunError::LeaderUnavailable(_)
                | RunError::Other(_),
            ) => standby.quiet_since = None,
        }
        sleep(candidate.lease / POLLS_PER_LEASE).await;
    }
}

async fn switch_replicas<L: AppendLog>(snapshots: &Snapshots<L>) {
    for log in [&snapshots.journal, &snapshots.log] {
        if let Err(error) = log.switch_replica().await {
            tracing::warn!("cannot read another copy of the {}: {error:#}", log.name());
        }
    }
}

impl<L: AppendLog, H: StandbyHooks<L>> Standby<'_, L, H> {
    /// Reads what is new in the journal, and takes over if no other head can be leading.
    async fn poll(&mut self) -> Result<Option<Takeover<L>>, RunError> {
        let replica = match &mut self.replica {
            Some(replica) => replica,
            None => {
                self.is_fresh = true;
                self.replica.insert(Replica::load(self.snapshots).await?)
            }
        };
        let read_at = Instant::now();
        let has_new_records = replica.catch_up().await?;
        if has_new_records {
            // Only a record that has come since the last poll says what time the leader has.
            if self.quiet_since.is_some() {
                let steps = replica.registry.clock.steps;
                self.leaders_time = replica.at.map(|at| SavedTime {
                    at_least: at,
                    continued: Some(Reading::of(at)),
                    steps,
                });
            }
            self.quiet_since = None;
        }
        let quiet_since = *self.quiet_since.get_or_insert_with(Instant::now);
        let quiet_for = read_at.saturating_duration_since(quiet_since);
        self.hooks.after_read(replica, self.is_fresh).await?;
        self.is_fresh = false;

        if !self.candidate.may_take_over(replica, quiet_for) {
            return Ok(None);
        }
        let start = time_evidence(replica, self.leaders_time, self.hooks.date()).starting_time();
        let clock = self.candidate.begin_term(replica, start, || self.hooks.random()).await?;
        Ok(self.replica.take().map(|replica| Takeover { replica, clock }))
    }
}

fn time_evidence<L>(
    replica: &Replica<L>,
    leaders_time: Option<SavedTime>,
    own_date: Timestamp,
) -> TimeEvidence {
    let history = replica.registry.clock;
    let leaders_time = leaders_time.filter(|time| time.steps == history.steps);
    TimeEvidence {
        own_date,
        last_known: replica.at.map(|at| leaders_time.map_or(at, |time| at.max(time.at_least))),
        continued: leaders_time.and_then(|time| time.continued).map(Reading::now),
        held_since: history.held_since,
    }
}

impl Candidate {
    fn may_take_over<L>(&self, replica: &Replica<L>, quiet_for: Duration) -> bool {
        if replica.journal.sequence == 0 {
            return self.may_start_journal;
        }
        let registry = &replica.registry;
        let was_last_leader = registry.term().is_some_and(|term| term.head == self.head);
        !registry.roster.is_shared() || was_last_leader || quiet_for >= self.lease
    }

    /// Appends the record that makes this head the leader. Returns the clock to lead by.
    async fn begin_term<L: AppendLog>(
        &self,
        replica: &mut Replica<L>,
        start: StartingTime,
        mut random: impl FnMut() -> u64,
    ) -> Result<Clock, RunError> {
        let time = Reading::of(start.time);
        let term_id = random();
        let mark_key = Some(replica.registry.mark_key.unwrap_or_else(random));
        let (cluster, incarnation) = match replica.registry.identity.clone() {
            Some(identity) => identity,
            None => {
                let id = format!("{:08x}", term_id as u32);
                (id.parse().context("cannot name the cluster")?, 1)
            }
        };
        let term =
            Term { id: term_id, head: self.head.clone(), first: replica.journal.sequence + 1 };
        let clock_held_since = start.held_since;
        let epoch = Change::Epoch { cluster, incarnation, term, mark_key, clock_held_since };
        replica.journal.term = term_id;
        let append = replica.journal.append(time.now(), std::slice::from_ref(&epoch));
        match timeout(2 * self.lease, append).await {
            Ok(outcome) => outcome?,
            Err(elapsed) => {
                let trouble = replica.journal.log.trouble().send_replace(None);
                return Err(anyhow!(trouble.unwrap_or_else(|| elapsed.to_string())).into());
            }
        }
        replica.registry.apply(&epoch);
        replica.at = Some(time.now());
        Ok(Clock::new(time, replica.registry.clock))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use bytes::Bytes;
    use remuda_client::lock;
    use remuda_common::base::error::UserError;
    use tokio::sync::watch;

    use super::*;
    use crate::nats::stream::Bounds;

    const MAX_LAG: Duration = Duration::from_secs(30);

    /// A log that never fails.
    #[derive(Clone, Default)]
    struct MemoryLog {
        records: Arc<Mutex<Vec<Bytes>>>,
        trouble: watch::Sender<Option<String>>,
    }

    impl AppendLog for MemoryLog {
        fn name(&self) -> &'static str {
            "log"
        }

        fn record_room(&self) -> usize {
            4096
        }

        fn max_lag(&self) -> Duration {
            MAX_LAG
        }

        fn trouble(&self) -> &watch::Sender<Option<String>> {
            &self.trouble
        }

        async fn bounds(&self) -> anyhow::Result<Bounds> {
            Ok(Bounds { first: 1, last: lock(&self.records).len() as u64 })
        }

        async fn get(&self, sequence: u64) -> anyhow::Result<Option<Bytes>> {
            Ok(lock(&self.records).get(sequence as usize - 1).cloned())
        }

        async fn next_of(&self, _: &str, _: u64) -> anyhow::Result<Option<(u64, Bytes)>> {
            Ok(None)
        }

        async fn drop_before(&self, _: u64) -> anyhow::Result<()> {
            Ok(())
        }

        async fn offer(&self, _: &str, after: u64, payload: Bytes) -> anyhow::Result<Option<u64>> {
            lock(&self.records).push(payload);
            Ok(Some(after + 1))
        }
    }

    /// Hooks that fail with one kind of error until a deadline.
    struct FailingHooks {
        error: fn() -> RunError,
        until: Instant,
    }

    impl StandbyHooks<MemoryLog> for FailingHooks {
        async fn after_read(
            &mut self,
            _: &mut Replica<MemoryLog>,
            _: bool,
        ) -> Result<(), RunError> {
            if Instant::now() < self.until { Err((self.error)()) } else { Ok(()) }
        }

        fn report_trouble(&mut self, _: Option<&RunError>) {}

        fn date(&self) -> Timestamp {
            Timestamp::from_millis(0)
        }

        fn random(&mut self) -> u64 {
            1
        }
    }

    async fn stand_by(error: fn() -> RunError, fails_for: Duration) -> Result<(), RunError> {
        let snapshots = Snapshots { log: MemoryLog::default(), journal: MemoryLog::default() };
        let lease = Duration::from_secs(3);
        let candidate = Candidate {
            head: HeadId("a".to_owned()),
            lease,
            may_start_journal: true,
            saved_time: None,
        };
        let mut hooks = FailingHooks { error, until: Instant::now() + fails_for };
        take_over(&snapshots, &candidate, &mut hooks).await?;
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_variant_decides_whether_an_error_stops_a_standby() {
        let needs_admin = || RunError::NeedsAdmin(UserError::new("upgrade"));
        let outcome = stand_by(needs_admin, Duration::from_secs(1)).await;
        assert!(matches!(outcome, Err(RunError::NeedsAdmin(_))));

        let same_error_wrapped = || RunError::Other(UserError::new("upgrade").into());
        assert!(stand_by(same_error_wrapped, 2 * MAX_LAG).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn corruption_stops_a_standby_only_if_it_outlasts_the_lag_of_a_replica() {
        let corrupt = || RunError::Corrupt("a record is missing".to_owned());
        assert!(stand_by(corrupt, MAX_LAG / 2).await.is_ok());
        assert!(matches!(stand_by(corrupt, 2 * MAX_LAG).await, Err(RunError::Corrupt(_))));
    }
}
