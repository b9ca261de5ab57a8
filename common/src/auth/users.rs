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

words!(
    /// Why the head's name service gives an account no access: `left-group` if the user is in no
    /// group that has access, `deleted` if the name service no longer has the user, and `replaced`
    /// if someone else now has the user's name or uid.
    AccessLoss {
        LeftGroup = "left-group",
        Deleted = "deleted",
        Replaced = "replaced",
    }
);

impl AccessLoss {
    /// Says what has become of the user.
    pub fn describe(self, user: &UserName) -> String {
        match self {
            Self::LeftGroup => format!("{user} is no longer in a group that gives access"),
            Self::Deleted => format!("the head's name service no longer has {user}"),
            Self::Replaced => format!("the name or the uid of {user} now belongs to someone else"),
        }
    }
}

/// A user's account.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct User {
    #[serde(flatten)]
    pub identity: Identity,
    pub role: AccessRole,
    pub kind: AccountKind,
    /// Present while the head's name service gives the account no access.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_access: Option<AccessLoss>,
}

impl User {
    /// An account that has access.
    pub fn new(identity: Identity, role: AccessRole, kind: AccountKind) -> Self {
        Self { identity, role, kind, lost_access: None }
    }

    /// Whether the account has access now, with this access role or a higher one.
    pub fn has_role(&self, min_role: AccessRole) -> bool {
        self.lost_access.is_none() && self.role >= min_role
    }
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
    /// If true, this is the person who had the name before, and who keeps its secrets and jobs.
    /// A change of uid needs this. Without it, the name of a removed user starts with nothing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub same_person: bool,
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
    /// The number of tokens that were revoked: the user's own, and those that they made for others.
    pub revoked_tokens: usize,
    /// The user's jobs that were put on hold. Tasks that are already running continue.
    pub held_jobs: Vec<JobId>,
    /// The ids of the recovery keys that the user had added. Later backups are not encrypted to them.
    #[serde(default)]
    pub removed_recovery_keys: Vec<String>,
}

/// The response header in which the coordinator warns that the caller's token will soon expire.
pub const EXPIRY_WARNING_HEADER: &str = "remuda-token-warning";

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
    /// A person's token has the lifetime from the coordinator's configuration instead.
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
    /// tokens, and an hour for `head` tokens. A person's token lasts 90 days by default and a year
    /// at most, unless the admin has set other limits. Other tokens do not expire by default.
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
    /// The latest expiry that renewing can give the token. Absent if the token cannot be renewed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renewable_until: Option<Timestamp>,
}

impl TokenView {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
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
