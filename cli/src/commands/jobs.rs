//! `jobs`, `show` and `cancel`.

use std::time::SystemTime;

use remuda_common::{
    api::{JOBS_PER_PAGE, JobFilter, JobState, JobSummary, JobView, TaskPage},
    ids::JobId,
    mistake::{Mistake, counted},
    spec::{JobSpec, RoleSpec},
    units::Span,
};

use crate::{
    client::Client,
    output::{self, Format, joined, or_dash},
};

fn run_time(job: &JobSummary) -> Option<Span> {
    let end = job.finished_at.unwrap_or_else(|| SystemTime::now().into());
    Some(end.since(job.started_at?).into())
}

pub async fn list(
    client: &Client,
    all: bool,
    finished: bool,
    format: Format,
) -> anyhow::Result<()> {
    let mut jobs: Vec<JobSummary> = Vec::new();
    loop {
        let filter =
            JobFilter { all, finished, after: jobs.last().map(|job| job.id.0), limit: None };
        let page: Vec<JobSummary> = client.call(client.get("jobs").query(&filter)).await?;
        let is_last = page.len() < JOBS_PER_PAGE;
        jobs.extend(page);
        if is_last {
            break;
        }
    }
    format.print(&jobs, |jobs| {
        let rows = jobs.iter().map(|job| {
            [
                job.id.to_string(),
                job.name.clone(),
                job.user.to_string(),
                job.class.to_string(),
                job.state.to_string(),
                job.gpu_count.map_or("a part".to_owned(), |gpus| gpus.to_string()),
                joined(job.nodes.iter().take(3), ",")
                    + &job
                        .nodes
                        .len()
                        .checked_sub(4)
                        .map(|more| format!(",+{}", more + 1))
                        .unwrap_or_default(),
                or_dash(run_time(job)),
                job.reason.clone().unwrap_or_default(),
            ]
        });
        output::table(
            ["ID", "NAME", "USER", "CLASS", "STATE", "GPUS", "NODE", "TIME", "REASON"],
            rows,
        )
    })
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
            ("command", or(command, "the image's own")),
            ("gpus", format!("{model}{}", role.gpus)),
            ("cpus", or(role.cpus.map(|cpus| cpus.to_string()), "its part of the node")),
            ("memory", or(role.memory.map(|size| size.to_string()), "its part of the node")),
            ("workdir", or(workdir, if role.image.is_some() { "the image's own" } else { "home" })),
        ]);
        rows.extend(role.gpu_memory.map(|size| ("gpu memory", size.to_string())));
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
    rows
}

pub async fn show(client: &Client, id: JobId, from: u32, format: Format) -> anyhow::Result<()> {
    let view: JobView =
        client.call(client.get(&format!("jobs/{id}")).query(&TaskPage { from })).await?;
    match view.summary.array {
        Some(counts) if counts.tasks as usize > view.tasks.len() => {
            output::note(format_args!(
                "these are {} of its {} tasks; `--from INDEX` shows others",
                view.tasks.len(),
                counts.tasks
            ));
        }
        None if from > 0 => {
            return Err(Mistake::new(format!("job {id} is no array, so it has no pages")).into());
        }
        _ => {}
    }
    format.print(&view, |JobView { summary: job, tasks, spec }| {
        let mut rows = vec![
            ("job", job.id.to_string()),
            ("name", job.name.clone()),
            ("user", job.user.to_string()),
            ("class", job.class.to_string()),
            ("state", job.state.to_string()),
            ("reason", or_dash(job.reason.as_ref())),
            ("submitted", job.submitted_at.to_string()),
            ("started", or_dash(job.started_at)),
            ("finished", or_dash(job.finished_at)),
            ("run time", or_dash(run_time(job))),
        ];
        rows.extend((job.preemptions > 0).then(|| ("preemptions", job.preemptions.to_string())));
        rows.extend(spec.iter().flat_map(spec_fields));
        let tasks = tasks.iter().map(|task| {
            [
                format!("{}.{}", task.role, task.index),
                task.state.to_string(),
                task.attempt.to_string(),
                or_dash(task.node.as_ref()),
                or_dash(task.cpus),
                or_dash(task.memory_bytes),
                or_dash(task.exit_code),
                task.gpu_share
                    .filter(|share| !share.is_whole())
                    .map(|share| format!("{share} of "))
                    .unwrap_or_default()
                    + &joined(&task.gpus, ","),
            ]
        });
        let header = ["TASK", "STATE", "ATTEMPT", "NODE", "CPUS", "MEMORY", "EXIT", "GPUS"];
        format!("{}\n\n{}", output::fields(rows), output::table(header, tasks))
    })
}

/// One id that cannot be cancelled does not spare the rest.
pub async fn cancel(client: &Client, ids: &[JobId], kill: bool) -> anyhow::Result<()> {
    let mut failure = None;
    for id in ids {
        match client.call::<JobView>(client.post(&format!("jobs/{id}/cancel?kill={kill}"))).await {
            Ok(JobView { summary: job, .. }) => match job.state {
                JobState::Succeeded | JobState::Failed => {
                    output::note(format_args!("job {id} had already {}", job.state));
                }
                _ => output::note(format_args!("job {id}: {}", or_dash(job.reason))),
            },
            Err(error) => failure.replace(error).into_iter().for_each(output::note),
        }
    }
    failure.map_or(Ok(()), |error| Err(error.into()))
}
