//! Stands before every route: finds who is calling, applies the route's rule and the caller's limits,
//! and writes the audit log.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Extension,
    body::{Body, to_bytes},
    extract::{MatchedPath, Request, State},
    http::{HeaderValue, StatusCode, header::RETRY_AFTER},
    middleware::Next,
    response::{IntoResponse, Response},
};
use remuda_client::lock;
use remuda_common::{
    api::audit::{AuditEntry, Outcome},
    auth::users::AccessRole,
    base::error::{UserError, excerpt},
};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{
    access::{Caller, at_least, bearer, forbidden},
    connection_limit::Place,
    connections::Peer,
    identity::{Party, identify},
    permissions::{self, Effect, Rule, Who},
};
use crate::api::{ApiError, MAX_BODY, Services, Shared};

const MAX_DETAIL: usize = 2000;
const BODY_WITHIN: Duration = Duration::from_secs(60);

type Turn = [OwnedSemaphorePermit; 2];

/// A request's entry in the audit log, which its handler may add to.
#[derive(Clone)]
pub(crate) struct Remark(Arc<Mutex<JobBuilder>>);

struct JobBuilder {
    entry: AuditEntry,
    is_written: bool,
}

impl Remark {
    fn draft(&self) -> MutexGuard<'_, JobBuilder> {
        lock(&self.0)
    }

    pub fn set(&self, detail: impl Into<String>) {
        self.draft().entry.detail = Some(detail.into());
    }

    /// To what a request has asked for, less what it has left out.
    pub fn set_to(&self, request: &impl serde::Serialize) {
        let fields = serde_json::to_value(request).unwrap_or_default();
        let stated = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        self.set(
            stated.map(|(key, value)| format!("{key}: {value}")).collect::<Vec<_>>().join(", "),
        );
    }

    pub fn credit(&self, who: String) {
        self.draft().entry.who = Some(who);
    }

    pub fn entry(&self) -> AuditEntry {
        self.draft().entry.clone()
    }

    pub fn is_in_the_journal(&self) {
        self.draft().is_written = true;
    }
}

fn check(rule: &Rule, party: &Party) -> Result<(), ApiError> {
    let least = match (rule.who, party) {
        (Who::UserOrAttempt | Who::Attempt, Party::Attempt(_))
        | (Who::Invited, Party::Invitation(_))
        | (Who::Head | Who::ViewerOrMachine, Party::Head)
        | (Who::Machine | Who::ViewerOrMachine, Party::Machine(_)) => return Ok(()),
        (Who::AtLeast(role), _) => role,
        (Who::UserOrAttempt, _) => AccessRole::User,
        (Who::ViewerOrMachine, _) => AccessRole::Viewer,
        (Who::Invited, _) => AccessRole::Admin,
        _ => return Err(forbidden(format!("only remuda's own services may {}", rule.action))),
    };
    match party {
        Party::User(user, _) => at_least(user, least, rule.action),
        Party::Invitation(_) => Err(forbidden("this token is only for `remuda join`".to_owned())),
        other => Err(forbidden(format!("{} may not {}", other.name(), rule.action))),
    }
}

/// A body that never comes would hold its turn for ever.
async fn read(body: Body) -> Result<bytes::Bytes, ApiError> {
    let late = |_| {
        ApiError::new(StatusCode::REQUEST_TIMEOUT, UserError::new("the request came too slowly"))
    };
    let read = timeout(BODY_WITHIN, to_bytes(body, MAX_BODY.length())).await.map_err(late)?;
    read.map_err(|_| {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            UserError::new(format!("a request is at most {MAX_BODY}, and whole")),
        )
    })
}

struct Visit {
    services: Arc<Services>,
    peer: Peer,
    remark: Remark,
}

