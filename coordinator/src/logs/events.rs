//! The latest events of jobs and of nodes, in memory. One task publishes them and another stores
//! them, each at its own pace, so the leader waits for neither.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use backon::Retryable;
use futures_util::TryStreamExt;
use remuda_common::{
    api::monitoring::{ClusterEvent, EventFilter, LoggedEvent},
    base::{
        ids::{JobId, NodeName},
        time::Timestamp,
        units::Bytes,
    },
    protocol::subjects,
};
use tokio::sync::watch;

use crate::{
    journal::{
        append_log::AppendLog,
        envelope::{pack, seal, unseal},
    },
    nats::{
        connection::{Bus, Publisher},
        stream::{Bounds, Stream, WhenFull},
    },
    util::retry::backoff,
};

/// The number of job events that are kept, and also the number of node events. Each kind has its
/// own ring, so that a busy queue cannot push out what has happened to the nodes.
const MAX_EVENTS: usize = 50_000;
const STREAM_LIMIT: Bytes = Bytes::mib(16);
const RECORDS_READ_AT_START: u64 = 2000;
/// Events that come close together are published in one batch.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(10);
/// Each write is synced, and the journal's must not queue behind many of them.
const STORE_INTERVAL: Duration = Duration::from_secs(1);

/// An event, with copies of what searches filter by. The leader waits while a search holds the
/// rings, so a search must rule most events out without following a pointer.
struct IndexedEvent {
    number: u64,
    job: Option<JobId>,
    /// A Bloom filter of the event's nodes.
    node_bits: u64,
    event: Arc<LoggedEvent>,
}

#[derive(Default)]
struct Rings {
    /// The job events and the node events, each oldest first.
    of_kind: [VecDeque<IndexedEvent>; 2],
    last_number: u64,
}

/// The position of an event's ring and of its stream: 0 for a job event, and 1 for a node event.
fn kind(event: &ClusterEvent) -> usize {
    usize::from(matches!(event, ClusterEvent::Node(_)))
}

fn job_and_nodes(event: &ClusterEvent) -> (Option<JobId>, &[NodeName]) {
    match event {
        ClusterEvent::Job(event) => (Some(event.job), &event.nodes),
        ClusterEvent::Node(event) => (None, std::slice::from_ref(&event.node)),
    }
}

fn bit_of(node: &NodeName) -> u64 {
    1 << (crc32fast::hash(node.as_str().as_bytes()) % u64::BITS)
}

impl Rings {
    fn push(&mut self, event: LoggedEvent) {
        self.last_number = self.last_number.max(event.number);
        let ring = &mut self.of_kind[kind(&event.event)];
        if ring.len() == MAX_EVENTS {
            ring.pop_front();
        }
        let (job, nodes) = job_and_nodes(&event.event);
        let node_bits = nodes.iter().fold(0, |bits, node| bits | bit_of(node));
        ring.push_back(IndexedEvent { number: event.number, job, node_bits, event: event.into() });
    }

    /// Puts the stored events of earlier leaders in front. Events of a leader whose clock was ahead
    /// would be out of order, and are left out.
    fn put_before(&mut self, earlier: Self, first_number: u64) {
        for (ring, earlier) in self.of_kind.iter_mut().zip(earlier.of_kind) {
            let room = MAX_EVENTS - ring.len();
            let mut next = first_number;
            for event in earlier.into_iter().rev().take(room) {
                if event.number < next {
                    next = event.number;
                    ring.push_front(event);
                }
            }
        }
    }

    fn find(&self, filter: &EventFilter) -> Vec<Arc<LoggedEvent>> {
        let limit = filter.limit.unwrap_or(usize::MAX);
        let mut found = Vec::new();
        let node = filter.node.as_ref().map(|node| (node, bit_of(node)));
        let is_wanted = |entry: &&IndexedEvent| {
            filter.job.is_none_or(|job| entry.job == Some(job))
                && node.is_none_or(|(node, bit)| {
                    entry.node_bits & bit != 0 && job_and_nodes(&entry.event.event).1.contains(node)
                })
        };
        for ring in &self.of_kind {
            let first = ring.partition_point(|entry| Some(entry.number) <= filter.after);
            let wanted = ring.range(first..).filter(is_wanted).map(|entry| entry.event.clone());
            match filter.after {
                Some(_) => found.extend(wanted.take(limit)),
                None => found.extend(wanted.rev().take(limit)),
            }
        }
        found.sort_by_key(|event| event.number);
        match filter.after {
            Some(_) => found.truncate(limit),
            None => found = found.split_off(found.len().saturating_sub(limit)),
        }
        found
    }
}

/// The latest events, numbered in order.
#[derive(Clone)]
pub(crate) struct EventLog(watch::Sender<Rings>);

/// A reader that gets each event once.
struct Follower {
    log: watch::Receiver<Rings>,
    after: u64,
}

impl Follower {
    async fn next(&mut self) -> anyhow::Result<Vec<Arc<LoggedEvent>>> {
        let rings = self.log.wait_for(|rings| rings.last_number > self.after).await?;
        let after = Some(std::mem::replace(&mut self.after, rings.last_number));
        Ok(rings.find(&EventFilter { after, ..EventFilter::default() }))
    }
}

