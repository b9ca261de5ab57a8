//! `load`: a SYNTH workload as real jobs. Each task is a container that sleeps.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use remuda_common::{
    api::{jobs::JobSummary, submission::Submission},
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
    client::Client,
    commands::{
        jobs::{
            follow::{self, CANCELLED},
            submit,
        },
        simulate,
    },
    local::signals::Interrupts,
    output::{self, Format},
};

/// Each task's time is an argument.
const TASKS_PER_ARRAY: usize = 10_000;
const SLEEP: [&str; 4] =
    ["/bin/sh", "-c", r#"shift "$REMUDA_TASK_INDEX" && exec sleep "$1""#, "sh"];

#[derive(clap::Args)]
pub struct Args {
    /// A Hadoop SLS SYNTH file
    file: PathBuf,
    /// How many times faster than in the file everything happens
    #[arg(long, value_name = "N", default_value = "60", value_parser = factor)]
    speed: f64,
    /// Divide each task's CPUs and memory by this, for a small cluster
    #[arg(long, value_name = "N", default_value = "1", value_parser = factor)]
    shrink: f64,
    /// In place of the file's `rand_seed`
    #[arg(long)]
    seed: Option<u64>,
    /// An image with `sh` and `sleep`. By default, the nodes' own
    #[arg(long)]
    image: Option<String>,
    /// For admins: submit each job as the user that the file names
    #[arg(long)]
    users: bool,
    /// Submit each job to the class with the name of its queue
    #[arg(long)]
    classes: bool,
    #[command(flatten)]
    format: Format,
}

fn factor(text: &str) -> Result<f64, UserError> {
    Some(plain_number(text)?)
        .filter(|factor| (0.001..=1e9).contains(factor))
        .ok_or_else(|| UserError::new("give a number from 0.001 up, such as 60"))
}

/// Times are real ones, and count from each job's submission.
#[derive(Serialize)]
struct Outcome {
    jobs: usize,
    tasks: usize,
    succeeded: usize,
    mean_wait_s: f64,
    mean_completion_s: f64,
    elapsed_s: f64,
}

impl Args {
    fn real(&self, milliseconds: u64) -> Duration {
        Duration::from_secs_f64(
            (milliseconds as f64 / 1000.0 / self.speed).min(limits::TIME.0 as f64),
        )
    }

    /// One array for each run of tasks that are alike, with whether it waits for those before it.
    fn arrays(&self, job: &Job, start: Timestamp) -> Result<Vec<(Submission, bool)>, UserError> {
        let is_stream = job.kind == "stream";
        let is_late = |task: &Task| !is_stream && task.kind == "reduce";
        let mut tasks = Vec::from_iter(&job.tasks);
        tasks.sort_by_key(|task| (is_late(task), task.priority));
        let runs = tasks
            .chunk_by(|a, b| Task { time_ms: b.time_ms, ..Task::clone(a) } == **b)
            .flat_map(|run| run.chunks(TASKS_PER_ARRAY));
        let arrays = runs.map(|run| {
            // A stream's tasks start again until the job's time is over.
            let times = run.iter().map(|task| {
                if is_stream { job.duration_ms.max(task.time_ms) } else { task.time_ms }
            });
            let first = run[0];
            let shrunk = |amount: u64| (amount as f64 / self.shrink) as u64;
            let role = RoleSpec {
                image: self.image.clone(),
                command: SLEEP
                    .map(str::to_owned)
                    .into_iter()
                    .chain(times.map(|time| format!("{:.3}", self.real(time).as_secs_f64())))
                    .collect(),
                gpus: first.gpus,
                cpus: Some(Cpus(shrunk(Cpus::whole(first.vcores).0)).max(Cpus(100))),
                memory: Some(Bytes(shrunk(Bytes::mib(first.memory_mb).0)).max(Bytes::mib(32))),
                ..RoleSpec::default()
            };
            let spec = JobSpec {
                name: excerpt(&format!("{} {}", job.name, first.kind), 100),
                class: self.classes.then(|| job.queue.parse()).transpose()?,
                array: Some(format!("0-{}", run.len() - 1).parse()?),
                opportunistic: first.execution_type == "OPPORTUNISTIC",
                deadline: job.deadline_ms.map(|at| start + self.real(at)),
                grace: Seconds(0),
                roles: vec![role],
                ..JobSpec::default()
            };
            let user = self.users.then(|| job.user.parse()).transpose()?;
            Ok((Submission { user, ..Submission::of(spec) }, is_late(first)))
        });
        arrays.collect()
    }

    /// `submitted` has the arrays of each job, whatever becomes of this.
    async fn play(
        &self,
        client: &Client,
        workload: &Workload,
        submitted: &mut Vec<Vec<JobId>>,
    ) -> anyhow::Result<Outcome> {
        let began = Instant::now();
        let start = SystemTime::now().into();
        for job in workload.jobs.iter().filter(|job| !job.tasks.is_empty()) {
            sleep_until(began + self.real(job.submit_ms)).await;
            let position = submitted.len();
            let mut early = Vec::new();
            submitted.push(Vec::new());
            for (mut submission, is_late) in
                self.arrays(job, start).map_err(|mistake| mistake.at(&job.name))?
            {
                submission.job.after.jobs.extend(
                    early
                        .iter()
                        .filter(|_| is_late)
                        .map(|&job| Dependency { job, condition: Condition::Any }),
                );
                let id = submit::send_quietly(client, "jobs", &submission)
                    .await
                    .map_err(|error| error.context(format!("cannot submit {}", job.name)))?
                    .id;
                early.extend((!is_late).then_some(id));
                submitted[position].push(id);
            }
        }
        let mut succeeded = 0;
        let mut waited = Duration::ZERO;
        let mut took = Duration::ZERO;
        for ids in submitted.iter() {
            let mut arrays: Vec<JobSummary> = Vec::new();
            for id in ids {
                arrays.push(follow::until_ended(client, *id, |_| {}).await?);
            }
            let since_submission = |at: Option<Timestamp>| {
                at.zip(arrays.first())
                    .map(|(at, first)| at.since(first.submitted_at))
                    .unwrap_or_default()
            };
            succeeded += usize::from(arrays.iter().all(|array| array.state == JobState::Succeeded));
            waited += since_submission(arrays.iter().filter_map(|array| array.started_at).min());
            took += since_submission(arrays.iter().filter_map(|array| array.finished_at).max());
        }
        let jobs = submitted.len();
        let tasks = workload.jobs.iter().map(|job| job.tasks.len()).sum();
        let mean = |sum: Duration| sum.as_secs_f64() / jobs.max(1) as f64;
        Ok(Outcome {
            jobs,
            tasks,
            succeeded,
            mean_wait_s: mean(waited),
            mean_completion_s: mean(took),
            elapsed_s: began.elapsed().as_secs_f64(),
        })
    }
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<u8> {
    let workload = Workload::generate(&simulate::source(&args.file)?, args.seed)?;
    workload.notes().iter().for_each(output::note);
    let last = Seconds::from(args.real(workload.jobs.last().map_or(0, |job| job.submit_ms)));
    output::note(format_args!(
        "submitting {} over {last}; Ctrl-C cancels them",
        counted(workload.jobs.len(), "job")
    ));
    let mut interrupts = Interrupts::catch()?;
    let mut submitted = Vec::new();
    let failure = tokio::select! {
        played = args.play(client, &workload, &mut submitted) => match played {
            Ok(outcome) => {
                args.format.print(&outcome, describe)?;
                return Ok((outcome.succeeded < outcome.jobs).into());
            }
            Err(error) => Err(error),
        },
        () = interrupts.next() => Ok(CANCELLED),
    };
    for id in submitted.concat().into_iter().rev() {
        client.send(client.post(&format!("jobs/{id}/cancel"))).await?;
    }
    failure
}

fn describe(outcome: &Outcome) -> String {
    output::fields([
        ("jobs", format!("{}, of which {} succeeded", outcome.jobs, outcome.succeeded)),
        ("tasks", outcome.tasks.to_string()),
        ("mean wait", format!("{:.1}s", outcome.mean_wait_s)),
        ("mean completion", format!("{:.1}s", outcome.mean_completion_s)),
        ("elapsed", format!("{:.1}s", outcome.elapsed_s)),
    ])
}
