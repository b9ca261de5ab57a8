//! Where chunks are stored: in JetStream, in a directory, or in S3.

use std::{fmt, path::Path, str::FromStr};

use bytes::Bytes;
use remuda_common::{
    base::ids::{ClusterId, UserName},
    job::bundle::Digest,
};

use super::{directory::Directory, jetstream::JetStream, s3::S3};
use crate::{config::Config, nats::connection::Login};

/// The name of one stored copy of a chunk. Each copy has a name of its own, so deleting one never
/// races with storing the same content again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct CopyName {
    pub digest: Digest,
    pub size: u32,
    /// The number of messages that hold the chunk in JetStream. It is 1 in the other backends.
    pub parts: u16,
    /// A random number that tells two copies of the same content apart.
    copy: u32,
}

impl fmt::Display for CopyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}-{}", self.digest, self.size, self.parts, self.copy)
    }
}

impl FromStr for CopyName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let [digest, size, parts, copy] = text.split('-').collect::<Vec<_>>()[..] else {
            anyhow::bail!("{text} is no chunk")
        };
        Ok(Self {
            digest: digest.parse()?,
            size: size.parse()?,
            parts: parts.parse()?,
            copy: copy.parse()?,
        })
    }
}

/// One copy of a chunk that a listing has found.
pub(super) struct ListedCopy {
    pub user: UserName,
    pub name: CopyName,
    /// False if the write was interrupted.
    pub is_complete: bool,
}

pub(super) enum Backend {
    JetStream(Box<JetStream>),
    Directory(Directory),
    S3(Box<S3>),
}

impl Backend {
    /// Opens the configured backend. Clusters that share a directory or a bucket each use their own
    /// part of it.
    pub async fn open(config: &Config, login: &Login, cluster: &ClusterId) -> anyhow::Result<Self> {
        Ok(match (&config.store.folder, &config.store.s3) {
            (Some(directory), _) => Self::Directory(Directory::open(directory, cluster).await?),
            (_, Some(s3)) => Self::S3(S3::open(s3, cluster).await?.into()),
            _ => Self::JetStream(JetStream::open(login, config.store.size).await?.into()),
        })
    }

    /// A directory on the local disk that the store fills. `None` for S3.
    pub fn disk(config: &Config) -> Option<&Path> {
        if config.store.s3.is_some() {
            return None;
        }
        Some(config.store.folder.as_deref().unwrap_or(&config.state_dir))
    }

    pub fn new_name(&self, digest: Digest, size: usize) -> CopyName {
        let parts = match self {
            Self::JetStream(stream) => size.div_ceil(stream.part_size()).max(1),
            _ => 1,
        };
        CopyName {
            digest,
            size: size as u32,
            parts: parts as u16,
            copy: uuid::Uuid::new_v4().as_fields().0,
        }
    }

    pub async fn list(&self) -> anyhow::Result<Vec<ListedCopy>> {
        match self {
            Self::JetStream(stream) => stream.list().await,
            Self::Directory(directory) => directory.list().await,
            Self::S3(bucket) => bucket.list().await,
        }
    }

    pub async fn put(&self, user: &UserName, name: CopyName, content: Bytes) -> anyhow::Result<()> {
        match self {
            Self::JetStream(stream) => stream.put(user, name, content).await,
            Self::Directory(directory) => directory.put(user, name, content).await,
            Self::S3(bucket) => bucket.put(user, name, content).await,
        }
    }

    pub async fn get(&self, user: &UserName, name: CopyName) -> anyhow::Result<Option<Bytes>> {
        match self {
            Self::JetStream(stream) => stream.get(user, name).await,
            Self::Directory(directory) => directory.get(user, name).await,
            Self::S3(bucket) => bucket.get(user, name).await,
        }
    }

    /// Deletes a copy. It is no error if the copy does not exist.
    pub async fn delete(&self, user: &UserName, name: CopyName) -> anyhow::Result<()> {
        match self {
            Self::JetStream(stream) => stream.delete(user, name).await,
            Self::Directory(directory) => directory.delete(user, name).await,
            Self::S3(bucket) => bucket.delete(user, name).await,
        }
    }
}
