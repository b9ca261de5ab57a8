//! The one binary: parses arguments, calls, and prints.

mod client;
mod commands;
mod dev;
mod files;
mod job_args;
mod login;
mod output;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};
use remuda_common::{ids::JobId, mistake::Mistake};

use crate::{
    client::Client,
    commands::{
        attach, cluster, daemons, jobs, policy, probe, reserve, shares, simulate, submit, users,
        why,
    },
    job_args::JobArgs,
    output::Format,
};

const MISTAKE: u8 = 2;
/// As if SIGPIPE had ended the process.
const BROKEN_PIPE: u8 = 141;

/// A GPU cluster scheduler. To try it on this machine, start `remuda dev`.
#[derive(Parser)]
#[command(name = "remuda", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job, stream its output, and exit with its code. Ctrl-C cancels it
    Run(JobArgs),
    /// Queue a job and print its id
    Submit(JobArgs),
    /// Wait for jobs to end, and exit with the code of the first that did not succeed
    Wait {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
    },
    /// Print a job's output, stdout to stdout and stderr to stderr
    Logs {
        id: JobId,
        /// Go on until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Only this task or role, such as `worker.0`, or index of an array. With several, each line names its task
        #[arg(long)]
        task: Option<String>,
    },
    /// Cancel jobs: SIGTERM, then SIGKILL after the grace period
    Cancel {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
        /// SIGKILL at once, even if the grace period has begun
        #[arg(long)]
        kill: bool,
    },
    /// List your jobs
    Jobs {
        /// Everyone's jobs
        #[arg(short, long)]
        all: bool,
        /// Finished jobs too
        #[arg(long)]
        finished: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show one job
    Show {
        id: JobId,
        /// List an array's tasks from this index on, 1,024 at a time
        #[arg(long, value_name = "INDEX", default_value_t = 0)]
        from: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Say why a job waits, what would let it start, and when it should
    Why {
        id: JobId,
        #[command(flatten)]
        format: Format,
    },
    /// List the nodes
    Nodes(Format),
    /// List the GPUs
    Gpus {
        /// Only those that a job could have now
        #[arg(long)]
        free: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Sum up the cluster, and what needs attention
    Status(Format),
    /// List the classes, with their terms, entitlement, use and queue
    Classes(Format),
    /// Sum up GPU-hours
    Usage(shares::UsageArgs),
    /// Show and change how the cluster is shared
    #[command(subcommand)]
    Policy(policy::Command),
    /// Book whole machines for a window of time
    #[command(subcommand)]
    Reserve(reserve::Command),
    /// Add and list users
    #[command(subcommand)]
    User(users::Command),
    /// Show this machine's GPUs. Needs neither Docker nor NATS
    Probe(probe::Args),
    /// Try the scheduler on a trace. Needs no cluster
    #[command(subcommand)]
    Simulate(simulate::Command),
    /// Run a whole cluster on this machine, in the foreground
    Dev(dev::Args),
    /// Run the coordinator
    Coordinator {
        #[arg(long, value_name = "FILE", default_value = "/etc/remuda/coordinator.toml")]
        config: PathBuf,
    },
    /// Run this machine's agent
    Agent {
        #[arg(long, value_name = "FILE", default_value = "/etc/remuda/agent.toml")]
        config: PathBuf,
    },
    #[command(name = remuda_agent::gpus::PROBE_SUBCOMMAND, hide = true)]
    ReadNvml { library: Option<PathBuf> },
}

fn main() -> ExitCode {
    let error = match block_on(Cli::parse().command) {
        Ok(code) => return ExitCode::from(code),
        Err(error) => error,
    };
    if output::is_broken_pipe(&error) {
        return ExitCode::from(BROKEN_PIPE);
    }
    output::to_stderr(format_args!("error: {error:#}"));
    let is_mistake = |cause: &(dyn std::error::Error + 'static)| {
        cause.is::<Mistake>() || matches!(cause.downcast_ref(), Some(client::Error::Mistake(_)))
    };
    if error.chain().any(is_mistake) { ExitCode::from(MISTAKE) } else { ExitCode::FAILURE }
}

fn block_on(command: Command) -> anyhow::Result<u8> {
    let runtime = runtime_for(&command)?;
    let result = runtime.block_on(run(command));
    // A write to a stalled pipe or disk must not keep the process from ending.
    runtime.shutdown_background();
    result
}

fn runtime_for(command: &Command) -> io::Result<tokio::runtime::Runtime> {
    match command {
        Command::Dev(_) | Command::Coordinator { .. } => {
            tokio::runtime::Builder::new_multi_thread()
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    }
    .enable_all()
    .build()
}

async fn run(command: Command) -> anyhow::Result<u8> {
    let client = Client::from_login;
    match command {
        Command::Run(args) => return submit::run(args).await,
        Command::Wait { ids } => return attach::wait(&client()?, &ids).await,
        Command::Submit(args) => submit::submit(args).await,
        Command::Logs { id, follow, task } => {
            attach::logs(&client()?, id, task.as_deref(), follow).await
        }
        Command::Why { id, format } => why::show(&client()?, id, format).await,
        Command::Simulate(command) => simulate::run(command).await,
        Command::Cancel { ids, kill } => jobs::cancel(&client()?, &ids, kill).await,
        Command::Jobs { all, finished, format } => {
            jobs::list(&client()?, all, finished, format).await
        }
        Command::Show { id, from, format } => jobs::show(&client()?, id, from, format).await,
        Command::Nodes(format) => cluster::nodes(&client()?, format).await,
        Command::Gpus { free, format } => cluster::gpus(&client()?, free, format).await,
        Command::Status(format) => cluster::status(&client()?, format).await,
        Command::Classes(format) => shares::classes(&client()?, format).await,
        Command::Usage(args) => shares::usage(&client()?, args).await,
        Command::Policy(command) => policy::run(&client()?, command).await,
        Command::Reserve(command) => reserve::run(&client()?, command).await,
        Command::User(command) => users::run(&client()?, command).await,
        Command::Probe(args) => probe::show(args).await,
        Command::Dev(args) => dev::run(args).await,
        Command::Coordinator { config } => daemons::coordinator(&config).await,
        Command::Agent { config } => daemons::agent(&config).await,
        Command::ReadNvml { library } => probe::read_nvml(library),
    }
    .map(|()| 0)
}
