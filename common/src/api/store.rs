//! Queries about the files that a user has stored.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::base::ids::{IdempotencyKey, UserName};

/// Selects whose stored files a request is about.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct OwnerQuery {
    /// The owner of the files. The default is the caller, and only an operator may name another
    /// user.
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
}

/// Says whose upload a chunk belongs to.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct ChunkQuery {
    /// The owner of the chunk. The default is the caller, and only an operator may name another
    /// user.
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
    /// A name for the upload, chosen by the client. The chunk is kept until that upload is closed,
    /// or has been idle for an hour.
    #[param(value_type = Option<String>)]
    pub upload: Option<IdempotencyKey>,
}
