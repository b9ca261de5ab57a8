//! `backup` and `restore`.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::Context;
use remuda_client::files::{directory_of, private_directory};
use remuda_common::{
    base::{
        error::UserError,
        units::{Bytes, Seconds},
    },
    protocol::enrollment::{SET_THE_CLOCK, skew},
};
use remuda_coordinator::{
    auth::{
        key_files,
        keys::{NATS_KEY, SITE_SYSTEM_USER},
    },
    recovery::backup::{Manifest, PENDING, verify},
};
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep};

use super::{
    act_as_root,
    config_file::Settings,
    head::{Address, FIRST_LINES, Head},
};
use crate::{
    client::{self, Client},
    local::paths::{self, Paths},
    output,
};

/// And a second more for each MiB.
const RESTORES_WITHIN: Duration = Duration::from_secs(60);
/// How long a backup is tried again after its first failure. When a head fails, the streams that its
/// nats-server led answer nothing until they have elected new leaders.
const RETRY_PERIOD: Seconds = Seconds(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct RestoreArgs {
    file: PathBuf,
    /// Only check that it is whole
    #[arg(long, conflicts_with_all = ["dir", "address", "port", "nats_port"])]
    dry_run: bool,
    /// Restore into the directory of a `remuda dev`
    #[arg(long, conflicts_with_all = ["address", "port", "nats_port"])]
    dir: Option<PathBuf>,
    #[command(flatten)]
    address: Address,
}

fn describe(manifest: &Manifest) -> String {
    format!("cluster {} as of {:#}", manifest.cluster, manifest.taken_at)
}

fn cannot_write(file: &Path, why: impl Display) -> UserError {
    UserError::new(format!("cannot write {}: {why}", file.display()))
}

/// Downloads a backup into a temporary file beside `file`.
async fn download(client: &Client, file: &Path) -> anyhow::Result<NamedTempFile> {
    let mut builder = NamedTempFile::new_in(directory_of(file))
        .map_err(|error| cannot_write(file, error.kind()))?;
    let mut response = client.send(client.get("backup")).await?;
    while let Some(piece) = response.chunk().await.map_err(|error| client.broken(error))? {
        builder.write_all(&piece).map_err(|error| cannot_write(file, error))?;
    }
    Ok(builder)
}

/// Starts again if the backup is interrupted, as it is by an election or by a change of leader.
async fn download_with_retries(client: &Client, file: &Path) -> anyhow::Result<NamedTempFile> {
    let mut outcome = download(client, file).await;
    // A cluster that cannot be reached at all is reported at once.
    if !matches!(request_error(&outcome), Some(client::Error::Interrupted(_))) {
        return outcome;
    }
    output::note(format_args!("the cluster is not ready; trying again for up to {RETRY_PERIOD}"));
    let deadline = Instant::now() + RETRY_PERIOD.duration();
    while request_error(&outcome).is_some_and(client::Error::may_pass) && Instant::now() < deadline
    {
        sleep(RETRY_INTERVAL).await;
        outcome = download(client, file).await;
    }
    outcome
}

fn request_error<T>(outcome: &anyhow::Result<T>) -> Option<&client::Error> {
    outcome.as_ref().err()?.downcast_ref()
}

/// An earlier file of that name stays until the new one has proved whole.
pub async fn take(client: &Client, file: &Path) -> anyhow::Result<()> {
    if file == Path::new("-") || (file.exists() && !file.is_file()) {
        return Err(cannot_write(file, "it is no ordinary file").into());
    }
    if !directory_of(file).is_dir() {
        return Err(cannot_write(file, "there is no such folder").into());
    }
    let builder = download_with_retries(client, file).await?;
    builder.as_file().sync_all()?;
    let manifest = verify(builder.path())?;
    let size = Bytes(builder.as_file().metadata()?.len());
    builder.persist(file).map_err(|error| cannot_write(file, error.error))?;
    output::note(format_args!(
        "{} has {}, in {size}; it holds the cluster's keys, so guard it",
        file.display(),
        describe(&manifest)
    ));
    Ok(())
}

fn require_blank(state_dir: &Path, whole: &Path) -> Result<(), UserError> {
    if state_dir.join(NATS_KEY).exists() {
        Err(UserError::new(format!("{} has a cluster already", state_dir.display())).hint(format!(
            "to replace it, stop the coordinator and NATS, and move away the folders `coordinator` and `nats` in {}",
            whole.display()
        )))
    } else {
        Ok(())
    }
}

/// The coordinator takes the rest from this copy as it starts.
fn put_in_place(file: &Path, manifest: &Manifest, state_dir: &Path) -> anyhow::Result<()> {
    private_directory(state_dir)?;
    let mut copy = NamedTempFile::new_in(state_dir)?;
    io::copy(&mut File::open(file)?, copy.as_file_mut())
        .with_context(|| format!("cannot copy it to {}", state_dir.display()))?;
    copy.as_file().sync_all()?;
    copy.persist(state_dir.join(PENDING))?;
    Ok(key_files::write(state_dir, |name| manifest.key_files.get(name))?)
}

pub async fn restore(
    RestoreArgs { file, dry_run, dir, address }: RestoreArgs,
) -> anyhow::Result<()> {
    let manifest = verify(&file).map_err(|error| error.at(file.display()))?;
    output::note(format_args!("{} is whole, and has {}", file.display(), describe(&manifest)));
    let has_own_nats = !manifest.key_files.contains_key(SITE_SYSTEM_USER);
    if dry_run {
        return Ok(());
    }
    // The job ids that follow go by the time since then.
    let now = SystemTime::now().into();
    if let Some(skew) = skew(now, manifest.taken_at).filter(|_| now < manifest.taken_at) {
        return Err(UserError::new(format!(
            "this machine's clock is {skew} the time of the backup"
        ))
        .hint(SET_THE_CLOCK)
        .into());
    }
    if !has_own_nats && (dir.is_some() || address.nats_port.is_some()) {
        return Err(UserError::new("that cluster is on the site's own NATS").into());
    }
    if let Some(dir) = dir {
        let state_dir = paths::coordinator_directory(&dir);
        require_blank(&state_dir, directory_of(&state_dir))?;
        put_in_place(&file, &manifest, &state_dir)?;
        output::note(format_args!("`remuda dev --dir {}` brings it back", dir.display()));
        return Ok(());
    }
    act_as_root("restore")?;
    let paths = Paths::find();
    let mut settings = match &manifest.config {
        Some(text) => Settings::in_place_of(&paths.coordinator_file, text)?,
        None => Settings::open(&paths.coordinator_file, FIRST_LINES)?,
    };
    if paths.is_moved {
        settings.set("socket", paths.socket.display());
        settings.set("state_dir", paths.state.join("coordinator").display());
    }
    address.apply(&mut settings, &paths, has_own_nats)?;
    let head = Head::check(&paths, settings, has_own_nats).await?;
    require_blank(&head.config.state_dir, &paths.state)?;
    head.require_free_ports().await?;
    if !has_own_nats || paths.state.join("nats/jetstream").exists() {
        output::note(
            "if NATS still has this cluster, that is newer and goes on, and only the keys are restored",
        );
    }
    if manifest.config.is_some() && paths.coordinator_file.exists() {
        let aside = paths.coordinator_file.with_extension("toml.before-restore");
        fs::rename(&paths.coordinator_file, &aside)?;
        output::note(format_args!(
            "the backup's configuration takes the place of the one that is now {}",
            aside.display()
        ));
    }
    put_in_place(&file, &manifest, &head.config.state_dir)?;
    head.write()?;
    let patience = RESTORES_WITHIN + Duration::from_secs(fs::metadata(&file)?.len() >> 20);
    let when = if head.start(true, patience).await? {
        "is back"
    } else {
        "comes back when the coordinator starts"
    };
    output::note(format_args!(
        "the cluster {when}, at {}",
        head.config.url.as_deref().unwrap_or_default()
    ));
    if address.is_stated() {
        output::note(
            "if no head has had that address, run `remuda join` again on each machine, with a new token; a node that has not within `limits.lost_after` loses its jobs",
        );
    }
    Ok(())
}
