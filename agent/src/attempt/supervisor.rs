//! Sees one attempt through, from whatever state its container is in.
//!
//! No reply from the runtime is taken as the truth about a container, because a call can fail after it
//! has worked. Each step begins with an inspection, and a runtime that does not answer means "unknown".
//!
//! The fault simulation runs this code, and a seed must always run the same way. So every `select!` is
//! `biased`, jitter is seeded, and all I/O goes through the two traits.

use std::{future::pending, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff};
use remuda_common::{
    base::{ids::AttemptId, units::Bytes},
    job::ending::{Exit, NextTry},
    protocol::agent::{Assignment, Ended, Observed, Progress, StopOrder},
};
use remuda_wire::{exit_marker::ExitMarker, setup::WARN_SIGNAL_NAME};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{host::AttemptHost, order::Order};
use crate::{
    base::backoff,
    failure::Failure,
    runtime::{
        ContainerExit, ContainerName, ContainerRuntime, ContainerSpec, ContainerStatus, Owner,
        RuntimeError,
    },
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// SIGKILL is sent again if the container outlives it for this long.
const KILL_INTERVAL: Duration = Duration::from_secs(10);
/// Enough to find that the runtime refuses locked memory, cpusets, CDI and the hook, one after another.
const MAX_STARTS: u32 = 5;

/// What a supervisor reports to the agent's main loop.
pub enum Event {
    Observed(AttemptId, Observed),
    /// The attempt's container and files are gone, and its supervisor has finished.
    Removed(AttemptId),
}

/// Why a try to start the container has failed.
enum StartError {
    Known(Failure),
    /// The diagnosis takes time, so it waits until an inspection has shown that nothing is running.
    Undiagnosed(RuntimeError, Box<ContainerSpec>),
}

impl StartError {
    fn from_runtime(error: RuntimeError, spec: &ContainerSpec) -> Self {
        match error {
            RuntimeError::Unreachable(_) | RuntimeError::BadJob(_) => Self::Known(error.into()),
            // The runtime has carried out an earlier try late.
            RuntimeError::Conflict(detail) => Self::Known(Failure::Transient(detail)),
            other => Self::Undiagnosed(other, Box::new(spec.clone())),
        }
    }
}

impl From<Failure> for StartError {
    fn from(failure: Failure) -> Self {
        Self::Known(failure)
    }
}

/// How far this supervisor has got with stopping the container.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stopping {
    NotAsked,
    /// The job has had its signal, and is in its grace period.
    Signalled {
        kill_at: Instant,
    },
    Killed {
        repeat_at: Instant,
    },
}

/// The state of retrying a step that has failed.
struct Retries {
    delays: ExponentialBackoff,
    last_error: String,
}

/// Takes charge of one attempt: adopts its container if there is one, and otherwise starts it.
pub struct Supervisor<H> {
    runtime: Arc<dyn ContainerRuntime>,
    host: H,
    assignment: Assignment,
    container: ContainerName,
    orders: watch::Receiver<Order>,
    events: mpsc::Sender<Event>,
    /// How often this supervisor has tried to start the container.
    starts: u32,
    last_start_error: Option<StartError>,
    stopping: Stopping,
    /// The job has been warned of its time limit.
    is_warned: bool,
    /// `None` unless the latest step has failed.
    retries: Option<Retries>,
}

impl<H: AttemptHost> Supervisor<H> {
    pub fn new(
        runtime: Arc<dyn ContainerRuntime>,
        host: H,
        owner: &Owner,
        assignment: Assignment,
        orders: watch::Receiver<Order>,
        events: mpsc::Sender<Event>,
    ) -> Self {
        Self {
            runtime,
            host,
            container: owner.container_name(assignment.id),
            assignment,
            orders,
            events,
            starts: 0,
            last_start_error: None,
            stopping: Stopping::NotAsked,
            is_warned: false,
            retries: None,
        }
    }

