//! Does what a coordinator asks beside the node's work.

use futures_util::StreamExt;
use remuda_common::control::Errand;

use crate::Node;

pub(crate) async fn serve(node: &Node, mut errands: async_nats::Subscriber) -> anyhow::Result<()> {
    let mut last_warning = None;
    while let Some(message) = errands.next().await {
        let outcome = match serde_json::from_slice(&message.payload) {
            Ok(Errand::Dismiss { run, why }) if run == node.run => return Err(why.into()),
            Ok(Errand::Dismiss { .. }) => Ok(()),
            Ok(Errand::Warn(warning)) => {
                if last_warning.replace(warning.clone()).as_ref() != Some(&warning) {
                    tracing::error!("the coordinator gives this node no work: {warning}");
                }
                Ok(())
            }
            Ok(Errand::SetLogLevel(level)) => node
                .config
                .set_log_level
                .map_or(Err("it has no log of its own".to_owned()), |set| set(level)),
            Err(error) => Err(format!("{} cannot read the request: {error}", node.name)),
        };
        if let Some(reply) = message.reply {
            node.bus.send(reply.into_string(), outcome.err().unwrap_or_default().into()).await;
        }
    }
    anyhow::bail!("the connection to NATS was closed")
}
