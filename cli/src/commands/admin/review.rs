//! `review`: shows what a restore or a repair has brought back, and confirms it.

use std::collections::BTreeMap;

use remuda_client::{Client, routes};
use remuda_common::{
    api::review::{HeldJob, Review, ReviewConfirmation, ReviewConfirmed},
    base::text::counted,
};

use super::{nodes, tokens, users};
use crate::output::{self, Format, joined};

/// How many of one user's held jobs the table names.
const MAX_LISTED_JOBS: usize = 20;

const NEXT_STEPS: &str = "remove whatever had been removed since, with `remuda user remove`, `remuda token revoke` and `remuda node remove`, and then run `remuda review --confirm`";

#[derive(clap::Args)]
pub struct Args {
    /// Give the users and tokens their access back, and let jobs start
    #[arg(long)]
    confirm: bool,
    /// Also release the held jobs, even though they may have run since the backup. Without this flag, their users decide
    #[arg(long, requires = "confirm")]
    release_jobs: bool,
    #[command(flatten)]
    format: Format,
}

fn job_table(jobs: &[HeldJob]) -> String {
    let mut by_user = BTreeMap::<_, Vec<_>>::new();
    for job in jobs {
        by_user.entry(&job.user).or_default().push(job.id);
    }
    let rows = by_user.into_iter().map(|(user, ids)| {
        let mut listed = joined(ids.iter().take(MAX_LISTED_JOBS), " ");
        if ids.len() > MAX_LISTED_JOBS {
            listed += &format!(" and {} more", ids.len() - MAX_LISTED_JOBS);
        }
        [user.to_string(), listed]
    });
    output::table(["USER", "HELD JOBS"], rows)
}

fn describe(review: &Review) -> String {
    let mut parts = Vec::new();
    if let Some(as_of) = review.as_of {
        parts.push(format!("The cluster is as it was at {as_of:#}."));
    }
    parts.push(users::table(&review.users));
    if !review.groups.is_empty() {
        let rows = review
            .groups
            .iter()
            .map(|access| [format!("@{}", access.group), access.role.to_string()]);
        parts.push(output::table(["GROUP", "ACCESS ROLE"], rows));
    }
    if !review.tokens.is_empty() {
        parts.push(tokens::table(&review.tokens));
    }
    if !review.machines.is_empty() {
        parts.push(nodes::machine_table(&review.machines));
    }
    if !review.silent_nodes.is_empty() {
        parts.push(format!("These nodes are not answering: {}", joined(&review.silent_nodes, " ")));
    }
    if !review.held_jobs.is_empty() {
        parts.push(job_table(&review.held_jobs));
    }
    parts.join("\n\n")
}

fn summarise(confirmed: &ReviewConfirmed) -> String {
    let mut summary = "access is back, and jobs can start".to_owned();
    if confirmed.released_jobs > 0 {
        summary += &format!("; released: {}", counted(confirmed.released_jobs, "job"));
    }
    if confirmed.held_jobs > 0 {
        let jobs = counted(confirmed.held_jobs, "job");
        summary += &format!("; held for their users to release or cancel: {jobs}");
    }
    if confirmed.held_for_operators > 0 {
        let jobs = counted(confirmed.held_for_operators, "job");
        summary += &format!("; held for an operator, as they may have finished: {jobs}");
    }
    summary
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let Args { confirm, release_jobs, format } = args;
    if confirm {
        let confirmation = ReviewConfirmation { release_jobs };
        let confirmed = client.call(routes::confirm_review(&confirmation)).await?;
        output::note(summarise(&confirmed));
        if format.json {
            output::print(serde_json::to_string_pretty(&confirmed)?)?;
        }
        return Ok(());
    }
    format.print(&client.call(routes::show_review()).await?, describe)?;
    output::note(NEXT_STEPS);
    Ok(())
}
