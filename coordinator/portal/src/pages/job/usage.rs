//! The card that charts what one attempt uses, against what it was given.

use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::{
        jobs::{JobView, TaskView},
        monitoring::{TaskFigures, TaskPoint},
        portal::TaskQuery,
    },
    base::units::{Bytes, Seconds},
};

use super::tasks::task_name;
use crate::{
    rest::ApiResult,
    session::Visitor,
    ui::{
        chart::{Chart, LineStyle, Point, Series},
        components, format,
    },
};

/// What one chart shows.
struct Metric {
    title: &'static str,
    format_value: fn(f64) -> String,
    used: fn(&TaskFigures) -> Option<f64>,
    given: Option<f64>,
}

fn metrics(job: &JobView, task: &TaskView) -> [Metric; 4] {
    let format_bytes = |bytes| Bytes(bytes as u64).to_string();
    let role = job.spec.iter().flat_map(|spec| &spec.roles).find(|role| role.name == task.role);
    // Only a task that shares its GPU is limited in GPU memory.
    let shares_gpu = task.gpu_share.is_some_and(|share| !share.is_whole());
    let gpu_memory_limit = if shares_gpu { role.and_then(|role| role.gpu_memory) } else { None };
    [
        Metric {
            title: "GPU utilisation",
            format_value: |percent| format!("{percent:.0}%"),
            used: |figures| figures.gpu_percent.map(f64::from),
            given: task.gpu_share.map(|share| share.count() * 100.0),
        },
        Metric {
            title: "GPU memory",
            format_value: format_bytes,
            used: |figures| figures.gpu_memory_used_bytes.map(|bytes| bytes.0 as f64),
            given: gpu_memory_limit.map(|bytes| bytes.0 as f64),
        },
        Metric {
            title: "CPUs",
            format_value: |cpus| ((cpus * 100.0).round() / 100.0).to_string(),
            used: |figures| figures.cpus_used.map(|cpus| cpus.count()),
            given: task.cpus.map(|cpus| cpus.count()),
        },
        Metric {
            title: "Memory",
            format_value: format_bytes,
            used: |figures| figures.memory_used_bytes.map(|bytes| bytes.0 as f64),
            given: task.memory_bytes.map(|bytes| bytes.0 as f64),
        },
    ]
}

/// Labels that count the time since the first sample.
fn time_labels(span: Seconds) -> [String; 3] {
    let times = [Seconds(0), span.share(1, 2), span];
    if span < Seconds::minutes(10) {
        times.map(|time| time.to_string())
    } else {
        times.map(format::roughly)
    }
}

/// Returns `None` unless there are two samples or more, and one of them has the metric.
fn chart(metric: &Metric, samples: &[TaskPoint]) -> Option<Chart> {
    let [first, .., last] = samples else { return None };
    let points: Vec<_> = samples
        .iter()
        .map(|sample| Point { time: sample.time, value: (metric.used)(&sample.figures) })
        .collect();
    if points.iter().all(|point| point.value.is_none()) {
        return None;
    }

    let mut series = vec![Series { label: "used", style: LineStyle::Used, points }];
    if metric.given.is_some() {
        let ends = [first.time, last.time].map(|time| Point { time, value: metric.given });
        series.push(Series { label: "given", style: LineStyle::Limit, points: ends.into() });
    }
    Some(Chart {
        title: metric.title,
        start: first.time,
        end: last.time,
        time_labels: time_labels(last.time.since(first.time).into()),
        format_value: metric.format_value,
        series,
    })
}

pub async fn card(
    visitor: &Visitor,
    job: &JobView,
    task: &TaskView,
    attempt: u32,
) -> ApiResult<Markup> {
    let query = TaskQuery { task: task.id };
    let histories = visitor.rest.call(routes::portal::task_usage(job.summary.id, &query)).await?;
    let history = histories.into_iter().find(|history| history.attempt == attempt);
    let samples = history.map(|history| history.points).unwrap_or_default();
    let charts: Vec<_> =
        metrics(job, task).iter().filter_map(|metric| chart(metric, &samples)).collect();

    let has_ended = task.state.is_final() || attempt < task.attempt;
    let body = html! {
        @if !job.verdicts.is_empty() {
            ul.plain.verdicts { @for verdict in &job.verdicts { li { (format::prose(verdict)) } } }
        }
        @if !charts.is_empty() {
            div.charts { @for chart in &charts { (chart) } }
        } @else if has_ended {
            p.muted { "There are no charts of this attempt: it was brief, or its samples have made way for newer ones." }
        } @else {
            p.loading { "Waiting for samples. They come within half a minute of its start." }
        }
    };
    let subtitle = html! { span.muted { "Task " (task_name(job, task)) } };
    Ok(components::card("usage", "Use against request", subtitle, body))
}
