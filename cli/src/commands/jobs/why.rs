//! `why`: what a job is waiting for, and when it should start.

use std::time::SystemTime;

use remuda_client::{Client, routes};
use remuda_common::{
    api::explanation::{BlockingJob, Explanation, Fact, FactValue, WHY_A_GUESS},
    base::{ids::JobId, time::Timestamp, units::Seconds},
    job::state::JobState,
};

use crate::output::{self, Format, joined};

fn when(at: Timestamp) -> String {
    format!("{at:#} (in {})", Seconds::from(at.since(SystemTime::now().into())))
}

fn fact_row(fact: Fact<'_>) -> (&'static str, String) {
    let text = match fact.value {
        FactValue::Text(text) => text,
        FactValue::Reservation(reservation) => {
            let nodes = joined(&reservation.nodes, ",");
            match reservation.latest_start {
                Some(at) => format!("{nodes}, by {}", when(at)),
                None => nodes,
            }
        }
        FactValue::ExpectedStart { at: None, .. } => "unknown".to_owned(),
        FactValue::ExpectedStart { at: Some(at), is_guess: false } => when(at),
        FactValue::ExpectedStart { at: Some(at), is_guess: true } => {
            format!("{}; a guess, {WHY_A_GUESS}", when(at))
        }
        FactValue::ExpectedRun(duration) => duration.to_string(),
        FactValue::Flags(flags) => flags.to_owned(),
    };
    (fact.label, text)
}

fn holder_table(holders: &[BlockingJob]) -> String {
    let rows = holders.iter().map(|holder| {
        [
            holder.job.to_string(),
            holder.user.to_string(),
            joined(&holder.nodes, ","),
            holder.gpus.to_string(),
            holder.cpus.to_string(),
            holder.memory_bytes.to_string(),
            when(holder.expected_end) + holder.end_caveat(),
        ]
    });
    output::table(["HELD BY", "USER", "NODES", "GPUS", "CPUS", "MEMORY", "EXPECTED END"], rows)
}

fn describe(why: &Explanation) -> String {
    let mut rows = vec![("state", why.state.to_string())];
    rows.extend(why.reasons.iter().map(|reason| ("reason", reason.message.clone())));
    rows.extend(why.share_facts().into_iter().map(fact_row));
    if why.state != JobState::Pending {
        return output::fields(rows);
    }
    rows.extend(why.queue_facts().into_iter().map(fact_row));

    let mut sections = vec![output::fields(rows)];
    if !why.holders.is_empty() {
        sections.push(holder_table(&why.holders));
    }
    if why.holder_count > why.holders.len() {
        sections.push(format!("and {} more", why.holder_count - why.holders.len()));
    }
    sections.join("\n\n")
}

pub async fn run(client: &Client, id: JobId, format: Format) -> anyhow::Result<()> {
    let why = client.call(routes::explain_job(id)).await?;
    format.print(&why, describe)
}
