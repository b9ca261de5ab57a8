//! Chunks as files, in `CLUSTER/USER/XX/NAME`. Only the coordinator needs to see the directory.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use bytes::Bytes;
use remuda_common::base::ids::{ClusterId, UserName};
use tokio::task::spawn_blocking;

use super::backend::{Found, Name};

pub(super) struct Directory(PathBuf);

fn make(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

fn inside(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

impl Directory {
    pub async fn open(root: &Path, cluster: &ClusterId) -> anyhow::Result<Self> {
        let own = root.join(cluster.as_str());
        // The root is not made: where it is missing, a mount has probably failed.
        match tokio::fs::DirBuilder::new().mode(0o700).create(&own).await {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(error).context(format!("cannot use {}", root.display()))
            }
            _ => Ok(Self(own)),
        }
    }

    fn path(&self, user: &UserName, name: Name) -> PathBuf {
        self.0.join(format!("{user}/{:02x}/{name}", name.digest.0[0]))
    }

    pub async fn list(&self) -> anyhow::Result<Vec<Found>> {
        let root = self.0.clone();
        let list = move || {
            let mut found = Vec::new();
            let last = |path: &Path| Some(path.file_name()?.to_str()?.to_owned());
            for of_user in inside(&root)? {
                for file in inside(&of_user)?
                    .iter()
                    .map(|part| inside(part))
                    .collect::<io::Result<Vec<_>>>()?
                    .concat()
                {
                    let user = last(&of_user).and_then(|user| user.parse().ok());
                    let name = last(&file).and_then(|name| name.parse::<Name>().ok());
                    if let Some((user, name)) = user.zip(name) {
                        found.push((
                            user,
                            name,
                            fs::metadata(&file)?.len() == u64::from(name.size),
                        ));
                    }
                }
            }
            io::Result::Ok(found)
        };
        Ok(spawn_blocking(list).await??)
    }

    pub async fn put(&self, user: &UserName, name: Name, content: Bytes) -> anyhow::Result<()> {
        let path = self.path(user, name);
        let write = move || {
            let directory = path.parent().unwrap_or(&path);
            make(directory)?;
            let mut file = File::create_new(&path)?;
            file.write_all(&content)?;
            file.sync_all()?;
            File::open(directory)?.sync_all()
        };
        Ok(spawn_blocking(write).await??)
    }

    pub async fn get(&self, user: &UserName, name: Name) -> anyhow::Result<Option<Bytes>> {
        match tokio::fs::read(self.path(user, name)).await {
            // Without its own directory, the disk is away and the chunk may well be there.
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && tokio::fs::try_exists(&self.0).await? =>
            {
                Ok(None)
            }
            content => Ok(Some(content?.into())),
        }
    }

    pub async fn delete(&self, user: &UserName, name: Name) -> anyhow::Result<()> {
        match tokio::fs::remove_file(self.path(user, name)).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}
