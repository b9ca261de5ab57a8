//! Writes the command's output to the log, and copies it to the files that the job has named.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    time::Duration,
};

use remuda_wire::{frame::Stream, setup::Setup, writer::Writer};

/// How long a process's output is still read after the process has ended. A background process,
/// such as the `tee` of `exec > >(tee log)`, has this long to finish.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Output {
    log: Writer,
    /// No file, one file for both streams, or a file for stdout followed by a file for stderr.
    copies: Vec<File>,
}

/// Opens an output file in append mode, because other tasks may write to the same file.
pub fn open_copy(path: &Path, keeps_content: bool) -> Result<File, String> {
    let open = || {
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        if !keeps_content {
            File::create(path)?;
        }
        File::options().create(true).append(true).open(path)
    };
    open().map_err(|error| format!("cannot write {}: {error}", path.display()))
}

impl Output {
    pub fn new(setup: &Setup) -> Self {
        Self { log: Writer::new((&setup.log).into(), setup.log_limit), copies: Vec::new() }
    }

    pub fn open_copies(&mut self, setup: &Setup) -> Result<(), String> {
        let paths = setup
            .output
            .iter()
            .chain(&setup.errors)
            .map(|path| Path::new(&setup.workdir).join(path));
        self.copies =
            paths.map(|path| open_copy(&path, setup.appends)).collect::<Result<_, _>>()?;
        Ok(())
    }

    pub fn write(&mut self, stream: Stream, bytes: &[u8]) {
        self.log.write(stream, bytes);
        let copy =
            if stream == Stream::Stdout { self.copies.first_mut() } else { self.copies.last_mut() };
        if let Some(Err(error)) = copy.map(|file| file.write_all(bytes)) {
            self.copies.clear();
            self.write_error(&format!("stopped writing the output file: {error}"));
        }
    }

    /// Adds a message of the init's own to the task's stderr.
    pub fn write_error(&mut self, message: &str) {
        self.write(Stream::Stderr, format!("remuda: {message}\n").as_bytes());
    }
}
