//! The time at which a new leader's clock starts. No I/O.
//!
//! A head's own date is believed only where it agrees with other evidence. Otherwise the clock goes
//! on from the last time that is known, so nothing can end or expire by a wrong date.

use remuda_common::{base::time::Timestamp, protocol::enrollment::MAX_SKEW};

use crate::util::clock::{MAX_DRIFT, distance};

/// What a head that takes over knows of the time.
#[derive(Clone, Copy)]
pub(super) struct TimeEvidence {
    pub own_date: Timestamp,
    /// The latest time that the cluster is known to have reached. `None` for a new cluster.
    pub last_known: Option<Timestamp>,
    /// The last leader's time, advanced by this machine's own count of the time since.
    pub continued: Option<Timestamp>,
    /// Set if the last leader's clock was held back.
    pub held_since: Option<Timestamp>,
}

/// How a new leader's clock starts.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct StartingTime {
    pub time: Timestamp,
    /// Set if the clock is held back until the nodes have said what time it is.
    pub held_since: Option<Timestamp>,
}

impl TimeEvidence {
    pub fn starting_time(self) -> StartingTime {
        let Self { own_date, held_since, .. } = self;
        let certain = |time| StartingTime { time, held_since: None };
        let Some(last_known) = self.last_known else { return certain(own_date) };
        let is_possible = |time: &Timestamp| *time + MAX_DRIFT >= last_known;
        let continued = self.continued.filter(is_possible);
        if held_since.is_some() {
            return StartingTime { time: continued.unwrap_or(last_known), held_since };
        }
        match continued {
            Some(time) if distance(time, own_date) > MAX_DRIFT => certain(time),
            Some(_) => certain(own_date),
            None if is_possible(&own_date) && own_date <= last_known + MAX_SKEW => {
                certain(own_date)
            }
            None => StartingTime { time: last_known, held_since: Some(last_known) },
        }
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::base::units::Seconds;

    use super::*;

    #[test]
    fn a_date_is_believed_only_where_other_evidence_agrees() {
        let stopped_at = Timestamp::from_millis(1 << 40);
        let soon = stopped_at + Seconds(90);
        let start = |own_date, continued, held_since| {
            let evidence =
                TimeEvidence { own_date, last_known: Some(stopped_at), continued, held_since };
            evidence.starting_time()
        };
        let certain = StartingTime { time: soon, held_since: None };
        let held = StartingTime { time: stopped_at, held_since: Some(stopped_at) };
        assert_eq!(start(soon, None, None), certain);
        for wrong in [soon + Seconds::days(40), soon - Seconds::days(40)] {
            assert_eq!(start(wrong, Some(soon), None), certain);
            assert_eq!(start(wrong, None, None), held);
        }
        let still_held = StartingTime { time: soon, ..held };
        assert_eq!(start(soon + Seconds::days(40), Some(soon), Some(stopped_at)), still_held);
    }
}
