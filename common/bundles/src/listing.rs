//! Which files go into a bundle. Everything here blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use ignore::{WalkBuilder, gitignore::Gitignore};
use remuda_common::{
    base::{error::UserError, limits, units::Bytes},
    job::files::{CONTENT, InnerPath},
};
use rustix::fs::CWD;

use crate::{
    error::{Error, path_too_long, printable, unreadable},
    hard_links::FileId,
    paths::{Reach, inner_link, names_a_step, reach},
    sparse::{Extents, may_have_holes},
    tree::{HANDLE, READ, Step, Walk, open_at},
    unpack::Stamp,
};

/// A file with the syntax of `.gitignore`, whose rules override those of `.gitignore`.
pub const IGNORE_FILE: &str = ".remudaignore";
const MAX_NOTES: usize = 4;
/// The limit on all the paths of a listing together, which are held in memory.
const MAX_PATH_BYTES: Bytes = Bytes::mib(512);

/// What becomes of the holes in a sparse file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holes {
    Keep,
    /// They are packed as zeros.
    Fill,
}

pub(crate) enum FileKind {
    Directory,
    File,
    Link { target: PathBuf, modified: u64 },
}

/// The files, directories and links that go into one bundle.
pub struct Listing {
    pub(crate) root: PathBuf,
    /// What the root is called inside the bundle.
    pub(crate) name: PathBuf,
    /// Paths relative to the root, in the order in which they are packed.
    pub(crate) entries: Vec<(PathBuf, FileKind)>,
    /// The entries that are packed under another name than their path, by index.
    pub(crate) other_names: BTreeMap<usize, PathBuf>,
    /// An upload has no modification times, so that its content alone decides which chunks are sent.
    /// Any file that cannot be packed fails an upload, whereas a job's outputs keep all that they can.
    pub(crate) is_upload: bool,
    /// When the task's inputs were in place. The task did not write a file that is unchanged since then.
    given_at: Option<SystemTime>,
    /// The total size of the files, without their holes. A file with several names counts once.
    pub size: Bytes,
    pub(crate) holes: Holes,
    /// For each file that has several names, how many of them are listed.
    pub(crate) link_counts: BTreeMap<FileId, u64>,
    path_bytes: Bytes,
    /// The reasons for the first few entries that were left out.
    notes: Vec<String>,
    left_out: usize,
}

/// How much a listing holds, by each measure that has a limit.
struct Extent {
    size: Bytes,
    entries: usize,
    path_bytes: Bytes,
}

impl Extent {
    fn plus(self, other: Self) -> Self {
        Self {
            size: self.size + other.size,
            entries: self.entries + other.entries,
            path_bytes: self.path_bytes + other.path_bytes,
        }
    }

    fn check(&self, max_size: Bytes) -> Result<(), UserError> {
        let limit = if self.size > max_size {
            max_size.to_string()
        } else if self.entries > limits::FILES_PER_BUNDLE {
            format!("{} files", limits::FILES_PER_BUNDLE)
        } else if self.path_bytes > MAX_PATH_BYTES {
            format!("{MAX_PATH_BYTES} of names")
        } else {
            return Ok(());
        };
        Err(UserError::new(format!("it is over the limit of {limit}")))
    }
}

/// A walk in order of name, which ignores nothing until it is told to.
fn walk(root: &Path) -> WalkBuilder {
    let mut walk = WalkBuilder::new(root);
    walk.standard_filters(false).sort_by_file_name(Ord::cmp);
    walk
}

type WalkEntry = Result<(fs::Metadata, PathBuf), ignore::Error>;

fn entries(walk: &WalkBuilder) -> impl Iterator<Item = WalkEntry> {
    walk.build().map(|entry| entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))))
}

