//! Calls to a name service that may hang.

use std::time::Duration;

use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

/// Runs lookups one at a time. A thread cannot be stopped, so no new one starts while the last is stuck.
#[derive(Default)]
pub struct Lookup<T> {
    stuck: Option<JoinHandle<T>>,
}

impl<T: Send + 'static> Lookup<T> {
    /// Returns `None` if the work takes too long, or if an earlier lookup is still stuck.
    pub async fn within(
        &mut self,
        duration: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if self.stuck.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return None;
        }
        self.stuck = None;
        let mut thread = spawn_blocking(work);
        match timeout(duration, &mut thread).await {
            Ok(joined) => joined.ok(),
            Err(_elapsed) => {
                self.stuck = Some(thread);
                None
            }
        }
    }
}

#[cfg(test)]
#[tokio::test]
async fn no_second_thread_starts_while_one_is_stuck() {
    let mut lookup = Lookup::default();
    let (_release, hung) = std::sync::mpsc::channel::<()>();
    assert_eq!(lookup.within(Duration::ZERO, move || hung.recv().is_ok()).await, None);
    assert_eq!(lookup.within(Duration::from_secs(60), || true).await, None);
}
