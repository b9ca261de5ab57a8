//! The cluster's keys. `recovery` has the keys that backups are encrypted to.

pub(crate) mod recovery;

use remuda_common::api::keys::{recovery_key_problems, recovery_key_remedy};

use crate::api::{ApiError, Services};

/// What an admin should do about the keys.
pub(super) async fn problems(services: &Services) -> Result<Vec<String>, ApiError> {
    // A `remuda dev` has no configuration file, and is not meant to last.
    if services.config.text.is_none() {
        return Ok(Vec::new());
    }
    let keys = services.leader.recovery_keys().await?;
    let remedy = recovery_key_remedy(&keys);
    let problems = recovery_key_problems(&keys, services.clock.now());
    Ok(problems.iter().map(|problem| format!("{problem}; {remedy}")).collect())
}
