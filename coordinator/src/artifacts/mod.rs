//! The store of users' files. Each user has their own chunks, so nobody can learn what another has.
//!
//! - `backend`: where chunks are stored, which is `jetstream`, `directory` or `s3`.
//! - `user_index`: one user's chunks and pins, in memory.
//! - `references`: which bundles a user's jobs still want.
//! - `gc`: deletes the rest.

mod backend;
mod directory;
pub(crate) mod gc;
mod jetstream;
pub(crate) mod references;
mod s3;
mod s3_credentials;
mod user_index;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use remuda_client::lock;
use remuda_common::{
    base::{
        error::UserError,
        ids::{ClusterId, UserName},
        units::Bytes,
    },
    job::bundle::{Bundle, Digest, Manifest},
};
use tokio::sync::{Notify, OnceCell, RwLock};

use self::{
    backend::{Backend, ListedCopy},
    user_index::UserIndex,
};
use crate::{
    config::Config,
    journal::registry::Registry,
    nats::connection::Login,
    util::{clock::Clock, disk::free_space},
};

pub(crate) use self::user_index::Pin;
const MAKE_ROOM_HINT: &str =
    "`remuda files` shows what is kept, and `remuda files delete ID` frees it";

#[derive(Default)]
struct UserState {
    index: UserIndex,
    /// See [`Store::sweep_lock`].
    sweep_lock: Arc<RwLock<()>>,
}

type Users = BTreeMap<UserName, UserState>;

/// The chunks of all users: the backend that holds them, and an index of them in memory.
pub(crate) struct Store {
    config: Arc<Config>,
    login: Login,
    cluster: ClusterId,
    clock: Clock,
    /// Opened on first use, so that jobs without files still run while the backend is unreachable.
    backend: OnceCell<Backend>,
    users: Mutex<Users>,
    pub wants_sweep: Notify,
}

/// The name of this cluster's part of a directory or a bucket. A restored cluster gets a new name.
/// Otherwise, trying a backup on a spare machine would sweep away the files of the cluster that
/// still runs.
pub(crate) fn namespace_of(registry: &Registry) -> anyhow::Result<ClusterId> {
    let (cluster, _) = registry.identity.as_ref().context("the cluster has no name yet")?;
    match registry.restored_as {
        Some(incarnation) => Ok(format!("{cluster}-{incarnation}").parse()?),
        None => Ok(cluster.clone()),
    }
}

impl Store {
    pub fn new(config: Arc<Config>, login: Login, cluster: ClusterId, clock: Clock) -> Self {
        Self {
            login,
            config,
            cluster,
            clock,
            backend: OnceCell::new(),
            users: Mutex::default(),
            wants_sweep: Notify::new(),
        }
    }

    fn with_users<T>(&self, work: impl FnOnce(&mut Users) -> T) -> T {
        work(&mut lock(&self.users))
    }

    fn with_index<T>(&self, user: &UserName, work: impl FnOnce(&mut UserIndex) -> T) -> T {
        self.with_users(|users| work(&mut users.entry(user.clone()).or_default().index))
    }

    /// The lock that orders a user's sweeps and pins. A sweep holds it for writing, and whatever
    /// pins or unpins holds it for reading. A sweep thus sees either a pin or the job that has
    /// taken over from that pin.
    fn sweep_lock(&self, user: &UserName) -> Arc<RwLock<()>> {
        self.with_users(|users| users.entry(user.clone()).or_default().sweep_lock.clone())
    }

    async fn backend(&self) -> anyhow::Result<&Backend> {
        let open = async || {
            let backend = Backend::open(&self.config, &self.login, &self.cluster).await?;
            for ListedCopy { user, name, is_complete } in backend.list().await? {
                self.with_index(&user, |index| {
                    if is_complete { index.add(name, true) } else { index.garbage.push(name) }
                });
            }
            anyhow::Ok(backend)
        };
        self.backend.get_or_try_init(open).await.context("cannot open the store")
    }

    pub async fn used(&self, user: &UserName) -> anyhow::Result<Bytes> {
        self.backend().await?;
        Ok(self.with_index(user, |index| index.used))
    }

    /// How much more a user could store now.
    pub async fn room(&self, user: &UserName) -> anyhow::Result<Bytes> {
        let limits = &self.config.store;
        let used = self.used(user).await?;
        let total: Bytes =
            self.with_users(|users| users.values().map(|state| state.index.used).sum());
        let room = (limits.quota - used).min(limits.size - total);
        match Backend::disk(&self.config) {
            Some(directory) => Ok(room.min(free_space(directory).await? - limits.keep_free)),
            None => Ok(room),
        }
    }

    pub async fn all_chunks(&self) -> anyhow::Result<Vec<(UserName, Digest)>> {
        self.backend().await?;
        let mut chunks = Vec::new();
        for (user, state) in lock(&self.users).iter() {
            chunks.extend(state.index.chunks.keys().map(|digest| (user.clone(), *digest)));
        }
        Ok(chunks)
    }

    /// Stores a chunk from a backup, regardless of the quotas.
    pub async fn restore_chunk(
        &self,
        user: &UserName,
        content: bytes::Bytes,
    ) -> anyhow::Result<()> {
        let backend = self.backend().await?;
        let digest = Digest::of(&content);
        // An interrupted restore may already have stored the chunk.
        if self.get(user, digest).await?.is_some() {
            return Ok(());
        }
        backend.put(user, backend.new_name(digest, content.len()), content).await
    }

