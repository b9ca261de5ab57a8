//! All that the leader knows, and the changes that people ask of it. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use remuda_common::{
    api::{
        audit::AuditEntry,
        monitoring::{ClusterEvent, TaskPoint},
        nodes::NodeView,
    },
    base::{
        error::UserError,
        ids::{ClusterId, IdempotencyKey, JobId, NodeName},
        time::Timestamp,
        url::WebUrl,
    },
    job::{ending::Exit, spec::Accepted},
    node::state::NodeState,
    protocol::{
        agent::{Ended, Generation, Observed, Report},
        enrollment::MachineKind,
        heads::Roster,
        telemetry::{Heartbeat, NodeUsage},
    },
};
use remuda_scheduler::{
    AdmittedJob, Event, Input, Job, Load, Scheduler, Settings, State, SubmitOptions,
};
use tokio::sync::watch;

use crate::{
    auth::accounts::AccountChange,
    journal::{
        record::{Change, Receipt, Registry},
        snapshots::Snapshot,
    },
    leader::{agent_sessions::Agents, queue_size::QueueSize, time_series::Recent},
    monitoring::publisher::Announcer,
};

const AHEAD: &str = "it has heard from a later journal than the head has, which must have been set back; its jobs run on, and `remuda repair` on a head takes them up";

pub(crate) struct Cluster {
    pub scheduler: Scheduler,
    pub registry: Registry,
    pub agents: Agents,
    pub recent: Recent,
    /// Applied here, and not yet in the journal.
    unwritten: Vec<Change>,
    /// For monitors, once those are.
    announcer: Announcer,
    /// Dropping a sender wakes those who watch its job.
    watchers: BTreeMap<JobId, watch::Sender<()>>,
    /// Jobs whose watchers are to be woken once this round is written.
    stirred: BTreeSet<JobId>,
    queue: QueueSize,
    /// This round is to be written even if it changes nothing. That proves that no other coordinator leads.
    pub wants_proof: bool,
    pub wants_snapshot: bool,
    /// After a restore or a repair: until when nothing starts, unless these nodes have all said what they run.
    settling: Option<(Timestamp, BTreeSet<NodeName>)>,
}

/// A submission that has passed the checks that need no state.
pub(crate) struct Ticket {
    pub accepted: Accepted,
    pub options: SubmitOptions,
    /// With the checksum of the request.
    pub key: Option<(IdempotencyKey, u32)>,
    pub audit: Option<AuditEntry>,
}

impl Cluster {
    /// `newest` is of the record with which this leader has taken over.
    pub fn new(
        now: Timestamp,
        settings: Settings,
        shared: Vec<PathBuf>,
        (registry, state): (Registry, State),
        (cluster, newest): (ClusterId, Generation),
    ) -> Self {
        let agents = Agents::new(cluster, newest, shared, settings.suspect_after);
        let settles_until =
            registry.went_back_at.map(|at| at + settings.lost_after).filter(|until| now < *until);
        let scheduler = Scheduler::new(now, settings, state);
        // A job that waits in the state that it went back to may be running by now.
        let settling = settles_until.map(|until| {
            let nodes = scheduler.nodes().into_iter().filter(|node| node.state != NodeState::Lost);
            (until, nodes.map(|node| node.name).collect())
        });
        let mut queue = QueueSize::default();
        for job in scheduler.state().jobs_after(JobId::NONE) {
            queue.count(job);
        }
        let (recent, unwritten, announcer, watchers, stirred) = Default::default();
        Self {
            scheduler,
            registry,
            agents,
            recent,
            unwritten,
            announcer,
            watchers,
            stirred,
            queue,
            wants_proof: false,
            wants_snapshot: false,
            settling,
        }
    }

