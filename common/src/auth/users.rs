//! Users, and the tokens that let people, machines and monitors in.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        ids::{JobId, UserName},
        secrets::Secret,
        time::Timestamp,
        units::Seconds,
    },
    job::spec::Identity,
};

// Each may do all that those before it may.
words!(AccessRole {
    Viewer = "viewer",
    User = "user",
    Operator = "operator",
    Admin = "admin",
});

words!(AccountKind {
    Person = "person",
    /// Made at first use. Its groups decide its access role.
    Member = "member",
    /// A program's. It has only tokens, and is in no group.
    Service = "service",
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct User {
    #[serde(flatten)]
    pub identity: Identity,
    pub role: AccessRole,
    pub kind: AccountKind,
}

/// What is left out stays as it is or, for a new user, is as the head's name service has it.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct UserRequest {
    /// For a new user, `user` by default.
    pub role: Option<AccessRole>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    #[schema(value_type = Option<String>)]
    pub home: Option<PathBuf>,
    pub service: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserSet {
    #[serde(flatten)]
    pub user: User,
    pub is_new: bool,
    /// What the admin may not expect.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserRemoved {
    pub revoked_tokens: usize,
    /// Tasks that run go on.
    pub held_jobs: Vec<JobId>,
}

pub const JOIN_TOKEN_LIFE: Seconds = Seconds::days(1);

words!(TokenKind {
    User = "user",
    /// For `remuda join`, on any number of nodes.
    Node = "node",
    /// For `remuda join`, on machines that then say who their users are.
    LoginHost = "login-host",
    /// For `remuda join --head`, on machines that then get all the cluster's keys.
    Head = "head",
    /// A NATS credential that can only subscribe.
    Monitor = "monitor",
});

impl TokenKind {
    /// Unless its maker says otherwise.
    pub fn life(self) -> Option<Seconds> {
        match self {
            Self::Node | Self::LoginHost => Some(JOIN_TOKEN_LIFE),
            Self::Head => Some(Seconds::minutes(60)),
            Self::User | Self::Monitor => None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub kind: TokenKind,
    /// For a user's token. By default, the caller.
    pub user: Option<UserName>,
    /// By default a day for joining, an hour for heads, and else for ever.
    #[serde(rename = "ttl_s")]
    pub ttl: Option<Seconds>,
    pub note: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TokenView {
    pub id: String,
    pub kind: TokenKind,
    pub user: Option<UserName>,
    pub note: Option<String>,
    pub created_by: UserName,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

impl TokenView {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }

    /// Whether removing this user revokes it: it is theirs, or they made it to join machines with.
    pub fn goes_with(&self, user: &UserName) -> bool {
        match self.kind {
            TokenKind::User => self.user.as_ref() == Some(user),
            TokenKind::Node | TokenKind::LoginHost | TokenKind::Head => self.created_by == *user,
            TokenKind::Monitor => false,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub view: TokenView,
    /// Shown this once. For a monitor, the text of a NATS `.creds` file.
    pub token: Secret,
    /// Of REST or, for a monitor, of NATS.
    pub url: String,
    /// The PEM to trust there. Null for the machine's own roots, or where there is no TLS.
    pub authority: Option<String>,
}

/// It logs one browser in to the portal, once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PortalLink {
    /// The leading head's URL. The path works at any head.
    pub portal: String,
    pub path: String,
    pub expires_at: Timestamp,
}
