//! Writes a listing as a tar archive, and cuts that into chunks. Everything here blocks.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use remuda_common::{
    base::error::UserError,
    job::bundle::{AVERAGE_CHUNK, Digest, MAX_CHUNK, MIN_CHUNK},
};
use rustix::fs::CWD;
use tar::{Builder, EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::{
    error::{Error, printable, with_path},
    hard_links::{FileId, LINK_COUNT},
    listing::{FileKind, Holes, Listing},
    sparse::Extents,
    tree::{Cursor, READ, open_at},
};

/// The room in a header for a name, and for a link's target.
const NAME_BYTES: usize = 100;

type Archive<'a> = Builder<&'a mut dyn Write>;

/// Opens a listed file, which may have been swapped for something else since it was listed. An empty
/// path means the root itself.
fn open_listed(
    root: &Path,
    cursor: &mut Option<Cursor>,
    path: &Path,
) -> Result<(File, fs::Metadata), Error> {
    let file = match path.parent().zip(path.file_name()) {
        None => open_at(CWD, root, READ)?,
        Some((directory, name)) => {
            let cursor = match cursor {
                Some(cursor) => cursor,
                None => cursor.insert(Cursor::new(root)?),
            };
            open_at(cursor.open(directory)?, name, READ)?
        }
    };
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it has been replaced").into());
    }
    Ok((file, metadata))
}

/// Unlike `Path::join`, this adds no trailing slash if `path` is empty.
fn join(start: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { start.to_owned() } else { start.join(path) }
}

fn header_of(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header.set_mode(0o755);
    header
}

/// Puts a name into a header's field. A name that is too long goes into an entry of its own first.
/// The tar crate's way to do this refuses some names that are not UTF-8.
fn set_name(
    archive: &mut Archive<'_>,
    field: &mut [u8; NAME_BYTES],
    name: &Path,
    long_kind: EntryType,
) -> io::Result<()> {
    let name = name.as_os_str().as_bytes();
    let length = name.len().min(NAME_BYTES);
    field[..length].copy_from_slice(&name[..length]);
    if name.len() <= NAME_BYTES {
        return Ok(());
    }
    let mut header = header_of(long_kind);
    header.set_path("long-name")?;
    header.set_size(name.len() as u64 + 1);
    header.set_cksum();
    archive.append(&header, name.chain(&[0u8][..]))
}

fn append(
    archive: &mut Archive<'_>,
    mut header: Header,
    name: &Path,
    content: impl Read,
) -> io::Result<()> {
    set_name(archive, &mut header.as_old_mut().name, name, EntryType::GNULongName)?;
    header.set_cksum();
    archive.append(&header, content)
}

fn append_link(
    archive: &mut Archive<'_>,
    mut header: Header,
    name: &Path,
    target: &Path,
) -> io::Result<()> {
    set_name(archive, &mut header.as_old_mut().linkname, target, EntryType::GNULongLink)?;
    append(archive, header, name, io::empty())
}

/// Lists a file's extents in GNU tar's old sparse format. Returns the blocks that must follow the
/// header, which have the extents that the header has no room for.
fn list_extents(header: &mut Header, extents: &Extents, length: u64) -> io::Result<Vec<u8>> {
    header.set_entry_type(EntryType::GNUSparse);
    let header = header.as_gnu_mut().ok_or(io::ErrorKind::InvalidInput)?;
    header.set_real_size(length);
    // An empty extent at the end stands for the last hole.
    let mut rest = extents.0.iter().cloned().chain(std::iter::once(length..length)).peekable();
    // Returns whether any extents are left.
    let mut fill = |slots: &mut [GnuSparseHeader]| {
        for (slot, extent) in slots.iter_mut().zip(&mut rest) {
            slot.set_offset(extent.start);
            slot.set_length(extent.end - extent.start);
        }
        rest.peek().is_some()
    };
    let mut has_more = fill(&mut header.sparse);
    header.set_is_extended(has_more);
    let mut blocks = Vec::new();
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        has_more = fill(block.sparse_mut());
        block.set_is_extended(has_more);
        blocks.extend_from_slice(block.as_bytes());
    }
    Ok(blocks)
}

impl Listing {
    /// Writes the entries as a tar archive. This empties the listing, but its notes remain.
    pub fn pack(&mut self, to: &mut dyn Write) -> Result<(), Error> {
        let mut archive = Builder::new(to);
        let mut cursor = None;
        let mut first_names = BTreeMap::new();
        for (index, (path, kind)) in std::mem::take(&mut self.entries).into_iter().enumerate() {
            let name = join(&self.name, self.other_names.get(&index).unwrap_or(&path));
            match kind {
                FileKind::Directory => {
                    append(&mut archive, header_of(EntryType::Directory), &name, io::empty())?;
                }
                FileKind::Link { target, modified } => {
                    let mut header = header_of(EntryType::Symlink);
                    header.set_mtime(modified);
                    append_link(&mut archive, header, &name, &target)?;
                }
                FileKind::File => match open_listed(&self.root, &mut cursor, &path) {
                    Ok((file, metadata)) => self
                        .append_file(&mut archive, &name, &file, &metadata, &mut first_names)
                        .map_err(with_path(&join(&self.root, &path)))?,
                    Err(error) => {
                        let source = printable(&join(&self.root, &path));
                        self.leave_out(UserError::new(format!("{source}: {error}")))?;
                    }
                },
            }
        }
        Ok(archive.finish()?)
    }

    /// `first_names` has the files that are in the archive already, among those with several names.
    fn append_file(
        &self,
        archive: &mut Archive<'_>,
        name: &Path,
        file: &File,
        metadata: &fs::Metadata,
        first_names: &mut BTreeMap<FileId, PathBuf>,
    ) -> io::Result<()> {
        let mut header = header_of(EntryType::Regular);
        header.set_mode(metadata.mode() & 0o777);
        header.set_mtime(self.time_of(metadata));
        if let Some(id) = FileId::if_linked(metadata)
            && let Some(count @ 2..) = self.link_counts.get(&id).copied()
        {
            if let Some(first_name) = first_names.get(&id) {
                header.set_entry_type(EntryType::Link);
                return append_link(archive, header, name, first_name);
            }
            first_names.insert(id, name.to_owned());
            archive.append_pax_extensions([(LINK_COUNT, count.to_string().as_bytes())])?;
        }

        let extents = match self.holes {
            Holes::Keep => Extents::of(file, metadata),
            Holes::Fill => Extents::whole(metadata.len()),
        };
        header.set_size(extents.size());
        let mut more_headers = Vec::new();
        if extents.size() < metadata.len() {
            more_headers = list_extents(&mut header, &extents, metadata.len())?;
        }
        let content = io::BufReader::with_capacity(64 << 10, extents.reader(file));
        append(archive, header, name, more_headers.as_slice().chain(content))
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
