//! Limits the open connections of each address and of each holder of a credential.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use remuda_client::lock;
use tokio::sync::Notify;

const CONNECTIONS_PER_SOURCE: usize = 4096;

/// Open connections, by whose they are, the oldest first.
#[derive(Default)]
pub(crate) struct Crowd {
    next: u64,
    open: BTreeMap<String, BTreeMap<u64, Arc<Notify>>>,
}

impl Crowd {
    fn leave(&mut self, owner: &str, number: u64) {
        if self
            .open
            .get_mut(owner)
            .is_some_and(|own| own.remove(&number).is_some() && own.is_empty())
        {
            self.open.remove(owner);
        }
    }
}

/// One connection. It counts against its address until it has shown a credential, and against its
/// holder from then on. Past the limit the oldest goes, so whoever shares an address cannot fill it.
pub(crate) struct Place {
    crowd: Arc<Mutex<Crowd>>,
    number: u64,
    owner: Mutex<String>,
    pub eviction: Arc<Notify>,
}

impl Place {
    pub fn new(crowd: &Arc<Mutex<Crowd>>, owner: String) -> Self {
        let number = {
            let mut crowd = lock(crowd);
            crowd.next += 1;
            crowd.next
        };
        let place = Self {
            crowd: crowd.clone(),
            number,
            owner: Mutex::default(),
            eviction: Arc::default(),
        };
        place.count_against(owner);
        place
    }

    pub fn count_against(&self, owner: String) {
        let mut crowd = lock(&self.crowd);
        crowd.leave(&std::mem::replace(&mut *lock(&self.owner), owner.clone()), self.number);
        let own = crowd.open.entry(owner).or_default();
        if own.len() >= CONNECTIONS_PER_SOURCE
            && let Some((_, oldest)) = own.pop_first()
        {
            oldest.notify_one();
        }
        own.insert(self.number, self.eviction.clone());
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.crowd).leave(&lock(&self.owner), self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flood_of_connections_pushes_out_only_its_own() {
        let crowd = Arc::default();
        let known = Place::new(&crowd, "host".to_owned());
        let unknown = Place::new(&crowd, "host".to_owned());
        known.count_against("ann".to_owned());
        let flood: Vec<_> =
            (0..CONNECTIONS_PER_SOURCE).map(|_| Place::new(&crowd, "host".to_owned())).collect();
        let is_evicted = |place: &Place| place.eviction.notified().now_or_never().is_some();
        assert_eq!([&known, &unknown, &flood[0]].map(is_evicted), [false, true, false]);
        drop((known, unknown, flood));
        assert!(lock(&crowd).open.is_empty());
    }
}
