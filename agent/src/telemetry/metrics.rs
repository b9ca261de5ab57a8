//! The agent's page for Prometheus.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use anyhow::Context;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use remuda_common::{
    VERSION,
    api::monitoring::TaskFigures,
    base::{
        ids::NodeName,
        metrics_page::{CONTENT_TYPE, Page},
        units::Bytes,
    },
    protocol::telemetry::{AttemptUsage, GpuReading, NodeUsage, ProcessOwner, Throttle},
};
use tokio::{net::TcpListener, sync::watch};

use super::dcgm;
use crate::{
    base::Capacity,
    gpu::{GpuBackend, incidents::Incidents, task_usage::RunningTask},
};

type Labels = Vec<(&'static str, String)>;

/// What the page shows.
pub struct MetricSources {
    pub node: NodeName,
    pub gpu_backend: Arc<dyn GpuBackend>,
    pub usage: watch::Receiver<Option<NodeUsage>>,
    pub running: watch::Receiver<Vec<RunningTask>>,
    pub incidents: watch::Receiver<Incidents>,
    pub external_load: watch::Receiver<Capacity>,
}

/// Binds the address in the agent's configuration, if it has one.
pub async fn listen(address: Option<SocketAddr>) -> anyhow::Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let listener = TcpListener::bind(address).await;
    Ok(Some(listener.with_context(|| format!("cannot serve metrics on {address}"))?))
}

pub async fn serve(listener: Option<TcpListener>, sources: MetricSources) -> anyhow::Result<()> {
    let Some(listener) = listener else { return Ok(()) };
    let router = Router::new().route("/metrics", get(scrape)).with_state(Arc::new(sources));
    Ok(axum::serve(listener, router).await?)
}

