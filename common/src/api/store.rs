//! Queries about the files that a user has stored.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::base::ids::{IdempotencyKey, UserName};

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct OwnerQuery {
    /// For operators. By default, the caller's.
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct ChunkQuery {
    /// For operators. By default, the caller's.
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
    /// Any name that the client makes up. The chunk is kept until that upload is closed, or has been
    /// idle for an hour.
    #[param(value_type = Option<String>)]
    pub upload: Option<IdempotencyKey>,
}
