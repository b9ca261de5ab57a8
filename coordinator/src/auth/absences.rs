//! Tells leavers from an outage of the name service, by how many are missing and for how long. No I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use remuda_common::base::ids::UserName;

/// After this long, users who went missing together lose their access like any others.
const MAX_PRESUMED_OUTAGE: Duration = Duration::from_secs(15 * 60);
/// After this long, a user whom a working name service lacks has left. An account that then comes
/// back with their name and uid may be someone else's, however alike the two entries are.
const GONE_FOR_GOOD_AFTER: Duration = Duration::from_secs(3600);

/// What one pass over the accounts has found missing.
#[derive(Default)]
pub(crate) struct Census {
    /// The number of accounts that have access, and that depend on the name service for it.
    pub listed: usize,
    /// How many of those the name service has lost.
    pub newly_missing: usize,
    /// The accounts that have lost their access as deleted, and are not yet gone for good.
    pub deleted: Vec<UserName>,
}

/// What a [`Census`] means.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Conclusion {
    /// Whether the newly missing accounts are spared for now.
    pub is_outage: bool,
    pub gone_for_good: Vec<UserName>,
}

/// What this leader has seen missing. A new leader starts to count again.
#[derive(Default)]
pub(crate) struct Absences {
    outage_since: Option<Instant>,
    deleted_since: BTreeMap<UserName, Instant>,
}

/// Whether so many of the `listed` accounts are `missing` that the name service is more likely down
/// than they have all left.
fn looks_like_an_outage(missing: usize, listed: usize) -> bool {
    missing >= 2 && missing * 2 >= listed
}

impl Absences {
    pub fn conclude(&mut self, census: Census, now: Instant) -> Conclusion {
        let Census { listed, newly_missing, deleted } = census;
        self.outage_since = if looks_like_an_outage(newly_missing, listed) {
            self.outage_since.or(Some(now))
        } else {
            None
        };
        let is_outage = self.outage_since.is_some_and(|since| now - since < MAX_PRESUMED_OUTAGE);

        // However long an outage lasts, its victims must get their access back by themselves.
        let earlier = std::mem::take(&mut self.deleted_since);
        let mut gone_for_good = Vec::new();
        if !looks_like_an_outage(newly_missing + deleted.len(), listed + deleted.len()) {
            for name in deleted {
                let since = earlier.get(&name).copied().unwrap_or(now);
                if now - since >= GONE_FOR_GOOD_AFTER {
                    gone_for_good.push(name.clone());
                }
                self.deleted_since.insert(name, since);
            }
        }
        Conclusion { is_outage, gone_for_good }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(names: &[&str]) -> Vec<UserName> {
        names.iter().map(|name| name.parse().unwrap()).collect()
    }

    fn minutes(start: Instant, number: u64) -> Instant {
        start + Duration::from_secs(number * 60)
    }

    #[test]
    fn half_of_a_small_lab_loses_access_in_the_end_but_not_for_good() {
        let start = Instant::now();
        let mut absences = Absences::default();
        for (minute, is_outage) in [(0, true), (14, true), (15, false)] {
            let census = Census { listed: 4, newly_missing: 2, deleted: Vec::new() };
            assert_eq!(absences.conclude(census, minutes(start, minute)).is_outage, is_outage);
        }
        for minute in [16, 1000] {
            let census = Census { listed: 2, newly_missing: 0, deleted: names(&["ann", "bo"]) };
            assert_eq!(absences.conclude(census, minutes(start, minute)).gone_for_good, []);
        }
    }

    #[test]
    fn a_user_who_is_missing_for_an_hour_without_a_break_is_gone_for_good() {
        let start = Instant::now();
        let mut absences = Absences::default();
        let mut gone_at = |minute, deleted| {
            let census = Census { listed: 10, newly_missing: 0, deleted: names(deleted) };
            absences.conclude(census, minutes(start, minute)).gone_for_good
        };
        assert_eq!(gone_at(0, &["ann", "bo"]), []);
        assert_eq!(gone_at(30, &["ann"]), []);
        assert_eq!(gone_at(60, &["ann", "bo"]), names(&["ann"]));
    }
}