async fn scrape(State(sources): State<Arc<MetricSources>>) -> Response {
    match page(&sources).into_text() {
        Ok(text) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

fn bytes(value: Option<Bytes>) -> Option<f64> {
    value.map(|bytes| bytes.0 as f64)
}

/// Labels that list the jobs and the users of some tasks. Prometheus keeps the label `job` for itself.
fn holder_labels(tasks: &[&RunningTask]) -> Labels {
    let assignments = || tasks.iter().map(|task| &task.assignment);
    let jobs: BTreeSet<_> = assignments().map(|assignment| assignment.id.job.to_string()).collect();
    let users: BTreeSet<_> = assignments()
        .filter_map(|assignment| assignment.user.as_ref())
        .map(ToString::to_string)
        .collect();
    let join = |values: BTreeSet<String>| values.into_iter().collect::<Vec<_>>().join(",");
    vec![("job_id", join(jobs)), ("user", join(users))]
}

fn page(sources: &MetricSources) -> Page {
    let mut page = Page::default();
    let node_label = ("node", sources.node.to_string());
    let labels = [node_label.clone(), ("version", VERSION.to_owned())];
    page.add("remuda_agent_info", "The agent's version.", &labels, 1.0);

    let usage = sources.usage.borrow();
    let running = sources.running.borrow();
    let incidents = sources.incidents.borrow();
    let Some(usage) = &*usage else { return page };
    add_host(&mut page, std::slice::from_ref(&node_label), usage, *sources.external_load.borrow());
    for reading in &usage.gpus {
        let holds_gpu = |task: &&RunningTask| task.assignment.gpus.contains(&reading.gpu.uuid);
        let holders: Vec<_> = running.iter().filter(holds_gpu).collect();
        let mut labels = vec![node_label.clone()];
        labels.extend(dcgm::labels(
            &sources.node,
            reading,
            sources.gpu_backend.device_name(reading),
        ));
        labels.extend(holder_labels(&holders));
        dcgm::add_metrics(&mut page, &labels, reading, &incidents);
        add_gpu_health(&mut page, &labels, reading);
    }
    for ((card, xid), seen) in &incidents.xids {
        let labels = [node_label.clone(), ("UUID", card.to_string()), ("xid", xid.to_string())];
        let help = "Xid events since the agent started.";
        page.add("remuda_gpu_xids_total", help, &labels, seen.count as f64);
    }
    for attempt in &usage.attempts {
        let Some(task) = running.iter().find(|task| task.assignment.id == attempt.id()) else {
            continue;
        };
        let mut labels = vec![node_label.clone()];
        labels.extend(holder_labels(&[task]));
        labels.push(("task", attempt.task.to_string()));
        labels.push(("attempt", attempt.attempt.to_string()));
        add_task(&mut page, &labels, attempt);
    }
    page
}

fn add_host(
    page: &mut Page,
    labels: &[(&str, String)],
    usage: &NodeUsage,
    external_load: Capacity,
) {
    let host = usage.host;
    for (name, help, value) in [
        (
            "remuda_agent_sample_timestamp_seconds",
            "When these figures were taken.",
            Some(usage.time.millis() as f64 / 1000.0),
        ),
        (
            "remuda_host_cpu_busy_ratio",
            "Of all CPUs.",
            host.cpu_percent.map(|percent| f64::from(percent) / 100.0),
        ),
        (
            "remuda_host_memory_bytes",
            "All of the host's memory.",
            bytes(Some(host.memory_total_bytes)),
        ),
        (
            "remuda_host_memory_used_bytes",
            "Memory in use, by anything.",
            bytes(Some(host.memory_used_bytes)),
        ),
        (
            "remuda_host_outside_cpus",
            "CPUs lost to use outside remuda.",
            Some(external_load.cpus.count()),
        ),
        (
            "remuda_host_outside_memory_bytes",
            "Memory lost to use outside remuda.",
            bytes(Some(external_load.memory)),
        ),
    ] {
        page.add(name, help, labels, value);
    }
}

fn add_gpu_health(page: &mut Page, labels: &[(&str, String)], reading: &GpuReading) {
    let outsiders = reading.processes.as_ref().map(|processes| {
        processes.iter().filter(|process| process.owner == ProcessOwner::Outsider).count() as f64
    });
    page.add(
        "remuda_gpu_outside_processes",
        "Processes on it that remuda did not start.",
        labels,
        outsiders,
    );
    for cause in Throttle::ALL {
        let labels = [labels, &[("cause", cause.to_string())]].concat();
        page.add(
            "remuda_gpu_throttled",
            "1 while it is slowed down.",
            &labels,
            f64::from(reading.extended.throttled_by.contains(cause)),
        );
    }
}

fn add_task(page: &mut Page, labels: &[(&str, String)], attempt: &AttemptUsage) {
    let figures = TaskFigures::from(&attempt.now);
    for (name, help, value) in [
        (
            "remuda_task_cpus_used",
            "CPUs that it keeps busy.",
            figures.cpus_used.map(|cpus| cpus.count()),
        ),
        (
            "remuda_task_memory_used_bytes",
            "Less the file cache that it can spare.",
            bytes(figures.memory_used_bytes),
        ),
        (
            "remuda_task_received_bytes_per_second",
            "On a network of its own.",
            bytes(figures.received_bytes_per_s),
        ),
        (
            "remuda_task_sent_bytes_per_second",
            "On a network of its own.",
            bytes(figures.sent_bytes_per_s),
        ),
        (
            "remuda_task_gpu_busy_ratio",
            "The mean of its GPUs.",
            figures.gpu_percent.map(|percent| f64::from(percent) / 100.0),
        ),
        (
            "remuda_task_gpu_memory_used_bytes",
            "The sum of its GPUs.",
            bytes(figures.gpu_memory_used_bytes),
        ),
    ] {
        page.add(name, help, labels, value);
    }
}

#[cfg(test)]
#[test]
fn a_gpu_that_nobody_holds_has_empty_holder_labels() {
    assert_eq!(holder_labels(&[]), [("job_id", String::new()), ("user", String::new())]);
}
