//! Every node and GPU at one moment, with the maps and charts that are drawn from them.

use std::collections::BTreeMap;

use anyhow::Context;
use maud::{Markup, Render};
use remuda_common::{
    api::{
        monitoring::{PoolFigures, PoolHistory},
        status::Status,
    },
    auth::users::User,
    base::{ids::PoolName, time::Timestamp, units::Seconds},
    job::resource_usage::BUSY_ABOVE_PERCENT,
    node::state::GpuState,
};
use remuda_coordinator::portal_backend::{Backend, NodeSnapshot, run_at_low_priority};

use crate::{
    rest::ApiResult,
    ui::{
        chart::{Chart, LineStyle, Point, Series, labels_ending_now},
        format,
        gpu_map::{Colouring, GpuMap},
    },
};

const LONGEST_PERIOD: Seconds = Seconds::days(1);
/// The periods that the history chart offers, with their labels.
pub const PERIODS: [(&str, Seconds); 3] =
    [("1h", Seconds::minutes(60)), ("6h", Seconds::minutes(360)), ("24h", LONGEST_PERIOD)];
const MAX_CHART_POINTS: usize = 240;

pub struct ClusterSnapshot {
    pub status: Status,
    /// Sorted by name.
    pub nodes: Vec<NodeSnapshot>,
    pub pools: Vec<PoolName>,
    /// The sum of the utilisations of the allocated GPUs, where 1 is one fully busy GPU.
    /// `None` if GPUs are allocated but none is measured.
    pub busy_gpus: Option<f64>,
    /// The number of GPUs that are allocated but idle.
    pub idle_gpus: usize,
    /// The GPU map by owner, by utilisation and by health, in that order.
    pub maps: [Markup; 3],
    /// One chart for each of [`PERIODS`].
    pub history_charts: [Markup; 3],
}

impl ClusterSnapshot {
    pub async fn load(backend: Backend, user: User) -> ApiResult<Self> {
        let status = backend.status(&user).await?;
        let now = backend.now();
        let nodes = backend.nodes().await?;
        let pools = backend.pool_history(now - LONGEST_PERIOD).await?;
        let draw = move || Self::draw(status, nodes, pools, now);
        Ok(run_at_low_priority(draw).await.context("cannot draw the cluster")?)
    }

    fn draw(
        status: Status,
        nodes: Vec<NodeSnapshot>,
        pools: Vec<PoolHistory>,
        now: Timestamp,
    ) -> Self {
        let gpus = nodes.iter().flat_map(|node| &node.gpus);
        let allocated: Vec<_> = gpus.filter(|gpu| gpu.state == GpuState::Allocated).collect();
        let percents: Vec<_> = allocated.iter().filter_map(|gpu| gpu.utilization_percent).collect();
        let busy_gpus = if percents.is_empty() && !allocated.is_empty() {
            None
        } else {
            Some(percents.iter().map(|percent| f64::from(*percent.min(&100)) / 100.0).sum())
        };
        let idle_gpus = percents.iter().filter(|percent| **percent <= BUSY_ABOVE_PERCENT).count();

        let map = GpuMap::new(&nodes);
        let colourings = [Colouring::Owner, Colouring::Utilisation, Colouring::Health];
        let maps = colourings.map(|colouring| map.draw(colouring));
        let history_charts = PERIODS.map(|(_, period)| history_chart(&pools, now, period));
        let pools = pools.into_iter().map(|history| history.pool).collect();
        Self { status, nodes, pools, busy_gpus, idle_gpus, maps, history_charts }
    }
}

/// The figures of all pools added together, for each moment from `since` on.
fn sum_pools(pools: &[PoolHistory], since: Timestamp) -> Vec<(Timestamp, PoolFigures)> {
    let mut sums = BTreeMap::<Timestamp, PoolFigures>::new();
    for point in pools.iter().flat_map(|pool| &pool.points) {
        if point.time < since {
            continue;
        }
        let sum = sums.entry(point.time).or_default();
        sum.size += point.figures.size;
        sum.held += point.figures.held;
        if let Some(used) = point.figures.gpus_used {
            sum.gpus_used = Some(sum.gpus_used.map_or(used, |so_far| so_far + used));
        }
    }
    sums.into_iter().collect()
}

/// Averages neighbouring samples, so that at most [`MAX_CHART_POINTS`] are left.
fn downsample(
    samples: &[(Timestamp, PoolFigures)],
    value_of: fn(&PoolFigures) -> Option<f64>,
) -> Vec<Point> {
    let samples_per_point = samples.len().div_ceil(MAX_CHART_POINTS).max(1);
    let mut points = Vec::new();
    for chunk in samples.chunks(samples_per_point) {
        let (time, _) = chunk[chunk.len() - 1];
        let values: Vec<_> = chunk.iter().filter_map(|(_, figures)| value_of(figures)).collect();
        let mean = (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64);
        points.push(Point { time, value: mean });
    }
    points
}

fn busy_gpus(figures: &PoolFigures) -> Option<f64> {
    match figures.gpus_used {
        Some(used) => Some(used.count()),
        // With no GPU allocated there is nothing to measure, and none is busy.
        None if figures.held.gpus.0 == 0 => Some(0.0),
        None => None,
    }
}

/// The chart of all pools together. If the cluster is younger than `period`, the time axis is
/// shortened, so that the lines still fill the chart.
fn history_chart(pools: &[PoolHistory], now: Timestamp, period: Seconds) -> Markup {
    let samples = sum_pools(pools, now - period);
    let age = samples.first().map_or(0, |(time, _)| now.since(*time).as_secs());
    // A multiple of two minutes, so that the middle label is a whole minute too.
    let span = Seconds(age.max(1).next_multiple_of(120).min(period.0));
    let series =
        |label, style, value_of| Series { label, style, points: downsample(&samples, value_of) };
    let chart = Chart {
        title: "GPUs",
        start: now - span,
        end: now,
        time_labels: labels_ending_now(span),
        format_value: format::amount,
        series: vec![
            series("really busy", LineStyle::Used, busy_gpus),
            series("in use", LineStyle::Held, |figures| Some(figures.held.gpus.count())),
            series("in working order", LineStyle::Limit, |figures| Some(figures.size.gpus.count())),
        ],
    };
    chart.render()
}
