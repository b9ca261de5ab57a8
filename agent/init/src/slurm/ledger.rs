//! What the steps of a job hold. Each has a file, which is locked for as long as its `srun` lives.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use remuda_wire::setup::RUN;

use super::layout::Part;

pub struct Ledger {
    folder: PathBuf,
    /// One byte for each step so far. It is locked while one step decides.
    count: File,
}

impl Ledger {
    pub fn open() -> io::Result<Self> {
        let folder = Path::new(RUN).join("steps");
        fs::create_dir_all(&folder)?;
        let count =
            File::options().create(true).append(true).open(Path::new(RUN).join("step-count"))?;
        count.lock()?;
        Ok(Self { folder, count })
    }

    pub fn held(&self) -> io::Result<Vec<Part>> {
        let mut parts = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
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

    /// The step's number, and the file that holds its parts while it is open.
    pub fn enter(mut self, parts: &[Part]) -> io::Result<(u64, File)> {
        let number = self.count.metadata()?.len();
        self.count.write_all(b".")?;
        let mut own = File::create(self.folder.join(number.to_string()))?;
        own.lock()?;
        for Part { node, cpus, gpus } in parts {
            writeln!(own, "{node} {cpus} {}", super::step::listed(gpus, " "))?;
        }
        Ok((number, own))
    }
}
