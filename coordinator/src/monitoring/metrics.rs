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

use crate::{
    leader::Handle,
    util::{clock::Clock, unavailable::Unavailable},
};

/// However often the page is requested, the leader is asked at most this often.
const MAX_AGE: Duration = Duration::from_secs(1);

/// The page, rendered on demand and then kept for a moment.
pub(crate) struct MetricsPage {
    leader: Handle,
    clock: Clock,
    /// The latest text, and when it was rendered.
    latest: Mutex<Option<(Instant, String)>>,
}

struct NodeFigures {
    node: Option<NodeView>,
    gpus: Vec<GpuView>,
}

/// The figures of the cluster as a whole.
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

impl MetricsPage {
    pub fn new(leader: Handle, clock: Clock) -> Self {
        Self { leader, clock, latest: Mutex::default() }
    }

    /// The page's text. If the leader cannot answer, it has only the coordinator's node_label metrics.
    pub async fn text(&self, silent_heads: usize) -> anyhow::Result<String> {
        let mut latest = self.latest.lock().await;
        if let Some((rendered_at, text)) = &*latest
            && rendered_at.elapsed() < MAX_AGE
        {
            return Ok(text.clone());
        }
        let figures = self.read_figures().await;
        let is_healthy = figures.is_ok() && self.leader.trouble().is_none();
        let render = move || {
            let mut page = Page::default();
            add_coordinator(&mut page, is_healthy, silent_heads);
            if let Ok((cluster, nodes)) = figures {
                add_cluster(&mut page, &cluster);
                for NodeFigures { node, gpus } in &nodes {
                    if let Some(node) = node {
                        add_node(&mut page, node);
                    }
                    add_gpus(&mut page, gpus);
                }
            }
            page.into_text()
        };
        let text = tokio::task::spawn_blocking(render).await??;
        *latest = Some((Instant::now(), text.clone()));
        Ok(text)
    }

    async fn read_figures(&self) -> Result<(Figures, Vec<NodeFigures>), Unavailable> {
        let now = self.clock.now();
        let cluster = self.leader.read(move |cluster| Figures::of(cluster.scheduler(), now));
        let nodes = self.leader.read_nodes(|cluster, name| NodeFigures {
            node: cluster.scheduler().node(name),
            gpus: cluster.scheduler().gpus_of(name),
        });
        tokio::try_join!(cluster, nodes)
    }
}

fn add_coordinator(page: &mut Page, is_healthy: bool, silent_heads: usize) {
    let version = [("version", VERSION.to_owned())];
    page.add("remuda_coordinator_info", "The coordinator's version.", &version, 1.0);
    page.add(
        "remuda_coordinator_healthy",
        "1 while it can write its journal.",
        &[],
        f64::from(is_healthy),
    );
    page.add("remuda_heads_silent", "Heads that do not answer.", &[], silent_heads as f64);
}

fn add_cluster(page: &mut Page, figures: &Figures) {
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
    add_totals(page, &figures.totals);
    for (name, pool) in &figures.pools {
        add_pool(page, name, pool);
    }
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
    let node_label = ("node", node.name.to_string());
    for state in NodeState::ALL {
        let labels = [node_label.clone(), ("state", state.to_string())];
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
        page.add(name, help, std::slice::from_ref(&node_label), value);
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
