//! The [`AttemptHost`] of a real node.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use remuda_common::{
    base::{time::Timestamp, units::Bytes},
    protocol::agent::{Assignment, Ended, StopOrder},
};
use remuda_wire::exit_marker::{self, ExitMarker};
use tokio::sync::watch;

use super::{
    diagnosis::Diagnoser,
    evidence::Evidence,
    fence::{
        leases::{self, Granted},
        marks::Marker,
    },
    finish::Finisher,
    handover::HandoverWatch,
    host::AttemptHost,
    layout::Layouts,
    prepare::{Prepared, Preparer},
};
use crate::{
    base::{Trigger, now, off_thread},
    failure::Failure,
    files,
    gpu::memory_limit::MemoryLimiter,
    runtime::{ContainerSpec, OnProgress, Owner, RuntimeError, firewall::Firewall},
    scratch::DiskGuard,
    state_dir::AttemptDirectory,
    telemetry::meter::Meter,
};

/// The parts that carry out the steps of every attempt on this node.
pub struct AttemptSteps {
    pub preparer: Preparer,
    pub marker: Marker,
    pub grants: watch::Receiver<Granted>,
    pub handover: HandoverWatch,
    pub layouts: Arc<Layouts>,
    pub diagnoser: Diagnoser,
    pub firewall: Firewall,
    pub memory_limiter: Arc<MemoryLimiter>,
    pub disk_guard: Arc<DiskGuard>,
    pub finisher: Finisher,
    pub recheck_health: Trigger,
}

/// Binds those steps to one attempt.
pub struct LocalHost {
    pub steps: Arc<AttemptSteps>,
    pub owner: Owner,
    pub assignment: Assignment,
    pub directory: AttemptDirectory,
}

impl LocalHost {
    async fn in_directory<T: Send + 'static>(
        &self,
        work: impl FnOnce(&AttemptDirectory) -> T + Send + 'static,
    ) -> T {
        let directory = self.directory.clone();
        off_thread(move || work(&directory)).await
    }
}

#[async_trait]
impl AttemptHost for LocalHost {
    type Prepared = Arc<Prepared>;

    fn now(&self) -> Timestamp {
        now()
    }

    fn recheck_health(&self) {
        self.steps.recheck_health.fire();
    }

    async fn prepare(&self, on_progress: OnProgress<'_>) -> Result<Arc<Prepared>, Failure> {
        let preparer = &self.steps.preparer;
        let preparing = preparer.prepare(&self.assignment, &self.directory, on_progress);
        self.steps.disk_guard.while_preparing(&self.directory, preparing).await.map(Arc::new)
    }

    async fn mark_superseded(&self, prepared: &Arc<Prepared>) -> Result<Option<Duration>, Failure> {
        self.steps.marker.mark_superseded(&prepared.launch).await
    }

    async fn wait_for_handover(&self, prepared: &Arc<Prepared>) {
        self.steps.handover.wait(&self.assignment, prepared.launch.memory).await;
    }

    async fn lay_out(&self, prepared: &Arc<Prepared>) -> Result<ContainerSpec, Failure> {
        let layouts = &self.steps.layouts;
        let mut spec =
            layouts.lay_out(&self.owner, &self.assignment, &self.directory, prepared).await?;
        let launch = prepared.launch.clone();
        let lease = self.steps.grants.borrow().lease_of(self.assignment.id);
        let fence = self.in_directory(move |directory| leases::lay_out(directory, &launch, lease));
        spec.mounts.extend(fence.await?);
        Ok(spec)
    }

    async fn allow_start(&self) -> io::Result<()> {
        self.in_directory(|directory| exit_marker::expect(&directory.log())).await
    }

    async fn revoke_start(&self) -> io::Result<ExitMarker> {
        self.in_directory(|directory| exit_marker::cancel_start(&directory.log())).await
    }

    async fn diagnose(&self, error: RuntimeError, spec: &ContainerSpec) -> Failure {
        self.steps.diagnoser.diagnose(error, &spec.devices).await
    }

    async fn on_running(&self, init_pid: Option<u32>) -> io::Result<()> {
        let container = self.owner.container_name(self.assignment.id);
        self.steps.disk_guard.on_running(&self.directory, container.clone(), init_pid).await;
        self.steps.firewall.protect(&container, &self.directory, init_pid).await?;
        self.steps.memory_limiter.impose(&self.assignment, self.directory.clone(), init_pid).await
    }

    async fn write_stop_warning(&self, stop: StopOrder, deadline: Timestamp) -> io::Result<()> {
        files::look_before_stop(&self.steps.finisher.transfers, &self.directory).await;
        let warning = serde_json::json!({ "cause": stop.cause, "deadline": deadline });
        self.in_directory(move |directory| directory.write_warning(&format!("{warning}\n"))).await
    }

    async fn evidence(&self) -> io::Result<Evidence> {
        self.in_directory(read_evidence).await
    }

    async fn on_ended(&self, ended: &mut Ended) {
        self.steps.disk_guard.on_ended(&self.directory, ended).await;
        self.steps.finisher.on_ended(&self.assignment, ended).await;
    }

    async fn upload(&self, ended: &mut Ended, on_progress: OnProgress<'_>) {
        self.steps.finisher.upload(&self.directory, ended, on_progress).await;
    }

    async fn run_epilog(&self, ended: &mut Ended) {
        self.steps.finisher.run_epilog(&self.directory, ended).await;
    }

    async fn clean_up(&self, keep_log: bool) {
        self.steps.finisher.clean_up(self.directory.clone(), keep_log).await;
        self.steps.disk_guard.forget(self.assignment.id);
    }
}

/// This blocks.
fn read_evidence(directory: &AttemptDirectory) -> io::Result<Evidence> {
    directory.reopen()?;
    let marker = exit_marker::read(&directory.log())?;
    let init_error =
        if marker == ExitMarker::InitFailed { directory.start_of_log()? } else { String::new() };
    Ok(Evidence {
        marker,
        init_error,
        firewall_error: directory.firewall_error()?,
        ran_out_of_memory: exit_marker::ran_out_of_memory(&directory.log()),
        gpu_memory_excess: directory.gpu_memory_excess()?,
        log_bytes: match directory.log_bytes() {
            // The job has made its own log unreadable, and no later try would read it.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Bytes(0),
            size => size?,
        },
        usage: Meter::load(directory).map(|meter| meter.usage),
    })
}
