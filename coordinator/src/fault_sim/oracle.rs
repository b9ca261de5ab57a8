//! The checks. It sees each record as it is stored, and each container as it starts and is stopped.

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
use remuda_scheduler::{Event, NextAction, State, Stop};
use tokio::time::sleep;

use super::{
    head::Life,
    store,
    world::{FAULTS_FOR, Shared, World},
};
use crate::journal::{
    record::{Change, Record},
    replica::Replica,
};

#[derive(Default)]
pub struct Oracle {
    /// The fold of the whole journal. It forgets nothing.
    pub state: State,
    /// Of every container that has ever started.
    pub exits: BTreeMap<AttemptId, Option<Exit>>,
    /// When the leader of a term last heard a node, by its own clock.
    pub heard: BTreeMap<(u64, NodeName), Timestamp>,
    pub archived: u64,
    pub clients_at_work: u32,
    term: Option<(u64, Timestamp)>,
    placed: BTreeMap<AttemptId, NodeName>,
    ended: BTreeSet<AttemptId>,
    /// Jobs, and tasks of arrays, that have their result.
    settled: BTreeSet<(JobId, Option<u32>)>,
    names: BTreeSet<String>,
}

fn demand(holds: bool, violation: impl FnOnce() -> String) -> Result<(), String> {
    holds.then_some(()).ok_or_else(violation)
}

impl World {
    pub fn see_record(&mut self, sequence: u64, sealed: &[u8]) {
        let Record { at, changes } = Record::decode(sequence, sealed).unwrap();
        for change in changes {
            self.tell(|| format!("record {sequence}: {:.160}", format!("{change:?}")));
            match change {
                Change::Epoch { term, .. } => {
                    self.oracle.term = Some((term.id, at));
                    self.count("terms");
                }
                Change::Decided { event, .. } => {
                    let verdict = self.see_event(at, &event);
                    self.require(verdict);
                }
                _ => {}
            }
        }
    }

    fn see_event(&mut self, at: Timestamp, event: &Event) -> Result<(), String> {
        let oracle = &mut self.oracle;
        let limits = self.config.limits;
        let was_live = |id| {
            oracle
                .state
                .live_attempt(id)
                .map(|(_, attempt)| (attempt.grant.node.clone(), attempt.stop.is_some()))
        };
        let ending = match event {
            Event::AttemptEnded { attempt, .. } => was_live(*attempt),
            _ => None,
        };
        oracle.state.apply(event).map_err(|error| format!("the journal does not fold: {error}"))?;
        let live = event
            .job()
            .and_then(|job| oracle.state.job(job))
            .into_iter()
            .flat_map(|job| job.live_attempts());
        oracle.placed.extend(live.map(|attempt| (attempt.id, attempt.grant.node.clone())));
        if let Some(job) = event.finished_job() {
            demand(oracle.settled.insert((job, None)), || format!("job {job} has two results"))?;
        }
        match event {
            Event::JobSubmitted { accepted, .. } => {
                demand(oracle.names.insert(accepted.spec.name.clone()), || {
                    format!("{} has become two jobs", accepted.spec.name)
                })
            }
            Event::JobPlaced { grants, .. } => grants
                .iter()
                .flat_map(|grant| grant.gpus.iter().map(move |gpu| (grant, gpu)))
                .try_for_each(|(grant, gpu)| {
                    let owners = oracle
                        .state
                        .attempts_on(&grant.node)
                        .filter(|(_, attempt)| attempt.grant.gpus.contains(gpu));
                    demand(
                        owners.map(|(_, attempt)| attempt.grant.gpu_share).sum::<Gpus>()
                            <= Gpus::whole(1),
                        || format!("the journal gives {gpu} to two owners"),
                    )
                }),
            Event::AttemptEnded { attempt, exit, then, .. } => {
                demand(oracle.ended.insert(*attempt), || {
                    format!("attempt {attempt} has two results")
                })?;
                if matches!(then, NextAction::OfTask(Stop::End(_))) {
                    demand(oracle.settled.insert((attempt.job, Some(attempt.task))), || {
                        format!("the task of {attempt} has two results")
                    })?;
                }
                let (node, was_stopped) =
                    ending.ok_or(format!("{attempt} ends, and was not live"))?;
                let truth = oracle.exits.get(attempt);
                if *exit != Exit::NodeLost {
                    // One that is withdrawn before it has started has no container, and may still get one.
                    let is_true = truth.map_or(!matches!(exit, Exit::Finished { .. }), |truth| {
                        truth.as_ref() == Some(exit)
                    });
                    return demand(is_true, || {
                        format!(
                            "{attempt} is said to have ended with {exit:?}, and its container with {truth:?}"
                        )
                    });
                }
                let (term, began) = oracle.term.unwrap();
                // Within `suspect_after` of its last words, a node that has rebooted is taken for a clone.
                let heard = oracle
                    .heard
                    .get(&(term, node.clone()))
                    .map_or(began, |heard| began.max(*heard - limits.suspect_after));
                self.count("nodes lost");
                demand(was_stopped || at >= heard + limits.lost_after, || {
                    format!("{node} is given up before its grace period is over")
                })
            }
            _ => Ok(()),
        }
    }

