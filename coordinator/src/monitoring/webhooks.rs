//! Calls the webhooks of jobs that have ended. The journal knows which calls are still due, so a
//! restart loses none, and may repeat one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use remuda_common::{
    VERSION,
    api::jobs::TraceLine,
    base::{ids::JobId, url::redact_urls},
};
use reqwest::redirect::Policy;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{
    history::History,
    leader::{Cluster, Handle},
    logs::traces,
    util::{clock::Clock, http::web_client},
};

const MAX_TRIES: u32 = 11;
/// With jitter, the first delay is a second on average. It doubles each time, so the last try is
/// about 17 minutes after the first.
const FIRST_DELAY: Duration = Duration::from_millis(667);
const MAX_DELAY: Duration = Duration::from_secs(683);
const CALLS_AT_ONCE: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);
/// How often the leader is asked for due webhooks, in case its notice was missed.
const POLL_INTERVAL: Duration = Duration::from_secs(60);
const POLL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The task that calls webhooks.
pub(crate) struct Webhooks {
    pub leader: Handle,
    pub history: Arc<History>,
    pub traces: traces::Sender,
    pub clock: Clock,
}

/// A webhook that has been neither called with success nor given up.
struct Delivery {
    tries: u32,
    /// When to try next, or `None` while a call is under way.
    next_try: Option<Instant>,
    delays: ExponentialBackoff,
}

impl Delivery {
    fn new(now: Instant) -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(FIRST_DELAY)
            .with_max_delay(MAX_DELAY)
            .with_jitter()
            .without_max_times();
        Self { tries: 0, next_try: Some(now), delays: delays.build() }
    }
}

/// How one try has ended.
struct TryOutcome {
    job: JobId,
    /// Whether the journal has recorded that no further try is due.
    is_settled: bool,
}

fn jobs_with_due_webhooks(cluster: &Cluster) -> Vec<JobId> {
    let state = cluster.scheduler().state();
    let has_ended = |id: &JobId| state.job(*id).is_none_or(|job| job.finish.is_some());
    cluster.registry().webhooks.iter().copied().filter(has_ended).collect()
}

impl Webhooks {
    pub async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        let mut deliveries = BTreeMap::<JobId, Delivery>::new();
        let mut calls = JoinSet::new();
        let mut poll_at = Instant::now();
        loop {
            let now = Instant::now();
            if poll_at <= now {
                match self.leader.read(jobs_with_due_webhooks).await {
                    Ok(jobs) => {
                        for job in jobs {
                            deliveries.entry(job).or_insert_with(|| Delivery::new(now));
                        }
                        poll_at = now + POLL_INTERVAL;
                    }
                    Err(error) => {
                        tracing::debug!("webhooks wait: {error}");
                        poll_at = now + POLL_RETRY_DELAY;
                    }
                }
            }

            let mut due: Vec<_> = deliveries
                .iter_mut()
                .filter(|(_, delivery)| delivery.next_try.is_some_and(|at| at <= now))
                .collect();
            // Retries to a host that is down must not keep first calls to other hosts waiting.
            due.sort_by_key(|(_, delivery)| delivery.tries);
            for (&job, delivery) in due.into_iter().take(CALLS_AT_ONCE - calls.len()) {
                delivery.tries += 1;
                delivery.next_try = None;
                calls.spawn(self.clone().try_once(job, delivery.tries));
            }

            let mut wake_at = poll_at;
            if calls.len() < CALLS_AT_ONCE {
                let next_tries = deliveries.values().filter_map(|delivery| delivery.next_try);
                wake_at = next_tries.fold(wake_at, Instant::min);
            }
            tokio::select! {
                () = self.leader.webhook_due() => poll_at = now,
                () = sleep_until(wake_at) => {}
                Some(outcome) = calls.join_next() => {
                    let TryOutcome { job, is_settled } = outcome?;
                    if is_settled {
                        deliveries.remove(&job);
                    } else if let Some(delivery) = deliveries.get_mut(&job) {
                        let delay = delivery.delays.next().unwrap_or(MAX_DELAY);
                        delivery.next_try = Some(Instant::now() + delay);
                    }
                }
            }
        }
    }

    async fn try_once(self: Arc<Self>, job: JobId, tries: u32) -> TryOutcome {
        let called = self.call(job).await;
        let message = match &called {
            Ok(()) => "its webhook has been called".to_owned(),
            Err(error) => format!("its webhook failed, on try {tries} of {MAX_TRIES}: {error:#}"),
        };
        if called.is_err() && tries == MAX_TRIES {
            tracing::warn!(%job, "{}", redact_urls(&message));
        }
        self.traces.add(job, TraceLine { time: self.clock.now(), node: None, message });
        let is_last_try = called.is_ok() || tries >= MAX_TRIES;
        let is_settled = is_last_try && self.leader.settle_webhook(job).await.is_ok();
        TryOutcome { job, is_settled }
    }

    async fn call(&self, id: JobId) -> anyhow::Result<()> {
        let live = self.leader.read(move |cluster| cluster.scheduler().state().job(id).cloned());
        let job = match live.await? {
            Some(job) => job,
            None => self.history.job(id).await?.context("the job is no longer in history")?,
        };
        let url = job.accepted.spec.webhook.clone().context("the job has none")?;
        // The policy may have changed since the job was submitted.
        let to_check = url.clone();
        self.leader.read(move |cluster| cluster.check_webhook(&to_check)).await??;
        // A redirect could lead to a host that the policy does not allow.
        let builder = web_client(&url)
            .redirect(Policy::none())
            .timeout(TIMEOUT)
            .user_agent(format!("remuda/{VERSION}"));
        let http = tokio::task::spawn_blocking(|| builder.build()).await??;
        let response = http.post(url.whole()).json(&job.summary()).send().await;
        // The whole URL may hold a secret, so it is taken out of the error.
        let response = response.map_err(|error| {
            anyhow!("{url}: {}", anyhow::Error::from(error.without_url()).root_cause())
        })?;
        ensure!(response.status().is_success(), "{url} answered {}", response.status());
        Ok(())
    }
}
