//! `rotate`: replaces the cluster's keys, and says what is left for people to do.

use std::time::Duration;

use remuda_client::{Error, routes};
use remuda_common::{
    api::keys::{Rotation, RotationState},
    base::units::Seconds,
};
use tokio::time::{Instant, sleep};

use crate::{
    client,
    output::{self, Format, joined},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long the heads have to switch.
const TIMEOUT: Seconds = Seconds::minutes(5);
/// How long the machines then have to follow. One that takes longer is probably switched off.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Show the latest rotation and what is left to do, and change nothing
    #[arg(long)]
    status: bool,
    #[command(flatten)]
    format: Format,
}

fn describe(rotation: &Rotation) -> String {
    let mut rows = vec![("rotation", rotation.state.to_string())];
    rows.extend(rotation.waiting_for.clone().map(|cause| ("waiting for", cause)));
    rows.extend(rotation.finished_at.map(|at| ("keys replaced", format!("{at:#}"))));
    if !rotation.heads.is_empty() {
        rows.push(("heads", joined(&rotation.heads, ", ")));
    }
    if !rotation.machines_behind.is_empty() {
        let machines = joined(&rotation.machines_behind, ", ");
        rows.push((
            "behind",
            format!("{machines}; each trusts the old authority until it next reaches a head"),
        ));
    }
    for token in &rotation.revoked_tokens {
        let note = token.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
        rows.push(("revoked", format!("{} token {}{note}", token.kind, token.id)));
    }
    for secret in &rotation.secrets_to_replace {
        rows.push(("to replace", format!("secret {} of {}", secret.name, secret.user)));
    }
    rows.extend(rotation.not_changed.iter().map(|what| ("not changed", what.clone())));
    output::fields(rows)
}

/// The rotation, or `None` while the heads restart.
async fn poll() -> anyhow::Result<Option<Rotation>> {
    // The login is read each time, because a head's own login gets a new token.
    match client::from_login()?.call(routes::show_rotation()).await {
        Ok(rotation) => Ok(Some(rotation)),
        Err(error) if error.is_transient() || matches!(error, Error::Unauthenticated(_)) => {
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

async fn wait_for_heads() -> anyhow::Result<Rotation> {
    let deadline = Instant::now() + TIMEOUT.duration();
    let mut last_cause = None;
    while Instant::now() < deadline {
        match poll().await? {
            Some(rotation) if rotation.state == RotationState::Done => return Ok(rotation),
            Some(Rotation { waiting_for: Some(cause), .. })
                if last_cause.as_ref() != Some(&cause) =>
            {
                output::note(format_args!("waiting for {cause}"));
                last_cause = Some(cause);
            }
            _ => {}
        }
        sleep(POLL_INTERVAL).await;
    }
    anyhow::bail!(
        "the rotation has not finished in {TIMEOUT}, and goes on by itself; see `remuda rotate --status` and `remuda head list`"
    )
}

async fn wait_for_machines(mut rotation: Rotation) -> anyhow::Result<Rotation> {
    let deadline = Instant::now() + FOLLOW_TIMEOUT;
    while !rotation.machines_behind.is_empty() && Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
        rotation = poll().await?.unwrap_or(rotation);
    }
    Ok(rotation)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = client::from_login()?;
    if args.status {
        return args.format.print(&client.call(routes::show_rotation()).await?, describe);
    }
    client.send(routes::rotate_keys()).await?;
    output::note("the heads get new keys, and restart with them; jobs run on meanwhile");
    let rotation = wait_for_heads().await?;
    output::note("the old keys are refused; the nodes and login hosts are following");
    args.format.print(&wait_for_machines(rotation).await?, describe)?;
    output::notes([
        "take a new backup now, since the nodes will not trust a head that is restored from an older one",
        "if the old keys were stolen, also check `remuda user list`, `token list`, `node list` and `recovery-key list` for what you did not add",
    ]);
    Ok(())
}
