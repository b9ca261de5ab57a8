//! `scancel`: cancels jobs, or sends them a signal.

use std::{collections::BTreeMap, ffi::OsString};

use futures_util::{StreamExt, stream};
use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::{
        job_updates::CancelQuery,
        slurm::{JobQuery, SlurmState, Tasks},
    },
    base::{error::ErrorCode, ids::JobId, signal::signal_name},
    job::{array::Array, slurm::SlurmId},
};
use remuda_wire::session::SignalTarget;

use crate::{
    failure::{Failure, INVALID_JOB_ID, NO_CONTROLLER, Outcome, to_stderr, words_for},
    frontend::Frontend,
    jobs::{self, Entry, Filter, LOAD_JOBS_ERROR, Named},
    options::{Grammar, Options, flag, items, value},
};

const SIGKILL: u8 = 9;
const MAX_SIGNAL: u8 = 64;
/// Fewer than the coordinator lets one user have under way.
const REQUESTS_AT_ONCE: usize = 16;
/// Slurm exits with the low byte of its error's number.
const NO_CONTROLLER_CODE: u8 = 8;
const TRY_AGAIN_CODE: u8 = 228;

const GRAMMAR: Grammar = Grammar {
    command: "scancel",
    usage: "[OPTION...] [JOB[_TASK]...]",
    supported: &[
        value("account", Some('A')),
        flag("batch", Some('b')),
        value("clusters", Some('M')),
        // Every request goes through the heads, and no job has a burst buffer to skip.
        flag("ctld", None),
        flag("hurry", Some('H')),
        flag("full", Some('f')),
        flag("me", None),
        value("name", Some('n')),
        value("nodelist", Some('w')),
        value("partition", Some('p')),
        value("qos", Some('q')),
        flag("quiet", Some('Q')),
        value("reservation", Some('R')),
        value("signal", Some('s')),
        value("state", Some('t')),
        value("user", Some('u')),
        flag("verbose", Some('v')),
    ],
    refused: &[flag("interactive", Some('i')), value("sibling", None), value("wckey", None)],
    aliases: &[("cluster", "clusters"), ("jobname", "name")],
    variables: &[
        ("SCANCEL_ACCOUNT", "account"),
        ("SCANCEL_BATCH", "batch"),
        ("SCANCEL_FULL", "full"),
        ("SCANCEL_INTERACTIVE", "interactive"),
        ("SCANCEL_NAME", "name"),
        ("SCANCEL_PARTITION", "partition"),
        ("SCANCEL_QOS", "qos"),
        ("SCANCEL_STATE", "state"),
        ("SCANCEL_USER", "user"),
        ("SCANCEL_VERBOSE", "verbose"),
        ("SCANCEL_WCKEY", "wckey"),
        ("SLURM_CLUSTERS", "clusters"),
    ],
};

fn read_signal(text: &str) -> Outcome<u8> {
    let name = text.to_uppercase();
    let name = name.trim_start_matches("SIG");
    let is_meant = |number: &u8| signal_name(*number) == Some(name) || name.parse() == Ok(*number);
    (1..=MAX_SIGNAL)
        .find(is_meant)
        .ok_or_else(|| Failure::new(format!("Unknown job signal: {text}")))
}

fn kill_error(id: impl std::fmt::Display, words: &str) -> Failure {
    let failure = Failure::error("scancel", format!("Kill job error on job id {id}: {words}"));
    if words == NO_CONTROLLER { failure.code(NO_CONTROLLER_CODE) } else { failure }
}

/// Reports each failure as it comes. The last one decides the exit code.
async fn for_all(actions: Vec<impl Future<Output = Outcome>>) -> Outcome {
    let mut outcomes = stream::iter(actions).buffered(REQUESTS_AT_ONCE);
    let mut last = Ok(());
    while let Some(outcome) = outcomes.next().await {
        if let Err(Failure { message, code }) = outcome {
            to_stderr(message);
            last = Err(Failure::silent(code));
        }
    }
    last
}

/// A job that is unknown or has ended is no error, as in Slurm.
async fn cancel(
    client: &Client,
    options: &Options,
    job: JobId,
    tasks: Option<Array>,
    kill: bool,
) -> Outcome {
    if options.has("verbose") {
        to_stderr(format_args!("scancel: Terminating job {job}"));
    }
    let mut outcome = match &tasks {
        Some(tasks) => client.send(routes::slurm::cancel_tasks(job, tasks)).await.map(drop),
        None => client.send(routes::cancel_job(job, &CancelQuery { kill })).await.map(drop),
    };
    let is_unknown = |outcome: &Result<(), Error>| {
        outcome.as_ref().is_err_and(|error| error.code() == Some(ErrorCode::NotFound))
    };
    // The number may be the `SLURM_JOB_ID` of an array's task.
    if is_unknown(&outcome)
        && tasks.is_none()
        && let Some(id) = SlurmId::of_task_number(job)
        && let Some(task) = Array::of(id.task, None)
    {
        outcome = client.send(routes::slurm::cancel_tasks(id.job, &task)).await.map(drop);
    }
    match outcome {
        Err(error) if error.code() == Some(ErrorCode::NotFound) || has_ended(&error) => Ok(()),
        Err(error) => Err(kill_error(job, words_for(&error)).because(error)),
        Ok(()) => Ok(()),
    }
}

fn has_ended(error: &Error) -> bool {
    error.code() == Some(ErrorCode::Conflict)
}

