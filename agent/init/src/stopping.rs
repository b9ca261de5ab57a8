//! Delivers the signal that asks a task to stop.
//!
//! Older releases of torchrun kill their workers 30 seconds after they get the signal, whatever the
//! job's grace period. So where that period is longer, the workers get the signal first, and
//! torchrun gets it when they have ended.

use std::{fs, thread, time::Duration};

use crate::system;

const TORCHRUN_TIMEOUT_SECONDS: u64 = 30;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

struct Process {
    id: u32,
    parent: u32,
    is_torchrun: bool,
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
}

fn is_torchrun(command_line: &[u8]) -> bool {
    let mut words = command_line.split(|byte| *byte == 0);
    let is_python = words.next().is_some_and(|program| file_name(program).starts_with(b"python"));
    let script_or_module = words.find(|word| !word.starts_with(b"-")).map(file_name);
    let names: [&[u8]; 3] = [b"torchrun", b"torch.distributed.run", b"torch.distributed.launch"];
    is_python && script_or_module.is_some_and(|name| names.contains(&name))
}

/// Returns `None` for a process that has ended, even if it has not been reaped yet.
fn read_process(id: u32) -> Option<Process> {
    let command_line =
        fs::read(format!("/proc/{id}/cmdline")).ok().filter(|line| !line.is_empty())?;
    let status = fs::read(format!("/proc/{id}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?;
    Some(Process { id, parent, is_torchrun: is_torchrun(&command_line) })
}

fn other_processes() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.filter(|id| *id != 1).filter_map(read_process).collect()
}

/// Tells torchrun's workers from its other children, which end only when torchrun does.
fn is_a_worker(id: u32) -> bool {
    let environment = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
    environment.split(|byte| *byte == 0).any(|pair| pair.starts_with(b"TORCHELASTIC_RUN_ID="))
}

fn workers_of(torchrun: u32, all: &[Process]) -> Vec<u32> {
    let children = all.iter().filter(|process| process.parent == torchrun);
    children.map(|process| process.id).filter(|id| is_a_worker(*id)).collect()
}

fn signal_after_workers(torchrun: u32, workers: Vec<u32>, signal: i32) {
    let wait_and_signal = move || {
        while workers.iter().any(|worker| read_process(*worker).is_some()) {
            thread::sleep(POLL_INTERVAL);
        }
        system::send(torchrun, signal);
    };
    if thread::Builder::new().spawn(wait_and_signal).is_err() {
        system::send(torchrun, signal);
    }
}

/// Sends stop signals, with special care for torchrun.
pub struct Stopper {
    /// Whether the job's grace period is longer than the time that torchrun gives its workers.
    outlasts_torchrun: bool,
}

impl Stopper {
    pub fn new(grace_seconds: u64) -> Self {
        Self { outlasts_torchrun: grace_seconds > TORCHRUN_TIMEOUT_SECONDS }
    }

    /// Stops one process. If it is torchrun, its workers get the signal first.
    pub fn signal_one(&self, id: u32, signal: i32) {
        if !self.outlasts_torchrun || !read_process(id).is_some_and(|process| process.is_torchrun) {
            return system::send(id, signal);
        }
        let workers = workers_of(id, &other_processes());
        for worker in &workers {
            system::send_to_group_or_process(*worker, signal);
        }
        signal_after_workers(id, workers, signal);
    }

    /// Stops every process. Any torchrun gets the signal after its workers have ended.
    pub fn signal_all(&self, signal: i32) {
        let all = if self.outlasts_torchrun { other_processes() } else { Vec::new() };
        if !all.iter().any(|process| process.is_torchrun) {
            return system::broadcast(signal);
        }
        for process in &all {
            if process.is_torchrun {
                signal_after_workers(process.id, workers_of(process.id, &all), signal)
            } else {
                system::send(process.id, signal)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_torchrun;

    #[test]
    fn torchrun_is_known_by_its_script_or_its_module() {
        for (line, expected) in [
            ("/env/bin/python3.11 /env/bin/torchrun train.py", true),
            ("python -u -m torch.distributed.run train.py", true),
            ("python train.py", false),
            ("python train.py --launcher torchrun", false),
            ("srun torchrun train.py", false),
        ] {
            assert_eq!(is_torchrun(line.replace(' ', "\0").as_bytes()), expected, "{line}");
        }
    }
}
