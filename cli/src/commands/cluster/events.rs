//! `events`.

use std::time::Duration;

use remuda_common::{
    api::monitoring::{ClusterEvent, EVENTS_PER_PAGE, EventFilter, LoggedEvent},
    base::{
        error::excerpt,
        ids::{JobId, NodeName},
    },
    protocol::telemetry::NodeEventKind,
};

use crate::{
    client::Client,
    output::{self, Format},
};

const ASK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Only this node's, and those of jobs as they come and go there
    #[arg(long, value_name = "NAME")]
    node: Option<NodeName>,
    /// Only this job's
    #[arg(long, value_name = "ID")]
    job: Option<JobId>,
    /// How many of the latest to show, up to 1000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
    last: usize,
    /// Go on printing new ones. With --json, each is one line
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    format: Format,
}

fn line(event: &LoggedEvent) -> String {
    let (time, subject, what, detail) = match &event.news {
        ClusterEvent::Job(event) => (
            event.time,
            format!("job {} ({})", event.job, event.user),
            event.state.to_string(),
            event.reason.clone(),
        ),
        ClusterEvent::Node(event) => {
            let what = match event.kind {
                NodeEventKind::State => event.state.to_string(),
                kind => kind.to_string(),
            };
            let detail = event
                .reason
                .clone()
                .into_iter()
                .chain(event.gpu.iter().map(|uuid| format!("[{uuid}]")));
            (event.time, format!("node {}", event.node), what, Vec::from_iter(detail).join(" "))
        }
    };
    excerpt(format!("{time}  {subject:<20}  {what:<11}  {detail}").trim_end(), 2000)
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let mut filter =
        EventFilter { node: args.node, job: args.job, after: None, limit: Some(args.last.max(1)) };
    let mut events: Vec<LoggedEvent> = client.call(client.get("events").query(&filter)).await?;
    // Even with `--last 0`, the latest one says where to go on from.
    filter.after = Some(events.last().map_or(0, |event| event.number));
    filter.limit = None;
    events.truncate(args.last);
    if args.format.json && !args.follow {
        return output::print(serde_json::to_string_pretty(&events)?);
    }
    let mut is_cut_off = false;
    loop {
        for event in &events {
            output::print(if args.format.json {
                serde_json::to_string(event)?
            } else {
                line(event)
            })?;
            filter.after = Some(event.number);
        }
        if !args.follow {
            return Ok(());
        }
        if events.len() < EVENTS_PER_PAGE {
            tokio::time::sleep(ASK_EVERY).await;
        }
        (events, is_cut_off) = match client.call(client.get("events").query(&filter)).await {
            Ok(events) => (events, false),
            Err(error) if error.may_pass() => {
                if !is_cut_off {
                    output::note(format_args!("{error}; trying again"));
                }
                (Vec::new(), true)
            }
            Err(error) => return Err(error.into()),
        };
    }
}
