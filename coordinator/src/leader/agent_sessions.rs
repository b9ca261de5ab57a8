//! Which agent speaks for each node, and which desired sets are due. No I/O.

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
        agent::{AgentCommand, DesiredSet, Generation, LeaseRenewal, Report},
        enrollment::CLOCK_SKEW_HINT,
        telemetry::{AgentId, Heartbeat},
    },
};
use remuda_scheduler::{ClockStep, Scheduler};

/// The last message that a machine sent before it went down arrives within this time.
const MAX_MESSAGE_DELAY: Seconds = Seconds(2);
const CLONE_WARNING_LIFE: Seconds = Seconds::minutes(60);

/// An agent that claims a node's name while an agent of another boot still holds it. It runs on
/// the same machine after a reboot, or on a clone of that machine.
struct DuplicateAgent {
    agent: AgentId,
    machine: String,
    since: Timestamp,
}

/// Whether an agent may be sent desired sets.
#[derive(PartialEq)]
enum SyncState {
    /// The agent gets no set until it has reported which set it has.
    Unreported,
    Synced,
    /// The agent has had a set that this journal never made. A set from this journal would stop
    /// everything that has begun since.
    Ahead,
}

/// What to do with a stray: an attempt that began in the time that a restore or a repair has lost.
#[derive(Clone, Copy, PartialEq)]
enum StrayAction {
    Leave,
    Stop,
}

/// One run of the agent that speaks for a node.
struct Session {
    agent: AgentId,
    /// The machine's hostname and address, for messages.
    machine: String,
    last_heartbeat: Timestamp,
    /// The generation of the node's current set, once that set has been sent.
    generation: Option<Generation>,
    sync: SyncState,
    duplicate: Option<DuplicateAgent>,
    /// When a clone was last refused, and the warning about it.
    clone_warning: Option<(Timestamp, String)>,
    /// How far the node's clock is off, if that is worth a warning.
    skew: Option<String>,
    strays: BTreeMap<AttemptId, StrayAction>,
}

impl Session {
    fn strays_to(&self, action: StrayAction) -> impl Iterator<Item = AttemptId> {
        self.strays.iter().filter(move |(_, chosen)| **chosen == action).map(|(id, _)| *id)
    }
}

/// The sessions of all agents, and the messages that wait for the end of the round.
pub(crate) struct AgentSessions {
    cluster: ClusterId,
    /// The journal's position as of the last round.
    generation: Generation,
    shared_directories: Vec<PathBuf>,
    /// How long a machine must be silent before another may take its name. It is also the length
    /// of an attempt's lease.
    name_held_for: Seconds,
    sessions: BTreeMap<NodeName, Session>,
    /// Nodes that are to be sent their desired set.
    due: BTreeSet<NodeName>,
    commands: Vec<(NodeName, AgentCommand)>,
    /// The agents that have asked for a renewal of their leases in this round, each with its uptime.
    lease_requests: BTreeMap<NodeName, (AgentId, u64)>,
}

fn describe_machine(heartbeat: &Heartbeat) -> String {
    let hostname = excerpt(&heartbeat.inventory.hostname, 64);
    match heartbeat.inventory.address {
        Some(address) => format!("{hostname} ({address})"),
        None => hostname,
    }
}

