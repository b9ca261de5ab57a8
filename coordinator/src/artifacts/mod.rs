//! The store of users' files. Each user has their own chunks, so nobody can learn what another has.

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

use self::{backend::Backend, user_index::Shelf};
use crate::{
    config::Config,
    journal::registry::Registry,
    nats::connection::Login,
    util::{clock::Clock, disk::free_space},
};

pub(crate) use self::user_index::Pin;
const MAKE_ROOM: &str = "`remuda files` shows what is kept, and `remuda files delete ID` frees it";

/// Each with its gate.
type Shelves = BTreeMap<UserName, (Shelf, Arc<RwLock<()>>)>;

pub(crate) struct Store {
    config: Arc<Config>,
    login: Login,
    cluster: ClusterId,
    clock: Clock,
    /// Opened on first use, so that a store that is away keeps no job without files from running.
    backend: OnceCell<Backend>,
    shelves: Mutex<Shelves>,
    pub wants_sweep: Notify,
}

/// Its name in a directory or a bucket. A restored cluster has another, or trying a backup on a spare
/// machine would sweep away the files of the cluster that still runs.
pub(crate) fn part_of(registry: &Registry) -> anyhow::Result<ClusterId> {
    let (cluster, _) = registry.identity.as_ref().context("the cluster has no name yet")?;
    Ok(registry
        .restored_as
        .map_or(Ok(cluster.clone()), |incarnation| format!("{cluster}-{incarnation}").parse())?)
}

impl Store {
    pub fn new(config: Arc<Config>, login: Login, cluster: ClusterId, clock: Clock) -> Self {
        Self {
            login,
            config,
            cluster,
            clock,
            backend: OnceCell::new(),
            shelves: Mutex::default(),
            wants_sweep: Notify::new(),
        }
    }

    fn with_shelves<T>(&self, work: impl FnOnce(&mut Shelves) -> T) -> T {
        work(&mut lock(&self.shelves))
    }

    fn with_shelf<T>(&self, user: &UserName, work: impl FnOnce(&mut Shelf) -> T) -> T {
        self.with_shelves(|all| work(&mut all.entry(user.clone()).or_default().0))
    }

    /// A sweep holds it alone, and whatever pins or unpins shares it. So a sweep sees either the pin
    /// or the job that has taken its place.
    fn gate(&self, user: &UserName) -> Arc<RwLock<()>> {
        self.with_shelves(|all| all.entry(user.clone()).or_default().1.clone())
    }

    async fn backend(&self) -> anyhow::Result<&Backend> {
        let open = async || {
            let backend = Backend::open(&self.config, &self.login, &self.cluster).await?;
            for (user, name, is_whole) in backend.list().await? {
                self.with_shelf(&user, |shelf| {
                    if is_whole { shelf.add(name, true) } else { shelf.litter.push(name) }
                });
            }
            anyhow::Ok(backend)
        };
        self.backend.get_or_try_init(open).await.context("cannot open the store")
    }

    pub async fn used(&self, user: &UserName) -> anyhow::Result<Bytes> {
        self.backend().await?;
        Ok(self.with_shelf(user, |shelf| shelf.used))
    }

    pub async fn all_chunks(&self) -> anyhow::Result<Vec<(UserName, Digest)>> {
        self.backend().await?;
        Ok(self.with_shelves(|all| {
            all.iter()
                .flat_map(|(user, (shelf, _))| {
                    shelf.chunks.keys().map(|digest| (user.clone(), *digest))
                })
                .collect()
        }))
    }

    /// From a backup, whatever the quotas are now.
    pub async fn bring_back(&self, user: &UserName, content: bytes::Bytes) -> anyhow::Result<()> {
        let backend = self.backend().await?;
        let digest = Digest::of(&content);
        // A try that was cut short may have left it.
        if self.get(user, digest).await?.is_some() {
            return Ok(());
        }
        backend.put(user, backend.new_name(digest, content.len()), content).await
    }

    /// False if the chunk is not there.
    pub async fn pin(&self, user: &UserName, pin: &Pin, digest: Digest) -> anyhow::Result<bool> {
        self.backend().await?;
        let _shared = self.gate(user).read_owned().await;
        Ok(self.with_shelf(user, |shelf| shelf.pin(self.clock.now(), pin, digest)))
    }