impl Visit {
    /// Gives the request back, with its user's turn.
    async fn admit(
        &self,
        rule: &Rule,
        mut request: Request,
    ) -> Result<(Request, Option<Turn>), ApiError> {
        request.extensions_mut().insert(self.remark.clone());
        if matches!(rule.who, Who::Anyone | Who::Dialled) {
            return Ok((request, None));
        }
        let party = identify(&self.services, bearer(request.headers()), &self.peer).await?;
        self.remark.credit(party.name());
        for place in request.extensions().get::<Arc<Place>>().iter() {
            place.count_against(party.name());
        }
        let throttle = &self.services.throttle;
        let mut turn = None;
        let too_many =
            |fault: String| ApiError::new(StatusCode::TOO_MANY_REQUESTS, UserError::new(fault));
        if let Party::User(user, token) = &party {
            self.remark
                .draft()
                .entry
                .from
                .extend(token.iter().map(|token| format!(", token {}", token.id())));
            if !throttle.is_within_rate(&user.identity.name) {
                return Err(too_many(format!(
                    "a user makes at most {} requests a second",
                    throttle.per_second
                )));
            }
        }
        check(rule, &party)?;
        if let (Party::User(user, _), Effect::Reads | Effect::Changes) = (&party, rule.effect) {
            let own = throttle.request_turn(&user.identity.name).await;
            turn = Some(
                own.ok_or_else(|| too_many("too many of this user's requests wait".to_owned()))?,
            );
            let (head, body) = request.into_parts();
            request = Request::from_parts(head, read(body).await?.into());
        }
        let extensions = request.extensions_mut();
        match party {
            Party::User(user, token) => {
                drop(extensions.insert(Caller { user, token, remark: self.remark.clone() }))
            }
            Party::Invitation(token) => drop(extensions.insert(token)),
            Party::Machine(machine) => drop(extensions.insert(machine)),
            Party::Attempt(_) | Party::Head => {}
        }
        Ok((request, turn))
    }

    async fn record(self, is_change: bool, status: StatusCode, said: Option<String>) {
        let Self { services, peer, remark } = self;
        let is_barred =
            [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN, StatusCode::TOO_MANY_REQUESTS]
                .contains(&status);
        if (!is_change && !is_barred) || remark.draft().is_written {
            return;
        }
        let mut entry = remark.entry();
        let mut detail = said.or(entry.detail.take()).map(|detail| excerpt(&detail, MAX_DETAIL));
        if status.is_client_error() {
            let Some(left_out) =
                services.throttle.log_refusal(entry.who.clone().unwrap_or(peer.to_string()))
            else {
                return;
            };
            for detail in detail.iter_mut().filter(|_| left_out > 0) {
                *detail += &format!(" (after {left_out} refusals that came too fast to be listed)");
            }
            entry.outcome = Outcome::Refused;
        } else if status.is_server_error() {
            entry.outcome = Outcome::Failed;
        }
        services.audit.add(AuditEntry { detail, ..entry }).await;
    }
}

pub(crate) async fn guard(
    State(services): Shared,
    Extension(peer): Extension<Peer>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Response {
    let rule = permissions::find(request.method(), route.as_str());
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let entry = AuditEntry {
        time: services.clock.now(),
        who: None,
        from: peer.to_string(),
        action: rule.map_or("call a route that has no rule", |rule| rule.action).to_owned(),
        request: excerpt(&format!("{} {target}", request.method()), 200),
        outcome: Outcome::Done,
        detail: None,
    };
    let is_change =
        rule.is_some_and(|rule| matches!(rule.effect, Effect::Changes | Effect::Enters));
    let remark = Remark(Arc::new(Mutex::new(JobBuilder { entry, is_written: false })));
    let visit = Visit { services, peer, remark };
    let admitted = match rule {
        Some(rule) => visit.admit(rule, request).await,
        None => Err(forbidden(format!("no rule allows {}", visit.remark.entry().request))),
    };
    let has_passed = admitted.is_ok();
    let serve = async move {
        let mut response = match admitted {
            Ok((request, _turn)) => next.run(request).await,
            Err(refusal) => refusal.into_response(),
        };
        if !has_passed && response.status() == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        let said = response.extensions().get::<UserError>().map(|error| error.message.clone());
        visit.record(is_change, response.status(), said).await;
        response
    };
    match is_change && has_passed {
        // It goes on if the client hangs up, or a change could slip past the log.
        true => tokio::spawn(serve)
            .await
            .unwrap_or_else(|panic| ApiError::from(anyhow::Error::from(panic)).into_response()),
        false => serve.await,
    }
}
