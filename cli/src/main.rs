//! The `remuda` binary: the command line for users and admins, and the entry point of every service.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `output`, `time_args`, `slurm_hints`: printing, and small helpers for arguments.
//! - `local`: this machine's files, signals, terminal and logging.
//! - `client`, `job_args`: the connection to the user's cluster, and the flags that describe a job.
//! - `commands`, `daemons`, `install`: the everyday commands, the services, and setting up a machine.
//! - `dev`: a whole cluster in one process.

mod client;
mod commands;
mod daemons;
mod dev;
mod install;
mod job_args;
mod local;
mod output;
mod slurm_hints;
mod time_args;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use remuda_common::base::ids::JobId;
use remuda_submit::values::Port;

use crate::{
    client::{Client, is_user_error},
    commands::{
        admin::{audit, bookings, heads, maintenance, policy, tokens, users},
        cluster::{events, portal, probe, shares, status, top},
        completions,
        interactive::{run, shell, ssh},
        jobs::{fetch, files, follow, predict, secrets, show, submit, update, why},
        login,
        simulate::{self, load},
    },
    install::{backup, doctor, init, join, repair},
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
    /// Say what a job is likely to use, and for how long, from earlier runs
    Predict(JobArgs),
    /// Get a terminal on a node, as a job. If the connection drops, it goes on
    Shell(JobArgs),
    /// Resume a shell, or follow another job and forward its ports. Leaving does not stop the job
    Attach {
        id: JobId,
        /// Forward this port too
        #[arg(long)]
        port: Vec<Port>,
    },
    /// Run a command inside a running job
    Exec(shell::ExecArgs),
    /// Print the lines for ~/.ssh/config that let ssh, rsync and VS Code enter your jobs
    SshConfig,
    /// Bring a job's outputs here
    Fetch(fetch::Args),
    /// Show what your jobs keep in the store, or delete it
    Files(files::Args),
    /// Store tokens and registry logins for your jobs
    #[command(subcommand)]
    Secret(secrets::Command),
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
        #[command(flatten)]
        jobs: update::Selection,
        /// SIGKILL at once, even if the grace period has begun
        #[arg(long)]
        kill: bool,
    },
    /// Keep jobs from starting
    Hold(update::Selection),
    /// Let jobs that are held start
    Release(update::Selection),
    /// Change the priority, time limit or class of jobs
    Update(update::UpdateArgs),
    /// Run a finished job again, and print the new job's id
    Retry(update::RetryArgs),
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
    /// Show how a job with `--trace` was scheduled and staged
    Trace {
        id: JobId,
        #[command(flatten)]
        format: Format,
    },
    /// Open the web portal in a browser, logged in
    Portal(portal::Args),
    /// Watch what the running tasks really use
    Top(top::Args),
    /// List what has happened to jobs, nodes and GPUs
    Events(events::Args),
    /// List the nodes
    Nodes(Format),
    /// Start no more jobs on nodes or GPUs, from now or from a set time. Those that run go on
    Drain(maintenance::DrainArgs),
    /// Put drained or quarantined nodes or GPUs back into service
    Resume(maintenance::Targets),
    /// Test and label machines, declare them lost, and remove them
    #[command(subcommand)]
    Node(maintenance::NodeCommand),
    /// List the heads, and remove one that is dead
    #[command(subcommand)]
    Head(heads::Command),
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
    Reserve(bookings::Command),
    /// Add, change, remove and list users
    #[command(subcommand)]
    User(users::Command),
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Token(tokens::Command),
    /// Use a cluster from this machine. On its head and its login hosts you need not
    Login {
        /// By default, it is read from standard input
        token: Option<String>,
    },
    /// Forget this machine's login
    Logout,
    /// List who has changed what, and who was refused
    Audit(audit::Args),
    /// Change how much the coordinator or agents log, while they run
    LogLevel(maintenance::LogLevelArgs),
    /// Make this machine the head of a cluster, and print the command that joins others to it
    Init(Box<init::Args>),
    /// Make this machine a node, a login host or a further head, as its token says
    Join(Box<join::Args>),
    /// Check this machine, and say how to mend what is wrong
    Doctor(Format),
    /// Save all that the cluster keeps, while it runs
    Backup { file: PathBuf },
    /// Bring a cluster back from a backup, on a head that has none
    Restore(backup::RestoreArgs),
    /// Say what the coordinator has found damaged in the journal, and go on with what can be saved
    Repair(repair::Args),
    /// Show this machine's GPUs. Needs neither Docker nor NATS
    Probe(probe::Args),
    /// Try the scheduler on a trace. Needs no cluster
    #[command(subcommand)]
    Simulate(simulate::Command),
    /// Submit a SYNTH workload to this cluster as real containers, with time compressed
    Load(load::Args),
    /// Print completions for a shell, as in `source <(remuda completions bash)`
    Completions { shell: clap_complete::Shell },
    /// Run a whole cluster on this machine, in the foreground
    Dev(dev::Args),
    /// Run the head's nats-server
    Nats,
    /// Run the coordinator
    Coordinator(daemons::Args),
    /// Run this machine's agent
    Agent(daemons::Args),
    /// Run a login host's relay, which tells the coordinator who each local user is
    Relay,
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    #[command(name = ssh::PROXY_SUBCOMMAND, hide = true)]
    SshProxy { host: String },
}