    pub async fn unpin(&self, user: &UserName, pin: &Pin) {
        let _shared = self.gate(user).read_owned().await;
        self.with_shelf(user, |shelf| shelf.pins.remove(pin));
    }

    /// A full disk would disable JetStream, and with it the journal.
    async fn check_disk(&self, size: Bytes) -> anyhow::Result<Result<(), UserError>> {
        let Some(directory) = Backend::disk(&self.config) else { return Ok(Ok(())) };
        let free = free_space(directory).await?;
        let least = self.config.store.keep_free;
        Ok(if free >= least + size {
            Ok(())
        } else {
            Err(UserError::new(format!(
                "the store is full: its disk has only the {least} that is kept free"
            )))
        })
    }

    fn reserve(&self, user: &UserName, size: Bytes) -> Result<(), UserError> {
        let limits = &self.config.store;
        self.with_shelves(|all| {
            let total: Bytes = all.values().map(|(shelf, _)| shelf.used).sum();
            let (shelf, _) = all.entry(user.clone()).or_default();
            if shelf.used + size > limits.quota {
                return Err(UserError::new(format!(
                    "{user}'s files would be over their quota of {} in the store",
                    limits.quota
                )));
            }
            if total + size > limits.size {
                return Err(UserError::new(format!("the store is full: it holds {}", limits.size)));
            }
            shelf.used += size;
            Ok(())
        })
    }

    /// The inner error is a lack of room. This must not be cancelled.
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
            return Ok(Err(full.hint(MAKE_ROOM)));
        }
        let name = backend.new_name(digest, content.len());
        let written = backend.put(user, name, content).await;
        let _shared = self.gate(user).read_owned().await;
        self.with_shelf(user, |shelf| {
            shelf.used -= size;
            if written.is_ok() {
                shelf.add(name, false)
            } else {
                shelf.litter.push(name)
            }
            shelf.pin(self.clock.now(), pin, digest);
        });
        written.context("cannot write to the store").map(Ok)
    }

    /// A chunk that turns out to be damaged is forgotten, so that the next upload brings it again.
    pub async fn get(
        &self,
        user: &UserName,
        digest: Digest,
    ) -> anyhow::Result<Option<bytes::Bytes>> {
        let backend = self.backend().await?;
        let known = |shelf: &mut Shelf| shelf.chunks.get(&digest).map(|held| held.name);
        let Some(name) = self.with_shelf(user, known) else { return Ok(None) };
        let content = backend.get(user, name).await.context("cannot read from the store")?;
        let content = tokio::task::spawn_blocking(move || {
            content.filter(|content| Digest::of(content) == digest)
        })
        .await?;
        if content.is_none() && self.with_shelf(user, known) == Some(name) {
            tracing::error!("chunk {digest} of {user} is damaged or missing in the store");
            self.with_shelf(user, |shelf| shelf.remove(digest));
        }
        Ok(content)
    }

    /// None if it is not there, or is no manifest.
    async fn chunks_of(
        &self,
        user: &UserName,
        manifest: Digest,
    ) -> anyhow::Result<Option<Arc<[Digest]>>> {
        if let Some(known) =
            self.with_shelf(user, |shelf| shelf.chunks.get(&manifest)?.lists.clone())
        {
            return Ok(Some(known));
        }
        let listed = self.get(user, manifest).await?.and_then(|content| Manifest::decode(&content));
        let listed = listed
            .map(|Manifest(chunks)| Arc::from_iter(chunks.into_iter().map(|(digest, _)| digest)));
        self.with_shelf(user, |shelf| {
            shelf.chunks.get_mut(&manifest).map(|held| held.lists.clone_from(&listed))
        });
        Ok(listed)
    }

    pub async fn has_whole(&self, user: &UserName, bundle: Bundle) -> anyhow::Result<bool> {
        let Some(chunks) = self.chunks_of(user, bundle.manifest).await? else { return Ok(false) };
        let size = |shelf: &mut Shelf| {
            chunks
                .iter()
                .map(|chunk| Some(Bytes(shelf.chunks.get(chunk)?.name.size.into())))
                .sum::<Option<Bytes>>()
        };
        Ok(self.with_shelf(user, size) == Some(bundle.size))
    }
}
