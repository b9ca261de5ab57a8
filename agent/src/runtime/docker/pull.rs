//! Pulls an image. A pull may take any time, as long as its bytes keep coming.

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
    job::ending::NextTry,
    protocol::agent::Progress,
};
use tokio::time::{Instant, timeout};

use super::{Engine, Error, images::Image};
use crate::failure::Failure;

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Docker's words, in lower case, for a full disk or a registry that is busy or out of reach. With
/// containerd's store, a registry's message comes without its code.
const MAY_PASS: [&str; 19] = [
    "no space left on device",
    "disk quota exceeded",
    "toomanyrequests",
    "too many requests",
    "rate limit",
    "timeout",
    "deadline exceeded",
    "connection refused",
    "connection reset",
    "network is unreachable",
    "no route to host",
    "server misbehaving",
    "temporary failure",
    "unexpected eof",
    ": eof",
    "500 internal server error",
    "502 bad gateway",
    "service unavailable",
    "504 gateway",
];

pub(crate) fn pull_failure(image: &str, error: Error) -> Failure {
    let Error::Refused { message, .. } = error else { return error.into() };
    // The image's own name may hold any of those words.
    let repository = image.split(['@', ':']).next().unwrap_or(image);
    let cause = message.replace(image, "").replace(repository, "").to_lowercase();
    if MAY_PASS.iter().any(|words| cause.contains(words)) {
        Failure::Retry(format!("cannot pull {image}: {message}"), NextTry::Later)
    } else {
        Failure::Image(message)
    }
}

/// With no tag, Docker's API would pull every tag that the image has.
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

#[derive(Default)]
struct Layer {
    downloaded: u64,
    size: u64,
    /// The latest status, and the latest count that has come with each.
    status: String,
    counts: BTreeMap<String, u64>,
}

#[derive(Default)]
struct Layers(BTreeMap<String, Layer>);

impl Layers {
    /// True if the frame shows progress. With containerd's store, a layer that has stalled repeats
    /// its frame ten times a second.
    fn take(&mut self, frame: CreateImageInfo) -> bool {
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

    /// Docker downloads only a few layers at once, for all pulls together.
    fn are_queued(&self) -> bool {
        let has = |status: &str| self.0.values().any(|layer| layer.status == status);
        (has("Waiting") || has("Pulling fs layer")) && !has("Downloading")
    }
}

impl Engine {
    pub async fn pull(
        &self,
        name: &str,
        login: Option<&Secret>,
        stall: Seconds,
        mut show: impl FnMut(Progress),
    ) -> Result<Image, Failure> {
        let failure = |error| pull_failure(name, error);
        let login = login.and_then(|login| credentials(name, login));
        let options = CreateImageOptions { from_image: Some(with_tag(name)), ..Default::default() };
        let client = self.client().map_err(failure)?;
        let mut frames = std::pin::pin!(client.create_image(Some(options), None, login));
        let mut layers = Layers::default();
        let mut moved_at = Instant::now();
        loop {
            show(layers.progress());
            if layers.are_queued() {
                moved_at = moved_at.max(*lock(&self.pulled_at));
            }
            if moved_at.elapsed() >= stall.duration() {
                let detail = format!("cannot pull {name}: the pull stalled for {stall}");
                return Err(Failure::Retry(detail, NextTry::Later));
            }
            let Ok(frame) = timeout(LOOK_EVERY, frames.try_next()).await else { continue };
            let frame = frame.map_err(|error| match self.explain(error) {
                // Docker answers a pull only when the registry has.
                late @ Error::NoAnswer { is_late: true, .. } => {
                    Failure::Retry(format!("cannot pull {name}: {late}"), NextTry::Later)
                }
                other => failure(other),
            });
            let Some(frame) = frame? else { break };
            if layers.take(frame) {
                moved_at = Instant::now();
                *lock(&self.pulled_at) = moved_at;
            }
        }
        let image = self.find_image(name).await.map_err(failure)?;
        image.ok_or_else(|| Failure::Image("the pull ended, and Docker still lacks it".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_registry_that_is_busy_or_down_does_not_fail_the_job() {
        let may_pass = |image: &str, message: &str| {
            let error = Error::Refused { status: 500, message: message.to_owned() };
            matches!(pull_failure(image, error), Failure::Retry(_, NextTry::Later))
        };
        for message in [
            "toomanyrequests: You have reached your pull rate limit",
            "error from registry: You have reached your unauthenticated pull rate limit",
            r#"Get "https://hub.example/v2/": dial tcp 192.0.2.1:443: connect: connection refused"#,
            "dial tcp: lookup hub.example on 127.0.0.53:53: server misbehaving",
        ] {
            assert!(may_pass("app", message), "{message}");
        }
        assert!(!may_pass("app", "manifest unknown"));
        assert!(!may_pass("hub.exmple/app", "dial tcp: lookup hub.exmple: no such host"));
        assert!(!may_pass("lab/timeout:2", "pull access denied for lab/timeout"));
    }

    #[test]
    fn only_new_bytes_or_a_new_step_are_progress() {
        let mut layers = Layers::default();
        let mut take = |status: &str, current: u64| {
            let detail = json!({ "current": current, "total": 9 });
            let frame = json!({ "id": "a", "status": status, "progressDetail": detail });
            (layers.take(serde_json::from_value(frame).unwrap()), layers.are_queued())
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
