//! Decides what `uninstall` removes, what it sets aside, and what it leaves. It changes nothing.

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use remuda_agent::node::uninstall::{InstalledNode, MountTable, OwnImage};
use remuda_client::files::{directory_of, if_present};
use remuda_common::base::{text::counted, time::Timestamp};
use serde::{Serialize, Serializer};

use super::installation::Installation;
use crate::output;

/// A file or directory with data that may exist nowhere else, and where it is moved to.
#[derive(Serialize)]
pub struct Move {
    pub from: PathBuf,
    pub to: PathBuf,
}

/// Everything that `uninstall` would do.
#[derive(Default, Serialize)]
pub struct Plan {
    pub services: Vec<String>,
    pub containers: Vec<String>,
    #[serde(serialize_with = "serialize_names")]
    pub images: Vec<OwnImage>,
    /// Directories to delete, innermost first.
    pub delete: Vec<PathBuf>,
    /// The directory into which data is moved.
    #[serde(skip)]
    pub keep_in: PathBuf,
    pub keep: Vec<Move>,
    /// The data among `delete` that `--delete-data` destroys.
    pub destroy: Vec<PathBuf>,
    /// Directories that the configuration names, and that may not be remuda's alone.
    pub leave: Vec<PathBuf>,
    /// The tasks that run on this machine.
    pub running_tasks: usize,
    /// The jobs that run on the cluster, if this is its only head.
    pub running_jobs: u64,
    /// Why the containers and images are not known.
    pub docker_error: Option<String>,
}

fn serialize_names<S: Serializer>(images: &[OwnImage], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(images.iter().flat_map(|image| &image.names))
}

/// Whether a state directory is surely remuda's alone. One that an admin has set to a whole disk, or to
/// a directory such as /data, may hold anything.
fn is_dedicated(directory: &Path, state_root: &Path) -> anyhow::Result<bool> {
    let is_top_level = directory_of(directory) == Path::new("/");
    let is_disk = MountTable::read()?.is_mount_point(directory);
    Ok(directory.starts_with(state_root) || !(is_top_level || is_disk))
}

impl Plan {
    pub async fn new(installation: &Installation, deletes_data: bool) -> anyhow::Result<Self> {
        let paths = &installation.paths;
        let now = format!("{:#}", Timestamp::from(SystemTime::now())).replace(':', "");
        let mut plan = Self {
            services: installation
                .systemd
                .iter()
                .flat_map(|systemd| systemd.installed_units())
                .collect(),
            keep_in: paths.state.with_file_name(format!("remuda-kept-{now}")),
            running_jobs: installation.jobs_that_need_this_head().await?,
            ..Self::default()
        };
        if let Some(node) = &installation.node
            && let Err(error) = plan.add_from_docker(node, paths.has_custom_root).await
        {
            plan.docker_error = Some(format!("{error:#}"));
        }
        plan.add_files(installation)?;
        if deletes_data {
            plan.destroy = plan.keep.drain(..).map(|data| data.from).collect();
        }
        Ok(plan)
    }

    async fn add_from_docker(
        &mut self,
        node: &InstalledNode,
        has_custom_root: bool,
    ) -> anyhow::Result<()> {
        for container in node.containers().await? {
            self.containers.push(container.name.to_string());
            self.running_tasks += usize::from(container.is_running);
        }
        self.images = node.pulled_images()?;
        // Under `REMUDA_ROOT`, other installations on the machine may need these.
        if !has_custom_root {
            self.images.extend(node.node_images().await?);
        }
        Ok(())
    }

    /// Plans to move data to this relative path, unless the data is already planned for.
    fn keep_as(&mut self, from: &Path, name: impl AsRef<Path>) {
        if from.exists() && self.keep.iter().all(|data| data.from != from) {
            self.keep.push(Move { from: from.to_owned(), to: self.keep_in.join(name) });
        }
    }

    fn add_files(&mut self, installation: &Installation) -> anyhow::Result<()> {
        let paths = &installation.paths;
        let state_root = if_present(paths.state.canonicalize())?.unwrap_or(paths.state.clone());
        let mut directories = vec![state_root.join("relay")];
        if let Some(node) = &installation.node {
            if is_dedicated(&node.state_dir, &state_root)? {
                for data in node.user_data()? {
                    self.keep_as(
                        &data,
                        Path::new("agent").join(data.strip_prefix(&node.state_dir)?),
                    );
                }
                directories.push(node.state_dir.clone());
            } else {
                self.leave.push(node.state_dir.clone());
            }
        }
        if let Some(head) = &installation.head {
            if let Some(state_dir) = if_present(head.state_dir.canonicalize())? {
                if is_dedicated(&state_dir, &state_root)? {
                    self.keep_as(&state_dir, "coordinator");
                    directories.push(state_dir);
                } else {
                    self.leave.push(state_dir);
                }
            }
            // The other heads may use the same store.
            let store = head.store.folder.iter().filter(|store| !store.starts_with(&paths.state));
            self.leave.extend(store.cloned());
            // A head's data cannot be used again without its configuration.
            self.keep_as(&paths.etc, "etc");
            directories.push(state_root.join("nats"));
        }
        // Whatever else is there counts as data: NATS's streams, or what an admin has put aside.
        for entry in if_present(fs::read_dir(&state_root))?.into_iter().flatten() {
            let entry = entry?;
            let is_agents = installation
                .node
                .as_ref()
                .is_some_and(|node| node.state_dir.starts_with(entry.path()));
            if !is_agents && entry.file_name() != "relay" {
                self.keep_as(&entry.path(), entry.file_name());
            }
        }
        directories.push(paths.state.clone());
        directories.push(directory_of(&paths.socket).to_owned());
        // The configuration goes last, so that a run that fails half way can be repeated.
        directories.push(paths.etc.clone());
        self.delete = directories.into_iter().filter(|directory| directory.exists()).collect();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.services.is_empty() && self.delete.is_empty()
    }

    pub fn describe(&self) -> String {
        if self.is_empty() {
            return "remuda is not set up on this machine".to_owned();
        }
        let mut rows = Vec::new();
        let mut add = |action: &str, object: String| rows.push(vec![action.to_owned(), object]);
        for service in &self.services {
            add("stop and disable", service.clone());
        }
        if !self.containers.is_empty() {
            let containers = counted(self.containers.len(), "container");
            add("remove", format!("{containers}, {} running", self.running_tasks));
        }
        for name in self.images.iter().flat_map(|image| &image.names) {
            add("remove", format!("the image {name}"));
        }
        for Move { from, to } in &self.keep {
            add("keep", format!("{}, as {}", from.display(), to.display()));
        }
        for data in &self.destroy {
            add("destroy", format!("{}, which may have no other copy", data.display()));
        }
        for directory in &self.delete {
            if self.keep.iter().all(|data| data.from != *directory) {
                add("delete", directory.display().to_string());
            }
        }
        for directory in &self.leave {
            add("leave", format!("{}, which may have other uses", directory.display()));
        }
        output::columns(rows)
    }
}
