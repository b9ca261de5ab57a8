//! Delivers the signal that asks a task to stop.
//!
//! Older releases of torchrun kill their workers 30 seconds after they get the signal, whatever the
//! job's grace period. So where that period is longer, the workers get the signal first, and
//! torchrun gets it when they have ended.

use std::{fs, thread, time::Duration};

use crate::system;

const TORCHRUN_PATIENCE_SECONDS: u64 = 30;
const LOOK_EVERY: Duration = Duration::from_millis(50);

struct Process {
    id: u32,
    parent: u32,
    is_torchrun: bool,
}

fn is_torchrun(command_line: &[u8]) -> bool {
    let words = Vec::from_iter(command_line.split(|byte| *byte == 0).take(6));
    let is_script = |word: &&[u8]| word.rsplit(|byte| *byte == b'/').next() == Some(b"torchrun");
    let is_python = words[0]
        .rsplit(|byte| *byte == b'/')
        .next()
        .is_some_and(|name| name.starts_with(b"python"));
    let modules: [&[u8]; 2] = [b"torch.distributed.run", b"torch.distributed.launch"];
    is_python && words.iter().any(|word| is_script(word) || modules.contains(word))
}

/// None once it has ended, even if nobody has reaped it yet.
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

fn workers_of(torchrun: u32, all: &[Process]) -> Vec<u32> {
    all.iter().filter(|process| process.parent == torchrun).map(|process| process.id).collect()
}

fn signal_after_workers(torchrun: u32, workers: Vec<u32>, signal: i32) {
    let wait_and_signal = move || {
        while workers.iter().any(|worker| read_process(*worker).is_some()) {
            thread::sleep(LOOK_EVERY);
        }
        system::send(torchrun, signal);
    };
    if thread::Builder::new().spawn(wait_and_signal).is_err() {
        system::send(torchrun, signal);
    }
}

pub struct Stopper {
    outlasts_torchrun: bool,
}

impl Stopper {
    pub fn new(grace_seconds: u64) -> Self {
        Self { outlasts_torchrun: grace_seconds > TORCHRUN_PATIENCE_SECONDS }
    }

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

    pub fn signal_all(&self, signal: i32) {
        let all = if self.outlasts_torchrun { other_processes() } else { Vec::new() };
        if !all.iter().any(|process| process.is_torchrun) {
            return system::broadcast(signal);
        }
        for process in &all {
            match process.is_torchrun {
                true => signal_after_workers(process.id, workers_of(process.id, &all), signal),
                false => system::send(process.id, signal),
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
            ("srun torchrun train.py", false),
        ] {
            assert_eq!(is_torchrun(line.replace(' ', "\0").as_bytes()), expected, "{line}");
        }
    }
}
