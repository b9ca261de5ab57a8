//! Receives the agents' messages. A message is from the node that its subject names, whatever the
//! message says inside, because NATS lets each node publish only on its own subjects.

use std::{sync::Arc, time::SystemTime};

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use remuda_common::{
    base::ids::{AttemptId, NodeName},
    protocol::{
        agent::{LaunchReply, Report},
        enrollment::{ProtocolVersion, Release, skew},
        subjects::{self, PerNode},
        telemetry::Heartbeat,
    },
};
use serde::de::DeserializeOwned;
use serde_json::value::to_raw_value;

use super::{launch::LaunchBuilder, log_shipping::LogShipper};
use crate::{
    error::RunError,
    leader::Handle,
    nats::connection::{Bus, Publisher},
    util::unavailable::Unavailable,
};

const LAUNCHES_AT_ONCE: usize = 256;

/// A leader's subscriptions. They are made before the leader's roll call, so that no answer is missed.
pub(crate) struct Subscriptions {
    bus: Bus,
    heartbeats: Subscriber,
    reports: Subscriber,
    launches: Subscriber,
    roll_calls: Subscriber,
}

/// A message's node and its body. A message that cannot be read is logged.
pub(super) fn decode<T: DeserializeOwned>(
    family: PerNode,
    message: &Message,
) -> Option<(NodeName, T)> {
    match serde_json::from_slice(&message.payload) {
        Ok(body) => Some((family.node_in(&message.subject)?, body)),
        Err(error) => {
            tracing::warn!("cannot read a message on {}: {error}", message.subject);
            None
        }
    }
}

impl Subscriptions {
    pub async fn open(bus: &Bus) -> anyhow::Result<Self> {
        let client = &bus.client;
        Ok(Self {
            bus: bus.clone(),
            heartbeats: client.subscribe(subjects::HEARTBEAT.all()).await?,
            reports: client.subscribe(subjects::REPORT.all()).await?,
            launches: client.subscribe(subjects::LAUNCH.all()).await?,
            roll_calls: client.subscribe(subjects::ROLL_CALL).await?,
        })
    }

    /// Passes messages on to the leader. `epoch` is the sequence of the leader's first record.
    pub async fn run(
        mut self,
        leader: Handle,
        logs: Arc<LogShipper>,
        launch_builder: Arc<LaunchBuilder>,
        epoch: u64,
    ) -> Result<(), RunError> {
        let receive = async {
            loop {
                tokio::select! {
                    // Heartbeats come first, since a report counts only after its agent's heartbeat.
                    biased;
                    Some(message) = self.heartbeats.next() => on_heartbeat(&leader, &message).await?,
                    Some(message) = self.reports.next() => on_report(&leader, &logs, &message).await?,
                    Some(message) = self.roll_calls.next() => on_roll_call(epoch, &message)?,
                    else => return Ok(()),
                }
            }
        };
        let answer =
            |request| on_launch_request(&self.bus, &leader, launch_builder.clone(), request);
        tokio::select! {
            stopped = receive => stopped,
            () = self.launches.for_each_concurrent(LAUNCHES_AT_ONCE, answer) => Ok(()),
        }
    }
}

async fn on_heartbeat(leader: &Handle, message: &Message) -> Result<(), Unavailable> {
    let Some(node) = subjects::HEARTBEAT.node_in(&message.subject) else { return Ok(()) };
    let heartbeat = serde_json::from_slice::<Heartbeat>(&message.payload);
    // The heartbeat of a distant release may be unreadable, and still says which release that is.
    if !heartbeat
        .as_ref()
        .is_ok_and(|heartbeat| heartbeat.protocol.is_compatible_with(ProtocolVersion::CURRENT))
        && let Some((_, release)) = decode::<Release>(subjects::HEARTBEAT, message)
        && let Err(error) = release.check_against(&Release::current())
    {
        return leader.on_incompatible_agent(node, error).await;
    }
    match heartbeat {
        Ok(heartbeat) => {
            let skew = skew(heartbeat.time, SystemTime::now().into());
            leader.on_heartbeat(node, heartbeat, skew).await
        }
        Err(error) => {
            tracing::warn!("cannot read a heartbeat of {node}: {error}");
            Ok(())
        }
    }
}

async fn on_report(
    leader: &Handle,
    logs: &Arc<LogShipper>,
    message: &Message,
) -> Result<(), Unavailable> {
    if let Some((node, report)) = decode::<Report>(subjects::REPORT, message)
        && report.protocol.is_compatible_with(ProtocolVersion::CURRENT)
    {
        logs.on_report(&node, &report);
        leader.on_report(node, report).await?;
    }
    Ok(())
}

/// A roll call with a later epoch means that another coordinator has taken over. The journal would
/// show that too, but only when this coordinator next writes.
fn on_roll_call(epoch: u64, message: &Message) -> Result<(), RunError> {
    match serde_json::from_slice::<u64>(&message.payload) {
        Ok(other_epoch) if other_epoch > epoch => Err(RunError::Superseded),
        _ => Ok(()),
    }
}

struct LaunchRequest {
    node: NodeName,
    attempt: AttemptId,
    reply_subject: String,
}

impl LaunchRequest {
    fn parse(message: &Message) -> Option<Self> {
        let node = subjects::LAUNCH.node_in(&message.subject)?;
        let attempt = str::from_utf8(&message.payload).ok()?.parse().ok()?;
        let reply_subject = message.reply.as_ref()?.to_string();
        // The server does not check reply subjects, so a node could have its answer sent anywhere.
        let is_own_inbox =
            reply_subject.starts_with(&format!("{}.", subjects::NODE_INBOX.of(&node)));
        is_own_inbox.then_some(Self { node, attempt, reply_subject })
    }
}

async fn on_launch_request(
    bus: &Bus,
    leader: &Handle,
    builder: Arc<LaunchBuilder>,
    message: Message,
) {
    let Some(LaunchRequest { node, attempt, reply_subject }) = LaunchRequest::parse(&message)
    else {
        tracing::warn!("ignoring a malformed request on {}", message.subject);
        return;
    };
    let answer = match leader.read(move |cluster| builder.answer(cluster, &node, attempt)).await {
        Ok(answer) => answer,
        Err(error) => {
            tracing::debug!(%attempt, "its agent will ask again: {error}");
            return;
        }
    };
    let refusal = match to_raw_value(&answer) {
        Ok(json) if json.get().len() <= bus.client.max_payload() => {
            return bus.publish(reply_subject, &json).await;
        }
        Ok(_) => {
            "with its secrets and its peers, it is larger than nats-server's max_payload".to_owned()
        }
        Err(error) => error.to_string(),
    };
    bus.publish(reply_subject, &LaunchReply::Refused(refusal)).await;
}
