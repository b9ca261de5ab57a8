//! `jobs`, `show` and `trace`.

use std::time::SystemTime;

use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::jobs::{JOBS_PER_PAGE, JobFilter, JobSummary, JobView, TaskPage, TaskView, TraceLine},
    base::{
        error::UserError,
        ids::{JobId, NodeName},
    },
    job::spec::spec_fields,
};

use crate::output::{self, Format, joined, or_dash};

/// How many of a job's nodes the list of jobs names.
const NODES_SHOWN: usize = 3;

/// Every page of the jobs that pass a filter.
pub async fn fetch_all(client: &Client, mut filter: JobFilter) -> Result<Vec<JobSummary>, Error> {
    let mut jobs = Vec::new();
    loop {
        let page = client.call(routes::list_jobs(&filter)).await?;
        let is_last = page.len() < JOBS_PER_PAGE;
        filter.after = page.last().map(|job| job.id.0);
        jobs.extend(page);
        if is_last {
            return Ok(jobs);
        }
    }
}

fn run_time(job: &JobSummary) -> String {
    or_dash(job.run_time(SystemTime::now().into()))
}

fn first_nodes(nodes: &[NodeName]) -> String {
    let shown = joined(nodes.iter().take(NODES_SHOWN), ",");
    match nodes.len().saturating_sub(NODES_SHOWN) {
        0 => shown,
        more => format!("{shown},+{more}"),
    }
}

fn job_table(jobs: &[JobSummary]) -> String {
    let rows = jobs.iter().map(|job| {
        [
            job.id.to_string(),
            job.name.clone(),
            job.user.to_string(),
            job.class.to_string(),
            job.state.to_string(),
            job.gpu_count.map_or("a part".to_owned(), |gpus| gpus.to_string()),
            first_nodes(&job.nodes),
            run_time(job),
            job.reason.clone().unwrap_or_default(),
        ]
    });
    output::table(["ID", "NAME", "USER", "CLASS", "STATE", "GPUS", "NODE", "TIME", "REASON"], rows)
}

/// `jobs`.
pub async fn list(client: &Client, filter: JobFilter, format: Format) -> anyhow::Result<()> {
    let jobs = fetch_all(client, filter).await?;
    format.print(jobs.as_slice(), job_table)
}

fn task_name(task: &TaskView) -> String {
    format!("{}.{}", task.role, task.index)
}

fn job_fields(view: &JobView) -> String {
    let job = &view.summary;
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
        ("run time", run_time(job)),
    ];
    if job.preemptions > 0 {
        rows.push(("preemptions", job.preemptions.to_string()));
    }
    if job.retries > 0 {
        rows.push(("retried", job.retries.to_string()));
    }
    if let Some(user) = &job.held_by {
        rows.push(("held by", user.to_string()));
    }
    if let Some(spec) = &view.spec {
        rows.extend(spec_fields(spec));
        rows.extend(job.fetch_advice(spec).map(|advice| ("results", advice)));
    } else if let Some(commands) = &view.commands {
        for (role, words) in commands {
            rows.push(("command", format!("{role}: {}", shell_words::join(words))));
        }
    }
    for task in &view.tasks {
        for note in &task.notes {
            rows.push(("note", format!("{}: {note}", task_name(task))));
        }
    }
    for verdict in &view.verdicts {
        rows.push(("verdict", verdict.clone()));
    }
    output::fields(rows)
}

fn task_gpus(task: &TaskView) -> String {
    let gpus = joined(&task.gpus, ",");
    match task.gpu_share {
        Some(share) if !share.is_whole() => format!("{share} of {gpus}"),
        _ => gpus,
    }
}

fn task_table(tasks: &[TaskView]) -> String {
    let rows = tasks.iter().map(|task| {
        [
            task_name(task),
            task.state.to_string(),
            task.attempt.to_string(),
            or_dash(task.node.as_ref()),
            or_dash(task.score_parts),
            or_dash(task.cpus),
            or_dash(task.memory_bytes),
            or_dash(task.exit_code),
            task_gpus(task),
        ]
    });
    let header =
        ["TASK", "STATE", "ATTEMPT", "NODE", "NODE'S SCORE", "CPUS", "MEMORY", "EXIT", "GPUS"];
    output::table(header, rows)
}

/// `None` if no task's usage has been measured.
fn usage_table(tasks: &[TaskView]) -> Option<String> {
    let mut rows = Vec::new();
    for task in tasks {
        let Some(used) = &task.used else { continue };
        rows.push([
            task_name(task),
            or_dash(used.peak_cpus),
            or_dash(used.peak_memory_bytes),
            or_dash(used.peak_gpu_memory_bytes),
            output::percent(used.peak_gpu_percent),
            output::percent(used.mean_gpu_percent),
        ]);
    }
    let header =
        ["TASK", "PEAK CPUS", "PEAK MEMORY", "PEAK GPU MEMORY", "PEAK GPU USE", "MEAN GPU USE"];
    if rows.is_empty() { None } else { Some(output::table(header, rows)) }
}

fn describe_job(view: &JobView) -> String {
    let mut sections = vec![job_fields(view), task_table(&view.tasks)];
    sections.extend(usage_table(&view.tasks));
    sections.join("\n\n")
}

/// `show`. For an array, `from` is the index of the first task to list.
pub async fn show(client: &Client, id: JobId, from: u32, format: Format) -> anyhow::Result<()> {
    let view = client.call(routes::show_job(id, &TaskPage { from })).await?;
    match view.summary.array {
        Some(counts) if counts.tasks as usize > view.tasks.len() => {
            output::note(format_args!(
                "these are {} of its {} tasks; `--from INDEX` shows others",
                view.tasks.len(),
                counts.tasks
            ));
        }
        None if from > 0 => {
            return Err(UserError::new(format!("job {id} is no array, so it has no pages")).into());
        }
        _ => {}
    }
    format.print(&view, describe_job)
}

fn trace_table(lines: &[TraceLine]) -> String {
    let rows = lines.iter().map(|line| {
        [
            line.time.to_string(),
            format!("{:.3}s", line.time.since(lines[0].time).as_secs_f64()),
            line.node.as_ref().map_or("scheduler".to_owned(), ToString::to_string),
            line.message.clone(),
        ]
    });
    output::table(["TIME", "AFTER", "WHERE", "WHAT"], rows)
}

/// `trace`.
pub async fn trace(client: &Client, id: JobId, format: Format) -> anyhow::Result<()> {
    let lines = client.call(routes::job_trace(id)).await?;
    if lines.is_empty() {
        output::note(format_args!("job {id} has no trace; `--trace` at submission records one"));
    }
    format.print(lines.as_slice(), trace_table)
}
