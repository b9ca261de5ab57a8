//! `why`.

use std::time::SystemTime;

use remuda_common::{
    api::explanation::Explanation,
    base::{ids::JobId, time::Timestamp, units::Seconds},
    job::state::JobState,
    node::resources::Resource,
    policy::share::Share,
};

use crate::{
    client::Client,
    output::{self, Format, joined},
};

fn when(at: Timestamp) -> String {
    format!("{at:#} (in {})", Seconds::from(at.since(SystemTime::now().into())))
}

pub async fn show(client: &Client, id: JobId, format: Format) -> anyhow::Result<()> {
    let why: Explanation = client.call(client.get(&format!("jobs/{id}/why"))).await?;
    format.print(&why, |why| {
        let mut rows = vec![("state", why.state.to_string())];
        rows.extend(why.reasons.iter().map(|reason| ("reason", reason.message.clone())));
        for (label, share) in [("its class", why.class_share), ("its user", why.user_share)] {
            rows.extend(share.map(|Share { held, entitled_gpus, entitled_cpus, .. }| {
                let [gpus, cpus] = [Resource::Gpus, Resource::Cpus].map(|resource| held.describe(resource));
                (label, format!("holds {gpus} and {cpus}, and is entitled to {entitled_gpus} and {entitled_cpus}"))
            }));
        }
        if why.state != JobState::Pending {
            return output::fields(rows);
        }
        rows.push(("jobs ahead", why.jobs_ahead.to_string()));
        rows.extend(why.reservation.iter().map(|own| match own.latest_start {
            Some(at) => ("reserved", format!("{}, by {}", joined(&own.nodes, ","), when(at))),
            None => ("held for it", joined(&own.nodes, ",")),
        }));
        let doubt =
            if why.is_guess { "; a guess, since jobs that go before it have no time limit" } else { "" };
        rows.push((
            "expected start",
            why.expected_start.map_or("unknown".to_owned(), |at| when(at) + doubt),
        ));
        rows.push(("expected run", why.expected_run.to_string()));
        rows.extend(why.meets_deadline.map(|meets| {
            ("deadline", if meets { "will be met" } else { "will be missed" }.to_owned())
        }));
        rows.extend(why.would_start_with.iter().map(|flags| ("starts now with", flags.clone())));

        let holders = why.holders.iter().map(|holder| {
            [
                holder.job.to_string(),
                holder.user.to_string(),
                joined(&holder.nodes, ","),
                holder.gpus.to_string(),
                holder.cpus.to_string(),
                holder.memory_bytes.to_string(),
                when(holder.expected_end) + if holder.has_time_limit { "" } else { ", a guess" },
            ]
        });
        let mut parts = vec![output::fields(rows)];
        if !why.holders.is_empty() {
            parts.push(output::table(
                ["HELD BY", "USER", "NODES", "GPUS", "CPUS", "MEMORY", "EXPECTED END"],
                holders,
            ));
        }
        let more = why.holder_count - why.holders.len();
        parts.extend((more > 0).then(|| format!("and {more} more")));
        parts.join("\n\n")
    })
}
