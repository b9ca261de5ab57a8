//! Moves bundles between the network and the disk. The disk's side runs on a thread that may block,
//! and only a few chunks are in memory between the two sides.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    pin::pin,
};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use remuda_common::{
    base::units,
    job::bundle::{Bundle, Digest, Manifest},
};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{error::Error, pack::Chunker, store_client::StoreClient};

/// How many chunks the store is asked about at once. Chunks are sent one by one, since nats-server
/// keeps far more in memory when a stream is not read in the order in which it was written.
const LOOKUPS_AT_ONCE: usize = 3;

/// The result of an upload.
pub struct Sent {
    pub bundle: Bundle,
    /// The size of the chunks that the store did not have yet.
    pub new: units::Bytes,
}

/// A blocking reader of the pieces that an async task sends.
struct ChannelReader {
    /// `None` marks the end. A channel that closes without it has broken off.
    pieces: mpsc::Receiver<Option<Bytes>>,
    current: Bytes,
    has_ended: bool,
}

impl Read for ChannelReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() && !self.has_ended {
            let next = self
                .pieces
                .blocking_recv()
                .ok_or_else(|| io::Error::other("the transfer broke off"))?;
            self.has_ended = next.is_none();
            self.current = next.unwrap_or_default();
        }
        let length = buffer.len().min(self.current.len());
        self.current.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// Runs `work` on a thread that may block, with a reader of the stream. An error of the stream takes
/// precedence over the error that it causes in `work`.
pub async fn consume<T: Send + 'static>(
    pieces: impl Stream<Item = Result<Bytes, Error>>,
    work: impl FnOnce(&mut (dyn Read + Send)) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = mpsc::channel(1);
    let working = spawn_blocking(move || {
        work(&mut ChannelReader { pieces: receiver, current: Bytes::new(), has_ended: false })
    });
    let feed = async move {
        let mut pieces = pin!(pieces);
        loop {
            let piece = pieces.try_next().await?;
            let is_end = piece.is_none();
            // A failed send means that `work` has returned, and its result says why.
            if sender.send(piece).await.is_err() || is_end {
                return Ok::<_, Error>(());
            }
        }
    };
    let feed_result = feed.await;
    let work_result = working.await.map_err(io::Error::other)?;
    feed_result.and(work_result)
}

impl StoreClient {
    /// Uploads what `pack` writes, as a bundle. `pack` runs on a thread that may block. `on_chunk` is
    /// called with the size of each chunk, whether or not the chunk had to be sent.
    pub async fn send<T: Send + 'static>(
        &self,
        pack: impl FnOnce(&mut (dyn Write + Send)) -> Result<T, Error> + Send + 'static,
        mut on_chunk: impl FnMut(u64),
    ) -> Result<(Sent, T), Error> {
        let (sender, mut receiver) = mpsc::channel(1);
        let packing = spawn_blocking(move || {
            let emit = |digest, chunk| {
                sender
                    .blocking_send((digest, chunk))
                    .map_err(|_| io::Error::other("the transfer broke off"))
            };
            let mut chunker = Chunker { buffer: Vec::new(), emit };
            let packed = pack(&mut chunker)?;
            chunker.finish()?;
            Ok::<_, Error>(packed)
        });
        let look_up = |(digest, chunk): (Digest, Bytes)| async move {
            Ok::<_, Error>((digest, chunk, self.has_chunk(digest).await?))
        };
        let mut chunks = pin!(
            stream::poll_fn(move |context| receiver.poll_recv(context))
                .map(look_up)
                .buffered(LOOKUPS_AT_ONCE)
        );
        let mut manifest = Manifest::default();
        let mut sent = BTreeSet::new();
        let mut new = 0;
        while let Some((digest, chunk, is_stored)) = chunks.try_next().await? {
            let length = chunk.len();
            if !is_stored && sent.insert(digest) {
                self.put_chunk(digest, chunk).await?;
                new += length;
            }
            manifest.0.push((digest, length as u32));
            on_chunk(length as u64);
        }
        let packed = packing.await.map_err(io::Error::other)??;
        let encoded = manifest.encode();
        let bundle = Bundle { manifest: Digest::of(&encoded), size: manifest.size() };
        if !self.has_chunk(bundle.manifest).await? {
            self.put_chunk(bundle.manifest, encoded.into()).await?;
        }
        Ok((Sent { bundle, new: units::Bytes::of(new) }, packed))
    }
}