impl AgentSessions {
    pub fn new(
        cluster: ClusterId,
        generation: Generation,
        shared_directories: Vec<PathBuf>,
        name_held_for: Seconds,
    ) -> Self {
        Self {
            cluster,
            generation,
            shared_directories,
            name_held_for,
            sessions: BTreeMap::new(),
            due: BTreeSet::new(),
            commands: Vec::new(),
            lease_requests: BTreeMap::new(),
        }
    }

    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// Returns whether this agent speaks for the node. Only one may, since two machines under one
    /// name would each run every job.
    pub fn on_heartbeat(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        heartbeat: &Heartbeat,
        skew: Option<String>,
    ) -> bool {
        let agent = heartbeat.agent.clone();
        let machine = describe_machine(heartbeat);
        match self.sessions.get_mut(node) {
            Some(session) if session.agent == agent => {
                // The holder of the name is still alive, so the duplicate is a clone and no reboot.
                let is_clone =
                    |duplicate: &mut DuplicateAgent| now >= duplicate.since + MAX_MESSAGE_DELAY;
                if let Some(clone) = session.duplicate.take_if(is_clone) {
                    let warning = format!(
                        "two machines have the credential of {node}: {machine} keeps it, and {} is refused as a clone",
                        clone.machine
                    );
                    tracing::warn!("{warning}");
                    session.clone_warning = Some((now, warning.clone()));
                    let why = UserError::new(warning).hint(
                        "delete the clone's state directory, and join it under a name of its own",
                    );
                    let dismissal = AgentCommand::Exit { run: clone.agent.run, why };
                    self.commands.push((node.clone(), dismissal));
                }
                session.last_heartbeat = now;
                session.machine = machine;
                session.skew = skew;
                true
            }
            Some(session)
                if session.agent.boot != agent.boot
                    && now < session.last_heartbeat + self.name_held_for =>
            {
                match &mut session.duplicate {
                    Some(known) if known.agent.boot == agent.boot => known.agent = agent,
                    _ => session.duplicate = Some(DuplicateAgent { agent, machine, since: now }),
                }
                false
            }
            _ => {
                let session = Session {
                    agent,
                    machine,
                    last_heartbeat: now,
                    generation: None,
                    sync: SyncState::Unreported,
                    duplicate: None,
                    clone_warning: None,
                    skew,
                    strays: BTreeMap::new(),
                };
                self.sessions.insert(node.clone(), session);
                true
            }
        }
    }

    /// Whether the node's agent has sent this leader a heartbeat.
    pub fn is_connected(&self, node: &NodeName) -> bool {
        self.sessions.contains_key(node)
    }

    /// Whether the node's agent has had a set that this journal never made.
    pub fn is_ahead(&self, node: &NodeName) -> bool {
        self.sessions.get(node).is_some_and(|session| session.sync == SyncState::Ahead)
    }

    /// The newest set of this cluster that a report's node has had, in this run of its agent or the last.
    pub fn newest_set_in(&self, report: &Report) -> Option<Generation> {
        let before_restart = report.before_restart.as_ref();
        let of_this_cluster = before_restart.filter(|set| set.cluster == self.cluster);
        report.generation.or(of_this_cluster.map(|set| set.generation))
    }

    /// Returns the strays that are new in a report, or `None` if the report is to be ignored.
    pub fn on_report(
        &mut self,
        node: &NodeName,
        report: &Report,
        is_ahead: bool,
    ) -> Option<Vec<AttemptId>> {
        let session = self.sessions.get_mut(node)?;
        if session.agent != report.agent {
            return None;
        }
        if is_ahead || session.sync == SyncState::Ahead {
            session.sync = SyncState::Ahead;
            return None;
        }
        if session.sync == SyncState::Unreported || session.generation != report.generation {
            self.due.insert(node.clone());
        }
        session.sync = SyncState::Synced;
        if let Some(asked_at_ms) = report.asked_at_ms {
            self.lease_requests.insert(node.clone(), (report.agent.clone(), asked_at_ms));
        }

        let mut new_strays = Vec::new();
        // The first incarnation has had no restore or repair, and so has no strays.
        if self.generation.incarnation > 1
            && let Some(strays) = &report.strays
        {
            session.strays.retain(|id, _| strays.contains(id));
            new_strays.extend(strays.iter().filter(|id| !session.strays.contains_key(id)));
            session.strays.extend(new_strays.iter().map(|id| (*id, StrayAction::Leave)));
        }
        Some(new_strays)
    }

    pub fn stop_stray(&mut self, node: &NodeName, stray: AttemptId) {
        if let Some(session) = self.sessions.get_mut(node) {
            session.strays.insert(stray, StrayAction::Stop);
        }
        self.mark_changed(node);
    }

    /// A node that runs a stray attempt of this job.
    pub fn node_of_stray(&self, job: JobId) -> Option<&NodeName> {
        self.sessions
            .iter()
            .find(|(_, session)| session.strays.keys().any(|id| id.job == job))
            .map(|(node, _)| node)
    }

    /// Stops all stray attempts of a job, and returns how many there are.
    pub fn stop_strays(&mut self, job: JobId) -> usize {
        let mut count = 0;
        for (node, session) in &mut self.sessions {
            for (_, action) in session.strays.iter_mut().filter(|(id, _)| id.job == job) {
                *action = StrayAction::Stop;
                session.generation = None;
                self.due.insert(node.clone());
                count += 1;
            }
        }
        count
    }

