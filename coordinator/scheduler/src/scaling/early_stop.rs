//! When an array is so plainly broken that its remaining tasks are not run.

use crate::state::job::Job;

/// An array is never stopped for this many failures or fewer.
const MIN_TOLERATED: u32 = 24;
/// More failures than this are enough, however large the array is.
const MAX_TOLERATED: u32 = 100;

/// Whether very many of an array's tasks have failed, and none has proved that it works. Such an
/// array starts no new task. It goes on if a running task proves itself, and ends if none does.
///
/// A grid's tasks run in order, so one bad value of its first parameter can fail the first half.
pub(super) fn seems_broken(job: &Job) -> bool {
    let spec = &job.accepted.spec;
    let Some((array, growth)) = spec.array.as_ref().zip(job.growth.as_ref()) else { return false };
    // Slurm runs every task of an array.
    if spec.keep_going || spec.slurm.is_some() {
        return false;
    }
    let is_proved = growth.width > 0 || growth.succeeded > 0;
    if is_proved || growth.failed <= MIN_TOLERATED {
        return false;
    }
    growth.failed > (array.count() / 2).min(MAX_TOLERATED)
}
