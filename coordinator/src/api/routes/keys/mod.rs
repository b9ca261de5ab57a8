//! The cluster's keys. `recovery` has the keys that backups are encrypted to, and `rotation` replaces
//! the cluster's own.

pub(crate) mod recovery;
pub(crate) mod rotation;

use remuda_common::{
    api::keys::{recovery_key_problems, recovery_key_remedy},
    auth::users::{AccessRole, User},
    base::{ids::UserName, text::joined},
};

use crate::{
    api::{ApiError, Services},
    auth::rotation::Phase,
    journal::registry::Registry,
};

/// What a user should do about keys and secrets. Only admins learn where the cluster's keys are weak.
pub(super) async fn problems(services: &Services, user: &User) -> Result<Vec<String>, ApiError> {
    let name = user.identity.name.clone();
    let own = services.leader.read(move |cluster| secrets_problem(cluster.registry(), &name));
    let mut problems = Vec::from_iter(own.await?);
    // A `remuda dev` has no configuration file, and is not meant to last.
    if user.role != AccessRole::Admin || services.config.text.is_none() {
        return Ok(problems);
    }

    let keys = services.leader.recovery_keys().await?;
    for problem in recovery_key_problems(&keys, services.clock.now()) {
        problems.push(format!("{problem}; {}", recovery_key_remedy(&keys)));
    }
    let record = services.leader.rotation().await?;
    if record.phase != Phase::Idle {
        problems.push("the keys are being rotated; see `remuda rotate --status`".to_owned());
    } else if !record.removed_heads.is_empty() {
        let heads = joined(record.removed_heads.iter().map(|head| &head.name), ", ");
        problems.push(format!(
            "the disk of a removed head ({heads}) has keys that are still in use; run `remuda rotate`"
        ));
    }
    let behind = rotation::machines_behind(services, &record).len();
    if behind > 0 {
        problems.push(format!(
            "{behind} of the machines have yet to learn the new authority; see `remuda rotate --status`"
        ));
    }
    Ok(problems)
}

fn secrets_problem(registry: &Registry, user: &UserName) -> Option<String> {
    let names = registry.secrets.get(user)?.keys();
    let exposed: Vec<_> = names.filter(|name| registry.rotation.is_exposed(user, name)).collect();
    if exposed.is_empty() {
        return None;
    }
    Some(format!(
        "these secrets of yours are older than the cluster's keys, and should get new values: {}",
        joined(exposed, ", ")
    ))
}
