//! Joins a client to the init of a running task. Agents listen on no port, so the coordinator asks
//! one over NATS to call back, and splices the two connections.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, ensure};
use axum::{
    extract::{Query, Request, State, rejection::QueryRejection},
    http::{
        StatusCode,
        header::{CONNECTION, UPGRADE},
    },
    response::{IntoResponse, Response},
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use remuda_client::lock;
use remuda_common::{
    api::jobs::SessionQuery,
    base::{
        error::{UserError, excerpt},
        ids::{AttemptId, NodeName, UserName},
        secrets::Secret,
    },
    protocol::{
        agent::{SESSION_PROTOCOL, SessionRequest},
        subjects,
    },
};
use remuda_scheduler::Job;
use remuda_wire::session::CONNECT;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    sync::{Semaphore, oneshot},
    time::timeout,
};

use super::{JobPath, find};
use crate::{
    api::{
        ApiError, Services, Shared,
        server::access::{Caller, bearer, forbidden},
    },
    auth::accounts::random_secret,
};

const MAX_PER_USER: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(10);

/// The sessions that are being opened, and each user's limit on open sessions.
#[derive(Default)]
pub(crate) struct Sessions {
    /// Sessions whose agent has yet to call back, by the token that the agent has been given.
    awaited: Mutex<BTreeMap<String, oneshot::Sender<OnUpgrade>>>,
    permits_by_user: Mutex<BTreeMap<UserName, Arc<Semaphore>>>,
}

/// The response that upgrades a connection to `protocol`.
pub(crate) fn switched(protocol: &'static str) -> Response {
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, protocol)])
        .into_response()
}

fn running_task(job: &Job, task: Option<u32>) -> Result<(AttemptId, NodeName), UserError> {
    let mut running = job.live_attempts().filter(|attempt| attempt.started_at.is_some());
    let found = running.find(|attempt| task.is_none_or(|task| task == attempt.id.task));
    if let Some(attempt) = found {
        return Ok((attempt.id, attempt.grant.node.clone()));
    }
    let message = if job.state().is_final() {
        format!("job {} has ended", job.id)
    } else if task.is_some() {
        format!("that task of job {} is not running", job.id)
    } else {
        format!("job {} is not running yet", job.id)
    };
    Err(UserError::new(message))
}

/// Asks an agent to call back, and returns the agent's connection.
async fn request_call_back(
    services: &Services,
    node: &NodeName,
    attempt: AttemptId,
) -> anyhow::Result<OnUpgrade> {
    let token = random_secret();
    let (sender, called_back) = oneshot::channel();
    {
        let mut awaited = lock(&services.sessions.awaited);
        awaited.retain(|_, sender| !sender.is_closed());
        awaited.insert(token.clone(), sender);
    }
    let session =
        SessionRequest { attempt, endpoint: services.endpoints.with_token(Secret(token)) };
    let request = async_nats::Request::new()
        .payload(serde_json::to_vec(&session)?.into())
        .timeout(Some(TIMEOUT * 2));
    let answer = services.bus.client.send_request(subjects::SESSION.of(node), request).await;
    let answer = answer.ok().with_context(|| format!("{node} is not answering"))?.payload;
    ensure!(answer.is_empty(), "{node}: {}", excerpt(&String::from_utf8_lossy(&answer), 400));
    match timeout(TIMEOUT, called_back).await {
        Ok(Ok(connection)) => Ok(connection),
        Ok(Err(_)) | Err(_) => anyhow::bail!("{node} has not called back"),
    }
}

async fn splice(client: OnUpgrade, agent: OnUpgrade, is_owner: bool) -> anyhow::Result<()> {
    let mut client = TokioIo::new(client.await?);
    let mut agent = TokioIo::new(agent.await?);
    let kind = timeout(TIMEOUT, client.read_u8()).await??;
    ensure!(is_owner || kind != CONNECT, "only a job's owner may reach its ports");
    agent.write_u8(kind).await?;
    copy_bidirectional(&mut client, &mut agent).await?;
    Ok(())
}

/// Open a session in a running task
///
/// The CLI uses this for `exec`, `attach`, `--port` and ssh. What follows the upgrade may change in any release.
#[utoipa::path(
    get, path = "/jobs/{id}/session", operation_id = "open_session", params(("id" = u64, Path), SessionQuery),
    responses((status = 101), (status = 403, body = UserError), (status = 409, body = UserError, description = "The task is not running."))
)]
pub(crate) async fn open(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    query: Result<Query<SessionQuery>, QueryRejection>,
    mut request: Request,
) -> Result<Response, ApiError> {
    let id = id?.0;
    let Query(SessionQuery { task, as_owner }) = query?;
    let (owner, running) = find(&services, id, move |job, _| {
        (job.accepted.user.name.clone(), running_task(job, task))
    })
    .await?;
    let is_owner = caller.owns_job(id, &owner);
    if as_owner && !is_owner {
        return Err(forbidden(format!("only {owner} may reach job {id} in this way")));
    }
    caller.require_job_owner(id, &owner, "enter this job")?;
    let (attempt, node) = running.map_err(|error| ApiError::new(StatusCode::CONFLICT, error))?;
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != SESSION_PROTOCOL) {
        return Err(UserError::new(format!("this needs `Upgrade: {SESSION_PROTOCOL}`")).into());
    }
    let permits = {
        let mut all = lock(&services.sessions.permits_by_user);
        all.entry(caller.name().clone())
            .or_insert_with(|| Semaphore::new(MAX_PER_USER).into())
            .clone()
    };
    let too_many = |_| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            UserError::new(format!("a user has at most {MAX_PER_USER} sessions at once")),
        )
    };
    let permit = permits.try_acquire_owned().map_err(too_many)?;
    let agent = request_call_back(&services, &node, attempt).await.map_err(ApiError::outage)?;
    let client = hyper::upgrade::on(&mut request);
    let access_revoked = caller.access_revoked(&services);
    tokio::spawn(async move {
        tokio::select! {
            spliced = splice(client, agent, is_owner) => if let Err(error) = spliced {
                tracing::debug!(%attempt, "a session has ended: {error}");
            },
            () = access_revoked => {}
        }
        drop(permit);
    });
    Ok(switched(SESSION_PROTOCOL))
}

/// Takes an agent's call back, and hands its connection to the request that waits for it.
pub(crate) async fn answer(
    State(services): Shared,
    mut request: Request,
) -> Result<Response, ApiError> {
    let take = |token| lock(&services.sessions.awaited).remove(token);
    let waiting = bearer(request.headers()).and_then(take);
    match waiting.map(|waiting| waiting.send(hyper::upgrade::on(&mut request))) {
        Some(Ok(())) => Ok(switched(SESSION_PROTOCOL)),
        _ => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            UserError::new("no session waits for this token"),
        )),
    }
}
