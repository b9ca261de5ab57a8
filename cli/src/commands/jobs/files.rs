//! `files`.

use remuda_common::{
    api::store::OwnerQuery,
    base::ids::{JobId, UserName},
    job::bundle::StoreView,
};
use reqwest::Method;

use crate::{
    client::Client,
    output::{self, Format},
};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// For admins: another user's
    #[arg(long, value_name = "NAME")]
    user: Option<UserName>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Delete the uploads, outputs and checkpoints of finished jobs, for good
    Delete {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
    },
}

pub async fn run(client: &Client, Args { command, user, format }: Args) -> anyhow::Result<()> {
    if let Some(Command::Delete { ids }) = command {
        let delete = async |id| {
            client.send(client.request(Method::DELETE, &format!("jobs/{id}/files"))).await.map(drop)
        };
        return super::update::for_each(ids, delete).await;
    }
    let view: StoreView = client.call(client.get("store").query(&OwnerQuery { user })).await?;
    format.print(&view, |StoreView { user, used_bytes, quota_bytes, retention_s, jobs }| {
        let rows = jobs.iter().map(|job| {
            let [uploads, outputs, checkpoints] = [job.uploads_bytes, job.outputs_bytes, job.checkpoints_bytes].map(|size| size.to_string());
            [job.job.to_string(), uploads, outputs, checkpoints, output::or_dash(job.kept_until.map(|at| format!("{at:#}")))]
        });
        let table = output::table(["JOB", "UPLOADS", "OUTPUTS", "CHECKPOINTS", "KEPT UNTIL"], rows);
        format!("{user} uses {used_bytes} of {quota_bytes}. A job's files are kept for {retention_s} after it ends.\n\n{table}")
    })
}
