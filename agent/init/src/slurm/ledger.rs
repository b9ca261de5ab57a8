//! Tracks the CPUs and GPUs that a job's steps hold.
//!
//! Each step has a file, which stays locked for as long as its `srun` lives. So a step frees its
//! share however its `srun` ends.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use remuda_wire::setup::RUN;

use super::{environment::join, layout::Part};

/// Exclusive access to the ledger, until this is dropped.
pub struct Ledger {
    directory: PathBuf,
    /// A file with one byte for each step so far. Its lock guards the whole ledger.
    counter: File,
}

impl Ledger {
    /// Waits until no other `srun` is using the ledger.
    pub fn lock() -> io::Result<Self> {
        let directory = Path::new(RUN).join("steps");
        fs::create_dir_all(&directory)?;
        let counter =
            File::options().create(true).append(true).open(Path::new(RUN).join("step-count"))?;
        counter.lock()?;
        Ok(Self { directory, counter })
    }

    /// What the running steps hold. This also removes the files of steps that have ended.
    pub fn held(&self) -> io::Result<Vec<Part>> {
        let mut parts = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            if File::open(&path)?.try_lock().is_ok() {
                fs::remove_file(path)?;
                continue;
            }
            parts.extend(fs::read_to_string(path)?.lines().filter_map(|line| {
                let mut numbers = line.split(' ').filter_map(|number| number.parse().ok());
                Some(Part { node: numbers.next()?, cpus: numbers.next()?, gpus: numbers.collect() })
            }));
        }
        Ok(parts)
    }

    /// Adds a step. Returns its number, and its file, which the caller must keep open.
    pub fn add_step(mut self, parts: &[Part]) -> io::Result<(u64, File)> {
        let number = self.counter.metadata()?.len();
        self.counter.write_all(b".")?;
        let mut entry = File::create(self.directory.join(number.to_string()))?;
        entry.lock()?;
        for Part { node, cpus, gpus } in parts {
            writeln!(entry, "{node} {cpus} {}", join(gpus, " "))?;
        }
        Ok((number, entry))
    }
}