    /// Makes this supervisor start nothing. If its attempt surely never ran, the attempt ends with this
    /// failure and goes back to the queue.
    #[must_use]
    pub fn without_starting(self, failure: Failure) -> Self {
        Self { starts: MAX_STARTS, last_start_error: Some(failure.into()), ..self }
    }

    pub async fn run(mut self) {
        let mut ended = self.run_until_ended().await;
        self.host.on_ended(&mut ended).await;
        self.host.run_epilog(&mut ended).await;
        self.upload(&mut ended).await;
        if matches!(ended.exit, Exit::NodeFault { .. }) {
            tracing::warn!(attempt = %self.assignment.id, "could not start: {:?}", ended.exit);
            self.host.recheck_health();
        }
        let has_log = ended.log_bytes.0 > 0;
        self.report(Observed::Ended(ended)).await;

        self.wait_for_order(|order| order == Order::Remove).await;
        self.retries = None;
        while let Err(error) = self.runtime.remove(&self.container).await {
            self.back_off(error.into()).await;
        }
        self.host.clean_up(has_log).await;
        self.send(Event::Removed(self.assignment.id)).await;
    }

    async fn run_until_ended(&mut self) -> Ended {
        loop {
            match self.step().await {
                Ok(Some(ended)) => return ended,
                Ok(None) => self.retries = None,
                Err(error) => self.back_off(error).await,
            }
        }
    }

    /// Waits before a failed step is retried, and logs the error unless it is the same as the last.
    async fn back_off(&mut self, error: anyhow::Error) {
        let id = self.assignment.id;
        let retries = self.retries.get_or_insert_with(|| {
            let seed = crc32fast::hash(id.to_string().as_bytes());
            let delays = backoff::quick().with_jitter_seed(seed.into()).build();
            Retries { delays, last_error: String::new() }
        });
        let error = format!("{error:#}");
        if error != retries.last_error {
            tracing::warn!(attempt = %id, "will try again: {error}");
            self.host.recheck_health();
            retries.last_error = error;
        }
        sleep(retries.delays.next().unwrap_or(backoff::MAX_QUICK_DELAY)).await;
    }

    /// Inspects the container and takes one step. Returns the attempt's result once it has ended.
    async fn step(&mut self) -> anyhow::Result<Option<Ended>> {
        let status = match self.runtime.inspect(&self.container).await {
            Ok(status) => status,
            Err(error) => return self.on_inspection_failed(error).await.map(Some),
        };
        match status {
            None => return self.on_no_container().await,
            // The container's pins may not have survived a reboot, so it is removed and made again.
            Some(ContainerStatus::Created) => self.runtime.remove(&self.container).await?,
            Some(ContainerStatus::Running { since, pid }) => {
                let since = since.unwrap_or_else(|| self.host.now());
                self.host.on_running(pid).await?;
                self.report(Observed::Running { since }).await;
                self.watch().await?;
            }
            Some(ContainerStatus::Exited(exit)) => return self.conclude(exit).await.map(Some),
        }
        Ok(None)
    }

    /// An attempt that surely never ran goes back to the queue. Any other waits for the runtime.
    async fn on_inspection_failed(&self, error: RuntimeError) -> anyhow::Result<Ended> {
        if !self.assignment.started && self.host.revoke_start().await? == ExitMarker::NeverStarted {
            return Ok(Ended::without_running(Failure::from(error).into()));
        }
        Err(error.into())
    }

