//! The agent's page for Prometheus: remuda's own names, and dcgm-exporter's.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Context;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use remuda_common::{
    VERSION,
    api::monitoring::TaskFigures,
    base::{
        metrics_page::{CONTENT_TYPE, Page},
        units::Bytes,
    },
    protocol::telemetry::{AttemptUsage, GpuReading, ProcessOwner, Throttle},
};
use tokio::net::TcpListener;

use crate::{Node, gpu::incidents::Incidents, telemetry::usage::Task};

pub(crate) async fn serve(node: &Arc<Node>) -> anyhow::Result<()> {
    let Some(address) = node.config.metrics else { return Ok(()) };
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot serve metrics on {address}"))?;
    let scrape = async |State(node): State<Arc<Node>>| match page(&node).into_text() {
        Ok(text) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    };
    Ok(axum::serve(listener, Router::new().route("/metrics", get(scrape)).with_state(node.clone()))
        .await?)
}

fn bytes(value: Option<Bytes>) -> Option<f64> {
    value.map(|bytes| bytes.0 as f64)
}

/// `job` is Prometheus's own label, for what it scrapes.
fn holders<'a>(tasks: impl Iterator<Item = &'a Task> + Clone) -> [(&'static str, String); 2] {
    let joined = |all: BTreeSet<String>| Vec::from_iter(all).join(",");
    [
        ("job_id", joined(tasks.clone().map(|task| task.assignment.id.job.to_string()).collect())),
        (
            "user",
            joined(
                tasks.filter_map(|task| Some(task.assignment.user.as_ref()?.to_string())).collect(),
            ),
        ),
    ]
}

fn page(node: &Node) -> Page {
    let mut page = Page::default();
    let own = [("node", node.name.to_string())];
    page.add(
        "remuda_agent_info",
        "The agent's version.",
        &[own[0].clone(), ("version", VERSION.to_owned())],
        1.0,
    );
    let usage = node.usage.borrow();
    let running = node.running.borrow();
    let incidents = node.incidents.borrow();
    let Some(usage) = &*usage else { return page };
    let host = usage.host;
    let (outside_cpus, outside_memory) = *node.outside.borrow();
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
            Some(outside_cpus.count()),
        ),
        (
            "remuda_host_outside_memory_bytes",
            "Memory lost to use outside remuda.",
            bytes(Some(outside_memory)),
        ),
    ] {
        page.add(name, help, &own, value);
    }
    for reading in &usage.gpus {
        let tasks = running.iter().filter(|task| task.assignment.gpus.contains(&reading.gpu.uuid));
        let labels = [&own[..], &gpu_labels(node, reading), &holders(tasks)].concat();
        add_dcgm(&mut page, &labels, reading, &incidents);
        add_health(&mut page, &labels, reading);
    }
    for ((card, xid), (count, _)) in &incidents.xids {
        let labels = [own[0].clone(), ("UUID", card.to_string()), ("xid", xid.to_string())];
        page.add(
            "remuda_gpu_xids_total",
            "Xid events since the agent started.",
            &labels,
            *count as f64,
        );
    }
    for attempt in &usage.attempts {
        let Some(task) = running.iter().find(|task| task.assignment.id == attempt.id()) else {
            continue;
        };
        let of_task =
            [("task", attempt.task.to_string()), ("attempt", attempt.attempt.to_string())];
        add_task(&mut page, &[&own[..], &holders([task].into_iter()), &of_task].concat(), attempt);
    }
    page
}

