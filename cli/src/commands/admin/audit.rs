//! `audit`: who has changed what, and who was refused.

use std::io::{self, BufWriter, Write};

use remuda_client::{Client, ResponseLines, request::API_PREFIX, routes};
use remuda_common::api::audit::{AuditEntry, AuditFilter};

use crate::{
    output::{self, Format, or_dash},
    time_args,
};

const DEFAULT_TABLE_ROWS: usize = 100;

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
    /// How many of the latest entries to show [default: 100, or all of them with --json]
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<usize>,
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
        limit: if args.format.json { args.last } else { args.last.or(Some(DEFAULT_TABLE_ROWS)) },
    };
    let mut lines = client.stream_lines(routes::export_audit_log(&filter)).await?;
    if args.format.json {
        note_if_cut(&filter, print_json(lines).await?);
        return Ok(());
    }
    let mut entries = Vec::new();
    while let Some(entry) = lines.next().await? {
        entries.push(entry);
    }
    note_if_cut(&filter, entries.len());
    output::print(table(&entries))
}

fn note_if_cut(filter: &AuditFilter, count: usize) {
    if filter.limit == Some(count) {
        output::note(format_args!(
            "these are the latest {count}; `--last` or `--until` shows earlier ones"
        ));
    }
}

/// Prints an array, one entry at a time, and returns the number of entries. An export that breaks
/// off lacks the closing bracket, so no program can take it for a whole one.
async fn print_json(mut entries: ResponseLines<'_, AuditEntry>) -> anyhow::Result<usize> {
    let mut stdout = BufWriter::new(io::stdout());
    let mut count = 0;
    write!(stdout, "[")?;
    while let Some(entry) = entries.next().await? {
        let separator = if count == 0 { "" } else { "," };
        write!(stdout, "{separator}\n  {}", serde_json::to_string(&entry)?)?;
        count += 1;
    }
    writeln!(stdout, "\n]")?;
    stdout.flush()?;
    Ok(count)
}
