//! Decides how an attempt has ended, from what it has left behind. No I/O.

use remuda_common::{
    base::units::Bytes,
    job::{ending::Exit, resource_usage::ResourceUsage},
    protocol::agent::{Assignment, Ended},
};
use remuda_wire::exit_marker::ExitMarker;

use crate::{failure::Failure, runtime::ContainerExit};

/// What the directory of an attempt that has ended says.
pub struct Evidence {
    pub marker: ExitMarker,
    /// The init's explanation, if the marker is `InitFailed`.
    pub init_error: String,
    /// Why the agent has killed the container before its command could start.
    pub firewall_error: Option<String>,
    /// The init has seen the kernel kill a process for lack of memory.
    pub ran_out_of_memory: bool,
    /// The GPU memory for which the watchdog has killed the attempt.
    pub gpu_memory_excess: Option<Bytes>,
    pub log_bytes: Bytes,
    pub usage: Option<ResourceUsage>,
}

impl Evidence {
    /// `was_stopped` says whether this supervisor has signalled the container to stop.
    pub(super) fn conclude(
        self,
        assignment: &Assignment,
        container: ContainerExit,
        was_stopped: bool,
    ) -> Ended {
        if let Some(error) = self.firewall_error {
            return Ended::without_running(Failure::Node(error).into());
        }
        let exit = self.exit(assignment, container, was_stopped);
        Ended {
            ran: container.ran,
            log_bytes: self.log_bytes,
            used: self.usage.map(Box::new),
            ..Ended::without_running(exit)
        }
    }

    fn exit(&self, assignment: &Assignment, container: ContainerExit, was_stopped: bool) -> Exit {
        if let Some(used) = self.gpu_memory_excess
            && self.marker != ExitMarker::Finished(0)
        {
            // An attempt with no limit was killed for using a GPU of which it has no share.
            let limit = assignment.gpu_memory_limit.unwrap_or_default();
            return Exit::OverGpuMemory { used, limit };
        }
        let out_of_memory = self.ran_out_of_memory || container.was_oom_killed;
        match self.marker {
            ExitMarker::Finished(0) if out_of_memory && assignment.has_predicted_memory => {
                Exit::OutOfMemory { code: 0 }
            }
            // A job may lose a worker to its memory limit, recover, and then succeed or be cancelled.
            // So running out of memory counts only if the job has failed.
            ExitMarker::Finished(code @ 1..) if out_of_memory => Exit::OutOfMemory { code },
            ExitMarker::Finished(code) => Exit::with_code(code),
            ExitMarker::Signalled(signal) => {
                let code = 128 + i32::from(signal);
                if out_of_memory {
                    Exit::OutOfMemory { code }
                } else {
                    Exit::Finished { code, signal: Some(signal) }
                }
            }
            ExitMarker::InitFailed => {
                Failure::Job(self.init_error.trim_start_matches("remuda: ").to_owned()).into()
            }
            ExitMarker::Requeue => Exit::AskedToRequeue,
            ExitMarker::NeverStarted | ExitMarker::Unfinished => match container.code {
                Some(code) if out_of_memory && !was_stopped => Exit::OutOfMemory { code },
                code => Exit::Interrupted { code },
            },
        }
    }
}