/// The files that git tracks although it ignores them, as after `git add --force`. Empty if git fails.
fn tracked_though_ignored(root: &Path) -> BTreeSet<PathBuf> {
    let listed = Command::new("git")
        .args(["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"])
        .current_dir(root)
        .output();
    let listed = listed.map(|listed| listed.stdout).unwrap_or_default();
    let (remuda_rules, _) = Gitignore::new(root.join(IGNORE_FILE));
    let paths = listed
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty())
        .map(|name| root.join(OsStr::from_bytes(name)));
    paths
        .filter(|path| !remuda_rules.matched_path_or_any_parents(path, false).is_ignore())
        .collect()
}

impl Listing {
    fn new(root: &Path, name: &str, is_upload: bool) -> Self {
        Self {
            root: root.into(),
            name: name.into(),
            entries: Vec::new(),
            other_names: BTreeMap::new(),
            is_upload,
            given_at: None,
            size: Bytes(0),
            holes: Holes::Keep,
            link_counts: BTreeMap::new(),
            path_bytes: Bytes(0),
            notes: Vec::new(),
            left_out: 0,
        }
    }

    /// The modification time that goes into the archive. See [`Stamp::modified`].
    pub(crate) fn time_of(&self, metadata: &fs::Metadata) -> u64 {
        let changed_at = UNIX_EPOCH
            + Duration::new(metadata.ctime().unsigned_abs(), metadata.ctime_nsec() as u32);
        if self.is_upload || Some(changed_at) <= self.given_at {
            0
        } else {
            metadata.mtime().max(1).unsigned_abs()
        }
    }

    /// Lists a directory to upload as a workspace, without `.git` and without what git would ignore.
    pub fn of_workspace(directory: &Path, max_size: Bytes) -> Result<Self, Error> {
        let root = directory.canonicalize().map_err(|error| unreadable(directory, error))?;
        if !root.is_dir() {
            return Err(UserError::new(format!("{} is not a directory", printable(directory)))
                .hint("give a file with `--input`")
                .into());
        }
        let is_in_repository = root.ancestors().any(|directory| directory.join(".git").exists());
        let mut walk = walk(&root);
        walk.git_ignore(true).require_git(is_in_repository).parents(is_in_repository);
        walk.git_exclude(true).git_global(is_in_repository).current_dir(&root);
        walk.add_custom_ignore_filename(IGNORE_FILE)
            .filter_entry(|entry| entry.file_name() != ".git");
        let tracked =
            if is_in_repository { tracked_though_ignored(&root) } else { BTreeSet::new() };
        // A tracked file may have been deleted since it was added.
        let added = tracked
            .iter()
            .filter_map(|path| Some(Ok((fs::symlink_metadata(path).ok()?, path.clone()))));
        let found = entries(&walk)
            .filter(|found| !found.as_ref().is_ok_and(|(_, path)| tracked.contains(path)))
            .chain(added);
        Self::new(&root, "", true).fill(found, &[root.clone(), directory.into()], max_size)
    }

    /// Lists a file or a directory to upload as an input. `.gitignore` does not apply.
    pub fn of_input(path: &Path) -> Result<Self, Error> {
        Self::of_input_with(path, Holes::Keep)
    }

    /// Lists an input that its node reads as a stream, to check it or to unpack it.
    pub fn of_streamed_input(path: &Path) -> Result<Self, Error> {
        Self::of_input_with(path, Holes::Fill)
    }

    fn of_input_with(path: &Path, holes: Holes) -> Result<Self, Error> {
        let root = path.canonicalize().map_err(|error| unreadable(path, error))?;
        let mut walk = walk(&root);
        walk.add_custom_ignore_filename(IGNORE_FILE);
        let listing = Self { holes, ..Self::new(&root, CONTENT, true) };
        listing.fill(entries(&walk), &[root.clone(), path.into()], limits::BUNDLE)
    }

