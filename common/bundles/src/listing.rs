//! Which files go into a bundle. Everything here blocks.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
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

use crate::{Error, Reach, Stamp, at, paths::inner_link, reach, shown};

/// Like `.gitignore`, and it overrides that.
pub const IGNORE_FILE: &str = ".remudaignore";
const MAX_NOTES: usize = 4;

pub(crate) enum Kind {
    Directory,
    File,
    /// With its time.
    Link(PathBuf, u64),
}

pub struct Listing {
    pub(crate) root: PathBuf,
    /// What the root is called inside the bundle.
    pub(crate) name: PathBuf,
    /// Relative to the root, in order.
    pub(crate) entries: Vec<(PathBuf, Kind)>,
    /// An upload has no times, so that its content alone decides what is sent. And it is whole
    /// or refused, where of a job's outputs as much as can be is kept.
    pub(crate) is_upload: bool,
    /// What has not changed since then, its task was only given.
    given_at: Option<SystemTime>,
    pub size: Bytes,
    notes: Vec<String>,
    left_out: usize,
}

fn walk(root: &Path) -> WalkBuilder {
    let mut walk = WalkBuilder::new(root);
    walk.standard_filters(false).sort_by_file_name(Ord::cmp);
    walk
}

type Found = Result<(fs::Metadata, PathBuf), ignore::Error>;

fn entries(walk: &WalkBuilder) -> impl Iterator<Item = Found> {
    walk.build().map(|entry| entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))))
}

/// As after `git add --force`. Where git cannot say, there are none.
fn tracked_though_ignored(root: &Path) -> BTreeSet<PathBuf> {
    let listed = Command::new("git")
        .args(["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"])
        .current_dir(root)
        .output();
    let listed = listed.map(|listed| listed.stdout).unwrap_or_default();
    let (own, _) = Gitignore::new(root.join(IGNORE_FILE));
    let paths = listed
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty())
        .map(|name| root.join(OsStr::from_bytes(name)));
    paths.filter(|path| !own.matched_path_or_any_parents(path, false).is_ignore()).collect()
}

impl Listing {
    fn new(root: &Path, name: &str, is_upload: bool) -> Self {
        Self {
            root: root.into(),
            name: name.into(),
            entries: Vec::new(),
            is_upload,
            given_at: None,
            size: Bytes(0),
            notes: Vec::new(),
            left_out: 0,
        }
    }

    pub(crate) fn time_of(&self, facts: &fs::Metadata) -> u64 {
        let changed_at =
            UNIX_EPOCH + Duration::new(facts.ctime().unsigned_abs(), facts.ctime_nsec() as u32);
        if self.is_upload || Some(changed_at) <= self.given_at {
            0
        } else {
            facts.mtime().max(1).unsigned_abs()
        }
    }

