//! The fake container runtime, and the containers in it. It fails as Docker does: it has outages, it
//! loses requests and answers, and it carries out some calls after their caller has given up.

use std::time::Duration;

use async_trait::async_trait;
use remuda_agent::runtime::{
    ContainerExit, ContainerName, ContainerRuntime, ContainerSpec, ContainerStatus, Owner,
    RuntimeError, leftover_assignment,
};
use remuda_common::{base::ids::AttemptId, job::ending::Exit, protocol::agent::Assignment};
use remuda_wire::exit_marker::ExitMarker;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::{Node, is_in_effect};
use crate::fault_sim::world::{Shared, World};

/// How long a caller waits for a call that is carried out late.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The exit code of an init that was not allowed to run its command.
const NOT_ALLOWED: i32 = 125;
const KILLED: i32 = 137;
const TERMINATED: i32 = 143;
/// Docker's exit code for a container that was running when its machine went down.
const LOST_IN_REBOOT: i32 = 255;

/// A container in the fake runtime.
pub struct Container {
    name: ContainerName,
    pub labels: Assignment,
    status: ContainerStatus,
    /// Dropping these wakes the calls that wait for the container to exit.
    waiters: Vec<oneshot::Sender<()>>,
}

impl Container {
    pub fn is_running(&self) -> bool {
        matches!(self.status, ContainerStatus::Running { .. })
    }
}

impl Node {
    pub fn is_busy(&self) -> bool {
        self.containers.values().any(Container::is_running)
    }

    fn container(&mut self, name: &ContainerName) -> Option<&mut Container> {
        self.containers.values_mut().find(|container| container.name == *name)
    }
}

/// Why a container's command ends.
#[derive(Clone, Copy)]
enum End {
    /// The command has exited by itself, with this code.
    Finished(i32),
    /// Something outside the container has ended it, with this code.
    Interrupted(i32),
}

fn unreachable_error() -> RuntimeError {
    RuntimeError::Unreachable("the runtime does not answer".to_owned())
}

impl World {
    fn create_container(&mut self, node: usize, spec: &ContainerSpec) -> Result<(), RuntimeError> {
        let assignment = &spec.assignment;
        let containers = &mut self.nodes[node].containers;
        if containers.contains_key(&assignment.id) {
            return Err(RuntimeError::Conflict("the name is taken".to_owned()));
        }
        // Docker's labels keep only these parts of an assignment.
        let labels = Assignment {
            gpus: assignment.gpus.clone(),
            gpu_share: assignment.gpu_share,
            grace: assignment.grace,
            incarnation: assignment.incarnation,
            ..leftover_assignment(assignment.id)
        };
        let status = ContainerStatus::Created;
        let container = Container { name: spec.name(), labels, status, waiters: Vec::new() };
        containers.insert(assignment.id, container);
        Ok(())
    }

    /// Plays the init too, which runs the command only if the attempt's directory allows a start.
    fn start_container(&mut self, node: usize, id: AttemptId) -> Result<(), RuntimeError> {
        let now = self.date(self.nodes[node].clock_error);
        let Node { containers, directories, .. } = &mut self.nodes[node];
        let Some(container) = containers.get_mut(&id) else {
            return Err(RuntimeError::Other("there is no such container".to_owned()));
        };
        if container.is_running() {
            return Ok(());
        }
        let Some(directory) =
            directories.get_mut(&id).filter(|directory| directory.is_start_allowed)
        else {
            if container.status == ContainerStatus::Created {
                let exit = ContainerExit {
                    code: Some(NOT_ALLOWED),
                    was_oom_killed: false,
                    ran: Some((now, now)),
                };
                container.status = ContainerStatus::Exited(exit);
            }
            self.count("late starts that ran nothing");
            return Ok(());
        };
        directory.is_start_allowed = false;
        directory.marker = ExitMarker::Unfinished;

        // The oracle compares the new container with the others, so it does not count as running yet.
        let labels = container.labels.clone();
        self.on_container_start(node, &labels);
        let container = self.nodes[node].containers.get_mut(&id).expect("it was just found");
        container.status = ContainerStatus::Running { since: Some(now), pid: None };

        self.start_init(node, id);

        let max_millis = if self.chance(0.15) { 70_000 } else { 12_000 };
        let run_time = self.millis(100..max_millis);
        self.after(run_time, move |world| world.finish_command(node, id));
        Ok(())
    }

