//! Writes a listing as a tar archive, and cuts that into chunks. Everything here blocks.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use nix::fcntl::OFlag;
use remuda_common::job::bundle::{AVERAGE_CHUNK, Digest, MAX_CHUNK, MIN_CHUNK};
use tar::{Builder, EntryType, Header};

use crate::{
    error::{Error, unreadable, with_path},
    listing::{FileKind, Listing},
};

/// Opens a file without following a link or waiting on a pipe, and gives the path that it really has.
fn open(path: &Path) -> io::Result<(File, PathBuf)> {
    let file = File::options()
        .read(true)
        .custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits())
        .open(path)?;
    let real = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    Ok((file, real))
}

/// Opens a listed file. A directory on its path may have been swapped for a link since it was listed,
/// so this checks that it is still a regular file under the root.
fn open_listed(path: &Path, real_root: &Path) -> io::Result<(File, fs::Metadata)> {
    let (file, real_path) = open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || !real_path.starts_with(real_root) {
        return Err(io::Error::other("it has been replaced"));
    }
    Ok((file, metadata))
}

/// Unlike `Path::join`, this adds no trailing slash if `path` is empty.
fn join(start: &Path, path: &Path) -> PathBuf {
    start.iter().chain(path).collect()
}

impl Listing {
    /// Writes the entries as a tar archive. This empties the listing, but its notes remain.
    pub fn pack(&mut self, to: &mut dyn Write) -> Result<(), Error> {
        let mut archive = Builder::new(to);
        let (_, real_root) = open(&self.root).map_err(with_path(&self.root))?;
        for (path, kind) in std::mem::take(&mut self.entries) {
            let name = join(&self.name, &path);
            let source = join(&self.root, &path);
            let mut header = Header::new_gnu();
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(0);
            header.set_mode(0o755);
            match kind {
                FileKind::Directory => {
                    header.set_entry_type(EntryType::Directory);
                    archive.append_data(&mut header, name, io::empty())?;
                }
                FileKind::Link { target, modified } => {
                    header.set_mtime(modified);
                    header.set_entry_type(EntryType::Symlink);
                    archive.append_link(&mut header, name, target)?;
                }
                FileKind::File => match open_listed(&source, &real_root) {
                    Ok((file, metadata)) => self
                        .append(&mut archive, header, &name, file, &metadata)
                        .map_err(with_path(&source))?,
                    Err(error) => self.leave_out(unreadable(&source, error))?,
                },
            }
        }
        Ok(archive.finish()?)
    }

    fn append(
        &self,
        archive: &mut Builder<&mut dyn Write>,
        mut header: Header,
        name: &Path,
        file: File,
        metadata: &fs::Metadata,
    ) -> io::Result<()> {
        header.set_size(metadata.len());
        header.set_mode(metadata.mode() & 0o777);
        header.set_mtime(self.time_of(metadata));
        let mut content = io::BufReader::with_capacity(64 << 10, file).take(metadata.len());
        archive.append_data(&mut header, name, &mut content)?;
        if content.limit() == 0 {
            Ok(())
        } else {
            Err(io::Error::other("it shrank while it was read"))
        }
    }
}

/// A writer that cuts its input into chunks, and gives each to `emit`. The cuts depend on the content
/// alone, so a change to one file leaves the other chunks as they were.
pub(crate) struct Chunker<F> {
    pub buffer: Vec<u8>,
    pub emit: F,
}

impl<F: FnMut(Digest, Bytes) -> io::Result<()>> Chunker<F> {
    fn cut(&mut self) -> io::Result<()> {
        let (_, length) = FastCDC::new(&self.buffer, MIN_CHUNK, AVERAGE_CHUNK, MAX_CHUNK)
            .cut(0, self.buffer.len());
        let chunk = Bytes::copy_from_slice(self.buffer.drain(..length).as_slice());
        (self.emit)(Digest::of(&chunk), chunk)
    }

    /// Emits the rest of the input.
    pub fn finish(mut self) -> io::Result<()> {
        while !self.buffer.is_empty() {
            self.cut()?;
        }
        Ok(())
    }
}

impl<F: FnMut(Digest, Bytes) -> io::Result<()>> Write for Chunker<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == MAX_CHUNK {
            self.cut()?;
        }
        let taken = bytes.len().min(MAX_CHUNK - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
