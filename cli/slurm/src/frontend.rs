//! What Slurm's commands share with remuda's own, and so get from the binary.

use std::path::Path;

use remuda_client::{Client, Error};
use remuda_common::{
    api::{jobs::JobSummary, submission::DryRun},
    base::{error::UserError, ids::JobId},
};
use remuda_submit::{builder::JobBuilder, sbatch::SubmissionOptions};
use remuda_wire::session::SignalTarget;

/// A job that has been read from a script and its options.
pub struct Job {
    pub builder: JobBuilder,
    pub options: SubmissionOptions,
}

/// The user's login, shell and files, and their connections to jobs.
// Commands run on one thread, so these futures need not be `Send`.
#[allow(async_fn_in_trait)]
pub trait Frontend {
    fn client(&self) -> anyhow::Result<Client>;

    /// An empty job, from this process's directory.
    fn new_job(&self) -> Result<JobBuilder, UserError>;

    /// Reads a script from a file, or else from standard input.
    fn read_script(&self, file: Option<&Path>) -> Result<Vec<u8>, UserError>;

    /// Makes every check of a submission, and submits nothing.
    async fn plan(&self, job: Job) -> anyhow::Result<DryRun>;

    async fn submit(&self, job: Job) -> anyhow::Result<JobId>;

    /// Submits a job, connects it to this process's input and output, and gives its exit code.
    async fn run(&self, job: Job) -> anyhow::Result<u8>;

    /// Waits for a job to end, through any outage.
    async fn wait(&self, client: &Client, job: JobId) -> Result<JobSummary, Error>;

    /// Sends a signal to processes of one running task.
    async fn signal(
        &self,
        client: &Client,
        job: JobId,
        task: u32,
        signal: u8,
        target: SignalTarget,
    ) -> Result<(), Error>;
}
