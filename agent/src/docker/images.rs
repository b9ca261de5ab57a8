//! Gets an image onto the node: by pulling, or by making the one for jobs that name none.

use std::{collections::BTreeMap, fs, io, path::Path};

use bollard::{
    auth::DockerCredentials,
    models::ImageConfig,
    query_parameters::{
        CreateImageOptions, ListContainersOptions, ListImagesOptions, RemoveImageOptions,
    },
};
use futures_util::TryStreamExt;
use remuda_common::{
    control::Progress,
    folders::SYSTEM,
    secrets::{self, Secret},
    units::{Bytes, Span},
};
use tokio::{sync::Mutex, time::timeout};

use super::{Engine, Error, if_found};
use crate::failure::Failure;

pub(crate) struct Image {
    pub name: String,
    /// Empty for the node image.
    pub id: String,
    pub config: ImageConfig,
}

/// A full disk, or a registry that is busy. Another node, or a later try, may do better.
const NOT_OF_THE_IMAGE: [&str; 8] = [
    "no space left on device",
    "disk quota exceeded",
    "toomanyrequests",
    "TLS handshake timeout",
    "connection reset",
    "502 Bad Gateway",
    "503 Service Unavailable",
    "504 Gateway",
];

pub(crate) fn pull_failure(error: Error) -> Failure {
    match error {
        Error::Refused { message, .. }
            if !NOT_OF_THE_IMAGE.iter().any(|words| message.contains(words)) =>
        {
            Failure::Image(message)
        }
        other => other.into(),
    }
}

/// With no tag, Docker's API would pull every tag that the image has.
fn with_tag(name: &str) -> String {
    let tagged = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    if tagged { name.to_owned() } else { format!("{name}:latest") }
}

impl Engine {
    pub async fn find_image(&self, name: &str) -> Result<Option<Image>, Error> {
        let found = self.client()?.inspect_image(name).await;
        let found = if_found(found.map_err(|error| self.explain(error)))?;
        Ok(found.map(|i| Image {
            name: name.to_owned(),
            id: i.id.unwrap_or_default(),
            config: i.config.unwrap_or_default(),
        }))
    }

    /// Takes these names from it and, unless it has others, removes it. False while a container has it.
    pub async fn remove_image(&self, id: &str, names: &str) -> Result<bool, Error> {
        let (client, explain) = (self.client()?, |error| self.explain(error));
        let Some(image) = if_found(client.inspect_image(id).await.map_err(explain))? else {
            return Ok(true);
        };
        let filters = Some([("ancestor".to_owned(), vec![id.to_owned()])].into());
        let users = client
            .list_containers(Some(ListContainersOptions {
                all: true,
                filters,
                ..Default::default()
            }))
            .await;
        if !users.map_err(explain)?.is_empty() {
            return Ok(false);
        }
        let mut doomed =
            Vec::from_iter(image.repo_tags.unwrap_or_default().is_empty().then_some(id));
        for name in names.lines() {
            doomed
                .extend(self.find_image(name).await?.filter(|named| named.id == id).map(|_| name));
        }
        for name in doomed {
            if_found(
                client.remove_image(name, None::<RemoveImageOptions>, None).await.map_err(explain),
            )?;
        }
        Ok(true)
    }

    /// Each tag and digest, of the newest image first.
    pub async fn image_names(&self) -> Result<Vec<String>, Error> {
        let listed = self.client()?.list_images(None::<ListImagesOptions>).await;
        let images = listed.map_err(|error| self.explain(error))?;
        Ok(images
            .into_iter()
            .flat_map(|image| [image.repo_tags, image.repo_digests].concat())
            .collect())
    }

