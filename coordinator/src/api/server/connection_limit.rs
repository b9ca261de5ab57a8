//! Limits the open connections of each address and of each holder of a credential.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use remuda_client::lock;
use tokio::sync::Notify;

const MAX_CONNECTIONS_PER_SOURCE: usize = 4096;

/// The open connections of each source: an address, or the holder of a credential.
#[derive(Default)]
pub(crate) struct ConnectionTable {
    last_id: u64,
    /// By source and then by id, which puts the oldest first. Each has the signal that closes it.
    open: BTreeMap<String, BTreeMap<u64, Arc<Notify>>>,
}

impl ConnectionTable {
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn remove(&mut self, source: &str, id: u64) {
        let Some(connections) = self.open.get_mut(source) else { return };
        connections.remove(&id);
        if connections.is_empty() {
            self.open.remove(source);
        }
    }
}

/// One open connection. It counts against its address until it has shown a credential, and against
/// that credential's holder from then on. At the limit the source's oldest connection is closed, so
/// that nobody can lock out others who share an address.
pub(crate) struct ConnectionPermit {
    table: Arc<Mutex<ConnectionTable>>,
    id: u64,
    source: Mutex<String>,
    /// Notified when the connection must close to make room.
    pub eviction: Arc<Notify>,
}

impl ConnectionPermit {
    pub fn new(table: &Arc<Mutex<ConnectionTable>>, source: String) -> Self {
        let id = lock(table).next_id();
        let permit =
            Self { table: table.clone(), id, source: Mutex::default(), eviction: Arc::default() };
        permit.count_against(source);
        permit
    }

    /// Moves the connection to another source.
    pub fn count_against(&self, source: String) {
        let mut table = lock(&self.table);
        let previous = std::mem::replace(&mut *lock(&self.source), source.clone());
        table.remove(&previous, self.id);
        let connections = table.open.entry(source).or_default();
        if connections.len() >= MAX_CONNECTIONS_PER_SOURCE
            && let Some((_, oldest)) = connections.pop_first()
        {
            oldest.notify_one();
        }
        connections.insert(self.id, self.eviction.clone());
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        lock(&self.table).remove(&lock(&self.source), self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flood_of_connections_evicts_only_those_of_its_own_source() {
        let table = Arc::default();
        let known = ConnectionPermit::new(&table, "host".to_owned());
        let unknown = ConnectionPermit::new(&table, "host".to_owned());
        known.count_against("ann".to_owned());
        let flood: Vec<_> = (0..MAX_CONNECTIONS_PER_SOURCE)
            .map(|_| ConnectionPermit::new(&table, "host".to_owned()))
            .collect();
        let is_evicted =
            |permit: &ConnectionPermit| permit.eviction.notified().now_or_never().is_some();
        assert_eq!([&known, &unknown, &flood[0]].map(is_evicted), [false, true, false]);
        drop((known, unknown, flood));
        assert!(lock(&table).open.is_empty());
    }
}
