//! `events`: what has happened to jobs, nodes and GPUs.

use std::time::Duration;

use remuda_client::{Client, routes};
use remuda_common::{
    api::monitoring::{ClusterEvent, EVENTS_PER_PAGE, EventFilter, LoggedEvent},
    base::{
        error::excerpt,
        ids::{JobId, NodeName},
        time::Timestamp,
    },
    protocol::telemetry::NodeEventKind,
};

use crate::output::{self, Format};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Show only this node's events, and those of jobs as they start and end on it
    #[arg(long, value_name = "NAME")]
    node: Option<NodeName>,
    /// Show only this job's events
    #[arg(long, value_name = "ID")]
    job: Option<JobId>,
    /// How many of the latest events to show, up to 1000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
    last: usize,
    /// Keep printing new events. With --json, each event is one line
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    format: Format,
}

fn format_line(time: Timestamp, subject: &str, change: &str, detail: &str) -> String {
    excerpt(format!("{time}  {subject:<20}  {change:<11}  {detail}").trim_end(), 2000)
}

fn describe(event: &LoggedEvent) -> String {
    match &event.event {
        ClusterEvent::Job(event) => {
            let subject = format!("job {} ({})", event.job, event.user);
            format_line(event.time, &subject, &event.state.to_string(), &event.reason)
        }
        ClusterEvent::Node(event) => {
            let change = match event.kind {
                NodeEventKind::State => event.state.to_string(),
                kind => kind.to_string(),
            };
            let mut details = Vec::new();
            details.extend(event.reason.clone());
            details.extend(event.gpu.iter().map(|uuid| format!("[{uuid}]")));
            format_line(event.time, &format!("node {}", event.node), &change, &details.join(" "))
        }
    }
}

fn print_lines(events: &[LoggedEvent], format: Format) -> anyhow::Result<()> {
    for event in events {
        output::print(if format.json { serde_json::to_string(event)? } else { describe(event) })?;
    }
    Ok(())
}

/// Prints the events after `filter.after` as they happen, through any outage of the cluster.
async fn follow(client: &Client, mut filter: EventFilter, format: Format) -> anyhow::Result<()> {
    let mut is_in_outage = false;
    loop {
        match client.call(routes::list_events(&filter)).await {
            Ok(events) => {
                is_in_outage = false;
                print_lines(&events, format)?;
                if let Some(last) = events.last() {
                    filter.after = Some(last.number);
                }
                if events.len() >= EVENTS_PER_PAGE {
                    continue;
                }
            }
            Err(error) if error.is_transient() => {
                if !is_in_outage {
                    output::note(format_args!("{error}; trying again"));
                }
                is_in_outage = true;
            }
            Err(error) => return Err(error.into()),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    // Even with `--last 0`, the latest event is needed, as the point from which to follow.
    let limit = Some(args.last.max(1));
    let filter = EventFilter { node: args.node, job: args.job, after: None, limit };
    let mut events = client.call(routes::list_events(&filter)).await?;
    let latest = events.last().map_or(0, |event| event.number);
    events.truncate(args.last);
    if args.format.json && !args.follow {
        return output::print(serde_json::to_string_pretty(&events)?);
    }
    print_lines(&events, args.format)?;
    if args.follow {
        follow(client, EventFilter { after: Some(latest), limit: None, ..filter }, args.format)
            .await?;
    }
    Ok(())
}
