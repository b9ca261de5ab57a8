//! `repair`.

use std::{
    fs,
    path::PathBuf,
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

const WHAT_IT_DOES: &str = "a repair keeps all up to the damage and, of what can be read after it, the users, tokens, secrets, policies and submissions. Jobs that run go on. Those that may have run meanwhile are held, and job ids skip ahead. It cannot be undone, so first copy NATS's folder";
const DONE_WITHIN: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Do it. Without this, nothing changes
    #[arg(long)]
    yes: bool,
    /// The directory of a `remuda dev`
    #[arg(long)]
    dir: Option<PathBuf>,
}

pub async fn run(Args { yes, dir }: Args) -> anyhow::Result<()> {
    let paths = Paths::find();
    let state_dir = match &dir {
        Some(dir) => paths::coordinator_directory(dir),
        None if !paths.coordinator_file.exists() => {
            return Err(UserError::new("this machine is no head")
                .hint("run it on one, or give the `--dir` of a `remuda dev`")
                .into());
        }
        None => {
            act_as_root("repair")?;
            files::read_toml::<remuda_coordinator::Config>(&paths.coordinator_file)?.state_dir
        }
    };
    if !state_dir.join(NATS_KEY).exists() {
        return Err(UserError::new(format!("{} has no cluster", state_dir.display())).into());
    }
    let read = |name| if_present(fs::read_to_string(state_dir.join(name)));
    output::note(read(FINDINGS)?.unwrap_or(
        "the coordinator has found no damage; repair only if `remuda nodes` asks for it".to_owned(),
    ));
    if !yes {
        output::note(format_args!("{WHAT_IT_DOES}; `remuda repair --yes` does it"));
        return Ok(());
    }
    if_present(fs::remove_file(state_dir.join(OUTCOME)))?;
    fs::write(state_dir.join(CONSENT), "")?;
    if dir.is_some() || Systemd::find(&paths).is_none() {
        output::note(format_args!(
            "the coordinator does it as it starts, and says in its log and in {} what it has saved",
            state_dir.join(OUTCOME).display()
        ));
        return Ok(());
    }
    let asked_at = Instant::now();
    while state_dir.join(CONSENT).exists() {
        anyhow::ensure!(
            asked_at.elapsed() < DONE_WITHIN,
            "the coordinator has not done it yet, and will once it runs; see `journalctl -u remuda-coordinator`"
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let outcome = read(OUTCOME)?.unwrap_or_default();
    anyhow::ensure!(read(FINDINGS)?.is_none(), outcome);
    output::note(outcome);
    Ok(())
}