    /// With notes for its submitter.
    pub fn submit(
        &mut self,
        now: Timestamp,
        ticket: Ticket,
    ) -> Result<(JobId, Vec<String>), UserError> {
        let user = ticket.accepted.user.name.clone();
        // They may have been removed while this waited its turn.
        if self.registry.accounts.was_removed(&user) {
            return Err(UserError::new(format!("{user} has been removed from the cluster")));
        }
        if let Some((key, checksum)) = &ticket.key
            && let Some(receipt) = self.registry.receipts.find(&user, key)
        {
            if receipt.checksum != *checksum {
                let fault =
                    format!("the key {key} was used for job {}, which differs", receipt.job);
                return Err(UserError::new(fault).hint("give each job a key of its own"));
            }
            return Ok((receipt.job, Vec::new()));
        }
        let admitted = self.plan_submission(ticket.accepted, ticket.options)?;
        let notes = self.scheduler.submission_notes(now, &admitted);
        let job = self.scheduler.commit_submission(now, admitted);
        if let Some(job) = self.scheduler.state().job(job) {
            self.queue.count(job);
        }
        let detail = Some(format!("job {job}, as {user}"));
        self.collect(now, ticket.key.map(|(key, checksum)| Receipt { user, key, checksum, job }));
        if let Some(entry) = ticket.audit {
            self.record(Change::Audited { job, entry: AuditEntry { detail, ..entry } });
        }
        Ok((job, notes))
    }

    /// Makes every check that a new job must pass, and changes nothing. A dry run stops here.
    pub fn plan_submission(
        &self,
        accepted: Accepted,
        options: SubmitOptions,
    ) -> Result<AdmittedJob, UserError> {
        self.queue.require_room()?;
        self.check_references(&accepted)?;
        Ok(self.scheduler.plan_submission(accepted, options)?)
    }

    /// Its secrets must exist, and its webhook be allowed.
    fn check_references(&self, Accepted { user, spec, .. }: &Accepted) -> Result<(), UserError> {
        let mut names = spec.secret_names();
        if let Some(name) = names.find(|name| self.registry.secret(&user.name, name).is_none()) {
            return Err(UserError::new(format!("{} has no secret {name}", user.name))
                .hint(format!("store it with `remuda secret set {name}`")));
        }
        spec.webhook.iter().try_for_each(|url| self.check_webhook(url))
    }

    pub fn check_webhook(&self, url: &WebUrl) -> Result<(), UserError> {
        let hosts = &self.scheduler.state().policy().webhook_hosts;
        if url.is_among(hosts) {
            return Ok(());
        }
        Err(UserError::new(format!("the policy allows no webhook to {url}")).hint(
            if hosts.is_empty() {
                "an admin allows hosts with the policy's `webhook_hosts`".to_owned()
            } else {
                format!("it allows {}", hosts.join(", "))
            },
        ))
    }

    /// A change that alters what a job's record takes.
    pub fn amend(
        &mut self,
        now: Timestamp,
        job: JobId,
        step: impl FnOnce(&mut Scheduler) -> Result<(), UserError>,
    ) -> Result<(), UserError> {
        self.decide(now, step)?;
        if let Some(job) = self.scheduler.state().job(job) {
            self.queue.count(job);
        }
        Ok(())
    }

    pub fn decide<T>(&mut self, now: Timestamp, step: impl FnOnce(&mut Scheduler) -> T) -> T {
        let outcome = step(&mut self.scheduler);
        self.collect(now, None);
        outcome
    }

    pub fn handle(&mut self, now: Timestamp, input: Input) {
        self.decide(now, |scheduler| scheduler.handle(now, input));
    }

    pub fn advance(&mut self, now: Timestamp) {
        if !self.is_settling(now) {
            self.decide(now, |scheduler| scheduler.advance(now));
        }
    }

    pub fn is_settling(&self, now: Timestamp) -> bool {
        self.settling.as_ref().is_some_and(|(until, awaited)| {
            now < *until && awaited.iter().any(|node| self.has_joined(node))
        })
    }

    pub fn snapshot(&self, sequence: u64, at: Timestamp) -> Snapshot {
        Snapshot {
            sequence,
            at: Some(at),
            registry: self.registry.clone(),
            records: self.scheduler.state().records().clone(),
        }
    }

    pub fn node(&self, now: Timestamp, name: &NodeName) -> Option<NodeView> {
        let mut node = self.scheduler.node(name)?;
        node.warnings.extend(self.agents.warnings(now, name));
        Some(node)
    }

    /// NATS hears of a revocation a moment after the journal does.
    fn has_joined(&self, node: &NodeName) -> bool {
        self.registry.accounts.machine(MachineKind::Node, node).is_some()
    }

