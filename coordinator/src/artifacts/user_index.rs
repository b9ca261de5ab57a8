//! What one user has in the store, and which of it may go. No I/O.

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

use super::backend::Name;

/// An upload that has been silent for so long has been given up.
pub(super) const IDLE: Seconds = Seconds::minutes(60);
const MAX_UPLOADS: usize = 1024;

/// A transfer. No job refers to its chunks yet, so it keeps them itself.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pin {
    Upload(Option<IdempotencyKey>),
    Attempt(AttemptId),
}

pub(super) struct Held {
    pub name: Name,
    /// It is from before a restart, so a transfer that is no longer known may have pinned it.
    pub is_inherited: bool,
    /// If it has been read as a manifest.
    pub lists: Option<Arc<[Digest]>>,
}

#[derive(Default)]
pub(super) struct Shelf {
    pub chunks: BTreeMap<Digest, Held>,
    /// With what is being written.
    pub used: Bytes,
    pub pins: BTreeMap<Pin, (Timestamp, BTreeSet<Digest>)>,
    /// Copies that count for nothing, and are still to be deleted.
    pub litter: Vec<Name>,
}

impl Shelf {
    /// False if the chunk is not here.
    pub fn pin(&mut self, now: Timestamp, pin: &Pin, digest: Digest) -> bool {
        if !self.chunks.contains_key(&digest) {
            return false;
        }
        if !self.pins.contains_key(pin) && matches!(pin, Pin::Upload(_)) {
            let uploads = self.pins.iter().take_while(|(pin, _)| matches!(pin, Pin::Upload(_)));
            let oldest = uploads
                .clone()
                .nth(MAX_UPLOADS)
                .and_then(|_| uploads.min_by_key(|(_, (at, _))| *at));
            oldest.map(|(pin, _)| pin.clone()).map(|oldest| self.pins.remove(&oldest));
        }
        let (at, pinned) = self.pins.entry(pin.clone()).or_insert((now, BTreeSet::new()));
        *at = now;
        pinned.insert(digest);
        true
    }

    pub fn add(&mut self, name: Name, is_inherited: bool) {
        if self.chunks.contains_key(&name.digest) {
            return self.litter.push(name);
        }
        self.used += Bytes(name.size.into());
        self.chunks.insert(name.digest, Held { name, is_inherited, lists: None });
    }

    pub fn remove(&mut self, digest: Digest) {
        if let Some(Held { name, .. }) = self.chunks.remove(&digest) {
            self.used -= Bytes(name.size.into());
            self.litter.push(name);
        }
    }

    /// `manifests` says of each whether it is still needed, and all of them must have been read.
    pub fn sweep(
        &mut self,
        manifests: &BTreeMap<Digest, bool>,
        keeps: impl Fn(&Pin, Timestamp) -> bool,
        spares_inherited: bool,
    ) {
        self.pins.retain(|pin, (at, _)| keeps(pin, *at));
        let chunks_of = |needed: bool| {
            let chosen = manifests.iter().filter(|(_, is_needed)| **is_needed == needed);
            let held = chosen.filter_map(|(manifest, _)| self.chunks.get(manifest));
            held.flat_map(|held| {
                held.lists.iter().flat_map(|chunks| chunks.iter()).chain([&held.name.digest])
            })
            .collect::<BTreeSet<_>>()
        };
        let mut kept = chunks_of(true);
        let released = chunks_of(false);
        kept.extend(self.pins.values().flat_map(|(_, pinned)| pinned));
        let is_spared = |held: &Held| {
            held.is_inherited && spares_inherited && !released.contains(&held.name.digest)
        };
        let unwanted =
            self.chunks.iter().filter(|(digest, held)| !kept.contains(digest) && !is_spared(held));
        for digest in unwanted.map(|(digest, _)| *digest).collect::<Vec<_>>() {
            self.remove(digest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_spares_what_is_needed_pinned_or_perhaps_in_transfer() {
        let mut shelf = Shelf::default();
        let digest = |letter: char| Digest([letter as u8; 32]);
        for letter in "ABsdpio".chars() {
            shelf.add(format!("{}-1-1-0", digest(letter)).parse().unwrap(), "di".contains(letter));
        }
        for (manifest, chunks) in [('A', "s"), ('B', "sdp")] {
            shelf.chunks.get_mut(&digest(manifest)).unwrap().lists =
                Some(chunks.chars().map(digest).collect());
        }
        assert!(shelf.pin(Timestamp::from_millis(0), &Pin::Upload(None), digest('p')));
        let manifests = BTreeMap::from([(digest('A'), true), (digest('B'), false)]);
        let left = |shelf: &Shelf| {
            shelf.chunks.keys().map(|digest| char::from(digest.0[0])).collect::<String>()
        };

        shelf.sweep(&manifests, |_, _| true, true);
        assert_eq!(left(&shelf), "Aips");
        shelf.sweep(&manifests, |_, _| false, false);
        assert_eq!((left(&shelf).as_str(), shelf.used, shelf.litter.len()), ("As", Bytes(2), 5));
    }
}
