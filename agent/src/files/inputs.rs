//! Puts one file into a workspace, checked and perhaps unpacked, and downloads those that are URLs.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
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

use super::{Cache, Transfers, Workspace};
use crate::base::off_thread;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// A download is tried again after one second, and once more after two.
const DOWNLOAD_RETRIES: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_secs(1)).with_max_times(2);
const DOWNLOADED_MODE: u32 = 0o644;
const BUFFER_BYTES: usize = 256 << 10;

/// A reader that hashes what passes through it, enforces the limit on its size, and may copy it to a file.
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
        if let Some(mut copy) = self.copy {
            copy.write_all(&buffer[..length])?;
        }
        Ok(length)
    }
}

/// Puts an input into the working directory, and checks its SHA-256. This blocks.
pub(super) fn place(
    from: &mut dyn Read,
    input: &Input,
    mode: u32,
    copy: Option<&File>,
) -> Result<(), Error> {
    let here = Path::new(".");
    let to = input.to.path();
    let mut content = BufReader::with_capacity(
        BUFFER_BYTES,
        Checked { from, hash: Sha256::new(), size: Bytes(0), copy },
    );
    if input.unpack {
        let directory = make_directories(here, to)?;
        let as_named = |path: &Path, _| Some(path.to_owned());
        if content.fill_buf()?.starts_with(&GZIP_MAGIC) {
            unpack(&mut MultiGzDecoder::new(&mut content), &directory, as_named)?
        } else {
            unpack(&mut content, &directory, as_named)?
        }
        io::copy(&mut content, &mut io::sink())?;
    } else {
        let (whole, partial) = make_room(here, to)?;
        let mode = mode & 0o777 | 0o600;
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&partial)?;
        io::copy(&mut content, &mut file)?;
        fs::rename(partial, whole)?;
    }
    match (Digest(content.into_inner().hash.finalize().into()), input.sha256) {
        (found, Some(wanted)) if found != wanted => {
            Err(UserError::new(format!("its SHA-256 is {found}, not {wanted}")).into())
        }
        _ => Ok(()),
    }
}

/// Where a download has come from.
pub(super) enum Origin {
    Cache,
    Server,
}

/// Only an input with a checksum is cached, since a URL may give something else next time.
pub(super) async fn download(
    transfers: &Arc<Transfers>,
    workspace: &Workspace,
    url: &WebUrl,
    input: &Input,
    on_progress: &mut impl FnMut(Progress),
) -> Result<Origin, Error> {
    let from_cache = {
        let cache = transfers.cache.clone();
        let workspace = workspace.clone();
        let input = input.clone();
        off_thread(move || place_from_cache(&cache, &workspace, &input))
    };
    if from_cache.await? {
        return Ok(Origin::Cache);
    }
    let mut delays = DOWNLOAD_RETRIES.build();
    loop {
        match download_once(transfers, workspace, url, input, on_progress).await {
            Ok(()) => return Ok(Origin::Server),
            Err(Error::Unreachable(cause)) => match delays.next() {
                Some(delay) => tokio::time::sleep(delay).await,
                // The job has chosen the URL, so the node is not to blame.
                None => return Err(UserError::new(cause).into()),
            },
            Err(error) => return Err(error),
        }
    }
}

/// Returns whether the cache had an intact copy of the input. This blocks.
fn place_from_cache(cache: &Cache, workspace: &Workspace, input: &Input) -> io::Result<bool> {
    let Some(digest) = input.sha256 else { return Ok(false) };
    let Some(mut file) = cache.find(&workspace.user.name, digest)? else { return Ok(false) };
    // A damaged archive must not be unpacked, since the download would not remove what it left.
    let mut check = Checked { from: &mut file, hash: Sha256::new(), size: Bytes(0), copy: None };
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, &mut check), &mut io::sink())?;
    if Digest(check.hash.finalize().into()) != digest {
        return Ok(false);
    }
    io::Seek::rewind(&mut file)?;
    Ok(workspace.run(|| place(&mut file, input, DOWNLOADED_MODE, None)).is_ok())
}

async fn download_once(
    transfers: &Arc<Transfers>,
    workspace: &Workspace,
    url: &WebUrl,
    input: &Input,
    on_progress: &mut impl FnMut(Progress),
) -> Result<(), Error> {
    let broken = |error: reqwest::Error| Error::Unreachable(root_cause(&error.without_url()));
    let builder = reqwest::Client::builder()
        .user_agent(format!("remuda/{VERSION}"))
        .connect_timeout(Duration::from_secs(30));
    let builder = builder.read_timeout(transfers.stall_timeout.duration());
    let client = off_thread(|| builder.build()).await.map_err(broken)?;
    let response = client.get(url.whole()).send().await.map_err(broken)?;
    let status = response.status();
    let total = response.content_length().map(Bytes);
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        return Err(Error::Unreachable(format!("the server answers {status}")));
    }
    if !status.is_success() {
        return Err(UserError::new(format!("the server answers {status}")).into());
    }
    if total > Some(limits::BUNDLE) {
        return Err(UserError::new(format!("it is over the limit of {}", limits::BUNDLE)).into());
    }
    let pieces = stream::try_unfold(
        (response, Bytes(0), on_progress),
        |(mut response, done, on_progress)| async move {
            on_progress(Progress::Staging { done, total: total.unwrap_or_default() });
            let piece = response.chunk().await.map_err(broken)?;
            Ok(piece.map(|piece| {
                let done = done + Bytes::of(piece.len());
                (piece, (response, done, on_progress))
            }))
        },
    );
    let cache = transfers.cache.clone();
    let workspace = workspace.clone();
    let input = input.clone();
    let placed = consume(pieces, move |content| {
        // A download of unknown length is not cached, since it could be larger than the whole cache.
        let copy = match (input.sha256, total) {
            (Some(_), Some(size)) => cache.temporary_file(size)?,
            _ => None,
        };
        let copy_file = copy.as_ref().map(|copy| copy.as_file());
        workspace.run(|| place(content, &input, DOWNLOADED_MODE, copy_file))?;
        if let Some(copy) = copy
            && let Some(digest) = input.sha256
            && let Err(error) = cache.keep(&workspace.user.name, digest, copy)
        {
            tracing::warn!("cannot keep a download in the cache: {error}");
        }
        Ok(())
    });
    placed.await
}
