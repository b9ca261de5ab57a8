//! Freezes one task for as long as something holds it, and as long as its fence allows.
//!
//! A frozen container's PID 1 is frozen too, so it cannot enforce [the fence](remuda_wire::fence).
//! After a long freeze, a superseded attempt could write before PID 1 stops it. A new attempt waits
//! for half a lease beyond the old attempt's lease, so a thaw within that margin is safe.

use std::{
    fs, io,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use remuda_client::{files::if_present, lock};
use remuda_wire::{fence::Lease, uptime::Uptime};

use super::processes::Processes;

/// Keeps a task frozen. Taking or dropping one has its effect at the next [`Freezer::update`].
pub struct Hold {
    _counted: Arc<()>,
}

/// What the fence requires of a frozen task.
#[derive(Debug, PartialEq, Eq)]
enum FenceRule {
    /// The task may stay frozen, or be thawed.
    Either,
    /// The heads are silent, so PID 1 must run and look for its mark.
    Thaw,
    /// The attempt may have been replaced by now, so the task waits until the heads want it.
    KeepFrozen,
}

/// Both times are uptimes.
fn fence_rule(lease: Lease, frozen_at: Duration, now: Duration) -> FenceRule {
    let lease_end = lease.confirmed_at.map_or(Duration::ZERO, |at| at + lease.length);
    let unenforced_for = now.saturating_sub(frozen_at.max(lease_end));
    if unenforced_for < lease.length / 4 {
        FenceRule::Either
    } else if unenforced_for <= lease.length / 2 {
        FenceRule::Thaw
    } else {
        FenceRule::KeepFrozen
    }
}

struct Frozen {
    processes: Processes,
    /// The uptime at which the processes were frozen.
    since: Duration,
}

#[derive(Default)]
struct State {
    frozen: Option<Frozen>,
    /// The uptime until which the task is not frozen again, so that its PID 1 gets to run.
    exempt_until: Duration,
}

/// Freezes and thaws one task. Every method but [`Self::hold`] blocks.
pub struct Freezer {
    lease_file: PathBuf,
    uptime: Arc<Uptime>,
    holds: Arc<()>,
    state: Mutex<State>,
}

impl Freezer {
    pub fn new(lease_file: PathBuf, uptime: Arc<Uptime>) -> Self {
        Self { lease_file, uptime, holds: Arc::default(), state: Mutex::default() }
    }

    pub fn hold(&self) -> Hold {
        Hold { _counted: self.holds.clone() }
    }

    /// Takes over processes that an earlier run of the agent has frozen, at an unknown time.
    pub fn adopt(&self, processes: Processes) {
        lock(&self.state).frozen = Some(Frozen { processes, since: Duration::ZERO });
    }

    /// Freezes or thaws the task. Returns whether the task is frozen or held, and so needs another
    /// update soon. A task that cannot be frozen is measured while it runs.
    pub fn update(&self, processes: Option<Processes>) -> bool {
        let mut state = lock(&self.state);
        let is_held = Arc::strong_count(&self.holds) > 1;
        if state.frozen.is_some() {
            self.thaw_if_due(&mut state, is_held);
        } else if is_held && let Some(processes) = processes {
            let now = self.uptime.now();
            if now >= state.exempt_until {
                set_frozen(&processes, true);
                state.frozen = Some(Frozen { processes, since: now });
            }
        }
        is_held || state.frozen.is_some()
    }

    /// Thaws processes that have been killed. Under cgroup v1, a frozen process does not even die.
    pub fn let_die(&self) {
        let mut state = lock(&self.state);
        state.exempt_until = Duration::MAX;
        thaw(&mut state);
    }

    fn thaw_if_due(&self, state: &mut State, is_held: bool) {
        let Some(frozen) = &state.frozen else { return };
        let lease = self.read_lease().unwrap_or_else(|error| {
            tracing::warn!("cannot read {}: {error}", self.lease_file.display());
            None
        });
        let now = self.uptime.now();
        match lease.map(|lease| (fence_rule(lease, frozen.since, now), lease.length)) {
            Some((FenceRule::KeepFrozen, _)) => {}
            Some((FenceRule::Thaw, length)) => {
                state.exempt_until = now + length / 4;
                thaw(state);
            }
            Some((FenceRule::Either, _)) | None if is_held => {}
            Some((FenceRule::Either, _)) | None => thaw(state),
        }
    }

    /// Returns `None` for an attempt that has no fence.
    fn read_lease(&self) -> io::Result<Option<Lease>> {
        // A read may meet half of a renewal.
        for _ in 0..3 {
            let Some(bytes) = if_present(fs::read(&self.lease_file))? else { return Ok(None) };
            if let Some(lease) = Lease::from_bytes(&bytes) {
                return Ok(Some(lease));
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }
}

/// An agent that is stopping leaves no task frozen without need.
impl Drop for Freezer {
    fn drop(&mut self) {
        self.thaw_if_due(&mut lock(&self.state), false);
    }
}

fn thaw(state: &mut State) {
    if let Some(frozen) = state.frozen.take() {
        set_frozen(&frozen.processes, false);
    }
}

fn set_frozen(processes: &Processes, is_frozen: bool) {
    if let Err(error) = processes.set_frozen(is_frozen) {
        // The container has ended, or the agent is not root.
        tracing::debug!("cannot freeze or thaw a task: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn confirmed(seconds: u64) -> Lease {
        Lease { confirmed_at: Some(at(seconds)), length: at(20) }
    }

    #[test]
    fn a_task_that_the_heads_confirm_may_be_frozen_for_any_time() {
        assert_eq!(fence_rule(confirmed(990), at(100), at(1000)), FenceRule::Either);
    }

    #[test]
    fn a_task_out_of_contact_is_thawed_before_a_new_attempt_can_start_and_never_after() {
        let rules = |frozen_at: u64, times: [u64; 4]| {
            times.map(|now| fence_rule(confirmed(100), at(frozen_at), at(now)))
        };
        let expected = [FenceRule::Either, FenceRule::Thaw, FenceRule::Thaw, FenceRule::KeepFrozen];
        assert_eq!(rules(101, [124, 125, 130, 131]), expected);
        // This task has been renewing its lease through the shared disk.
        assert_eq!(rules(500, [504, 505, 510, 511]), expected);
    }

    #[test]
    fn a_task_that_was_left_frozen_is_thawed_only_once_the_heads_confirm_it() {
        let directory = tempfile::tempdir().unwrap();
        let lease_file = directory.path().join("lease");
        let uptime = Arc::new(Uptime::open().unwrap());
        let freezer = Freezer::new(lease_file.clone(), uptime.clone());
        let processes = Processes::in_cgroup(directory.path());
        let is_frozen_after_update = || {
            freezer.update(Some(processes.clone()));
            processes.is_frozen()
        };
        processes.set_frozen(true).unwrap();
        freezer.adopt(processes.clone());
        fs::write(&lease_file, Lease { confirmed_at: None, length: at(2) }.to_bytes()).unwrap();
        assert!(is_frozen_after_update());

        let renewed = Lease { confirmed_at: Some(uptime.now()), length: at(3600) };
        fs::write(&lease_file, renewed.to_bytes()).unwrap();
        assert!(!is_frozen_after_update());

        let first = freezer.hold();
        let second = freezer.hold();
        assert!(is_frozen_after_update());
        drop(first);
        assert!(is_frozen_after_update());
        drop(second);
        assert!(!is_frozen_after_update());
    }
}