    /// What an admin should know about a node's agent, and the scheduler need not.
    pub fn warnings(&self, now: Timestamp, node: &NodeName) -> Vec<String> {
        let mut warnings = Vec::new();
        let Some(session) = self.sessions.get(node) else { return warnings };
        if let Some(skew) = &session.skew {
            warnings.push(format!("its clock is {skew} the coordinator's; {CLOCK_SKEW_HINT}"));
        }
        if let Some((at, warning)) = &session.clone_warning
            && now < *at + CLONE_WARNING_LIFE
        {
            warnings.push(warning.clone());
        }
        let stray_jobs: BTreeSet<_> =
            session.strays_to(StrayAction::Leave).map(|id| id.job).collect();
        for job in stray_jobs {
            warnings.push(format!(
                "job {job} began in the time that a restore or a repair has lost, and still runs, untracked; `remuda cancel {job}` stops it"
            ));
        }
        warnings
    }

    /// Warns an incompatible agent, and sends it no more sets, which it might misread.
    pub fn reject(&mut self, node: &NodeName, why: UserError) {
        self.forget(node);
        self.commands.push((node.clone(), AgentCommand::Warn(why)));
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.sessions.remove(node);
    }

    /// Notes that a node's desired set has changed, so that it is sent under a new generation.
    pub fn mark_changed(&mut self, node: &NodeName) {
        if let Some(session) = self.sessions.get_mut(node) {
            session.generation = None;
            self.due.insert(node.clone());
        }
    }

    /// Whether a set is about to be sent under a new generation.
    pub fn has_changed_set(&self) -> bool {
        let mut due = self.due.iter().filter_map(|node| self.sessions.get(node));
        due.any(|session| session.sync == SyncState::Synced && session.generation.is_none())
    }

    pub fn mark_all_changed(&mut self) {
        for (node, session) in &mut self.sessions {
            session.generation = None;
            self.due.insert(node.clone());
        }
    }

    pub fn on_clock_step(&mut self, step: ClockStep) {
        for session in self.sessions.values_mut() {
            step.shift(&mut session.last_heartbeat);
            if let Some(duplicate) = &mut session.duplicate {
                step.shift(&mut duplicate.since);
            }
            if let Some((at, _)) = &mut session.clone_warning {
                step.shift(at);
            }
        }
        self.mark_all_changed();
    }

    /// Answers the round's requests for a lease. Call this after [`Self::take_desired_sets`], so that
    /// each answer names the newest set.
    pub fn take_lease_renewals(
        &mut self,
        time: Option<Timestamp>,
    ) -> Vec<(NodeName, LeaseRenewal)> {
        let mut renewals = Vec::new();
        for (node, (agent, asked_at_ms)) in std::mem::take(&mut self.lease_requests) {
            if let Some(session) = self.sessions.get(&node)
                && session.sync == SyncState::Synced
                && let Some(generation) = session.generation
            {
                let lease = self.name_held_for;
                renewals.push((node, LeaseRenewal { agent, generation, asked_at_ms, lease, time }));
            }
        }
        renewals
    }

    pub fn take_commands(&mut self) -> Vec<(NodeName, AgentCommand)> {
        std::mem::take(&mut self.commands)
    }

    /// Builds the sets that are due. `sequence` is that of the last record in the journal.
    pub fn take_desired_sets(
        &mut self,
        scheduler: &Scheduler,
        sequence: u64,
        roster_revision: u64,
    ) -> Vec<(NodeName, DesiredSet)> {
        self.generation.sequence = sequence;
        let mut sets = Vec::new();
        for node in std::mem::take(&mut self.due) {
            let Some(session) = self.sessions.get_mut(&node) else { continue };
            if session.sync != SyncState::Synced {
                continue;
            }
            // A set that is only repeated keeps its generation, or reports would never catch up.
            let generation = *session.generation.get_or_insert(self.generation);
            let set = DesiredSet {
                cluster: self.cluster.clone(),
                agent: session.agent.clone(),
                generation,
                attempts: scheduler.assignments(&node),
                last_journaled_incident: scheduler.state().incidents_heard(&node),
                shared: self.shared_directories.clone(),
                roster: roster_revision,
                unwanted: session.strays_to(StrayAction::Stop).collect(),
            };
            sets.push((node, set));
        }
        sets
    }
}
