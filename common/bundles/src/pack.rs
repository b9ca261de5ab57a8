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
use remuda_common::{
    base::error::UserError,
    job::bundle::{Digest, MAX_CHUNK, MIN_CHUNK, USUAL_CHUNK},
};
use tar::{Builder, EntryType, Header};

use crate::{Error, Listing, at, listing::Kind};

fn open(path: &Path) -> io::Result<(File, PathBuf)> {
    let file = File::options()
        .read(true)
        .custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits())
        .open(path)?;
    let real = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    Ok((file, real))
}

impl Listing {
    pub fn pack(&mut self, to: &mut dyn Write) -> Result<(), Error> {
        let mut archive = Builder::new(to);
        let (_, real_root) = open(&self.root).map_err(at(&self.root))?;
        for (path, kind) in std::mem::take(&mut self.entries) {
            let [name, source] =
                [&self.name, &self.root].map(|start| PathBuf::from_iter(start.iter().chain(&path)));
            let mut header = Header::new_gnu();
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(0);
            header.set_mode(0o755);
            match kind {
                Kind::Directory => {
                    header.set_entry_type(EntryType::Directory);
                    archive.append_data(&mut header, name, io::empty())?;
                }
                Kind::Link(target, time) => {
                    header.set_mtime(time);
                    header.set_entry_type(EntryType::Symlink);
                    archive.append_link(&mut header, name, target)?;
                }
                Kind::File => {
                    // A directory on the way may have been swapped for a link since it was listed.
                    let opened = open(&source).and_then(|(file, real)| match file.metadata()? {
                        facts if facts.is_file() && real.starts_with(&real_root) => {
                            Ok((file, facts))
                        }
                        _ => Err(io::Error::other("it has been replaced")),
                    });
                    match opened {
                        Ok((file, facts)) => self
                            .append(&mut archive, header, &name, file, &facts)
                            .map_err(at(&source))?,
                        Err(error) => {
                            self.leave_out(UserError::new(at(&source)(error).to_string()))?
                        }
                    }
                }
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
        facts: &fs::Metadata,
    ) -> io::Result<()> {
        header.set_size(facts.len());
        header.set_mode(facts.mode() & 0o777);
        header.set_mtime(self.time_of(facts));
        let mut content = io::BufReader::with_capacity(64 << 10, file).take(facts.len());
        archive.append_data(&mut header, name, &mut content)?;
        if content.limit() == 0 {
            Ok(())
        } else {
            Err(io::Error::other("it shrank while it was read"))
        }
    }
}

/// Cuts where the content says, so a change to one file leaves the other chunks as they were.
pub(crate) struct Chunker<F> {
    pub buffer: Vec<u8>,
    pub emit: F,
}

impl<F: FnMut(Digest, Bytes) -> io::Result<()>> Chunker<F> {
    fn cut(&mut self) -> io::Result<()> {
        let (_, length) =
            FastCDC::new(&self.buffer, MIN_CHUNK, USUAL_CHUNK, MAX_CHUNK).cut(0, self.buffer.len());
        let chunk = Bytes::copy_from_slice(self.buffer.drain(..length).as_slice());
        (self.emit)(Digest::of(&chunk), chunk)
    }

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