    /// Protects a chunk from sweeps. Returns false if the user has no such chunk.
    pub async fn pin(&self, user: &UserName, pin: &Pin, digest: Digest) -> anyhow::Result<bool> {
        self.backend().await?;
        let _shared = self.sweep_lock(user).read_owned().await;
        Ok(self.with_index(user, |index| index.pin(self.clock.now(), pin, digest)))
    }

    pub async fn unpin(&self, user: &UserName, pin: &Pin) {
        let _shared = self.sweep_lock(user).read_owned().await;
        self.with_index(user, |index| index.pins.remove(pin));
    }

    /// The inner result is an error if storing `size` more would use up the space that is kept
    /// free. A full disk would disable JetStream, and with it the journal.
    async fn check_disk(&self, size: Bytes) -> anyhow::Result<Result<(), UserError>> {
        let Some(directory) = Backend::disk(&self.config) else { return Ok(Ok(())) };
        let free = free_space(directory).await?;
        let keep_free = self.config.store.keep_free;
        Ok(if free >= keep_free + size {
            Ok(())
        } else {
            Err(UserError::new(format!(
                "the store is full: its disk has only the {keep_free} that is kept free"
            )))
        })
    }

    /// Counts `size` against the user's quota and the store's size, or fails if either is too
    /// small.
    fn reserve(&self, user: &UserName, size: Bytes) -> Result<(), UserError> {
        let limits = &self.config.store;
        self.with_users(|users| {
            let total: Bytes = users.values().map(|state| state.index.used).sum();
            let index = &mut users.entry(user.clone()).or_default().index;
            if index.used + size > limits.quota {
                return Err(UserError::new(format!(
                    "{user}'s files would be over their quota of {} in the store",
                    limits.quota
                )));
            }
            if total + size > limits.size {
                return Err(UserError::new(format!("the store is full: it holds {}", limits.size)));
            }
            index.used += size;
            Ok(())
        })
    }

    /// Stores a chunk, and pins it. The inner result is an error if there is no room. The future
    /// must not be cancelled, or the space that it has reserved is never given back.
    pub async fn put(
        &self,
        user: &UserName,
        pin: &Pin,
        digest: Digest,
        content: bytes::Bytes,
    ) -> anyhow::Result<Result<(), UserError>> {
        if self.pin(user, pin, digest).await? {
            return Ok(Ok(()));
        }
        let backend = self.backend().await?;
        let size = Bytes::of(content.len());
        if let Err(full) = self.check_disk(size).await?.and_then(|()| self.reserve(user, size)) {
            return Ok(Err(full.hint(MAKE_ROOM_HINT)));
        }
        let name = backend.new_name(digest, content.len());
        let written = backend.put(user, name, content).await;
        let _shared = self.sweep_lock(user).read_owned().await;
        self.with_index(user, |index| {
            index.used -= size;
            if written.is_ok() {
                index.add(name, false)
            } else {
                index.garbage.push(name)
            }
            index.pin(self.clock.now(), pin, digest);
        });
        written.context("cannot write to the store").map(Ok)
    }

    /// Reads a chunk. A chunk that turns out to be damaged is dropped, so that the next upload
    /// sends it again.
    pub async fn get(
        &self,
        user: &UserName,
        digest: Digest,
    ) -> anyhow::Result<Option<bytes::Bytes>> {
        let backend = self.backend().await?;
        let known = |index: &mut UserIndex| index.chunks.get(&digest).map(|chunk| chunk.name);
        let Some(name) = self.with_index(user, known) else { return Ok(None) };
        let content = backend.get(user, name).await.context("cannot read from the store")?;
        let content = tokio::task::spawn_blocking(move || {
            content.filter(|content| Digest::of(content) == digest)
        })
        .await?;
        if content.is_none() && self.with_index(user, known) == Some(name) {
            tracing::error!("chunk {digest} of {user} is damaged or missing in the store");
            self.with_index(user, |index| index.remove(digest));
        }
        Ok(content)
    }

    /// The chunks that a manifest lists. `None` if that chunk is missing, or is not a manifest.
    async fn chunks_of(
        &self,
        user: &UserName,
        manifest: Digest,
    ) -> anyhow::Result<Option<Arc<[Digest]>>> {
        if let Some(known) =
            self.with_index(user, |index| index.chunks.get(&manifest)?.listed_chunks.clone())
        {
            return Ok(Some(known));
        }
        let Some(content) = self.get(user, manifest).await? else { return Ok(None) };
        let Some(Manifest(entries)) = Manifest::decode(&content) else { return Ok(None) };
        let chunks: Arc<[Digest]> = entries.into_iter().map(|(digest, _)| digest).collect();
        self.with_index(user, |index| {
            if let Some(chunk) = index.chunks.get_mut(&manifest) {
                chunk.listed_chunks = Some(chunks.clone());
            }
        });
        Ok(Some(chunks))
    }

    /// Whether the user has a bundle's manifest and every chunk that it lists.
    pub async fn has_bundle(&self, user: &UserName, bundle: Bundle) -> anyhow::Result<bool> {
        let Some(chunks) = self.chunks_of(user, bundle.manifest).await? else { return Ok(false) };
        Ok(self.with_index(user, |index| {
            let mut size = Bytes(0);
            for digest in chunks.iter() {
                let Some(chunk) = index.chunks.get(digest) else { return false };
                size += Bytes(chunk.name.size.into());
            }
            size == bundle.size
        }))
    }
}
