//! Carries out the verdicts of the attempt's [`Guard`].
//!
//! A look at a shared directory may hang for ever, so one thread looks and another keeps the time.
//! Both start with the init, because later the job may have used up its limit on processes.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    process,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use remuda_wire::{
    fence::{DIRECTORY, Guard, LEASE, Lease, PLAN, Plan, Verdict},
    uptime::Uptime,
};

use crate::{
    system::{self, SIGCONT, SIGKILL, SIGSTOP},
    threads::{in_background, lock},
};

/// How long a superseded attempt has to remove its marks, since one of its disks may hang.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);
/// The new attempt marks its disks one after another, and gets this long to mark the rest.
const CLEANUP_DELAY: Duration = Duration::from_secs(2);
const START_POLL_INTERVAL: Duration = Duration::from_millis(10);

struct State {
    guard: Guard,
    is_frozen: bool,
}

/// The fence around this attempt.
pub struct Fence {
    plan: Plan,
    lease_file: File,
    uptime: Uptime,
    state: Mutex<State>,
}

fn read_lease(file: &File) -> Option<Lease> {
    let mut bytes = [0; Lease::SIZE];
    file.read_exact_at(&mut bytes, 0).ok()?;
    Lease::from_bytes(&bytes)
}

/// Ends the container, and with it every process. The exit marker still says that the command is
/// unfinished, and nothing more is written to the job's output files.
fn exit_as_superseded() -> ! {
    process::exit(128 + SIGKILL)
}

impl Fence {
    /// Returns `None` for an attempt that can write to no shared directory.
    pub fn start() -> io::Result<Option<Arc<Self>>> {
        let directory = Path::new(DIRECTORY);
        let plan = match fs::read(directory.join(PLAN)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => Plan::from_bytes(&other?).ok_or(io::ErrorKind::InvalidData)?,
        };
        let lease_file = File::open(directory.join(LEASE))?;
        // The agent may be halfway through a renewal.
        let lease = read_lease(&lease_file).or_else(|| {
            thread::sleep(START_POLL_INTERVAL);
            read_lease(&lease_file)
        });
        let uptime = Uptime::open()?;
        let guard = Guard::new(uptime.now(), lease.ok_or(io::ErrorKind::InvalidData)?);
        let state = Mutex::new(State { guard, is_frozen: false });
        let fence = Arc::new(Self { plan, lease_file, uptime, state });

        let for_timer = fence.clone();
        in_background(move || for_timer.keep_time())?;
        let for_looks = fence.clone();
        in_background(move || for_looks.keep_looking())?;
        Ok(Some(fence))
    }

    /// Waits until the attempt may write. A node that has been cut off may start an attempt that
    /// is already superseded.
    pub fn wait_until_allowed(&self) {
        while self.enforce() != Verdict::Run {
            thread::sleep(START_POLL_INTERVAL);
        }
    }

    fn guard(&self) -> Guard {
        lock(&self.state).guard
    }

    /// Reads the lease, and freezes or thaws the attempt's processes.
    fn enforce(&self) -> Verdict {
        let lease = read_lease(&self.lease_file);
        let mut state = lock(&self.state);
        let now = self.uptime.now();
        if let Some(lease) = lease {
            state.guard.on_lease(now, lease);
        }
        let verdict = state.guard.verdict(now);
        if verdict != Verdict::Run {
            // This is repeated, because a session may have started another process.
            system::broadcast(SIGSTOP);
        } else if state.is_frozen {
            system::broadcast(SIGCONT);
        }
        state.is_frozen = verdict != Verdict::Run;
        verdict
    }

    fn keep_time(&self) {
        while self.enforce() != Verdict::Kill {
            thread::sleep(self.guard().tick());
        }
        thread::sleep(CLEANUP_TIMEOUT);
        exit_as_superseded();
    }

    fn keep_looking(&self) {
        loop {
            let began_at = self.uptime.now();
            if self.guard().is_look_due(began_at) {
                let look = self.plan.look(system::refresh_attributes);
                lock(&self.state).guard.on_look(began_at, look);
                if self.enforce() == Verdict::Kill {
                    break;
                }
            }
            thread::sleep(self.guard().tick());
        }
        // The processes are frozen for good, so the marks have done their work.
        thread::sleep(CLEANUP_DELAY);
        for directory in &self.plan.directories {
            let _most_have_no_mark = fs::remove_file(directory.join(&self.plan.mark));
        }
        exit_as_superseded();
    }
}