    pub fn see_acknowledged(&mut self, job: JobId, name: &str) {
        self.count("jobs acknowledged");
        let is_stored =
            self.oracle.state.job(job).is_some_and(|job| job.accepted.spec.name == name);
        self.require(demand(is_stored, || {
            format!("{name} is acknowledged as job {job}, and the journal does not have it")
        }));
    }

    pub fn see_start(&mut self, node: usize, new: &Assignment) {
        self.count("containers");
        self.tell(|| format!("  {} starts on node {node}", new.id));
        let id = new.id;
        let oracle = &mut self.oracle;
        let own = &self.nodes[node];
        let running = || {
            self.nodes
                .iter()
                .flat_map(|node| node.containers.values())
                .filter(|it| it.exit.is_none())
                .map(|it| &it.labels)
        };
        let mut check = || {
            demand(oracle.placed.get(&id) == Some(&own.name), || {
                format!("{id} starts on {}, where the journal has not placed it", own.name)
            })?;
            demand(oracle.exits.insert(id, None).is_none(), || {
                format!("{id} starts a second time")
            })?;
            for gpu in &new.gpus {
                let owners = running().chain([new]).filter(|owner| owner.gpus.contains(gpu));
                demand(
                    owners.map(|owner| owner.gpu_share).sum::<Gpus>() <= Gpus::whole(1),
                    || format!("{gpu} is in two owners' containers"),
                )?;
            }
            let waits = oracle
                .state
                .job(id.job)
                .is_some_and(|job| job.accepted.spec.on_node_loss() == NodeLoss::Wait);
            let overlaps =
                running().any(|other| (other.id.job, other.id.task) == (id.job, id.task));
            demand(!(waits && overlaps), || {
                format!("{id} runs beside an earlier attempt, though its job waits for lost nodes")
            })
        };
        let verdict = check();
        self.require(verdict);
    }

    pub fn see_stop(&mut self, id: AttemptId) {
        let is_superseded = self.oracle.ended.contains(&id);
        if is_superseded {
            self.count("superseded containers stopped");
        }
        let is_ordered =
            self.oracle.state.live_attempt(id).is_some_and(|(_, attempt)| attempt.stop.is_some());
        self.require(demand(is_superseded || is_ordered, || {
            format!("{id} is killed, and the journal has it running")
        }));
    }

    fn what_is_left(&self) -> Option<String> {
        let job = self.oracle.state.jobs_after(JobId::NONE).find(|job| job.finish.is_none());
        let container = self.nodes.iter().find_map(|node| node.containers.keys().next());
        (self.oracle.clients_at_work > 0)
            .then(|| "a client has no answer".to_owned())
            .or(job.map(|job| format!("job {} is {}", job.id, job.state())))
            .or(container.map(|id| format!("container {id} is still there")))
    }

    fn check_results(&self) -> Result<(), String> {
        let Oracle { state, exits, .. } = &self.oracle;
        for job in state.jobs_after(JobId::NONE).filter(|job| job.state() == JobState::Succeeded) {
            for (task, ..) in job.accepted.spec.tasks() {
                let has_succeeded = exits.iter().any(|(id, exit)| {
                    (id.job, id.task) == (job.id, task) && *exit == Some(Exit::SUCCESS)
                });
                demand(has_succeeded, || {
                    format!("job {} has succeeded, and no container of its task {task} has", job.id)
                })?;
            }
        }
        Ok(())
    }
}

/// Once the faults stop, every job ends, nothing is left behind, and a cold start finds the same state.
pub async fn see_it_end(world: &Shared, patience: Duration) -> Result<(), String> {
    sleep(FAULTS_FOR + Duration::from_secs(2)).await;
    loop {
        let (left, is_late) = {
            let world = world.lock();
            (world.what_is_left(), world.began.elapsed() > patience)
        };
        match left {
            None => break,
            Some(left) if is_late => {
                return Err(format!("long after the faults have stopped, {left}"));
            }
            Some(_) => sleep(Duration::from_secs(1)).await,
        }
    }
    world.lock().check_results()?;
    let mut last_error = String::new();
    for _ in 0..60 {
        let snapshots = store::snapshots(&Life::of_an_onlooker(world));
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
