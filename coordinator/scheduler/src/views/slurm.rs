//! Jobs in Slurm's terms: one row for a job, or for each task of an array.

use std::collections::BTreeSet;

use remuda_common::{
    api::{
        fit_error::Remedy,
        pending_reason::PendingReason,
        policy_reason::PolicyReason,
        slurm::{Details, End, Reason, Row, Run, Size, SlurmJob, SlurmState, Tasks},
    },
    base::{
        error::excerpt,
        ids::NodeName,
        limits,
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    job::{
        ending::{Ending, Exit},
        slurm::ClassNames,
        spec::JobSpec,
        state::JobState,
    },
    policy::{Class, Policy},
};

use crate::state::job::{Attempt, Job, Stop};

/// A shell gives this plus the signal's number as the code of a process that a signal has killed.
const SIGNAL_BASE: i32 = 128;

fn state_of_ending(ending: &Ending) -> (SlurmState, Reason) {
    match ending {
        &Ending::SUCCESS => (SlurmState::Completed, Reason::None),
        Ending::Exited { signal: None, .. } => (SlurmState::Failed, Reason::NonZeroExitCode),
        Ending::Cancelled { .. } => (SlurmState::Cancelled, Reason::None),
        Ending::DependencyFailed { .. } => {
            (SlurmState::Cancelled, Reason::DependencyNeverSatisfied)
        }
        Ending::TimeLimit { .. } | Ending::BookingEnded { .. } => {
            (SlurmState::Timeout, Reason::TimeLimit)
        }
        Ending::OutOfMemory { .. } | Ending::OverGpuMemory { .. } | Ending::Outgrew { .. } => {
            (SlurmState::OutOfMemory, Reason::OutOfMemory)
        }
        Ending::NodeLost { .. }
        | Ending::NodeFault { .. }
        | Ending::Interrupted { .. }
        | Ending::GpuFault { .. }
        | Ending::GpuError { .. } => (SlurmState::NodeFail, Reason::NodeDown),
        Ending::Preempted | Ending::Idle { .. } => (SlurmState::Preempted, Reason::None),
        Ending::Exited { .. }
        | Ending::ImageMissing { .. }
        | Ending::CannotStart { .. }
        | Ending::StagingFailed { .. } => (SlurmState::Failed, Reason::JobLaunchFailure),
        Ending::OverScratch { .. }
        | Ending::OutputsLost { .. }
        | Ending::TasksFailed { .. }
        | Ending::AskedToRequeue => (SlurmState::Failed, Reason::None),
    }
}

/// `exit` is that of the script's own task, if that has run.
fn end_of(ending: &Ending, at: Timestamp, exit: Option<&Exit>) -> End {
    let (code, signal) = match (ending, exit.and_then(Exit::code)) {
        (&Ending::Exited { signal: Some(signal), .. }, _) => (0, signal),
        (&Ending::Exited { code, .. }, _) => (code, 0),
        (_, Some(code @ 129..=192)) => (0, (code - SIGNAL_BASE) as u8),
        (_, Some(code @ 1..)) => (code, 0),
        // A client that reads only the code must not take a failure for a success.
        _ => (i32::from(state_of_ending(ending).0 == SlurmState::Failed), 0),
    };
    let cancelled_by = match ending {
        Ending::Cancelled { by } => Some(by.clone()),
        _ => None,
    };
    End { at, code, signal, cancelled_by, cancelled_by_uid: None }
}

/// Slurm's word for why a job waits.
pub(super) fn reason_to_wait(job: &Job, waiting: Option<&PendingReason>) -> Reason {
    let blocking = job.blocking_reason();
    let restraint = blocking.as_ref().or(waiting.and_then(|waiting| waiting.restraint.as_ref()));
    let Some(restraint) = restraint else {
        let remedy = waiting.and_then(|waiting| Some(waiting.refusal.as_ref()?.remedy()));
        return match remedy {
            Some(Remedy::Repair) => Reason::ReqNodeNotAvail,
            _ => Reason::Resources,
        };
    };
    match restraint {
        PolicyReason::Held { by } if *by == job.accepted.user.name => Reason::JobHeldUser,
        PolicyReason::Held { .. }
        | PolicyReason::MayHaveRun
        | PolicyReason::MayHaveFinished
        | PolicyReason::NoAccess { .. } => Reason::JobHeldAdmin,
        PolicyReason::Paused | PolicyReason::AwaitingReview => Reason::PartitionDown,
        PolicyReason::After { .. } => Reason::Dependency,
        PolicyReason::BackOff { .. } | PolicyReason::NotBefore { .. } => Reason::BeginTime,
        PolicyReason::OverQuota { .. } | PolicyReason::QuotaHeldFor { .. } => {
            Reason::QOSResourceLimit
        }
        PolicyReason::Preempting { .. } => Reason::Resources,
        PolicyReason::BeforeBooking { .. } => Reason::Reservation,
        PolicyReason::Behind { .. } => Reason::Priority,
        PolicyReason::ArrayLimit { .. }
        | PolicyReason::InitialCap { .. }
        | PolicyReason::Doubling { .. }
        | PolicyReason::WorkEndsFirst { .. }
        | PolicyReason::NoTaskWorks { .. } => Reason::JobArrayTaskLimit,
    }
}

/// Returns `None` if there are no attempts.
fn run_of<'a>(
    attempts: impl Iterator<Item = &'a Attempt>,
    started_at: Option<Timestamp>,
) -> Option<Box<Run>> {
    let mut attempts = attempts.peekable();
    let mut run = Run {
        nodes: Vec::new(),
        running_tasks: Vec::new(),
        size: Size::default(),
        started_at: started_at.unwrap_or(attempts.peek()?.placed_at),
        peak_memory: None,
    };
    for attempt in attempts {
        let grant = attempt.original_grant();
        if !run.nodes.contains(&grant.node) {
            run.nodes.push(grant.node.clone());
            run.size.nodes += 1;
        }
        run.size.cpus += grant.cpus;
        run.size.memory += grant.memory;
        run.size.gpus += grant.gpu_amount();
        let peak_memory = attempt.used.as_ref().and_then(|used| used.peak_memory_bytes);
        run.peak_memory = run.peak_memory.max(peak_memory);
        if attempt.started_at.is_some() && attempt.exit.is_none() && attempt.released.is_none() {
            run.running_tasks.push(attempt.id.task);
        }
    }
    Some(run.into())
}

