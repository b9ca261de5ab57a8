//! Keeps one caller's flood from holding up the others.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use remuda_client::lock;
use remuda_common::base::ids::UserName;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

const BURST_SECONDS: f64 = 10.0;
/// The rest of a user's requests wait behind these, and not before anyone else's.
const REQUESTS_AT_ONCE: usize = 16;
const UPLOADS_AT_ONCE: usize = 16;
const REQUESTS_WAITING: usize = 1024;
const REFUSALS_LOGGED_PER_SECOND: f64 = 20.0;
const MAX_SOURCES: usize = 65_536;

struct Bucket {
    spent: f64,
    at: Instant,
}

impl Default for Bucket {
    fn default() -> Self {
        Self { spent: 0.0, at: Instant::now() }
    }
}

impl Bucket {
    fn take(&mut self, per_second: f64) -> bool {
        let then = std::mem::replace(&mut self.at, Instant::now());
        self.spent = (self.spent - (self.at - then).as_secs_f64() * per_second).max(0.0);
        let has_room = self.spent + 1.0 <= per_second * BURST_SECONDS;
        self.spent += f64::from(has_room);
        has_room
    }
}

struct Allowance {
    bucket: Bucket,
    requests: Arc<Semaphore>,
    /// For those that have a turn, and those that wait for one.
    places: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
}

pub(crate) struct Throttle {
    pub per_second: u32,
    users: Mutex<BTreeMap<UserName, Allowance>>,
    /// Each with how many of its refusals have been left out of the audit log.
    refusals: Mutex<BTreeMap<String, (Bucket, u64)>>,
}

impl Throttle {
    pub fn new(per_second: u32) -> Self {
        Self { per_second, users: Mutex::default(), refusals: Mutex::default() }
    }

    fn of<T>(&self, user: &UserName, work: impl FnOnce(&mut Allowance) -> T) -> T {
        work(lock(&self.users).entry(user.clone()).or_insert_with(|| Allowance {
            bucket: Bucket::default(),
            requests: Semaphore::new(REQUESTS_AT_ONCE).into(),
            places: Semaphore::new(REQUESTS_AT_ONCE + REQUESTS_WAITING).into(),
            uploads: Semaphore::new(UPLOADS_AT_ONCE).into(),
        }))
    }

    pub fn is_within_rate(&self, user: &UserName) -> bool {
        self.of(user, |own| own.bucket.take(self.per_second.into()))
    }

    /// None if too many wait already.
    pub async fn request_turn(&self, user: &UserName) -> Option<[OwnedSemaphorePermit; 2]> {
        let (places, requests) = self.of(user, |own| (own.places.clone(), own.requests.clone()));
        Some([places.try_acquire_owned().ok()?, requests.acquire_owned().await.ok()?])
    }

    pub async fn upload_turn(&self, user: &UserName) -> Option<OwnedSemaphorePermit> {
        self.of(user, |own| own.uploads.clone()).acquire_owned().await.ok()
    }

    /// None if this one is to be left out too, and else how many have been since the last.
    pub fn log_refusal(&self, source: String) -> Option<u64> {
        let mut all = lock(&self.refusals);
        if all.len() >= MAX_SOURCES {
            all.clear();
        }
        let (bucket, left_out) = all.entry(source).or_default();
        *left_out += 1;
        bucket.take(REFUSALS_LOGGED_PER_SECOND).then(|| std::mem::take(left_out) - 1)
    }
}
