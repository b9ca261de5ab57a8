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

/// A burst may have as many requests as the rate allows in this many seconds.
const BURST_SECONDS: f64 = 10.0;
/// A user's further requests wait behind these, and hold up nobody else's.
const MAX_RUNNING_REQUESTS: usize = 16;
const MAX_WAITING_REQUESTS: usize = 1024;
const MAX_RUNNING_UPLOADS: usize = 16;
const REFUSALS_LOGGED_PER_SECOND: f64 = 20.0;
const MAX_REFUSAL_SOURCES: usize = 65_536;

/// A rate limit. Each event adds one to the level, which drains at the allowed rate.
struct LeakyBucket {
    level: f64,
    drained_at: Instant,
}

impl Default for LeakyBucket {
    fn default() -> Self {
        Self { level: 0.0, drained_at: Instant::now() }
    }
}

impl LeakyBucket {
    /// Counts an event, unless that would go over the limit.
    fn try_add(&mut self, per_second: f64) -> bool {
        let now = Instant::now();
        let drained = (now - self.drained_at).as_secs_f64() * per_second;
        self.drained_at = now;
        self.level = (self.level - drained).max(0.0);
        let has_room = self.level + 1.0 <= per_second * BURST_SECONDS;
        if has_room {
            self.level += 1.0;
        }
        has_room
    }
}

struct UserLimits {
    rate: LeakyBucket,
    running: Arc<Semaphore>,
    running_or_waiting: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
}

impl Default for UserLimits {
    fn default() -> Self {
        Self {
            rate: LeakyBucket::default(),
            running: Semaphore::new(MAX_RUNNING_REQUESTS).into(),
            running_or_waiting: Semaphore::new(MAX_RUNNING_REQUESTS + MAX_WAITING_REQUESTS).into(),
            uploads: Semaphore::new(MAX_RUNNING_UPLOADS).into(),
        }
    }
}

/// Held while one of a user's requests runs.
pub(crate) struct RequestPermit {
    _running: OwnedSemaphorePermit,
    _running_or_waiting: OwnedSemaphorePermit,
}

/// Limits how many of one source's refused requests go into the audit log.
#[derive(Default)]
struct RefusalLimit {
    rate: LeakyBucket,
    /// The number of refusals that were left out since the last one that was logged.
    left_out: u64,
}

/// The limits of every user, and of every source of refused requests.
pub(crate) struct Throttle {
    pub per_second: u32,
    users: Mutex<BTreeMap<UserName, UserLimits>>,
    refusals: Mutex<BTreeMap<String, RefusalLimit>>,
}

impl Throttle {
    pub fn new(per_second: u32) -> Self {
        Self { per_second, users: Mutex::default(), refusals: Mutex::default() }
    }

    fn with_limits<T>(&self, user: &UserName, work: impl FnOnce(&mut UserLimits) -> T) -> T {
        work(lock(&self.users).entry(user.clone()).or_default())
    }

    /// Counts a request against the user's rate. Returns false if it is over that rate.
    pub fn count_request(&self, user: &UserName) -> bool {
        self.with_limits(user, |limits| limits.rate.try_add(self.per_second.into()))
    }

    /// Waits until another of the user's requests may run. Returns `None` if too many wait already.
    pub async fn request_permit(&self, user: &UserName) -> Option<RequestPermit> {
        let running_or_waiting = self.with_limits(user, |limits| limits.running_or_waiting.clone());
        let running_or_waiting = running_or_waiting.try_acquire_owned().ok()?;
        let running = self.with_limits(user, |limits| limits.running.clone());
        let running = running.acquire_owned().await.ok()?;
        Some(RequestPermit { _running: running, _running_or_waiting: running_or_waiting })
    }

    /// Waits until the user may send another large body.
    pub async fn upload_permit(&self, user: &UserName) -> Option<OwnedSemaphorePermit> {
        self.with_limits(user, |limits| limits.uploads.clone()).acquire_owned().await.ok()
    }

    /// Decides whether a refusal goes into the audit log. If it does, this returns how many of the
    /// source's refusals were left out before it.
    pub fn log_refusal(&self, source: String) -> Option<u64> {
        let mut refusals = lock(&self.refusals);
        if refusals.len() >= MAX_REFUSAL_SOURCES {
            refusals.clear();
        }
        let limit = refusals.entry(source).or_default();
        if limit.rate.try_add(REFUSALS_LOGGED_PER_SECOND) {
            Some(std::mem::take(&mut limit.left_out))
        } else {
            limit.left_out += 1;
            None
        }
    }
}
