//! Copies one log from its node to the store, while it grows and to its end.
//!
//! The node holds a request until the task writes, so an idle log costs one request in
//! [`IDLE_WAIT`]. A few lines are stored at once, as a small piece, so that they outlive the node.
//! When small pieces add up, their frames are read again and stored as one piece, which compresses
//! better and is quicker to read.

use std::{collections::BTreeMap, convert::Infallible, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use bytes::Bytes;
use remuda_common::{
    base::{
        ids::{AttemptId, JobId, NodeName, UserName},
        units::Seconds,
    },
    job::spec::Accepted,
    protocol::agent::{LogRead, LogRequest, LogStatus, MAX_LOG_REPLY},
};
use remuda_scheduler::Attempt;
use remuda_wire::{frame::Frames, setup::FOLLOWED_LEASE};
use tokio::{
    sync::{SemaphorePermit, watch},
    time::{Instant, sleep_until, timeout},
};

use super::log_shipping::{LogShipper, Phase, Source, Status};
use crate::{
    logs::{
        followers::Follower,
        piece::{self, StoredPiece},
        store::LogId,
        stored::{OLD_KEYS, parse_old_key},
    },
    nats::fair_stream::{Account, OldMessage},
};

/// How long a node holds a request for more of a log.
const IDLE_WAIT: Seconds = Seconds(30);
/// The size of the first reply. Any number of logs may send that at once, and the rest takes turns.
const FIRST_REPLY_BYTES: usize = 16 * 1024;
/// Small pieces are merged when there are this many, or when their frames have this many bytes.
const MAX_SMALL_PIECES: usize = 128;
const MAX_SMALL_BYTES: usize = 128 * 1024;
/// The pause after a large piece that has reached the log's end. A busy task refills its buffer in it.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
/// The pause after a reply with no frames. Any write in the log's directory can cause one.
const IDLE_PAUSE: Duration = Duration::from_millis(500);
/// A log that is no longer than this fits any limit, so it need not wait for a `run` that is away.
const SHORT_LOG_BYTES: u64 = 4096;
/// How often a task that waits for `run` is told to go on waiting.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(FOLLOWED_LEASE.as_secs() / 4);

/// Why [`ship`] has returned.
#[derive(PartialEq, Eq)]
pub(super) enum Outcome {
    /// The node no longer has the log.
    Released,
    /// The node no longer reports the log.
    Unreported,
}

/// Copies a log until its node has deleted it, or stops reporting it. After an error, the next call
/// continues from what the store has.
pub(super) async fn ship(shipper: &LogShipper, source: &mut Source) -> anyhow::Result<Outcome> {
    let mut node = NodeLog { shipper, source, stored_end: watch::Sender::new(0) };
    // A task that prints nothing costs the leader and the store nothing.
    loop {
        match node.poll(0, 0).await? {
            Polled::Frames { .. } => break,
            Polled::Idle => node.pause(IDLE_PAUSE).await,
            Polled::Finished => return node.release().await,
            Polled::Unreported => return Ok(Outcome::Unreported),
        }
    }
    let name = node.source.node.clone();
    let attempt = node.source.attempt;
    let Some(job) = job_that_ran(shipper, attempt, &name).await? else {
        // Nobody could ask for this log, and it would count against nobody.
        if node.status().phase == Phase::Finished {
            return node.release().await;
        }
        // After a restore, the task may be waiting for a `run` whose job is no longer known.
        node.ask(LogRequest::Trim { attempt, offset: 0, is_followed: false }).await?;
        bail!("{name} was not given this attempt");
    };

    let id = LogId { user: job.user.name.clone(), node: name, attempt };
    let follower = job.process.attached.then(|| shipper.store.followers.watch(attempt));
    let pieces = shipper.store.pieces(&id).await?;
    node.stored_end.send_replace(pieces.iter().map(|piece| piece.span.end).max().unwrap_or(0));
    let trimming = trim(shipper, id.clone(), node.stored_end.subscribe(), follower.clone());
    let can_trim = node.status().limit.is_some();
    let shipment = Shipment { node, id, pieces, small_pieces: 0, small_bytes: 0 };
    tokio::select! {
        outcome = shipment.run(follower) => outcome,
        Err(error) = trimming, if can_trim => Err(error),
    }
}

/// The job of an attempt, if the cluster has placed that attempt on this node.
async fn job_that_ran(
    shipper: &LogShipper,
    id: AttemptId,
    node: &NodeName,
) -> anyhow::Result<Option<Arc<Accepted>>> {
    let node = node.clone();
    let is_it = move |attempt: &Attempt| attempt.id == id && attempt.grant.node == node;
    let is_with_leader = is_it.clone();
    // The leader is asked first, because an attempt leaves the leader only once history has it.
    let with_leader = shipper.leader.read(move |cluster| {
        let state = cluster.scheduler().state();
        let job = state.job(id.job);
        let ended = state.spent().filter_map(|record| record.attempt.as_ref());
        let latest = job.and_then(|job| job.latest_attempt(id.task));
        let live = state.live_attempt(id).map(|(_, attempt)| attempt);
        let has_run = live.into_iter().chain(latest).chain(ended).any(is_with_leader);
        (job.map(|job| job.accepted.clone()), has_run)
    });
    let (job, has_run) = with_leader.await?;
    let history = &shipper.history;
    if !has_run && !history.attempts(id.job, id.task..=id.task).await?.iter().any(is_it) {
        return Ok(None);
    }
    match job {
        Some(job) => Ok(Some(job)),
        None => Ok(history.job(id.job).await?.map(|job| job.accepted)),
    }
}

/// The messages that an earlier release has stored, each with the user of its job.
async fn old_messages(shipper: &LogShipper) -> anyhow::Result<Vec<OldMessage>> {
    let mut users = BTreeMap::<JobId, UserName>::new();
    let mut messages = Vec::new();
    let mut from = 1;
    while let Some(message) = shipper.store.stream().next_matching(OLD_KEYS, from).await? {
        from = message.sequence + 1;
        let Some((attempt, node)) = parse_old_key(&message.key) else { continue };
        let user = match users.get(&attempt.job) {
            Some(user) => user.clone(),
            None => user_of(shipper, attempt.job).await?,
        };
        let size = (message.key.len() + message.payload.len()) as u64;
        let account = Account::new(user.as_str(), node);
        messages.push(OldMessage { account, sequence: message.sequence, size });
        users.insert(attempt.job, user);
    }
    Ok(messages)
}

/// A job's user. A job that is no longer known counts as remuda's own.
async fn user_of(shipper: &LogShipper, id: JobId) -> anyhow::Result<UserName> {
    if let Some(job) = shipper.history.job(id).await? {
        return Ok(job.accepted.user.name.clone());
    }
    let user = shipper.leader.read(move |cluster| {
        cluster.scheduler().state().job(id).map(|job| job.accepted.user.name.clone())
    });
    Ok(user.await?.unwrap_or_else(UserName::scheduler))
}

/// Keeps telling the node how much of the log it may delete: what is stored, and what `run` has read.
/// Each request also renews the lease under which the task waits for `run`.
async fn trim(
    shipper: &LogShipper,
    id: LogId,
    mut stored_end: watch::Receiver<u64>,
    mut follower: Option<Follower>,
) -> anyhow::Result<Infallible> {
    let mut told = (0, follower.is_some());
    // The first renewal is due at once, since the last leader's may be about to lapse.
    let mut renew_at = Instant::now();
    loop {
        let needed_from = follower.as_mut().and_then(Follower::holds_back_from);
        let offset = needed_from.unwrap_or(u64::MAX).min(*stored_end.borrow_and_update());
        let is_followed = needed_from.is_some();
        if told != (offset, is_followed) || (is_followed && Instant::now() >= renew_at) {
            let request = LogRequest::Trim { attempt: id.attempt, offset, is_followed };
            shipper.store.ask_node(&id.node, request).await?;
            told = (offset, is_followed);
            renew_at = Instant::now() + RENEWAL_INTERVAL;
        }
        let follower_changed = async {
            match &mut follower {
                Some(follower) => follower.changed().await,
                None => pending().await,
            }
        };
        tokio::select! {
            Ok(()) = stored_end.changed() => {}
            () = follower_changed => {}
            () = sleep_until(renew_at), if is_followed => {}
        }
    }
}

/// What a node has from some offset on.
enum Polled {
    Frames {
        frames: Bytes,
        has_more: bool,
    },
    /// There is nothing yet.
    Idle,
    /// There is nothing, and never will be.
    Finished,
    Unreported,
}

/// Sends the requests about one log to its node.
struct NodeLog<'a> {
    shipper: &'a LogShipper,
    source: &'a mut Source,
    /// The offset up to which the log has been copied.
    stored_end: watch::Sender<u64>,
}

