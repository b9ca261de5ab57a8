//! The `remuda` binary: the command line for users and admins, and the entry point of every service.
//!
//! To add a command, write it in a file under `commands/`, list it in `command_line.rs`, and call it
//! from `run` below. A subcommand, such as `remuda node drain`, needs only its parent's file.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `output`, `exit_code`, `time_args`, `slurm_hints`: printing, and small helpers.
//! - `local`: this machine's files, signals, terminal and log.
//! - `client`, `job_args`: the connection to the user's cluster, and the flags that describe a job.
//! - `commands`, `daemons`, `install`: the everyday commands, the services, and setting up a machine.
//! - `dev`: a whole cluster in one process.
//! - `command_line`: the list of commands.

mod client;
mod command_line;
mod commands;
mod daemons;
mod dev;
mod exit_code;
mod install;
mod job_args;
mod local;
mod output;
mod slurm_hints;
mod time_args;

use std::{io, process::ExitCode};

use anyhow::anyhow;
use clap::{CommandFactory, Parser};
use remuda_common::{api::jobs::JobFilter, base::error::UserError};
use tokio::runtime;

use crate::{
    command_line::{Command, CommandLine},
    commands::{
        admin::{
            audit, bookings, drain, heads, log_level, nodes, policy, recovery_keys, review, rotate,
            tokens, users,
        },
        cluster::{events, portal, probe, shares, status, top},
        completions,
        interactive::{self, attach, exec, ssh},
        jobs::{
            fetch, files, follow,
            log_copy::LogOptions,
            predict, secrets, show, submit,
            update::{self, Action},
            why,
        },
        login,
        simulate::{self, load},
        slurm,
    },
    install::{backup, doctor, init, join, repair, restore, uninstall},
};

fn main() -> ExitCode {
    ExitCode::from(parse_and_run().unwrap_or_else(report))
}

/// Prints an error, and chooses the exit code for it.
fn report(error: anyhow::Error) -> u8 {
    let io_error_kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    if io_error_kind == Some(io::ErrorKind::BrokenPipe) {
        return exit_code::BROKEN_PIPE;
    }
    output::to_stderr(format_args!("error: {error:#}"));
    let is_user_error = error.chain().any(|cause| {
        cause.is::<UserError>()
            || cause.downcast_ref().is_some_and(remuda_client::Error::is_user_error)
    });
    if is_user_error { exit_code::USER_ERROR } else { exit_code::FAILURE }
}

fn parse_and_run() -> anyhow::Result<u8> {
    // The children that call the GPU driver for an agent skip the parser and the runtime, which would
    // be most of their memory.
    if let Some(outcome) = remuda_agent::gpu::run_helper() {
        outcome?;
        return Ok(exit_code::SUCCESS);
    }
    if let Some(name) = slurm::invoked_as() {
        return run_on(runtime::Builder::new_current_thread(), slurm::run_as(name));
    }
    slurm_hints::check()?;
    let command = CommandLine::parse().command;
    // Only `dev` needs threads here. The coordinator starts a runtime of its own.
    let builder = match command {
        Command::Dev(_) => runtime::Builder::new_multi_thread(),
        _ => runtime::Builder::new_current_thread(),
    };
    run_on(builder, run(command))
}

fn run_on(
    mut builder: runtime::Builder,
    command: impl Future<Output = anyhow::Result<u8>>,
) -> anyhow::Result<u8> {
    let tls_provider = remuda_client::bus::provider().as_ref().clone();
    tls_provider.install_default().map_err(|_| anyhow!("TLS is set up twice"))?;
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A write to a stalled pipe or disk must not keep the process from ending.
    runtime.shutdown_background();
    outcome
}

