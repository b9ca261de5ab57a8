//! Keeps the node's NATS credential fresh, and its list of heads.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use remuda_client::{Credential, Error, introduce};
use remuda_common::base::units::Seconds;
use tokio::time::{Instant, sleep};

use crate::{Node, off_thread};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// While NATS is away. It may be refusing a credential that a jump of the date has ended.
const RETRY_AFTER: Duration = Duration::from_secs(5);
const MAX_PAUSE: Seconds = Seconds::days(1);

async fn renew(node: &Arc<Node>) -> anyhow::Result<()> {
    let directory = node.store.root.clone();
    // `remuda join` may have put another there.
    let mut credential = off_thread(move || Credential::require(&directory)).await?;
    anyhow::ensure!(
        credential.name == node.name,
        "it has joined as {} now, so restart the agent",
        credential.name
    );
    match credential.renew().await {
        // A wrong clock makes every certificate look out of date.
        Err(error @ Error::Unreachable(_)) => {
            introduce(&credential.url)
                .await
                .map_or(Ok(()), |head| head.check_clock(crate::now()))?;
            return Err(error.into());
        }
        other => other?,
    }
    node.credential.send_replace(credential.clone());
    let directory = node.store.root.clone();
    off_thread(move || credential.save(&directory)).await
}

pub(crate) async fn run(node: &Arc<Node>) -> anyhow::Result<()> {
    let mut due_at = Instant::now();
    let mut tried_at = Instant::now();
    let mut last_error = String::new();
    loop {
        let known = node.credential.borrow().welcome.as_ref().map_or(0, |welcome| welcome.roster);
        let has_new_heads = node.roster.load(Ordering::Relaxed) > known;
        let may_retry = tried_at.elapsed() >= RETRY_AFTER;
        if Instant::now() >= due_at
            || (has_new_heads && (may_retry || last_error.is_empty()))
            || (may_retry && !node.bus.is_connected())
        {
            let error =
                renew(node).await.err().map(|error| format!("{error:#}")).unwrap_or_default();
            let every =
                node.credential.borrow().welcome.as_ref().map_or(MAX_PAUSE, |it| it.renew_every);
            let pause = every.min(MAX_PAUSE).duration();
            tried_at = Instant::now();
            due_at = tried_at + if error.is_empty() { pause } else { pause.min(12 * RETRY_AFTER) };
            if !error.is_empty() && error != last_error {
                tracing::warn!("cannot renew the node's credential: {error}");
            }
            last_error = error;
        }
        sleep(LOOK_EVERY).await;
    }
}
