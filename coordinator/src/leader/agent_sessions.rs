//! Which agent speaks for each node, and what each is owed. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use remuda_common::{
    base::{
        error::{UserError, excerpt},
        ids::{AttemptId, ClusterId, JobId, NodeName},
        time::Timestamp,
        units::Seconds,
    },
    protocol::{
        agent::{AgentCommand, DesiredSet, Generation, Report},
        enrollment::SET_THE_CLOCK,
        telemetry::{AgentId, Heartbeat},
    },
};
use remuda_scheduler::Scheduler;

/// What a machine said just before it went down arrives within this.
const LAST_WORDS: Seconds = Seconds(2);
const CLONE_SHOWN_FOR: Seconds = Seconds::minutes(60);

/// A machine that claims a name while another still has it: the same one rebooted, or a clone.
struct Rival {
    agent: AgentId,
    machine: String,
    since: Timestamp,
}

#[derive(Default, PartialEq)]
enum Standing {
    /// It gets no set until it has said which one it has.
    #[default]
    Unheard,
    Sound,
    /// It has had a set that this journal never made. One from here would stop all that began since.
    Ahead,
}

struct Session {
    agent: AgentId,
    machine: String,
    heard: Timestamp,
    /// Of the node's current set, once that has been sent.
    generation: Option<Generation>,
    standing: Standing,
    rival: Option<Rival>,
    /// The last clone that was sent away.
    clash: Option<(Timestamp, String)>,
    skew: Option<String>,
    /// Each with whether it is to be stopped.
    strays: BTreeMap<AttemptId, bool>,
}

pub(crate) struct Agents {
    cluster: ClusterId,
    /// As of the last round.
    pub newest: Generation,
    shared: Vec<PathBuf>,
    /// How long a machine must be silent before another may take its name.
    name_held_for: Seconds,
    sessions: BTreeMap<NodeName, Session>,
    owed: BTreeSet<NodeName>,
    errands: Vec<(NodeName, AgentCommand)>,
}

fn describe(heartbeat: &Heartbeat) -> String {
    let hostname = excerpt(&heartbeat.inventory.hostname, 64);
    let address = heartbeat.inventory.address;
    address.map_or(hostname.clone(), |address| format!("{hostname} ({address})"))
}

impl Agents {
    pub fn new(
        cluster: ClusterId,
        newest: Generation,
        shared: Vec<PathBuf>,
        name_held_for: Seconds,
    ) -> Self {
        let (sessions, owed, errands) = Default::default();
        Self { cluster, newest, shared, name_held_for, sessions, owed, errands }
    }

    /// Whether to believe this agent. Two machines under one name would each run every job.
    pub fn admit(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        heartbeat: &Heartbeat,
        skew: Option<String>,
    ) -> bool {
        let agent = heartbeat.agent.clone();
        let machine = describe(heartbeat);
        match self.sessions.get_mut(node) {
            Some(own) if own.agent == agent => {
                if let Some(rival) = own.rival.take_if(|rival| now >= rival.since + LAST_WORDS) {
                    let fault = format!(
                        "two machines have the credential of {node}: {machine} keeps it, and {} is refused as a clone",
                        rival.machine
                    );
                    tracing::warn!("{fault}");
                    own.clash = Some((now, fault.clone()));
                    let why = UserError::new(fault).hint(
                        "delete the clone's state folder, and join it under a name of its own",
                    );
                    self.errands
                        .push((node.clone(), AgentCommand::Dismiss { run: rival.agent.run, why }));
                }
                own.heard = now;
                own.machine = machine;
                own.skew = skew;
                true
            }
            Some(held)
                if held.agent.boot != agent.boot && now < held.heard + self.name_held_for =>
            {
                if held.rival.as_ref().is_none_or(|rival| rival.agent.boot != agent.boot) {
                    held.rival = Some(Rival { agent: agent.clone(), machine, since: now });
                }
                if let Some(rival) = &mut held.rival {
                    rival.agent = agent.clone();
                }
                false
            }
            _ => {
                let (generation, standing, rival, clash, strays) = Default::default();
                let session = Session {
                    agent,
                    machine,
                    heard: now,
                    generation,
                    standing,
                    rival,
                    clash,
                    skew,
                    strays,
                };
                self.sessions.insert(node.clone(), session);
                true
            }
        }
    }

    pub fn is_ahead(&self, node: &NodeName) -> bool {
        self.sessions.get(node).is_some_and(|session| session.standing == Standing::Ahead)
    }

