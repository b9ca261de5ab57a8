//! The checks of the simulation. The oracle sees each record as it is stored, and each container as it starts and is stopped.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
        units::Gpus,
    },
    job::{ending::Exit, retries::NodeLoss, state::JobState},
    protocol::agent::Assignment,
};
use remuda_scheduler::{Attempt, Event, NextAction, State, Stop};
use tokio::time::{Instant, sleep};

use super::{
    head::Process,
    store,
    world::{FAULT_PERIOD, Shared, World},
};
use crate::journal::{
    record::{Change, Record},
    replica::Replica,
};

/// The truth about a run, against which the journal and the nodes are checked.
#[derive(Default)]
pub struct Oracle {
    /// The fold of the whole journal. It forgets nothing.
    pub state: State,
    /// The exit of every container that has ever started, or `None` while that container runs.
    pub exits: BTreeMap<AttemptId, Option<Exit>>,
    /// When the leader of a term last got a node's heartbeat, by that leader's clock.
    pub last_heartbeats: BTreeMap<(u64, NodeName), Timestamp>,
    /// The ordinal up to which finished jobs count as archived.
    pub archived: u64,
    pub active_clients: u32,
    /// The nodes that an operator has declared lost, whether or not they were down.
    pub declared_lost: BTreeSet<NodeName>,
    /// The attempt that has last written to the shared disk, for each gang and each task of an array.
    last_writers: BTreeMap<(JobId, Option<u32>), AttemptId>,
    /// The id of the latest term, and when that term began.
    term: Option<(u64, Timestamp)>,
    last_record_at: Option<Timestamp>,
    placed: BTreeMap<AttemptId, NodeName>,
    ended: BTreeSet<AttemptId>,
    /// Jobs, and tasks of arrays, that have their result.
    settled: BTreeSet<(JobId, Option<u32>)>,
    names: BTreeSet<String>,
}

fn check_that(holds: bool, violation: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(violation()) }
}

impl Oracle {
    /// Checks that the journal gives an attempt the exit that its container really had.
    fn check_exit(&self, attempt: AttemptId, exit: &Exit) -> Result<(), String> {
        let truth = self.exits.get(&attempt);
        let is_true = match truth {
            Some(truth) => truth.as_ref() == Some(exit),
            // An attempt that is withdrawn before its start has no container, and may still get one.
            None => !matches!(exit, Exit::Finished { .. }),
        };
        check_that(is_true, || {
            format!(
                "{attempt} is said to have ended with {exit:?}, and its container with {truth:?}"
            )
        })
    }
}

impl World {
    pub fn on_record(&mut self, sequence: u64, sealed: &[u8]) {
        let Record { at, changes } = Record::decode(sequence, sealed).unwrap();
        let may_set_time = matches!(
            changes.first(),
            Some(Change::Epoch { .. } | Change::Decided { event: Event::ClockStepped { .. }, .. })
        );
        let last_at = self.oracle.last_record_at.replace(at);
        self.require(check_that(may_set_time || last_at <= Some(at), || {
            format!("record {sequence} has gone back in time with no step of the clock")
        }));
        for change in changes {
            self.trace(|| format!("record {sequence}: {:.160}", format!("{change:?}")));
            match change {
                Change::Epoch { term, .. } => {
                    self.oracle.term = Some((term.id, at));
                    self.count("terms");
                }
                Change::Decided { event, .. } => {
                    let verdict = self.on_event(at, &event);
                    self.require(verdict);
                }
                _ => {}
            }
        }
    }

