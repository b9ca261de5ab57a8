//! Slurm's commands: what they need of this program, and `remuda slurm link`, which installs them.

use std::{
    env, fs, io,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process,
};

use anyhow::Context;
use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::{
        jobs::{JobSummary, SessionQuery},
        submission::DryRun,
    },
    base::{error::UserError, ids::JobId, limits, text::joined},
};
use remuda_slurm::{COMMANDS, Frontend, Job};
use remuda_submit::builder::JobBuilder;
use remuda_wire::{
    session::{Message, SignalTarget},
    setup::SLURM_DIRECTORY,
};

use super::{
    interactive,
    jobs::{
        submit::{self, Prepared},
        watch,
    },
};
use crate::{
    client::{self, session::Session},
    job_args::{self, JobArgs},
    local::files,
    output,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make links to this program under the names of Slurm's commands, such as sbatch and squeue
    Link {
        /// Where the links go. Put this directory on the PATH
        directory: PathBuf,
    },
}

/// The Slurm command that this process was started as, if any.
pub fn invoked_as() -> Option<&'static str> {
    let program = PathBuf::from(env::args_os().next()?);
    COMMANDS.into_iter().find(|name| program.file_name() == Some(name.as_ref()))
}

/// Runs as one of Slurm's commands, and gives the exit code.
pub async fn run_as(command: &str) -> anyhow::Result<u8> {
    let words: Vec<_> = env::args_os().skip(1).collect();
    // A script may name this link by its path. Its `srun` must still start a step, and not a new job.
    let of_this_job = Path::new(SLURM_DIRECTORY).join(command);
    if of_this_job.exists() {
        return Err(process::Command::new(of_this_job).args(words).exec().into());
    }
    Ok(remuda_slurm::run(&ThisProgram, command, &words).await)
}

struct ThisProgram;

async fn prepare(Job { builder, options }: Job) -> anyhow::Result<Prepared> {
    let args = JobArgs::default();
    submit::prepare_submission(args.submission_of(builder, options)?, true).await
}

impl Frontend for ThisProgram {
    fn client(&self) -> anyhow::Result<Client> {
        client::from_login()
    }

    fn new_job(&self) -> Result<JobBuilder, UserError> {
        Ok(JobBuilder::new(job_args::submit_context()?))
    }

    fn read_script(&self, file: Option<&Path>) -> Result<Vec<u8>, UserError> {
        files::read_up_to(file.unwrap_or(Path::new(files::STDIN)), limits::JOB_FILE)
    }

    async fn plan(&self, job: Job) -> anyhow::Result<DryRun> {
        let Prepared { client, submission, .. } = prepare(job).await?;
        let plan = client.call(routes::plan_job(&submission)).await?;
        output::notes(&plan.notes);
        Ok(plan)
    }

    async fn submit(&self, job: Job) -> anyhow::Result<JobId> {
        Ok(prepare(job).await?.send().await?.id)
    }

    async fn run(&self, job: Job) -> anyhow::Result<u8> {
        // The script's own task has the output of every node.
        interactive::run::run_prepared(&JobArgs::default(), prepare(job).await?, Some("main.0"))
            .await
    }

    async fn wait(&self, client: &Client, job: JobId) -> Result<JobSummary, Error> {
        Ok(watch::until_ended(client, job).await?.summary)
    }

    async fn signal(
        &self,
        client: &Client,
        job: JobId,
        task: u32,
        signal: u8,
        target: SignalTarget,
    ) -> Result<(), Error> {
        let query = SessionQuery { task: Some(task), ..SessionQuery::default() };
        Session::open(client, job, &query, &Message::SignalTask(signal, target)).await.map(drop)
    }
}

/// Whether something other than a link to this program, or to another copy of it, has this path.
fn is_taken(link: &Path, program: &Path) -> io::Result<bool> {
    match fs::read_link(link) {
        Ok(target) => Ok(target != program && target.file_name() != Some("remuda".as_ref())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        // This is how a file that is no link answers.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(true),
        Err(error) => Err(error),
    }
}

/// Makes all the links, or none.
fn link(directory: &Path) -> anyhow::Result<()> {
    let program = env::current_exe()?;
    let links = COMMANDS.map(|name| directory.join(name));
    for link in &links {
        if is_taken(link, &program)? {
            let error =
                UserError::new(format!("{} is there already, and is not remuda's", link.display()));
            return Err(error
                .hint("choose another directory, and put that first on the PATH")
                .into());
        }
    }
    fs::create_dir_all(directory)?;
    for link in &links {
        remuda_client::files::if_present(fs::remove_file(link))?;
        symlink(&program, link)?;
    }
    output::note(format_args!("{} now has {}", directory.display(), joined(COMMANDS, ", ")));
    Ok(())
}

pub fn run(Command::Link { directory }: Command) -> anyhow::Result<()> {
    link(&directory).with_context(|| format!("cannot make links in {}", directory.display()))
}
