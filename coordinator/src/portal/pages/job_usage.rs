//! What one attempt uses, against what it was given.

use maud::{Markup, html};
use remuda_common::{
    api::{
        jobs::{JobView, TaskView},
        monitoring::{TaskFigures, TaskHistory, TaskPoint},
    },
    base::units::{Bytes, Seconds},
};

use super::job::task_name;
use crate::portal::{
    Answer, Visitor,
    chart::{Chart, Series, Stroke},
    parts,
};

struct Measure {
    title: &'static str,
    unit: fn(f64) -> String,
    used: fn(&TaskFigures) -> Option<f64>,
    given: Option<f64>,
}

fn chart(Measure { title, unit, used, given }: Measure, points: &[TaskPoint]) -> Option<Chart> {
    let period = [points.first()?.time, points.last()?.time];
    let points: Vec<_> = points.iter().map(|point| (point.time, used(&point.figures))).collect();
    points.iter().find_map(|(_, value)| *value)?;
    let limit = given.map(|given| Series {
        label: "given",
        stroke: Stroke::Limit,
        points: period.map(|at| (at, Some(given))).into(),
    });
    let length = Seconds::from(period[1].since(period[0]));
    Some(Chart {
        title,
        period,
        times: [0, 1, 2].map(|halves| {
            let at = length.share(halves, 2);
            if length.0 < 600 { at.to_string() } else { parts::roughly(at) }
        }),
        unit,
        series: [Series { label: "used", stroke: Stroke::Used, points }]
            .into_iter()
            .chain(limit)
            .collect(),
    })
}

fn measures(job: &JobView, task: &TaskView) -> [Measure; 4] {
    let size = |bytes| Bytes(bytes as u64).to_string();
    let role = job.spec.iter().flat_map(|spec| &spec.roles).find(|role| role.name == task.role);
    let has_part = task.gpu_share.is_some_and(|share| !share.is_whole());
    [
        Measure {
            title: "GPU utilisation",
            unit: |percent| format!("{percent:.0}%"),
            used: |it| it.gpu_percent.map(f64::from),
            given: task.gpu_share.map(|share| share.count() * 100.0),
        },
        Measure {
            title: "GPU memory",
            unit: size,
            used: |it| it.gpu_memory_used_bytes.map(|bytes| bytes.0 as f64),
            given: role.and_then(|role| role.gpu_memory).filter(|_| has_part).map(|it| it.0 as f64),
        },
        Measure {
            title: "CPUs",
            unit: |cpus| ((cpus * 100.0).round() / 100.0).to_string(),
            used: |it| it.cpus_used.map(|cpus| cpus.count()),
            given: task.cpus.map(|cpus| cpus.count()),
        },
        Measure {
            title: "Memory",
            unit: size,
            used: |it| it.memory_used_bytes.map(|bytes| bytes.0 as f64),
            given: task.memory_bytes.map(|bytes| bytes.0 as f64),
        },
    ]
}

pub async fn card(
    visitor: &Visitor,
    job: &JobView,
    task: &TaskView,
    attempt: u32,
) -> Answer<Markup> {
    let path = format!("portal/jobs/{}/usage?task={}", job.summary.id, task.id);
    let all: Vec<TaskHistory> = visitor.api.get(&path).await?;
    let own = all.iter().find(|it| it.attempt == attempt).filter(|it| it.points.len() > 1);
    let points = own.map_or(&[][..], |own| &own.points);
    let charts: Vec<_> =
        measures(job, task).into_iter().filter_map(|it| chart(it, points)).collect();
    let body = html! {
        @if !job.verdicts.is_empty() {
            ul.plain.verdicts { @for verdict in &job.verdicts { li { (parts::prose(verdict)) } } }
        }
        @if !charts.is_empty() { div.charts { @for chart in &charts { (chart) } } }
        @else if task.state.is_final() || attempt < task.attempt {
            p.muted { "There are no charts of this attempt: it was brief, or its samples have made way for newer ones." }
        } @else { p.loading { "Waiting for samples. They come within half a minute of its start." } }
    };
    Ok(parts::card(
        "usage",
        "Use against request",
        html! { span.muted { "Task " (task_name(job, task)) } },
        body,
    ))
}