    fn on_event(&mut self, at: Timestamp, event: &Event) -> Result<(), String> {
        let oracle = &mut self.oracle;
        let live_before = match event {
            Event::AttemptEnded { attempt, .. } => {
                oracle.state.live_attempt(*attempt).map(|(_, live)| live.clone())
            }
            _ => None,
        };
        oracle.state.apply(event).map_err(|error| format!("the journal does not fold: {error}"))?;
        if let Some(job) = event.job().and_then(|job| oracle.state.job(job)) {
            for attempt in job.live_attempts() {
                oracle.placed.insert(attempt.id, attempt.grant.node.clone());
            }
        }
        if let Some(job) = event.finished_job() {
            check_that(oracle.settled.insert((job, None)), || {
                format!("job {job} has two results")
            })?;
        }
        match event {
            Event::JobSubmitted { accepted, .. } => {
                check_that(oracle.names.insert(accepted.spec.name.clone()), || {
                    format!("{} has become two jobs", accepted.spec.name)
                })
            }
            Event::ClockStepped { step } => {
                // Every node's grace period starts again, by the new time.
                let (term, _) = oracle.term.unwrap();
                oracle.term = Some((term, step.to));
                oracle.last_heartbeats.retain(|(heard_in, _), _| *heard_in != term);
                self.count("steps of the clock");
                Ok(())
            }
            Event::JobPlaced { grants, .. } => {
                for grant in grants {
                    for gpu in &grant.gpus {
                        let on_node = oracle.state.attempts_on(&grant.node);
                        let owners =
                            on_node.filter(|(_, attempt)| attempt.grant.gpus.contains(gpu));
                        let given: Gpus = owners.map(|(_, attempt)| attempt.grant.gpu_share).sum();
                        check_that(given <= Gpus::whole(1), || {
                            format!("the journal gives {gpu} to two owners")
                        })?;
                    }
                }
                Ok(())
            }
            Event::AttemptEnded { attempt, exit, then, .. } => {
                check_that(oracle.ended.insert(*attempt), || {
                    format!("attempt {attempt} has two results")
                })?;
                if matches!(then, NextAction::OfTask(Stop::End(_))) {
                    check_that(oracle.settled.insert((attempt.job, Some(attempt.task))), || {
                        format!("the task of {attempt} has two results")
                    })?;
                }
                let live = live_before.ok_or(format!("{attempt} ends, and was not live"))?;
                if *exit == Exit::NodeLost {
                    self.check_node_loss(at, &live)
                } else {
                    oracle.check_exit(*attempt, exit)
                }
            }
            _ => Ok(()),
        }
    }

    /// Checks that a node is given up only after it has been silent for `lost_after`.
    fn check_node_loss(&mut self, at: Timestamp, attempt: &Attempt) -> Result<(), String> {
        let limits = self.config.limits;
        let node = &attempt.grant.node;
        let (term, term_began) = self.oracle.term.unwrap();
        let silent_since = match self.oracle.last_heartbeats.get(&(term, node.clone())) {
            // For `suspect_after`, a node that has rebooted is taken for a clone, and its
            // heartbeats do not count.
            Some(last_heartbeat) => term_began.max(*last_heartbeat - limits.suspect_after),
            None => term_began,
        };
        self.count("nodes lost");
        let is_declared = self.oracle.declared_lost.contains(node);
        check_that(
            is_declared || attempt.stop.is_some() || at >= silent_since + limits.lost_after,
            || format!("{node} is given up before its grace period is over"),
        )
    }

    pub fn on_job_acknowledged(&mut self, job: JobId, name: &str) {
        self.count("jobs acknowledged");
        let is_stored =
            self.oracle.state.job(job).is_some_and(|job| job.accepted.spec.name == name);
        self.require(check_that(is_stored, || {
            format!("{name} is acknowledged as job {job}, and the journal does not have it")
        }));
    }

    pub fn on_container_start(&mut self, node: usize, new: &Assignment) {
        self.count("containers");
        self.trace(|| format!("  {} starts on node {node}", new.id));
        let id = new.id;
        let oracle = &mut self.oracle;
        let starting_on = &self.nodes[node];
        let running = || {
            self.nodes
                .iter()
                .flat_map(|node| node.containers.values())
                .filter(|container| container.is_running())
                .map(|container| &container.labels)
        };
        let mut check = || {
            check_that(oracle.placed.get(&id) == Some(&starting_on.name), || {
                format!("{id} starts on {}, where the journal has not placed it", starting_on.name)
            })?;
            check_that(oracle.exits.insert(id, None).is_none(), || {
                format!("{id} starts a second time")
            })?;
            for gpu in &new.gpus {
                let owners = running().chain([new]).filter(|owner| owner.gpus.contains(gpu));
                check_that(
                    owners.map(|owner| owner.gpu_share).sum::<Gpus>() <= Gpus::whole(1),
                    || format!("{gpu} is in two owners' containers"),
                )?;
            }
            let waits = oracle
                .state
                .job(id.job)
                .is_some_and(|job| job.accepted.spec.on_node_loss() == NodeLoss::Wait);
            // An attempt that was given up while it prepared may start after the one that replaces it.
            let was_waited_for = |other: &Assignment| {
                !oracle.declared_lost.contains(&oracle.placed[&other.id.min(id)])
            };
            let overlaps = running().any(|other| {
                (other.id.job, other.id.task) == (id.job, id.task) && was_waited_for(other)
            });
            check_that(!(waits && overlaps), || {
                format!("{id} runs beside another attempt, though its job waits for lost nodes")
            })
        };
        let verdict = check();
        self.require(verdict);
    }

