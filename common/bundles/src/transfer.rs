//! Joins the network to the disk. Each side has its own thread, and few chunks are between them.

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

use crate::{Error, Remote, pack::Chunker};

/// The store is asked about so many chunks at once. They are sent one by one, since nats-server
/// keeps far more in memory when a stream is not read in the order in which it was written.
const ASKED_AHEAD: usize = 3;

pub struct Sent {
    pub bundle: Bundle,
    /// What the store did not have yet.
    pub new: units::Bytes,
}

struct Incoming {
    pieces: mpsc::Receiver<Option<Bytes>>,
    current: Bytes,
    has_ended: bool,
}

impl Read for Incoming {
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

/// Has `work` read a stream, on a thread that may block.
pub async fn consume<T: Send + 'static>(
    pieces: impl Stream<Item = Result<Bytes, Error>>,
    work: impl FnOnce(&mut (dyn Read + Send)) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = mpsc::channel(1);
    let working = spawn_blocking(move || {
        work(&mut Incoming { pieces: receiver, current: Bytes::new(), has_ended: false })
    });
    let feed = async move {
        let mut pieces = pin!(pieces.map_ok(Some).chain(stream::iter([Ok(None)])));
        while let Some(piece) = pieces.try_next().await?
            && sender.send(piece).await.is_ok()
        {}
        Ok::<_, Error>(())
    };
    let fed = feed.await;
    let worked = working.await;
    fed.and(worked.map_err(io::Error::other)?)
}

impl Remote {
    /// Stores what `pack` writes, on a thread that may block. `on_chunk` hears of each one's size.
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
        let ask = |(digest, chunk): (Digest, Bytes)| async move {
            Ok::<_, Error>((digest, chunk, self.has(digest).await?))
        };
        let mut chunks = pin!(
            stream::poll_fn(move |context| receiver.poll_recv(context))
                .map(ask)
                .buffered(ASKED_AHEAD)
        );
        let mut manifest = Manifest::default();
        let mut sent = BTreeSet::new();
        let mut new = 0;
        while let Some((digest, chunk, is_stored)) = chunks.try_next().await? {
            let length = chunk.len();
            if !is_stored && sent.insert(digest) {
                self.put(digest, chunk).await?;
                new += length;
            }
            manifest.0.push((digest, length as u32));
            on_chunk(length as u64);
        }
        let packed = packing.await.map_err(io::Error::other)??;
        let list = manifest.encode();
        let bundle = Bundle { manifest: Digest::of(&list), size: manifest.size() };
        if !self.has(bundle.manifest).await? {
            self.put(bundle.manifest, list.into()).await?;
        }
        Ok((Sent { bundle, new: units::Bytes::of(new) }, packed))
    }
}
