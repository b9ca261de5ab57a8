//! Tells the coordinator of each step in the staging of a job that is traced.

use std::time::Duration;

use remuda_client::{Client, routes};
use remuda_common::protocol::agent::ApiEndpoint;

const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Trace(Option<ApiEndpoint>);

impl Trace {
    pub fn new(link: &ApiEndpoint, is_on: bool) -> Self {
        Self(is_on.then(|| link.clone()))
    }

    /// A line that does not get through is no reason to stop a job.
    pub async fn say(&self, step: String) {
        let Some(link) = self.0.clone() else { return };
        let send = async {
            let client = crate::off_thread(|| Client::new(link)).await?;
            anyhow::Ok(client.send(routes::agent::add_trace_line(&step).timeout(TIMEOUT)).await?)
        };
        if let Err(error) = send.await {
            tracing::debug!("a line of a trace is lost: {error}");
        }
    }
}
