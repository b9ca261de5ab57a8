//! The middleware before every route. It finds who is calling, applies the route's rule and the
//! caller's limits, and writes the audit log.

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
    api::audit::{AuditEntry, AuditOutcome},
    auth::users::{AccessRole, EXPIRY_WARNING_HEADER, User},
    base::error::{UserError, excerpt},
};
use tokio::time::timeout;

use super::{
    access::{Caller, bearer, forbidden, require_role},
    connection_limit::ConnectionPermit,
    connections::Peer,
    identity::{Principal, identify},
    permissions::{self, Effect, Rule, Who},
    suspension,
    throttle::RequestPermit,
};
use crate::{
    api::{ApiError, MAX_BODY, Services, Shared},
    auth::accounts::TokenHash,
};

const MAX_DETAIL_CHARS: usize = 2000;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// A request's future entry in the audit log, which its handler may add to.
#[derive(Clone)]
pub(crate) struct AuditNote(Arc<Mutex<PendingEntry>>);

struct PendingEntry {
    entry: AuditEntry,
    is_written: bool,
}

impl AuditNote {
    fn new(entry: AuditEntry) -> Self {
        Self(Arc::new(Mutex::new(PendingEntry { entry, is_written: false })))
    }

    fn pending(&self) -> MutexGuard<'_, PendingEntry> {
        lock(&self.0)
    }

    /// Sets the entry's detail.
    pub fn set_detail(&self, detail: impl Into<String>) {
        self.pending().entry.detail = Some(detail.into());
    }

    /// Sets the entry's detail to the fields of a request's body that are not null.
    pub fn set_detail_from(&self, request: &impl serde::Serialize) {
        let body = serde_json::to_value(request).unwrap_or_default();
        let mut fields = Vec::new();
        for (key, value) in body.as_object().into_iter().flatten() {
            if !value.is_null() {
                fields.push(format!("{key}: {value}"));
            }
        }
        self.set_detail(fields.join(", "));
    }

    /// Sets who has made the request.
    pub fn set_caller(&self, who: String) {
        self.pending().entry.who = Some(who);
    }

    pub fn entry(&self) -> AuditEntry {
        self.pending().entry.clone()
    }

    /// Notes that the handler has put the entry in the journal, so the middleware writes none.
    pub fn mark_written(&self) {
        self.pending().is_written = true;
    }
}

/// Fails unless a route's rule lets `principal` call it.
fn authorise(rule: &Rule, principal: &Principal) -> Result<(), ApiError> {
    let min_role = match (rule.who, principal) {
        (Who::UserOrAttempt | Who::Attempt, Principal::Attempt(_))
        | (Who::JoinTokenOrAdmin, Principal::JoinToken(_))
        | (Who::Head | Who::ViewerOrMachine, Principal::Head)
        | (Who::Machine | Who::ViewerOrMachine, Principal::Machine(_)) => return Ok(()),
        (Who::AtLeast(role), _) => role,
        (Who::UserOrAttempt, _) => AccessRole::User,
        (Who::ViewerOrMachine, _) => AccessRole::Viewer,
        (Who::JoinTokenOrAdmin, _) => AccessRole::Admin,
        _ => return Err(forbidden(format!("only remuda's own services may {}", rule.action))),
    };
    match principal {
        Principal::User(user, _) => require_role(user, min_role, rule.action),
        Principal::JoinToken(_) => {
            Err(forbidden("this token is only for `remuda join`".to_owned()))
        }
        other => Err(forbidden(format!("{} may not {}", other.name(), rule.action))),
    }
}

/// Reads a request's whole body, with a timeout. A body that never came would otherwise hold the
/// request's permit for ever.
async fn buffer_body(request: Request) -> Result<Request, ApiError> {
    let (parts, body) = request.into_parts();
    match timeout(BODY_TIMEOUT, to_bytes(body, MAX_BODY.length())).await {
        Ok(Ok(bytes)) => Ok(Request::from_parts(parts, Body::from(bytes))),
        Ok(Err(_)) => {
            let error = UserError::new(format!("a request is at most {MAX_BODY}, and whole"));
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error))
        }
        Err(_) => {
            let error = UserError::new("the request came too slowly");
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, error))
        }
    }
}

fn rate_limited(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, UserError::new(message))
}

/// A request that may go on to its handler.
struct Admitted {
    request: Request,
    /// Held until the handler has answered.
    permit: Option<RequestPermit>,
}

/// What the middleware keeps about one request.
struct RequestContext {
    services: Arc<Services>,
    peer: Peer,
    audit_note: AuditNote,
}

impl RequestContext {
    /// Authenticates and authorises a request, and adds its caller to its extensions.
    async fn admit(&self, rule: &Rule, mut request: Request) -> Result<Admitted, ApiError> {
        request.extensions_mut().insert(self.audit_note.clone());
        if matches!(rule.who, Who::Anyone | Who::CalledBackAgent) {
            return Ok(Admitted { request, permit: None });
        }
        let principal = identify(&self.services, bearer(request.headers()), &self.peer).await?;
        self.audit_note.set_caller(principal.name());
        if let Some(connection) = request.extensions().get::<Arc<ConnectionPermit>>() {
            connection.count_against(principal.name());
        }
        if let Principal::User(user, token) = &principal {
            if let Some(token) = token {
                self.audit_note.pending().entry.from += &format!(", token {}", token.id());
            }
            self.check_rate(user)?;
        }
        suspension::check(&self.services, rule, &principal, bearer(request.headers()), &self.peer)?;
        authorise(rule, &principal)?;

        match principal {
            Principal::User(user, token) => {
                return self.admit_user(rule, request, user, token).await;
            }
            Principal::JoinToken(token) => {
                request.extensions_mut().insert(token);
            }
            Principal::Machine(machine) => {
                request.extensions_mut().insert(machine);
            }
            Principal::Attempt(_) | Principal::Head => {}
        }
        Ok(Admitted { request, permit: None })
    }

