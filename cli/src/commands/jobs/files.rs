//! `files`: what jobs keep in the store.

use remuda_client::{Client, routes};
use remuda_common::{
    api::store::OwnerQuery,
    base::ids::{JobId, UserName},
    job::bundle::StoreView,
};

use super::update::for_each_job;
use crate::output::{self, Format};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Show this user's files instead of yours (for admins)
    #[arg(long, value_name = "NAME")]
    user: Option<UserName>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Permanently delete the uploads, outputs and checkpoints of finished jobs
    Delete {
        /// The ids of the jobs
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
    },
}

fn describe(view: &StoreView) -> String {
    let StoreView { user, used_bytes, quota_bytes, retention_s, jobs } = view;
    let rows = jobs.iter().map(|job| {
        [
            job.job.to_string(),
            job.uploads_bytes.to_string(),
            job.outputs_bytes.to_string(),
            job.checkpoints_bytes.to_string(),
            output::or_dash(job.kept_until.map(|time| format!("{time:#}"))),
        ]
    });
    let table = output::table(["JOB", "UPLOADS", "OUTPUTS", "CHECKPOINTS", "KEPT UNTIL"], rows);
    format!(
        "{user} uses {used_bytes} of {quota_bytes}. A job's files are kept for {retention_s} after it ends.\n\n{table}"
    )
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    if let Some(Command::Delete { ids }) = args.command {
        return for_each_job(ids, async |id| client.send(routes::delete_job_files(id)).await).await;
    }
    let view = client.call(routes::show_store(&OwnerQuery { user: args.user })).await?;
    args.format.print(&view, describe)
}
