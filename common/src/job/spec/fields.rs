//! What a job asks for, as `show`, a dry run and the portal list it.

use crate::{
    base::{
        text::{counted, joined},
        units::Bytes,
    },
    job::{
        files::{Input, WORKSPACE},
        spec::{JobSpec, RoleSpec},
    },
};

fn sized(size: Option<Bytes>, is_auto: bool) -> Option<String> {
    match (size, is_auto) {
        (Some(size), true) => Some(format!("auto: {size}")),
        (None, true) => Some("auto, with no earlier run to go by".to_owned()),
        (size, false) => size.map(|size| size.to_string()),
    }
}

pub fn spec_fields(spec: &JobSpec) -> Vec<(&'static str, String)> {
    let or = |stated: Option<String>, default: &str| stated.unwrap_or_else(|| default.to_owned());
    let mut rows = Vec::new();
    for role in &spec.roles {
        let command = Some(shell_words::join(&role.command)).filter(|line| !line.is_empty());
        let model = role.gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
        let workdir = role.workdir.as_ref().map(|path| path.display().to_string());
        if spec.most_tasks() > 1 {
            let range = role.max_replicas.map(|most| format!(" to {most}")).unwrap_or_default();
            let apart = match role {
                RoleSpec { one_per_node: true, .. } => ", one on each node",
                RoleSpec { elastic: true, .. } => ", elastic",
                _ => "",
            };
            rows.push((
                "role",
                format!(
                    "{}: {}{apart}",
                    role.name,
                    counted(format_args!("{}{range}", role.replicas), "task")
                ),
            ));
        }
        rows.extend([
            ("image", or(role.image.clone(), "none: the node's own software")),
            (
                "command",
                or(
                    command,
                    match () {
                        () if spec.slurm.is_some() => "a Slurm script",
                        () if role.entrypoint.is_some() => "none",
                        () if spec.shell => "a shell",
                        () => "the image's own",
                    },
                ),
            ),
            (
                "gpus",
                if role.demand().devices() > 0 && role.gpus.0 == 0 {
                    format!("{model}a part of one")
                } else {
                    format!("{model}{}", role.gpus)
                },
            ),
            ("cpus", or(role.cpus.map(|cpus| cpus.to_string()), "its part of the node")),
            ("memory", or(sized(role.memory, role.auto_memory), "its part of the node")),
            (
                "workdir",
                or(
                    workdir,
                    match () {
                        () if spec.files.has_workspace(role) => WORKSPACE,
                        () if role.image.is_some() => "the image's own",
                        () => "home",
                    },
                ),
            ),
        ]);
        rows.extend(
            role.auxiliary
                .then(|| ("auxiliary", "stopped when the others have finished".to_owned())),
        );
        if let Some(entrypoint) = &role.entrypoint {
            rows.push(("entrypoint", shell_words::quote(entrypoint).into_owned()));
        }
        rows.extend(role.cuda.map(|version| ("cuda", format!("{version} or later"))));
        rows.extend((!role.after.is_empty()).then(|| ("after", joined(&role.after, ", "))));
        rows.extend(
            (!role.features.is_empty()).then(|| ("constraint", joined(&role.features, "&"))),
        );
        rows.extend(sized(role.gpu_memory, role.auto_gpu_memory).map(|size| ("gpu memory", size)));
        rows.extend(role.labels.iter().map(|(key, value)| ("label", format!("{key}={value}"))));
        for (label, nodes) in [("hosts", &role.hosts), ("exclude", &role.exclude)] {
            rows.extend((!nodes.is_empty()).then(|| (label, joined(nodes, ","))));
        }
        rows.extend(role.mounts.iter().map(|mount| ("mount", mount.to_string())));
        rows.extend(role.env.iter().map(|(name, value)| ("env", format!("{name}={value}"))));
    }
    rows.push(("time limit", or(spec.time_limit.map(|limit| limit.to_string()), "none")));
    rows.push(("grace", format!("{}, after SIG{}", spec.grace, spec.signal)));
    rows.extend(spec.array.iter().map(|array| ("array", array.to_string())));
    rows.extend(spec.pool.iter().map(|pool| ("pool", pool.to_string())));
    rows.extend(spec.booking.map(|booking| ("booking", booking.to_string())));
    rows.extend(spec.opportunistic.then(|| ("preempted", "first: it is opportunistic".to_owned())));
    rows.extend(spec.no_preempt.then(|| ("preempted", "never".to_owned())));
    rows.push(("priority", spec.priority.to_string()));
    rows.extend(spec.deadline.map(|at| ("deadline", format!("{at:#}"))));
    rows.extend((spec.most_tasks() > 1).then(|| ("locality", spec.locality.to_string())));
    rows.extend(spec.output.iter().map(|path| ("output", path.display().to_string())));
    rows.extend(spec.exclusive.then(|| ("nodes", "whole ones".to_owned())));
    rows.extend(files_and_pipeline(spec));
    rows
}

fn describe_input(Input { source, to, sha256, unpack }: &Input) -> String {
    let verb = if *unpack { "unpacked in" } else { "at" };
    let checked = sha256.map(|digest| format!(", with SHA-256 {digest}"));
    format!("{source}, {verb} {to}{}", checked.unwrap_or_default())
}

fn files_and_pipeline(spec: &JobSpec) -> Vec<(&'static str, String)> {
    let files = &spec.files;
    let mut rows = Vec::new();
    rows.extend(files.workspace.iter().map(|workspace| ("workspace", workspace.to_string())));
    rows.extend(files.inputs.iter().map(|input| ("input", describe_input(input))));
    rows.extend((!files.outputs.is_empty()).then(|| ("outputs", joined(&files.outputs, ", "))));
    rows.extend(files.checkpoint.iter().map(|directory| ("checkpoint", directory.to_string())));
    rows.extend((!spec.secrets.is_empty()).then(|| ("secrets", joined(&spec.secrets, ", "))));
    rows.extend((!spec.ports.is_empty()).then(|| ("ports", joined(&spec.ports, ", "))));
    rows.extend(spec.lead.iter().map(|role| ("lead", role.to_string())));
    rows.extend((!spec.after.jobs.is_empty()).then(|| {
        ("waits for", joined(&spec.after.jobs, if spec.after.any_one { ", or " } else { ", " }))
    }));
    rows.extend((spec.retries.count > 0).then(|| {
        ("retries", format!("up to {}, the first after {}", spec.retries.count, spec.retries.delay))
    }));
    rows.extend(spec.retries.on_node_loss.map(|choice| ("on node loss", choice.to_string())));
    rows.extend(spec.retry_of.map(|job| ("retry of", format!("job {job}"))));
    rows.extend(spec.speculate.then(|| ("stragglers", "get one duplicate".to_owned())));
    rows.extend(spec.webhook.iter().map(|url| ("webhook", url.to_string())));
    rows
}
