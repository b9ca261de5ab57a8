//! Finds the task to stop when a disk runs low on space or on inodes. No I/O.

use crate::disk::Level;

/// One task's use of a disk.
#[derive(Debug, Default, Clone, Copy)]
pub struct Holding {
    pub used: u64,
    /// What the scheduler has set aside for the task, if the task has asked.
    pub stated: Option<u64>,
    /// The tasks that state nothing share the rest in proportion to this.
    pub weight: u64,
    /// What the task used when the disk was last measured with room to spare.
    pub used_before: u64,
    /// What the task used when the disk was first seen to be low.
    pub used_at_first: u64,
    /// The task has ended or is being stopped, so its files are about to go.
    pub is_leaving: bool,
    /// The task has files that have not been counted, so `used` is only a lower bound.
    pub is_partly_counted: bool,
}

impl Holding {
    fn growth(&self) -> u64 {
        self.used.saturating_sub(self.used_before)
    }
}

/// The task that is furthest over its share.
#[derive(Debug, PartialEq, Eq)]
pub struct Offender {
    pub position: usize,
    pub share: u64,
}

/// What the tasks may have together, when they use this much. Other files are taken as given.
pub fn capacity(level: Level, all_used: u64) -> u64 {
    (level.free + all_used).saturating_sub(level.reserve)
}

/// Returns `None` if stopping a task is not needed, or if no task has caused the shortage.
/// `capacity_before` is the [`capacity`] when the disk was last measured with room to spare.
pub fn find_offender(
    level: Level,
    capacity_before: Option<u64>,
    negligible: u64,
    holdings: &[Holding],
) -> Option<Offender> {
    let staying = || holdings.iter().filter(|holding| !holding.is_leaving);
    let all_used: u64 = holdings.iter().map(|holding| holding.used).sum();
    let still_used: u64 = staying().map(|holding| holding.used).sum();
    let all_stated: u64 = staying().filter_map(|holding| holding.stated).sum();
    let unstated = || staying().filter(|holding| holding.stated.is_none());
    let all_weights: u128 = unstated().map(|holding| u128::from(holding.weight)).sum();

    let is_short = level.free + (all_used - still_used) < level.reserve;
    // If something else has filled the disk, small tasks may go on, within half of the reserve.
    let min_share = (level.reserve / 2 / unstated().count().max(1) as u64).max(negligible);
    let allowed_growth = (min_share / 2).max(negligible);

    // A task that has not grown gives up what it has borrowed only when other tasks need the space.
    let all_growth: u64 = staying().map(Holding::growth).sum();
    let stated_growth: u64 =
        staying().filter(|holding| holding.stated.is_some()).map(Holding::growth).sum();
    let would_have_fitted = capacity_before.is_some_and(|before| still_used <= before);
    let is_needed_by_tasks =
        stated_growth > allowed_growth || (all_growth > allowed_growth && !would_have_fitted);

    let partly_counted = holdings.iter().filter(|holding| holding.is_partly_counted).count();
    let share_of = |holding: &Holding| {
        if let Some(stated) = holding.stated {
            return stated;
        }
        let mut share = u64::MAX;
        if is_short && (is_needed_by_tasks || holding.growth() > allowed_growth) {
            // All the space that is not accounted for may be another task's uncounted files.
            let is_other_uncounted = partly_counted > usize::from(holding.is_partly_counted);
            let capacity = if is_other_uncounted {
                level.total.saturating_sub(level.reserve)
            } else {
                capacity(level, all_used)
            };
            let rest = u128::from(capacity.saturating_sub(all_stated));
            let part = rest * u128::from(holding.weight) / all_weights.max(1);
            share = (part as u64).max(min_share);
        }
        // Files that are about to go may take long to be saved. No task may finish the disk meanwhile.
        if level.is_critical() {
            share = share.min(holding.used_at_first + allowed_growth);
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

    /// A task that had this much already when the disk had room.
    fn keeping(used: u64) -> Holding {
        Holding { used_before: used, ..using(used) }
    }

    /// The offender's position and share, on a disk with a reserve of 100 that once had no other files.
    fn offender(free: u64, holdings: &[Holding]) -> Option<(usize, u64)> {
        let level = Level { total: 1000, free, reserve: 100 };
        find_offender(level, Some(900), 1, holdings).map(|found| (found.position, found.share))
    }

    #[test]
    fn no_task_is_stopped_for_space_that_something_else_has_taken() {
        assert_eq!(offender(90, &[keeping(500)]), None);
        assert_eq!(offender(0, &[keeping(500), keeping(200)]), None);
        let writing_a_little = Holding { used_before: 480, ..using(500) };
        assert_eq!(offender(90, &[writing_a_little]), None);
        assert_eq!(offender(90, &[keeping(500), using(100)]), None);
    }

    #[test]
    fn a_task_that_grows_into_the_reserve_is_stopped_whatever_else_is_on_the_disk() {
        let growing = Holding { used_before: 300, ..using(350) };
        assert_eq!(offender(60, &[keeping(400), growing]), None);
        let growing = Holding { used_before: 300, ..using(390) };
        assert_eq!(offender(60, &[keeping(400), growing]), Some((1, 375)));
    }

    #[test]
    fn a_task_gives_up_what_it_has_borrowed_when_other_tasks_need_it() {
        assert_eq!(offender(90, &[keeping(800), using(110)]), Some((0, 450)));
        let stated = Holding { stated: Some(200), ..using(110) };
        assert_eq!(offender(90, &[keeping(500), stated]), Some((0, 400)));
    }

    #[test]
    fn files_that_are_not_counted_yet_do_not_shrink_a_neighbours_share() {
        let uncounted = Holding { is_partly_counted: true, ..using(0) };
        assert_eq!(offender(90, &[uncounted, using(300)]), None);
        assert_eq!(offender(90, &[uncounted, using(600)]), Some((1, 450)));
        let half_counted = Holding { is_partly_counted: true, ..using(300) };
        assert_eq!(offender(90, &[half_counted, using(300)]), Some((0, 295)));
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
