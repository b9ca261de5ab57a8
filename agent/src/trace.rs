//! Tells the coordinator of each step in the staging of a job that is traced.

use std::time::Duration;

use remuda_bundles::Remote;
use remuda_common::protocol::agent::ApiEndpoint;
use reqwest::Method;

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
            let remote = crate::off_thread(|| Remote::new(link, Duration::ZERO)).await?;
            remote
                .call(|| remote.request(Method::POST, "agent/trace").json(&step).timeout(TIMEOUT))
                .await
        };
        if let Err(error) = send.await {
            tracing::debug!("a line of a trace is lost: {error}");
        }
    }
}
