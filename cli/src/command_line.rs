//! The list of commands. The doc comments here and on each command's arguments are the text of `--help`
//! and of the man pages.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use remuda_common::base::ids::JobId;
use remuda_submit::values::Port;

use crate::{
    commands::{
        admin::{
            audit, bookings, drain, heads, log_level, nodes, policy, recovery_keys, review, rotate,
            tokens, users,
        },
        cluster::{events, portal, probe, shares, top},
        interactive::{exec, ssh},
        jobs::{fetch, files, secrets, update},
        simulate::{self, load},
        slurm,
    },
    daemons, dev,
    install::{init, join, repair, restore, uninstall},
    job_args::JobArgs,
    output::Format,
};

/// A GPU cluster scheduler. To try it on this machine, start `remuda dev`.
#[derive(Parser)]
#[command(name = "remuda", version)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a job, stream its output, and exit with its exit code. Ctrl-C cancels the job
    Run(JobArgs),
    /// Queue a job and print its id
    Submit(JobArgs),
    /// Predict a job's run time and resource use from earlier runs
    Predict(JobArgs),
    /// Open a shell on a node, as a job. The shell keeps running if the connection drops
    Shell(JobArgs),
    /// Reconnect to a shell, or follow another job and forward its ports. Leaving does not stop the job
    Attach {
        /// The id of the job
        id: JobId,
        /// Forward this port, as well as those that the job declares
        #[arg(long)]
        port: Vec<Port>,
    },
    /// Run a command inside a running job
    Exec(exec::Args),
    /// Print the lines for ~/.ssh/config that let ssh, rsync and VS Code connect to your jobs
    SshConfig,
    /// Download a job's outputs
    Fetch(fetch::Args),
    /// Show or delete the files that your jobs keep in the store
    Files(files::Args),
    /// Store tokens and registry logins for your jobs
    #[command(subcommand)]
    Secret(secrets::Command),
    /// Wait for jobs to end, and exit with the code of the first one that did not succeed
    Wait {
        /// The ids of the jobs
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
    },
    /// Print a job's output: its stdout to stdout, and its stderr to stderr
    Logs {
        /// The id of the job
        id: JobId,
        /// Keep printing until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Print only this task (such as `worker.0`), this role, or this index of an array. If several tasks are printed, each line starts with its task
        #[arg(long)]
        task: Option<String>,
        /// Start each line with the time at which the task wrote it
        #[arg(long)]
        timestamps: bool,
    },
    /// Cancel jobs. Their tasks get SIGTERM, then SIGKILL after the grace period
    Cancel {
        #[command(flatten)]
        jobs: update::Selection,
        /// Send SIGKILL at once, even if the grace period has begun
        #[arg(long)]
        kill: bool,
    },
    /// Keep jobs from starting
    Hold(update::Selection),
    /// Allow held jobs to start
    Release(update::Selection),
    /// Change the priority, time limit or class of jobs
    Update(update::UpdateArgs),
    /// Run a finished job again exactly as it was submitted, and print the new job's id
    Retry(update::RetryArgs),
    /// List your jobs
    Jobs {
        /// List every user's jobs
        #[arg(short, long)]
        all: bool,
        /// Include finished jobs
        #[arg(long)]
        finished: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show one job in detail
    Show {
        /// The id of the job
        id: JobId,
        /// List an array's tasks from this index on, 1,024 at a time
        #[arg(long, value_name = "INDEX", default_value_t = 0)]
        from: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Explain why a job is waiting, what would let it start, and when it is expected to start
    Why {
        /// The id of the job
        id: JobId,
        #[command(flatten)]
        format: Format,
    },
    /// Show how a job that was submitted with `--trace` was scheduled and staged
    Trace {
        /// The id of the job
        id: JobId,
        #[command(flatten)]
        format: Format,
    },
    /// Open the web portal in a browser, logged in as you
    Portal(portal::Args),
    /// Watch the resource use of running tasks
    Top(top::Args),
    /// List what has happened to jobs, nodes and GPUs
    Events(events::Args),
    /// List the nodes
    Nodes(Format),
    /// Stop starting jobs on nodes or GPUs, now or from a set time. Running jobs continue
    Drain(drain::DrainArgs),
    /// Put drained or quarantined nodes or GPUs back into service
    Resume(drain::Targets),
    /// Test, label or remove nodes, or declare them lost
    #[command(subcommand)]
    Node(nodes::Command),
    /// List the heads, or remove one that is down
    #[command(subcommand)]
    Head(heads::Command),
    /// List the GPUs
    Gpus {
        /// List only the GPUs that a job could get now
        #[arg(long)]
        free: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Summarise the cluster, and list the problems that need attention
    Status(Format),
    /// List the classes, with their limits, entitlements, use and queues
    Classes(Format),
    /// Show the GPU-hours that users, classes or jobs have used
    Usage(shares::UsageArgs),
    /// Show or change how the cluster is shared
    #[command(subcommand)]
    Policy(policy::Command),
    /// Book whole nodes for a period of time
    #[command(subcommand)]
    Reserve(bookings::Command),
    /// Add, change, remove and list users
    #[command(subcommand)]
    User(users::Command),
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Token(tokens::Command),
    /// Log in to a cluster from this machine. This is not needed on a head or a login host
    Login {
        /// Your token. If it is left out, it is read from standard input
        token: Option<String>,
    },
    /// Remove your login from this machine
    Logout,
    /// Replace the cluster's keys, as after a head or a backup has left your control. No job stops
    Rotate(rotate::Args),
    /// List who has changed what, and who was refused
    Audit(audit::Args),
    /// Change how much the coordinator or the agents log, without a restart
    LogLevel(log_level::Args),
    /// Make this machine the head of a new cluster, and print the command that joins nodes to it
    Init(Box<init::Args>),
    /// Join this machine to a cluster as a node, a login host or another head, depending on the token
    Join(Box<join::Args>),
    /// Remove remuda's services, containers and files from this machine. Users' data is kept
    Uninstall(uninstall::Args),
    /// Check this machine's setup, and explain how to fix each problem
    Doctor(Format),
    /// Save the cluster's state to an encrypted file, while the cluster runs
    Backup {
        /// The file to write
        file: PathBuf,
    },
    /// Manage the keys that backups are encrypted to
    #[command(subcommand)]
    RecoveryKey(recovery_keys::Command),
    /// Restore a cluster from a backup, on a head that has no cluster
    Restore(restore::Args),
    /// Show the damage that the coordinator has found in the journal, and recover what can be saved
    Repair(repair::Args),
    /// Show the users, tokens, machines and jobs that a restore or a repair has brought back, and confirm them
    Review(review::Args),
    /// Show this machine's GPUs. This needs neither Docker nor NATS
    Probe(probe::Args),
    /// Try the scheduler on a trace or on a made-up workload. This needs no cluster
    #[command(subcommand)]
    Simulate(simulate::Command),
    /// Submit a SYNTH workload to this cluster as real containers, with time sped up
    Load(load::Args),
    /// Install Slurm's commands, for the programs that call them
    #[command(subcommand)]
    Slurm(slurm::Command),
    /// Print completions for a shell, as in `source <(remuda completions bash)`
    Completions {
        /// The shell to print completions for
        shell: clap_complete::Shell,
    },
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
    ManPages { directory: PathBuf },
    #[command(name = ssh::PROXY_SUBCOMMAND, hide = true)]
    SshProxy { host: String },
}
