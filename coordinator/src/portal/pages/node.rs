//! One node: its GPUs, their health, who else is on them, its score, and its drains.

use axum::{
    Extension,
    extract::{Path, rejection::PathRejection},
    http::Method,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_common::{
    api::{
        monitoring::LoggedEvent,
        nodes::{GpuView, NodeView},
        portal::NodeDetail,
    },
    base::{error::UserError, ids::NodeName, text::joined, time::Timestamp},
    node::{
        gpu_fault::ResumeRequest, maintenance::DrainRequest, score::ScoreParts, state::GpuState,
    },
};

use super::{jobs, log_level};
use crate::portal::{
    Answer, Page, Visit, Visitor,
    form::WHOLE,
    parts::{self, card, or_dash, row},
};

type NodePath = Result<Path<NodeName>, PathRejection>;

fn summary(NodeDetail { node, readings, .. }: &NodeDetail) -> Markup {
    let labels = node.labels.iter().map(|(key, value)| format!("{key}={value}"));
    let host = readings.as_ref().map(|(host, _)| host);
    let figures = [
        ("Pool", node.pool.to_string()),
        ("GPUs free", format!("{} of {}", node.gpus_free, node.gpus_total)),
        ("CPUs free", format!("{} of {}", node.cpus_free, node.cpus_total)),
        ("Memory free", format!("{} of {}", node.memory_free_bytes, node.memory_total_bytes)),
        ("CPU load", or_dash(host.and_then(|it| it.cpu_percent).map(|it| format!("{it}%")))),
        (
            "Driver",
            if node.fake { "pretended".to_owned() } else { or_dash(node.driver_version.as_ref()) },
        ),
        ("Labels", or_dash((!node.labels.is_empty()).then(|| joined(labels, ", ")))),
    ];
    html! {
        section.card #summary {
            p.status { span #state { (parts::node_state(node.state)) } @if let Some(reason) = &node.reason { " " (parts::prose(reason)) } }
            dl.figures { @for (label, value) in figures { div { dt { (label) } dd { (value) } } } }
            ul.problems { @for warning in &node.warnings { li.warn { (parts::prose(warning)) } } }
        }
    }
}

fn gpus(detail: &NodeDetail, may_resume: bool) -> Markup {
    let line = |gpu: &GpuView| {
        let readings = detail.readings.iter().flat_map(|(_, readings)| readings);
        let reading = readings.into_iter().find(|reading| reading.gpu.uuid == gpu.uuid);
        let tone = match gpu.state {
            _ if gpu.is_faulty => "bad",
            GpuState::Free => "good",
            GpuState::Allocated => "active",
            GpuState::Unavailable => "off",
        };
        let remark = gpu
            .reason
            .as_ref()
            .filter(|_| gpu.reason != detail.node.reason || gpu.is_faulty || gpu.drain.is_some());
        let state = html! {
            (parts::badge(tone, gpu.state))
            @if let Some(remark) = remark { small { (remark) } }
            @if may_resume && (gpu.is_faulty || gpu.drain.is_some()) {
                form method="post" {
                    input type="hidden" name="resumed" value=(gpu.uuid);
                    button.small name="do" value="resume" { "Resume GPU " (gpu.index) }
                }
            }
        };
        let memory = match gpu.memory_used_bytes.zip(gpu.memory_bytes) {
            Some((used, all)) => {
                parts::gauge(used.0 as f64, all.0 as f64, format_args!("{used} of {all}"))
            }
            None => html! { (or_dash(gpu.memory_bytes)) },
        };
        let busy =
            gpu.utilization_percent.map(|it| parts::gauge(it.into(), 100.0, format_args!("{it}%")));
        row![
            html! { span title=(gpu.uuid) { (gpu.index) } },
            or_dash(gpu.model.as_ref()),
            state,
            html! { @for job in &gpu.jobs { (parts::job_link(*job)) " " } },
            busy.unwrap_or_else(|| html! { "–" }),
            memory,
            or_dash(reading.and_then(|it| it.temperature_celsius).map(|it| format!("{it} °C"))),
            or_dash(reading.and_then(|it| it.power_watts).map(|it| format!("{it:.0} W"))),
            or_dash(reading.and_then(|it| it.vitals.uncorrected_ecc_errors)),
        ]
    };
    let headings = [
        "GPU",
        "Model?",
        "State",
        "Jobs",
        "Utilisation",
        "Memory?",
        "#Heat?",
        "#Power?",
        "#ECC errors?",
    ];
    if detail.gpus.is_empty() {
        parts::empty("It has no GPUs", parts::prose("If it should, run `remuda doctor` there."))
    } else {
        parts::table(&headings, detail.gpus.iter().map(line))
    }
}

fn outsiders(NodeDetail { node, gpus, .. }: &NodeDetail) -> Markup {
    let processes = gpus.iter().flat_map(|gpu| gpu.outsiders.iter().map(move |it| (gpu.index, it)));
    let rows: Vec<_> =
        processes.map(|(gpu, it)| row![gpu, it, it.owner, or_dash(it.memory_bytes)]).collect();
    html! {
        @if rows.is_empty() { p.muted { "No process outside remuda is on its GPUs." } }
        @else { (parts::table(&["GPU", "Process", "Kind?", "#GPU memory"], rows)) }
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
        (parts::table(&["Part", "#Points"], rows))
        p.muted {
            "0 is neutral. It has " (node.starts_in_flight) " of the " (node.starts_allowed) " starts that it may have at once."
            @if let Some(until) = node.back_off_until { " It is backing off, and is tried again " (parts::relative(until, now)) "." }
        }
    }
}

fn upkeep(visitor: &Visitor, detail: &NodeDetail) -> Markup {
    let form = &visitor.form;
    let mut indexes: Vec<_> = detail.gpus.iter().map(|gpu| gpu.index).collect();
    indexes.dedup();
    html! {
        form.fields #drain method="post" {
            input type="hidden" name="zone";
            (form.field("gpu", "GPU").choices(Some("the whole node"), indexes))
            (form.field("at", "From").example("now").help("Or `2h`, or `2031-05-17 09:00`."))
            (form.field("reason", "Reason"))
            div.buttons { button.danger name="do" value="drain" { "Drain" } span.muted { "Running jobs go on." } }
        }
        (log_level::form(form, "How much its agent logs"))
    }
}

