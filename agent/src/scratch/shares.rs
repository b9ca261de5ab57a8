//! Finds the task to stop when a disk runs low on space or on inodes. No I/O.

use super::disk::Level;

/// One task's use of a disk.
#[derive(Debug, Default, Clone, Copy)]
pub struct Holding {
    pub used: u64,
    /// What the scheduler has set aside for the task, if the task has asked.
    pub stated: Option<u64>,
    /// The tasks that state nothing share the rest in proportion to this.
    pub weight: u64,
    /// What the task used when the disk was first seen to be low.
    pub used_at_first: u64,
    /// The task has ended or is being stopped, so its files are about to go.
    pub is_leaving: bool,
}

/// The task that is furthest over its share.
#[derive(Debug, PartialEq, Eq)]
pub struct Offender {
    pub position: usize,
    pub share: u64,
}

/// Returns `None` if stopping a task is not needed, or would not help.
pub fn find_offender(level: Level, negligible: u64, holdings: &[Holding]) -> Option<Offender> {
    let staying = || holdings.iter().filter(|holding| !holding.is_leaving);
    let all_used: u64 = holdings.iter().map(|holding| holding.used).sum();
    let still_used: u64 = staying().map(|holding| holding.used).sum();
    let all_stated: u64 = staying().filter_map(|holding| holding.stated).sum();
    let unstated = || staying().filter(|holding| holding.stated.is_none());
    let all_weights: u128 = unstated().map(|holding| u128::from(holding.weight)).sum();

    // What the tasks may have together. Files that are not theirs are taken as given.
    let capacity = (level.free + all_used).saturating_sub(level.reserve);
    let is_short = level.free + (all_used - still_used) < level.reserve;
    // If something else has filled the disk, small tasks may go on, within half of the reserve.
    let min_share = (level.reserve / 2 / unstated().count().max(1) as u64).max(negligible);
    let share_of = |holding: &Holding| {
        if let Some(stated) = holding.stated {
            return stated;
        }
        let mut share = u64::MAX;
        if is_short {
            let rest = u128::from(capacity.saturating_sub(all_stated));
            let part = rest * u128::from(holding.weight) / all_weights.max(1);
            share = (part as u64).max(min_share);
        }
        // Files that are about to go may take long to be saved. No task may finish the disk meanwhile.
        if level.is_critical() {
            share = share.min(holding.used_at_first + (min_share / 2).max(negligible));
        }
        share
    };
    let shares = holdings.iter().enumerate().filter(|(_, holding)| !holding.is_leaving);
    shares
        .map(|(position, holding)| Offender { position, share: share_of(holding) })
        .filter(|offender| holdings[offender.position].used > offender.share)
        .max_by_key(|offender| holdings[offender.position].used - offender.share)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn using(used: u64) -> Holding {
        Holding { used, weight: 1, used_at_first: used, ..Holding::default() }
    }

    /// The offender's position and share, on a disk with a reserve of 100.
    fn offender(free: u64, holdings: &[Holding]) -> Option<(usize, u64)> {
        let level = Level { total: 1000, free, reserve: 100 };
        find_offender(level, 1, holdings).map(|found| (found.position, found.share))
    }

    #[test]
    fn only_a_low_disk_stops_a_task_and_then_the_one_furthest_over_its_share() {
        assert_eq!(offender(100, &[using(890), using(10)]), None);
        assert_eq!(offender(90, &[using(10), using(900)]), Some((1, 450)));
        let large = Holding { weight: 8, ..using(700) };
        assert_eq!(offender(90, &[large, using(210)]), Some((1, 100)));
    }

    #[test]
    fn a_task_within_what_it_has_asked_for_is_safe() {
        let stated = Holding { stated: Some(800), ..using(700) };
        assert_eq!(offender(90, &[stated, using(210)]), Some((1, 100)));
        assert_eq!(offender(0, &[stated]), None);
    }

    #[test]
    fn small_tasks_are_not_blamed_for_a_disk_that_something_else_has_filled() {
        assert_eq!(offender(0, &[using(20), using(5)]), None);
        assert_eq!(offender(0, &[using(2); 100]), Some((99, 1)));
    }

    #[test]
    fn files_that_are_about_to_go_excuse_the_others_but_not_their_growth() {
        let leaving = Holding { is_leaving: true, ..using(700) };
        assert_eq!(offender(0, &[leaving, using(300)]), None);
        let growing = Holding { used_at_first: 200, ..using(300) };
        assert_eq!(offender(0, &[leaving, growing]), Some((1, 225)));
    }
}
