//! Who may call each route. A route that is not listed here is refused to everyone.
//!
//! A route about one user's job or files also checks that the caller is that user or an operator.

use axum::http::Method;
use remuda_common::auth::users::{
    self,
    AccessRole::{self, Admin, Operator, User, Viewer},
};

use super::access::{forbidden, require_role};

/// Who may call a route.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Who {
    Anyone,
    AtLeast(AccessRole),
    /// A user, or an agent for one of their attempts.
    UserOrAttempt,
    /// An agent, on behalf of a live attempt.
    Attempt,
    /// An agent that has been asked to call back. The route's handler checks its one-time token.
    CalledBackAgent,
    /// The holder of a join token, or an admin.
    JoinTokenOrAdmin,
    /// A node or a login host that has joined.
    Machine,
    ViewerOrMachine,
    /// Another head.
    Head,
}

/// Whether a route's calls are audited, and whether they count among the user's concurrent
/// requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Not audited. Counts as a concurrent request.
    Reads,
    /// Not audited. Does not count as a concurrent request, because it may last long.
    Streams,
    /// Audited. Counts as a concurrent request.
    Changes,
    /// Audited. Does not count as a concurrent request, because it may last long.
    OpensSession,
}

pub(crate) struct Rule {
    method: &'static str,
    path: &'static str,
    pub who: Who,
    pub effect: Effect,
    /// What the route does, for messages and the audit log. It reads on from "may".
    pub action: &'static str,
}

use self::{
    Effect::{Changes, OpensSession, Reads, Streams},
    Who::{
        Anyone, AtLeast, Attempt, CalledBackAgent, Head, JoinTokenOrAdmin, Machine, UserOrAttempt,
        ViewerOrMachine,
    },
};
use crate::api::ApiError;

const fn rule(
    method: &'static str,
    path: &'static str,
    who: Who,
    effect: Effect,
    action: &'static str,
) -> Rule {
    Rule { method, path, who, effect, action }
}