async fn show(visitor: &Visitor, name: &NodeName) -> Answer {
    let detail: NodeDetail = visitor.api.get(&format!("portal/nodes/{name}")).await?;
    let events: Vec<LoggedEvent> = visitor.api.get(&format!("events?node={name}&limit=12")).await?;
    let node = &detail.node;
    let may_change = visitor.may("POST", "/nodes/{name}/drain");
    let is_held_back = node.drain.is_some() || node.back_off_until.is_some();
    let body = html! {
        (parts::heading(name.as_str(), html! {
            @if may_change && is_held_back {
                form method="post" { button.primary #resume name="do" value="resume" { "Resume" } }
            }
        }))
        (summary(&detail))
        (card("gpus", "GPUs", html! {}, gpus(&detail, may_change)))
        @if !detail.jobs.is_empty() { (card("jobs", "Jobs", html! {}, jobs::table(&detail.jobs, visitor.now))) }
        div.columns.even #details {
            (card("score", "Score", html! {}, score(node, visitor.now)))
            (card("outsiders", "Outside processes", html! {}, outsiders(&detail)))
        }
        @if may_change { (card("upkeep", "Maintenance", html! {}, upkeep(visitor, &detail))) }
        (card("events", "Events", html! {}, parts::events(&events, true)))
    };
    Ok(Page::new(name.as_str(), body).live().with(&visitor.form))
}

pub async fn page(Extension(visitor): Visit, name: NodePath) -> Answer {
    show(&visitor, &name?.0).await
}

async fn change(visitor: &mut Visitor, name: &NodeName) -> Option<String> {
    let Visitor { api, form, now, .. } = visitor;
    match form.text("do") {
        "drain" => {
            let zone = form.zone.clone();
            let at = form.read_with("at", |text| Timestamp::typed(text, *now, &zone));
            let request =
                DrainRequest { gpu: form.stated("gpu"), at, reason: form.stated("reason") };
            form.if_sound()?;
            let field = if at.is_some() { "at" } else { WHOLE };
            form.check(
                field,
                api.change(Method::POST, &format!("nodes/{name}/drain"), &request).await,
            )?;
            let what = request.gpu.map_or("The node".to_owned(), |gpu| format!("GPU {gpu}"));
            Some(format!(
                "{what} {}",
                if at.is_some() { "will be drained" } else { "takes no new jobs" }
            ))
        }
        "resume" => {
            let request = ResumeRequest { gpu: form.stated("resumed") };
            form.check(
                WHOLE,
                api.change(Method::POST, &format!("nodes/{name}/resume"), &request).await,
            )?;
            Some("It is back in service".to_owned())
        }
        log_level::ACTION => log_level::set(api, form, Some(name.clone())).await,
        _ => form.check(WHOLE, Err(UserError::new("a node has no such action").into())),
    }
}

pub async fn act(Extension(mut visitor): Visit, name: NodePath) -> Answer<Response> {
    let name = name?.0;
    let Some(notice) = change(&mut visitor, &name).await else {
        return Ok(show(&visitor, &name).await.into_response());
    };
    visitor.portal.panorama.clear();
    Ok(visitor.done(&format!("/nodes/{name}"), &notice))
}
