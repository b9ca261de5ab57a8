//! What a node has on its machine, and how to remove it, for `remuda uninstall`.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::mount::{MntFlags, umount2};
use remuda_client::{Credential, files::if_present};

pub use crate::{
    base::mount_table::MountTable, runtime::pins::unmount_procfs, state_dir::remove_tree,
};
use crate::{
    config::Config,
    runtime::{ContainerEngine, ContainerName, ContainerStatus, NODE_IMAGE_PREFIX, Owner},
    state_dir::{ATTEMPTS, CLUSTER, SHARED_MEMORY, UNSAVED, image_records, old_pins},
};

/// The parts of the state directory that may hold the only copy of a job's results or log.
const USER_DATA: [&str; 2] = [ATTEMPTS, UNSAVED];

/// One of the node's containers.
pub struct Container {
    pub name: ContainerName,
    pub is_running: bool,
}

/// An image that remuda has brought to the machine.
pub struct OwnImage {
    id: String,
    pub names: Vec<String>,
}

/// A node whose agent need not be running. Its methods block on files, since they are for a command.
pub struct InstalledNode {
    pub state_dir: PathBuf,
    /// `None` if the node has never heard from its cluster, and so has no containers.
    owner: Option<Owner>,
    engine: Arc<dyn ContainerEngine>,
}

impl InstalledNode {
    /// Returns `None` if the node has no state directory.
    pub fn find(config: &Config) -> anyhow::Result<Option<Self>> {
        let Some(state_dir) = if_present(config.state_dir.canonicalize())? else { return Ok(None) };
        let mut owner = None;
        if let Some(cluster) = if_present(fs::read_to_string(state_dir.join(CLUSTER)))?
            && let Some(credential) = Credential::load(&state_dir)?
        {
            owner = Some(Owner { cluster: cluster.parse()?, node: credential.name });
        }
        Ok(Some(Self { state_dir, owner, engine: config.container_engine()? }))
    }

    pub async fn containers(&self) -> anyhow::Result<Vec<Container>> {
        let Some(owner) = &self.owner else { return Ok(Vec::new()) };
        let mut containers = Vec::new();
        for assignment in self.engine.list(owner).await? {
            let name = owner.container_name(assignment.id);
            let status = self.engine.inspect(&name).await?;
            let is_running = matches!(status, Some(ContainerStatus::Running { .. }));
            containers.push(Container { name, is_running });
        }
        Ok(containers)
    }

    /// Kills the container if it is running.
    pub async fn remove_container(&self, container: &Container) -> anyhow::Result<()> {
        self.engine.signal(&container.name, "SIGKILL").await?;
        self.engine.wait(&container.name).await?;
        Ok(self.engine.remove(&container.name).await?)
    }

    /// Removes the container of any trial that the agent was running when it was stopped.
    pub async fn remove_trials(&self) -> anyhow::Result<()> {
        Ok(self.engine.remove_trials().await?)
    }

    /// The images that this node has pulled for jobs. One that the admin has put there is not among them.
    pub fn pulled_images(&self) -> io::Result<Vec<OwnImage>> {
        let records = image_records(&self.state_dir);
        let mut images = Vec::new();
        for id in if_present(records.least_recently_used())?.unwrap_or_default() {
            images.push(OwnImage { names: records.names(&id)?, id });
        }
        Ok(images)
    }

    /// The images for jobs that name none. Every agent on the machine uses the same ones.
    pub async fn node_images(&self) -> anyhow::Result<Vec<OwnImage>> {
        let mut images = Vec::new();
        for name in self.engine.image_names().await? {
            if name.starts_with(NODE_IMAGE_PREFIX)
                && let Some(image) = self.engine.find_image(&name).await?
            {
                images.push(OwnImage { id: image.id, names: vec![name] });
            }
        }
        Ok(images)
    }

    /// Returns false, and leaves the image, if a container uses it.
    pub async fn remove_image(&self, image: &OwnImage) -> anyhow::Result<bool> {
        Ok(self.engine.remove_image(&image.id, &image.names).await?)
    }

    /// The directories that have results or logs in them.
    pub fn user_data(&self) -> io::Result<Vec<PathBuf>> {
        let mut directories = Vec::new();
        for directory in USER_DATA.map(|name| self.state_dir.join(name)) {
            if has_entries(&directory)? {
                directories.push(directory);
            }
        }
        Ok(directories)
    }

    /// Unmounts what agents have mounted in the state directory.
    pub fn unmount(&self) -> io::Result<()> {
        old_pins::remove(&self.state_dir)?;
        let shared_memory = self.state_dir.join(SHARED_MEMORY);
        for mount in MountTable::read()?.below(&shared_memory) {
            umount2(&mount.point, MntFlags::MNT_DETACH)?;
        }
        Ok(())
    }
}

fn has_entries(directory: &Path) -> io::Result<bool> {
    Ok(if_present(fs::read_dir(directory))?.is_some_and(|mut entries| entries.next().is_some()))
}
