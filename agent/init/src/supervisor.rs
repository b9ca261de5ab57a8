//! The init's main loop, which forwards signals and reaps processes until the task has ended.
//!
//! A signal normally goes to the main process alone, so that its workers live long enough to write
//! a checkpoint. Slurm scripts and interactive shells forward nothing, so for them a stop signal
//! goes to every process.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, thread, time::Duration};

use remuda_wire::{
    exit_marker::ExitMarker,
    setup::{Mode, Setup, WARN_SIGNAL, Warning},
};

use crate::{
    children::{Child, ChildKind, Children, exit_code},
    slurm::REQUEUE_SIGNAL,
    stopping::Stopper,
    system::{self, SIGCHLD, SIGHUP, SIGKILL, SIGPIPE, SIGTERM, Signal},
    threads::in_background,
};

/// The time from SIGTERM to SIGKILL after `scontrol requeue`. It is Slurm's default.
const REQUEUE_GRACE: Duration = Duration::from_secs(30);

/// How a task ended.
pub struct TaskExit {
    pub code: i32,
    pub marker: ExitMarker,
}

struct Supervisor<'a> {
    /// `None` on a node of a Slurm job that only waits for steps.
    main: Option<&'a Child>,
    setup: &'a Setup,
    children: &'a Children,
    stopper: Stopper,
    /// The signal with which the task was first asked to stop.
    stop_signal: Option<i32>,
    is_requeued: bool,
    /// Set when the main process has ended after a request to stop.
    exit_code: Option<i32>,
}

/// Returns when the main process ends by itself. After a request to stop, it returns only when all
/// processes have ended, so that they can use the rest of the grace period.
pub fn supervise(main: Option<&Child>, setup: &Setup, children: &Children) -> TaskExit {
    let mut supervisor = Supervisor {
        main,
        setup,
        children,
        stopper: Stopper::new(setup.grace),
        stop_signal: None,
        is_requeued: false,
        exit_code: None,
    };
    loop {
        supervisor.on_signal(&system::next_signal());
        if let Some(outcome) = supervisor.reap() {
            return outcome;
        }
    }
}

impl Supervisor<'_> {
    fn on_signal(&mut self, signal: &Signal) {
        let number = signal.number;
        let is_from_outside = signal.sender == 0;
        let is_stop = is_from_outside && [SIGTERM, self.setup.stop_signal].contains(&number);
        if is_stop {
            self.stop_signal.get_or_insert(number);
        }

        if [SIGCHLD, SIGPIPE].contains(&number) {
            // These concern the init itself.
        } else if is_from_outside
            && number == WARN_SIGNAL
            && let Some(warning) = self.setup.warning
        {
            self.warn(warning);
        } else if self.setup.mode == Mode::Slurm && number == REQUEUE_SIGNAL {
            self.requeue();
        } else if is_stop {
            self.stop(number);
        } else {
            self.signal_main(number);
        }
    }

    /// The id of the main process, unless that process has ended.
    fn main_pid(&self) -> Option<u32> {
        if self.exit_code.is_some() { None } else { self.main.map(|main| main.id) }
    }

    fn signal_main(&self, signal: i32) {
        if let Some(pid) = self.main_pid() {
            system::send(pid, signal);
        }
    }

    fn warn(&self, warning: Warning) {
        if warning.is_for_script {
            self.signal_main(warning.signal);
        } else {
            for pid in self.children.of_kind(ChildKind::Step) {
                system::send(pid, warning.signal);
            }
        }
    }

    fn requeue(&mut self) {
        if self.stop_signal.is_some() {
            return;
        }
        self.stop_signal = Some(SIGTERM);
        self.is_requeued = true;
        system::broadcast(SIGTERM);
        // The agent knows nothing of this stop, so the init must enforce the grace period itself.
        let timer = in_background(|| {
            thread::sleep(REQUEUE_GRACE);
            system::broadcast(SIGKILL);
        });
        // A job at its limit on processes leaves no room for the timer, and so gets no grace period.
        if timer.is_err() {
            system::broadcast(SIGKILL);
        }
    }

    fn stop(&self, signal: i32) {
        match self.setup.mode {
            Mode::Command => {
                if let Some(pid) = self.main_pid() {
                    self.stopper.signal_one(pid, signal);
                }
            }
            Mode::Slurm => self.stopper.signal_all(signal),
            Mode::Terminal => {
                system::broadcast(signal);
                // An interactive shell ignores SIGTERM.
                self.signal_main(SIGHUP);
            }
        }
    }

    /// Reaps the processes that have ended. Returns the outcome if the task is over.
    fn reap(&mut self) -> Option<TaskExit> {
        let are_all_gone = self.children.reap();
        if self.exit_code.is_none() {
            let status = match self.main {
                Some(main) => main.exit.try_recv().ok()?,
                // With no main process, the task ends as soon as it is asked to.
                None if self.stop_signal.is_some() => ExitStatus::default(),
                None => return None,
            };
            let Some(stop_signal) = self.stop_signal else { return Some(natural_outcome(status)) };
            self.exit_code = Some(exit_code(status));
            self.stop_remaining_processes(stop_signal);
        }
        if !are_all_gone {
            return None;
        }
        let marker = if self.is_requeued { ExitMarker::Requeue } else { ExitMarker::Unfinished };
        Some(TaskExit { code: self.exit_code?, marker })
    }

    fn stop_remaining_processes(&self, signal: i32) {
        // A wrapper shell dies at once and forwards nothing. The processes that it started still
        // get the signal, and the rest of the grace period.
        if self.setup.mode == Mode::Command {
            self.stopper.signal_all(signal);
        }
        for pid in self.children.of_kind(ChildKind::Exec) {
            self.children.signal_group(pid, SIGHUP);
        }
    }
}

/// The outcome of a command that nothing had asked to stop.
fn natural_outcome(status: ExitStatus) -> TaskExit {
    let code = exit_code(status);
    let marker = match status.signal() {
        Some(signal) => ExitMarker::Signalled(signal as u8),
        None => ExitMarker::Finished(code),
    };
    TaskExit { code, marker }
}