    pub fn heartbeat(
        &mut self,
        now: Timestamp,
        node: NodeName,
        heartbeat: Heartbeat,
        skew: Option<String>,
    ) {
        if self.has_joined(&node) && self.agents.admit(now, &node, &heartbeat, skew) {
            self.handle(
                now,
                if self.agents.is_ahead(&node) {
                    Input::Unintelligible { node, fault: AHEAD.to_owned() }
                } else {
                    Input::Heartbeat { node, inventory: heartbeat.inventory }
                },
            );
        }
    }

    pub fn too_far_apart(&mut self, now: Timestamp, node: NodeName, why: UserError) {
        if self.has_joined(&node) {
            let fault = [Some(why.message.clone()), why.hint.clone()]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join("; ");
            self.agents.turn_away(&node, why);
            self.handle(now, Input::Unintelligible { node, fault });
        }
    }

    pub fn report(&mut self, now: Timestamp, node: NodeName, report: Report) {
        let is_ahead =
            report.generation.is_some_and(|set| !self.registry.has_led_to(set, self.agents.newest));
        let taken = self.agents.take_report(&node, &report, is_ahead);
        if is_ahead && self.agents.is_ahead(&node) {
            self.handle(now, Input::Unintelligible { node, fault: AHEAD.to_owned() });
        } else if let Some(strays) = taken {
            // An agent that has just started would take a set even from a leader that has been superseded.
            self.wants_proof |= report.generation.is_none();
            for stray in strays {
                if !self.decide(now, |scheduler| scheduler.on_stray_attempt(now, stray)) {
                    self.agents.stop_stray(&node, stray);
                }
            }
            let is_current = report
                .generation
                .is_some_and(|own| own.incarnation == self.agents.newest.incarnation);
            if let Some((_, awaited)) =
                self.settling.as_mut().filter(|_| is_current && report.strays.is_some())
            {
                awaited.remove(&node);
            }
            self.hold_vanished(now, &node, &report);
            let preparing = report.attempts.iter();
            let preparing = preparing.filter(|(_, seen)| {
                matches!(seen, Observed::Preparing(_) | Observed::Saving { .. })
            });
            self.stirred.extend(preparing.map(|(attempt, _)| attempt.job));
            // A task that has died of its GPU must be known for that before its exit is.
            for incident in report.incidents {
                self.handle(now, Input::Incident { node: node.clone(), incident });
            }
            self.handle(now, Input::Report { node, attempts: report.attempts });
        }
    }

    fn hold_vanished(&mut self, now: Timestamp, node: &NodeName, report: &Report) {
        let is_recent = self.settling.as_ref().is_some_and(|(until, _)| now < *until);
        let Some(went_back_at) = self.registry.went_back_at.filter(|_| is_recent) else { return };
        for (id, seen) in &report.attempts {
            let is_its = self
                .scheduler
                .state()
                .live_attempt(*id)
                .is_some_and(|(_, own)| own.grant.node == *node);
            if is_its
                && matches!(
                    seen,
                    Observed::Ended(Ended { exit: Exit::Interrupted { code: None }, .. })
                )
            {
                self.decide(now, |scheduler| scheduler.on_vanished_attempt(now, *id, went_back_at));
            }
        }
    }

    pub fn set_roster(&mut self, roster: Roster) {
        self.record(Change::Heads(
            Roster { revision: self.registry.roster.revision + 1, ..roster }.into(),
        ));
        self.agents.all_changed();
    }

    pub fn usage(&mut self, now: Timestamp, node: NodeName, usage: NodeUsage) {
        let NodeUsage { host, gpus, mut attempts, cached, .. } = usage;
        let state = self.scheduler.state();
        attempts.retain(|own| {
            state.live_attempt(own.id()).is_some_and(|(_, live)| live.grant.node == node)
        });
        for own in &attempts {
            self.recent.add_task(own.id(), TaskPoint { time: now, figures: (&own.now).into() });
        }
        self.handle(now, Input::Load { node, load: Load { host, gpus, attempts, cached } });
    }

    pub fn change_accounts(&mut self, change: AccountChange) {
        self.record(Change::Account(change));
    }

