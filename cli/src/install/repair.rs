//! `repair`: shows the damage that the coordinator has found in the journal, and gives the admin's consent
//! to repair it. The two processes talk through files in the state directory, since REST is down.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use remuda_client::files::if_present;
use remuda_common::base::error::UserError;
use remuda_coordinator::{
    auth::keys::NATS_KEY,
    recovery::repair::{CONSENT, FINDINGS, OUTCOME},
};

use super::{act_as_root, services::Systemd};
use crate::{
    local::{
        files,
        paths::{self, Paths},
    },
    output,
};

const WHAT_IT_DOES: &str = "a repair keeps all up to the damage and, of what can be read after it, the users, tokens, secrets, policies and submissions. Jobs that run go on. Waiting jobs are held, access is suspended until you confirm `remuda review`, and job ids skip ahead. It cannot be undone, so first copy NATS's directory";
const REPAIR_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Carry out the repair. Without this flag, nothing is changed
    #[arg(long)]
    yes: bool,
    /// Repair the `remuda dev` in this directory
    #[arg(long)]
    dir: Option<PathBuf>,
}

fn find_state_dir(paths: &Paths, dev_directory: Option<&Path>) -> anyhow::Result<PathBuf> {
    if let Some(directory) = dev_directory {
        return Ok(paths::dev_coordinator_directory(directory));
    }
    if !paths.coordinator_file.exists() {
        return Err(UserError::new("this machine is no head")
            .hint("run it on one, or give the `--dir` of a `remuda dev`")
            .into());
    }
    act_as_root("repair")?;
    let config: remuda_coordinator::Config = files::read_toml(&paths.coordinator_file)?;
    Ok(config.state_dir)
}

fn read_if_present(path: PathBuf) -> io::Result<Option<String>> {
    if_present(fs::read_to_string(path))
}

/// Waits until the coordinator has removed the consent file, and reports what the repair has saved.
async fn wait_for_repair(state_dir: &Path) -> anyhow::Result<()> {
    let deadline = Instant::now() + REPAIR_TIMEOUT;
    while state_dir.join(CONSENT).exists() {
        anyhow::ensure!(
            Instant::now() < deadline,
            "the coordinator has not done it yet, and will once it runs; see `journalctl -u remuda-coordinator`"
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let outcome = read_if_present(state_dir.join(OUTCOME))?.unwrap_or_default();
    let is_still_damaged = read_if_present(state_dir.join(FINDINGS))?.is_some();
    if is_still_damaged {
        anyhow::bail!(outcome);
    }
    output::note(outcome);
    Ok(())
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let paths = Paths::find();
    let state_dir = find_state_dir(&paths, args.dir.as_deref())?;
    if !state_dir.join(NATS_KEY).exists() {
        return Err(UserError::new(format!("{} has no cluster", state_dir.display())).into());
    }
    match read_if_present(state_dir.join(FINDINGS))? {
        Some(damage) => output::note(damage),
        None => output::note(
            "the coordinator has found no damage; repair only if `remuda nodes` asks for it",
        ),
    }
    if !args.yes {
        output::note(format_args!("{WHAT_IT_DOES}; `remuda repair --yes` does it"));
        return Ok(());
    }

    if_present(fs::remove_file(state_dir.join(OUTCOME)))?;
    fs::write(state_dir.join(CONSENT), "")?;
    // Only systemd is sure to start the coordinator again.
    if args.dir.is_none() && Systemd::find(&paths).is_some() {
        return wait_for_repair(&state_dir).await;
    }
    output::note(format_args!(
        "the coordinator does it as it starts, and says in its log and in {} what it has saved",
        state_dir.join(OUTCOME).display()
    ));
    Ok(())
}
