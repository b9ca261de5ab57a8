//! `restore`: sets up a head, or the directory of a `remuda dev`, from a backup.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::Context;
use remuda_client::files::{directory_of, private_directory};
use remuda_common::{
    base::error::UserError,
    protocol::enrollment::{CLOCK_SKEW_HINT, skew},
};
use remuda_coordinator::{
    auth::{
        age_keys::PrivateKey,
        key_files,
        keys::{NATS_KEY, SITE_SYSTEM_USER},
    },
    recovery::backup::{Manifest, PENDING, open_plaintext, verify},
};
use tempfile::NamedTempFile;

use super::{
    act_as_root,
    backup::describe,
    config_file::ConfigFile,
    head::{AddressArgs, Head, NEW_FILE_HEADER},
};
use crate::{
    local::{
        files::read_private_keys,
        paths::{self, Paths},
    },
    output,
};

/// How long the coordinator has to load a backup. It gets one more second for each MiB.
const BASE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The backup
    file: PathBuf,
    /// The file of a recovery key that the backup is encrypted to, or `-` for standard input
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Decrypt and check the whole backup, and restore nothing
    #[arg(long, conflicts_with_all = ["dir", "address", "port", "nats_port"])]
    dry_run: bool,
    /// Restore into this directory, for `remuda dev --dir`
    #[arg(long, conflicts_with_all = ["address", "port", "nats_port"])]
    dir: Option<PathBuf>,
    #[command(flatten)]
    address: AddressArgs,
}

/// A backup's file, with the keys to decrypt it.
struct Source {
    file: PathBuf,
    keys: Vec<PrivateKey>,
}

fn has_own_nats(manifest: &Manifest) -> bool {
    !manifest.key_files.contains_key(SITE_SYSTEM_USER)
}

/// After a restore, job ids skip ahead by the time since the backup, so that time must not be negative.
fn check_clock(manifest: &Manifest) -> Result<(), UserError> {
    let now = SystemTime::now().into();
    match skew(now, manifest.taken_at) {
        Some(skew) if now < manifest.taken_at => {
            let message = format!("this machine's clock is {skew} the time of the backup");
            Err(UserError::new(message).hint(CLOCK_SKEW_HINT))
        }
        _ => Ok(()),
    }
}

/// `parent` is the directory that holds both the coordinator's state and NATS's.
fn require_no_cluster(state_dir: &Path, parent: &Path) -> Result<(), UserError> {
    if !state_dir.join(NATS_KEY).exists() {
        return Ok(());
    }
    Err(UserError::new(format!("{} has a cluster already", state_dir.display())).hint(format!(
        "to replace it, stop the coordinator and NATS, and move away the directories `coordinator` and `nats` in {}",
        parent.display()
    )))
}

/// Puts the keys and a decrypted copy of the backup in the state directory. The coordinator loads
/// the rest from that copy when it starts, and then deletes the copy.
fn stage(source: &Source, manifest: &Manifest, state_dir: &Path) -> anyhow::Result<()> {
    private_directory(state_dir)?;
    let mut copy = NamedTempFile::new_in(state_dir)?;
    io::copy(&mut open_plaintext(&source.file, &source.keys)?, copy.as_file_mut())
        .with_context(|| format!("cannot copy it to {}", state_dir.display()))?;
    copy.as_file().sync_all()?;
    copy.persist(state_dir.join(PENDING))?;
    Ok(key_files::write(state_dir, |name| manifest.key_files.get(name))?)
}

fn restore_dev(source: &Source, manifest: &Manifest, directory: &Path) -> anyhow::Result<()> {
    let state_dir = paths::dev_coordinator_directory(directory);
    require_no_cluster(&state_dir, directory_of(&state_dir))?;
    stage(source, manifest, &state_dir)?;
    output::note(format_args!(
        "`remuda dev --dir {}` brings it back, and `remuda review` then lets jobs start",
        directory.display()
    ));
    Ok(())
}

/// The backup's configuration, or else this machine's, with the addresses from the flags.
fn restored_config(
    paths: &Paths,
    manifest: &Manifest,
    address: &AddressArgs,
) -> anyhow::Result<ConfigFile> {
    let mut config = match &manifest.config {
        Some(text) => ConfigFile::replacing(&paths.coordinator_file, text)?,
        None => ConfigFile::open(&paths.coordinator_file, NEW_FILE_HEADER)?,
    };
    if paths.has_custom_root {
        config.set("socket", paths.socket.display());
        config.set("state_dir", paths.state.join("coordinator").display());
    }
    address.apply(&mut config, paths, has_own_nats(manifest))?;
    Ok(config)
}

async fn restore_head(
    source: &Source,
    manifest: &Manifest,
    address: &AddressArgs,
) -> anyhow::Result<()> {
    act_as_root("restore")?;
    let paths = Paths::find();
    let config = restored_config(&paths, manifest, address)?;
    let head = Head::check(&paths, config, has_own_nats(manifest)).await?;
    require_no_cluster(&head.config.state_dir, &paths.state)?;
    head.require_free_ports().await?;
    if !has_own_nats(manifest) || paths.state.join("nats/jetstream").exists() {
        output::note(
            "if NATS still has this cluster, that is newer and goes on, and only the keys are restored",
        );
    }

    if manifest.config.is_some() && paths.coordinator_file.exists() {
        let old_config = paths.coordinator_file.with_extension("toml.before-restore");
        fs::rename(&paths.coordinator_file, &old_config)?;
        output::note(format_args!(
            "the backup's configuration takes the place of the one that is now {}",
            old_config.display()
        ));
    }
    stage(source, manifest, &head.config.state_dir)?;
    head.write()?;
    let mebibytes = fs::metadata(&source.file)?.len() >> 20;
    let is_running = head.start(true, BASE_TIMEOUT + Duration::from_secs(mebibytes)).await?;

    let state = if is_running { "is back" } else { "comes back when the coordinator starts" };
    let url = head.config.url.as_deref().unwrap_or_default();
    output::note(format_args!("the cluster {state}, at {url}"));
    output::note(
        "it takes no backup until you run `remuda recovery-key add` again; leave no recovery key on this machine",
    );
    if address.is_given() {
        output::note(
            "if no head has had that address, run `remuda join` again on each machine, with a new token",
        );
    }
    output::note(
        "running jobs go on; all else is suspended until you confirm `sudo remuda review`",
    );
    Ok(())
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let keys = args.key.as_deref().map(read_private_keys).transpose()?.unwrap_or_default();
    let source = Source { file: args.file, keys };
    let file = source.file.display();
    let manifest = verify(&source.file, &source.keys).map_err(|error| error.at(&file))?;
    let content = describe(&manifest.cluster, manifest.taken_at);
    output::note(format_args!("{file} is whole, and has {content}"));
    if args.dry_run {
        return Ok(());
    }
    check_clock(&manifest)?;
    if !has_own_nats(&manifest) && (args.dir.is_some() || args.address.nats_port.is_some()) {
        return Err(UserError::new("that cluster is on the site's own NATS").into());
    }
    match &args.dir {
        Some(directory) => restore_dev(&source, &manifest, directory),
        None => restore_head(&source, &manifest, &args.address).await,
    }
}
