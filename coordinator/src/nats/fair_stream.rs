//! A stream that, when full, drops the messages of whoever has the most.
//!
//! A message's key is `OWNER.SOURCE.NAME.SIZE`, where the name may have dots. So a list of the keys
//! gives everyone's usage, and nothing else has to be stored or kept in step. An earlier release wrote
//! keys of one or two tokens, which name no owner.

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
    sync::Mutex,
    time::Duration,
};

use bytes::Bytes;
use remuda_client::lock;
use remuda_common::base::units;
use tokio::time::Instant;

use super::stream::{Space, Stream};
use crate::util::disk::free_space;

/// What the server stores with each message, besides its key and its payload.
const MESSAGE_OVERHEAD: usize = 64;
/// Sizes are rounded up to a multiple of this, so that similar messages share a key.
const SIZE_STEP: usize = 64;
/// For how long the stream's size is estimated before it is asked for again.
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
/// A stream may grow to this size however full its disk is.
const MIN_CEILING: u64 = 16 << 20;
const OWNED_KEYS: &str = "*.*.*.>";

/// Whom a message counts against. Both parts are single tokens of a key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Account {
    owner: String,
    /// Where the message came from, such as a node.
    source: String,
}

impl Account {
    /// `source` must have no dots. The owner's name may have, so it is written in hexadecimal.
    pub fn new(owner: &str, source: &str) -> Self {
        Self { owner: format!("x{}", hex::encode(owner)), source: source.to_owned() }
    }

    /// The pattern of the keys whose names begin with this token.
    pub fn keys_under(&self, token: &str) -> String {
        format!("{}.{}.{token}.>", self.owner, self.source)
    }
}

/// The parts of a key.
pub(crate) struct Key<'a> {
    account: Account,
    pub name: &'a str,
    size: u64,
}

impl<'a> Key<'a> {
    /// Returns `None` for a key of an earlier release.
    pub fn parse(key: &'a str) -> Option<Self> {
        let (owner, rest) = key.split_once('.')?;
        let (source, rest) = rest.split_once('.')?;
        let (name, size) = rest.rsplit_once('.')?;
        let account = Account { owner: owner.to_owned(), source: source.to_owned() };
        Some(Self { account, name, size: size.parse().ok()? })
    }
}

/// A message that an earlier release wrote, and whom it counts against.
pub(crate) struct OldMessage {
    pub account: Account,
    pub sequence: u64,
    pub size: u64,
}

/// What one owner has from one source.
#[derive(Default)]
struct Holding {
    bytes: u64,
    /// The sequence and the size of each message of an earlier release, oldest first.
    old: VecDeque<(u64, u64)>,
}

/// The holdings of each owner, by their sources.
#[derive(Default)]
struct Ledger(BTreeMap<String, BTreeMap<String, Holding>>);

/// Whose oldest message goes next.
#[derive(Debug, PartialEq, Eq)]
struct Victim {
    owner: String,
    /// Set if the message must come from this source.
    source: Option<String>,
}

fn total(holdings: &BTreeMap<String, Holding>) -> u64 {
    holdings.values().map(|holding| holding.bytes).sum()
}

impl Ledger {
    fn holding(&mut self, account: &Account) -> &mut Holding {
        self.0.entry(account.owner.clone()).or_default().entry(account.source.clone()).or_default()
    }

    fn subtract(&mut self, account: &Account, size: u64) {
        let holding = self.holding(account);
        holding.bytes = holding.bytes.saturating_sub(size);
    }

    /// The owner that has the most. If one source has sent most of that, its messages go first. So a
    /// source that floods the stream in an owner's name pushes out its own messages.
    fn victim(&self) -> Option<Victim> {
        let (owner, holdings) = self.0.iter().max_by_key(|(_, holdings)| total(holdings))?;
        let half = total(holdings) / 2;
        let source = holdings.iter().find(|(_, holding)| holding.bytes > half);
        Some(Victim { owner: owner.clone(), source: source.map(|(source, _)| source.clone()) })
    }

