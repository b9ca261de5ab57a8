//! `audit`.

use remuda_common::api::audit::{AuditEntry, AuditFilter};

use crate::{
    client::Client,
    output::{self, Format, or_dash},
    time_args,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only what this user did or tried
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only refusals
    #[arg(long, conflicts_with = "changes")]
    refused: bool,
    /// No refusals
    #[arg(long)]
    changes: bool,
    /// `7d` ago, or `2031-05-17 09:00`
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// The same, for the end
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// How many of the latest to show, up to 10000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
    last: usize,
    #[command(flatten)]
    format: Format,
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let filter = AuditFilter {
        who: args.user,
        refused: (args.refused || args.changes).then_some(args.refused),
        since: time_args::past("--since", args.since.as_deref())?,
        until: time_args::past("--until", args.until.as_deref())?,
        limit: Some(args.last),
    };
    let entries: Vec<AuditEntry> = client.call(client.get("audit").query(&filter)).await?;
    if entries.len() == args.last {
        output::note(format_args!(
            "these are the latest {}; `--last` or `--until` shows earlier ones",
            args.last
        ));
    }
    args.format.print(&entries, |entries| {
        let rows = entries.iter().map(|entry| {
            [
                format!("{:#}", entry.time),
                or_dash(entry.who.as_ref()),
                entry.from.clone(),
                entry.outcome.to_string(),
                entry.action.clone(),
                entry.request.replace("/api/v1", ""),
                entry.detail.clone().unwrap_or_default(),
            ]
        });
        output::table(["TIME", "WHO", "FROM", "OUTCOME", "ACTION", "REQUEST", "DETAIL"], rows)
    })
}
