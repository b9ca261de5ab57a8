//! Calls the webhooks of jobs that have ended. The journal knows which calls are still due, so a
//! restart loses none, and may repeat one.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use remuda_common::{
    VERSION,
    api::jobs::TraceLine,
    base::{
        ids::{JobId, UserName},
        url::redact_urls,
    },
};
use remuda_scheduler::Job;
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
const CALLS_AT_ONCE: usize = 128;
/// One user's calls to a host that hangs must leave room for the calls of others.
const CALLS_AT_ONCE_PER_USER: usize = 16;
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
    /// The job's user, or `None` if the job could not be read.
    user: Option<UserName>,
    tries: u32,
    /// When to try next, or `None` while a call is under way.
    next_try: Option<Instant>,
    delays: ExponentialBackoff,
}

impl Delivery {
    fn new(user: Option<UserName>, now: Instant) -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(FIRST_DELAY)
            .with_max_delay(MAX_DELAY)
            .with_jitter()
            .without_max_times();
        Self { user, tries: 0, next_try: Some(now), delays: delays.build() }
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

/// Marks as many of the due tries as there is room for as under way. Returns each one's job and number.
fn begin_due_tries(deliveries: &mut BTreeMap<JobId, Delivery>, now: Instant) -> Vec<(JobId, u32)> {
    let mut calls_by_user = BTreeMap::<Option<UserName>, usize>::new();
    let mut due = Vec::new();
    for (&job, delivery) in deliveries {
        match delivery.next_try {
            None => *calls_by_user.entry(delivery.user.clone()).or_default() += 1,
            Some(at) if at <= now => due.push((job, delivery)),
            Some(_) => {}
        }
    }
    let room = CALLS_AT_ONCE.saturating_sub(calls_by_user.values().sum());
    // Retries to a host that is down must not keep first calls to other hosts waiting.
    due.sort_by_key(|(_, delivery)| delivery.tries);
    let mut turns = Vec::new();
    for (job, delivery) in due {
        let calls = calls_by_user.entry(delivery.user.clone()).or_default();
        if *calls < CALLS_AT_ONCE_PER_USER {
            turns.push((*calls, job, delivery));
            *calls += 1;
        }
    }
    // The users with the fewest calls under way go first.
    turns.sort_by_key(|(calls, ..)| *calls);
    let mut begun = Vec::new();
    for (_, job, delivery) in turns.into_iter().take(room) {
        delivery.tries += 1;
        delivery.next_try = None;
        begun.push((job, delivery.tries));
    }
    begun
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
                            if let Entry::Vacant(entry) = deliveries.entry(job) {
                                entry.insert(Delivery::new(self.user_of(job).await, now));
                            }
                        }
                        poll_at = now + POLL_INTERVAL;
                    }
                    Err(error) => {
                        tracing::debug!("webhooks wait: {error}");
                        poll_at = now + POLL_RETRY_DELAY;
                    }
                }
            }

            for (job, tries) in begin_due_tries(&mut deliveries, now) {
                calls.spawn(self.clone().try_once(job, tries));
            }

            // A try that is due and has not begun is waiting for a call to end.
            let next_tries = deliveries.values().filter_map(|delivery| delivery.next_try);
            let wake_at = next_tries.filter(|at| *at > now).fold(poll_at, Instant::min);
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

    async fn read_job(&self, id: JobId) -> anyhow::Result<Job> {
        let live = self.leader.read(move |cluster| cluster.scheduler().state().job(id).cloned());
        match live.await? {
            Some(job) => Ok(job),
            None => self.history.job(id).await?.context("the job is no longer in history"),
        }
    }

    /// Returns `None` if the job cannot be read. Each try reads it again, and reports the error.
    async fn user_of(&self, id: JobId) -> Option<UserName> {
        let job = self.read_job(id).await.ok()?;
        Some(job.accepted.user.name.clone())
    }

    async fn call(&self, id: JobId) -> anyhow::Result<()> {
        let job = self.read_job(id).await?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_hang_keep_only_their_own_user_waiting() {
        let now = Instant::now();
        let of_user = |name: &str| Delivery::new(Some(name.parse().unwrap()), now);
        let mut deliveries: BTreeMap<_, _> =
            (1..=1000).map(|job| (JobId(job), of_user("ann"))).collect();
        assert_eq!(begin_due_tries(&mut deliveries, now).len(), CALLS_AT_ONCE_PER_USER);

        deliveries.insert(JobId(1001), of_user("bo"));
        assert_eq!(begin_due_tries(&mut deliveries, now), [(JobId(1001), 1)]);
        deliveries.remove(&JobId(1));
        assert_eq!(begin_due_tries(&mut deliveries, now), [(JobId(17), 1)]);
    }

    #[test]
    fn the_first_free_slot_goes_to_the_user_with_the_fewest_calls() {
        let now = Instant::now();
        let of_user = |user: u64| Delivery::new(Some(format!("u{user}").parse().unwrap()), now);
        let mut deliveries: BTreeMap<_, _> =
            (0..1000).map(|job| (JobId(job), of_user(job % 10))).collect();
        assert_eq!(begin_due_tries(&mut deliveries, now).len(), CALLS_AT_ONCE);

        deliveries.insert(JobId(1000), of_user(10));
        deliveries.remove(&JobId(0));
        assert_eq!(begin_due_tries(&mut deliveries, now), [(JobId(1000), 1)]);
    }
}
