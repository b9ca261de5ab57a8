//! `predict`.

use remuda_common::{
    api::prediction::{Basis, Prediction},
    base::error::UserError,
};

use super::submit;
use crate::{job_args::JobArgs, output};

pub async fn run(args: JobArgs) -> anyhow::Result<()> {
    if args.dry_run {
        let error = UserError::new("this submits nothing, so it has no --dry-run");
        return Err(error.hint("`submit --dry-run` shows the job as understood").into());
    }
    let (client, submission, _) = submit::prepare(&args).await?;
    let prediction: Prediction = client.call(client.post("jobs/predict").json(&submission)).await?;
    args.format.print(&prediction, |prediction| {
        let basis = prediction.describe_basis(&submission.job.name);
        let header = ["WHAT", "LIKELY", "RANGE", "RUNS", "FOLLOWS"];
        match prediction.basis {
            Basis::Nothing => basis,
            _ => format!("{basis}\n\n{}", output::table(header, prediction.rows())),
        }
    })
}
