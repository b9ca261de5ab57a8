//! Everything that a supervisor needs from its node, other than the container runtime.

use std::{io, time::Duration};

use async_trait::async_trait;
use remuda_common::{
    base::time::Timestamp,
    protocol::agent::{Ended, StopOrder},
};
use remuda_wire::exit_marker::ExitMarker;

use super::evidence::Evidence;
use crate::{
    failure::Failure,
    runtime::{ContainerSpec, OnProgress, RuntimeError},
};

/// The node's side of one attempt: its clock, its files, and the work before and after its container.
/// The methods are listed in the order in which a supervisor first calls them.
#[async_trait]
pub trait AttemptHost: Send + Sync {
    /// What [`Self::prepare`] has got ready. It is held until the container has been started.
    type Prepared: Send + Sync;

    /// The time by the node's clock.
    fn now(&self) -> Timestamp;

    /// Asks for the node's health to be checked at once.
    fn recheck_health(&self);

    /// Takes back [`Self::allow_start`], so that a start that the runtime carries out late runs nothing.
    ///
    /// Returns how far the attempt's command has got. The init keeps that in the attempt's directory, so
    /// it outlives both the container and the agent. If it is `NeverStarted`, it stays so.
    async fn revoke_start(&self) -> io::Result<ExitMarker>;

    /// Fetches the attempt's description, image and files. The supervisor may drop this at any point.
    async fn prepare(&self, on_progress: OnProgress<'_>) -> Result<Self::Prepared, Failure>;

    /// Marks as superseded the earlier attempts that may still be running on a lost node. Returns
    /// how long it takes until they can no longer write, if there are any.
    async fn mark_superseded(&self, prepared: &Self::Prepared)
    -> Result<Option<Duration>, Failure>;

    /// Waits until the attempt that this one follows has made room on their GPU.
    async fn wait_for_handover(&self, prepared: &Self::Prepared);

    /// Sets up the attempt's mounts, and describes its container.
    async fn lay_out(&self, prepared: &Self::Prepared) -> Result<ContainerSpec, Failure>;

    /// Allows the init to run the command, once.
    async fn allow_start(&self) -> io::Result<()>;

    /// Finds out who is to blame for a start that has failed, where the error alone does not say.
    async fn diagnose(&self, error: RuntimeError, spec: &ContainerSpec) -> Failure;

    /// Is called each time that the container is seen to be running, before that is reported. It lets
    /// the init start the command, if the init is holding that back.
    async fn on_running(&self, init_pid: Option<u32>) -> io::Result<()>;

    /// Tells the job why it is about to get a signal, and when it will be killed.
    async fn write_stop_warning(&self, stop: StopOrder, deadline: Timestamp) -> io::Result<()>;

    /// Reads what the attempt has left that shows how it has ended.
    async fn evidence(&self) -> io::Result<Evidence>;

    /// Gives up the attempt's CPUs, and checks what it has left on its GPUs.
    async fn on_ended(&self, ended: &mut Ended);

    /// Runs the admin's script after the attempt.
    async fn run_epilog(&self, ended: &mut Ended);

    /// Uploads the attempt's checkpoint and outputs. The supervisor may drop this at any point.
    async fn upload(&self, ended: &mut Ended, on_progress: OnProgress<'_>);

    /// Removes the attempt's files, once its container is gone.
    async fn clean_up(&self, keep_log: bool);
}
