//! Puts one file into a workspace, checked and perhaps unpacked, and downloads those that are URLs.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use flate2::bufread::MultiGzDecoder;
use futures_util::stream;
use remuda_bundles::{Error, consume, make_directories, make_room, unpack};
use remuda_client::root_cause;
use remuda_common::{
    VERSION,
    base::{error::UserError, limits, units::Bytes, url::WebUrl},
    job::{bundle::Digest, files::Input},
    protocol::agent::Progress,
};
use reqwest::StatusCode;
use sha2::{Digest as _, Sha256};

use super::Desk;
use crate::{Node, off_thread};

const GZIP: [u8; 2] = [0x1f, 0x8b];
const TRIES: u64 = 3;
const DOWNLOADED: u32 = 0o644;

struct Checked<'a> {
    from: &'a mut dyn Read,
    hash: Sha256,
    size: Bytes,
    copy: Option<&'a File>,
}

impl Read for Checked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        self.hash.update(&buffer[..length]);
        self.size += Bytes::of(length);
        if self.size > limits::BUNDLE {
            return Err(io::Error::other(format!("it is over the limit of {}", limits::BUNDLE)));
        }
        self.copy.map(|mut copy| copy.write_all(&buffer[..length])).transpose()?;
        Ok(length)
    }
}

/// Into the working directory. This blocks.
pub(super) fn place(
    from: &mut dyn Read,
    input: &Input,
    mode: u32,
    copy: Option<&File>,
) -> Result<(), Error> {
    let here = Path::new(".");
    let to = input.to.path();
    let mut content = BufReader::with_capacity(
        256 << 10,
        Checked { from, hash: Sha256::new(), size: Bytes(0), copy },
    );
    if input.unpack {
        let directory = make_directories(here, to)?;
        let as_named = |path: &Path, _| Some(path.to_owned());
        if content.fill_buf()?.starts_with(&GZIP) {
            unpack(&mut MultiGzDecoder::new(&mut content), &directory, as_named)?
        } else {
            unpack(&mut content, &directory, as_named)?
        }
        io::copy(&mut content, &mut io::sink())?;
    } else {
        let (whole, partial) = make_room(here, to)?;
        io::copy(
            &mut content,
            &mut File::options()
                .write(true)
                .create_new(true)
                .mode(mode & 0o777 | 0o600)
                .open(&partial)?,
        )?;
        fs::rename(partial, whole)?;
    }
    match (Digest(content.into_inner().hash.finalize().into()), input.sha256) {
        (found, Some(wanted)) if found != wanted => {
            Err(UserError::new(format!("its SHA-256 is {found}, not {wanted}")).into())
        }
        _ => Ok(()),
    }
}

/// Only what has a checksum is cached, since a URL may stand for something else next time. True if
/// it came from the cache.
pub(super) async fn download(
    node: &Arc<Node>,
    desk: &Desk,
    url: &WebUrl,
    input: &Input,
    show: &mut impl FnMut(Progress),
) -> Result<bool, Error> {
    let of_thread = (node.clone(), desk.clone(), input.clone());
    let is_cached = off_thread(move || {
        let (node, desk, input) = of_thread;
        let cached = input
            .sha256
            .map(|digest| node.cache.find(&desk.user.name, digest))
            .transpose()?
            .flatten();
        let Some(mut file) = cached else { return io::Result::Ok(false) };
        // A damaged archive must not be unpacked, since the download would not remove what it left.
        let mut check =
            Checked { from: &mut file, hash: Sha256::new(), size: Bytes(0), copy: None };
        io::copy(&mut BufReader::with_capacity(256 << 10, &mut check), &mut io::sink())?;
        let is_sound = Some(Digest(check.hash.finalize().into())) == input.sha256;
        io::Seek::rewind(&mut file)?;
        Ok(is_sound && desk.work(|| place(&mut file, &input, DOWNLOADED, None)).is_ok())
    });
    if is_cached.await? {
        return Ok(true);
    }
    let mut tries = 1;
    loop {
        match download_once(node, desk, url, input, show).await {
            Err(Error::Unreachable(_)) if tries < TRIES => {
                tokio::time::sleep(Duration::from_secs(tries)).await
            }
            // The job has chosen the URL, so this is no fault of the node.
            Err(Error::Unreachable(cause)) => return Err(UserError::new(cause).into()),
            other => return other.map(|()| false),
        }
        tries += 1;
    }
}

async fn download_once(
    node: &Arc<Node>,
    desk: &Desk,
    url: &WebUrl,
    input: &Input,
    show: &mut impl FnMut(Progress),
) -> Result<(), Error> {
    let broken = |error: reqwest::Error| Error::Unreachable(root_cause(&error.without_url()));
    let builder = reqwest::Client::builder()
        .user_agent(format!("remuda/{VERSION}"))
        .connect_timeout(Duration::from_secs(30));
    let builder = builder.read_timeout(node.config.limits.pull_stall.duration());
    let response = off_thread(|| builder.build())
        .await
        .map_err(broken)?
        .get(url.whole())
        .send()
        .await
        .map_err(broken)?;
    let status = response.status();
    let total = response.content_length().map(Bytes);
    match status {
        _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
            return Err(Error::Unreachable(format!("the server answers {status}")));
        }
        _ if !status.is_success() => {
            return Err(UserError::new(format!("the server answers {status}")).into());
        }
        _ if total > Some(limits::BUNDLE) => {
            return Err(
                UserError::new(format!("it is over the limit of {}", limits::BUNDLE)).into()
            );
        }
        _ => {}
    }
    let pieces =
        stream::try_unfold((response, Bytes(0), show), |(mut response, done, show)| async move {
            show(Progress::Staging { done, total: total.unwrap_or_default() });
            let piece = response.chunk().await.map_err(broken)?;
            Ok(piece.map(|piece| {
                let done = done + Bytes::of(piece.len());
                (piece, (response, done, show))
            }))
        });
    let node = node.clone();
    let desk = desk.clone();
    let input = input.clone();
    let placed = consume(pieces, move |content| {
        // With no length, it could be larger than the whole cache.
        let draft =
            input.sha256.and(total).map(|size| node.cache.draft(size)).transpose()?.flatten();
        desk.work(|| {
            place(content, &input, DOWNLOADED, draft.as_ref().map(|draft| draft.as_file()))
        })?;
        if let Some((draft, digest)) = draft.zip(input.sha256)
            && let Err(error) = node.cache.keep(&desk.user.name, digest, draft)
        {
            tracing::warn!("cannot keep a download in the cache: {error}");
        }
        Ok(())
    });
    placed.await
}
