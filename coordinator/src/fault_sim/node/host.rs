//! What a supervisor needs from a simulated node, other than the container runtime.

use std::{io, ops::Range};

use async_trait::async_trait;
use remuda_agent::{
    attempt::{evidence::Evidence, host::AttemptHost},
    failure::Failure,
    runtime::{ContainerSpec, Devices, OnProgress, Owner, Process, Resources, RuntimeError},
};
use remuda_common::{
    base::{time::Timestamp, units::Bytes},
    job::ending::NextTry,
    protocol::agent::{Assignment, Ended, StopOrder},
};
use remuda_wire::exit_marker::ExitMarker;
use tokio::time::sleep;

use super::{RETRY_DELAY, is_in_effect};
use crate::fault_sim::world::Shared;

/// The files that the agent and the init share in an attempt's directory.
pub struct AttemptDirectory {
    /// The init may run the command once more.
    pub is_start_allowed: bool,
    pub marker: ExitMarker,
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

    fn is_cut_off(&self) -> bool {
        is_in_effect(self.world.lock().nodes[self.node].cut_off_until)
    }
}

#[async_trait]
impl AttemptHost for SimulatedHost {
    type Prepared = ();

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

    async fn prepare(&self, _: OnProgress<'_>) -> Result<(), Failure> {
        // The attempt's description has to come from a coordinator.
        while self.is_cut_off() {
            sleep(RETRY_DELAY).await;
        }
        self.spend(1..300).await;
        let empty = AttemptDirectory { is_start_allowed: false, marker: ExitMarker::NeverStarted };
        self.world.lock().nodes[self.node].directories.entry(self.assignment.id).or_insert(empty);
        Ok(())
    }

    async fn wait_for_handover(&self, (): &()) {
        unreachable!("the simulation's policy places no task behind another");
    }

    async fn lay_out(&self, (): &()) -> Result<ContainerSpec, Failure> {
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
