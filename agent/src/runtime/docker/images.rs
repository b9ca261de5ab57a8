//! The images in Docker, including the one that remuda makes for jobs that name none.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use bollard::{
    models::SystemInfo,
    query_parameters::{CreateImageOptions, ListImagesOptions, RemoveImageOptions},
};
use futures_util::TryStreamExt;
use remuda_common::job::directories::SYSTEM;
use tokio::sync::Mutex;

use super::{
    Docker,
    error::{Error, if_found},
};
use crate::{
    base::off_thread,
    runtime::{Image, NODE_IMAGE_PREFIX, RuntimeError},
};

/// Where images take up space. With containerd's store, the default of Docker 29, that is outside
/// Docker's own directory.
pub fn directories(info: &SystemInfo) -> Vec<PathBuf> {
    let mut directories: Vec<_> = info.docker_root_dir.iter().map(PathBuf::from).collect();
    let mut driver_status = info.driver_status.iter().flatten().flatten();
    if driver_status.any(|value| value.starts_with("io.containerd.snapshotter")) {
        directories.push("/var/lib/containerd".into());
    }
    directories
}

impl Docker {
    pub(super) async fn inspect_image(&self, name: &str) -> Result<Option<Image>, Error> {
        let found = if_found(self.checked(self.client()?.inspect_image(name).await))?;
        let Some(image) = found else { return Ok(None) };
        let config = image.config.unwrap_or_default();
        Ok(Some(Image {
            name: name.to_owned(),
            id: image.id.unwrap_or_default(),
            env: config.env.unwrap_or_default(),
            entrypoint: config.entrypoint.unwrap_or_default(),
            command: config.cmd.unwrap_or_default(),
            working_dir: config.working_dir.filter(|path| !path.is_empty()).map(PathBuf::from),
        }))
    }

    pub(super) async fn remove_unused_image(
        &self,
        id: &str,
        names: &[String],
    ) -> Result<bool, Error> {
        let client = self.client()?;
        let Some(image) = if_found(self.checked(client.inspect_image(id).await))? else {
            return Ok(true);
        };
        if !self.list_containers("ancestor", vec![id.to_owned()]).await?.is_empty() {
            return Ok(false);
        }
        let mut to_remove = Vec::new();
        if image.repo_tags.unwrap_or_default().is_empty() {
            to_remove.push(id);
        }
        for name in names {
            // The name may have moved to a newer image.
            if self.inspect_image(name).await?.is_some_and(|named| named.id == id) {
                to_remove.push(name);
            }
        }
        for name in to_remove {
            let removed = client.remove_image(name, None::<RemoveImageOptions>, None).await;
            if_found(self.checked(removed))?;
        }
        Ok(true)
    }

    pub(super) async fn list_image_names(&self) -> Result<Vec<String>, Error> {
        let images = self.checked(self.client()?.list_images(None::<ListImagesOptions>).await)?;
        let mut names = Vec::new();
        for image in images {
            names.extend(image.repo_tags);
            names.extend(image.repo_digests);
        }
        Ok(names)
    }

    pub(super) async fn find_or_import_node_image(&self) -> Result<Image, RuntimeError> {
        // The lock is static, so that the several agents of `remuda dev` import the image only once.
        static IMPORTING: Mutex<()> = Mutex::const_new(());
        let archive = off_thread(node_image_archive).await.map_err(|error| {
            RuntimeError::Other(format!("cannot prepare the task's files: {error}"))
        })?;
        let name = format!("{NODE_IMAGE_PREFIX}{:08x}", crc32fast::hash(&archive));
        let _importing = IMPORTING.lock().await;
        if let Some(image) = self.inspect_image(&name).await? {
            return Ok(image);
        }
        let options = CreateImageOptions {
            from_src: Some("-".to_owned()),
            repo: Some(name.clone()),
            ..Default::default()
        };
        let body = Some(bollard::body_full(archive.into()));
        let frames = self.client()?.create_image(Some(options), body, None);
        self.checked(frames.try_collect::<Vec<_>>().await)?;
        Ok(Image { name, ..Image::default() })
    }
}

/// The content of the node image: a few empty directories, and the node's links such as /bin.
fn node_image_archive() -> io::Result<Vec<u8>> {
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
    for (directory, mode) in [("run", 0o755), ("var", 0o755), ("var/tmp", 0o1777)] {
        archive.append_data(
            &mut header(tar::EntryType::Directory, mode),
            directory,
            io::empty(),
        )?;
    }
    for link in SYSTEM.iter().filter(|directory| Path::new(directory).is_symlink()) {
        let mut header = header(tar::EntryType::Symlink, 0o777);
        archive.append_link(&mut header, link.trim_start_matches('/'), fs::read_link(link)?)?;
    }
    archive.into_inner()
}
