//! Carries out the coordinator's commands, which come beside the node's work.

use std::sync::Mutex;

use async_nats::{Message, Subscriber};
use futures_util::{StreamExt, TryStreamExt};
use remuda_client::lock;
use remuda_common::{
    base::{error::UserError, ids::NodeName},
    node::maintenance::SetLogLevel,
    protocol::agent::AgentCommand,
};

use crate::{bus::Bus, gpu::testing::GpuTests};

/// A test of the GPUs takes long, and must not hold up other commands.
const MAX_CONCURRENT_COMMANDS: usize = 16;

/// The task that answers commands.
pub struct Commands<'a> {
    pub node: &'a NodeName,
    /// The id of this run of the agent.
    pub run: &'a str,
    pub bus: &'a Bus,
    pub gpu_tests: &'a GpuTests,
    pub set_log_level: Option<SetLogLevel>,
}

impl Commands<'_> {
    /// Returns an error if the coordinator dismisses this run of the agent, which then ends.
    pub async fn serve(self, commands: Subscriber) -> anyhow::Result<()> {
        let last_warning = Mutex::new(None);
        let handle = |message| self.handle(message, &last_warning);
        commands.map(Ok).try_for_each_concurrent(MAX_CONCURRENT_COMMANDS, handle).await?;
        anyhow::bail!("the connection to NATS was closed")
    }

    async fn handle(
        &self,
        message: Message,
        last_warning: &Mutex<Option<UserError>>,
    ) -> anyhow::Result<()> {
        let answer = match serde_json::from_slice(&message.payload) {
            Ok(AgentCommand::Exit { run, why }) if run == self.run => return Err(why.into()),
            Ok(AgentCommand::Exit { .. }) => String::new(),
            Ok(AgentCommand::Warn(warning)) => {
                let previous = lock(last_warning).replace(warning.clone());
                if previous.as_ref() != Some(&warning) {
                    tracing::error!("the coordinator gives this node no work: {warning}");
                }
                String::new()
            }
            Ok(AgentCommand::SetLogLevel(level)) => match self.set_log_level {
                Some(set) => set(level).err().unwrap_or_default(),
                None => "it has no log of its own".to_owned(),
            },
            Ok(AgentCommand::TestGpus) => match self.gpu_tests.test_all().await {
                Ok(results) => serde_json::to_string(&results)?,
                Err(error) => format!("{} cannot test its GPUs: {error:#}", self.node),
            },
            Err(error) => format!("{} cannot read the request: {error}", self.node),
        };
        self.bus.reply(message, answer.into()).await;
        Ok(())
    }
}
