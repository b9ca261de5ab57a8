//! Every node and GPU at one moment, with the parts of pages that are drawn from them.

use std::{collections::BTreeMap, sync::Arc};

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

use super::{
    Answer, Visitor,
    chart::{Chart, Series, Stroke, back_from_now},
    map::{Colouring, Machine, Map},
    parts,
};
use crate::{Services, api};

pub(super) const PERIODS: [(&str, Seconds); 3] =
    [("1h", Seconds::minutes(60)), ("6h", Seconds::minutes(360)), ("24h", Seconds::days(1))];
const POINTS: usize = 240;

pub(super) struct Panorama {
    pub status: Status,
    pub machines: Vec<Machine>,
    pub pools: Vec<PoolName>,
    /// The utilisations of the GPUs that jobs hold, summed. None if none is measured.
    pub busy: Option<f64>,
    pub held_but_idle: usize,
    /// By owner, utilisation and health.
    pub maps: [Markup; 3],
    /// One for each of the periods.
    pub histories: [Markup; 3],
}

/// All pools together. A cluster that is younger than the period fills the chart all the same.
fn history(pools: &[PoolHistory], now: Timestamp, period: Seconds) -> Markup {
    let mut sums = BTreeMap::<Timestamp, PoolFigures>::new();
    for point in pools.iter().flat_map(|pool| &pool.points).filter(|it| it.time >= now - period) {
        let sum = sums.entry(point.time).or_default();
        sum.size += point.figures.size;
        sum.held += point.figures.held;
        sum.gpus_used =
            sum.gpus_used.into_iter().chain(point.figures.gpus_used).reduce(|a, b| a + b);
    }
    let sums = Vec::from_iter(sums);
    let series = |label, stroke, value: fn(&PoolFigures) -> Option<f64>| {
        let mean = |some: &[(Timestamp, PoolFigures)]| {
            let values: Vec<_> = some.iter().filter_map(|(_, figures)| value(figures)).collect();
            let mean = values.iter().sum::<f64>() / values.len() as f64;
            (some[some.len() - 1].0, (!values.is_empty()).then_some(mean))
        };
        Series {
            label,
            stroke,
            points: sums.chunks(sums.len().div_ceil(POINTS).max(1)).map(mean).collect(),
        }
    };
    let age = sums.first().map_or(0, |(first, _)| now.since(*first).as_secs());
    let span = Seconds(age.max(1).next_multiple_of(120).min(period.0));
    let chart = Chart {
        title: "GPUs",
        period: [now - span, now],
        times: back_from_now(span),
        unit: parts::amount,
        series: vec![
            series("really busy", Stroke::Used, |it| {
                it.gpus_used
                    .or((it.held.gpus.0 == 0).then_some(it.held.gpus))
                    .map(|gpus| gpus.count())
            }),
            series("in use", Stroke::Held, |it| Some(it.held.gpus.count())),
            series("in working order", Stroke::Limit, |it| Some(it.size.gpus.count())),
        ],
    };
    chart.render()
}

async fn take(services: Arc<Services>, user: User) -> Answer<Panorama> {
    let status = api::status_for(&services, &user).await?;
    let now = services.clock.now();
    let look = services.leader.read_nodes(|cluster, name| {
        let scheduler = &cluster.scheduler;
        let node = cluster.scheduler.node(name)?;
        let owner = |id: &_| Some((*id, scheduler.state().job(*id)?.accepted.user.name.clone()));
        let owners: Vec<_> = node.jobs.iter().filter_map(owner).collect();
        Some((Machine { gpus: scheduler.gpus_of(name), node }, owners))
    });
    let (machines, owners): (Vec<_>, Vec<_>) = look.await?.into_iter().flatten().unzip();
    let pools =
        services.leader.read(move |it| it.recent.of_pools(None, now - Seconds::days(1))).await?;
    let draw = move || {
        let gpus = machines.iter().flat_map(|machine| &machine.gpus);
        let held = gpus.filter(|gpu| gpu.state == GpuState::Allocated);
        let measured: Vec<_> = held.clone().filter_map(|gpu| gpu.utilization_percent).collect();
        let busy = measured.iter().map(|percent| f64::from(*percent.min(&100)) / 100.0).sum();
        let owners: BTreeMap<_, _> = owners.into_iter().flatten().collect();
        let map = Map::new(&machines, &owners);
        Panorama {
            status,
            busy: (!measured.is_empty() || held.count() == 0).then_some(busy),
            held_but_idle: measured
                .iter()
                .filter(|percent| **percent <= BUSY_ABOVE_PERCENT)
                .count(),
            maps: [Colouring::Owner, Colouring::Utilisation, Colouring::Health]
                .map(|it| map.draw(it)),
            histories: PERIODS.map(|(_, period)| history(&pools, now, period)),
            pools: pools.into_iter().map(|history| history.pool).collect(),
            machines,
        }
    };
    Ok(crate::util::low_priority::run(draw).await.context("cannot draw the cluster")?)
}

impl Visitor {
    pub(super) async fn panorama(&self) -> Answer<Arc<Panorama>> {
        for route in ["/status", "/nodes", "/gpus", "/pools/usage"] {
            self.require("GET", route)?;
        }
        self.portal.panorama.get((), take(self.portal.services.clone(), self.user.clone())).await
    }
}
