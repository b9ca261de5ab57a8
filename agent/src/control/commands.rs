//! Does what a coordinator asks beside the node's work.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt};
use remuda_client::lock;
use remuda_common::{base::error::UserError, protocol::agent::AgentCommand};

use crate::{Node, gpu};

/// A test of the GPUs takes long, and must not hold up the others.
const AT_ONCE: usize = 16;

pub(crate) async fn serve(node: &Arc<Node>, errands: async_nats::Subscriber) -> anyhow::Result<()> {
    let last_warning = Mutex::new(None);
    let handle = |message| handle(node, message, &last_warning);
    errands.map(Ok).try_for_each_concurrent(AT_ONCE, handle).await?;
    anyhow::bail!("the connection to NATS was closed")
}

/// An error ends the agent.
async fn handle(
    node: &Arc<Node>,
    message: async_nats::Message,
    last_warning: &Mutex<Option<UserError>>,
) -> anyhow::Result<()> {
    let answer = match serde_json::from_slice(&message.payload) {
        Ok(AgentCommand::Dismiss { run, why }) if run == node.run => return Err(why.into()),
        Ok(AgentCommand::Dismiss { .. }) => String::new(),
        Ok(AgentCommand::Warn(warning)) => {
            if lock(last_warning).replace(warning.clone()).as_ref() != Some(&warning) {
                tracing::error!("the coordinator gives this node no work: {warning}");
            }
            String::new()
        }
        Ok(AgentCommand::SetLogLevel(level)) => match node.config.set_log_level {
            Some(set) => set(level).err().unwrap_or_default(),
            None => "it has no log of its own".to_owned(),
        },
        Ok(AgentCommand::TestGpus) => match gpu::test::on_request(node).await {
            Ok(results) => serde_json::to_string(&results)?,
            Err(error) => format!("{} cannot test its GPUs: {error:#}", node.name),
        },
        Err(error) => format!("{} cannot read the request: {error}", node.name),
    };
    if let Some(reply) = message.reply {
        node.bus.send(reply.into_string(), answer.into()).await;
    }
    Ok(())
}