    /// Without `.git`, and without what git would ignore.
    pub fn of_workspace(directory: &Path, most: Bytes) -> Result<Self, Error> {
        let root = directory
            .canonicalize()
            .map_err(|error| UserError::new(at(directory)(error).to_string()))?;
        if !root.is_dir() {
            return Err(UserError::new(format!("{} is not a folder", shown(directory)))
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
        // One may have been deleted since it was added.
        let added = tracked
            .iter()
            .filter_map(|path| Some(Ok((fs::symlink_metadata(path).ok()?, path.clone()))));
        let found = entries(&walk)
            .filter(|found| !found.as_ref().is_ok_and(|(_, path)| tracked.contains(path)))
            .chain(added);
        Self::new(&root, "", true).fill(found, &[root.clone(), directory.into()], most, |_, _| true)
    }

    /// A file or a directory, whole.
    pub fn of_input(path: &Path) -> Result<Self, Error> {
        let root =
            path.canonicalize().map_err(|error| UserError::new(at(path)(error).to_string()))?;
        let mut walk = walk(&root);
        walk.add_custom_ignore_filename(IGNORE_FILE);
        Self::new(&root, CONTENT, true).fill(
            entries(&walk),
            &[root.clone(), path.into()],
            limits::BUNDLE,
            |_, _| true,
        )
    }

    /// What matches under the working directory, which the job knew as `seen_as`. Paths in `hidden` are
    /// not entered, and what is not `is_own` is left out. A directory has no stamp.
    pub fn of_results(
        patterns: &[InnerPath],
        seen_as: &Path,
        hidden: &[PathBuf],
        most: Bytes,
        given_at: Option<SystemTime>,
        is_own: impl Fn(&Path, Option<Stamp>) -> bool,
    ) -> Result<Self, Error> {
        let root = Path::new(".");
        let patterns = patterns.to_vec();
        let hidden = hidden.to_vec();
        let reach_of = move |path: &Path| {
            let all = patterns.iter().filter(|_| !hidden.iter().any(|own| own == path));
            all.map(|pattern| reach(pattern.path(), path)).max().unwrap_or(Reach::Apart)
        };
        let mut walk = walk(root);
        let of_entry = reach_of.clone();
        walk.filter_entry(move |entry| {
            of_entry(entry.path().strip_prefix(".").unwrap_or(entry.path())) > Reach::Apart
        });
        Self { given_at, ..Self::new(root, "", false) }.fill(
            entries(&walk),
            &[seen_as.into()],
            most,
            |path, facts| match reach_of(path) {
                Reach::Inside => is_own(
                    path,
                    (!facts.is_dir()).then(|| Stamp { size: facts.len(), modified: facts.mtime() }),
                ),
                // What lies behind it is not collected, which must not pass in silence.
                _ => facts.is_symlink() && path.is_dir(),
            },
        )
    }

    fn fill(
        mut self,
        found: impl Iterator<Item = Found>,
        roots: &[PathBuf],
        most: Bytes,
        is_wanted: impl Fn(&Path, &fs::Metadata) -> bool,
    ) -> Result<Self, Error> {
        for entry in found {
            let (facts, whole) = match entry {
                Ok(found) => found,
                Err(error) => {
                    self.leave_out(UserError::new(error.to_string()))?;
                    continue;
                }
            };
            let path = whole.strip_prefix(&self.root).map_err(io::Error::other)?.to_owned();
            let kind = match () {
                () if !is_wanted(&path, &facts)
                    || (whole == self.root && self.name.as_os_str().is_empty()) =>
                {
                    continue;
                }
                () if facts.is_dir() => Kind::Directory,
                () if facts.is_file() => Kind::File,
                () if facts.is_symlink() => {
                    let target = fs::read_link(&whole).map_err(at(&path))?;
                    let Some(inner) = inner_link(&path, &target, roots) else {
                        let fault = format!(
                            "the link {} leads outside its folder, to {}",
                            shown(&path),
                            shown(&target)
                        );
                        self.leave_out(UserError::new(fault).hint(format!("name it in .gitignore or {IGNORE_FILE}; `--input` sends a file from elsewhere")))?;
                        continue;
                    };
                    Kind::Link(inner, self.time_of(&facts))
                }
                () if whole == self.root => {
                    return Err(UserError::new(format!(
                        "{} is neither a file nor a folder",
                        shown(&whole)
                    ))
                    .into());
                }
                // Sockets and pipes have no content.
                () => continue,
            };
            self.size += Bytes(if facts.is_file() { facts.len() } else { 0 });
            self.entries.push((path, kind));
            if self.size > most || self.entries.len() > limits::FILES_PER_BUNDLE {
                let limit = if self.size > most {
                    most.to_string()
                } else {
                    format!("{} files", limits::FILES_PER_BUNDLE)
                };
                return Err(UserError::new(format!("it is over the limit of {limit}")).into());
            }
        }
        Ok(self)
    }

    pub(crate) fn leave_out(&mut self, fault: UserError) -> Result<(), UserError> {
        if self.is_upload {
            return Err(fault);
        }
        self.left_out += 1;
        self.notes
            .extend((self.left_out <= MAX_NOTES).then(|| format!("refused: {}", fault.message)));
        Ok(())
    }

    pub fn has(&self, pattern: &Path) -> bool {
        self.entries.iter().any(|(path, _)| reach(pattern, path) == Reach::Inside)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// What has been left out.
    pub fn notes(&self) -> Vec<String> {
        let more =
            self.left_out.checked_sub(MAX_NOTES + 1).map(|more| format!("and {} more", more + 1));
        self.notes.iter().cloned().chain(more).collect()
    }
}
