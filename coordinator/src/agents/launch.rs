//! Builds everything that an agent needs in order to start one attempt. No I/O.

use std::sync::Arc;

use remuda_common::{
    base::{
        ids::{AttemptId, NodeName, SecretName},
        secrets::{self, Secret},
    },
    job::{
        network::Gang,
        slurm::{Output, ScriptContext},
        spec::RoleSpec,
    },
    protocol::agent::{InitMode, Launch, LaunchReply, Network, Staging},
};
use remuda_scheduler::{Attempt, Job};

use super::fence;
use crate::{
    auth::{
        variables::Variables,
        vault::{KEY_FILE, Vault},
    },
    config::Config,
    ha::Endpoints,
    leader::Cluster,
};

/// Answers agents' requests to launch. An attempt's spec and secrets are fetched apart from the
/// desired sets, which keeps those sets small.
pub(crate) struct LaunchBuilder {
    pub config: Arc<Config>,
    pub vault: Arc<Vault>,
    pub endpoints: Endpoints,
}

/// Why an attempt cannot be launched, as its user will read it.
type Refusal = String;

/// What a task runs, which differs for the tasks of a Slurm script.
struct Program {
    main: InitMode,
    variables: Vec<(String, String)>,
    output: Option<Output>,
}

impl LaunchBuilder {
    /// Returns `None` if the attempt is not live on this node.
    pub fn answer(&self, cluster: &Cluster, node: &NodeName, id: AttemptId) -> Option<LaunchReply> {
        let (job, attempt) = cluster.scheduler().state().live_attempt(id)?;
        if attempt.grant.node != *node {
            return None;
        }
        Some(match self.build(cluster, job, attempt) {
            Ok(launch) => LaunchReply::Accepted(launch.into()),
            Err(refusal) => LaunchReply::Refused(refusal),
        })
    }

    fn build(&self, cluster: &Cluster, job: &Job, attempt: &Attempt) -> Result<Launch, Refusal> {
        let state = cluster.scheduler().state();
        let accepted = &job.accepted;
        let spec = &accepted.spec;
        let grant = &attempt.grant;
        let peers = state.peers_of(attempt.id);
        let own = peers.iter().find(|peer| peer.role == grant.role && peer.index == attempt.index);
        let (Some(role), Some(own)) = (spec.roles.get(grant.role), own) else {
            return Err("it is no task of its job".to_owned());
        };
        let gang = Gang { job: job.id, spec, peers: &peers, own };
        let program = self.program(cluster, job, attempt, role, &gang);

        let mut secrets = Vec::new();
        for name in &spec.secrets {
            secrets.push((name.clone(), self.secret(cluster, job, name)?));
        }
        let staging = if spec.files.is_empty() {
            None
        } else {
            Some(self.staging(cluster, job, attempt, role, &gang)?)
        };
        let variables = Variables::of(&self.vault, accepted).ok_or_else(|| {
            format!(
                "its variables cannot be decrypted, since the coordinator's {KEY_FILE} has changed"
            )
        })?;
        let mut role_with_values = role.clone();
        variables.fill_role(grant.role, &mut role_with_values);
        // A task in an image has the image's environment, and not that of its submitter's shell.
        let inherited_env =
            if role.image.is_none() { variables.inherited } else { Default::default() };
        let mut process = accepted.process.clone();
        if attempt.id.task != spec.input_task() {
            process.stdin = None;
        }
        // An older agent would refuse this key, so it travels as `is_followed`.
        process.attached = false;
        let class = state.policy().classes.get(&job.class());
        Ok(Launch {
            user: accepted.user.clone(),
            role: role_with_values,
            index: attempt.index,
            replicas: replicas(job, attempt),
            inherited_env,
            process,
            is_followed: accepted.process.attached,
            time_limit: spec.time_limit,
            cpus: grant.cpus,
            memory: grant.memory,
            enforce_memory: class.is_none_or(|class| class.enforce_memory),
            grace: spec.grace,
            signal: spec.signal,
            output: program.output,
            allowed: self.config.allow_list(&accepted.user),
            gang_env: gang.addresses().into_iter().chain(program.variables).collect(),
            secrets: secrets.into_iter().collect(),
            registry_login: self.registry_login(cluster, job, role)?,
            network: attempt.ports.map(|ports| Network {
                ports,
                hosts: gang.hosts(),
                colocated: job.colocated_with(attempt),
            }),
            main: program.main,
            staging,
            fence: cluster
                .registry()
                .mark_key
                .map(|key| fence::of_attempt(&self.config.limits, key, state, job, attempt)),
            endpoint: self.endpoints.with_token(self.vault.attempt_token(attempt.id)),
            is_traced: spec.trace,
        })
    }

