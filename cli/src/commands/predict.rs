//! `predict`.

use remuda_common::{
    mistake::{Mistake, counted},
    prediction::{Basis, Estimate, Prediction},
    units::{Bytes, Span},
};

use super::submit;
use crate::{job_args::JobArgs, output};

type Unit = fn(f64) -> String;

const TIME: Unit = |seconds| Span(seconds.round() as u64).to_string();
const SIZE: Unit = |bytes| Bytes(bytes as u64).to_string();

fn row(what: String, estimate: Option<&Estimate>, unit: Unit) -> [String; 5] {
    match estimate {
        Some(Estimate { likely, low, high, runs, follows }) => {
            let range = format!("{} to {}", unit(*low), unit(*high));
            [what, unit(*likely), range, runs.to_string(), follows.join(", ")]
        }
        None => [what, "unknown".to_owned(), "-".to_owned(), "0".to_owned(), String::new()],
    }
}

fn describe(prediction: &Prediction, name: &str) -> String {
    let runs = counted(prediction.total_s.as_ref().map_or(0, |total| total.runs), "run");
    let basis = match prediction.basis {
        Basis::SameName => format!("From earlier runs named {name}."),
        Basis::OtherJobs => format!(
            "No run named {name} has succeeded. The time is from {runs} of the same user's other jobs."
        ),
        Basis::Nothing => {
            return "There is nothing to go by: no job of this user's with this name, or with this time limit, has succeeded."
                .to_owned();
        }
    };
    let mut rows = vec![row("total time".to_owned(), prediction.total_s.as_ref(), TIME)];
    for role in &prediction.roles {
        let measures: [(&str, _, Unit); 7] = [
            ("time before GPUs are busy", &role.before_busy_s, TIME),
            ("time after GPUs are busy", &role.after_busy_s, TIME),
            ("peak CPUs", &role.cpus, |cpus| format!("{cpus:.2}")),
            ("peak memory", &role.memory_bytes, SIZE),
            ("mean GPU utilisation", &role.gpu_percent, |percent| format!("{percent:.0}%")),
            ("peak GPU memory", &role.gpu_memory_bytes, SIZE),
            ("bandwidth", &role.received_bytes_per_s, |rate| SIZE(rate) + "/s"),
        ];
        let prefix =
            if prediction.roles.len() > 1 { format!("{}: ", role.role) } else { String::new() };
        rows.extend(
            measures.map(|(what, estimate, unit)| {
                row(format!("{prefix}{what}"), estimate.as_ref(), unit)
            }),
        );
    }
    format!("{basis}\n\n{}", output::table(["WHAT", "LIKELY", "RANGE", "RUNS", "FOLLOWS"], rows))
}

pub async fn run(args: JobArgs) -> anyhow::Result<()> {
    if args.dry_run {
        let mistake = Mistake::new("this submits nothing, so it has no --dry-run");
        return Err(mistake.hint("`submit --dry-run` shows the job as understood").into());
    }
    let (client, submission, _) = submit::prepare(&args).await?;
    let prediction = client.call(client.post("jobs/predict").json(&submission)).await?;
    args.format.print(&prediction, |prediction| {
        describe(prediction, &remuda_common::mistake::quoted(&submission.job.name))
    })
}