    /// Starts the container, unless the attempt has run before, is no longer wanted, or cannot start.
    async fn on_no_container(&mut self) -> anyhow::Result<Option<Ended>> {
        // The runtime may yet carry out an earlier try's calls. Once that try's start is revoked, they
        // can neither run the command a second time, nor run it after the attempt has been given back.
        let has_run =
            self.assignment.started || self.host.revoke_start().await? != ExitMarker::NeverStarted;
        let is_stopped =
            self.assignment.stop.is_some() || self.orders.borrow().stop_order().is_some();
        if has_run || is_stopped {
            return self.conclude(ContainerExit::default()).await.map(Some);
        }
        let failure = match self.last_start_error.take() {
            None => None,
            Some(StartError::Known(failure)) => Some(failure),
            Some(StartError::Undiagnosed(error, spec)) => {
                Some(self.host.diagnose(error, &spec).await)
            }
        };
        if self.starts < MAX_STARTS && failure.as_ref().is_none_or(is_worth_another_start) {
            self.starts += 1;
            self.last_start_error = self.start().await.err();
            return Ok(None);
        }
        let failure =
            failure.unwrap_or_else(|| Failure::Node("its container keeps disappearing".to_owned()));
        Ok(Some(Ended::without_running(failure.into())))
    }

    /// After an error the container may exist, and may even be running. An order to stop abandons the
    /// preparation, which is no error.
    async fn start(&self) -> Result<(), StartError> {
        let mut on_progress = self.progress_reporter(Observed::Preparing);
        let prepared = tokio::select! {
            biased;
            _ = self.wait_for_stop_order() => return Ok(()),
            prepared = self.host.prepare(&mut on_progress) => prepared?,
        };
        tokio::select! {
            biased;
            _ = self.wait_for_stop_order() => return Ok(()),
            fenced = self.fence_earlier_attempts(&prepared) => fenced?,
        }
        if self.assignment.follows.is_some() {
            self.report(Observed::Preparing(Progress::WaitingForGpus)).await;
            tokio::select! {
                biased;
                _ = self.wait_for_stop_order() => return Ok(()),
                () = self.host.wait_for_handover(&prepared) => {}
            }
        }
        self.report(Observed::Preparing(Progress::Starting)).await;
        let spec = self.host.lay_out(&prepared).await?;
        self.runtime.create(&spec).await.map_err(|error| StartError::from_runtime(error, &spec))?;
        self.host.allow_start().await.map_err(Failure::from)?;
        self.runtime.start(&spec).await.map_err(|error| StartError::from_runtime(error, &spec))
    }

    /// Returns once no earlier attempt on a lost node can write to a shared directory.
    async fn fence_earlier_attempts(&self, prepared: &H::Prepared) -> Result<(), Failure> {
        if let Some(wait) = self.host.mark_superseded(prepared).await? {
            self.report(Observed::Preparing(Progress::Fencing)).await;
            sleep(wait).await;
        }
        Ok(())
    }

    /// Returns when the container has exited, or when one signal has been dealt with.
    async fn watch(&mut self) -> Result<(), RuntimeError> {
        let opposite_order = if self.is_warned { Order::Run } else { Order::Warn };
        // The exit comes last, so that the runtime is not asked to wait if an order is already due.
        tokio::select! {
            biased;
            stop = self.next_stop() => self.stop(stop).await,
            _ = self.wait_for_order(|order| order == opposite_order) => self.toggle_warning().await,
            exited = self.runtime.wait(&self.container) => exited,
        }
    }

    /// Waits until the next step of stopping the container is due.
    async fn next_stop(&self) -> StopOrder {
        match self.stopping {
            Stopping::NotAsked => return self.wait_for_stop_order().await,
            Stopping::Signalled { kill_at } => tokio::select! {
                biased;
                () = sleep_until(kill_at) => {}
                _ = self.wait_for_order(|order| order == Order::KILL) => {}
            },
            Stopping::Killed { repeat_at } => sleep_until(repeat_at).await,
        }
        StopOrder::KILL
    }

