//! `audit`: who has changed what, and who was refused.

use remuda_client::{Client, request::API_PREFIX, routes};
use remuda_common::api::audit::{AuditEntry, AuditFilter};

use crate::{
    output::{self, Format, or_dash},
    time_args,
};

#[derive(clap::Args)]
pub struct Args {
    /// Show only what this user did or tried
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Show only requests that were refused
    #[arg(long, conflicts_with = "changes")]
    refused: bool,
    /// Leave out requests that were refused
    #[arg(long)]
    changes: bool,
    /// Show entries from this time on: `7d` ago, or `2031-05-17 09:00`
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Show entries up to this time, in the same forms as --since
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// How many of the latest entries to show, up to 10000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
    last: usize,
    #[command(flatten)]
    format: Format,
}

fn table(entries: &[AuditEntry]) -> String {
    let rows = entries.iter().map(|entry| {
        [
            format!("{:#}", entry.time),
            or_dash(entry.who.as_ref()),
            entry.from.clone(),
            entry.outcome.to_string(),
            entry.action.clone(),
            entry.request.replace(API_PREFIX, ""),
            entry.detail.clone().unwrap_or_default(),
        ]
    });
    output::table(["TIME", "WHO", "FROM", "OUTCOME", "ACTION", "REQUEST", "DETAIL"], rows)
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let refused = match (args.refused, args.changes) {
        (true, _) => Some(true),
        (_, true) => Some(false),
        _ => None,
    };
    let filter = AuditFilter {
        who: args.user,
        refused,
        since: time_args::past("--since", args.since.as_deref())?,
        until: time_args::past("--until", args.until.as_deref())?,
        limit: Some(args.last),
    };
    let entries = client.call(routes::audit_log(&filter)).await?;
    if entries.len() == args.last {
        output::note(format_args!(
            "these are the latest {}; `--last` or `--until` shows earlier ones",
            args.last
        ));
    }
    args.format.print(entries.as_slice(), table)
}
