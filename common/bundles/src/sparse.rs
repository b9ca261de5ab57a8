//! Files with holes: where their data is, and how to read and compare just that. Everything here blocks.

use std::{
    fs::{File, Metadata},
    io::{self, Read},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

/// An archive lists a file's extents in its headers, whose size is limited.
const MAX_EXTENTS: usize = 16_384;
/// The unit of `st_blocks`, and of an archive.
const BLOCK: u64 = 512;
const COMPARED_AT_ONCE: usize = 256 << 10;

/// The space that a file takes on its disk.
pub(crate) fn allocated(metadata: &Metadata) -> u64 {
    metadata.blocks().saturating_mul(BLOCK)
}

pub(crate) fn may_have_holes(metadata: &Metadata) -> bool {
    allocated(metadata) < metadata.len()
}

/// The parts of a file that may hold anything but zeros, in order. Each starts at a whole block, and
/// ends at one or with the file.
#[derive(PartialEq, Eq)]
pub(crate) struct Extents(pub Vec<Range<u64>>);

impl Extents {
    pub fn whole(length: u64) -> Self {
        Self(std::iter::once(0..length).collect())
    }

    /// In a file with too many holes, the smallest holes count as data.
    pub fn of(file: &File, metadata: &Metadata) -> Self {
        let length = metadata.len();
        if !may_have_holes(metadata) {
            return Self::whole(length);
        }
        // Not every file system can say where the holes are.
        Self::search(file, length).unwrap_or_else(|_| Self::whole(length))
    }

    fn search(file: &File, length: u64) -> Result<Self, Errno> {
        let mut extents = Self(Vec::new());
        let mut min_hole = 1;
        let mut offset = 0;
        while offset < length {
            let start = match seek(file, SeekFrom::Data(offset)) {
                Ok(start) if start < length => start,
                Ok(_) | Err(Errno::NXIO) => break,
                Err(error) => return Err(error),
            };
            let end = seek(file, SeekFrom::Hole(start))?;
            if start < offset || end <= start {
                return Err(Errno::INVAL);
            }
            offset = end.next_multiple_of(BLOCK).min(length);
            extents.add(start - start % BLOCK..offset, min_hole);
            while extents.0.len() > MAX_EXTENTS {
                min_hole *= 2;
                for extent in std::mem::take(&mut extents.0) {
                    extents.add(extent, min_hole);
                }
            }
        }
        Ok(extents)
    }

    fn add(&mut self, extent: Range<u64>, min_hole: u64) {
        match self.0.last_mut() {
            Some(last) if extent.start - last.end < min_hole => last.end = extent.end,
            _ => self.0.push(extent),
        }
    }

    pub fn size(&self) -> u64 {
        self.0.iter().map(|extent| extent.end - extent.start).sum()
    }

    /// Reads the extents one after another. It fails if the file has shrunk.
    pub fn reader<'a>(&'a self, file: &'a File) -> impl Read + 'a {
        ExtentReader { file, current: 0..0, rest: self.0.iter() }
    }
}

struct ExtentReader<'a> {
    file: &'a File,
    current: Range<u64>,
    rest: std::slice::Iter<'a, Range<u64>>,
}

impl Read for ExtentReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(next) = self.rest.next() else { return Ok(0) };
            self.current = next.clone();
        }
        let wanted = (self.current.end - self.current.start).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.current.start)?;
        if length == 0 && wanted > 0 {
            return Err(io::Error::other("it shrank while it was read"));
        }
        self.current.start += length as u64;
        Ok(length)
    }
}

/// Compares two regular files. What is a hole in both is not read.
pub(crate) fn have_same_content(first: &File, second: &File) -> io::Result<bool> {
    let first_metadata = first.metadata()?;
    let second_metadata = second.metadata()?;
    if first_metadata.len() != second_metadata.len() {
        return Ok(false);
    }
    let of_first = Extents::of(first, &first_metadata);
    let of_second = Extents::of(second, &second_metadata);
    if !are_same_in(&of_first, first, second)? {
        return Ok(false);
    }
    Ok(of_first == of_second || are_same_in(&of_second, first, second)?)
}

fn are_same_in(extents: &Extents, first: &File, second: &File) -> io::Result<bool> {
    let buffer_size = extents.size().min(COMPARED_AT_ONCE as u64) as usize;
    let mut of_first = vec![0; buffer_size];
    let mut of_second = vec![0; buffer_size];
    let mut first = extents.reader(first);
    let mut second = extents.reader(second);
    loop {
        let length = first.read(&mut of_first)?;
        if length == 0 {
            return Ok(true);
        }
        second.read_exact(&mut of_second[..length])?;
        if of_first[..length] != of_second[..length] {
            return Ok(false);
        }
    }
}
