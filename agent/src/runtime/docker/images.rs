//! The images on the node, and the one that is made for jobs that name none.

use std::{fs, io, path::Path};

use bollard::{
    models::ImageConfig,
    query_parameters::{
        CreateImageOptions, ListContainersOptions, ListImagesOptions, RemoveImageOptions,
    },
};
use futures_util::TryStreamExt;
use remuda_common::job::directories::SYSTEM;
use tokio::sync::Mutex;

use super::{Engine, Error, if_found};
use crate::failure::Failure;

pub(crate) struct Image {
    pub name: String,
    /// Empty for the node image.
    pub id: String,
    pub config: ImageConfig,
}

impl Image {
    /// The value that the image gives a variable.
    pub fn variable(&self, name: &str) -> Option<&str> {
        let mut pairs = self.config.env.iter().flatten();
        pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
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
        let client = self.client()?;
        let explain = |error| self.explain(error);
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

    /// A nearly empty image, over which the node's own directories are mounted.
    pub async fn node_image(&self) -> Result<Image, Failure> {
        static IMPORTING: Mutex<()> = Mutex::const_new(());
        let fault = <Failure as From<Error>>::from;
        let archive = crate::off_thread(node_archive).await?;
        let name = format!("remuda-node:{:08x}", crc32fast::hash(&archive));
        let _alone = IMPORTING.lock().await;
        if let Some(image) = self.find_image(&name).await.map_err(fault)? {
            return Ok(image);
        }
        let from_src = Some("-".to_owned());
        let repo = Some(name.clone());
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
