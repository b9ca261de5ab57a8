//! The mounts that this process sees, from /proc/self/mountinfo.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

/// One line of the table.
pub struct MountEntry {
    pub point: PathBuf,
    pub is_writable: bool,
    /// The mount is an automounter's, and only waits for a directory to be opened.
    pub is_autofs: bool,
    /// The mount is shared or a slave, so later mounts below it can propagate.
    propagates: bool,
}

impl MountEntry {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|byte| *byte == b' ');
        let point = unescape(fields.nth(4)?);
        let is_writable = fields.next()?.starts_with(b"rw");
        let tags: Vec<_> = fields.by_ref().take_while(|field| *field != b"-").collect();
        let propagates =
            tags.iter().any(|tag| tag.starts_with(b"shared:") || tag.starts_with(b"master:"));
        let is_autofs = fields.next()? == b"autofs";
        Some(Self { point, is_writable, is_autofs, propagates })
    }
}

/// The kernel writes white space and backslashes in a path as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let octal = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok();
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.extend(octal(digits));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// The mounts at one moment.
pub struct MountTable(Vec<MountEntry>);

impl MountTable {
    /// This blocks.
    pub fn read() -> io::Result<Self> {
        Ok(Self::parse(&fs::read("/proc/self/mountinfo")?))
    }

    fn parse(text: &[u8]) -> Self {
        Self(text.split(|byte| *byte == b'\n').filter_map(MountEntry::parse).collect())
    }

    pub fn is_mount_point(&self, path: &Path) -> bool {
        self.0.iter().any(|mount| mount.point == path)
    }

    /// The mounts at any depth inside a directory, without one on the directory itself.
    pub fn below<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a MountEntry> {
        let is_inside = move |point: &Path| point.starts_with(directory) && point != directory;
        self.0.iter().filter(move |mount| is_inside(&mount.point))
    }

    /// Whether later mounts under a directory can propagate. A runtime refuses to try on a private mount.
    pub fn propagates(&self, directory: &Path) -> bool {
        let enclosing = self.0.iter().filter(|mount| directory.starts_with(&mount.point));
        let innermost = enclosing.max_by_key(|mount| mount.point.as_os_str().len());
        innermost.is_some_and(|mount| mount.propagates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"25 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
                           31 25 0:9 / /my\\040data rw - nfs4 shared:/export rw\n\
                           33 31 0:7 / /my\\040data/a\\134b ro,nodev - tmpfs none rw\n\
                           32 25 0:8 / /home rw master:4 - autofs auto.home rw\n";

    #[test]
    fn the_innermost_mount_decides_propagation() {
        let table = MountTable::parse(TABLE);
        for (directory, expected) in [("/srv", true), ("/my data/sets", false), ("/home/u", true)] {
            assert_eq!(table.propagates(Path::new(directory)), expected, "{directory}");
        }
    }

    #[test]
    fn the_mounts_below_a_directory_are_listed_by_their_real_names() {
        let table = MountTable::parse(TABLE);
        let below: Vec<_> = table.below(Path::new("/my data")).collect();
        assert_eq!(below.len(), 1);
        assert_eq!(below[0].point, Path::new("/my data/a\\b"));
        assert!(!below[0].is_writable);
        assert_eq!(table.below(Path::new("/")).filter(|mount| mount.is_autofs).count(), 1);
    }
}
