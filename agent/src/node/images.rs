//! Gets the image for each task, and removes pulled images when their disk is short of room.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use remuda_client::lock;
use remuda_common::{
    base::units::Bytes,
    job::{bundle::Digest, ending::NextTry},
    protocol::agent::Launch,
};
use tokio::time::sleep;

use crate::{
    base::off_thread,
    config::Limits,
    disk::Levels,
    failure::Failure,
    files::Trace,
    runtime::{ContainerEngine, Image, OnProgress},
    state_dir::ImageRecords,
};

/// The time between two readings of the disks during a pull.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The time between two tries to make room during a pull.
const MAKE_ROOM_INTERVAL: Duration = Duration::from_secs(1);

/// One of the disks that hold images.
struct ImageDisk {
    directory: PathBuf,
    free: Bytes,
    /// What pulls, like tasks, must leave free.
    reserve: Bytes,
}

/// Where the space is counted that removing images is to keep free.
#[derive(Clone, Copy)]
enum FreeSpace {
    All,
    BeyondReserve,
}

/// The images on the node.
pub struct Images {
    engine: Arc<dyn ContainerEngine>,
    records: ImageRecords,
    limits: Limits,
    /// The images that [`Self::get`] has returned. A task that is still fetching its files has no
    /// container yet that would keep its image from being removed.
    in_use: Mutex<Vec<Weak<Image>>>,
}

impl Images {
    pub fn new(engine: Arc<dyn ContainerEngine>, records: ImageRecords, limits: Limits) -> Self {
        Self { engine, records, limits, in_use: Mutex::default() }
    }

    /// Returns a task's image, which is not removed for as long as the result is held.
    pub async fn get(
        &self,
        launch: &Launch,
        trace: &Trace,
        on_progress: OnProgress<'_>,
    ) -> Result<Arc<Image>, Failure> {
        let image = match &launch.role.image {
            Some(name) => self.find_or_pull(name, launch, trace, on_progress).await?,
            None => self.engine.node_image().await?,
        };
        let image = Arc::new(image);
        let mut in_use = lock(&self.in_use);
        in_use.retain(|held| held.strong_count() > 0);
        in_use.push(Arc::downgrade(&image));
        Ok(image)
    }

    /// An image that somebody has pulled with a login is not open to others just because it is on the
    /// node. Each user has to pull it once.
    async fn find_or_pull(
        &self,
        name: &str,
        launch: &Launch,
        trace: &Trace,
        on_progress: OnProgress<'_>,
    ) -> Result<Image, Failure> {
        // The user's name alone is not enough, since it may pass to another person.
        let login_digest = launch
            .registry_login
            .as_ref()
            .map(|login| Digest::of(format!("{} {}", launch.user.name, login.0).as_bytes()));
        let found = self.engine.find_image(name).await?;
        let is_new_name = found.is_none();
        if let Some(image) = found {
            let id = image.id.clone();
            if self.with_records(move |records| records.may_use(&id, login_digest)).await? {
                trace.record(format!("the node has the image {name}")).await;
                let id = image.id.clone();
                self.with_records(move |records| records.record_use(&id)).await?;
                return Ok(image);
            }
        }
        let directories = self.engine.image_directories().await?;
        self.require_room_to_pull(&directories).await?;
        trace.record(format!("pulling {name}")).await;
        let login = launch.registry_login.as_ref();
        let pull = self.engine.pull_image(name, login, self.limits.pull_stall, on_progress);
        // Dropping the pull makes the engine cancel it, and delete what it has downloaded.
        let image = tokio::select! {
            pulled = pull => pulled?,
            failure = self.until_reserve_is_reached(&directories) => return Err(failure),
            never = self.keep_making_room(&directories) => never,
        };

        let id = image.id.clone();
        let name = image.name.clone();
        let record_pull = move |records: &ImageRecords| {
            records.record_access(&id, login_digest)?;
            if is_new_name { records.record_new_name(&id, &name) } else { records.record_use(&id) }
        };
        self.with_records(record_pull).await?;
        Ok(image)
    }

