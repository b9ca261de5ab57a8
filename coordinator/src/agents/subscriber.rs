//! Hears the agents. A message is from the node that its subject names, whatever it says inside.

use std::{sync::Arc, time::SystemTime};

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use remuda_common::{
    base::ids::NodeName,
    protocol::{
        agent::{LaunchAnswer, Report},
        enrollment::{Protocol, Release, skew},
        subjects::{self, PerNode},
        telemetry::Heartbeat,
    },
};
use serde::de::DeserializeOwned;
use serde_json::value::to_raw_value;

use crate::{
    Services, agents::launch, journal::append_log::Superseded, nats::connection::Publisher,
    util::unavailable::Unavailable,
};

const LAUNCHES_AT_ONCE: usize = 256;

/// Made before the leader calls the roll, so that no answer is missed.
pub(crate) struct Inbox {
    heartbeats: Subscriber,
    reports: Subscriber,
    launches: Subscriber,
    roll_calls: Subscriber,
}

pub(crate) fn decode<T: DeserializeOwned>(
    family: PerNode,
    message: &Message,
) -> Option<(NodeName, T)> {
    let subject = &message.subject;
    let body = serde_json::from_slice(&message.payload);
    let body =
        body.inspect_err(|error| tracing::warn!("cannot read a message on {subject}: {error}"));
    family.node_in(subject).zip(body.ok())
}

impl Inbox {
    pub async fn open(client: &async_nats::Client) -> anyhow::Result<Self> {
        Ok(Self {
            heartbeats: client.subscribe(subjects::HEARTBEAT.all()).await?,
            reports: client.subscribe(subjects::REPORT.all()).await?,
            launches: client.subscribe(subjects::LAUNCH.all()).await?,
            roll_calls: client.subscribe(subjects::ROLL_CALL).await?,
        })
    }

    pub async fn run(mut self, services: Arc<Services>, epoch: u64) -> anyhow::Result<()> {
        let leader = &services.leader;
        let services = &services;
        let news = async {
            loop {
                tokio::select! {
                    // A report counts only from an agent whose heartbeat has been heard.
                    biased;
                    Some(message) = self.heartbeats.next() => hear_heartbeat(services, &message).await?,
                    Some(message) = self.reports.next() => {
                        if let Some((node, report)) = decode::<Report>(subjects::REPORT, &message)
                            && report.protocol.suits(Protocol::CURRENT)
                        {
                            services.logs.collect(&node, &report.logs);
                            leader.on_report(node, report).await?;
                        }
                    }
                    // The journal would say so too, but only when this coordinator next writes.
                    Some(call) = self.roll_calls.next() => {
                        if serde_json::from_slice(&call.payload).is_ok_and(|theirs: u64| theirs > epoch) {
                            return Err(Superseded.into());
                        }
                    }
                    else => return Ok(()),
                }
            }
        };
        let answer = |request| answer_launch(services, request);
        tokio::select! {
            stopped = news => stopped,
            () = self.launches.for_each_concurrent(LAUNCHES_AT_ONCE, answer) => Ok(()),
        }
    }
}

async fn hear_heartbeat(services: &Services, message: &Message) -> Result<(), Unavailable> {
    let Some(node) = subjects::HEARTBEAT.node_in(&message.subject) else { return Ok(()) };
    let beat = serde_json::from_slice::<Heartbeat>(&message.payload);
    // That of a far release may be unreadable, and still says which release it is.
    if !beat.as_ref().is_ok_and(|beat| beat.protocol.suits(Protocol::CURRENT))
        && let Some((_, release)) = decode::<Release>(subjects::HEARTBEAT, message)
        && let Err(why) = release.check_against(&Release::own())
    {
        return services.leader.on_incompatible_agent(node, why).await;
    }
    let Ok(beat) =
        beat.inspect_err(|error| tracing::warn!("cannot read a heartbeat of {node}: {error}"))
    else {
        return Ok(());
    };
    let skew = skew(beat.time, SystemTime::now().into());
    services.leader.on_heartbeat(node, beat, skew).await
}

async fn answer_launch(services: &Arc<Services>, request: Message) {
    let attempt = str::from_utf8(&request.payload).ok().and_then(|id| id.parse().ok());
    let asked = subjects::LAUNCH.node_in(&request.subject).zip(attempt).zip(request.reply);
    // The server does not check reply subjects, so a node could have its answer sent anywhere.
    let is_own_inbox = |((node, _), reply): &((NodeName, _), async_nats::Subject)| {
        reply.starts_with(&format!("{}.", subjects::NODE_INBOX.of(node)))
    };
    let Some(((node, attempt), reply)) = asked.filter(is_own_inbox) else {
        tracing::warn!("ignoring a malformed request on {}", request.subject);
        return;
    };
    let for_leader = services.clone();
    let answer =
        services.leader.read(move |cluster| launch::answer(&for_leader, cluster, &node, attempt));
    let bus = &services.bus;
    let reply = reply.into_string();
    match answer.await.map(|answer| to_raw_value(&answer)) {
        Ok(Ok(json)) if json.get().len() <= bus.client.max_payload() => {
            bus.publish(reply, &json).await;
        }
        Ok(Ok(_)) => {
            let why = "with its secrets and its peers, it is larger than nats-server's max_payload";
            bus.publish(reply, &LaunchAnswer::Refused(why.to_owned())).await;
        }
        Ok(Err(error)) => bus.publish(reply, &LaunchAnswer::Refused(error.to_string())).await,
        Err(error) => tracing::debug!(%attempt, "its agent will ask again: {error}"),
    }
}
