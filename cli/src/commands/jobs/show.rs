//! `jobs`, `show` and `trace`.

use std::time::SystemTime;

use remuda_common::{
    api::jobs::{JOBS_PER_PAGE, JobFilter, JobSummary, JobView, TaskPage, TaskView, TraceLine},
    base::{error::UserError, ids::JobId},
    job::spec::spec_fields,
};

use crate::{
    client::Client,
    output::{self, Format, joined, or_dash},
};

pub async fn fetch_all(
    client: &Client,
    all: bool,
    finished: bool,
) -> anyhow::Result<Vec<JobSummary>> {
    let mut jobs: Vec<JobSummary> = Vec::new();
    loop {
        let filter =
            JobFilter { all, finished, after: jobs.last().map(|job| job.id.0), limit: None };
        let page: Vec<JobSummary> = client.call(client.get("jobs").query(&filter)).await?;
        let is_last = page.len() < JOBS_PER_PAGE;
        jobs.extend(page);
        if is_last {
            return Ok(jobs);
        }
    }
}

pub async fn list(
    client: &Client,
    all: bool,
    finished: bool,
    format: Format,
) -> anyhow::Result<()> {
    format.print(&fetch_all(client, all, finished).await?, |jobs| {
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
                or_dash(job.run_time(SystemTime::now().into())),
                job.reason.clone().unwrap_or_default(),
            ]
        });
        output::table(
            ["ID", "NAME", "USER", "CLASS", "STATE", "GPUS", "NODE", "TIME", "REASON"],
            rows,
        )
    })
}

fn peaks(tasks: &[TaskView]) -> Option<String> {
    let rows = tasks.iter().filter_map(|task| {
        let used = task.used.as_ref()?;
        Some([
            format!("{}.{}", task.role, task.index),
            or_dash(used.peak_cpus),
            or_dash(used.peak_memory_bytes),
            or_dash(used.peak_gpu_memory_bytes),
            output::percent(used.peak_gpu_percent),
            output::percent(used.mean_gpu_percent),
        ])
    });
    let header =
        ["TASK", "PEAK CPUS", "PEAK MEMORY", "PEAK GPU MEMORY", "PEAK GPU USE", "MEAN GPU USE"];
    rows.clone().next().map(|_| output::table(header, rows))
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
            return Err(UserError::new(format!("job {id} is no array, so it has no pages")).into());
        }
        _ => {}
    }
    format.print(&view, |JobView { summary: job, tasks, spec, verdicts, commands }| {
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
            ("run time", or_dash(job.run_time(SystemTime::now().into()))),
        ];
        rows.extend((job.preemptions > 0).then(|| ("preemptions", job.preemptions.to_string())));
        rows.extend((job.retries > 0).then(|| ("retried", job.retries.to_string())));
        rows.extend(job.held_by.iter().map(|by| ("held by", by.to_string())));
        rows.extend(spec.iter().flat_map(spec_fields));
        let of_others = commands.iter().flatten().filter(|_| spec.is_none());
        rows.extend(
            of_others
                .map(|(role, words)| ("command", format!("{role}: {}", shell_words::join(words)))),
        );
        rows.extend(tasks.iter().flat_map(|task| {
            task.notes.iter().map(|note| ("note", format!("{}.{}: {note}", task.role, task.index)))
        }));
        rows.extend(verdicts.iter().map(|verdict| ("verdict", verdict.clone())));
        let peaks = peaks(tasks);
        let tasks = tasks.iter().map(|task| {
            [
                format!("{}.{}", task.role, task.index),
                task.state.to_string(),
                task.attempt.to_string(),
                or_dash(task.node.as_ref()),
                or_dash(task.score_parts),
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
        let header =
            ["TASK", "STATE", "ATTEMPT", "NODE", "NODE'S SCORE", "CPUS", "MEMORY", "EXIT", "GPUS"];
        joined(
            [output::fields(rows), output::table(header, tasks)].into_iter().chain(peaks),
            "\n\n",
        )
    })
}

pub async fn trace(client: &Client, id: JobId, format: Format) -> anyhow::Result<()> {
    let lines: Vec<TraceLine> = client.call(client.get(&format!("jobs/{id}/trace"))).await?;
    if lines.is_empty() {
        output::note(format_args!("job {id} has no trace; `--trace` at submission records one"));
    }
    format.print(&lines, |lines| {
        let rows = lines.iter().map(|line| {
            let by = line.node.as_ref().map_or("scheduler".to_owned(), ToString::to_string);
            [
                line.time.to_string(),
                format!("{:.3}s", line.time.since(lines[0].time).as_secs_f64()),
                by,
                line.message.clone(),
            ]
        });
        output::table(["TIME", "AFTER", "WHERE", "WHAT"], rows)
    })
}
