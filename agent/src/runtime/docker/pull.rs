//! Pulls an image. A pull may take any time, as long as it makes progress.

use std::{collections::BTreeMap, time::Duration};

use bollard::{
    auth::DockerCredentials, models::CreateImageInfo, query_parameters::CreateImageOptions,
};
use futures_util::TryStreamExt;
use remuda_client::lock;
use remuda_common::{
    base::{
        secrets::{self, Secret},
        units::{Bytes, Seconds},
    },
    protocol::agent::Progress,
};
use tokio::time::{Instant, timeout};

use super::{Docker, error::Error};
use crate::runtime::{OnProgress, RuntimeError};

const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Adds `:latest` to a name with no tag. Otherwise Docker's API would pull every tag of the image.
fn with_tag(name: &str) -> String {
    let tagged = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    if tagged { name.to_owned() } else { format!("{name}:latest") }
}

fn credentials(image: &str, login: &Secret) -> Option<DockerCredentials> {
    let (user, password) = login.0.split_once(':')?;
    Some(DockerCredentials {
        username: Some(user.to_owned()),
        password: Some(password.to_owned()),
        serveraddress: Some(secrets::registry_of(image).to_owned()),
        ..Default::default()
    })
}

/// The progress of one layer of an image.
#[derive(Default)]
struct Layer {
    downloaded: u64,
    size: u64,
    /// The latest status, such as `Extracting`.
    status: String,
    /// The latest byte count that has come with each status.
    counts: BTreeMap<String, u64>,
}

/// The layers of one pull, by id.
#[derive(Default)]
struct Layers(BTreeMap<String, Layer>);

impl Layers {
    /// Takes in one frame of Docker's answer, and returns whether it shows progress. With containerd's
    /// store, a layer that has stalled repeats its frame ten times a second.
    fn update(&mut self, frame: CreateImageInfo) -> bool {
        let layer = self.0.entry(frame.id.unwrap_or_default()).or_default();
        let detail = frame.progress_detail.unwrap_or_default();
        let bytes = |count: Option<i64>| count.unwrap_or(0).clamp(0, 1 << 48).unsigned_abs();
        let count = bytes(detail.current);
        layer.status = frame.status.unwrap_or_default();
        match layer.status.as_str() {
            "Downloading" => {
                let has_moved = count != layer.downloaded;
                layer.downloaded = count;
                layer.size = bytes(detail.total);
                return has_moved;
            }
            "Download complete" => layer.downloaded = layer.size,
            _ => {}
        }
        let before = layer.counts.insert(layer.status.clone(), count);
        before != Some(count)
    }

    fn progress(&self) -> Progress {
        let done = self.0.values().map(|layer| Bytes(layer.downloaded)).sum();
        let total = self.0.values().map(|layer| Bytes(layer.size)).sum();
        Progress::Pulling { done, total }
    }

    /// Whether the pull waits for others. Docker downloads only a few layers at once, over all pulls.
    fn are_queued(&self) -> bool {
        let has = |status: &str| self.0.values().any(|layer| layer.status == status);
        (has("Waiting") || has("Pulling fs layer")) && !has("Downloading")
    }
}

impl Docker {
    pub(super) async fn pull(
        &self,
        name: &str,
        login: Option<&Secret>,
        stall_timeout: Seconds,
        on_progress: OnProgress<'_>,
    ) -> Result<(), RuntimeError> {
        let interrupted =
            |cause: String| RuntimeError::PullInterrupted(format!("cannot pull {name}: {cause}"));
        let login = login.and_then(|login| credentials(name, login));
        let options = CreateImageOptions { from_image: Some(with_tag(name)), ..Default::default() };
        let mut frames = std::pin::pin!(self.client()?.create_image(Some(options), None, login));
        let mut layers = Layers::default();
        let mut last_progress = Instant::now();
        loop {
            on_progress(layers.progress());
            if layers.are_queued() {
                last_progress = last_progress.max(*lock(&self.last_pull_progress));
            }
            if last_progress.elapsed() >= stall_timeout.duration() {
                return Err(interrupted(format!("the pull stalled for {stall_timeout}")));
            }
            let Ok(frame) = timeout(STALL_CHECK_INTERVAL, frames.try_next()).await else {
                continue;
            };
            let frame = match self.checked(frame) {
                Ok(Some(frame)) => frame,
                Ok(None) => return Ok(()),
                // Docker answers a pull only once the registry has, so the node is not to blame.
                Err(error @ Error::TimedOut { .. }) => return Err(interrupted(error.to_string())),
                Err(error) => return Err(error.classify_pull(name)),
            };
            if layers.update(frame) {
                last_progress = Instant::now();
                *lock(&self.last_pull_progress) = last_progress;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_new_bytes_or_a_new_step_are_progress() {
        let mut layers = Layers::default();
        let mut take = |status: &str, current: u64| {
            let detail = json!({ "current": current, "total": 9 });
            let frame = json!({ "id": "a", "status": status, "progressDetail": detail });
            (layers.update(serde_json::from_value(frame).unwrap()), layers.are_queued())
        };
        assert_eq!(take("Waiting", 0), (true, true));
        assert_eq!(take("Downloading", 1), (true, false));
        assert_eq!(take("Downloading", 1), (false, false));
        assert_eq!(take("Downloading", 2), (true, false));
        assert_eq!(take("Extracting", 1), (true, false));
        assert_eq!(take("Extracting", 1), (false, false));
    }

    #[test]
    fn a_registry_port_is_not_a_tag() {
        assert_eq!(with_tag("host:5000/team/app"), "host:5000/team/app:latest");
        assert_eq!(with_tag("app:1"), "app:1");
        assert_eq!(with_tag("app@sha256:00"), "app@sha256:00");
    }
}