    /// A command on a silent node mostly runs on, or few would last until they are superseded.
    fn finish_command(&mut self, node: usize, id: AttemptId) {
        let state = &self.nodes[node];
        let is_silent = state.agent.is_none() || is_in_effect(state.cut_off_until);
        if is_silent && self.chance(0.8) {
            let more = self.millis(5000..20_000);
            return self.after(more, move |world| world.finish_command(node, id));
        }
        let code = i32::from(self.chance(0.1));
        self.end_container(node, id, End::Finished(code));
    }

    /// A command may outlast its grace period after any signal but SIGKILL.
    fn signal_container(&mut self, node: usize, name: &ContainerName, is_kill: bool) {
        let container = self.nodes[node].container(name).filter(|container| container.is_running());
        let Some(id) = container.map(|container| container.labels.id) else { return };
        self.on_container_stop(id);
        if is_kill {
            self.count("containers killed");
            self.end_container(node, id, End::Interrupted(KILLED));
        } else {
            let delay = self.millis(1..5000);
            self.after(delay, move |world| {
                world.end_container(node, id, End::Interrupted(TERMINATED))
            });
        }
    }

    /// Ends a container if it is running, and tells the oracle what the agent must report.
    fn end_container(&mut self, node: usize, id: AttemptId, end: End) {
        let now = self.date(self.nodes[node].clock_error);
        let Node { containers, directories, .. } = &mut self.nodes[node];
        let Some(container) = containers.get_mut(&id) else { return };
        let ContainerStatus::Running { since, .. } = container.status else { return };
        let (End::Finished(code) | End::Interrupted(code)) = end;
        let ran = since.map(|since| (since, now));
        container.status =
            ContainerStatus::Exited(ContainerExit { code: Some(code), was_oom_killed: false, ran });
        container.waiters.clear();
        let exit = match end {
            End::Finished(code) => {
                if let Some(directory) = directories.get_mut(&id) {
                    directory.marker = ExitMarker::Finished(code);
                }
                Exit::with_code(code)
            }
            End::Interrupted(code) => Exit::Interrupted { code: Some(code) },
        };
        self.trace(|| format!("container {id} ends: {exit:?}"));
        self.oracle.exits.insert(id, Some(exit));

        // As `docker container prune` does. Only the exit marker then shows that the command has run.
        let rate = self.rates.failed_call;
        if matches!(end, End::Finished(_)) && self.fault_happens(rate, "containers pruned") {
            self.nodes[node].containers.remove(&id);
        }
    }

    /// Ends a container whose init has found its mark.
    pub(super) fn kill_from_within(&mut self, node: usize, id: AttemptId) {
        self.on_container_stop(id);
        self.end_container(node, id, End::Interrupted(KILLED));
    }

    /// Ends all of a node's containers, as a reboot does.
    pub(super) fn interrupt_containers(&mut self, node: usize) {
        let ids: Vec<_> = self.nodes[node].containers.keys().copied().collect();
        for id in ids {
            self.end_container(node, id, End::Interrupted(LOST_IN_REBOOT));
        }
    }

    fn remove_container(&mut self, node: usize, name: &ContainerName) -> Result<(), RuntimeError> {
        let Some(container) = self.nodes[node].container(name) else { return Ok(()) };
        if container.is_running() {
            return Err(RuntimeError::Conflict("the container is running".to_owned()));
        }
        let id = container.labels.id;
        self.nodes[node].containers.remove(&id);
        Ok(())
    }
}

/// An agent's connection to the runtime of its node.
pub struct FakeRuntime {
    pub world: Shared,
    pub node: usize,
}

impl FakeRuntime {
    /// Decides whether this call meets one kind of fault.
    fn meets_fault(&self, kind: &'static str) -> bool {
        let mut world = self.world.lock();
        let rate = world.rates.failed_call / 3.0;
        world.fault_happens(rate, kind)
    }