    /// Checks that an attempt never writes to the shared disk once a later attempt of its task, or
    /// of its gang, has written there.
    pub fn on_shared_write(&mut self, id: AttemptId) {
        let is_array = self.oracle.state.job(id.job).is_some_and(|job| job.is_array());
        let unit = (id.job, is_array.then_some(id.task));
        if let Some(last) = self.oracle.last_writers.insert(unit, id) {
            self.require(check_that(last.number <= id.number, || {
                format!("{id} writes to the shared directory after {last} has begun to")
            }));
        }
    }

    /// Checks that the heads' silence alone freezes nothing.
    pub fn on_container_freeze(&mut self, node: usize, id: AttemptId) {
        self.count("containers frozen");
        let lease = self.config.limits.suspect_after.duration();
        let disk_back_at = self.nodes[node].disk_is_down_until;
        let had_no_disk = disk_back_at.is_some_and(|at| Instant::now() < at + lease);
        self.require(check_that(had_no_disk, || {
            format!("{id} is frozen, though it can reach the shared disk")
        }));
    }

    pub fn on_container_stop(&mut self, id: AttemptId) {
        let is_superseded = self.oracle.ended.contains(&id);
        if is_superseded {
            self.count("superseded containers stopped");
        }
        let is_ordered =
            self.oracle.state.live_attempt(id).is_some_and(|(_, attempt)| attempt.stop.is_some());
        self.require(check_that(is_superseded || is_ordered, || {
            format!("{id} is killed, and the journal has it running")
        }));
    }

    /// Describes something that has not finished yet, if anything has not.
    fn unfinished_work(&self) -> Option<String> {
        if self.oracle.active_clients > 0 {
            return Some("a client has no answer".to_owned());
        }
        if let Some(job) =
            self.oracle.state.jobs_after(JobId::NONE).find(|job| job.finish.is_none())
        {
            return Some(format!("job {} is {}", job.id, job.state()));
        }
        let attempt = self
            .nodes
            .iter()
            .find_map(|node| node.containers.keys().chain(node.directories.keys()).next())?;
        Some(format!("the container or the directory of {attempt} is still there"))
    }

    /// Checks that each task of a job that has succeeded had a container that succeeded.
    fn check_results(&self) -> Result<(), String> {
        let Oracle { state, exits, .. } = &self.oracle;
        for job in state.jobs_after(JobId::NONE).filter(|job| job.state() == JobState::Succeeded) {
            for (task, ..) in job.accepted.spec.tasks() {
                let has_succeeded = exits.iter().any(|(id, exit)| {
                    (id.job, id.task) == (job.id, task) && *exit == Some(Exit::SUCCESS)
                });
                check_that(has_succeeded, || {
                    format!("job {} has succeeded, and no container of its task {task} has", job.id)
                })?;
            }
        }
        Ok(())
    }
}

/// Checks that, once the faults stop, every job ends, nothing is left behind, and a cold start
/// finds the same state.
pub async fn check_progress(world: &Shared, timeout: Duration) -> Result<(), String> {
    sleep(FAULT_PERIOD + Duration::from_secs(2)).await;
    loop {
        let left = world.lock().unfinished_work();
        let is_late = world.lock().began.elapsed() > timeout;
        match left {
            None => break,
            Some(left) if is_late => {
                return Err(format!("long after the faults have stopped, {left}"));
            }
            Some(_) => sleep(Duration::from_secs(1)).await,
        }
    }
    world.lock().check_results()?;
    check_cold_start(world).await
}

/// Checks that the snapshots and the rest of the journal give the state that the whole journal does.
async fn check_cold_start(world: &Shared) -> Result<(), String> {
    let mut last_error = String::new();
    for _ in 0..60 {
        let snapshots = store::snapshots(&Process::observer(world));
        let cold_start = async {
            let mut replica = Replica::load(&snapshots).await?;
            replica.catch_up().await?;
            anyhow::Ok(replica.state)
        };
        match tokio::time::timeout(Duration::from_secs(5), cold_start)
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(mut found) => {
                let mut whole = world.lock().oracle.state.clone();
                for state in [&mut found, &mut whole] {
                    state.forget_finished(u64::MAX);
                }
                if found.records() == whole.records() {
                    return Ok(());
                }
                "it finds another state than the whole journal gives".clone_into(&mut last_error);
            }
            Err(error) => last_error = format!("{error:#}"),
        }
    }
    Err(format!("a cold start fails: {last_error}"))
}
