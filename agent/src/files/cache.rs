//! The node's cache of chunks and downloads, by user and SHA-256. The least recently used entries are
//! evicted first. Readers check the content, so nothing is synced to disk. Everything here blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{Mutex, MutexGuard},
    time::SystemTime,
};

use remuda_client::{files::if_present, lock};
use remuda_common::{
    base::{ids::UserName, units::Bytes},
    job::{bundle::Digest, cache_keys::Fingerprint},
};
use tempfile::NamedTempFile;

use crate::state_dir::free_space;

/// The cache does not grow into this much of its disk.
const MIN_FREE_DISK: Bytes = Bytes::gib(1);

/// The suffix of an empty marker entry. The entry without the suffix is a whole input, or the manifest of
/// one, and not just a chunk.
const WHOLE_SUFFIX: &str = ".whole";

/// A directory of entries, with a limit on their total size.
pub struct Cache {
    directory: PathBuf,
    pub limit: Bytes,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// Each entry's last use and size, by name.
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
    pub fn open(directory: PathBuf, limit: Bytes) -> io::Result<Self> {
        let mut index = Index::default();
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let metadata = entry.metadata()?;
            // The names of temporary files start with a dot, and no user's name does.
            if name.starts_with('.') {
                fs::remove_file(entry.path())?
            } else {
                index.add(name, metadata.modified()?, Bytes(metadata.len()))
            }
        }
        let cache = Self { directory, limit, index: Mutex::new(index) };
        cache.shrink()?;
        Ok(cache)
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        lock(&self.index)
    }

    fn shrink(&self) -> io::Result<()> {
        self.shrink_to(self.limit)
    }

    /// Evicts entries until this much of the disk is free, or the cache is empty.
    pub fn make_room(&self, wanted: Bytes) -> io::Result<()> {
        let lacking = wanted - free_space(&self.directory)?;
        let total = self.index().total;
        self.shrink_to(total - lacking)
    }

    fn shrink_to(&self, size: Bytes) -> io::Result<()> {
        let mut index = self.index();
        while index.total > size
            && let Some((_, oldest)) = index.by_use.first().cloned()
        {
            index.remove(&oldest);
            if_present(fs::remove_file(self.directory.join(oldest)))?;
        }
        Ok(())
    }

    pub fn find(&self, user: &UserName, digest: Digest) -> io::Result<Option<File>> {
        let name = name(user, digest);
        let now = SystemTime::now();
        let mut index = self.index();
        let Some(size) = index.remove(&name) else { return Ok(None) };
        let Some(file) = if_present(File::open(self.directory.join(&name)))? else {
            return Ok(None);
        };
        index.add(name, now, size);
        file.set_modified(now)?;
        Ok(Some(file))
    }

    /// Marks an input as cached in whole. A bundle's manifest is read before its chunks, so it is evicted
    /// before any of them.
    pub fn mark_whole(&self, user: &UserName, digest: Digest) -> io::Result<()> {
        let name = name(user, digest);
        let mut index = self.index();
        if index.entries.contains_key(&name) {
            File::create(self.directory.join(name.clone() + WHOLE_SUFFIX))?;
            index.add(name + WHOLE_SUFFIX, SystemTime::now(), Bytes(0));
        }
        Ok(())
    }

    /// The inputs that are cached in whole, max recently used first.
    pub fn whole_inputs(&self, max: usize) -> Vec<Fingerprint> {
        let index = self.index();
        let names =
            index.by_use.iter().rev().filter_map(|(_, name)| name.strip_suffix(WHOLE_SUFFIX));
        let inputs = names.filter(|name| index.entries.contains_key(*name)).filter_map(|name| {
            let (user, digest) = name.rsplit_once('-')?;
            Some(Fingerprint::of_input(&user.parse().ok()?, digest.parse().ok()?))
        });
        inputs.take(max).collect()
    }

    /// Makes a temporary file for a new entry, unless there is no room for one of this size.
    pub fn temporary_file(&self, size: Bytes) -> io::Result<Option<NamedTempFile>> {
        let has_room =
            size <= self.limit && free_space(&self.directory)? >= MIN_FREE_DISK + size + size;
        has_room.then(|| NamedTempFile::new_in(&self.directory)).transpose()
    }

    /// Turns a temporary file into an entry.
    pub fn keep(&self, user: &UserName, digest: Digest, file: NamedTempFile) -> io::Result<()> {
        let name = name(user, digest);
        let size = Bytes(file.persist(self.directory.join(&name))?.metadata()?.len());
        self.index().add(name, SystemTime::now(), size);
        self.shrink()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_is_evicted_first() {
        let directory = tempfile::tempdir().unwrap();
        let user = "ann".parse().unwrap();
        let open = |limit| Cache::open(directory.path().into(), Bytes(limit)).unwrap();
        let cache = open(20);
        let digest = |number| Digest([number; 32]);
        let has = |cache: &Cache, number| cache.find(&user, digest(number)).unwrap().is_some();
        for number in 1..=3 {
            let file = NamedTempFile::new_in(&directory).unwrap();
            file.as_file().set_len(10).unwrap();
            cache.keep(&user, digest(number), file).unwrap();
            assert!(has(&cache, 1));
        }
        assert_eq!([2, 3].map(|number| has(&cache, number)), [false, true]);
        assert!(cache.find(&"bo".parse().unwrap(), digest(3)).unwrap().is_none());
        assert!(cache.temporary_file(Bytes(21)).unwrap().is_none());
        drop(open(10));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