    /// Lists a task's outputs or checkpoint: what matches `patterns` under the current directory, which
    /// the job knew as `seen_as`.
    ///
    /// Paths in `hidden` are not entered. A match is listed only if `is_wanted` accepts it, which gets
    /// no stamp for a directory.
    pub fn of_results(
        patterns: &[InnerPath],
        seen_as: &Path,
        hidden: &[PathBuf],
        max_size: Bytes,
        given_at: Option<SystemTime>,
        is_wanted: impl Fn(&Path, Option<Stamp>) -> bool,
    ) -> Result<Self, Error> {
        let root = Path::new(".");
        let reach_of = |path: &Path| {
            if hidden.iter().any(|hidden_path| hidden_path == path) {
                return Reach::Apart;
            }
            patterns.iter().map(|pattern| reach(pattern.path(), path)).max().unwrap_or(Reach::Apart)
        };
        let is_listed = |path: &Path, reach: Reach, metadata: &fs::Metadata| {
            if reach != Reach::Inside {
                // Matches behind a link are not collected. Listing the link makes that visible.
                return metadata.is_symlink()
                    && patterns.iter().any(|pattern| names_a_step(pattern.path(), path));
            }
            let stamp = Stamp { size: metadata.len(), modified: metadata.mtime() };
            is_wanted(path, if metadata.is_dir() { None } else { Some(stamp) })
        };
        let roots = [seen_as.to_owned()];
        let mut listing = Self { given_at, ..Self::new(root, "", false) };
        // Results may well be under a mount in a shared directory, so this walk enters mounts.
        let mut walk = Walk::new(&open_at(CWD, root, HANDLE)?)?;
        while let Some(step) = walk.advance()? {
            let visited = match step {
                Step::Left => continue,
                Step::Unreadable(error) => Err(unreadable(walk.path(), error)),
                Step::Found(_) => match reach_of(walk.path()) {
                    Reach::Apart => continue,
                    reach => listing.visit(&mut walk, &roots, |path, metadata| {
                        is_listed(path, reach, metadata)
                    }),
                },
            };
            if let Err(reason) = visited {
                listing.leave_out(reason)?;
            }
            listing.extent().check(max_size)?;
        }
        listing.entries.sort_unstable_by(|(first, _), (second, _)| first.cmp(second));
        Ok(listing)
    }

    /// Adds the entry that a walk has found if it is to be listed, and goes into it if it is a directory.
    fn visit(
        &mut self,
        walk: &mut Walk,
        roots: &[PathBuf],
        is_listed: impl Fn(&Path, &fs::Metadata) -> bool,
    ) -> Result<(), UserError> {
        let path = walk.path().to_owned();
        if path.as_os_str().len() >= limits::PATH_BYTES {
            return Err(path_too_long(&path));
        }
        let cannot_read = |error: io::Error| unreadable(&path, error);
        let handle = walk.handle().map_err(cannot_read)?;
        let metadata = handle.metadata().map_err(cannot_read)?;
        if is_listed(&path, &metadata) {
            let open = || open_at(walk.directory()?, walk.name(), READ);
            self.add(&path, &metadata, roots, open, || read_link(&handle))?;
        }
        if metadata.is_dir() {
            walk.enter(&handle).map_err(cannot_read)?;
        }
        Ok(())
    }

    /// Adds the entries of an upload.
    fn fill(
        mut self,
        found: impl Iterator<Item = WalkEntry>,
        roots: &[PathBuf],
        max_size: Bytes,
    ) -> Result<Self, Error> {
        for entry in found {
            let (metadata, full_path) = entry.map_err(|error| UserError::new(error.to_string()))?;
            let path = full_path.strip_prefix(&self.root).map_err(io::Error::other)?;
            let is_root = full_path == self.root;
            if is_root && self.name.as_os_str().is_empty() {
                continue;
            }
            if is_root && !metadata.is_dir() && !metadata.is_file() {
                let message =
                    format!("{} is neither a file nor a directory", printable(&full_path));
                return Err(UserError::new(message).into());
            }
            let open = || open_at(CWD, &full_path, READ);
            self.add(path, &metadata, roots, open, || fs::read_link(&full_path))?;
            self.extent().check(max_size)?;
        }
        Ok(self)
    }

