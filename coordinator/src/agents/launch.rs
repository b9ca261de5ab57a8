//! What an agent is told when it asks for one attempt. No I/O.

use remuda_common::{
    base::{
        ids::{AttemptId, NodeName, SecretName},
        secrets::{self, Secret},
    },
    job::{
        network::Gang,
        process::ProcessSettings,
        slurm::{Allocation, Output},
    },
    protocol::agent::{Launch, LaunchAnswer, Main, Network, Staging},
};
use remuda_scheduler::{Attempt, Job};

use crate::{Services, auth::vault::KEY_FILE, leader::Cluster};

pub(crate) fn answer(
    services: &Services,
    cluster: &Cluster,
    node: &NodeName,
    id: AttemptId,
) -> Option<LaunchAnswer> {
    let live = cluster.scheduler().state().live_attempt(id);
    let (job, attempt) = live.filter(|(_, live)| live.grant.node == *node)?;
    Some(
        launch(services, cluster, job, attempt)
            .map_or_else(LaunchAnswer::Refused, |launch| LaunchAnswer::Go(launch.into())),
    )
}

fn replicas(job: &Job, attempt: &Attempt) -> u32 {
    let is_beside = |other: &&Attempt| {
        other.grant.role == attempt.grant.role && (!other.is_alone || other.exit.is_none())
    };
    job.accepted
        .spec
        .array
        .as_ref()
        .map_or_else(|| job.attempts().filter(is_beside).count() as u32, |array| array.count())
}

fn launch(
    services: &Services,
    cluster: &Cluster,
    job: &Job,
    attempt: &Attempt,
) -> Result<Launch, String> {
    let state = cluster.scheduler().state();
    let user = &job.accepted.user;
    let spec = &job.accepted.spec;
    let grant = &attempt.grant;
    let index = attempt.index;
    let peers = state.peers_of(attempt.id);
    let own = peers.iter().find(|peer| (peer.role, peer.index) == (grant.role, index));
    let (role, own) = spec.roles.get(grant.role).zip(own).ok_or("it is no task of its job")?;
    let gang = Gang { job: job.id, spec, peers: &peers, own };

    let secret = |name: &SecretName| -> Result<Secret, String> {
        let sealed = cluster
            .registry()
            .secret(&user.name, name)
            .ok_or_else(|| format!("the secret {name} has been removed"))?;
        let value = services.vault.open(&user.name, name, sealed);
        value.ok_or_else(|| format!("the secret {name} must be set again, since the coordinator's {KEY_FILE} has changed"))
    };
    let registry = role
        .image
        .as_ref()
        .and_then(|image| secrets::of_registry(secrets::registry_of(image)).ok());
    let registry = registry.filter(|name| cluster.registry().secret(&user.name, name).is_some());

    let stated_output = spec.output_of(job.id, &role.name, index).map(|path| Output {
        path,
        errors: None,
        appends: attempt.id.number > 1,
    });
    let (main, variables, output) = match spec.slurm.as_deref() {
        None => (
            if spec.shell { Main::Terminal } else { Main::Command },
            gang.frameworks(),
            stated_output,
        ),
        Some(batch) => {
            let array_index = job.is_array().then_some(index);
            let is_first = peers.first() == Some(own);
            let allocation = Allocation {
                gang: &gang,
                batch,
                user: &user.name,
                array_index,
                attempt: attempt.id.number,
                cpus: grant.cpus,
                memory: grant.memory,
            };
            let script = is_first.then(|| (batch.script.clone(), batch.arguments.clone()));
            let main = Main::Slurm {
                script,
                step_key: services.vault.step_key(job.id),
                warning: batch.warning,
            };
            (
                main,
                allocation.environment(),
                is_first.then(|| stated_output.unwrap_or_else(|| allocation.output())),
            )
        }
    };
    let staging = Staging {
        files: spec.files.of_task(
            job.id,
            spec.retry_of.unwrap_or(job.id),
            role,
            index,
            job.is_array(),
        ),
        git_login: spec.files.git().and_then(|git| git.secret.as_ref()).map(secret).transpose()?,
        largest_checkpoint: services.config.store.largest_checkpoint,
        job_goes_on: peers.len() > 1 || job.stage < spec.last_stage(),
        owes_outputs: spec.last_stage() == 0
            && peers
                .iter()
                .find(|peer| spec.is_awaited(0, peer.role, peer.index))
                .is_none_or(|first| first == own),
    };
    Ok(Launch {
        user: user.clone(),
        role: role.clone(),
        index,
        replicas: replicas(job, attempt),
        inherited_env: if role.image.is_none() {
            job.accepted.inherited_env.clone()
        } else {
            Default::default()
        },
        process: ProcessSettings {
            stdin: job.accepted.process.stdin.filter(|_| attempt.id.task == spec.input_task()),
            ..job.accepted.process.clone()
        },
        time_limit: spec.time_limit,
        cpus: grant.cpus,
        memory: grant.memory,
        enforce_memory: state
            .policy()
            .classes
            .get(&job.class())
            .is_none_or(|class| class.enforce_memory),
        grace: spec.grace,
        signal: spec.signal,
        output,
        allowed: services.config.allow_list(user),
        gang_env: gang.addresses().into_iter().chain(variables).collect(),
        secrets: spec
            .secrets
            .iter()
            .map(|name| Ok((name.clone(), secret(name)?)))
            .collect::<Result<_, String>>()?,
        registry_login: registry.as_ref().map(secret).transpose()?,
        network: attempt.ports.map(|ports| Network {
            ports,
            hosts: gang.hosts(),
            colocated: job.colocated_with(attempt),
        }),
        main,
        staging: (!spec.files.is_empty()).then_some(staging),
        link: services.link(services.vault.attempt_token(attempt.id)),
        is_traced: spec.trace,
    })
}
