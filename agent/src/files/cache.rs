//! Chunks and downloads that this node has had, by user and SHA-256. Those used longest ago go first.
//! Readers check the content, so nothing is synced. Everything here blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{Mutex, MutexGuard},
    time::SystemTime,
};

use remuda_client::lock;
use remuda_common::{
    base::{ids::UserName, units::Bytes},
    job::{bundle::Digest, cache_keys::Fingerprint},
};
use tempfile::NamedTempFile;

use crate::state_dir::{free_space, if_present};

/// The cache does not grow into this much of its disk.
const LEFT_FREE: Bytes = Bytes::gib(1);

/// Ends the name of an empty entry, which says that the entry of that name is a whole input, or lists one.
const WHOLE: &str = ".whole";

pub(crate) struct Cache {
    folder: PathBuf,
    pub limit: Bytes,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    entries: BTreeMap<String, (SystemTime, Bytes)>,
    by_use: BTreeSet<(SystemTime, String)>,
    total: Bytes,
}

impl Index {
    fn remove(&mut self, name: &str) -> Option<Bytes> {
        let (used_at, size) = self.entries.remove(name)?;
        self.by_use.remove(&(used_at, name.to_owned()));
        self.total -= size;
        Some(size)
    }

    fn add(&mut self, name: String, used_at: SystemTime, size: Bytes) {
        self.remove(&name);
        self.by_use.insert((used_at, name.clone()));
        self.entries.insert(name, (used_at, size));
        self.total += size;
    }
}

fn name(user: &UserName, digest: Digest) -> String {
    format!("{user}-{digest}")
}

impl Cache {
    pub fn open(folder: PathBuf, limit: Bytes) -> io::Result<Self> {
        let mut index = Index::default();
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let facts = entry.metadata()?;
            // Drafts start with a dot, and no user's name does.
            if name.starts_with('.') {
                fs::remove_file(entry.path())?
            } else {
                index.add(name, facts.modified()?, Bytes(facts.len()))
            }
        }
        let cache = Self { folder, limit, index: Mutex::new(index) };
        cache.shrink().map(|()| cache)
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        lock(&self.index)
    }

    fn shrink(&self) -> io::Result<()> {
        self.shrink_to(self.limit)
    }

    /// Until so much of its disk is free, or it is empty.
    pub fn make_room(&self, wanted: Bytes) -> io::Result<()> {
        let lacking = wanted - free_space(&self.folder)?;
        let total = self.index().total;
        self.shrink_to(total - lacking)
    }

    fn shrink_to(&self, size: Bytes) -> io::Result<()> {
        let mut index = self.index();
        while index.total > size
            && let Some((_, oldest)) = index.by_use.first().cloned()
        {
            index.remove(&oldest);
            if_present(fs::remove_file(self.folder.join(oldest)))?;
        }
        Ok(())
    }

    pub fn find(&self, user: &UserName, digest: Digest) -> io::Result<Option<File>> {
        let name = name(user, digest);
        let now = SystemTime::now();
        let mut index = self.index();
        let Some((size, file)) =
            index.remove(&name).zip(if_present(File::open(self.folder.join(&name)))?)
        else {
            return Ok(None);
        };
        index.add(name, now, size);
        file.set_modified(now).map(|()| Some(file))
    }

    /// After an input has been staged. A bundle's list is read before its chunks, and so goes first.
    pub fn note_whole(&self, user: &UserName, digest: Digest) -> io::Result<()> {
        let name = name(user, digest);
        let mut index = self.index();
        if index.entries.contains_key(&name) {
            File::create(self.folder.join(name.clone() + WHOLE))?;
            index.add(name + WHOLE, SystemTime::now(), Bytes(0));
        }
        Ok(())
    }

    /// Those used last come first.
    pub fn whole_inputs(&self, most: usize) -> Vec<Fingerprint> {
        let index = self.index();
        let names = index.by_use.iter().rev().filter_map(|(_, name)| name.strip_suffix(WHOLE));
        let inputs = names.filter(|name| index.entries.contains_key(*name)).filter_map(|name| {
            let (user, digest) = name.rsplit_once('-')?;
            Some(Fingerprint::of_input(&user.parse().ok()?, digest.parse().ok()?))
        });
        inputs.take(most).collect()
    }

    /// None if there is no room for so much.
    pub fn draft(&self, size: Bytes) -> io::Result<Option<NamedTempFile>> {
        let has_room = size <= self.limit && free_space(&self.folder)? >= LEFT_FREE + size + size;
        has_room.then(|| NamedTempFile::new_in(&self.folder)).transpose()
    }

    pub fn keep(&self, user: &UserName, digest: Digest, builder: NamedTempFile) -> io::Result<()> {
        let name = name(user, digest);
        let size = Bytes(builder.persist(self.folder.join(&name))?.metadata()?.len());
        self.index().add(name, SystemTime::now(), size);
        self.shrink()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_used_longest_ago_goes_first() {
        let directory = tempfile::tempdir().unwrap();
        let user = "ann".parse().unwrap();
        let open = |limit| Cache::open(directory.path().into(), Bytes(limit)).unwrap();
        let cache = open(20);
        let digest = |number| Digest([number; 32]);
        let has = |cache: &Cache, number| cache.find(&user, digest(number)).unwrap().is_some();
        for number in 1..=3 {
            let draft = NamedTempFile::new_in(&directory).unwrap();
            draft.as_file().set_len(10).unwrap();
            cache.keep(&user, digest(number), draft).unwrap();
            assert!(has(&cache, 1));
        }
        assert_eq!([2, 3].map(|number| has(&cache, number)), [false, true]);
        assert!(cache.find(&"bo".parse().unwrap(), digest(3)).unwrap().is_none());
        assert!(cache.draft(Bytes(21)).unwrap().is_none());
        drop(open(10));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