fn pending_row(tasks: Tasks, reason: Reason, restarts: u32) -> Row {
    Row { tasks, state: SlurmState::Pending, reason, run: None, end: None, restarts }
}

/// The row of tasks that have ended without a run of their own.
fn unstarted_row(tasks: Tasks, ending: &Ending, at: Timestamp) -> Row {
    let (_, reason) = state_of_ending(ending);
    let end = Some(End { code: 0, ..end_of(ending, at, None) });
    Row { tasks, state: SlurmState::Cancelled, reason, run: None, end, restarts: 0 }
}

impl Attempt {
    fn task_row(&self, state: SlurmState, reason: Reason, end: Option<End>) -> Row {
        let run = run_of([self].into_iter(), self.started_at);
        let restarts = self.id.number.saturating_sub(1);
        Row { tasks: Tasks::One(self.id.task), state, reason, run, end, restarts }
    }

    /// The row of an array's task, if this attempt, which ended at `at`, was the task's last.
    pub fn final_slurm_row(&self, at: Timestamp) -> Option<Row> {
        let Some(Stop::End(ending)) = &self.stop else { return None };
        let (state, reason) = state_of_ending(ending);
        Some(self.task_row(state, reason, Some(end_of(ending, at, self.exit.as_ref()))))
    }
}

fn requested_size(spec: &JobSpec) -> Size {
    let mut size = Size::default();
    for role in &spec.roles {
        let tasks = u64::from(role.replicas);
        size.nodes += if role.one_per_node { role.replicas } else { 1 };
        size.cpus += role.cpus.unwrap_or(Cpus::whole(1)).share(tasks, 1);
        size.memory += role.memory.unwrap_or_default().share(tasks, 1);
        size.gpus += role.gpus.share(tasks, 1);
    }
    size
}

fn details_of(spec: &JobSpec) -> Option<Box<Details>> {
    let role = spec.roles.first()?;
    let batch = spec.slurm.as_deref();
    let names = |nodes: &BTreeSet<NodeName>| nodes.iter().map(NodeName::to_string).collect();
    Some(Box::new(Details {
        comment: batch.and_then(|batch| batch.comment.clone()),
        command: role.command.first().map(|program| excerpt(program, limits::PATH_BYTES)),
        workdir: role.workdir.clone(),
        stdout: batch.and_then(|batch| batch.stdout.clone()),
        stderr: batch.and_then(|batch| batch.stderr.clone()),
        after: spec.after.clone(),
        features: role.features.iter().cloned().collect(),
        hosts: names(&role.hosts),
        exclude: names(&role.exclude),
        tasks: batch.and_then(|batch| {
            batch.ntasks.or(batch.ntasks_per_node.map(|each| each.saturating_mul(role.replicas)))
        }),
        cpus_per_task: batch.and_then(|batch| batch.cpus_per_task),
        memory_per_cpu: batch.and_then(|batch| batch.memory_per_cpu_bytes),
        scratch: role.scratch.unwrap_or(Bytes(0)),
        is_exclusive: spec.exclusive,
        may_requeue: spec.retries.requeue.unwrap_or(true),
    }))
}

