//! Long work that should give way to scheduling, on a head with few cores.

use tokio::sync::oneshot;

const NICENESS: i32 = 10;

/// Runs `work` at a low priority. It gets a new thread, because a thread that has lowered its
/// priority may not raise it again.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    let (reply, outcome) = oneshot::channel();
    std::thread::Builder::new().name("background".to_owned()).spawn(move || {
        if let Err(error) = rustix::process::nice(NICENESS) {
            tracing::debug!("background work keeps the usual priority: {error}");
        }
        let _caller_may_be_gone = reply.send(work());
    })?;
    Ok(outcome.await?)
}