fn main() -> ExitCode {
    let early = probe::as_an_agents_child().or_else(slurm_hints::redirect);
    let error = match early.unwrap_or_else(|| block_on(Cli::parse().command)) {
        Ok(code) => return ExitCode::from(code),
        Err(error) => error,
    };
    if output::is_broken_pipe(&error) {
        return ExitCode::from(BROKEN_PIPE);
    }
    output::to_stderr(format_args!("error: {error:#}"));
    if is_user_error(&error) { ExitCode::from(MISTAKE) } else { ExitCode::FAILURE }
}

fn block_on(command: Command) -> anyhow::Result<u8> {
    remuda_client::bus::provider()
        .as_ref()
        .clone()
        .install_default()
        .map_err(|_| anyhow::anyhow!("TLS is set up twice"))?;
    let runtime = runtime_for(&command)?;
    let result = runtime.block_on(run(command));
    // A write to a stalled pipe or disk must not keep the process from ending.
    runtime.shutdown_background();
    result
}

fn runtime_for(command: &Command) -> io::Result<tokio::runtime::Runtime> {
    match command {
        Command::Dev(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    }
    .enable_all()
    .build()
}

async fn run(command: Command) -> anyhow::Result<u8> {
    let client = Client::from_login;
    match command {
        Command::Run(args) => return run::run(args).await,
        Command::Wait { ids } => return follow::wait(&client()?, &ids).await,
        Command::Shell(mut args) => {
            args.is_shell = true;
            return run::run(args).await;
        }
        Command::Attach { id, port } => return shell::attach(&client()?, id, &port).await,
        Command::Exec(args) => return shell::exec(&client()?, args).await,
        Command::Load(args) => return load::run(&client()?, args).await,
        Command::SshConfig => ssh::print_config(),
        Command::SshProxy { host } => ssh::proxy(client()?, &host).await,
        Command::Fetch(args) => fetch::run(&client()?, args).await,
        Command::Files(args) => files::run(&client()?, args).await,
        Command::Secret(command) => secrets::run(&client()?, command).await,
        Command::Hold(jobs) => jobs.apply(&client()?, "hold").await,
        Command::Release(jobs) => jobs.apply(&client()?, "release").await,
        Command::Update(args) => update::update(&client()?, args).await,
        Command::Retry(args) => update::retry(&client()?, args).await,
        Command::Trace { id, format } => show::trace(&client()?, id, format).await,
        Command::Completions { shell } => completions::completions(&Cli::command(), shell),
        Command::ManPages { folder } => completions::man_pages(&Cli::command(), &folder),
        Command::Submit(args) => submit::submit(args).await,
        Command::Logs { id, follow, task } => {
            follow::logs(&client()?, id, task.as_deref(), follow).await
        }
        Command::Why { id, format } => why::show(&client()?, id, format).await,
        Command::Simulate(command) => simulate::run(command).await,
        Command::Cancel { jobs, kill } => {
            jobs.apply(&client()?, &format!("cancel?kill={kill}")).await
        }
        Command::Jobs { all, finished, format } => {
            show::list(&client()?, all, finished, format).await
        }
        Command::Show { id, from, format } => show::show(&client()?, id, from, format).await,
        Command::Nodes(format) => status::nodes(&client()?, format).await,
        Command::Gpus { free, format } => status::gpus(&client()?, free, format).await,
        Command::Status(format) => status::status(&client()?, format).await,
        Command::Classes(format) => shares::classes(&client()?, format).await,
        Command::Usage(args) => shares::usage(&client()?, args).await,
        Command::Policy(command) => policy::run(&client()?, command).await,
        Command::Reserve(command) => bookings::run(&client()?, command).await,
        Command::User(command) => users::run(&client()?, command).await,
        Command::Probe(args) => probe::show(args).await,
        Command::Dev(args) => dev::run(args).await,
        Command::Coordinator(args) => daemons::coordinator(args).await,
        Command::Nats => daemons::nats().await,
        Command::Relay => daemons::relay().await,
        Command::Agent(args) => daemons::agent(args).await,
        Command::Predict(args) => predict::run(args).await,
        Command::Portal(args) => portal::run(&client()?, args).await,
        Command::Top(args) => top::run(&client()?, args).await,
        Command::Events(args) => events::run(&client()?, args).await,
        Command::Drain(args) => maintenance::drain(&client()?, args).await,
        Command::Resume(targets) => maintenance::resume(&client()?, targets).await,
        Command::Node(command) => maintenance::node(&client()?, command).await,
        Command::LogLevel(args) => maintenance::log_level(&client()?, args).await,
        Command::Token(command) => tokens::run(&client()?, command).await,
        Command::Login { token } => login::login(token.as_deref()).await,
        Command::Logout => login::logout(),
        Command::Audit(args) => audit::run(&client()?, args).await,
        Command::Init(args) => init::run(*args).await,
        Command::Join(args) => join::run(*args).await,
        Command::Doctor(format) => return doctor::run(format).await,
        Command::Backup { file } => backup::take(&client()?, &file).await,
        Command::Repair(args) => repair::run(args).await,
        Command::Head(command) => heads::run(&client()?, command).await,
        Command::Restore(args) => backup::restore(args).await,
    }
    .map(|()| 0)
}