    /// Drops all up to this ordinal, which history now holds.
    pub fn forget_finished(&mut self, count: u64) {
        let is_copied = |job: &&Job| job.finish.as_ref().is_some_and(|end| end.ordinal <= count);
        for job in self.scheduler.state().finished_jobs().take_while(is_copied) {
            self.queue.forget(job.id);
        }
        self.scheduler.forget_finished(count);
    }

    /// A receiver that closes when the job next changes. A finished job never does.
    pub fn watch(&mut self, id: JobId) -> Option<watch::Receiver<()>> {
        self.scheduler.state().job(id).filter(|job| job.finish.is_none())?;
        Some(self.watchers.entry(id).or_default().subscribe())
    }

    pub fn take_unwritten(&mut self, now: Timestamp) -> (Vec<Change>, Vec<ClusterEvent>) {
        (std::mem::take(&mut self.unwritten), self.announcer.take(&self.scheduler, now))
    }

    pub fn wake_watchers(&mut self) {
        for job in std::mem::take(&mut self.stirred) {
            self.watchers.remove(&job);
        }
    }

    fn collect(&mut self, now: Timestamp, mut receipt: Option<Receipt>) {
        for error in self.scheduler.take_invariant_errors() {
            tracing::error!(%error, "the scheduler has a bug");
            if cfg!(test) {
                panic!("{error}");
            }
        }
        for node in self.scheduler.take_changed_nodes().iter() {
            self.agents.changed(node);
        }
        for decision in self.scheduler.take_decisions() {
            self.announcer.hear(&self.scheduler, now, &decision);
            if let Event::IncidentHandled { node, .. } = &decision.event {
                self.agents.changed(node);
            }
            if let Some(job) = decision.event.job() {
                self.stirred.insert(job);
                for node in &decision.nodes {
                    self.agents.changed(node);
                }
            }
            self.record(Change::Decided { event: decision.event, receipt: receipt.take() });
        }
    }

    pub fn record(&mut self, change: Change) {
        self.registry.apply(&change);
        self.unwritten.push(change);
    }
}

#[cfg(test)]
mod admission_tests {
    use remuda_common::{
        base::units::Gpus,
        job::spec::{Identity, JobSpec, RoleSpec},
    };

    use super::*;

    /// Submits the job again and again, each time after a dry run, until both refuse it alike.
    fn submit_until_refused(spec: &JobSpec) -> UserError {
        let now = Timestamp::from_millis(0);
        let journal =
            ("test".parse().unwrap(), Generation { incarnation: 0, sequence: 0, term: 0 });
        let mut cluster =
            Cluster::new(now, Settings::default(), Vec::new(), Default::default(), journal);
        let user = Identity { name: "ada".parse().unwrap(), uid: 1000, gid: 1000, home: None };
        let accepted = Accepted::new(user, spec.clone());
        let options = || SubmitOptions { wait_for_nodes: true, ..SubmitOptions::default() };
        for _ in 0..2000 {
            let dry_run = cluster.plan_submission(accepted.clone(), options());
            let ticket =
                Ticket { accepted: accepted.clone(), options: options(), key: None, audit: None };
            let submission = cluster.submit(now, ticket);
            assert_eq!(dry_run.as_ref().err(), submission.as_ref().err());
            if let Err(error) = submission {
                return error;
            }
        }
        panic!("no limit was reached");
    }

    fn job(replicas: u32) -> JobSpec {
        let command = vec!["true".into()];
        let role = RoleSpec { replicas, gpus: Gpus::whole(8), command, ..RoleSpec::default() };
        JobSpec { name: "test".into(), roles: vec![role], ..JobSpec::default() }
    }

    #[test]
    fn a_dry_run_and_a_submission_agree_when_the_queue_is_full() {
        let error = submit_until_refused(&job(1024));
        assert!(error.message.starts_with("the queue is full"), "{error}");
    }

    #[test]
    fn a_dry_run_and_a_submission_agree_at_the_limit_on_traced_jobs() {
        let error = submit_until_refused(&JobSpec { trace: true, ..job(1) });
        assert!(error.message.ends_with("unfinished jobs with `--trace`"), "{error}");
    }
}
