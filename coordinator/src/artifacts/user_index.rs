//! What one user has in the store, and which of it may be deleted. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    base::{
        ids::{AttemptId, IdempotencyKey},
        time::Timestamp,
        units::{Bytes, Seconds},
    },
    job::bundle::Digest,
};

use super::backend::CopyName;

/// An upload that has sent nothing for this long counts as abandoned.
pub(super) const UPLOAD_IDLE_TIMEOUT: Seconds = Seconds::minutes(60);
const MAX_UPLOADS: usize = 1024;

/// A transfer in progress. No job refers to its chunks yet, so the pin keeps them from being
/// deleted.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pin {
    Upload(Option<IdempotencyKey>),
    Attempt(AttemptId),
}

/// The chunks that one [`Pin`] protects.
pub(super) struct Pinned {
    last_used_at: Timestamp,
    chunks: BTreeSet<Digest>,
}

pub(super) struct StoredChunk {
    pub name: CopyName,
    /// The chunk was stored before this coordinator started. Pins are kept only in memory, so a
    /// transfer that is still running may have pinned it.
    pub is_inherited: bool,
    /// The chunks that this one lists, once it has been read as a manifest.
    pub listed_chunks: Option<Arc<[Digest]>>,
}

/// One user's chunks.
#[derive(Default)]
pub(super) struct UserIndex {
    pub chunks: BTreeMap<Digest, StoredChunk>,
    /// What counts against the user's quota, including the chunks that are being written.
    pub used: Bytes,
    pub pins: BTreeMap<Pin, Pinned>,
    /// Copies that no longer count against the quota, and have yet to be deleted.
    pub garbage: Vec<CopyName>,
}

impl UserIndex {
    /// Protects a chunk from sweeps. Returns false if the user has no such chunk.
    pub fn pin(&mut self, now: Timestamp, pin: &Pin, digest: Digest) -> bool {
        if !self.chunks.contains_key(&digest) {
            return false;
        }
        if !self.pins.contains_key(pin) && matches!(pin, Pin::Upload(_)) {
            self.limit_uploads();
        }
        let empty = Pinned { last_used_at: now, chunks: BTreeSet::new() };
        let pinned = self.pins.entry(pin.clone()).or_insert(empty);
        pinned.last_used_at = now;
        pinned.chunks.insert(digest);
        true
    }

    /// Drops the pin of the least recently used upload, if there are too many uploads.
    fn limit_uploads(&mut self) {
        // Uploads sort before attempts.
        let uploads = self.pins.iter().take_while(|(pin, _)| matches!(pin, Pin::Upload(_)));
        if uploads.clone().count() <= MAX_UPLOADS {
            return;
        }
        if let Some((oldest, _)) = uploads.min_by_key(|(_, pinned)| pinned.last_used_at) {
            let oldest = oldest.clone();
            self.pins.remove(&oldest);
        }
    }

    /// Records a stored copy. A second copy of the same content becomes garbage.
    pub fn add(&mut self, name: CopyName, is_inherited: bool) {
        if self.chunks.contains_key(&name.digest) {
            self.garbage.push(name);
            return;
        }
        self.used += Bytes(name.size.into());
        self.chunks.insert(name.digest, StoredChunk { name, is_inherited, listed_chunks: None });
    }

    pub fn remove(&mut self, digest: Digest) {
        if let Some(StoredChunk { name, .. }) = self.chunks.remove(&digest) {
            self.used -= Bytes(name.size.into());
            self.garbage.push(name);
        }
    }

    /// Removes every chunk that is neither pinned nor part of a needed bundle.
    ///
    /// `manifests` says whether each manifest is still needed, and all of them must have been read.
    /// `keeps_pin` is given each pin and the time of its last use. With `spares_inherited`, an
    /// inherited chunk stays too, unless it is known to be part of a bundle that is not needed.
    pub fn sweep(
        &mut self,
        manifests: &BTreeMap<Digest, bool>,
        keeps_pin: impl Fn(&Pin, Timestamp) -> bool,
        spares_inherited: bool,
    ) {
        self.pins.retain(|pin, pinned| keeps_pin(pin, pinned.last_used_at));
        let mut needed: BTreeSet<&Digest> =
            self.pins.values().flat_map(|pinned| &pinned.chunks).collect();
        let mut released = BTreeSet::new();
        for (digest, is_needed) in manifests {
            let Some(manifest) = self.chunks.get(digest) else { continue };
            let set = if *is_needed { &mut needed } else { &mut released };
            set.insert(digest);
            set.extend(manifest.listed_chunks.as_deref().unwrap_or_default());
        }

        let mut unwanted = Vec::new();
        for (digest, chunk) in &self.chunks {
            let is_spared = spares_inherited && chunk.is_inherited && !released.contains(digest);
            if !needed.contains(digest) && !is_spared {
                unwanted.push(*digest);
            }
        }
        for digest in unwanted {
            self.remove(digest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_spares_what_is_needed_pinned_or_perhaps_in_transfer() {
        // Each letter is a chunk. `A` and `B` are manifests, and only `A` is needed. `s` is in both,
        // `d` and `p` only in `B`, and `i` and `o` in neither. `p` is pinned. `d` and `i` are inherited.
        let mut index = UserIndex::default();
        let digest = |letter: char| Digest([letter as u8; 32]);
        for letter in "ABsdpio".chars() {
            index.add(format!("{}-1-1-0", digest(letter)).parse().unwrap(), "di".contains(letter));
        }
        for (manifest, chunks) in [('A', "s"), ('B', "sdp")] {
            index.chunks.get_mut(&digest(manifest)).unwrap().listed_chunks =
                Some(chunks.chars().map(digest).collect());
        }
        assert!(index.pin(Timestamp::from_millis(0), &Pin::Upload(None), digest('p')));
        let manifests = BTreeMap::from([(digest('A'), true), (digest('B'), false)]);
        let left = |index: &UserIndex| {
            index.chunks.keys().map(|digest| char::from(digest.0[0])).collect::<String>()
        };

        index.sweep(&manifests, |_, _| true, true);
        assert_eq!(left(&index), "Aips");
        index.sweep(&manifests, |_, _| false, false);
        assert_eq!(left(&index), "As");
        assert_eq!(index.used, Bytes(2));
        assert_eq!(index.garbage.len(), 5);
    }
}
