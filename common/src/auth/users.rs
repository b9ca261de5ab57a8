//! User accounts, and the tokens that authenticate people, machines and monitoring tools.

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

words!(
    /// What a user is allowed to do. Each role includes the rights of the roles listed before it.
    AccessRole {
        Viewer = "viewer",
        User = "user",
        Operator = "operator",
        Admin = "admin",
    }
);

words!(
    /// How an account came to exist: `person` was added explicitly, `member` was created because
    /// the user is in a group that has access, and `service` is for a program.
    AccountKind {
        Person = "person",
        /// Created when the user first uses the cluster. The user's groups decide the access role.
        Member = "member",
        /// A program's account. It authenticates only with tokens, and is in no group.
        Service = "service",
    }
);

/// A user's account.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct User {
    #[serde(flatten)]
    pub identity: Identity,
    pub role: AccessRole,
    pub kind: AccountKind,
}

/// A request to add or change a user. An omitted field keeps its current value. For a new user, an
/// omitted `uid`, `gid` or `home` comes from the head's name service.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct UserRequest {
    /// The access role. A new user gets `user` by default.
    pub role: Option<AccessRole>,
    /// The uid that the user's jobs run with.
    pub uid: Option<u32>,
    /// The primary gid that the user's jobs run with.
    pub gid: Option<u32>,
    /// The user's home directory.
    #[schema(value_type = Option<String>)]
    pub home: Option<PathBuf>,
    /// If true, the account is for a program, and authenticates only with tokens.
    pub service: bool,
}

/// The result of adding or changing a user.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserSaved {
    #[serde(flatten)]
    pub user: User,
    /// True if the request created the account.
    pub is_new: bool,
    /// Notes about effects that the admin may not expect.
    pub notes: Vec<String>,
}

/// The result of removing a user.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserRemoved {
    /// The number of tokens that were revoked.
    pub revoked_tokens: usize,
    /// The user's jobs that were put on hold. Tasks that are already running continue.
    pub held_jobs: Vec<JobId>,
}

/// How long a token for joining a node or a login host is valid, by default.
pub const JOIN_TOKEN_TTL: Seconds = Seconds::days(1);

words!(
    /// What a token is for. A `user` token acts as a user. A `node`, `login-host` or `head` token
    /// joins machines of that kind to the cluster. A `monitor` token subscribes to NATS subjects.
    TokenKind {
        User = "user",
        /// For `remuda join`. One token can join any number of nodes.
        Node = "node",
        /// For `remuda join` on a login host, which the cluster then trusts to identify its local
        /// users.
        LoginHost = "login-host",
        /// For `remuda join --head`. The new head receives all of the cluster's keys.
        Head = "head",
        /// A NATS credential that can only subscribe.
        Monitor = "monitor",
    }
);

impl TokenKind {
    /// How long a token of this kind is valid if its creator does not say. `None` means no expiry.
    pub fn default_ttl(self) -> Option<Seconds> {
        match self {
            Self::Node | Self::LoginHost => Some(JOIN_TOKEN_TTL),
            Self::Head => Some(Seconds::minutes(60)),
            Self::User | Self::Monitor => None,
        }
    }
}

/// A request to create a token.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub kind: TokenKind,
    /// The user whom a `user` token acts as. The default is the caller.
    pub user: Option<UserName>,
    /// How long the token is valid, in seconds. The default is a day for `node` and `login-host`
    /// tokens, and an hour for `head` tokens. Other tokens do not expire by default.
    #[serde(rename = "ttl_s")]
    pub ttl: Option<Seconds>,
    /// Free text that is shown in the list of tokens.
    pub note: Option<String>,
}

/// A token's details, without its secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TokenView {
    /// The public id, by which the token is listed and revoked.
    pub id: String,
    pub kind: TokenKind,
    /// The user whom a `user` token acts as.
    pub user: Option<UserName>,
    pub note: Option<String>,
    pub created_by: UserName,
    pub created_at: Timestamp,
    /// When the token expires. Null if it never does.
    pub expires_at: Option<Timestamp>,
}

impl TokenView {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    /// Whether removing `user` revokes this token. That is so for the user's own tokens, and for
    /// the join tokens that the user created.
    pub fn is_revoked_with(&self, user: &UserName) -> bool {
        match self.kind {
            TokenKind::User => self.user.as_ref() == Some(user),
            TokenKind::Node | TokenKind::LoginHost | TokenKind::Head => self.created_by == *user,
            TokenKind::Monitor => false,
        }
    }
}

/// A token that has just been created, with its secret.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub view: TokenView,
    /// The secret, which cannot be retrieved again. For a `monitor` token, this is the text of a
    /// NATS `.creds` file.
    pub token: Secret,
    /// The URL of the REST API or, for a `monitor` token, of NATS.
    pub url: String,
    /// The PEM of the certificate authority to trust at `url`. Null if the system's root
    /// certificates are enough, or if the connection does not use TLS.
    pub authority: Option<String>,
}

/// A single-use link that logs a browser in to the portal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PortalLink {
    /// The URL of the leading head.
    pub portal: String,
    /// The path of the link, which works at any head.
    pub path: String,
    pub expires_at: Timestamp,
}