    /// A pull may take any time, as long as it keeps moving.
    pub async fn pull(
        &self,
        name: &str,
        login: Option<&Secret>,
        stall: Span,
        mut show: impl FnMut(Progress),
    ) -> Result<Image, Failure> {
        let login = login.and_then(|login| login.0.split_once(':')).map(|(user, password)| {
            DockerCredentials {
                username: Some(user.to_owned()),
                password: Some(password.to_owned()),
                serveraddress: Some(secrets::registry_of(name).to_owned()),
                ..Default::default()
            }
        });
        let options = CreateImageOptions { from_image: Some(with_tag(name)), ..Default::default() };
        let client = self.client().map_err(pull_failure)?;
        let mut frames = std::pin::pin!(client.create_image(Some(options), None, login));
        let mut layers: BTreeMap<String, (u64, u64)> = BTreeMap::new();
        loop {
            let (done, total) = layers.values().fold((0, 0), |all, l| (all.0 + l.0, all.1 + l.1));
            show(Progress::Pulling { done: Bytes(done), total: Bytes(total) });
            let frame = timeout(stall.duration(), frames.try_next()).await;
            let frame =
                frame.map_err(|_| Failure::TimedOut(format!("the pull stalled for {stall}")))?;
            let Some(frame) = frame.map_err(|error| pull_failure(self.explain(error)))? else {
                break;
            };
            let layer = layers.entry(frame.id.unwrap_or_default()).or_default();
            let bytes = |count: Option<i64>| count.unwrap_or(0).clamp(0, 1 << 48).unsigned_abs();
            match (frame.status.as_deref(), frame.progress_detail) {
                (Some("Downloading"), Some(detail)) => {
                    *layer = (bytes(detail.current), bytes(detail.total));
                }
                (Some("Download complete"), _) => layer.0 = layer.1,
                _ => {}
            }
        }
        let image = self.find_image(name).await.map_err(pull_failure)?;
        image.ok_or_else(|| Failure::Image("the pull ended, and Docker still lacks it".to_owned()))
    }

    /// A nearly empty image, over which the node's own folders are mounted.
    pub async fn node_image(&self) -> Result<Image, Failure> {
        static IMPORTING: Mutex<()> = Mutex::const_new(());
        let fault = <Failure as From<Error>>::from;
        let archive = crate::off_thread(node_archive).await?;
        let name = format!("remuda-node:{:08x}", crc32fast::hash(&archive));
        let _alone = IMPORTING.lock().await;
        if let Some(image) = self.find_image(&name).await.map_err(fault)? {
            return Ok(image);
        }
        let (from_src, repo) = (Some("-".to_owned()), Some(name.clone()));
        let options = CreateImageOptions { from_src, repo, ..Default::default() };
        let body = Some(bollard::body_full(archive.into()));
        let frames = self.client().map_err(fault)?.create_image(Some(options), body, None);
        frames.try_collect::<Vec<_>>().await.map_err(|error| fault(self.explain(error)))?;
        Ok(Image { name, id: String::new(), config: ImageConfig::default() })
    }
}

fn node_archive() -> io::Result<Vec<u8>> {
    let header = |kind, mode| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        header
    };
    let mut archive = tar::Builder::new(Vec::new());
    for (folder, mode) in [("run", 0o755), ("var", 0o755), ("var/tmp", 0o1777)] {
        archive.append_data(&mut header(tar::EntryType::Directory, mode), folder, io::empty())?;
    }
    for link in SYSTEM.iter().filter(|folder| Path::new(folder).is_symlink()) {
        let mut header = header(tar::EntryType::Symlink, 0o777);
        archive.append_link(&mut header, link.trim_start_matches('/'), fs::read_link(link)?)?;
    }
    archive.into_inner()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_registry_does_not_fail_the_job() {
        let is_of_the_image = |message: &str| {
            matches!(
                pull_failure(Error::Refused { status: 500, message: message.to_owned() }),
                Failure::Image(_)
            )
        };
        assert!(is_of_the_image("manifest unknown"));
        assert!(!is_of_the_image("toomanyrequests: You have reached your pull rate limit"));
    }

    #[test]
    fn a_registry_port_is_not_a_tag() {
        assert_eq!(with_tag("host:5000/team/app"), "host:5000/team/app:latest");
        assert_eq!(with_tag("app:1"), "app:1");
        assert_eq!(with_tag("app@sha256:00"), "app@sha256:00");
    }
}