    /// Removes the victim's oldest message of an earlier release, and returns its sequence and size.
    fn take_old(&mut self, victim: &Victim) -> Option<(u64, u64)> {
        let holdings = self.0.get_mut(&victim.owner)?.iter_mut();
        let (_, holding) = holdings
            .filter(|(source, _)| victim.source.as_ref().is_none_or(|only| only == *source))
            .filter(|(_, holding)| !holding.old.is_empty())
            .min_by_key(|(_, holding)| holding.old.front().copied())?;
        let (sequence, size) = holding.old.pop_front()?;
        holding.bytes = holding.bytes.saturating_sub(size);
        Some((sequence, size))
    }

    /// Forgets a victim that has turned out to have nothing.
    fn forget(&mut self, victim: &Victim) {
        match (&victim.source, self.0.get_mut(&victim.owner)) {
            (Some(source), Some(holdings)) => drop(holdings.remove(source)),
            _ => drop(self.0.remove(&victim.owner)),
        }
    }
}

/// What is known of the stream's contents.
#[derive(Default)]
struct Books {
    /// The stream's size when it was last asked for, with the changes since.
    space: Option<(Space, Instant)>,
    /// `None` until the stream has been full. Until then nobody needs to know who has what.
    ledger: Option<Ledger>,
    /// While the disk is short of space: the stream's size when that began.
    ceiling: Option<u64>,
}

/// Free space that a stream must leave on its disk, which also holds the journal.
pub(crate) struct DiskReserve {
    pub directory: PathBuf,
    pub size: units::Bytes,
}

/// A stream, and who has how much of it.
pub(crate) struct FairStream {
    pub stream: Stream,
    disk_reserve: Option<DiskReserve>,
    books: tokio::sync::Mutex<Books>,
    /// The sequences that have been evicted and not yet taken. `None` if nobody takes them.
    evicted: Mutex<Option<Vec<u64>>>,
}

impl FairStream {
    fn new(stream: Stream) -> Self {
        Self { stream, disk_reserve: None, books: Default::default(), evicted: Mutex::default() }
    }

    /// A stream that counts as full while its disk has less than the reserve free.
    pub fn keeping_free(stream: Stream, reserve: DiskReserve) -> Self {
        Self { disk_reserve: Some(reserve), ..Self::new(stream) }
    }

    /// A stream whose user calls [`Self::take_evicted`].
    pub fn noting_evictions(stream: Stream) -> Self {
        Self { evicted: Mutex::new(Some(Vec::new())), ..Self::new(stream) }
    }

    /// Appends a message, after making room for it, and returns its key.
    ///
    /// `old_messages` lists the messages of an earlier release that may be evicted. It is awaited only
    /// the first time that the stream is full.
    pub async fn add(
        &self,
        account: &Account,
        name: &str,
        payload: Bytes,
        old_messages: impl Future<Output = anyhow::Result<Vec<OldMessage>>> + Send,
    ) -> anyhow::Result<String> {
        self.stream.bus.require_connection()?;
        let key = format!("{}.{}.{name}", account.owner, account.source);
        let size = (MESSAGE_OVERHEAD + key.len() + payload.len()).next_multiple_of(SIZE_STEP);
        self.reserve(account, size as u64, old_messages).await?;
        let key = format!("{key}.{size}");
        self.stream.add(&key, payload).await?;
        Ok(key)
    }

    /// Deletes the message with this key, if it is still there.
    pub async fn remove(&self, key: &str) -> anyhow::Result<()> {
        let Some(message) = self.stream.last_message_of(key).await? else { return Ok(()) };
        self.stream.remove(message.sequence).await?;
        let books = &mut *self.books.lock().await;
        let Some(Key { account, size, .. }) = Key::parse(key) else { return Ok(()) };
        if let Some((space, _)) = &mut books.space {
            space.used = space.used.saturating_sub(size);
        }
        if let Some(ledger) = &mut books.ledger {
            ledger.subtract(&account, size);
        }
        Ok(())
    }

