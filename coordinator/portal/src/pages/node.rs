//! One node: its GPUs and their health, outside processes, its score, and its drains.

use axum::{
    Extension,
    extract::{Path, rejection::PathRejection},
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::{
        monitoring::EventFilter,
        nodes::{GpuView, NodeView},
        portal::NodeDetail,
    },
    base::{error::UserError, ids::NodeName, time::Timestamp},
    node::{
        gpu_fault::ResumeRequest, maintenance::DrainRequest, score::ScoreParts, state::GpuState,
    },
};

use super::{jobs::job_table, log_level};
use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{
            self, JobNames, Tone, badge, card, empty_state, figures, gauge, heading, job_link,
            node_state,
        },
        form::WHOLE_FORM,
        format::{self, or_dash},
        table::{Column, row, table},
    },
};

type NodePath = Result<Path<NodeName>, PathRejection>;

const MAX_EVENTS_SHOWN: usize = 12;
const GPU_COLUMNS: &[Column] = &[
    Column::text("GPU"),
    Column::text("Model").hide_on_phones(),
    Column::text("State"),
    Column::text("Jobs"),
    Column::text("Utilisation"),
    Column::text("Memory").hide_on_phones(),
    Column::number("Heat").hide_on_phones(),
    Column::number("Power").hide_on_phones(),
    Column::number("ECC errors").hide_on_phones(),
];
const PROCESS_COLUMNS: &[Column] = &[
    Column::text("GPU"),
    Column::text("Process"),
    Column::text("Kind").hide_on_phones(),
    Column::number("GPU memory"),
];

fn summary(detail: &NodeDetail) -> Markup {
    let node = &detail.node;
    let labels: Vec<_> = node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let cpu_percent = detail.readings.as_ref().and_then(|(host, _)| host.cpu_percent);
    let driver =
        if node.fake { "pretended".to_owned() } else { or_dash(node.driver_version.as_ref()) };
    let items = [
        ("Pool", node.pool.to_string()),
        ("GPUs free", format!("{} of {}", node.gpus_free, node.gpus_total)),
        ("CPUs free", format!("{} of {}", node.cpus_free, node.cpus_total)),
        ("Memory free", format!("{} of {}", node.memory_free_bytes, node.memory_total_bytes)),
        ("CPU load", or_dash(cpu_percent.map(|percent| format!("{percent}%")))),
        ("Driver", driver),
        ("Labels", or_dash((!labels.is_empty()).then(|| labels.join(", ")))),
    ];
    html! {
        section.card #summary {
            p.status {
                span #state { (node_state(node.state)) }
                @if let Some(reason) = &node.reason { " " (format::prose(reason)) }
            }
            (figures(items))
            ul.problems { @for warning in &node.warnings { li.warn { (format::prose(warning)) } } }
        }
    }
}

fn gpu_state(node: &NodeView, gpu: &GpuView, may_resume: bool) -> Markup {
    let tone = match gpu.state {
        _ if gpu.is_faulty => Tone::Bad,
        GpuState::Free => Tone::Good,
        GpuState::Allocated => Tone::Active,
        GpuState::Unavailable => Tone::Off,
    };
    let is_out_of_service = gpu.is_faulty || gpu.drain.is_some();
    // A reason that the GPU only inherits from its node is at the top of the page already.
    let shows_reason = is_out_of_service || gpu.reason != node.reason;
    html! {
        (badge(tone, gpu.state))
        @if shows_reason {
            @if let Some(reason) = &gpu.reason { small { (reason) } }
        }
        @if may_resume && is_out_of_service {
            form method="post" {
                input type="hidden" name="resumed" value=(gpu.uuid);
                button.small name="do" value="resume" { "Resume GPU " (gpu.index) }
            }
        }
    }
}

