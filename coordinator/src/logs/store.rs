//! The two places that a log can be in: its node, and the stream.

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName, UserName},
        units,
    },
    protocol::{
        agent::{LOG_WAIT, LogRead, LogRequest, LogStatus},
        subjects,
    },
};
use tokio::task::spawn_blocking;

use super::{
    followers::Followers,
    piece::{MAX_PIECE, Piece, Span, StoredPiece},
};
use crate::{
    config::Config,
    journal::envelope::{compress, decompress},
    nats::{
        connection::Bus,
        fair_stream::{Account, DiskReserve, FairStream, Key, OldMessage},
        stream::{Stream, WhenFull},
    },
};

/// One piece takes at most this fraction of the store, so that eviction goes in small steps.
const MIN_PIECES_IN_STORE: u64 = 64;

/// Names one attempt's log. The node is a part of the name, so that no other node can write that log.
#[derive(Debug, Clone)]
pub(crate) struct LogId {
    pub user: UserName,
    pub node: NodeName,
    pub attempt: AttemptId,
}

impl LogId {
    fn account(&self) -> Account {
        Account::new(self.user.as_str(), self.node.as_str())
    }
}

/// The logs of attempts, on their nodes and in the stream.
pub(crate) struct LogStore {
    shared: FairStream,
    limit: units::Bytes,
    pub followers: Followers,
}

impl LogStore {
    pub async fn open(bus: &Bus, config: &Config) -> anyhow::Result<Self> {
        let limit = config.limits.log_store;
        let reserve =
            DiskReserve { directory: config.state_dir.clone(), size: config.store.keep_free };
        let stream = Stream::open(bus, "logs", limit, WhenFull::DropOldest).await?;
        Ok(Self {
            shared: FairStream::keeping_free(stream, reserve),
            limit,
            followers: Followers::default(),
        })
    }

    pub fn stream(&self) -> &Stream {
        &self.shared.stream
    }

    /// Sends a request to a node's agent. Returns the status, and the frames that came with it.
    pub async fn ask_node(
        &self,
        node: &NodeName,
        request: LogRequest,
    ) -> anyhow::Result<(LogStatus, Bytes)> {
        let bus = &self.stream().bus;
        bus.require_connection()?;
        let wait = match request {
            LogRequest::Read(LogRead { max_wait: Some(wait), .. }) => wait,
            _ => LOG_WAIT,
        };
        let request = async_nats::Request::new()
            .payload(serde_json::to_vec(&request)?.into())
            .timeout(Some(wait.duration() + LOG_WAIT.duration() / 2));
        let answer = bus.client.send_request(subjects::LOG.of(node), request).await;
        let answer =
            answer.map_err(|_| anyhow!("the log is on {node}, which is not answering"))?.payload;
        match answer.first().and_then(|byte| LogStatus::from_byte(*byte)).context("no status")? {
            LogStatus::Failed => {
                bail!("{node} has trouble with the log: {}", String::from_utf8_lossy(&answer[1..]))
            }
            status => Ok((status, answer.slice(1..))),
        }
    }

    /// The size that pieces are cut to. It leaves room for frames that zstd makes a little larger.
    pub fn piece_size(&self) -> usize {
        let room = self.stream().bus.record_room();
        (room - room / 64).min(units::Bytes(self.limit.0 / MIN_PIECES_IN_STORE).length())
    }

    /// A log's pieces, in order.
    pub async fn pieces(&self, log: &LogId) -> anyhow::Result<Vec<StoredPiece>> {
        self.stream().bus.retry_during_election(|| self.list_pieces(log)).await
    }

    async fn list_pieces(&self, log: &LogId) -> anyhow::Result<Vec<StoredPiece>> {
        self.stream().bus.require_connection()?;
        let mut pieces = Vec::new();
        let add = |key: &str, _count| {
            let span = Key::parse(key).and_then(|key| Span::parse(key.name.split_once('.')?.1));
            pieces.extend(span.map(|span| StoredPiece { span, key: key.to_owned() }));
        };
        self.stream().list_keys(&log.account().keys_under(&log.attempt.to_string()), add).await?;
        pieces.sort_by_key(|piece| piece.span);
        Ok(pieces)
    }

    /// A piece's frames, or `None` if the piece has been deleted.
    pub async fn frames_of(&self, piece: &StoredPiece) -> anyhow::Result<Option<Vec<u8>>> {
        let stream = self.stream();
        let payload = stream.bus.retry_during_election(|| stream.last_of(&piece.key)).await?;
        spawn_blocking(move || payload.map(|payload| decompress(&payload, MAX_PIECE)).transpose())
            .await?
    }

    /// Stores a piece. `old_messages` is as for [`FairStream::add`].
    pub async fn add(
        &self,
        log: &LogId,
        Piece { span, frames }: Piece,
        old_messages: impl Future<Output = anyhow::Result<Vec<OldMessage>>> + Send,
    ) -> anyhow::Result<StoredPiece> {
        let payload = spawn_blocking(move || compress(&frames)).await??;
        let name = format!("{}.{span}", log.attempt);
        let key = self.shared.add(&log.account(), &name, payload, old_messages).await?;
        Ok(StoredPiece { span, key })
    }

    pub async fn remove(&self, piece: &StoredPiece) -> anyhow::Result<()> {
        self.shared.remove(&piece.key).await
    }
}
