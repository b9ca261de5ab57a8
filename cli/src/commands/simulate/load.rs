//! `load`: submits a SYNTH workload as real jobs. Each task is a container that sleeps.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use remuda_client::{Client, routes};
use remuda_common::{
    api::{job_updates::CancelQuery, jobs::JobSummary, submission::Submission},
    base::{
        error::{UserError, excerpt},
        ids::JobId,
        limits,
        text::counted,
        time::Timestamp,
        units::{Bytes, Cpus, Seconds, plain_number},
    },
    job::{
        dependencies::{Condition, Dependency},
        spec::{JobSpec, RoleSpec},
        state::JobState,
    },
};
use remuda_simulator::synth::{Job, Task, Workload};
use serde::Serialize;
use tokio::time::{Instant, sleep_until};

use crate::{
    commands::{
        jobs::{submit, watch},
        simulate,
    },
    exit_code,
    local::signals::Interrupts,
    output::{self, Format},
};

/// Each task's run time is an argument of its array's command, which limits an array's size.
const TASKS_PER_ARRAY: usize = 10_000;
/// Sleeps for as long as the argument at the task's index says.
const SLEEP: [&str; 4] =
    ["/bin/sh", "-c", r#"shift "$REMUDA_TASK_INDEX" && exec sleep "$1""#, "sh"];

#[derive(clap::Args)]
pub struct Args {
    /// A Hadoop SLS SYNTH file
    file: PathBuf,
    /// How many times faster than in the file the workload runs
    #[arg(long, value_name = "N", default_value = "60", value_parser = factor)]
    speed: f64,
    /// Divide each task's CPUs and memory by this, for a small cluster
    #[arg(long, value_name = "N", default_value = "1", value_parser = factor)]
    shrink: f64,
    /// Use this random seed instead of the file's `rand_seed`
    #[arg(long)]
    seed: Option<u64>,
    /// An image that has `sh` and `sleep` [default: no image, so tasks use the nodes' own programs]
    #[arg(long)]
    image: Option<String>,
    /// Submit each job as the user that the file names (for admins)
    #[arg(long)]
    users: bool,
    /// Submit each job to the class that is named after its queue
    #[arg(long)]
    classes: bool,
    #[command(flatten)]
    format: Format,
}

fn factor(text: &str) -> Result<f64, UserError> {
    let factor = plain_number(text)?;
    if !(0.001..=1e9).contains(&factor) {
        return Err(UserError::new("give a number from 0.001 up, such as 60"));
    }
    Ok(factor)
}

/// What `load` prints. The times are real seconds, and count from each job's submission.
#[derive(Serialize)]
struct LoadReport {
    jobs: usize,
    tasks: usize,
    succeeded: usize,
    mean_wait_s: f64,
    mean_completion_s: f64,
    elapsed_s: f64,
}

fn is_stream(job: &Job) -> bool {
    job.kind == "stream"
}

/// Whether a task starts only after the job's other tasks have ended.
fn is_reduce(job: &Job, task: &Task) -> bool {
    !is_stream(job) && task.kind == "reduce"
}

/// Whether two tasks differ in nothing but their run time, and so can be in one array.
fn are_alike(a: &Task, b: &Task) -> bool {
    Task { time_ms: b.time_ms, ..a.clone() } == *b
}

impl Args {
    /// Converts a time in the file to real time.
    fn real_time(&self, milliseconds: u64) -> Duration {
        let seconds = milliseconds as f64 / 1000.0 / self.speed;
        Duration::from_secs_f64(seconds.min(limits::TIME.0 as f64))
    }

    /// An array for tasks that are alike. `start` is when the workload began.
    fn array(&self, job: &Job, tasks: &[&Task], start: Timestamp) -> Result<Submission, UserError> {
        let mut command = SLEEP.map(str::to_owned).to_vec();
        for task in tasks {
            // A stream's tasks restart until the job's time is over.
            let time_ms =
                if is_stream(job) { job.duration_ms.max(task.time_ms) } else { task.time_ms };
            command.push(format!("{:.3}", self.real_time(time_ms).as_secs_f64()));
        }
        let first = tasks[0];
        let shrink = |amount: u64| (amount as f64 / self.shrink) as u64;
        let role = RoleSpec {
            image: self.image.clone(),
            command,
            gpus: first.gpus,
            cpus: Some(Cpus(shrink(Cpus::whole(first.vcores).0)).max(Cpus(100))),
            memory: Some(Bytes(shrink(Bytes::mib(first.memory_mb).0)).max(Bytes::mib(32))),
            ..RoleSpec::default()
        };
        let spec = JobSpec {
            name: excerpt(&format!("{} {}", job.name, first.kind), 100),
            class: if self.classes { Some(job.queue.parse()?) } else { None },
            array: Some(format!("0-{}", tasks.len() - 1).parse()?),
            opportunistic: first.execution_type == "OPPORTUNISTIC",
            deadline: job.deadline_ms.map(|deadline| start + self.real_time(deadline)),
            grace: Seconds(0),
            roles: vec![role],
            ..JobSpec::default()
        };
        let user = if self.users { Some(job.user.parse()?) } else { None };
        Ok(Submission { user, ..Submission::new(spec) })
    }

    /// Submits one job of the workload as arrays, and adds the id of each array to `ids` at once.
    async fn submit_job(
        &self,
        client: &Client,
        job: &Job,
        start: Timestamp,
        ids: &mut Vec<JobId>,
    ) -> anyhow::Result<()> {
        let mut tasks: Vec<&Task> = job.tasks.iter().collect();
        tasks.sort_by_key(|task| (is_reduce(job, task), task.priority));
        let mut before_reduce = Vec::new();
        for alike in tasks.chunk_by(|a, b| are_alike(a, b)) {
            let is_reduce = is_reduce(job, alike[0]);
            for tasks in alike.chunks(TASKS_PER_ARRAY) {
                let mut submission =
                    self.array(job, tasks, start).map_err(|error| error.at(&job.name))?;
                if is_reduce {
                    let dependency = |&job| Dependency { job, condition: Condition::Any };
                    submission.job.after.jobs.extend(before_reduce.iter().map(dependency));
                }
                let submitted = submit::send_quietly(client, routes::submit_job(&submission))
                    .await
                    .with_context(|| format!("cannot submit {}", job.name))?;
                ids.push(submitted.id);
                if !is_reduce {
                    before_reduce.push(submitted.id);
                }
            }
        }
        Ok(())
    }

    /// Submits each job at its time, and waits for them all. `submitted` gets the arrays of each job,
    /// so that the caller can cancel them if this fails or is dropped.
    async fn play(
        &self,
        client: &Client,
        workload: &Workload,
        submitted: &mut Vec<Vec<JobId>>,
    ) -> anyhow::Result<LoadReport> {
        let began = Instant::now();
        let start = SystemTime::now().into();
        for job in workload.jobs.iter().filter(|job| !job.tasks.is_empty()) {
            sleep_until(began + self.real_time(job.submit_ms)).await;
            let position = submitted.len();
            submitted.push(Vec::new());
            self.submit_job(client, job, start, &mut submitted[position]).await?;
        }

        let mut succeeded = 0;
        let mut total_wait = Duration::ZERO;
        let mut total_completion = Duration::ZERO;
        for ids in submitted.iter() {
            let mut arrays = Vec::new();
            for &id in ids {
                arrays.push(watch::until_ended(client, id).await?.summary);
            }
            if arrays.iter().all(|array| array.state == JobState::Succeeded) {
                succeeded += 1;
            }
            let first_start = arrays.iter().filter_map(|array| array.started_at).min();
            let last_end = arrays.iter().filter_map(|array| array.finished_at).max();
            total_wait += since_submission(&arrays, first_start);
            total_completion += since_submission(&arrays, last_end);
        }
        let jobs = submitted.len();
        let mean = |total: Duration| total.as_secs_f64() / jobs.max(1) as f64;
        Ok(LoadReport {
            jobs,
            tasks: workload.jobs.iter().map(|job| job.tasks.len()).sum(),
            succeeded,
            mean_wait_s: mean(total_wait),
            mean_completion_s: mean(total_completion),
            elapsed_s: began.elapsed().as_secs_f64(),
        })
    }
}

/// The time from the submission of a job's first array until `time`, or zero if that never came.
fn since_submission(arrays: &[JobSummary], time: Option<Timestamp>) -> Duration {
    match (arrays.first(), time) {
        (Some(first), Some(time)) => time.since(first.submitted_at),
        _ => Duration::ZERO,
    }
}

/// Gives the exit code, which is a failure unless every job succeeds.
pub async fn run(client: &Client, args: Args) -> anyhow::Result<u8> {
    let workload = Workload::generate(&simulate::source(&args.file)?, args.seed)?;
    output::notes(workload.notes());
    let mut interrupts = Interrupts::catch()?;
    let jobs = counted(workload.jobs.len(), "job");
    let period = Seconds::from(args.real_time(workload.jobs.last().map_or(0, |job| job.submit_ms)));
    output::note(format_args!("submitting {jobs} over {period}; Ctrl-C cancels them"));

    let mut submitted = Vec::new();
    let failure = tokio::select! {
        played = args.play(client, &workload, &mut submitted) => match played {
            Ok(outcome) => {
                args.format.print(&outcome, describe)?;
                let all_succeeded = outcome.succeeded == outcome.jobs;
                return Ok(if all_succeeded { exit_code::SUCCESS } else { exit_code::FAILURE });
            }
            Err(error) => Err(error),
        },
        () = interrupts.next() => Ok(exit_code::CANCELLED),
    };
    // The newest go first, so that none starts because the job before it was cancelled.
    for id in submitted.concat().into_iter().rev() {
        client.send(routes::cancel_job(id, &CancelQuery::default())).await?;
    }
    failure
}

fn describe(outcome: &LoadReport) -> String {
    output::fields([
        ("jobs", format!("{}, of which {} succeeded", outcome.jobs, outcome.succeeded)),
        ("tasks", outcome.tasks.to_string()),
        ("mean wait", format!("{:.1}s", outcome.mean_wait_s)),
        ("mean completion", format!("{:.1}s", outcome.mean_completion_s)),
        ("elapsed", format!("{:.1}s", outcome.elapsed_s)),
    ])
}