#[rustfmt::skip]
const RULES: &[Rule] = &[
    rule("GET", "/healthz", Anyone, Reads, "check the coordinator"),
    rule("GET", "/metrics", Anyone, Reads, "read the metrics"),
    rule("GET", "/openapi.json", Anyone, Reads, "read the OpenAPI document"),
    rule("GET", "/agent/introduction", Anyone, Reads, "meet the coordinator"),

    rule("GET", "/status", AtLeast(Viewer), Reads, "see the cluster"),
    rule("GET", "/nodes", AtLeast(Viewer), Reads, "list nodes"),
    rule("GET", "/heads", AtLeast(Viewer), Reads, "list heads"),
    rule("GET", "/gpus", AtLeast(Viewer), Reads, "list GPUs"),
    rule("GET", "/jobs", AtLeast(Viewer), Reads, "list jobs"),
    rule("GET", "/jobs/{id}", AtLeast(Viewer), Reads, "see a job"),
    rule("GET", "/jobs/{id}/watch", AtLeast(Viewer), Reads, "watch a job"),
    rule("GET", "/jobs/{id}/why", AtLeast(Viewer), Reads, "ask why a job waits"),
    rule("GET", "/jobs/{id}/usage", AtLeast(Viewer), Reads, "see a job's usage"),
    rule("GET", "/tasks", AtLeast(Viewer), Reads, "list tasks"),
    rule("GET", "/pools/usage", AtLeast(Viewer), Reads, "see the pools' usage"),
    rule("GET", "/events", AtLeast(Viewer), Reads, "list events"),
    rule("GET", "/policy", AtLeast(Viewer), Reads, "see the policy"),
    rule("GET", "/classes", AtLeast(Viewer), Reads, "list classes"),
    rule("GET", "/usage", AtLeast(Viewer), Reads, "see usage"),
    rule("GET", "/bookings", AtLeast(Viewer), Reads, "list bookings"),
    rule("GET", "/tokens", AtLeast(Viewer), Reads, "list tokens"),
    rule("POST", "/tokens", AtLeast(Viewer), Changes, "create a token"),
    rule("POST", "/tokens/{id}/renew", AtLeast(Viewer), Changes, "renew a token"),
    rule("DELETE", "/tokens/{id}", AtLeast(Viewer), Changes, "revoke a token"),

    rule("POST", "/jobs", AtLeast(User), Changes, "submit a job"),
    rule("POST", "/jobs/plan", AtLeast(User), Reads, "submit a job"),
    rule("POST", "/jobs/predict", AtLeast(User), Reads, "ask for a prediction"),
    rule("POST", "/jobs/{id}/cancel", AtLeast(User), Changes, "cancel a job"),
    rule("POST", "/jobs/{id}/update", AtLeast(User), Changes, "update a job"),
    rule("POST", "/jobs/{id}/hold", AtLeast(User), Changes, "hold a job"),
    rule("POST", "/jobs/{id}/release", AtLeast(User), Changes, "release a job"),
    rule("POST", "/jobs/{id}/retry", AtLeast(User), Changes, "retry a job"),
    rule("GET", "/jobs/{id}/session", AtLeast(User), OpensSession, "enter a job"),
    rule("GET", "/jobs/{id}/log", AtLeast(User), Streams, "read a log"),
    rule("GET", "/jobs/{id}/trace", AtLeast(User), Reads, "read a trace"),
    rule("GET", "/jobs/{id}/outputs", AtLeast(User), Reads, "fetch outputs"),
    rule("DELETE", "/jobs/{id}/files", AtLeast(User), Changes, "delete a job's files"),
    rule("GET", "/store", AtLeast(User), Reads, "list files"),
    rule("HEAD", "/store/chunks/{digest}", UserOrAttempt, Reads, "upload files"),
    rule("GET", "/store/chunks/{digest}", UserOrAttempt, Reads, "download files"),
    rule("PUT", "/store/chunks/{digest}", UserOrAttempt, Streams, "upload files"),
    rule("DELETE", "/store/uploads/{upload}", AtLeast(User), Reads, "upload files"),
    rule("GET", "/secrets", AtLeast(User), Reads, "list secrets"),
    rule("PUT", "/secrets/{name}", AtLeast(User), Changes, "set a secret"),
    rule("DELETE", "/secrets/{name}", AtLeast(User), Changes, "remove a secret"),
    rule("POST", "/bookings", AtLeast(User), Changes, "book machines"),
    rule("POST", "/bookings/{id}/cancel", AtLeast(User), Changes, "cancel a booking"),

    rule("POST", "/nodes/{name}/drain", AtLeast(Operator), Changes, "drain a node"),
    rule("POST", "/nodes/{name}/resume", AtLeast(Operator), Changes, "resume a node"),
    rule("POST", "/nodes/{name}/lost", AtLeast(Operator), Changes, "declare a node lost"),
    rule("POST", "/nodes/{name}/labels", AtLeast(Operator), Changes, "label a node"),
    rule("POST", "/nodes/{name}/test", AtLeast(Operator), OpensSession, "test a node's GPUs"),
    rule("POST", "/log-level", AtLeast(Operator), Changes, "set a log level"),
    rule("GET", "/history", AtLeast(Operator), Reads, "read everyone's history"),
    rule("GET", "/users", AtLeast(Operator), Reads, "list users"),
    rule("GET", "/machines", AtLeast(Operator), Reads, "list the machines that have joined"),

    rule("POST", "/policy", AtLeast(Admin), Changes, "change the policy"),
    rule("POST", "/policy/set", AtLeast(Admin), Changes, "change the policy"),
    rule("PUT", "/users/{name}", AtLeast(Admin), Changes, "add or change a user"),
    rule("DELETE", "/users/{name}", AtLeast(Admin), Changes, "remove a user"),
    rule("DELETE", "/nodes/{name}", AtLeast(Admin), Changes, "remove a machine"),
    rule("DELETE", "/heads/{name}", AtLeast(Admin), Changes, "remove a head"),
    rule("GET", "/review", AtLeast(Admin), Reads, "review a restore"),
    rule("POST", "/review", AtLeast(Admin), Changes, "confirm a restore"),
    rule("GET", "/audit", AtLeast(Admin), Reads, "read the audit log"),
    rule("GET", "/audit/export", AtLeast(Admin), Streams, "read the audit log"),
    rule("GET", "/backup", AtLeast(Admin), Changes, "take a backup"),
    rule("GET", "/recovery-keys", AtLeast(Admin), Reads, "list recovery keys"),
    rule("POST", "/recovery-keys/challenge", AtLeast(Admin), Reads, "add or check a recovery key"),
    rule("POST", "/recovery-keys", AtLeast(Admin), Changes, "add or check a recovery key"),
    rule("DELETE", "/recovery-keys/{id}", AtLeast(Admin), Changes, "remove a recovery key"),
    rule("GET", "/rotation", AtLeast(Admin), Reads, "see the rotation of the keys"),
    rule("POST", "/rotation", AtLeast(Admin), Changes, "rotate the keys"),

    rule("POST", "/portal/link", AtLeast(Viewer), Changes, "get a link to the portal"),
    rule("POST", "/portal/session", Anyone, Changes, "log in to the portal"),
    rule("GET", "/portal/me", AtLeast(Viewer), Reads, "see the portal"),
    rule("GET", "/portal/jobs", AtLeast(Viewer), Reads, "list jobs"),
    rule("GET", "/portal/jobs/{id}/attempts", AtLeast(Viewer), Reads, "see a job"),
    rule("GET", "/portal/jobs/{id}/usage", AtLeast(Viewer), Reads, "see a job's usage"),
    rule("GET", "/portal/nodes/{name}", AtLeast(Viewer), Reads, "list nodes"),
    rule("GET", "/portal/jobs/{id}/outputs/{task}", AtLeast(User), Reads, "fetch outputs"),
    rule("POST", "/portal/forecast", AtLeast(User), Reads, "ask for a prediction"),

    rule("POST", "/slurm/jobs", AtLeast(Viewer), Reads, "list jobs"),
    rule("POST", "/slurm/jobs/{id}/cancel", AtLeast(User), Changes, "cancel tasks of a job"),
    rule("POST", "/slurm/jobs/{id}/requeue", AtLeast(User), Changes, "requeue a job"),
    rule("GET", "/slurm/cluster", AtLeast(Viewer), Reads, "list nodes"),
    rule("GET", "/slurm/associations", AtLeast(Viewer), Reads, "list classes"),

    rule("POST", "/agent/join", JoinTokenOrAdmin, Changes, "join a machine"),
    rule("GET", "/agent/head-files", JoinTokenOrAdmin, Changes, "fetch the cluster's keys for a head"),
    rule("POST", "/agent/head", JoinTokenOrAdmin, Changes, "join a head"),
    rule("POST", "/agent/head-report", Head, Reads, "report as a head"),
    rule("GET", "/agent/roster", Head, Reads, "see the heads' own list"),
    rule("GET", "/agent/forward", Head, Reads, "pass a connection on"),
    rule("GET", "/agent/welcome", Machine, Reads, "renew a credential"),
    rule("POST", "/agent/trust", Machine, Reads, "say which authority it trusts"),
    rule("GET", "/agent/relay", Machine, Reads, "speak for a local user"),
    rule("GET", "/agent/bus", ViewerOrMachine, Reads, "see nats-server's settings"),
    rule("GET", "/agent/inheritance", Attempt, Reads, "fetch an attempt's inputs"),
    rule("POST", "/agent/checkpoint", Attempt, Reads, "report a checkpoint"),
    rule("GET", "/agent/kept-results", Attempt, Reads, "ask about results that a node has kept"),
    rule("POST", "/agent/kept-results", Attempt, Reads, "report results that a node has kept"),
    rule("POST", "/agent/trace", Attempt, Reads, "add to a trace"),
    rule("GET", "/agent/session", CalledBackAgent, Streams, "answer a session"),
];

fn find_exact(method: &str, path: &str) -> Option<&'static Rule> {
    RULES.iter().find(|rule| rule.path == path && rule.method == method)
}

/// The rule of a route. A HEAD without a rule of its own has the rule of the GET.
pub(crate) fn find(method: &Method, route: &str) -> Option<&'static Rule> {
    let path = route.strip_prefix(crate::api::API).unwrap_or(route);
    match find_exact(method.as_str(), path) {
        None if method == Method::HEAD => find_exact("GET", path),
        found => found,
    }
}

/// Fails unless a user's access role allows a route. The portal uses this to offer only what REST
/// would allow.
pub fn check_permission(user: &users::User, method: &str, path: &str) -> Result<(), ApiError> {
    match find_exact(method, path) {
        Some(Rule { who: AtLeast(min_role), action, .. }) => require_role(user, *min_role, action),
        _ => Err(forbidden(format!("no rule lets a user {method} {path}"))),
    }
}