impl NodeLog<'_> {
    fn status(&self) -> Status {
        self.source.status.borrow().clone()
    }

    /// Waits for a turn to move data. The turn lasts until the permits are dropped.
    async fn take_turn(&self) -> anyhow::Result<[SemaphorePermit<'_>; 2]> {
        Ok([self.source.node_turns.acquire().await?, self.shipper.turns.acquire().await?])
    }

    async fn ask(&self, request: LogRequest) -> anyhow::Result<(LogStatus, Bytes)> {
        self.shipper.store.ask_node(&self.source.node, request).await
    }

    /// Waits this long, or until the log's status changes.
    async fn pause(&mut self, duration: Duration) {
        let _changed_or_not = timeout(duration, self.source.status.changed()).await;
    }

    /// Asks for a few frames. If the log still grows, this waits for them.
    async fn poll(&mut self, offset: u64, max_bytes: usize) -> anyhow::Result<Polled> {
        let read =
            LogRead { max_bytes: Some(max_bytes), ..LogRead::new(self.source.attempt, offset) };
        loop {
            let phase = self.source.status.borrow_and_update().phase;
            let (status, frames) = match phase {
                Phase::Unreported => return Ok(Polled::Unreported),
                Phase::Finished => {
                    let _turn = self.take_turn().await?;
                    self.ask(LogRequest::Read(read)).await?
                }
                Phase::Growing => {
                    let waiting = LogRead { wait: true, max_wait: Some(IDLE_WAIT), ..read };
                    let mut status = self.source.status.clone();
                    tokio::select! {
                        answer = self.ask(LogRequest::Read(waiting)) => answer?,
                        Ok(()) = status.changed() => continue,
                    }
                }
            };
            let has_frames = Frames(&frames).any(|frame| frame.from_offset(offset).is_some());
            return Ok(match phase {
                _ if has_frames => Polled::Frames { frames, has_more: status == LogStatus::More },
                Phase::Finished => Polled::Finished,
                _ => Polled::Idle,
            });
        }
    }

    /// Reads about `size` bytes of frames. Also returns whether the node has more.
    async fn gather(&self, mut offset: u64, size: usize) -> anyhow::Result<(Vec<u8>, bool)> {
        let mut gathered = Vec::new();
        loop {
            let request = LogRequest::Read(LogRead::new(self.source.attempt, offset));
            let (status, frames) = self.ask(request).await?;
            let Some(end) = piece::end_of(&frames).filter(|end| *end > offset) else {
                return Ok((gathered, false));
            };
            gathered.extend_from_slice(&frames);
            offset = end;
            let has_more = status == LogStatus::More;
            if !has_more || gathered.len() + MAX_LOG_REPLY > size {
                return Ok((gathered, has_more));
            }
        }
    }

    async fn release(&self) -> anyhow::Result<Outcome> {
        self.ask(LogRequest::Release { attempt: self.source.attempt }).await?;
        Ok(Outcome::Released)
    }
}

