//! Keeps a job's variables encrypted in the journal, in snapshots and in history. They often hold
//! secrets, whether the job states them or inherits them from a shell.

use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use remuda_common::job::{
    environment::Environment,
    spec::{Accepted, JobSpec, RoleSpec},
};
use serde::{Deserialize, Serialize};

use super::vault::Vault;

/// The fastest level. Compressing makes up for what base64 adds, which keeps the journal small.
const COMPRESSION_LEVEL: i32 = 1;

/// A job's variables, in clear.
#[derive(Serialize, Deserialize)]
pub(crate) struct Variables {
    pub inherited: Environment,
    /// For each role, the values of its `env` in the order of their names.
    stated: Vec<Vec<String>>,
}

/// Whether a job has variables that are not encrypted.
pub(crate) fn are_in_clear(job: &Accepted) -> bool {
    job.sealed_env.is_none() && (!job.inherited_env.is_empty() || states_any(&job.spec))
}

/// Whether any role of a job sets a variable itself.
pub(crate) fn states_any(spec: &JobSpec) -> bool {
    spec.roles.iter().any(|role| !role.env.is_empty())
}

/// Moves a job's variables into its `sealed_env`. Only the names of stated variables stay in clear.
pub(crate) fn seal(vault: &Vault, job: &mut Accepted) -> anyhow::Result<()> {
    if !are_in_clear(job) {
        return Ok(());
    }
    let json = serde_json::to_vec(&Variables::in_clear(job))?;
    let compressed = zstd::bulk::compress(&json, COMPRESSION_LEVEL)
        .context("cannot compress the job's variables")?;
    let sealed = vault.seal_variables(&job.user.name, compressed)?;
    job.sealed_env = Some(STANDARD_NO_PAD.encode(sealed));
    job.inherited_env.clear();
    for value in job.spec.roles.iter_mut().flat_map(|role| role.env.values_mut()) {
        value.clear();
    }
    Ok(())
}

impl Variables {
    /// A job's variables, whether or not they are sealed. `None` if the vault cannot open them.
    pub fn of(vault: &Vault, job: &Accepted) -> Option<Self> {
        let Some(text) = &job.sealed_env else { return Some(Self::in_clear(job)) };
        let compressed =
            vault.open_variables(&job.user.name, STANDARD_NO_PAD.decode(text).ok()?)?;
        serde_json::from_slice(&zstd::decode_all(compressed.as_slice()).ok()?).ok()
    }

    fn in_clear(job: &Accepted) -> Self {
        let values = |role: &RoleSpec| role.env.values().cloned().collect();
        Self {
            inherited: job.inherited_env.clone(),
            stated: job.spec.roles.iter().map(values).collect(),
        }
    }

    /// Puts the values back into the role that has this position in its job.
    pub fn fill_role(&self, position: usize, role: &mut RoleSpec) {
        let values = self.stated.get(position).into_iter().flatten();
        for (slot, value) in role.env.values_mut().zip(values) {
            slot.clone_from(value);
        }
    }

    /// Puts the values back into every role of a job.
    pub fn fill(&self, spec: &mut JobSpec) {
        for (position, role) in spec.roles.iter_mut().enumerate() {
            self.fill_role(position, role);
        }
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::job::spec::Identity;

    use super::*;

    fn vault(key: &str) -> Vault {
        Vault::new(key, &"c".parse().unwrap()).unwrap()
    }

    #[test]
    fn sealed_variables_are_unreadable_and_open_as_they_were() {
        let env = |name: &str| Environment::from([(name.to_owned(), format!("hush-{name}"))]);
        let role = |name| RoleSpec { env: env(name), ..RoleSpec::default() };
        let spec = JobSpec { roles: vec![role("A"), role("B")], ..JobSpec::default() };
        let user = Identity { name: "ann".parse().unwrap(), uid: 1, gid: 1, home: None };
        let original = Accepted { inherited_env: env("C"), ..Accepted::new(user, spec) };

        let mut job = original.clone();
        seal(&vault("k"), &mut job).unwrap();
        assert!(!serde_json::to_string(&job).unwrap().contains("hush-"));
        assert!(Variables::of(&vault("other"), &job).is_none());
        for stored in [&job, &original] {
            let variables = Variables::of(&vault("k"), stored).unwrap();
            let mut spec = stored.spec.clone();
            variables.fill(&mut spec);
            assert_eq!((&spec, &variables.inherited), (&original.spec, &original.inherited_env));
        }
    }
}