    /// A pull that filled the disk would harm the jobs that are running.
    async fn require_room_to_pull(&self, directories: &[PathBuf]) -> Result<(), Failure> {
        self.make_room_in(directories, FreeSpace::BeyondReserve).await;
        for disk in self.read_disks(directories).await {
            let min_free = self.limits.least_free_for_pulls.max(disk.reserve);
            if disk.free < min_free {
                let detail = format!(
                    "the disk of {} is too full for a pull: less than {min_free} is free",
                    disk.directory.display()
                );
                return Err(Failure::Retry(detail, NextTry::Later));
            }
        }
        Ok(())
    }

    /// An image's size is not known before its pull, so the disks are watched meanwhile.
    async fn until_reserve_is_reached(&self, directories: &[PathBuf]) -> Failure {
        loop {
            sleep(POLL_INTERVAL).await;
            let disks = self.read_disks(directories).await;
            if let Some(disk) = disks.iter().find(|disk| disk.free < disk.reserve) {
                let detail = format!(
                    "the pull was stopped, since the disk of {} has reached its reserve of {}",
                    disk.directory.display(),
                    disk.reserve
                );
                return Failure::Retry(detail, NextTry::Later);
            }
        }
    }

    /// Lets a large image take the place of unused ones. This never returns.
    async fn keep_making_room(&self, directories: &[PathBuf]) -> Image {
        loop {
            sleep(MAKE_ROOM_INTERVAL).await;
            self.make_room_in(directories, FreeSpace::BeyondReserve).await;
        }
    }

    /// Removes images that remuda has pulled, least recently used first, until `clean_below` is free.
    /// It never touches an image that the admin has put on the node.
    pub async fn make_room(&self) {
        if self
            .with_records(ImageRecords::least_recently_used)
            .await
            .is_ok_and(|ids| ids.is_empty())
        {
            return;
        }
        match self.engine.image_directories().await {
            Ok(directories) => self.make_room_in(&directories, FreeSpace::All).await,
            Err(error) => tracing::warn!("cannot remove unused images: {error}"),
        }
    }

    async fn make_room_in(&self, directories: &[PathBuf], counted: FreeSpace) {
        if let Err(error) = self.remove_unused(directories, counted).await {
            tracing::warn!("cannot remove unused images: {error:#}");
        }
    }

    async fn remove_unused(
        &self,
        directories: &[PathBuf],
        counted: FreeSpace,
    ) -> anyhow::Result<()> {
        let has_room = |disk: &ImageDisk| match counted {
            FreeSpace::All => disk.free >= self.limits.clean_below,
            FreeSpace::BeyondReserve => disk.free >= self.limits.clean_below + disk.reserve,
        };
        for id in self.with_records(ImageRecords::least_recently_used).await? {
            if self.read_disks(directories).await.iter().all(has_room) {
                break;
            }
            if self.is_in_use(&id) {
                continue;
            }
            let to_read = id.clone();
            let names = self.with_records(move |records| records.names(&to_read)).await?;
            if self.engine.remove_image(&id, &names).await? {
                tracing::info!(
                    "removed the image {}, for lack of room",
                    names.first().unwrap_or(&id)
                );
                self.with_records(move |records| records.forget(&id)).await?;
            }
        }
        Ok(())
    }

    fn is_in_use(&self, id: &str) -> bool {
        lock(&self.in_use).iter().filter_map(Weak::upgrade).any(|image| image.id == id)
    }

    /// Leaves out the disks that the agent cannot see, as when it is not root or is in a container.
    async fn read_disks(&self, directories: &[PathBuf]) -> Vec<ImageDisk> {
        let directories = directories.to_vec();
        let stated_reserve = self.limits.reserve_disk;
        let read = move |directory: PathBuf| {
            let space = Levels::read(&directory, stated_reserve).ok()?.space;
            Some(ImageDisk { directory, free: Bytes(space.free), reserve: Bytes(space.reserve) })
        };
        off_thread(move || directories.into_iter().filter_map(read).collect()).await
    }

    async fn with_records<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ImageRecords) -> T + Send + 'static,
    ) -> T {
        let records = self.records.clone();
        off_thread(move || work(&records)).await
    }
}
