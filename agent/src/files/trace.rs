//! Reports each step in the start of a traced job to the coordinator.

use std::time::Duration;

use remuda_client::{Client, routes};
use remuda_common::protocol::agent::ApiEndpoint;

use crate::base::off_thread;

const TIMEOUT: Duration = Duration::from_secs(2);

/// One attempt's trace. It does nothing unless the job is traced.
pub struct Trace(Option<ApiEndpoint>);

impl Trace {
    pub fn new(coordinator: &ApiEndpoint, is_on: bool) -> Self {
        Self(is_on.then(|| coordinator.clone()))
    }

    /// A line that does not get through is dropped, since that is no reason to stop a job.
    pub async fn record(&self, step: String) {
        let Some(coordinator) = self.0.clone() else { return };
        let send = async {
            let client = off_thread(|| Client::new(coordinator)).await?;
            anyhow::Ok(client.send(routes::agent::add_trace_line(&step).timeout(TIMEOUT)).await?)
        };
        if let Err(error) = send.await {
            tracing::debug!("a line of a trace is lost: {error}");
        }
    }
}