    fn check_rate(&self, user: &User) -> Result<(), ApiError> {
        let throttle = &self.services.throttle;
        if throttle.count_request(&user.identity.name) {
            return Ok(());
        }
        Err(rate_limited(format!("a user makes at most {} requests a second", throttle.per_second)))
    }

    /// Refuses a change that could only wait. The audit log is in the same store, so it gets no entry.
    async fn require_writable_journal(&self) -> Result<(), ApiError> {
        let Some(cause) = self.services.leader.lasting_write_failure().await else { return Ok(()) };
        self.audit_note.mark_written();
        let error = UserError::new(format!("nothing can be changed now: {cause}"))
            .hint("running jobs go on; an admin should check the head's disk");
        Err(ApiError::new(StatusCode::INSUFFICIENT_STORAGE, error))
    }

    /// Applies the limit on a user's concurrent requests.
    async fn admit_user(
        &self,
        rule: &Rule,
        mut request: Request,
        user: User,
        token: Option<TokenHash>,
    ) -> Result<Admitted, ApiError> {
        let tenure = self.services.leader.accounts().tenure(&user.identity.name);
        if matches!(rule.effect, Effect::Changes) {
            self.require_writable_journal().await?;
        }
        let mut permit = None;
        if matches!(rule.effect, Effect::Reads | Effect::Changes) {
            permit = self.services.throttle.request_permit(&user.identity.name).await;
            if permit.is_none() {
                return Err(rate_limited("too many of this user's requests wait"));
            }
            request = buffer_body(request).await?;
        }
        request.extensions_mut().insert(Caller {
            user,
            token,
            tenure,
            audit_note: self.audit_note.clone(),
        });
        Ok(Admitted { request, permit })
    }

    /// Writes the request to the audit log, if it was a change or if access was denied.
    async fn audit(self, is_change: bool, status: StatusCode, error_message: Option<String>) {
        let Self { services, peer, audit_note } = self;
        let is_denied = matches!(
            status,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS
        );
        if !(is_change || is_denied) || audit_note.pending().is_written {
            return;
        }
        let mut entry = audit_note.entry();
        let detail = error_message.or(entry.detail);
        entry.detail = detail.map(|detail| excerpt(&detail, MAX_DETAIL_CHARS));
        if status.is_client_error() {
            let source = entry.who.clone().unwrap_or_else(|| peer.to_string());
            let Some(left_out) = services.throttle.log_refusal(source) else { return };
            if let Some(detail) = &mut entry.detail
                && left_out > 0
            {
                *detail += &format!(" (after {left_out} refusals that came too fast to be listed)");
            }
            entry.outcome = AuditOutcome::Refused;
        } else if status.is_server_error() {
            entry.outcome = AuditOutcome::Failed;
        }
        services.audit.add(entry).await;
    }
}

/// The response to a request that never reached its handler.
fn refuse(error: ApiError) -> Response {
    let mut response = error.into_response();
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub(crate) async fn authorise_and_audit(
    State(services): Shared,
    Extension(peer): Extension<Peer>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Response {
    let rule = permissions::find(request.method(), route.as_str());
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let audit_note = AuditNote::new(AuditEntry {
        time: services.clock.now(),
        who: None,
        from: peer.to_string(),
        action: rule.map_or("call a route that has no rule", |rule| rule.action).to_owned(),
        request: excerpt(&format!("{} {target}", request.method()), 200),
        outcome: AuditOutcome::Done,
        detail: None,
    });
    let context = RequestContext { services, peer, audit_note };
    let admission = match rule {
        Some(rule) => context.admit(rule, request).await,
        None => Err(forbidden(format!("no rule allows {}", context.audit_note.entry().request))),
    };

    let is_change =
        rule.is_some_and(|rule| matches!(rule.effect, Effect::Changes | Effect::OpensSession));
    let must_finish = is_change && admission.is_ok();
    let serve = async move {
        let response = match admission {
            Ok(Admitted { request, permit: _permit }) => {
                let caller = request.extensions().get::<Caller>();
                let warning = caller.and_then(|caller| caller.expiry_warning(&context.services));
                let header = warning.map(|warning| [(EXPIRY_WARNING_HEADER, warning)]);
                (header, next.run(request).await).into_response()
            }
            Err(error) => refuse(error),
        };
        let error_message = ApiError::of_response(&response).map(|error| error.into_body().message);
        context.audit(is_change, response.status(), error_message).await;
        response
    };
    if !must_finish {
        return serve.await;
    }
    // A task of its own goes on if the client hangs up. Otherwise a change could be made and never logged.
    match tokio::spawn(serve).await {
        Ok(response) => response,
        Err(panic) => ApiError::from(anyhow::Error::from(panic)).into_response(),
    }
}
