//! Gets everything that an attempt needs onto the node: its description, its image and its files.

use std::{io, sync::Arc};

use remuda_common::{
    base::{ids::NodeName, units::Bytes},
    job::ending::NextTry,
    protocol::agent::{Assignment, Launch, LaunchReply},
};

use super::prolog_epilog;
use crate::{
    base::off_thread,
    bus::Bus,
    config::Scripts,
    failure::Failure,
    files::{self, PeerCheckpointFiles, Trace, Transfers},
    gpu::{GpuBackend, monitor::Probes},
    node::{disks::Disks, images::Images},
    runtime::{Image, OnProgress, pins::Pins},
    scratch::ShareTerms,
    state_dir::AttemptDirectory,
};

/// An attempt that is ready for its container.
pub struct Prepared {
    pub launch: Arc<Launch>,
    /// Holding this keeps the image from being removed.
    pub image: Arc<Image>,
    pub peer_files: PeerCheckpointFiles,
    pub trace: Trace,
    /// The layout adds to these. They are unmounted when this is dropped.
    pub pins: Pins,
}

/// Prepares the attempts of this node.
pub struct Preparer {
    pub node: NodeName,
    pub bus: Bus,
    pub scripts: Scripts,
    pub disks: Arc<Disks>,
    pub images: Arc<Images>,
    pub gpu_backend: Arc<dyn GpuBackend>,
    pub probes: Probes,
    pub transfers: Arc<Transfers>,
    pub log_limit: Bytes,
}

impl Preparer {
    /// The caller may drop this at any point.
    pub async fn prepare(
        &self,
        assignment: &Assignment,
        directory: &AttemptDirectory,
        on_progress: OnProgress<'_>,
    ) -> Result<Prepared, Failure> {
        let launch = self.fetch_launch(assignment).await?;
        let trace = Trace::new(&self.transfers.endpoint(&launch.endpoint), launch.is_traced);
        let variables = prolog_epilog::variables(&self.node, assignment, &launch);
        prolog_epilog::run_prolog(&self.scripts, directory, variables, on_progress).await?;
        self.disks.require(&launch).await?;
        let image = self.images.get(&launch, &trace, on_progress).await?;
        if !assignment.gpus.is_empty() {
            self.gpu_backend.check_image(&image, &launch.role.env, &self.probes.latest())?;
        }
        self.create_directory(directory.clone(), &launch).await?;
        if launch.is_followed {
            let directory = directory.clone();
            off_thread(move || directory.set_followed(true)).await?;
        }
        let peer_files =
            files::stage(&self.transfers, directory, &launch, &trace, on_progress).await?;
        Ok(Prepared { launch, image, peer_files, trace, pins: Pins::default() })
    }

    async fn fetch_launch(&self, assignment: &Assignment) -> Result<Arc<Launch>, Failure> {
        let launch = match self.bus.fetch_launch(assignment.id).await {
            Ok(LaunchReply::Accepted(launch)) => launch,
            Ok(LaunchReply::Refused(reason)) => return Err(Failure::Job(reason)),
            Err(error) => return Err(Failure::Retry(error.to_string(), NextTry::Later)),
        };
        let agent_uid = nix::unistd::geteuid();
        if !agent_uid.is_root() && agent_uid.as_raw() != launch.user.uid {
            return Err(Failure::Job(format!(
                "the agent on {} is not root, so it runs the jobs of its own user only",
                self.node
            )));
        }
        Ok(launch.into())
    }

    async fn create_directory(
        &self,
        directory: AttemptDirectory,
        launch: &Launch,
    ) -> io::Result<()> {
        let user = launch.user.clone();
        let log_limit = self.log_limit;
        let terms = ShareTerms::of(launch);
        off_thread(move || {
            directory.create(&user, log_limit)?;
            terms.save(&directory)
        })
        .await
    }
}