impl EventLog {
    pub fn new(now: Timestamp) -> Self {
        // Numbers start from the time, since a client may have seen numbers of the last leader that
        // were never stored.
        Self(watch::Sender::new(Rings {
            last_number: now.millis().unsigned_abs() * 1000,
            ..Rings::default()
        }))
    }

    pub async fn open_streams(bus: &Bus) -> anyhow::Result<[Stream; 2]> {
        let open = |name| Stream::open(bus, name, STREAM_LIMIT, WhenFull::DropOldest);
        Ok([open("job_events").await?, open("node_events").await?])
    }

    /// Returns the task that loads earlier events, and publishes and stores what is added from now on.
    pub fn writer(&self, streams: [Stream; 2]) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let log = self.0.clone();
        let after = self.0.borrow().last_number;
        let to_publish = Follower { log: log.subscribe(), after };
        let to_store = Follower { log: log.subscribe(), after };
        let bus = streams[0].bus.clone();
        let load_and_store = async move {
            let mut earlier = Rings::default();
            for stream in &streams {
                if let Err(error) = load(stream, &mut earlier).await {
                    tracing::warn!("some earlier events cannot be read: {error:#}");
                }
            }
            log.send_modify(|rings| rings.put_before(earlier, after));
            store(streams, to_store).await
        };
        async move {
            tokio::try_join!(publish(bus, to_publish), load_and_store)?;
            Ok(())
        }
    }

    pub fn add(&self, events: Vec<ClusterEvent>) {
        if !events.is_empty() {
            self.0.send_modify(|rings| {
                for event in events {
                    rings.push(LoggedEvent { number: rings.last_number + 1, event });
                }
            });
        }
    }

    pub fn find(&self, filter: &EventFilter) -> Vec<Arc<LoggedEvent>> {
        self.0.borrow().find(filter)
    }
}

async fn load(stream: &Stream, rings: &mut Rings) -> anyhow::Result<()> {
    // After a head has failed, this stream's replicas may be the last to choose a leader.
    let Bounds { first, last } = (|| stream.bounds())
        .retry(backoff(STORE_INTERVAL))
        .notify(|error, _| tracing::debug!("earlier events cannot be read yet: {error:#}"))
        .await?;
    let mut records = stream.read(first.max(last.saturating_sub(RECORDS_READ_AT_START))..=last);
    while let Some((_, sealed)) = records.try_next().await? {
        for event in serde_json::from_slice::<Vec<LoggedEvent>>(unseal(&sealed)?)? {
            rings.push(event);
        }
    }
    Ok(())
}

async fn publish(bus: Bus, mut follower: Follower) -> anyhow::Result<()> {
    loop {
        for event in follower.next().await? {
            match &event.event {
                ClusterEvent::Job(event) => {
                    bus.publish(subjects::job_events(event.job), event).await
                }
                ClusterEvent::Node(event) => {
                    bus.publish(subjects::NODE_EVENTS.of(&event.node), event).await;
                }
            }
        }
        tokio::time::sleep(PUBLISH_INTERVAL).await;
    }
}

async fn store(streams: [Stream; 2], mut follower: Follower) -> anyhow::Result<()> {
    loop {
        let mut of_kind = [Vec::new(), Vec::new()];
        for event in follower.next().await? {
            of_kind[kind(&event.event)].push(serde_json::to_string(&event)?);
        }
        for (stream, events) in streams.iter().zip(of_kind) {
            for record in pack(events, stream.bus.record_room()) {
                if let Err(error) = stream.add("all", seal(record.as_bytes())).await {
                    tracing::warn!("some events will not outlast this coordinator: {error:#}");
                }
            }
        }
        tokio::time::sleep(STORE_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::{
        job::state::JobState,
        node::state::NodeState,
        protocol::telemetry::{JobEvent, NodeEvent, NodeEventKind},
    };

    use super::*;

    #[test]
    fn a_flood_of_job_events_pushes_out_none_of_a_node() {
        let mut rings = Rings::default();
        let time = Timestamp::from_millis(0);
        let node = "gpu07".parse().unwrap();
        let lost = NodeEvent {
            schema: 1,
            time,
            node,
            state: NodeState::Lost,
            kind: NodeEventKind::State,
            gpu: None,
            reason: None,
        };
        let of_node = EventFilter { node: Some(lost.node.clone()), ..EventFilter::default() };
        rings.push(LoggedEvent { number: 1, event: ClusterEvent::Node(lost) });
        let last = MAX_EVENTS as u64 + 11;
        for number in 2..=last {
            let user = "ada".parse().unwrap();
            let state = JobState::Pending;
            let event = JobEvent {
                schema: 1,
                time,
                job: JobId(number),
                user,
                state,
                nodes: Vec::new(),
                reason: String::new(),
            };
            rings.push(LoggedEvent { number, event: ClusterEvent::Job(event) });
        }
        let numbers =
            |filter| rings.find(&filter).iter().map(|event| event.number).collect::<Vec<_>>();
        assert_eq!(numbers(of_node), [1]);
        assert_eq!(
            numbers(EventFilter { after: Some(0), limit: Some(2), ..EventFilter::default() }),
            [1, 12]
        );
        assert_eq!(
            numbers(EventFilter { limit: Some(2), ..EventFilter::default() }),
            [last - 1, last]
        );
    }
}
