//! Small tools that every other module may use: the clock, backoff, blocking work, and shell commands.

pub mod backoff;
pub mod lookup;
pub mod mount_table;
pub mod shell;

use std::{
    ops::Sub,
    sync::Arc,
    time::{Duration, SystemTime},
};

use remuda_common::base::{
    time::Timestamp,
    units::{Bytes, Cpus},
};
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

/// The time by the node's clock.
pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Runs blocking work on a thread, away from the async runtime.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) => match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_runtime_is_stopping) => std::future::pending().await,
        },
    }
}

/// Stores a value, and wakes the receivers only if it differs from the last. Returns whether it did.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) -> bool {
    sender.send_if_modified(|current| {
        let has_changed = *current != value;
        *current = value;
        has_changed
    })
}

/// Asks one periodic task to do its next round at once. A request is kept until that task waits.
#[derive(Clone, Default)]
pub struct Trigger(Arc<Notify>);

impl Trigger {
    pub fn fire(&self) {
        self.0.notify_one();
    }

    pub async fn fired(&self) {
        self.0.notified().await;
    }

    /// Waits for a request for at most this long, and returns whether one came.
    pub async fn fired_within(&self, duration: Duration) -> bool {
        timeout(duration, self.fired()).await.is_ok()
    }
}

/// An amount of CPUs and of memory. Subtraction stops at zero.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    pub cpus: Cpus,
    pub memory: Bytes,
}

impl Sub for Capacity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { cpus: self.cpus - other.cpus, memory: self.memory - other.memory }
    }
}
