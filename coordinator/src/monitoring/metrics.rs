//! The coordinator's page for Prometheus. Anyone may read it, so it names no user and no job.

use std::time::Duration;

use remuda_common::{
    VERSION,
    api::{
        monitoring::PoolFigures,
        nodes::{GpuView, NodeView},
    },
    base::{ids::PoolName, metrics_page::Page, time::Timestamp},
    node::state::NodeState,
    protocol::telemetry::Totals,
};
use remuda_scheduler::Scheduler;
use tokio::{sync::Mutex, time::Instant};

use crate::Services;

/// However often it is asked for, the leader is asked only this often.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Latest(Mutex<Option<(Instant, String)>>);

struct Figures {
    totals: Totals,
    pools: Vec<(PoolName, PoolFigures)>,
    longest_wait: Duration,
    is_paused: bool,
    is_requeueing_paused: bool,
}

impl Figures {
    fn of(scheduler: &Scheduler, now: Timestamp) -> Self {
        Self {
            totals: scheduler.totals(),
            pools: scheduler.pools().into_iter().collect(),
            longest_wait: scheduler.longest_wait(now),
            is_paused: scheduler.state().policy().paused,
            is_requeueing_paused: scheduler.mass_silence().is_some(),
        }
    }
}

pub(crate) async fn text(services: &Services) -> anyhow::Result<String> {
    let mut latest = services.metrics.0.lock().await;
    if let Some((_, text)) = latest.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
        return Ok(text.clone());
    }
    let now = services.clock.now();
    let figures = tokio::try_join!(
        services.leader.read(move |cluster| Figures::of(cluster.scheduler(), now)),
        services
            .leader
            .read_nodes(|it, name| (it.scheduler().node(name), it.scheduler().gpus_of(name))),
    );
    let is_healthy = figures.is_ok() && services.leader.trouble().is_none();
    let roster = services.leader.roster();
    let others = roster.heads.iter().filter(|head| head.id != services.head.seat().id);
    let silent_heads = others.filter(|head| services.others.is_silent(&head.id)).count();
    let write = move || {
        let mut page = Page::default();
        page.add(
            "remuda_coordinator_info",
            "The coordinator's version.",
            &[("version", VERSION.to_owned())],
            1.0,
        );
        page.add(
            "remuda_coordinator_healthy",
            "1 while it can write its journal.",
            &[],
            f64::from(is_healthy),
        );
        page.add("remuda_heads_silent", "Heads that do not answer.", &[], silent_heads as f64);
        if let Ok((figures, nodes)) = figures {
            page.add(
                "remuda_requeueing_paused",
                "1 while so many nodes are silent that none is given up.",
                &[],
                f64::from(figures.is_requeueing_paused),
            );
            page.add(
                "remuda_paused",
                "1 while the policy lets nothing start.",
                &[],
                f64::from(figures.is_paused),
            );
            page.add(
                "remuda_longest_wait_seconds",
                "Of the oldest job in the queue that has never run.",
                &[],
                figures.longest_wait.as_secs_f64(),
            );
            add_totals(&mut page, &figures.totals);
            for (name, pool) in &figures.pools {
                add_pool(&mut page, name, pool);
            }
            for (node, gpus) in nodes {
                for node in node.iter() {
                    add_node(&mut page, node);
                }
                add_gpus(&mut page, &gpus);
            }
        }
        page.into_text()
    };
    let text = tokio::task::spawn_blocking(write).await??;
    Ok(latest.insert((Instant::now(), text)).1.clone())
}

