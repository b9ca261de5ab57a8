//! Gets the image for each task, and removes pulled images when their disk is short of room.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

use remuda_client::lock;
use remuda_common::{
    base::units::Bytes,
    job::{bundle::Digest, ending::NextTry},
    protocol::agent::Launch,
};

use crate::{
    base::off_thread,
    config::Limits,
    failure::Failure,
    files::Trace,
    runtime::{ContainerEngine, Image, OnProgress, RuntimeError},
    state_dir::{ImageRecords, free_space},
};

/// The fullest of the disks that hold images.
struct ImageDisk {
    directory: PathBuf,
    free: Bytes,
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
        self.require_room_to_pull().await?;
        trace.record(format!("pulling {name}")).await;
        let login = launch.registry_login.as_ref();
        let image =
            self.engine.pull_image(name, login, self.limits.pull_stall, on_progress).await?;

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
    async fn require_room_to_pull(&self) -> Result<(), Failure> {
        self.make_room().await;
        let min_free = self.limits.least_free_for_pulls;
        match self.fullest_disk().await? {
            Some(disk) if disk.free < min_free => {
                let detail = format!(
                    "the disk of {} is too full for a pull: less than {min_free} is free",
                    disk.directory.display()
                );
                Err(Failure::Retry(detail, NextTry::Later))
            }
            _ => Ok(()),
        }
    }

    /// Removes images that remuda has pulled, least recently used first, until `clean_below` is free.
    /// It never touches an image that the admin has put on the node.
    pub async fn make_room(&self) {
        if let Err(error) = self.remove_unused().await {
            tracing::warn!("cannot remove unused images: {error:#}");
        }
    }

    async fn remove_unused(&self) -> anyhow::Result<()> {
        for id in self.with_records(ImageRecords::least_recently_used).await? {
            if self.fullest_disk().await?.is_none_or(|disk| disk.free >= self.limits.clean_below) {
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

    /// Returns `None` if the agent cannot see those disks, as when it is not root or is in a container.
    async fn fullest_disk(&self) -> Result<Option<ImageDisk>, RuntimeError> {
        let directories = self.engine.image_directories().await?;
        let measure =
            |directory: PathBuf| Some(ImageDisk { free: free_space(&directory).ok()?, directory });
        let fullest =
            move || directories.into_iter().filter_map(measure).min_by_key(|disk| disk.free);
        Ok(off_thread(fullest).await)
    }

    async fn with_records<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ImageRecords) -> T + Send + 'static,
    ) -> T {
        let records = self.records.clone();
        off_thread(move || work(&records)).await
    }
}
