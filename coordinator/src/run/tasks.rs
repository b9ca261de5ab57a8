//! A set of tasks that are meant to run for ever, and so ends with its first failure.

use tokio::task::JoinSet;

use crate::error::RunError;

/// Dropping the set aborts its tasks.
#[derive(Default)]
pub(super) struct Tasks(JoinSet<Result<(), RunError>>);

impl Tasks {
    pub fn spawn<E: Into<RunError>>(
        &mut self,
        task: impl Future<Output = Result<(), E>> + Send + 'static,
    ) {
        self.0.spawn(async { task.await.map_err(Into::into) });
    }

    /// Waits until a task ends, and returns why.
    pub async fn first_failure(&mut self) -> RunError {
        match self.0.join_next().await {
            Some(Ok(Err(error))) => error,
            Some(Err(panic)) => panic.into(),
            // A task ends with no error only when its subscription has been closed.
            Some(Ok(Ok(()))) | None => anyhow::anyhow!("the connection to NATS was closed").into(),
        }
    }
}
