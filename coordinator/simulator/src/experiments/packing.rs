//! The packing benchmark of Weng et al., USENIX ATC 2023. Pods arrive one at a time until they ask
//! for 130% of the GPUs. One that fits nowhere is dropped, and nothing ever ends.

use std::{num::NonZero, thread};

use rand::{RngExt, SeedableRng, seq::SliceRandom};
use rand_pcg::Pcg64;
use remuda_common::{
    base::{error::UserError, ids::UserName, time::Timestamp},
    job::{spec::JobSpec, state::JobState},
    policy::{Placement, Policy},
};
use remuda_scheduler::Input;
use serde::Serialize;

use crate::{
    OnProgress, ReplayOptions, Skipped, Source,
    replay::player::{accepted, scheduler_of},
    traces::{
        formats::alibaba::{POD_COLUMNS, pod},
        model::{MAX_ROWS, Machine, Part},
        nodes::read_node_list,
        table::{Table, unusable},
    },
};

const FIRST_SEED: u64 = 42;
/// Percent of the cluster's GPUs that have been asked for.
const LOADS: [u64; 2] = [100, 130];

pub struct Packing {
    machines: Vec<Machine>,
    pods: Vec<JobSpec>,
    /// Thousandths of a GPU.
    capacity: u64,
    pub skipped: Skipped,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PackingResult {
    /// Percent of the GPUs, as the mean over the seeds.
    pub allocated_at_100: f64,
    pub allocated_at_130: f64,
    /// The two figures for each seed.
    pub by_seed: Vec<[f64; 2]>,
    /// Pods of the list that no node could hold even when empty.
    pub too_large: usize,
    pub skipped_rows: u64,
    pub skipped: Skipped,
}

fn gpus(pod: &JobSpec) -> u64 {
    pod.roles.iter().map(|role| role.gpus.0).sum()
}

impl Packing {
    pub fn read(nodes: &Source, pods: &Source) -> Result<Self, UserError> {
        let mut skipped = Skipped::default();
        let mut machines = read_node_list(nodes, &mut skipped)?;
        machines.sort_by(|a, b| a.0.cmp(&b.0));
        let table = Table::find(pods, &["num_gpu"]).ok_or_else(|| {
            UserError::new(format!("{} is not a list of pods", pods.name))
                .hint(format!("it needs the columns {}", POD_COLUMNS.join(", ")))
        })?;
        table.require(&POD_COLUMNS)?;
        let mut named = table.read(&mut skipped, |row| {
            let spec = Part::new("pod", vec![pod(row)?], None, 0).spec;
            spec.check().or_else(|_| unusable("its size or its `gpu_spec` is absurd"))?;
            Ok((row.text("name").to_owned(), spec))
        })?;
        named.sort_by(|a, b| a.0.cmp(&b.0));
        let pods: Vec<JobSpec> = named.into_iter().map(|(_, pod)| pod).collect();
        let capacity = machines.iter().map(|(_, node)| node.gpus.len() as u64 * 1000).sum();
        let packing = Self { machines, pods, capacity, skipped };
        if capacity == 0 || packing.pods_per_seed() > MAX_ROWS as u64 {
            return Err(UserError::new(
                "the nodes have no GPUs, or the pods ask for too few ever to fill them",
            ));
        }
        Ok(packing)
    }

    fn target(&self) -> u64 {
        self.capacity * LOADS[1] / 100
    }

    /// Roughly.
    pub fn pods_per_seed(&self) -> u64 {
        (self.target() * self.pods.len() as u64)
            .checked_div(self.pods.iter().map(gpus).sum())
            .unwrap_or(u64::MAX)
    }

