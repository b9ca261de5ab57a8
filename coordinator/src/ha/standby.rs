//! Follows the journal, and takes it over when its leader stops writing.
//!
//! The journal is the lease: a leader among several heads writes at least three times in each. That
//! only decides when to try. Appending at the expected sequence is what makes one leader, and ends the last.

use std::time::Duration;

use remuda_common::{
    base::{error::UserError, time::Timestamp},
    protocol::heads::HeadId,
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    journal::{
        append_log::{Damage, Doubt, Log, Superseded},
        record::{Change, Term},
        snapshots::Snapshots,
        writer::Replica,
    },
    util::clock::Clock,
};

const LOOKS_PER_LEASE: u32 = 12;
/// Only one replica is read at a time, and the damage may be that one's alone.
const TRUST_A_COPY_FOR: Duration = Duration::from_secs(3);

pub(crate) struct Candidate {
    pub head: HeadId,
    pub lease: Duration,
    /// Whether it may write a journal's first record. A head that has joined waits for that.
    pub may_found: bool,
}

/// What a standby does beside following.
pub(crate) trait Surroundings<L>: Send {
    /// It does not take over while this fails. `is_fresh` is set until this has worked since a snapshot
    /// was loaded.
    fn keep_up(
        &mut self,
        replica: &mut Replica<L>,
        is_fresh: bool,
    ) -> impl Future<Output = anyhow::Result<()>> + Send;

    fn note(&mut self, trouble: Option<&anyhow::Error>);

    fn date(&self) -> Timestamp;

    fn random(&mut self) -> u64;
}

struct Standby<'a, L, S> {
    snapshots: &'a Snapshots<L>,
    candidate: &'a Candidate,
    around: &'a mut S,
    replica: Option<Replica<L>>,
    is_fresh: bool,
    /// Since when the journal could be read, and has had nothing new.
    quiet_since: Option<Instant>,
    leaders_clock: Option<Clock>,
}

/// Returns once this coordinator is the journal's only writer, with the clock to lead by.
pub(crate) async fn take_over<L: Log>(
    snapshots: &Snapshots<L>,
    candidate: &Candidate,
    around: &mut impl Surroundings<L>,
) -> anyhow::Result<(Replica<L>, Clock)> {
    let mut this = Standby {
        snapshots,
        candidate,
        around,
        replica: None,
        is_fresh: true,
        quiet_since: None,
        leaders_clock: None,
    };
    let mut doubt = Doubt::default();
    let mut turned_at = Duration::ZERO;
    loop {
        let outcome = this.look().await;
        this.around.note(outcome.as_ref().err().filter(|error| !error.is::<Superseded>()));
        match outcome {
            Ok(Some(taken)) => return Ok(taken),
            Ok(None) => (doubt, turned_at) = Default::default(),
            Err(error) if error.is::<UserError>() => return Err(error),
            Err(error) if !error.is::<Damage>() => this.quiet_since = None,
            // A newer snapshot may lead past it, as it does past records that have been trimmed.
            Err(error) => {
                let lasted = doubt.seen_again();
                if lasted > snapshots.journal.lag() {
                    return Err(error);
                }
                this.replica = None;
                this.quiet_since = None;
                if lasted > turned_at + TRUST_A_COPY_FOR {
                    turned_at = lasted;
                    for log in [&snapshots.journal, &snapshots.log] {
                        if let Err(error) = log.turn_to_another_copy().await {
                            tracing::warn!(
                                "cannot read another copy of the {}: {error:#}",
                                log.name()
                            );
                        }
                    }
                }
            }
        }
        sleep(candidate.lease / LOOKS_PER_LEASE).await;
    }
}

impl<L: Log, S: Surroundings<L>> Standby<'_, L, S> {
    async fn look(&mut self) -> anyhow::Result<Option<(Replica<L>, Clock)>> {
        let replica = match &mut self.replica {
            Some(replica) => replica,
            None => {
                self.is_fresh = true;
                self.replica.insert(Replica::load(self.snapshots).await?)
            }
        };
        let looked_at = Instant::now();
        // Only a record that is known to be new says what time the leader has.
        if replica.catch_up().await? && self.quiet_since.take().is_some() {
            self.leaders_clock = replica.at.map(Clock::at);
        }
        let quiet_for =
            looked_at.saturating_duration_since(*self.quiet_since.get_or_insert_with(Instant::now));
        self.around.keep_up(replica, self.is_fresh).await?;
        self.is_fresh = false;

        let Candidate { head, lease, may_found } = self.candidate;
        let registry = &replica.registry;
        let may_be_led = registry.roster.is_shared()
            && registry.term().is_none_or(|term| term.head != *head)
            && quiet_for < *lease;
        let must_wait = if replica.journal.sequence == 0 { !may_found } else { may_be_led };
        if must_wait {
            return Ok(None);
        }

        let clock = Clock::succeeding(self.leaders_clock, self.around.date());
        let term = Term {
            id: self.around.random(),
            head: head.clone(),
            first: replica.journal.sequence + 1,
        };
        let (cluster, incarnation) = match registry.identity.clone() {
            Some(identity) => identity,
            None => (format!("{:08x}", term.id as u32).parse()?, 1),
        };
        replica.journal.term = term.id;
        let epoch = [Change::Epoch { cluster, incarnation, term }];
        timeout(2 * *lease, replica.journal.append(clock.now(), &epoch)).await.map_err(
            |late| {
                replica
                    .journal
                    .log
                    .trouble()
                    .send_replace(None)
                    .map_or_else(|| late.into(), anyhow::Error::msg)
            },
        )??;
        replica.registry.apply(&epoch[0]);
        replica.at = Some(clock.now());
        Ok(self.replica.take().map(|replica| (replica, clock)))
    }
}
