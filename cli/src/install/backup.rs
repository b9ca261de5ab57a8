//! `backup`: downloads a backup from the running cluster.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
    time::Duration,
};

use backon::Retryable;
use remuda_client::{Client, Error, files::directory_of, retry, routes};
use remuda_common::base::{
    error::UserError,
    ids::ClusterId,
    time::Timestamp,
    units::{Bytes, Seconds},
};
use remuda_coordinator::recovery::backup::check_encrypted;
use tempfile::NamedTempFile;
use tokio::time::Instant;

use crate::{client::CopyError, output};

/// How long a backup is tried again after its first failure. When a head fails, the streams that its
/// nats-server led answer nothing until they have elected new leaders.
const RETRY_PERIOD: Seconds = Seconds(60);
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(2);

pub(super) fn describe(cluster: &ClusterId, taken_at: Timestamp) -> String {
    format!("cluster {cluster} as of {taken_at:#}")
}

fn cannot_write(file: &Path, why: impl Display) -> UserError {
    UserError::new(format!("cannot write {}: {why}", file.display()))
}

/// Downloads a backup into a temporary file beside `file`.
async fn download(client: &Client, file: &Path) -> Result<NamedTempFile, CopyError> {
    let mut temporary =
        NamedTempFile::new_in(directory_of(file)).map_err(|error| io::Error::from(error.kind()))?;
    let mut response = client.stream(routes::backup()).await?;
    while let Some(chunk) = response.next().await? {
        temporary.write_all(&chunk)?;
    }
    Ok(temporary)
}

/// Starts again if the backup is interrupted, as it is by an election or by a change of leader.
async fn download_with_retries(client: &Client, file: &Path) -> Result<NamedTempFile, CopyError> {
    let download_once = || download(client, file);
    match download_once().await {
        Err(CopyError::Cluster(Error::Interrupted(_))) => {}
        // A cluster that cannot be reached at all is reported at once.
        outcome => return outcome,
    }
    output::note(format_args!("the cluster is not ready; trying again for up to {RETRY_PERIOD}"));
    let deadline = Instant::now() + RETRY_PERIOD.duration();
    let is_transient =
        |error: &CopyError| matches!(error, CopyError::Cluster(error) if error.is_transient());
    download_once
        .retry(retry::exponential(MIN_PAUSE, MAX_PAUSE))
        .when(|error| is_transient(error) && Instant::now() < deadline)
        .await
}

/// Writes a backup to `file`. An earlier file of that name stays until the new one has been verified.
pub async fn run(client: &Client, file: &Path) -> anyhow::Result<()> {
    if file == Path::new("-") || (file.exists() && !file.is_file()) {
        return Err(cannot_write(file, "it is no ordinary file").into());
    }
    if !directory_of(file).is_dir() {
        return Err(cannot_write(file, "there is no such directory").into());
    }
    let temporary = match download_with_retries(client, file).await {
        Ok(temporary) => temporary,
        Err(CopyError::Local(error)) => return Err(cannot_write(file, error).into()),
        Err(CopyError::Cluster(error)) => return Err(error.into()),
    };
    temporary.as_file().sync_all()?;
    let label = check_encrypted(temporary.path())?;
    let size = Bytes(temporary.as_file().metadata()?.len());
    temporary.persist(file).map_err(|error| cannot_write(file, error.error))?;
    output::note(format_args!(
        "{} has {}, in {size}; restoring it needs {}",
        file.display(),
        describe(&label.cluster, label.taken_at),
        label.describe_keys()
    ));
    Ok(())
}