/// A log that is being copied, and what the store has of it.
struct Shipment<'a> {
    node: NodeLog<'a>,
    id: LogId,
    /// The stored pieces, in order. The store may have evicted some of them.
    pieces: Vec<StoredPiece>,
    /// How many of the last pieces are small ones that have not been merged.
    small_pieces: usize,
    small_bytes: usize,
}

impl Shipment<'_> {
    fn stored_end(&self) -> u64 {
        *self.node.stored_end.borrow()
    }

    async fn run(mut self, follower: Option<Follower>) -> anyhow::Result<Outcome> {
        loop {
            let pause = match self.node.poll(self.stored_end(), FIRST_REPLY_BYTES).await? {
                Polled::Frames { frames, has_more } => self.copy(&frames, has_more).await?,
                Polled::Idle => IDLE_PAUSE,
                Polled::Finished => break,
                Polled::Unreported => return Ok(Outcome::Unreported),
            };
            if self.node.status().phase == Phase::Growing {
                self.node.pause(pause).await;
            }
        }
        if let Some(mut follower) = follower {
            let end = self.stored_end();
            while follower.needs_from().is_some_and(|offset| offset < end)
                && (end > SHORT_LOG_BYTES || follower.is_connected())
            {
                follower.changed().await;
            }
        }
        self.node.release().await
    }

    /// Stores the frames that a poll has brought, and all that follow them. Returns how long to
    /// pause before the next poll.
    async fn copy(&mut self, frames: &[u8], has_more: bool) -> anyhow::Result<Duration> {
        let is_small = !has_more
            && self.small_pieces < MAX_SMALL_PIECES
            && self.small_bytes + frames.len() < MAX_SMALL_BYTES
            && frames.len() <= FIRST_REPLY_BYTES;
        if is_small {
            let added = {
                let _turn = self.node.take_turn().await?;
                self.add_pieces(frames, self.stored_end()).await?
            };
            self.small_pieces += added.len();
            self.small_bytes += frames.len();
            self.record(added).await?;
            return Ok(self.node.shipper.pause());
        }
        while self.copy_large_piece().await? {}
        Ok(BUSY_PAUSE)
    }

    /// Stores a large piece in place of the small ones. Returns whether the node has more.
    async fn copy_large_piece(&mut self) -> anyhow::Result<bool> {
        let shipper = self.node.shipper;
        let store = &shipper.store;
        let small = self.pieces.split_off(self.pieces.len().saturating_sub(self.small_pieces));
        self.small_pieces = 0;
        self.small_bytes = 0;
        let from = small.first().map_or(self.stored_end(), |piece| piece.span.start);
        let (added, has_more) = {
            let _turn = self.node.take_turn().await?;
            let (frames, has_more) =
                self.node.gather(from, store.stream().bus.record_room()).await?;
            (self.add_pieces(&frames, from).await?, has_more)
        };
        for piece in small {
            let covers = |new: &StoredPiece| {
                new.span.start <= piece.span.start && piece.span.end <= new.span.end
            };
            if added.iter().any(covers) {
                store.remove(&piece).await?;
            } else {
                self.pieces.push(piece);
            }
        }
        self.record(added).await?;
        Ok(has_more)
    }

    fn limit(&self) -> u64 {
        self.node.status().limit.map_or(u64::MAX, |limit| limit.0)
    }

    /// Stores the frames from `offset` on, except those that the log's limit would drop at once.
    async fn add_pieces(&self, frames: &[u8], offset: u64) -> anyhow::Result<Vec<StoredPiece>> {
        let shipper = self.node.shipper;
        let limit = self.limit();
        let by_limit = usize::try_from(limit / 8).unwrap_or(usize::MAX).max(1024);
        let pieces = piece::cut(frames, offset, shipper.store.piece_size().min(by_limit));
        let end = pieces.last().context("the node no longer has the log")?.span.end;
        let mut added = Vec::new();
        for piece in pieces {
            if piece.span.start < limit / 2 || end - piece.span.end <= limit / 2 {
                added.push(shipper.store.add(&self.id, piece, old_messages(shipper)).await?);
            }
        }
        Ok(added)
    }

    /// Takes in new pieces. A log that is past its limit then loses pieces from its middle.
    async fn record(&mut self, added: Vec<StoredPiece>) -> anyhow::Result<()> {
        let end = added.iter().map(|piece| piece.span.end).fold(self.stored_end(), u64::max);
        self.pieces.extend(added);
        self.node.stored_end.send_replace(end);
        let limit = self.limit();
        if end <= limit {
            return Ok(());
        }
        let mut size =
            self.pieces.iter().map(|piece| piece.span.length()).fold(0, u64::saturating_add);
        let middle = self.pieces.partition_point(|piece| piece.span.start < limit / 2);
        while size > limit && middle + 1 < self.pieces.len() {
            let piece = self.pieces.remove(middle);
            self.small_pieces = self.small_pieces.min(self.pieces.len() - middle);
            self.node.shipper.store.remove(&piece).await?;
            size -= piece.span.length();
        }
        Ok(())
    }
}
