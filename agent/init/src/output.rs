//! Where the command's output goes: to the log, and to the files that the job has named.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use remuda_wire::{frame::Stream, setup::Setup, writer::Writer};

pub struct Output {
    log: Writer,
    /// All of it, or stdout and then stderr.
    copies: Vec<File>,
}

/// For appending, since other tasks may write to the same file.
pub fn open_copy(path: &Path, keeps_content: bool) -> Result<File, String> {
    let open = || {
        path.parent().map(fs::create_dir_all).transpose()?;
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
            self.complain(&format!("stopped writing the output file: {error}"));
        }
    }

    pub fn complain(&mut self, message: &str) {
        self.write(Stream::Stderr, format!("remuda: {message}\n").as_bytes());
    }
}
