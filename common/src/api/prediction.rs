//! What a job is likely to use, as `remuda predict` gives it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{
    error::quoted,
    ids::RoleName,
    text::counted,
    units::{Bytes, Seconds},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Estimate {
    pub likely: f64,
    /// Four in five of the runs that are most like it lie from `low` to `high`. No run has
    /// had more memory or GPU memory than `high`.
    pub low: f64,
    pub high: f64,
    pub runs: u32,
    /// The numeric flags that it was found to depend on.
    pub follows: Vec<String>,
}

words!(Basis {
    /// Its user's runs of the same name.
    SameName = "same-name",
    /// Its user's other jobs, which say something of its time alone.
    OtherJobs = "other-jobs",
    Nothing = "nothing",
});

/// An estimate is null where no run is behind it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Prediction {
    pub basis: Basis,
    /// Of the job, or of one task of an array.
    pub total_s: Option<Estimate>,
    pub roles: Vec<RolePrediction>,
}

/// Of the role's hungriest task. CPUs and memory are peaks; the rest are means.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RolePrediction {
    pub role: RoleName,
    pub cpus: Option<Estimate>,
    pub memory_bytes: Option<Estimate>,
    pub gpu_percent: Option<Estimate>,
    pub gpu_memory_bytes: Option<Estimate>,
    pub received_bytes_per_s: Option<Estimate>,
    /// The parts of the total before its GPUs are first busy, and after they last are.
    pub before_busy_s: Option<Estimate>,
    pub after_busy_s: Option<Estimate>,
}

type Unit = fn(f64) -> String;

const TIME: Unit = |seconds| Seconds(seconds.round() as u64).to_string();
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

impl Prediction {
    pub fn describe_basis(&self, name: &str) -> String {
        let name = quoted(name);
        let runs = counted(self.total_s.as_ref().map_or(0, |total| total.runs), "run");
        match self.basis {
            Basis::SameName => format!("From earlier runs named {name}."),
            Basis::OtherJobs => format!(
                "No run named {name} has succeeded. The time is from {runs} of the same user's other jobs."
            ),
            Basis::Nothing => "There is nothing to go by: no job of this user's with this name, or with this time limit, has succeeded.".to_owned(),
        }
    }

    /// For each measure: what it is, its likely value, its range, the runs behind it, and the flags that it follows.
    pub fn rows(&self) -> Vec<[String; 5]> {
        let mut rows = vec![row("total time".to_owned(), self.total_s.as_ref(), TIME)];
        for role in &self.roles {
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
                if self.roles.len() > 1 { format!("{}: ", role.role) } else { String::new() };
            rows.extend(measures.map(|(what, estimate, unit)| {
                row(format!("{prefix}{what}"), estimate.as_ref(), unit)
            }));
        }
        rows
    }
}