    /// Gives the strays that are new, or None if the report is not to be believed.
    pub fn take_report(
        &mut self,
        node: &NodeName,
        report: &Report,
        is_ahead: bool,
    ) -> Option<Vec<AttemptId>> {
        let session =
            self.sessions.get_mut(node).filter(|session| session.agent == report.agent)?;
        if is_ahead || session.standing == Standing::Ahead {
            session.standing = Standing::Ahead;
            return None;
        }
        let is_new = std::mem::replace(&mut session.standing, Standing::Sound) == Standing::Unheard;
        if is_new || session.generation != report.generation {
            self.owed.insert(node.clone());
        }
        let Some(strays) = report.strays.as_ref().filter(|_| self.newest.incarnation > 1) else {
            return Some(Vec::new());
        };
        let new: Vec<_> =
            strays.iter().filter(|id| !session.strays.contains_key(id)).copied().collect();
        session.strays.retain(|id, _| strays.contains(id));
        session.strays.extend(new.iter().map(|id| (*id, false)));
        Some(new)
    }

    pub fn stop_stray(&mut self, node: &NodeName, stray: AttemptId) {
        self.sessions.get_mut(node).map(|session| session.strays.insert(stray, true));
        self.changed(node);
    }

    pub fn node_of_stray(&self, job: JobId) -> Option<&NodeName> {
        self.sessions
            .iter()
            .find(|(_, session)| session.strays.keys().any(|id| id.job == job))
            .map(|(node, _)| node)
    }

    /// Says how many there were.
    pub fn stop_strays(&mut self, job: JobId) -> usize {
        let mut count = 0;
        for (node, session) in &mut self.sessions {
            for (_, is_unwanted) in session.strays.iter_mut().filter(|(id, _)| id.job == job) {
                *is_unwanted = true;
                session.generation = None;
                count = count + 1;
                self.owed.insert(node.clone());
            }
        }
        count
    }

    /// What an admin should know of a node, and the scheduler need not.
    pub fn warnings(&self, now: Timestamp, node: &NodeName) -> Vec<String> {
        let Some(session) = self.sessions.get(node) else { return Vec::new() };
        let skew = session
            .skew
            .iter()
            .map(|skew| format!("its clock is {skew} the coordinator's; {SET_THE_CLOCK}"));
        let clash = session
            .clash
            .iter()
            .filter(|(at, _)| now < *at + CLONE_SHOWN_FOR)
            .map(|(_, fault)| fault.clone());
        let jobs: BTreeSet<_> = session
            .strays
            .iter()
            .filter(|(_, is_unwanted)| !**is_unwanted)
            .map(|(id, _)| id.job)
            .collect();
        let strays = jobs.into_iter().map(|job| {
            format!("job {job} began in the time that a restore or a repair has lost, and runs on unwatched; `remuda cancel {job}` stops it")
        });
        skew.chain(clash).chain(strays).collect()
    }

    /// It gets no more sets, which it might misread.
    pub fn turn_away(&mut self, node: &NodeName, why: UserError) {
        self.forget(node);
        self.errands.push((node.clone(), AgentCommand::Warn(why)));
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.sessions.remove(node);
    }

    pub fn changed(&mut self, node: &NodeName) {
        if let Some(session) = self.sessions.get_mut(node) {
            session.generation = None;
            self.owed.insert(node.clone());
        }
    }

    pub fn all_changed(&mut self) {
        for node in self.sessions.keys().cloned().collect::<Vec<_>>().iter() {
            self.changed(node);
        }
    }

    pub fn take_errands(&mut self) -> Vec<(NodeName, AgentCommand)> {
        std::mem::take(&mut self.errands)
    }

    /// A set that is only sent again keeps its generation, or acknowledgements would never catch up.
    pub fn take_owed(
        &mut self,
        scheduler: &Scheduler,
        sequence: u64,
        roster: u64,
    ) -> Vec<(NodeName, DesiredSet)> {
        self.newest.sequence = sequence;
        let newest = self.newest;
        let sets = std::mem::take(&mut self.owed).into_iter().filter_map(|node| {
            let session =
                self.sessions.get_mut(&node).filter(|it| it.standing == Standing::Sound)?;
            let set = DesiredSet {
                cluster: self.cluster.clone(),
                agent: session.agent.clone(),
                generation: *session.generation.get_or_insert(newest),
                attempts: scheduler.assignments(&node),
                incidents_heard: scheduler.state().incidents_heard(&node),
                shared: self.shared.clone(),
                roster,
                unwanted: session
                    .strays
                    .iter()
                    .filter(|(_, is_unwanted)| **is_unwanted)
                    .map(|(id, _)| *id)
                    .collect(),
            };
            Some((node, set))
        });
        sets.collect()
    }
}