    /// Evicts until `size` more bytes fit, and counts them against the account.
    async fn reserve(
        &self,
        account: &Account,
        size: u64,
        old_messages: impl Future<Output = anyhow::Result<Vec<OldMessage>>> + Send,
    ) -> anyhow::Result<()> {
        let books = &mut *self.books.lock().await;
        let (mut space, measured_at) = match books.space.take() {
            Some((space, at)) if at.elapsed() < MEASURE_INTERVAL => (space, at),
            estimate => {
                (self.measure(books, estimate.map(|(space, _)| space)).await?, Instant::now())
            }
        };
        // The margin is for writes in flight. At the limit itself, the server drops anyone's oldest.
        let capacity = (space.limit - space.limit / 16).min(books.ceiling.unwrap_or(u64::MAX));
        space.used += size;
        if space.used > capacity && books.ledger.is_none() {
            books.ledger = Some(self.count(old_messages.await?).await?);
        }
        if let Some(ledger) = &mut books.ledger {
            while space.used > capacity
                && let Some(victim) = ledger.victim()
            {
                space.used = space.used.saturating_sub(self.evict(ledger, &victim).await?);
            }
            ledger.holding(account).bytes += size;
        }
        books.space = Some((space, measured_at));
        Ok(())
    }

    /// Asks for the stream's size, and sets or lifts its ceiling.
    async fn measure(&self, books: &mut Books, estimate: Option<Space>) -> anyhow::Result<Space> {
        // During an election the size may be unknown, while the stream can still be written.
        let space = self.stream.space().await.or_else(|error| estimate.ok_or(error))?;
        if let Some(reserve) = &self.disk_reserve
            && free_space(&reserve.directory).await? < reserve.size
        {
            books.ceiling.get_or_insert(space.used.max(MIN_CEILING));
        } else {
            books.ceiling = None;
        }
        Ok(space)
    }

    async fn count(&self, old_messages: Vec<OldMessage>) -> anyhow::Result<Ledger> {
        let mut ledger = Ledger::default();
        for OldMessage { account, sequence, size } in old_messages {
            let holding = ledger.holding(&account);
            holding.bytes += size;
            holding.old.push_back((sequence, size));
        }
        let add = |key: &str, count: usize| {
            if let Some(Key { account, size, .. }) = Key::parse(key) {
                ledger.holding(&account).bytes += size * count as u64;
            }
        };
        self.stream.list_keys(OWNED_KEYS, add).await?;
        Ok(ledger)
    }

    /// Deletes the victim's oldest message, and returns the bytes that this has freed.
    async fn evict(&self, ledger: &mut Ledger, victim: &Victim) -> anyhow::Result<u64> {
        if let Some((sequence, size)) = ledger.take_old(victim) {
            self.stream.remove(sequence).await?;
            return Ok(size);
        }
        let pattern = format!("{}.{}.*.>", victim.owner, victim.source.as_deref().unwrap_or("*"));
        let oldest = self.stream.next_matching(&pattern, 1).await?;
        let Some((oldest, key)) =
            oldest.as_ref().and_then(|oldest| Some((oldest, Key::parse(&oldest.key)?)))
        else {
            ledger.forget(victim);
            return Ok(0);
        };
        self.stream.remove(oldest.sequence).await?;
        ledger.subtract(&key.account, key.size);
        if let Some(evicted) = lock(&self.evicted).as_mut() {
            evicted.push(oldest.sequence);
        }
        Ok(key.size)
    }

    /// The sequences that have been evicted since the previous call.
    pub fn take_evicted(&self) -> Vec<u64> {
        lock(&self.evicted).as_mut().map(std::mem::take).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heaviest_owner_loses_first_and_from_a_source_that_has_sent_most() {
        let mut ledger = Ledger::default();
        for (owner, source, bytes) in [("ann", "a", 50), ("bo.b", "a", 30), ("bo.b", "b", 30)] {
            ledger.holding(&Account::new(owner, source)).bytes += bytes;
        }
        let flooded = Account::new("bo.b", "c");
        let owner = flooded.owner.clone();
        assert_eq!(ledger.victim(), Some(Victim { owner: owner.clone(), source: None }));
        ledger.holding(&flooded).bytes += 70;
        assert_eq!(ledger.victim(), Some(Victim { owner, source: Some("c".to_owned()) }));
    }

    #[test]
    fn only_a_key_of_this_release_has_an_account() {
        let key = Key::parse("x61.gpu07.1-0-1.0-9-5-6.128").unwrap();
        assert_eq!(
            (key.account, key.name, key.size),
            (Account::new("a", "gpu07"), "1-0-1.0-9-5-6", 128)
        );
        assert!(Key::parse("1-0-1.7").is_none() && Key::parse("all").is_none());
    }
}
