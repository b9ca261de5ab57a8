//! `log-level`: changes how much a running service logs.

use remuda_client::{Client, routes};
use remuda_common::{
    base::ids::NodeName,
    node::maintenance::{LogLevel, LogLevelRequest},
};

use super::targets;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// `error`, `warn`, `info`, `debug` or `trace`
    level: LogLevel,
    /// Change the level of the agents on these nodes, such as `gpu[01-08]`, instead of the coordinator's
    #[arg(long, value_name = "NODES")]
    node: Option<String>,
}

/// Sets the level of a node's agent, or else of the coordinator.
async fn set(client: &Client, level: LogLevel, node: Option<NodeName>) -> anyhow::Result<()> {
    let service = node.as_ref().map_or("the coordinator".to_owned(), ToString::to_string);
    client.send(routes::set_log_level(&LogLevelRequest { level, node })).await?;
    output::note(format_args!("{service} logs at {level} until it restarts"));
    Ok(())
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let Some(nodes) = args.node else { return set(client, args.level, None).await };
    for node in targets::resolve_nodes(client, nodes).await? {
        set(client, args.level, Some(node)).await?;
    }
    Ok(())
}
