//! What a job is likely to use, as `remuda predict` shows it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{
    error::quoted,
    ids::RoleName,
    text::counted,
    units::{Bytes, Seconds},
};

/// The predicted value of one measure, from the earlier runs that are most like the job. Four in
/// five of those runs lie between `low` and `high`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Estimate {
    /// The most likely value.
    pub likely: f64,
    /// The lower end of the range.
    pub low: f64,
    /// The upper end of the range. For memory and GPU memory, no earlier run has used more than
    /// this.
    pub high: f64,
    /// The number of earlier runs that the estimate is based on.
    pub runs: u32,
    /// The numeric flags of the job's command that the value was found to depend on.
    pub follows: Vec<String>,
}

words!(
    /// What a prediction is based on. `same-name` is the user's earlier runs with the same name.
    /// `other-jobs` is the user's other jobs, which predict only the run time. `nothing` means that
    /// there is no suitable run.
    PredictionBasis {
        SameName = "same-name",
        OtherJobs = "other-jobs",
        Nothing = "nothing",
    }
);

/// What a job is likely to use. An estimate is null if no earlier run supports it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Prediction {
    pub basis: PredictionBasis,
    /// The run time in seconds of the job or, for an array, of one task.
    pub total_s: Option<Estimate>,
    pub roles: Vec<RolePrediction>,
}

/// What the most demanding task of a role is likely to use.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RolePrediction {
    pub role: RoleName,
    /// The peak number of CPUs in use.
    pub cpus: Option<Estimate>,
    /// The peak memory.
    pub memory_bytes: Option<Estimate>,
    /// The mean GPU utilisation.
    pub gpu_percent: Option<Estimate>,
    /// The peak GPU memory.
    pub gpu_memory_bytes: Option<Estimate>,
    /// The mean rate of incoming network traffic.
    pub received_bytes_per_s: Option<Estimate>,
    /// The seconds of the run time before the task's GPUs are first busy.
    pub before_busy_s: Option<Estimate>,
    /// The seconds of the run time after the task's GPUs are last busy.
    pub after_busy_s: Option<Estimate>,
}

/// Formats the value of a measure with its unit.
type FormatValue = fn(f64) -> String;

fn format_time(seconds: f64) -> String {
    Seconds(seconds.round() as u64).to_string()
}

fn format_size(bytes: f64) -> String {
    Bytes(bytes as u64).to_string()
}

fn row(measure: String, estimate: Option<&Estimate>, format_value: FormatValue) -> [String; 5] {
    match estimate {
        Some(Estimate { likely, low, high, runs, follows }) => {
            let range = format!("{} to {}", format_value(*low), format_value(*high));
            [measure, format_value(*likely), range, runs.to_string(), follows.join(", ")]
        }
        None => [measure, "unknown".to_owned(), "-".to_owned(), "0".to_owned(), String::new()],
    }
}

impl Prediction {
    /// Says in words what the prediction for the job called `name` is based on.
    pub fn describe_basis(&self, name: &str) -> String {
        let name = quoted(name);
        let runs = counted(self.total_s.as_ref().map_or(0, |total| total.runs), "run");
        match self.basis {
            PredictionBasis::SameName => format!("From earlier runs named {name}."),
            PredictionBasis::OtherJobs => format!(
                "No run named {name} has succeeded. The time is from {runs} of the same user's other jobs."
            ),
            PredictionBasis::Nothing => "There is nothing to go by: no job of this user's with this name, or with this time limit, has succeeded.".to_owned(),
        }
    }

    /// A table with one row for each measure. The columns are the measure's name, its likely value,
    /// its range, the number of runs, and the flags that it depends on.
    pub fn rows(&self) -> Vec<[String; 5]> {
        let mut rows = vec![row("total time".to_owned(), self.total_s.as_ref(), format_time)];
        for role in &self.roles {
            let measures: [(&str, _, FormatValue); 7] = [
                ("time before GPUs are busy", &role.before_busy_s, format_time),
                ("time after GPUs are busy", &role.after_busy_s, format_time),
                ("peak CPUs", &role.cpus, |cpus| format!("{cpus:.2}")),
                ("peak memory", &role.memory_bytes, format_size),
                ("mean GPU utilisation", &role.gpu_percent, |percent| format!("{percent:.0}%")),
                ("peak GPU memory", &role.gpu_memory_bytes, format_size),
                ("bandwidth", &role.received_bytes_per_s, |rate| format_size(rate) + "/s"),
            ];
            let prefix =
                if self.roles.len() > 1 { format!("{}: ", role.role) } else { String::new() };
            for (measure, estimate, format_value) in measures {
                rows.push(row(format!("{prefix}{measure}"), estimate.as_ref(), format_value));
            }
        }
        rows
    }
}
