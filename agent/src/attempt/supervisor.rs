//! Sees one attempt through, from whatever state its container is in.
//!
//! No reply from Docker is taken as the truth about a container: a call can fail after it has
//! worked. Each step ends by inspecting, and an engine that does not answer means "unknown".

use std::{future::pending, sync::Arc, time::Duration};

use bollard::models::{ContainerState, ContainerStateStatusEnum as Status};
use remuda_common::{
    base::{ids::AttemptId, time::Timestamp},
    job::ending::{Exit, NextTry},
    protocol::agent::{Assignment, Ended, Observed, Progress, StopOrder},
};
use remuda_wire::{
    exit_marker::{self, ExitMarker},
    setup::WARN_SIGNAL,
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Node,
    attempt::{diagnosis, handover, order::Order, prepare, prolog_epilog},
    failure::Failure,
    files,
    gpu::{memory_limit, monitor},
    off_thread,
    runtime::docker::{self, Owner},
    state_dir::AttemptDirectory,
};

const RETRY_AFTER: Duration = Duration::from_millis(500);
const PROGRESS_EVERY: Duration = Duration::from_millis(250);
/// Enough to find that Docker refuses locked memory, cpusets, CDI and the hook, one after another.
const MAX_STARTS: u32 = 5;

pub(crate) enum News {
    Observed(AttemptId, Observed),
    Removed(AttemptId),
}

pub(crate) struct Supervisor {
    node: Arc<Node>,
    owner: Owner,
    assignment: Assignment,
    orders: watch::Receiver<Order>,
    news: mpsc::Sender<News>,
    name: String,
    folder: AttemptDirectory,
    /// How often this run of the agent has tried to start it, and why the last try failed.
    starts: u32,
    failure: Option<Failure>,
    /// Set once it has been asked to stop.
    kill_at: Option<Instant>,
    is_killed: bool,
    is_warned: bool,
}

fn moment(text: Option<&String>) -> Option<Timestamp> {
    text?.parse().ok()
}

impl Supervisor {
    pub fn new(
        node: Arc<Node>,
        owner: Owner,
        assignment: Assignment,
        orders: watch::Receiver<Order>,
        news: mpsc::Sender<News>,
    ) -> Self {
        let name = owner.container_name(assignment.id);
        let folder = node.store.attempt(assignment.id);
        Self {
            node,
            owner,
            assignment,
            orders,
            news,
            name,
            folder,
            starts: 0,
            failure: None,
            kill_at: None,
            is_killed: false,
            is_warned: false,
        }
    }

    /// It then starts nothing. An attempt that surely never ran goes back to the queue.
    #[must_use]
    pub fn giving_back(self, why: Failure) -> Self {
        Self { starts: MAX_STARTS, failure: Some(why), ..self }
    }

    pub async fn run(mut self) {
        let mut ended = self.until_done(Self::step).await;
        self.node.cpusets.release(self.assignment.id);
        self.node.exited.send_if_modified(|exited| exited.insert(self.assignment.id));
        let has_real_gpus =
            !self.assignment.gpus.is_empty() && self.node.config.fake_gpus.is_none();
        // Its neighbours can still open its GPUs, so those are looked at before another job gets them.
        let needs_a_look = ended.exit != Exit::SUCCESS || self.assignment.is_colocated;
        if has_real_gpus && ended.ran.is_some() && needs_a_look {
            ended.leaves_processes = monitor::look_after(&self.node, self.assignment.id).await;
        }
        self.save(&mut ended).await;
        prolog_epilog::after(&self.node, &self.folder, &mut ended).await;
        if matches!(ended.exit, Exit::NodeFault { .. }) {
            tracing::warn!(attempt = %self.assignment.id, "could not start: {:?}", ended.exit);
            self.node.recheck.notify_one();
        }
        let has_log = ended.log_bytes.0 > 0;
        self.tell(Observed::Ended(ended)).await;
        self.ordered(|order| (order == Order::Remove).then_some(())).await;
        self.until_done(async |this| Ok(Some(this.node.engine.remove(&this.name).await?))).await;

        let directory = self.folder.clone();
        let cleared = off_thread(move || {
            directory.clear().and_then(|()| if has_log { Ok(()) } else { directory.remove() })
        });
        if let Err(error) = cleared.await {
            tracing::warn!(attempt = %self.assignment.id, "cannot remove its files: {error}");
        }
        if has_log {
            self.node.logs.keep(self.assignment.id);
        }
        self.node.exited.send_if_modified(|exited| exited.remove(&self.assignment.id));
        self.send(News::Removed(self.assignment.id)).await;
    }