fn gpu_labels(node: &Node, reading: &GpuReading) -> [(&'static str, String); 10] {
    let (model, profile) = reading.gpu.model_and_profile();
    let slice = reading.gpu.slice_of.as_ref().map(|_| reading.gpu.uuid.to_string());
    [
        ("gpu", reading.gpu.index.to_string()),
        ("UUID", reading.gpu.card().to_string()),
        ("pci_bus_id", reading.vitals.pci_bus_id.clone().unwrap_or_default()),
        ("device", reading.minor.map(|minor| format!("nvidia{minor}")).unwrap_or_default()),
        // promtool refuses dcgm-exporter's `modelName`. The scrape configuration restores it.
        ("model_name", model.to_owned()),
        // dcgm-exporter has renamed this label, and dashboards use either.
        ("Hostname", node.name.to_string()),
        ("hostname", node.name.to_string()),
        ("GPU_I_ID", reading.instance.map(|[id, _]| id.to_string()).unwrap_or_default()),
        ("GPU_I_PROFILE", profile.to_owned()),
        ("slice", slice.unwrap_or_default()),
    ]
}

fn add_dcgm(
    page: &mut Page,
    labels: &[(&str, String)],
    reading: &GpuReading,
    incidents: &Incidents,
) {
    let vitals = &reading.vitals;
    let rows = reading.vitals.remapped_rows;
    let used = reading.memory_used_bytes;
    let reserved = vitals.memory_reserved_bytes;
    let number = |value: Option<u32>| value.map(f64::from);
    let count = |value: Option<u64>| value.map(|count| count as f64);
    let mebibytes = |value: Option<Bytes>| value.map(|bytes| (bytes.0 >> 20) as f64);
    let own_xids = incidents.xids.iter().filter(|((card, _), _)| card == reading.gpu.card());
    let last_xid = own_xids.max_by_key(|(_, (_, at))| *at).map_or(0, |((_, xid), _)| *xid);
    for (name, help, value) in [
        (
            "DCGM_FI_DEV_GPU_UTIL",
            "How busy the GPU is, in percent.",
            number(reading.utilization_percent),
        ),
        (
            "DCGM_FI_DEV_MEM_COPY_UTIL",
            "How busy its memory is, in percent.",
            number(vitals.memory_busy_percent),
        ),
        (
            "DCGM_FI_DEV_ENC_UTIL",
            "How busy its encoder is, in percent.",
            number(vitals.encoder_percent),
        ),
        (
            "DCGM_FI_DEV_DEC_UTIL",
            "How busy its decoder is, in percent.",
            number(vitals.decoder_percent),
        ),
        ("DCGM_FI_DEV_FB_USED", "MiB of its memory in use.", mebibytes(used)),
        (
            "DCGM_FI_DEV_FB_FREE",
            "MiB of its memory that programs can still have.",
            mebibytes(
                reading
                    .gpu
                    .memory
                    .zip(used)
                    .map(|(all, used)| all - used - reserved.unwrap_or_default()),
            ),
        ),
        (
            "DCGM_FI_DEV_FB_RESERVED",
            "MiB of its memory that the driver keeps.",
            mebibytes(reserved),
        ),
        (
            "DCGM_FI_DEV_GPU_TEMP",
            "Degrees Celsius of its chip.",
            number(reading.temperature_celsius),
        ),
        (
            "DCGM_FI_DEV_MEMORY_TEMP",
            "Degrees Celsius of its memory.",
            number(vitals.memory_temperature_celsius),
        ),
        ("DCGM_FI_DEV_POWER_USAGE", "Watts that it draws.", reading.power_watts),
        (
            "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
            "Millijoules since the driver was loaded.",
            count(vitals.energy_millijoules),
        ),
        ("DCGM_FI_DEV_SM_CLOCK", "MHz of its multiprocessors.", number(vitals.sm_clock_mhz)),
        ("DCGM_FI_DEV_MEM_CLOCK", "MHz of its memory.", number(vitals.memory_clock_mhz)),
        (
            "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL",
            "Corrected ECC errors since the driver was loaded.",
            count(vitals.corrected_ecc_errors),
        ),
        (
            "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL",
            "Uncorrected ECC errors since the driver was loaded.",
            count(vitals.uncorrected_ecc_errors),
        ),
        (
            "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS",
            "Rows replaced after corrected errors.",
            number(rows.map(|rows| rows.correctable)),
        ),
        (
            "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS",
            "Rows replaced after uncorrected errors.",
            number(rows.map(|rows| rows.uncorrectable)),
        ),
        (
            "DCGM_FI_DEV_ROW_REMAP_PENDING",
            "1 if a row is replaced at the next reset.",
            rows.map(|rows| f64::from(rows.is_pending)),
        ),
        (
            "DCGM_FI_DEV_ROW_REMAP_FAILURE",
            "1 if a row could not be replaced.",
            rows.map(|rows| f64::from(rows.has_failed)),
        ),
        (
            "DCGM_FI_DEV_XID_ERRORS",
            "Its latest Xid since the agent started, or 0.",
            Some(last_xid.into()),
        ),
    ] {
        page.add(name, help, labels, value);
    }
}

fn add_health(page: &mut Page, labels: &[(&str, String)], reading: &GpuReading) {
    let outsiders = reading
        .processes
        .as_ref()
        .map(|all| all.iter().filter(|it| it.owner == ProcessOwner::Outsider).count() as f64);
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
            f64::from(reading.vitals.throttled_by.contains(cause)),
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
