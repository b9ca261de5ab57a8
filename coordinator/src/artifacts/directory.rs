//! Chunks as files, in `CLUSTER/USER/XX/NAME`. Only the coordinator needs to see the directory.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::Context;
use bytes::Bytes;
use remuda_common::base::ids::{ClusterId, UserName};
use tokio::task::spawn_blocking;

use super::backend::{CopyName, ListedCopy};

pub(super) struct Directory(PathBuf);

fn create_private_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// The entries of a directory. A file has none.
fn entries_of(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

fn parse_file_name<T: FromStr>(path: &Path) -> Option<T> {
    path.file_name()?.to_str()?.parse().ok()
}

/// Lists every chunk under `root`, and skips files with other names. This blocks.
fn list_chunks(root: &Path) -> io::Result<Vec<ListedCopy>> {
    let mut found = Vec::new();
    for user_directory in entries_of(root)? {
        let Some(user) = parse_file_name::<UserName>(&user_directory) else { continue };
        for shard in entries_of(&user_directory)? {
            for file in entries_of(&shard)? {
                let Some(name) = parse_file_name::<CopyName>(&file) else { continue };
                let is_complete = fs::metadata(&file)?.len() == u64::from(name.size);
                found.push(ListedCopy { user: user.clone(), name, is_complete });
            }
        }
    }
    Ok(found)
}

impl Directory {
    pub async fn open(root: &Path, cluster: &ClusterId) -> anyhow::Result<Self> {
        let directory = root.join(cluster.as_str());
        // The root is not created. If it is missing, a mount has probably failed.
        match tokio::fs::DirBuilder::new().mode(0o700).create(&directory).await {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(error).context(format!("cannot use {}", root.display()))
            }
            _ => Ok(Self(directory)),
        }
    }

    fn path(&self, user: &UserName, name: CopyName) -> PathBuf {
        self.0.join(format!("{user}/{:02x}/{name}", name.digest.0[0]))
    }

    pub async fn list(&self) -> anyhow::Result<Vec<ListedCopy>> {
        let root = self.0.clone();
        Ok(spawn_blocking(move || list_chunks(&root)).await??)
    }

    pub async fn put(&self, user: &UserName, name: CopyName, content: Bytes) -> anyhow::Result<()> {
        let path = self.path(user, name);
        let write = move || {
            let directory = path.parent().unwrap_or(&path);
            create_private_directory(directory)?;
            let mut file = File::create_new(&path)?;
            file.write_all(&content)?;
            file.sync_all()?;
            File::open(directory)?.sync_all()
        };
        Ok(spawn_blocking(write).await??)
    }

    pub async fn get(&self, user: &UserName, name: CopyName) -> anyhow::Result<Option<Bytes>> {
        match tokio::fs::read(self.path(user, name)).await {
            // If the cluster's whole directory is missing, the disk is not mounted, and the chunk may
            // well exist. That is an error.
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && tokio::fs::try_exists(&self.0).await? =>
            {
                Ok(None)
            }
            content => Ok(Some(content?.into())),
        }
    }

    pub async fn delete(&self, user: &UserName, name: CopyName) -> anyhow::Result<()> {
        match tokio::fs::remove_file(self.path(user, name)).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}