    /// Adds one entry, or says why it cannot be packed. `roots` are the absolute paths by which links
    /// may know the root.
    fn add(
        &mut self,
        path: &Path,
        metadata: &fs::Metadata,
        roots: &[PathBuf],
        open: impl FnOnce() -> io::Result<File>,
        read_link: impl FnOnce() -> io::Result<PathBuf>,
    ) -> Result<(), UserError> {
        let kind = if metadata.is_dir() {
            FileKind::Directory
        } else if metadata.is_file() {
            self.count_file(metadata, open).map_err(|error| unreadable(path, error))?;
            FileKind::File
        } else if metadata.is_symlink() {
            let target = read_link().map_err(|error| unreadable(path, error))?;
            let target = inner_link(path, &target, roots)
                .ok_or_else(|| link_leads_outside(path, &target))?;
            if target.as_os_str().len() >= limits::PATH_BYTES {
                return Err(path_too_long(&target));
            }
            self.path_bytes += Bytes::of(target.as_os_str().len());
            FileKind::Link { target, modified: self.time_of(metadata) }
        } else {
            // Sockets and pipes have no content.
            return Ok(());
        };
        self.path_bytes += Bytes::of(path.as_os_str().len());
        self.entries.push((path.to_owned(), kind));
        Ok(())
    }

    fn count_file(
        &mut self,
        metadata: &fs::Metadata,
        open: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<()> {
        if let Some(id) = FileId::if_linked(metadata) {
            let count = self.link_counts.entry(id).or_default();
            *count += 1;
            if *count > 1 {
                return Ok(());
            }
        }
        if self.holes == Holes::Keep && may_have_holes(metadata) {
            self.size += Bytes(Extents::of(&open()?, metadata).size());
        } else {
            self.size += Bytes(metadata.len());
        }
        Ok(())
    }

    fn extent(&self) -> Extent {
        Extent { size: self.size, entries: self.entries.len(), path_bytes: self.path_bytes }
    }

    /// Deals with an entry that cannot be packed: an upload fails, and other listings note the reason.
    pub(crate) fn leave_out(&mut self, reason: UserError) -> Result<(), UserError> {
        if self.is_upload {
            return Err(reason);
        }
        self.left_out += 1;
        if self.left_out <= MAX_NOTES {
            self.notes.push(format!("refused: {}", reason.message));
        }
        Ok(())
    }

    /// Adds what another listing of the same root has in the directory `from`, which is packed as `to`.
    /// Fails, and adds nothing, if the two together are over a limit.
    pub fn append_renamed(&mut self, other: Self, from: &Path, to: &Path) -> Result<(), UserError> {
        self.extent().plus(other.extent()).check(limits::BUNDLE)?;
        for (path, kind) in other.entries {
            let Ok(inside) = path.strip_prefix(from) else { continue };
            self.other_names.insert(self.entries.len(), to.join(inside));
            self.entries.push((path, kind));
        }
        for (file, count) in other.link_counts {
            *self.link_counts.entry(file).or_default() += count;
        }
        self.size += other.size;
        self.path_bytes += other.path_bytes;
        Ok(())
    }

    /// Whether any entry matches the pattern.
    pub fn has(&self, pattern: &Path) -> bool {
        self.entries.iter().any(|(path, _)| reach(pattern, path) == Reach::Inside)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// What has been left out and why, for the job's user to read.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.notes.clone();
        if self.left_out > MAX_NOTES {
            notes.push(format!("and {} more", self.left_out - MAX_NOTES));
        }
        notes
    }
}

/// The target of the link that a handle names.
fn read_link(handle: &File) -> io::Result<PathBuf> {
    let target = rustix::fs::readlinkat(handle, "", Vec::new())?;
    Ok(OsStr::from_bytes(target.as_bytes()).into())
}

fn link_leads_outside(link: &Path, target: &Path) -> UserError {
    let link = printable(link);
    let target = printable(target);
    UserError::new(format!("the link {link} leads outside its directory, to {target}")).hint(
        format!("name it in .gitignore or {IGNORE_FILE}; `--input` sends a file from elsewhere"),
    )
}
