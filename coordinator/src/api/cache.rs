//! A cache of costly answers that callers share. A stale answer is served while it is refreshed in
//! the background. However many entries there are, refreshing takes a small, fixed share of the
//! coordinator's time.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use remuda_client::lock;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep},
};

use crate::api::ApiError;

type Answer<T> = Result<T, ApiError>;

/// An answer that is older than this is refreshed when it is next asked for.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// An entry that nobody has asked for in this time is too old to show, and is dropped.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);
/// After a refresh, the cache pauses this many times as long as the refresh took.
const PAUSE_FACTOR: u32 = 50;
const MAX_PAUSE: Duration = Duration::from_secs(60);
const MAX_ENTRIES: usize = 256;

type Slot<T> = Arc<OnceCell<Answer<Arc<T>>>>;

struct CacheEntry<T> {
    slot: Slot<T>,
    made_at: Instant,
    asked_at: Instant,
    is_refreshing: bool,
}

struct Inner<K, T> {
    entries: Mutex<BTreeMap<K, CacheEntry<T>>>,
    /// Held through each refresh and the pause after it.
    refresh_lock: tokio::sync::Mutex<()>,
}

/// Answers by key. Errors are cached too, but only briefly.
pub struct Cache<K, T>(Arc<Inner<K, T>>);

impl<K, T> Default for Cache<K, T> {
    fn default() -> Self {
        Self(Arc::new(Inner {
            entries: Mutex::new(BTreeMap::new()),
            refresh_lock: Default::default(),
        }))
    }
}

impl<K, T> Inner<K, T> {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<K, CacheEntry<T>>> {
        lock(&self.entries)
    }
}

impl<K: Ord + Clone + Send + Sync + 'static, T: Send + Sync + 'static> Cache<K, T> {
    /// Returns the cached answer. It waits for `make` only if there is none.
    pub async fn get(
        &self,
        key: K,
        make: impl Future<Output = Answer<T>> + Send + 'static,
    ) -> Answer<Arc<T>> {
        let slot = self.slot(&key);
        match slot.get() {
            Some(kept) => {
                self.refresh(key, make);
                kept.clone()
            }
            None => slot.get_or_init(async || make.await.map(Arc::new)).await.clone(),
        }
    }

    /// Returns the cached answer, if there is one, and has `make` run in the background if need be.
    pub fn peek(
        &self,
        key: K,
        make: impl Future<Output = Answer<T>> + Send + 'static,
    ) -> Option<Answer<Arc<T>>> {
        let kept = self.slot(&key).get().cloned();
        self.refresh(key, make);
        kept
    }

    /// Drops every answer. Call it after a change that the user who made it expects to see.
    pub fn clear(&self) {
        self.0.entries().clear();
    }

    fn slot(&self, key: &K) -> Slot<T> {
        let mut entries = self.0.entries();
        let now = Instant::now();
        entries.retain(|_, entry| {
            let has_failed = matches!(entry.slot.get(), Some(Err(_)));
            now - entry.asked_at < FORGOTTEN_AFTER
                && !(has_failed && now - entry.made_at > FRESH_FOR)
        });
        if entries.len() >= MAX_ENTRIES && !entries.contains_key(key) {
            entries.pop_first();
        }
        let new = || CacheEntry {
            slot: Slot::default(),
            made_at: now,
            asked_at: now,
            is_refreshing: false,
        };
        let entry = entries.entry(key.clone()).or_insert_with(new);
        entry.asked_at = now;
        entry.slot.clone()
    }

    fn refresh(&self, key: K, make: impl Future<Output = Answer<T>> + Send + 'static) {
        let mut entries = self.0.entries();
        // Each refresh that is queued holds a reference, so this bounds their number.
        if Arc::strong_count(&self.0) > MAX_ENTRIES {
            return;
        }
        let Some(entry) = entries.get_mut(&key) else { return };
        if entry.is_refreshing || (entry.slot.initialized() && entry.made_at.elapsed() < FRESH_FOR)
        {
            return;
        }
        entry.is_refreshing = true;
        let inner = self.0.clone();
        let old = Arc::downgrade(&entry.slot);
        tokio::spawn(async move {
            let _refreshing = inner.refresh_lock.lock().await;
            if old.strong_count() == 0 {
                return;
            }
            let began = Instant::now();
            let slot = Arc::new(OnceCell::from(make.await.map(Arc::new)));
            // An entry that was cleared meanwhile must not get an answer from before that.
            if let Some(entry) = inner.entries().get_mut(&key)
                && Arc::as_ptr(&entry.slot) == old.as_ptr()
            {
                *entry =
                    CacheEntry { slot, made_at: Instant::now(), is_refreshing: false, ..*entry };
            }
            sleep((began.elapsed() * PAUSE_FACTOR).min(MAX_PAUSE)).await;
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn many_pages_share_few_refreshes_and_a_forgotten_answer_is_never_shown() {
        let cache = Cache::default();
        let made = Arc::new(AtomicU32::new(0));
        let make = || {
            let made = made.clone();
            async move {
                sleep(Duration::from_millis(200)).await;
                Ok(made.fetch_add(1, Ordering::Relaxed) + 1)
            }
        };
        for _ in 0..100 {
            for key in 0..50 {
                cache.peek(key, make());
            }
            sleep(Duration::from_secs(1)).await;
        }
        assert_eq!(made.load(Ordering::Relaxed), 10, "a fiftieth of 100 s, at 0.2 s each");
        assert_eq!(*cache.get(0, make()).await.unwrap(), 1);

        sleep(FORGOTTEN_AFTER).await;
        let before = made.load(Ordering::Relaxed);
        assert!(*cache.get(0, make()).await.unwrap() > before);
    }
}