    async fn stop(&mut self, stop: StopOrder) -> Result<(), RuntimeError> {
        if stop == StopOrder::KILL {
            self.runtime.signal(&self.container, "SIGKILL").await?;
            self.stopping = Stopping::Killed { repeat_at: Instant::now() + KILL_INTERVAL };
            return Ok(());
        }
        // The warning is written before the signal is sent, so that a handler can read why it has come.
        let grace = self.assignment.grace;
        if let Err(error) = self.host.write_stop_warning(stop, self.host.now() + grace).await {
            tracing::warn!(attempt = %self.assignment.id, "it gets its signal, but no warning file: {error}");
        }
        self.runtime.signal(&self.container, &format!("SIG{}", stop.signal)).await?;
        self.stopping = Stopping::Signalled { kill_at: Instant::now() + grace.duration() };
        Ok(())
    }

    /// Warns the job of its time limit or, after an extension, gets ready to warn it again.
    async fn toggle_warning(&mut self) -> Result<(), RuntimeError> {
        if !self.is_warned {
            self.runtime.signal(&self.container, WARN_SIGNAL_NAME).await?;
        }
        self.is_warned = !self.is_warned;
        Ok(())
    }

    async fn conclude(&self, container: ContainerExit) -> anyhow::Result<Ended> {
        let was_stopped = self.stopping != Stopping::NotAsked;
        Ok(self.host.evidence().await?.conclude(&self.assignment, container, was_stopped))
    }

    /// Another job may have the attempt's resources during the upload. An order to kill cuts it short.
    async fn upload(&self, ended: &mut Ended) {
        let since = ended.ran.map_or_else(|| self.host.now(), |(since, _)| since);
        let release = ended.release();
        let saving = |progress| Observed::Saving { since, progress, release: release.clone() };
        // Progress may be dropped, and begins only when the files are listed, which can take long.
        let report_release = async {
            if release.is_some() {
                sleep(PROGRESS_INTERVAL).await;
                self.report(saving(Progress::Saving { done: Bytes(0), total: Bytes(0) })).await;
            }
            pending().await
        };
        let mut on_progress = self.progress_reporter(saving);
        tokio::select! {
            biased;
            _ = self.wait_for_order(|order| order == Order::KILL) => {}
            () = self.host.upload(ended, &mut on_progress) => {}
            () = report_release => {}
        }
    }

    /// Never returns once the agent is shutting down, which must leave containers as they are.
    async fn wait_for_order(&self, is_wanted: impl Fn(Order) -> bool) -> Order {
        let mut orders = self.orders.clone();
        let given = orders.wait_for(|order| is_wanted(*order)).await.map(|order| *order);
        match given {
            Ok(order) => order,
            Err(_agent_is_stopping) => pending().await,
        }
    }

    async fn wait_for_stop_order(&self) -> StopOrder {
        let order = self.wait_for_order(|order| order.stop_order().is_some()).await;
        order.stop_order().unwrap_or(StopOrder::PLAIN)
    }

    /// Progress that comes too soon, or does not fit in the channel, is dropped. Newer progress follows.
    fn progress_reporter(
        &self,
        to_observed: impl Fn(Progress) -> Observed + Send,
    ) -> impl FnMut(Progress) + Send {
        let mut reported_at: Option<Instant> = None;
        move |progress| {
            let event = Event::Observed(self.assignment.id, to_observed(progress));
            if reported_at.is_none_or(|at| at.elapsed() >= PROGRESS_INTERVAL)
                && self.events.try_send(event).is_ok()
            {
                reported_at = Some(Instant::now());
            }
        }
    }

    async fn report(&self, observed: Observed) {
        self.send(Event::Observed(self.assignment.id, observed)).await;
    }

    /// Never returns once the agent is shutting down.
    async fn send(&self, event: Event) {
        if self.events.send(event).await.is_err() {
            pending::<()>().await;
        }
    }
}

fn is_worth_another_start(failure: &Failure) -> bool {
    // `OnAnotherNode` means that the runtime has refused this container and no other, which may pass.
    matches!(
        failure,
        Failure::Transient(_) | Failure::Unreachable(_) | Failure::Retry(_, NextTry::OnAnotherNode)
    )
}