impl Job {
    fn gang_row(&self, reason: Reason) -> Row {
        let restarts = self.round.saturating_sub(self.stage + 1);
        let run = || run_of(self.attempts(), self.started_at);
        if let Some(finish) = &self.finish {
            let (state, reason) = state_of_ending(&finish.ending);
            let has_run = self.started_at.is_some();
            let exit = self.attempts().next().and_then(|attempt| attempt.exit.as_ref());
            let end = Some(end_of(&finish.ending, finish.at, exit.filter(|_| has_run)));
            let run = if has_run { run() } else { None };
            return Row { tasks: Tasks::Whole, state, reason, run, end, restarts };
        }
        let state = match self.state() {
            JobState::Pending => {
                return pending_row(Tasks::Whole, reason, self.round.saturating_sub(self.stage));
            }
            _ if self.stopping.is_some() => SlurmState::Completing,
            JobState::Starting => SlurmState::Configuring,
            _ => SlurmState::Running,
        };
        Row { tasks: Tasks::Whole, state, reason: Reason::None, run: run(), end: None, restarts }
    }

    /// The rows of an array, apart from those of tasks that have run to their end.
    fn array_rows(&self, reason: Reason) -> Vec<Row> {
        let waiting_row = |tasks, restarts| match &self.finish {
            Some(finish) => unstarted_row(tasks, &finish.ending, finish.at),
            None => pending_row(tasks, reason, restarts),
        };
        let mut rows = Vec::new();
        if let Some(tasks) = self.unbegun_tasks() {
            rows.push(waiting_row(Tasks::Several(tasks), 0));
        }
        for (&task, attempt) in &self.attempts {
            let state = match attempt {
                _ if attempt.exit.is_some() => {
                    rows.push(waiting_row(Tasks::One(task), attempt.id.number));
                    continue;
                }
                _ if attempt.stop.is_some() => SlurmState::Completing,
                _ if attempt.started_at.is_none() => SlurmState::Configuring,
                _ => SlurmState::Running,
            };
            rows.push(attempt.task_row(state, Reason::None, None));
        }
        if let Some(cancelled) = self.growth.as_ref().and_then(|growth| growth.cancelled.as_ref()) {
            let ending = Ending::Cancelled { by: cancelled.by.clone() };
            for &task in &cancelled.while_waiting {
                rows.push(unstarted_row(Tasks::One(task), &ending, cancelled.at));
            }
        }
        rows
    }

    /// The names that the job's script gives, or else the first ones of the job's class.
    pub fn slurm_class_names(&self, policy: &Policy) -> ClassNames {
        let batch = self.accepted.spec.slurm.as_deref();
        let class_name = self.class();
        let class = policy.classes.get(&class_name);
        let name_of = |stated: Option<&String>, aliases: fn(&Class) -> &Vec<String>| {
            let name = stated.or(class.and_then(|class| aliases(class).first()));
            // Every user sees these names, and a script may state any text.
            excerpt(name.map_or(class_name.as_str(), String::as_str), limits::JOB_NAME_CHARACTERS)
        };
        ClassNames {
            partition: name_of(batch.and_then(|batch| batch.partitions.first()), |class| {
                &class.partitions
            }),
            account: name_of(batch.and_then(|batch| batch.account.as_ref()), |class| {
                &class.accounts
            }),
            qos: name_of(batch.and_then(|batch| batch.qos.as_ref()), |class| &class.qos),
        }
    }

    /// The job as Slurm's commands show it. `reason` is for any part of it that waits. History has the
    /// rows of an array's tasks that have run to their end.
    pub fn in_slurm_terms(&self, policy: &Policy, reason: Reason, with_details: bool) -> SlurmJob {
        let spec = &self.accepted.spec;
        let user = &self.accepted.user;
        let batch = spec.slurm.as_deref();
        let ClassNames { partition, account, qos } = self.slurm_class_names(policy);
        SlurmJob {
            id: self.id,
            name: spec.name.clone(),
            user: user.name.clone(),
            uid: user.uid,
            gid: user.gid,
            partition,
            account,
            qos,
            submitted_at: self.submitted_at,
            time_limit: spec.time_limit,
            begin: spec.begin(),
            booking: spec.booking,
            priority: spec.priority,
            is_batch: batch.is_some(),
            request: requested_size(spec),
            details: if with_details { details_of(spec) } else { None },
            rows: if self.is_array() {
                self.array_rows(reason)
            } else {
                vec![self.gang_row(reason)]
            },
        }
    }
}