    fn program(
        &self,
        cluster: &Cluster,
        job: &Job,
        attempt: &Attempt,
        role: &RoleSpec,
        gang: &Gang<'_>,
    ) -> Program {
        let spec = gang.spec;
        let stated_output = spec.output_of(job.id, &role.name, attempt.index).map(|path| Output {
            path,
            errors: None,
            appends: attempt.id.number > 1,
        });
        let Some(batch) = spec.slurm.as_deref() else {
            let main = if spec.shell { InitMode::Terminal } else { InitMode::Command };
            let variables = gang.frameworks().into_iter().collect();
            return Program { main, variables, output: stated_output };
        };
        let allocation = ScriptContext {
            gang,
            batch,
            user: &job.accepted.user,
            class: job.slurm_class_names(cluster.scheduler().state().policy()),
            array_index: job.is_array().then_some(attempt.index),
            attempt: attempt.id.number,
            cpus: attempt.grant.cpus,
            memory: attempt.grant.memory,
        };
        // Only the first task runs the script. The others wait for its `srun` steps.
        let runs_script = gang.peers.first() == Some(gang.own);
        Program {
            main: InitMode::Slurm {
                script: runs_script.then(|| (batch.script.clone(), batch.arguments.clone())),
                step_key: self
                    .vault
                    .step_key(job.id, cluster.registry().rotation.old_step_key(attempt.id)),
                warning: batch.warning,
            },
            variables: allocation.environment().into_iter().collect(),
            output: runs_script.then(|| stated_output.unwrap_or_else(|| allocation.output())),
        }
    }

    fn staging(
        &self,
        cluster: &Cluster,
        job: &Job,
        attempt: &Attempt,
        role: &RoleSpec,
        gang: &Gang<'_>,
    ) -> Result<Staging, Refusal> {
        let spec = gang.spec;
        let first_job = spec.retry_of.unwrap_or(job.id);
        let git_login = match spec.files.git().and_then(|git| git.secret.as_ref()) {
            Some(name) => Some(self.secret(cluster, job, name)?),
            None => None,
        };
        let first_awaited =
            gang.peers.iter().find(|peer| spec.is_awaited(0, peer.role, peer.index));
        Ok(Staging {
            files: spec.files.of_task(job.id, first_job, role, gang.own.index, job.is_array()),
            git_login,
            largest_checkpoint: self.config.store.largest_checkpoint,
            saves_checkpoint_on_success: true,
            is_in_gang: job.is_in_gang(attempt),
            must_produce_outputs: spec.last_stage() == 0
                && first_awaited.is_none_or(|first| first == gang.own),
        })
    }

    /// The user's login at the registry of the role's image, if they have stored one.
    fn registry_login(
        &self,
        cluster: &Cluster,
        job: &Job,
        role: &RoleSpec,
    ) -> Result<Option<Secret>, Refusal> {
        if let Some(image) = &role.image
            && let Ok(name) = secrets::of_registry(secrets::registry_of(image))
            && cluster.registry().secret(&job.accepted.user.name, &name).is_some()
        {
            return Ok(Some(self.secret(cluster, job, &name)?));
        }
        Ok(None)
    }

    /// Decrypts a secret of the job's user.
    fn secret(&self, cluster: &Cluster, job: &Job, name: &SecretName) -> Result<Secret, Refusal> {
        let user = &job.accepted.user.name;
        // The secrets under the user's name are another person's once the name has passed on.
        if !cluster.registry().accounts.is_current_owner(user, job.id) {
            return Err(format!("its user is an earlier {user}, whose secrets are gone"));
        }
        let Some(sealed) = cluster.registry().secret(user, name) else {
            return Err(format!("the secret {name} has been removed"));
        };
        self.vault.open(user, name, sealed).ok_or_else(|| {
            format!("the secret {name} must be set again, since the coordinator's {KEY_FILE} has changed")
        })
    }
}

/// The number of tasks in an attempt's role, as the task is told it.
fn replicas(job: &Job, attempt: &Attempt) -> u32 {
    if let Some(array) = &job.accepted.spec.array {
        return array.count();
    }
    // A task that was started on its own no longer counts once it has ended.
    let counts = |other: &&Attempt| {
        other.grant.role == attempt.grant.role && (!other.is_alone || other.exit.is_none())
    };
    job.attempts().filter(counts).count() as u32
}
