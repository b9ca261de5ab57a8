//! `predict`: what a job is likely to use, judging by earlier runs.

use remuda_client::routes;
use remuda_common::{api::prediction::PredictionBasis, base::error::UserError};

use super::submit::{self, Prepared};
use crate::{job_args::JobArgs, output};

pub async fn run(args: JobArgs) -> anyhow::Result<()> {
    if args.dry_run {
        let error = UserError::new("this submits nothing, so it has no --dry-run");
        return Err(error.hint("`submit --dry-run` shows the job as understood").into());
    }
    let Prepared { client, submission, .. } = submit::prepare(&args).await?;
    let prediction = client.call(routes::predict_job(&submission)).await?;
    args.format.print(&prediction, |prediction| {
        let basis = prediction.describe_basis(&submission.job.name);
        let header = ["WHAT", "LIKELY", "RANGE", "RUNS", "FOLLOWS"];
        match prediction.basis {
            PredictionBasis::Nothing => basis,
            _ => format!("{basis}\n\n{}", output::table(header, prediction.rows())),
        }
    })
}