    fn is_down(&self) -> bool {
        is_in_effect(self.world.lock().nodes[self.node].docker_is_down_until)
    }

    async fn travel(&self) {
        let delay = self.world.lock().millis(1..40);
        sleep(delay).await;
    }

    /// Makes a call whose request or answer may be lost. The answer may be out of date when it arrives.
    async fn call<T>(
        &self,
        effect: impl FnOnce(&mut World, usize) -> Result<T, RuntimeError>,
    ) -> Result<T, RuntimeError> {
        self.travel().await;
        if self.is_down() || self.meets_fault("calls to Docker lost") {
            return Err(unreachable_error());
        }
        let answer = effect(&mut self.world.lock(), self.node);
        self.travel().await;
        if self.meets_fault("answers from Docker lost") {
            return Err(unreachable_error());
        }
        answer
    }

    /// Makes a call that may also take effect at any time before or after its caller has given up, even
    /// if the agent has crashed by then.
    async fn slow_call(
        &self,
        effect: impl FnOnce(&mut World, usize) -> Result<(), RuntimeError> + Send + 'static,
    ) -> Result<(), RuntimeError> {
        let rate = self.world.lock().rates.failed_call;
        if self.is_down()
            || !self.world.lock().fault_happens(rate, "calls to Docker carried out late")
        {
            return self.call(effect).await;
        }
        {
            let mut world = self.world.lock();
            let node = self.node;
            let boot = world.nodes[node].boots;
            let delay = world.millis(1..3 * CALL_TIMEOUT.as_millis() as u64);
            world.after(delay, move |world| {
                if world.nodes[node].boots == boot {
                    let _nobody_waits_for_the_answer = effect(world, node);
                }
            });
        }
        sleep(CALL_TIMEOUT).await;
        // A broken connection ends a call in the same way, and leaves the runtime working on it.
        let mut world = self.world.lock();
        if world.chance(0.5) {
            // The agent then gives the attempt back, and a late start must run nothing.
            let outage = world.millis(0..4000);
            let down_until = &mut world.nodes[self.node].docker_is_down_until;
            *down_until = (*down_until).max(Some(Instant::now() + outage));
            return Err(unreachable_error());
        }
        Err(RuntimeError::TimedOut("the runtime has not answered in time".to_owned()))
    }
}

#[async_trait]
impl ContainerRuntime for FakeRuntime {
    async fn list(&self, _: &Owner) -> Result<Vec<Assignment>, RuntimeError> {
        let list = |world: &mut World, node: usize| {
            let containers = world.nodes[node].containers.values();
            Ok(containers.map(|container| container.labels.clone()).collect())
        };
        self.call(list).await
    }

    async fn create(&self, spec: &ContainerSpec) -> Result<(), RuntimeError> {
        let spec = spec.clone();
        self.slow_call(move |world, node| world.create_container(node, &spec)).await
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<(), RuntimeError> {
        let id = spec.assignment.id;
        self.slow_call(move |world, node| world.start_container(node, id)).await
    }

    async fn inspect(&self, name: &ContainerName) -> Result<Option<ContainerStatus>, RuntimeError> {
        let inspect = |world: &mut World, node: usize| {
            Ok(world.nodes[node].container(name).map(|container| container.status))
        };
        self.call(inspect).await
    }

    async fn wait(&self, name: &ContainerName) -> Result<(), RuntimeError> {
        let (waiter, exited) = oneshot::channel();
        let register = |world: &mut World, node: usize| {
            if let Some(container) = world.nodes[node].container(name)
                && container.is_running()
            {
                container.waiters.push(waiter);
            }
            Ok(())
        };
        self.call(register).await?;
        let _waiter_is_dropped = exited.await;
        if self.is_down() { Err(unreachable_error()) } else { Ok(()) }
    }

    async fn signal(&self, name: &ContainerName, signal: &str) -> Result<(), RuntimeError> {
        let send = |world: &mut World, node| {
            world.signal_container(node, name, signal == "SIGKILL");
            Ok(())
        };
        self.call(send).await
    }

    async fn remove(&self, name: &ContainerName) -> Result<(), RuntimeError> {
        self.call(|world, node| world.remove_container(node, name)).await
    }
}