fn gpu_row(detail: &NodeDetail, gpu: &GpuView, may_resume: bool) -> Vec<Markup> {
    let mut readings = detail.readings.iter().flat_map(|(_, readings)| readings);
    let reading = readings.find(|reading| reading.gpu.uuid == gpu.uuid);
    let celsius = reading.and_then(|reading| reading.temperature_celsius);
    let watts = reading.and_then(|reading| reading.power_watts);
    let ecc_errors = reading.and_then(|reading| reading.extended.uncorrected_ecc_errors);
    let utilisation = match gpu.utilization_percent {
        Some(percent) => gauge(percent.into(), 100.0, format_args!("{percent}%")),
        None => html! { "–" },
    };
    let memory = match (gpu.memory_used_bytes, gpu.memory_bytes) {
        (Some(used), Some(total)) => {
            gauge(used.0 as f64, total.0 as f64, format_args!("{used} of {total}"))
        }
        _ => html! { (or_dash(gpu.memory_bytes)) },
    };
    row![
        html! { span title=(gpu.uuid) { (gpu.index) } },
        or_dash(gpu.model.as_ref()),
        gpu_state(&detail.node, gpu, may_resume),
        html! { @for job in &gpu.jobs { (job_link(*job)) " " } },
        utilisation,
        memory,
        or_dash(celsius.map(|celsius| format!("{celsius} °C"))),
        or_dash(watts.map(|watts| format!("{watts:.0} W"))),
        or_dash(ecc_errors),
    ]
}

fn gpu_table(detail: &NodeDetail, may_resume: bool) -> Markup {
    if detail.gpus.is_empty() {
        let advice = format::prose("If it should, run `remuda doctor` there.");
        return empty_state("It has no GPUs", advice);
    }
    table(GPU_COLUMNS, detail.gpus.iter().map(|gpu| gpu_row(detail, gpu, may_resume)))
}

fn outside_processes(detail: &NodeDetail) -> Markup {
    let node = &detail.node;
    let mut rows = Vec::new();
    for gpu in &detail.gpus {
        for process in &gpu.outsiders {
            rows.push(row![gpu.index, process, process.owner, or_dash(process.memory_bytes)]);
        }
    }
    html! {
        @if rows.is_empty() { p.muted { "No process outside remuda is on its GPUs." } }
        @else { (table(PROCESS_COLUMNS, rows)) }
        @if node.outside_cpus.0 > 0 || node.outside_memory_bytes.0 > 0 {
            p { "Others keep taking " (node.outside_cpus) " CPUs and " (node.outside_memory_bytes) ", which no job is given." }
        }
    }
}

fn score(node: &NodeView, now: Timestamp) -> Markup {
    let ScoreParts { learnt, starts, pulls, transfers, load, .. } = node.score_parts;
    let rows = [
        row!["Learnt from how its starts have gone", learnt],
        row!["Starts in flight", starts],
        row!["Image pulls in flight", pulls],
        row!["Transfers in flight", transfers],
        row!["Load from outside remuda", load],
        row![html! { strong { "Total" } }, html! { strong { (node.score_parts.total()) } }],
    ];
    html! {
        (table(&[Column::text("Part"), Column::number("Points")], rows))
        p.muted {
            "0 is neutral. It has " (node.starts_in_flight) " of the " (node.starts_allowed)
            " starts that it may have at once."
            @if let Some(until) = node.back_off_until {
                " It is backing off, and is tried again " (format::relative(until, now)) "."
            }
        }
    }
}

fn maintenance_forms(visitor: &Visitor, detail: &NodeDetail) -> Markup {
    let form = &visitor.form;
    let mut indexes: Vec<_> = detail.gpus.iter().map(|gpu| gpu.index).collect();
    indexes.dedup();
    html! {
        form.fields #drain method="post" {
            input type="hidden" name="zone";
            (form.field("gpu", "GPU").choices(Some("the whole node"), indexes))
            (form.field("at", "From").example("now").help("Or `2h`, or `2031-05-17 09:00`."))
            (form.field("reason", "Reason"))
            div.buttons {
                button.danger name="do" value="drain" { "Drain" }
                span.muted { "Running jobs go on." }
            }
        }
        (log_level::form(form, "How much its agent logs"))
    }
}