fn add_totals(page: &mut Page, totals: &Totals) {
    for (state, count) in &totals.jobs {
        let (name, help) = if state.is_final() {
            ("remuda_jobs_finished_total", "Jobs that have ended since the cluster began.")
        } else {
            ("remuda_jobs", "Jobs that have not ended.")
        };
        page.add(name, help, &[("state", state.to_string())], *count as f64);
    }
    for (state, count) in &totals.nodes {
        page.add("remuda_nodes", "Nodes by state.", &[("state", state.to_string())], *count as f64);
    }
    for (state, count) in &totals.gpus {
        page.add("remuda_gpus", "GPUs by state.", &[("state", state.to_string())], *count as f64);
    }
    for (class, share) in &totals.classes {
        for (name, help, value) in [
            ("remuda_class_entitled_gpus", "Its fair share now.", share.entitled_gpus.count()),
            ("remuda_class_held_gpus", "Held by its jobs.", share.held.gpus.count()),
            (
                "remuda_class_waiting_gpus",
                "Asked for by its waiting jobs.",
                share.waiting_gpus.count(),
            ),
            ("remuda_class_running_jobs", "Its jobs that run.", share.running_jobs as f64),
            (
                "remuda_class_waiting_jobs",
                "Its jobs with a task in the queue.",
                share.waiting_jobs as f64,
            ),
        ] {
            page.add(name, help, &[("class", class.to_string())], value);
        }
    }
}

fn add_pool(page: &mut Page, pool: &PoolName, figures: &PoolFigures) {
    let PoolFigures { size, held, gpus_used, cpus_used, memory_used_bytes } = figures;
    for (name, help, value) in [
        ("remuda_pool_gpus", "Sound GPUs on nodes that answer.", Some(size.gpus.count())),
        ("remuda_pool_held_gpus", "Held by tasks.", Some(held.gpus.count())),
        (
            "remuda_pool_used_gpus",
            "The sum of the tasks' GPU utilisations.",
            gpus_used.map(|gpus| gpus.count()),
        ),
        ("remuda_pool_cpus", "CPUs for tasks.", Some(size.cpus.count())),
        ("remuda_pool_held_cpus", "Held by tasks.", Some(held.cpus.count())),
        ("remuda_pool_used_cpus", "Kept busy by tasks.", cpus_used.map(|cpus| cpus.count())),
        ("remuda_pool_memory_bytes", "Memory for tasks.", Some(size.memory.0 as f64)),
        ("remuda_pool_held_memory_bytes", "Held by tasks.", Some(held.memory.0 as f64)),
        (
            "remuda_pool_used_memory_bytes",
            "In use by tasks.",
            memory_used_bytes.map(|bytes| bytes.0 as f64),
        ),
    ] {
        page.add(name, help, &[("pool", pool.to_string())], value);
    }
}

fn add_node(page: &mut Page, node: &NodeView) {
    let own = ("node", node.name.to_string());
    for state in NodeState::ALL {
        let labels = [own.clone(), ("state", state.to_string())];
        page.add(
            "remuda_node_state",
            "1 for the state that it is in.",
            &labels,
            f64::from(node.state == *state),
        );
    }
    for (name, help, value) in [
        ("remuda_node_score", "As learnt, from -10 to 10.", f64::from(node.score)),
        (
            "remuda_node_starts_in_flight",
            "Tasks that it is starting.",
            node.starts_in_flight.into(),
        ),
        (
            "remuda_node_starts_allowed",
            "How many it may start at once.",
            node.starts_allowed.into(),
        ),
        ("remuda_node_gpus", "All its GPUs, missing ones too.", node.gpus_total.into()),
        ("remuda_node_free_gpus", "Those that a job could have.", node.gpus_free.into()),
    ] {
        page.add(name, help, std::slice::from_ref(&own), value);
    }
}

fn add_gpus(page: &mut Page, gpus: &[GpuView]) {
    for gpu in gpus {
        let labels = [
            ("node", gpu.node.to_string()),
            ("gpu", gpu.index.to_string()),
            ("UUID", gpu.uuid.to_string()),
        ];
        page.add(
            "remuda_gpu_faulty",
            "1 while it is quarantined, missing or broken.",
            &labels,
            f64::from(gpu.is_faulty),
        );
    }
}
