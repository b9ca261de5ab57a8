//! Which files go into a bundle. Everything here blocks.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use ignore::WalkBuilder;
use remuda_common::{
    files::{CONTENT, InnerPath},
    limits,
    mistake::Mistake,
    units::Bytes,
};

use crate::{Error, Reach, Stamp, at, paths::inner_link, reach, shown};

/// Like `.gitignore`, and it overrides that.
pub const IGNORE_FILE: &str = ".remudaignore";
const MOST_NOTES: usize = 4;

pub(crate) enum Kind {
    Folder,
    File,
    Link(PathBuf),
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
    pub size: Bytes,
    notes: Vec<String>,
    left_out: usize,
}

fn walk(root: &Path) -> WalkBuilder {
    let mut walk = WalkBuilder::new(root);
    walk.standard_filters(false).sort_by_file_name(Ord::cmp);
    walk
}

impl Listing {
    fn new(root: &Path, name: &str, is_upload: bool) -> Self {
        Self {
            root: root.into(),
            name: name.into(),
            entries: Vec::new(),
            is_upload,
            size: Bytes(0),
            notes: Vec::new(),
            left_out: 0,
        }
    }

    /// Without `.git`, and without what git would ignore.
    pub fn of_workspace(folder: &Path, most: Bytes) -> Result<Self, Error> {
        let root =
            folder.canonicalize().map_err(|error| Mistake::new(at(folder)(error).to_string()))?;
        if !root.is_dir() {
            return Err(Mistake::new(format!("{} is not a folder", shown(folder)))
                .hint("give a file with `--input`")
                .into());
        }
        let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
        let mut walk = walk(&root);
        walk.git_ignore(true).require_git(is_in_repository).parents(is_in_repository);
        walk.git_exclude(true).git_global(is_in_repository).current_dir(&root);
        walk.add_custom_ignore_filename(IGNORE_FILE)
            .filter_entry(|entry| entry.file_name() != ".git");
        Self::new(&root, "", true).fill(&walk, &[root.clone(), folder.into()], most, |_, _| true)
    }

    /// A file or a folder, whole.
    pub fn of_input(path: &Path) -> Result<Self, Error> {
        let root =
            path.canonicalize().map_err(|error| Mistake::new(at(path)(error).to_string()))?;
        let mut walk = walk(&root);
        walk.add_custom_ignore_filename(IGNORE_FILE);
        Self::new(&root, CONTENT, true).fill(
            &walk,
            &[root.clone(), path.into()],
            limits::BUNDLE,
            |_, _| true,
        )
    }

    /// What matches under the working folder, which the job knew as `seen_as`. Paths in `hidden` are
    /// not entered, and a file for which `is_new` is false is left out.
    pub fn of_results(
        patterns: &[InnerPath],
        seen_as: &Path,
        hidden: &[PathBuf],
        most: Bytes,
        is_new: impl Fn(&Path, Stamp) -> bool,
    ) -> Result<Self, Error> {
        let (root, patterns, hidden) = (Path::new("."), patterns.to_vec(), hidden.to_vec());
        let reach_of = move |path: &Path| {
            let all = patterns.iter().filter(|_| !hidden.iter().any(|own| own == path));
            all.map(|pattern| reach(pattern.path(), path)).max().unwrap_or(Reach::Apart)
        };
        let (mut walk, of_entry) = (walk(root), reach_of.clone());
        walk.filter_entry(move |entry| {
            of_entry(entry.path().strip_prefix(".").unwrap_or(entry.path())) > Reach::Apart
        });
        Self::new(root, "", false).fill(
            &walk,
            &[seen_as.into()],
            most,
            |path, facts| match reach_of(path) {
                Reach::Inside => {
                    !facts.is_file()
                        || is_new(path, Stamp { size: facts.len(), modified: facts.mtime() })
                }
                // What lies behind it is not collected, which must not pass in silence.
                _ => facts.is_symlink() && path.is_dir(),
            },
        )
    }

    fn fill(
        mut self,
        walk: &WalkBuilder,
        roots: &[PathBuf],
        most: Bytes,
        is_wanted: impl Fn(&Path, &fs::Metadata) -> bool,
    ) -> Result<Self, Error> {
        for entry in walk.build() {
            let (entry, facts) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
                Ok((facts, entry)) => (entry, facts),
                Err(error) => {
                    self.leave_out(Mistake::new(error.to_string()))?;
                    continue;
                }
            };
            let path = entry.path().strip_prefix(&self.root).map_err(io::Error::other)?.to_owned();
            let kind = match () {
                () if !is_wanted(&path, &facts)
                    || (entry.depth() == 0 && self.name.as_os_str().is_empty()) =>
                {
                    continue;
                }
                () if facts.is_dir() => Kind::Folder,
                () if facts.is_file() => Kind::File,
                () if facts.is_symlink() => {
                    let target = fs::read_link(entry.path()).map_err(at(&path))?;
                    let Some(inner) = inner_link(&path, &target, roots) else {
                        let fault = format!(
                            "the link {} leads outside its folder, to {}",
                            shown(&path),
                            shown(&target)
                        );
                        self.leave_out(Mistake::new(fault).hint(format!("name it in .gitignore or {IGNORE_FILE}; `--input` sends a file from elsewhere")))?;
                        continue;
                    };
                    Kind::Link(inner)
                }
                () if entry.depth() == 0 => {
                    return Err(Mistake::new(format!(
                        "{} is neither a file nor a folder",
                        shown(entry.path())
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
                return Err(Mistake::new(format!("it is over the limit of {limit}")).into());
            }
        }
        Ok(self)
    }

    pub(crate) fn leave_out(&mut self, fault: Mistake) -> Result<(), Mistake> {
        if self.is_upload {
            return Err(fault);
        }
        self.left_out += 1;
        self.notes
            .extend((self.left_out <= MOST_NOTES).then(|| format!("refused: {}", fault.message)));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// What has been left out.
    pub fn notes(&self) -> Vec<String> {
        let more =
            self.left_out.checked_sub(MOST_NOTES + 1).map(|more| format!("and {} more", more + 1));
        self.notes.iter().cloned().chain(more).collect()
    }
}
