//! What a supervisor needs from a simulated node, other than the container runtime.

use std::{io, ops::Range, time::Duration};

use async_trait::async_trait;
use remuda_agent::{
    attempt::{evidence::Evidence, host::AttemptHost},
    failure::Failure,
    runtime::{ContainerSpec, Devices, OnProgress, Owner, Process, Resources, RuntimeError},
};
use remuda_common::{
    base::{time::Timestamp, units::Bytes},
    job::ending::NextTry,
    protocol::agent::{Assignment, Ended, Fence, StopOrder},
};
use remuda_wire::{exit_marker::ExitMarker, fence::Lease};
use tokio::time::sleep;

use super::{RETRY_DELAY, is_in_effect};
use crate::{agents::fence, fault_sim::world::Shared};

/// The files that the agent and the init share in an attempt's directory.
pub struct AttemptDirectory {
    /// The init may run the command once more.
    pub is_start_allowed: bool,
    pub marker: ExitMarker,
    /// The name of the attempt's mark.
    pub mark: String,
    pub lease: Lease,
}

/// The host of one attempt. Steps that a real node spends time on take time here too, so that faults
/// and orders can fall within them.
pub struct SimulatedHost {
    pub world: Shared,
    pub node: usize,
    pub owner: Owner,
    pub assignment: Assignment,
}

impl SimulatedHost {
    async fn spend(&self, millis: Range<u64>) {
        let duration = self.world.lock().millis(millis);
        sleep(duration).await;
    }

    /// Returns `None` if the attempt has no directory.
    fn in_directory<T>(&self, work: impl FnOnce(&mut AttemptDirectory) -> T) -> Option<T> {
        self.world.lock().nodes[self.node].directories.get_mut(&self.assignment.id).map(work)
    }

    fn marker(&self) -> ExitMarker {
        self.in_directory(|directory| directory.marker).unwrap_or(ExitMarker::NeverStarted)
    }

    /// Asks a coordinator for the attempt's description, which it has only of a live attempt.
    fn fetch_fence(&self) -> Option<Fence> {
        let world = self.world.lock();
        if is_in_effect(world.nodes[self.node].cut_off_until) {
            return None;
        }
        let state = &world.oracle.state;
        let (job, attempt) = state.live_attempt(self.assignment.id)?;
        Some(fence::of_attempt(&world.config.limits, 0, state, job, attempt))
    }

    fn is_disk_down(&self) -> bool {
        is_in_effect(self.world.lock().nodes[self.node].disk_is_down_until)
    }
}

#[async_trait]
impl AttemptHost for SimulatedHost {
    type Prepared = Fence;

    fn now(&self) -> Timestamp {
        let world = self.world.lock();
        world.date(world.nodes[self.node].clock_error)
    }

    /// A simulated node's inventory never changes.
    fn recheck_health(&self) {}

    async fn revoke_start(&self) -> io::Result<ExitMarker> {
        self.in_directory(|directory| directory.is_start_allowed = false);
        Ok(self.marker())
    }

    async fn prepare(&self, _: OnProgress<'_>) -> Result<Fence, Failure> {
        let fence = loop {
            match self.fetch_fence() {
                Some(fence) => break fence,
                None => sleep(RETRY_DELAY).await,
            }
        };
        // Now and then this takes as long as a pull, in which time the attempt may be given up.
        let is_slow = self.world.lock().chance(0.05);
        self.spend(if is_slow { 300..30_000 } else { 1..300 }).await;
        let empty = AttemptDirectory {
            is_start_allowed: false,
            marker: ExitMarker::NeverStarted,
            mark: fence.mark.0.clone(),
            lease: Lease { confirmed_at: None, length: fence.lease.duration() },
        };
        let mut world = self.world.lock();
        world.nodes[self.node].directories.entry(self.assignment.id).or_insert(empty);
        world.pass_on_lease(self.node);
        Ok(fence)
    }

    async fn mark_superseded(&self, fence: &Fence) -> Result<Option<Duration>, Failure> {
        if fence.supersedes.is_empty() {
            return Ok(None);
        }
        while self.is_disk_down() {
            sleep(RETRY_DELAY).await;
        }
        let mut world = self.world.lock();
        world.count("marks written");
        world.marks.extend(fence.supersedes.iter().map(|mark| mark.0.clone()));
        Ok(Some(fence.wait.duration()))
    }

    async fn wait_for_handover(&self, _: &Fence) {
        unreachable!("the simulation's policy places no task behind another");
    }

    async fn lay_out(&self, _: &Fence) -> Result<ContainerSpec, Failure> {
        Ok(ContainerSpec {
            owner: self.owner.clone(),
            assignment: self.assignment.clone(),
            image: String::new(),
            process: Process::default(),
            resources: Resources::default(),
            uses_node_network: false,
            mounts: Vec::new(),
            devices: Devices::default(),
        })
    }

    async fn allow_start(&self) -> io::Result<()> {
        let allowed = self.in_directory(|directory| directory.is_start_allowed = true);
        allowed.ok_or(io::ErrorKind::NotFound.into())
    }

    /// The fake runtime refuses no container, so only a timeout is ever diagnosed. A real node whose
    /// known-good container then runs gives this answer too.
    async fn diagnose(&self, error: RuntimeError, _: &ContainerSpec) -> Failure {
        self.spend(100..1000).await;
        Failure::Retry(error.to_string(), NextTry::Later)
    }

    async fn on_running(&self, _: Option<u32>) -> io::Result<()> {
        Ok(())
    }

    async fn write_stop_warning(&self, _: StopOrder, _: Timestamp) -> io::Result<()> {
        Ok(())
    }

    async fn evidence(&self) -> io::Result<Evidence> {
        Ok(Evidence {
            marker: self.marker(),
            init_error: String::new(),
            firewall_error: None,
            ran_out_of_memory: false,
            gpu_memory_excess: None,
            log_bytes: Bytes(0),
            usage: None,
        })
    }

    async fn on_ended(&self, _: &mut Ended) {}

    async fn upload(&self, _: &mut Ended, _: OnProgress<'_>) {
        // The longer uploads release the attempt's resources before they end.
        self.spend(1..500).await;
    }

    async fn run_epilog(&self, _: &mut Ended) {}

    async fn clean_up(&self, _keep_log: bool) {
        self.spend(1..50).await;
        self.world.lock().nodes[self.node].directories.remove(&self.assignment.id);
    }
}