/// Runs a command, and gives its exit code.
async fn run(command: Command) -> anyhow::Result<u8> {
    let client = client::from_login;
    let outcome = match command {
        // These commands choose their own exit codes.
        Command::Run(args) => return interactive::run::run(args).await,
        Command::Shell(mut args) => {
            args.is_shell = true;
            return interactive::run::run(args).await;
        }
        Command::Attach { id, port } => return attach::run(&client()?, id, &port).await,
        Command::Exec(args) => return exec::run(&client()?, args).await,
        Command::Wait { ids } => return follow::wait(&client()?, &ids).await,
        Command::Load(args) => return load::run(&client()?, args).await,
        Command::Doctor(format) => return doctor::run(format).await,

        // Jobs
        Command::Submit(args) => submit::run(args).await,
        Command::Predict(args) => predict::run(args).await,
        Command::Jobs { all, finished, format } => {
            let filter = JobFilter { all, finished, ..JobFilter::default() };
            show::list(&client()?, filter, format).await
        }
        Command::Show { id, from, format } => show::show(&client()?, id, from, format).await,
        Command::Why { id, format } => why::run(&client()?, id, format).await,
        Command::Trace { id, format } => show::trace(&client()?, id, format).await,
        Command::Logs { id, follow, task, timestamps } => {
            let options = LogOptions { task: task.as_deref(), timestamps, is_attached: false };
            follow::logs(&client()?, id, options, follow).await
        }
        Command::Cancel { jobs, kill } => jobs.apply(&client()?, Action::Cancel { kill }).await,
        Command::Hold(jobs) => jobs.apply(&client()?, Action::Hold).await,
        Command::Release(jobs) => jobs.apply(&client()?, Action::Release).await,
        Command::Update(args) => update::update(&client()?, args).await,
        Command::Retry(args) => update::retry(&client()?, args).await,
        Command::Fetch(args) => fetch::run(&client()?, args).await,
        Command::Files(args) => files::run(&client()?, args).await,
        Command::Secret(command) => secrets::run(&client()?, command).await,
        Command::SshConfig => ssh::print_config(),
        Command::SshProxy { host } => ssh::proxy(client()?, &host).await,

        // The state of the cluster
        Command::Status(format) => status::status(&client()?, format).await,
        Command::Nodes(format) => status::nodes(&client()?, format).await,
        Command::Gpus { free, format } => status::gpus(&client()?, free, format).await,
        Command::Classes(format) => shares::classes(&client()?, format).await,
        Command::Usage(args) => shares::usage(&client()?, args).await,
        Command::Top(args) => top::run(&client()?, args).await,
        Command::Events(args) => events::run(&client()?, args).await,
        Command::Portal(args) => portal::run(&client()?, args).await,
        Command::Probe(args) => probe::show(args).await,

        // Administration
        Command::Drain(args) => drain::drain(&client()?, args).await,
        Command::Resume(targets) => drain::resume(&client()?, targets).await,
        Command::Node(command) => nodes::run(&client()?, command).await,
        Command::Head(command) => heads::run(&client()?, command).await,
        Command::Policy(command) => policy::run(&client()?, command).await,
        Command::Reserve(command) => bookings::run(&client()?, command).await,
        Command::User(command) => users::run(&client()?, command).await,
        Command::Token(command) => tokens::run(&client()?, command).await,
        Command::Rotate(args) => rotate::run(args).await,
        Command::Audit(args) => audit::run(&client()?, args).await,
        Command::Review(args) => review::run(&client()?, args).await,
        Command::LogLevel(args) => log_level::run(&client()?, args).await,

        // Setting up a machine
        Command::Login { token } => login::login(token.as_deref()).await,
        Command::Logout => login::logout(),
        Command::Init(args) => init::run(*args).await,
        Command::Join(args) => join::run(*args).await,
        Command::Uninstall(args) => uninstall::run(args).await,
        Command::Backup { file } => backup::run(&client()?, &file).await,
        Command::RecoveryKey(command) => recovery_keys::run(command).await,
        Command::Restore(args) => restore::run(args).await,
        Command::Repair(args) => repair::run(args).await,

        // Services
        Command::Dev(args) => dev::run(args).await,
        Command::Nats => daemons::nats().await,
        Command::Coordinator(args) => daemons::coordinator(args).await,
        Command::Agent(args) => daemons::agent(args).await,
        Command::Relay => daemons::relay().await,

        // Commands that need no cluster
        Command::Simulate(command) => simulate::run(command).await,
        Command::Slurm(command) => slurm::run(command),
        Command::Completions { shell } => completions::completions(&CommandLine::command(), shell),
        Command::ManPages { directory } => {
            completions::man_pages(&CommandLine::command(), &directory)
        }
    };
    outcome.map(|()| exit_code::SUCCESS)
}