    pub fn run(
        &self,
        placement: Placement,
        seeds: u32,
        tick: OnProgress<'_>,
    ) -> Result<PackingResult, UserError> {
        let user: UserName = "user".parse()?;
        let seeds: Vec<u64> = (FIRST_SEED..).take(seeds.max(1) as usize).collect();
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let mut by_seed = vec![Ok([0.0; 2]); seeds.len()];
        let each = seeds.len().div_ceil(threads);
        thread::scope(|scope| {
            for (seeds, results) in seeds.chunks(each).zip(by_seed.chunks_mut(each)) {
                let user = &user;
                scope.spawn(move || {
                    for (result, seed) in results.iter_mut().zip(seeds) {
                        *result = self.once(placement, *seed, user, tick)
                    }
                });
            }
        });
        let by_seed = by_seed.into_iter().collect::<Result<Vec<_>, UserError>>()?;
        let mean = |load: usize| {
            by_seed.iter().map(|figures| figures[load]).sum::<f64>() / by_seed.len() as f64
        };
        let idle = scheduler_of(&self.machines, &Policy::default())?;
        let is_too_large = |pod: &JobSpec| {
            idle.plan_submission(accepted(user.clone(), pod.clone()), Default::default()).is_err()
        };
        Ok(PackingResult {
            allocated_at_100: mean(0),
            allocated_at_130: mean(1),
            by_seed,
            too_large: self.pods.iter().filter(|pod| is_too_large(pod)).count(),
            skipped_rows: self.skipped.count(),
            skipped: self.skipped.clone(),
        })
    }

    /// The list in a random order, filled up with random draws from it or thinned at random.
    fn arrivals(&self, random: &mut Pcg64) -> Vec<&JobSpec> {
        let mut pods: Vec<&JobSpec> = self.pods.iter().collect();
        pods.shuffle(random);
        let mut asked: u64 = self.pods.iter().map(gpus).sum();
        if asked > self.target() {
            // The order is random already, so the last ones are as good as any.
            while asked > self.target() {
                asked -= pods.pop().map_or(asked, gpus);
            }
            return pods;
        }
        loop {
            let pod = &self.pods[random.random_range(0..self.pods.len())];
            if asked + gpus(pod).min(1000) > self.target() {
                return pods;
            }
            asked += gpus(pod);
            pods.push(pod);
        }
    }

    fn once(
        &self,
        placement: Placement,
        seed: u64,
        user: &UserName,
        tick: OnProgress<'_>,
    ) -> Result<[f64; 2], UserError> {
        let mut random = Pcg64::seed_from_u64(seed);
        let now = Timestamp::from_millis(0);
        let pods = self.arrivals(&mut random);
        let mut machines = self.machines.clone();
        machines.shuffle(&mut random);
        let mut scheduler =
            scheduler_of(&machines, &Policy { placement, ..ReplayOptions::fifo().policy })?;
        // As published. No other placement is told.
        if placement == Placement::Fgd {
            scheduler.seed_request_mix(&self.pods);
        }
        let percent = |amount: u64| amount as f64 * 100.0 / self.capacity as f64;
        let mut asked = 0;
        let mut allocated = 0;
        // For each load, the allocations while the load rounds to it, and else the last before that.
        let mut readings: [(Vec<f64>, f64); 2] = Default::default();
        for pod in pods {
            asked += gpus(pod);
            if let Ok(job) = scheduler.submit(now, accepted(user.clone(), pod.clone()), true) {
                scheduler.advance(now);
                match scheduler.state().job(job).map(|job| job.state()) {
                    Some(JobState::Starting) => allocated += gpus(pod),
                    _ => scheduler.handle(now, Input::Cancel { job, by: user.clone() }),
                }
            }
            crate::replay::player::take_decisions(&mut scheduler)?;
            for (load, (at, before)) in LOADS.into_iter().zip(&mut readings) {
                match (percent(asked).round() as u64).cmp(&load) {
                    std::cmp::Ordering::Less => *before = percent(allocated),
                    std::cmp::Ordering::Equal => at.push(percent(allocated)),
                    std::cmp::Ordering::Greater => {}
                }
            }
            tick();
        }
        Ok(readings.map(|(at, before)| {
            if at.is_empty() { before } else { at.iter().sum::<f64>() / at.len() as f64 }
        }))
    }
}
