//! Renews the node's NATS credential, and with it the node's list of heads and their authority.

use std::{path::PathBuf, time::Duration};

use backon::BackoffBuilder;
use remuda_client::{Credential, Error, fetch_server_info, retry};
use remuda_common::base::units::Seconds;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    base::{now, off_thread},
    bus::Bus,
};

/// How often the task checks whether a renewal is due.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RENEWAL_INTERVAL: Seconds = Seconds::days(1);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(2500);
/// The max delay between renewals while NATS is down or the heads have changed.
const MAX_URGENT_DELAY: Duration = Duration::from_secs(5);
/// The max delay after a failed renewal, while the old credential still works.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The task that renews the credential.
pub struct Renewal {
    pub state_dir: PathBuf,
    pub bus: Bus,
    /// The revision of the list of heads, according to the latest desired set.
    pub roster_revision: watch::Receiver<u64>,
    pub credential: watch::Sender<Credential>,
}

impl Renewal {
    pub async fn run(self) -> anyhow::Result<()> {
        let retry_backoff = retry::exponential(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        let mut retry_delays = retry_backoff.build();
        let mut urgent_delays = retry::exponential(FIRST_RETRY_DELAY, MAX_URGENT_DELAY).build();
        let mut due_at = Instant::now();
        let mut due_at_if_urgent = Instant::now();
        let mut last_error = None;
        loop {
            let has_new_heads = self.has_new_heads();
            // NATS may be refusing a credential that has expired early, after a jump of the clock,
            // or one that was signed before a rotation of the keys.
            let is_urgent = has_new_heads || !self.bus.is_connected();
            let is_due = Instant::now() >= due_at
                || (is_urgent && Instant::now() >= due_at_if_urgent)
                || (has_new_heads && last_error.is_none());
            if is_due {
                let error = self.renew().await.err().map(|error| format!("{error:#}"));
                let mut delay = self.renewal_interval();
                match &error {
                    None => retry_delays = retry_backoff.build(),
                    Some(message) => {
                        delay = delay.min(retry_delays.next().unwrap_or(MAX_RETRY_DELAY));
                        if error != last_error {
                            tracing::warn!("cannot renew the node's credential: {message}");
                        }
                    }
                }
                due_at = Instant::now() + delay;
                due_at_if_urgent =
                    Instant::now() + urgent_delays.next().unwrap_or(MAX_URGENT_DELAY);
                last_error = error;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn has_new_heads(&self) -> bool {
        let known =
            self.credential.borrow().enrollment.as_ref().map_or(0, |enrollment| enrollment.roster);
        *self.roster_revision.borrow() > known
    }

    fn renewal_interval(&self) -> Duration {
        let stated =
            self.credential.borrow().enrollment.as_ref().map(|enrollment| enrollment.renew_every);
        stated.unwrap_or(MAX_RENEWAL_INTERVAL).min(MAX_RENEWAL_INTERVAL).duration()
    }

    async fn renew(&self) -> anyhow::Result<()> {
        // The file is read again, because `remuda join` may have replaced it.
        let directory = self.state_dir.clone();
        let mut credential = off_thread(move || Credential::require(&directory)).await?;
        anyhow::ensure!(
            credential.name == self.credential.borrow().name,
            "it has joined as {} now, so restart the agent",
            credential.name
        );
        if let Err(error) = credential.renew().await {
            // A wrong clock makes every certificate look out of date, and is the more useful error.
            if matches!(error, Error::Unreachable(_))
                && let Ok(head) = fetch_server_info(&credential.url).await
            {
                head.check_clock(now())?;
            }
            return Err(error.into());
        }
        self.credential.send_replace(credential.clone());
        let directory = self.state_dir.clone();
        let saved = credential.clone();
        off_thread(move || saved.save(&directory)).await?;
        Ok(credential.report_trust().await?)
    }
}
