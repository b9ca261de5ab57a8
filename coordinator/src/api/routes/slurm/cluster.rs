//! The cluster in Slurm's terms. A class is a partition, an account and a QOS.

use axum::{Json, extract::State};
use remuda_common::{
    api::slurm::{Association, Partition, SlurmCluster, SlurmNode},
    base::ids::ClassName,
    policy::{Class, Policy},
};

use crate::api::{
    ApiError, Services, Shared,
    server::access::{Caller, identity_for_scheduling},
};

/// The classes that the caller may use, with their usual one first.
async fn classes_of(services: &Services, caller: &Caller) -> Result<Vec<ClassName>, ApiError> {
    let user = caller.name().clone();
    if services.leader.accounts().user(&user).is_some() {
        identity_for_scheduling(services, &user).await?;
    }
    Ok(services.leader.read(move |cluster| cluster.scheduler().classes_of(&user)).await?)
}

/// Of several classes that share a partition's name, the first describes it.
fn partitions(policy: &Policy, own_classes: &[ClassName], nodes: &[SlurmNode]) -> Vec<Partition> {
    let own = own_classes.iter().filter_map(|name| policy.classes.get_key_value(name));
    let mut partitions: Vec<Partition> = Vec::new();
    for (class_name, class) in own.chain(&policy.classes) {
        let is_in_pool = |node: &SlurmNode| {
            policy.pool_and_ancestors(&node.view.pool).any(|pool| *pool == class.pool)
        };
        for name in Class::slurm_names(class_name, &class.partitions) {
            if partitions.iter().any(|partition| partition.name == name) {
                continue;
            }
            partitions.push(Partition {
                name,
                is_default: partitions.is_empty(),
                is_up: !policy.paused,
                default_time: class.default_time,
                max_time: class.max_time,
                nodes: (0..nodes.len()).filter(|position| is_in_pool(&nodes[*position])).collect(),
            });
        }
    }
    partitions
}

pub(crate) async fn show(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<SlurmCluster>, ApiError> {
    let now = services.clock.now();
    let nodes = services.leader.read_nodes(move |cluster, name| {
        let mut models: Vec<_> =
            cluster.scheduler().gpus_of(name).into_iter().map(|gpu| gpu.model).collect();
        models.dedup();
        let gpu_model = if models.len() == 1 { models.pop().flatten() } else { None };
        Some(SlurmNode { view: cluster.node(now, name)?, gpu_model })
    });
    let nodes: Vec<_> = nodes.await?.into_iter().flatten().collect();
    let own_classes = classes_of(&services, &caller).await?;
    let partitions = partitions(&services.leader.policy(), &own_classes, &nodes);
    Ok(Json(SlurmCluster { partitions, nodes }))
}

pub(crate) async fn associations(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<Vec<Association>>, ApiError> {
    let own_classes = classes_of(&services, &caller).await?;
    let policy = services.leader.policy();
    let mut associations = Vec::new();
    for (name, class) in own_classes.iter().filter_map(|name| policy.classes.get_key_value(name)) {
        for account in Class::slurm_names(name, &class.accounts) {
            associations.push(Association {
                user: caller.name().clone(),
                account,
                is_default: associations.is_empty(),
                qos: Class::slurm_names(name, &class.qos),
                weight: class.weight,
            });
        }
    }
    Ok(Json(associations))
}
