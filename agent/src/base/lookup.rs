//! Asks a name service that may hang. A thread cannot be stopped, so no second joins one that is stuck.

use std::time::Duration;

use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

#[derive(Default)]
pub(crate) struct Lookup<T> {
    stuck: Option<JoinHandle<T>>,
}

impl<T: Send + 'static> Lookup<T> {
    pub async fn within(
        &mut self,
        deadline: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if self.stuck.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return None;
        }
        let mut thread = spawn_blocking(work);
        let answer = timeout(deadline, &mut thread).await;
        self.stuck = answer.is_err().then_some(thread);
        answer.ok()?.ok()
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