    async fn until_done<T>(
        &mut self,
        step: impl AsyncFn(&mut Self) -> anyhow::Result<Option<T>>,
    ) -> T {
        let mut last_error = String::new();
        loop {
            match step(self).await {
                Ok(Some(done)) => return done,
                Ok(None) => last_error.clear(),
                Err(error) => {
                    if std::mem::replace(&mut last_error, format!("{error:#}")) != last_error {
                        tracing::warn!(attempt = %self.assignment.id, "will try again: {last_error}");
                        self.node.recheck.notify_one();
                    }
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    async fn step(&mut self) -> anyhow::Result<Option<Ended>> {
        let state = match self.node.engine.inspect(&self.name).await {
            Ok(state) => state,
            Err(error) => return self.engine_failed(error).await.map(Some),
        };
        let Some(state) = state else { return self.without_container().await };
        // Docker dates the start of a container that has had none to the year 1.
        let since = moment(state.started_at.as_ref()).filter(|at| *at > Timestamp::from_millis(0));
        let never_ran = state.status == Some(Status::CREATED)
            || (since.is_none() && state.running != Some(true));
        match state.status {
            // Its pins may not have survived, so it is made afresh.
            _ if never_ran => self.node.engine.remove(&self.name).await?,
            Some(Status::EXITED | Status::DEAD | Status::REMOVING) => {
                return self.exited(Some(&state)).await.map(Some);
            }
            _ => {
                let since = since.unwrap_or_else(crate::now);
                self.tell(Observed::Running { since }).await;
                memory_limit::impose(&self.node, &self.assignment, state.pid).await?;
                self.watch().await?;
            }
        }
        Ok(None)
    }

    /// An attempt that surely never ran goes back to the queue. Any other waits for Docker.
    async fn engine_failed(&mut self, error: docker::Error) -> anyhow::Result<Ended> {
        let log = self.folder.log();
        if !self.assignment.started
            && off_thread(move || exit_marker::call_off(&log)).await? == ExitMarker::NeverStarted
        {
            return Ok(Ended::without_running(Failure::from(error).into()));
        }
        Err(error.into())
    }

    async fn verdict(&self) -> std::io::Result<ExitMarker> {
        let log = self.folder.log();
        off_thread(move || exit_marker::read(&log)).await
    }

    async fn without_container(&mut self) -> anyhow::Result<Option<Ended>> {
        let stopped = self.assignment.stop.or(self.orders.borrow().halt()).is_some();
        if stopped || self.assignment.started || self.verdict().await? != ExitMarker::NeverStarted {
            return self.exited(None).await.map(Some);
        }
        let failure = match self.failure.take() {
            Some(Failure::Unexplained(start)) => Some(diagnosis::explain(&self.node, start).await),
            known => known,
        };
        match failure {
            // A refusal that no other container meets may have been a passing one.
            Some(
                Failure::Passing(_)
                | Failure::Unreachable(_)
                | Failure::Retry(_, NextTry::OnAnotherNode),
            )
            | None
                if self.starts < MAX_STARTS => {}
            failure => {
                let vanished = || Failure::Node("its container keeps disappearing".to_owned());
                return Ok(Some(Ended::without_running(failure.unwrap_or_else(vanished).into())));
            }
        }
        self.starts += 1;
        self.failure = self.launch().await.err();
        Ok(None)
    }

    /// Progress that does not fit is dropped: newer progress will follow.
    fn reporter(&self, describe: impl Fn(Progress) -> Observed) -> impl FnMut(Progress) {
        let mut shown: Option<Instant> = None;
        move |progress| {
            let news = News::Observed(self.assignment.id, describe(progress));
            if shown.is_none_or(|at| at.elapsed() >= PROGRESS_EVERY)
                && self.news.try_send(news).is_ok()
            {
                shown = Some(Instant::now());
            }
        }
    }

    async fn launch(&self) -> Result<(), Failure> {
        let node = &self.node;
        let owner = &self.owner;
        let assignment = &self.assignment;
        let prepared = tokio::select! {
            prepared = prepare::prepare(node, owner, assignment, self.reporter(Observed::Preparing)) => prepared?,
            _ = self.ordered(Order::halt) => return Ok(()),
        };
        if assignment.follows.is_some() {
            self.tell(Observed::Preparing(Progress::WaitingForGpus)).await;
            tokio::select! {
                () = handover::wait(node, assignment, prepared.memory()) => {}
                _ = self.ordered(Order::halt) => return Ok(()),
            }
        }
        self.tell(Observed::Preparing(Progress::Starting)).await;
        prepare::start(node, owner, assignment, prepared).await
    }

    /// The attempt keeps its place on the node until this is done. A kill cuts it short.
    async fn save(&self, ended: &mut Ended) {
        let since = ended.ran.map_or_else(crate::now, |(since, _)| since);
        let show = self.reporter(|progress| Observed::Saving { since, progress });
        tokio::select! {
            biased;
            () = self.ordered(|order| (order == Order::Stop(StopOrder::KILL)).then_some(())) => {}
            () = files::save(&self.node, &self.folder, ended, show) => {}
        }
    }

    /// Until the container exits, or until one step of stopping it has been taken.
    async fn watch(&mut self) -> Result<(), docker::Error> {
        let engine = &self.node.engine;
        let next_signal = async {
            match self.kill_at {
                None => {
                    Some(self.ordered(Order::halt).await).filter(|halt| *halt != StopOrder::KILL)
                }
                Some(kill_at) => {
                    let cut_short = self.ordered(|order| {
                        (order == Order::Stop(StopOrder::KILL) && !self.is_killed).then_some(())
                    });
                    tokio::select! {
                        () = sleep_until(kill_at) => None,
                        () = cut_short => None,
                    }
                }
            }
        };
        let warning_changes = self.ordered(|order| {
            (order == if self.is_warned { Order::Run } else { Order::Warn }).then_some(())
        });
        let halt = tokio::select! {
            exited = engine.wait(&self.name) => return exited,
            () = warning_changes => {
                if !self.is_warned {
                    engine.signal(&self.name, WARN_SIGNAL.0).await?;
                }
                self.is_warned = !self.is_warned;
                return Ok(());
            }
            halt = next_signal => halt,
        };
        let (signal, patience) = match halt {
            Some(halt) => {
                self.warn(halt).await;
                (format!("SIG{}", halt.signal), self.assignment.grace.duration())
            }
            None => ("SIGKILL".to_owned(), Duration::from_secs(10)),
        };
        engine.signal(&self.name, &signal).await?;
        self.kill_at = Some(Instant::now() + patience);
        self.is_killed = halt.is_none();
        Ok(())
    }

    /// Before the signal, so that a handler can read why it has come.
    async fn warn(&self, halt: StopOrder) {
        let directory = self.folder.clone();
        let deadline = crate::now() + self.assignment.grace;
        let text =
            format!("{}\n", serde_json::json!({ "cause": halt.cause, "deadline": deadline }));
        if let Err(error) = off_thread(move || directory.write_warning(&text)).await {
            tracing::warn!(attempt = %self.assignment.id, "it gets its signal, but no warning file: {error}");
        }
    }

    async fn exited(&self, state: Option<&ContainerState>) -> anyhow::Result<Ended> {
        let log = self.folder.log();
        let out_of_memory = off_thread(move || exit_marker::ran_out_of_memory(&log)).await
            || state.is_some_and(|state| state.oom_killed == Some(true));
        let code = state.and_then(|state| state.exit_code?.try_into().ok());
        let directory = self.folder.clone();
        let excess = off_thread(move || directory.excess()).await?;
        let exit = match (self.verdict().await?, code) {
            (verdict, _)
                if let Some(used) = excess
                    && verdict != ExitMarker::Finished(0) =>
            {
                // With no limit of its own, it was on a GPU of which it has no share.
                Exit::OverGpuMemory {
                    used,
                    limit: self.assignment.gpu_memory_limit.unwrap_or_default(),
                }
            }
            (ExitMarker::Finished(0), _) if out_of_memory && self.assignment.has_guessed_memory => {
                Exit::OutOfMemory { code: 0 }
            }
            // A job may lose a worker to its memory limit, recover, and end well or be cancelled.
            (ExitMarker::Finished(code @ 1..), _) if out_of_memory => Exit::OutOfMemory { code },
            (ExitMarker::Signalled(signal), _) if out_of_memory => {
                Exit::OutOfMemory { code: 128 + i32::from(signal) }
            }
            (ExitMarker::Signalled(signal), _) => {
                Exit::Finished { code: 128 + i32::from(signal), signal: Some(signal) }
            }
            (ExitMarker::Unable, _) => {
                let directory = self.folder.clone();
                let said = off_thread(move || directory.first_words()).await?;
                Failure::Job(said.trim_start_matches("remuda: ").to_owned()).into()
            }
            (ExitMarker::Finished(code), _) => Exit::with_code(code),
            (ExitMarker::Requeue, _) => Exit::AskedToRequeue,
            (_, Some(code)) if out_of_memory && self.kill_at.is_none() => {
                Exit::OutOfMemory { code }
            }
            (_, code) => Exit::Interrupted { code },
        };
        let ran =
            state.and_then(|s| moment(s.started_at.as_ref()).zip(moment(s.finished_at.as_ref())));
        let directory = self.folder.clone();
        let (log_bytes, meter) =
            off_thread(move || (directory.log_bytes(), directory.meter())).await;
        let used = meter.map(|meter| Box::new(meter.footprint));
        Ok(Ended { ran, log_bytes: log_bytes?, used, ..Ended::without_running(exit) })
    }

    /// Never returns once the agent is shutting down, which must leave containers as they are.
    async fn ordered<T>(&self, wanted: impl Fn(Order) -> Option<T>) -> T {
        let given = self
            .orders
            .clone()
            .wait_for(|given| wanted(*given).is_some())
            .await
            .map(|given| *given);
        match given.ok().and_then(wanted) {
            Some(found) => found,
            None => pending().await,
        }
    }

    async fn tell(&self, observed: Observed) {
        self.send(News::Observed(self.assignment.id, observed)).await;
    }

    async fn send(&self, news: News) {
        if self.news.send(news).await.is_err() {
            pending::<()>().await;
        }
    }
}
