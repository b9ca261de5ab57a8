//! Calls the webhooks of jobs that have ended. The journal knows which are owed, so a restart loses
//! none, and may repeat one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use remuda_common::{VERSION, api::jobs::TraceLine, base::ids::JobId};
use reqwest::redirect::Policy;
use tokio::time::{Instant, sleep_until};

use crate::Services;

/// The pause doubles from a second, so the last try is about 17 minutes after the first.
const TRIES: u32 = 11;
const AT_ONCE: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_secs(60);

pub(crate) async fn call_all(services: Arc<Services>) -> anyhow::Result<()> {
    // With when each is next tried; never, while a call is under way.
    let mut owed = BTreeMap::<JobId, (u32, Option<Instant>)>::new();
    let mut calls = FuturesUnordered::new();
    let mut look_at = Instant::now();
    loop {
        let now = Instant::now();
        if look_at <= now {
            let ended = services.leader.read(|cluster| {
                let has_ended = |job: &JobId| {
                    cluster.scheduler().state().job(*job).is_none_or(|job| job.finish.is_some())
                };
                cluster.registry().webhooks.iter().copied().filter(has_ended).collect::<Vec<_>>()
            });
            let ended = ended.await.inspect_err(|error| tracing::debug!("webhooks wait: {error}"));
            look_at = now + if ended.is_ok() { LOOK_EVERY } else { Duration::from_secs(1) };
            ended
                .into_iter()
                .flatten()
                .for_each(|job| _ = owed.entry(job).or_insert((0, Some(now))));
        }
        let due = owed.iter_mut().filter(|(_, (_, at))| at.is_some_and(|at| at <= now));
        let mut due = Vec::from_iter(due);
        // A host that is down must not keep the others' first calls waiting.
        due.sort_by_key(|(_, (tries, _))| *tries);
        for (&job, (tries, at)) in due.into_iter().take(AT_ONCE - calls.len()) {
            *tries = *tries + 1;
            *at = None;
            calls.push(tokio::spawn(try_once(services.clone(), job, *tries)));
        }
        let retries = owed.values().filter_map(|(_, at)| *at).filter(|_| calls.len() < AT_ONCE);
        tokio::select! {
            () = services.leader.webhook_due() => look_at = now,
            () = sleep_until(retries.fold(look_at, Instant::min)) => {}
            Some(ended) = calls.next() => match ended? {
                (job, None) => drop(owed.remove(&job)),
                (job, Some(tries)) => drop(owed.insert(job, (tries, Some(Instant::now() + Duration::from_secs(1 << (tries.min(TRIES) - 1)))))),
            },
        }
    }
}

/// Gives the count of tries back, if there is to be another.
async fn try_once(services: Arc<Services>, job: JobId, tries: u32) -> (JobId, Option<u32>) {
    let called = call(&services, job).await;
    let message = match &called {
        Ok(()) => "its webhook has been called".to_owned(),
        Err(error) => format!("its webhook failed, on try {tries} of {TRIES}: {error:#}"),
    };
    if called.is_err() && tries == TRIES {
        tracing::warn!(%job, "{message}");
    }
    services.traces.sender.add(job, TraceLine { time: services.clock.now(), node: None, message });
    let is_settled =
        (called.is_ok() || tries >= TRIES) && services.leader.settle_webhook(job).await.is_ok();
    (job, (!is_settled).then_some(tries))
}

async fn call(services: &Services, id: JobId) -> anyhow::Result<()> {
    let job = match services
        .leader
        .read(move |cluster| cluster.scheduler().state().job(id).cloned())
        .await?
    {
        Some(job) => job,
        None => services.history.job(id).await?.context("the job is no longer in history")?,
    };
    let url = job.accepted.spec.webhook.clone().context("the job has none")?;
    let checked = url.clone();
    services.leader.read(move |cluster| cluster.check_webhook(&checked)).await??;
    // A redirect could lead to a host that the policy does not allow.
    let builder = crate::web_client(&url)
        .redirect(Policy::none())
        .timeout(TIMEOUT)
        .user_agent(format!("remuda/{VERSION}"));
    let http = tokio::task::spawn_blocking(|| builder.build()).await??;
    let response = http.post(url.whole()).json(&job.summary()).send().await;
    let status = response
        .map_err(|error| {
            anyhow!("{url}: {}", anyhow::Error::from(error.without_url()).root_cause())
        })?
        .status();
    ensure!(status.is_success(), "{url} answered {status}");
    Ok(())
}