async fn show(visitor: &Visitor, name: &NodeName) -> ApiResult<Page> {
    let detail = visitor.rest.call(routes::portal::node_detail(name)).await?;
    let filter = EventFilter {
        node: Some(name.clone()),
        limit: Some(MAX_EVENTS_SHOWN),
        ..EventFilter::default()
    };
    let events = visitor.rest.call(routes::list_events(&filter)).await?;
    let node = &detail.node;
    let may_change = visitor.may("POST", "/nodes/{name}/drain");
    let can_be_resumed = node.drain.is_some() || node.back_off_until.is_some();
    let body = html! {
        (heading(name.as_str(), html! {
            @if may_change && can_be_resumed {
                form method="post" { button.primary #resume name="do" value="resume" { "Resume" } }
            }
        }))
        (summary(&detail))
        (card("gpus", "GPUs", html! {}, gpu_table(&detail, may_change)))
        @if !detail.jobs.is_empty() { (card("jobs", "Jobs", html! {}, job_table(&detail.jobs, visitor.now))) }
        div.columns.even #details {
            (card("score", "Score", html! {}, score(node, visitor.now)))
            (card("outsiders", "Outside processes", html! {}, outside_processes(&detail)))
        }
        @if may_change { (card("maintenance", "Maintenance", html! {}, maintenance_forms(visitor, &detail))) }
        (card("events", "Events", html! {}, components::events(&events, JobNames::Shown)))
    };
    Ok(Page::new(name.as_str(), body).live().with_errors_of(&visitor.form))
}

pub async fn page(Extension(visitor): Extension<Visitor>, name: NodePath) -> ApiResult<Page> {
    let Path(name) = name?;
    show(&visitor, &name).await
}

async fn drain(visitor: &mut Visitor, name: &NodeName) -> Option<String> {
    let Visitor { rest, form, now, .. } = visitor;
    let zone = form.zone.clone();
    let at = form.parse_with("at", |text| Timestamp::typed(text, *now, &zone));
    if form.has_errors() {
        return None;
    }
    let request = DrainRequest { gpu: form.value("gpu"), at, reason: form.value("reason") };
    let result = rest.execute(routes::drain_node(name, &request)).await;
    let field = if at.is_some() { "at" } else { WHOLE_FORM };
    form.check(field, result)?;

    let subject = request.gpu.map_or("The node".to_owned(), |gpu| format!("GPU {gpu}"));
    let effect = if at.is_some() { "will be drained" } else { "takes no new jobs" };
    Some(format!("{subject} {effect}"))
}

async fn resume(visitor: &mut Visitor, name: &NodeName) -> Option<String> {
    let request = ResumeRequest { gpu: visitor.form.value("resumed") };
    let result = visitor.rest.execute(routes::resume_node(name, &request)).await;
    visitor.form.check(WHOLE_FORM, result)?;
    Some("It is back in service".to_owned())
}

pub async fn act(
    Extension(mut visitor): Extension<Visitor>,
    name: NodePath,
) -> ApiResult<Response> {
    let Path(name) = name?;
    // Each action returns the notice to show, or `None` after it has added an error to the form.
    let notice = match visitor.form.text("do") {
        "drain" => drain(&mut visitor, &name).await,
        "resume" => resume(&mut visitor, &name).await,
        log_level::ACTION => {
            log_level::set(&visitor.rest, &mut visitor.form, Some(name.clone())).await
        }
        _ => {
            visitor.form.add_error(WHOLE_FORM, UserError::new("a node has no such action"));
            None
        }
    };
    let Some(notice) = notice else { return Ok(show(&visitor, &name).await.into_response()) };
    visitor.portal.caches.cluster.clear();
    Ok(visitor.redirect(&format!("/nodes/{name}"), &notice))
}