/// What to cancel of each job: `None` for all of it, or else lists of its tasks.
type Targets = BTreeMap<JobId, Option<Vec<Array>>>;

/// An array is cancelled as a whole if nothing of it is to go on.
fn targets_among(
    entries: &[Entry],
    named: &Named,
    is_selected: impl Fn(&Entry) -> bool,
) -> Targets {
    let mut targets = Targets::new();
    for of_job in entries.chunk_by(|a, b| a.job.id == b.job.id) {
        let job = of_job[0].job.id;
        if of_job.iter().all(&is_selected) && named.jobs.get(&job).is_none_or(Option::is_none) {
            targets.insert(job, None);
            continue;
        }
        let selected = || of_job.iter().filter(|entry| is_selected(entry));
        let mut lists: Vec<_> =
            Array::of(selected().filter_map(|entry| entry.id().task), None).into_iter().collect();
        for entry in selected() {
            if let Tasks::Several(tasks) = &entry.row.tasks {
                // The waiting tasks are sent first, so that they seldom start in place of the others.
                lists.insert(0, tasks.clone());
            }
        }
        targets.insert(job, Some(lists));
    }
    targets
}

async fn cancel_all(client: &Client, options: &Options, targets: Targets, kill: bool) -> Outcome {
    let mut actions = Vec::new();
    // Later jobs are sent first, so that they seldom start in the room of the earlier ones.
    for (job, lists) in targets.into_iter().rev() {
        match lists {
            None => actions.push(cancel(client, options, job, None, kill)),
            Some(lists) => actions.extend(
                lists.into_iter().map(|tasks| cancel(client, options, job, Some(tasks), kill)),
            ),
        }
    }
    for_all(actions).await
}

async fn signal(
    frontend: &impl Frontend,
    client: &Client,
    options: &Options,
    entry: &Entry,
    number: u8,
) -> Outcome {
    let running = entry.run().map_or(&[][..], |run| &run.running_tasks);
    if running.is_empty() {
        return Err(kill_error(entry.written_id(), "Job can not be altered now, try again later")
            .code(TRY_AGAIN_CODE));
    }
    // Only a script has steps. Any other job's command gets the signal itself.
    let target = if options.has("full") {
        SignalTarget::All
    } else if options.has("batch") || !entry.job.is_batch {
        SignalTarget::Main
    } else {
        SignalTarget::Steps
    };
    for &task in running {
        let sent = frontend.signal(client, entry.job.id, task, number, target).await;
        sent.map_err(|error| kill_error(entry.written_id(), words_for(&error)).because(error))?;
    }
    Ok(())
}

pub async fn run(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let options = GRAMMAR.read(words)?;
    options.refuse_empty_values(GRAMMAR.supported)?;
    let ids = options.operands.iter().flat_map(|operand| items(operand));
    let mut named =
        Named::read(ids).map_err(|word| options.error(format!("Invalid job id {word}")))?;
    let number = options.value("signal").map(read_signal).transpose()?;
    let filter = Filter::of(&options)?;
    let mut states = jobs::read_states(&options.list("state")).map_err(|word| {
        Failure::new(format!("Invalid job state specified: {word}\nValid job states are PENDING, RUNNING, and SUSPENDED"))
    })?;
    if states.contains(&SlurmState::Running) {
        states.push(SlurmState::Configuring);
    }
    let mut query = JobQuery {
        users: options.users("user", "Invalid user name")?,
        only_own: options.has("me"),
        names: options.value("name").map(str::to_owned).into_iter().collect(),
        ..JobQuery::default()
    };
    let has_filter = !(filter.is_empty() && query.users.is_empty() && query.names.is_empty())
        || query.only_own
        || options.has("state");
    if named.jobs.is_empty() && !has_filter {
        return Err(options.error("No job identification provided"));
    }
    // An operator may cancel anyone's jobs, but does so only by naming the job or its user.
    query.only_own |= named.jobs.is_empty() && query.users.is_empty();
    let kill = number == Some(SIGKILL) && !options.has("batch");
    let signal_to_send = if kill { None } else { number };

    let client = jobs::connect(frontend, LOAD_JOBS_ERROR)?;
    if signal_to_send.is_none() && !has_filter {
        return cancel_all(&client, &options, named.jobs, kill).await;
    }
    let entries = jobs::load(&client, query, &mut named, LOAD_JOBS_ERROR).await?;
    let is_selected = |entry: &Entry| {
        filter.selects(entry) && (!options.has("state") || states.contains(&entry.row.state))
    };
    let Some(number) = signal_to_send else {
        return cancel_all(&client, &options, targets_among(&entries, &named, is_selected), kill)
            .await;
    };
    // Tasks that wait are passed over, unless they are all that is named.
    let has_run = |entry: &Entry| {
        entries.iter().any(|other| other.job.id == entry.job.id && other.run().is_some())
    };
    let is_due = |entry: &&Entry| {
        is_selected(entry) && (entry.run().is_some() || !(has_filter || has_run(entry)))
    };
    let signals = entries
        .iter()
        .filter(is_due)
        .map(|entry| signal(frontend, &client, &options, entry, number));
    for_all(signals.collect()).await?;
    match named.jobs.keys().find(|job| entries.iter().all(|entry| entry.job.id != **job)) {
        Some(job) if !has_filter && !options.has("quiet") => Err(kill_error(job, INVALID_JOB_ID)),
        _ => Ok(()),
    }
}
