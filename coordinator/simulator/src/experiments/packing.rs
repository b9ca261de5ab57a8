//! The packing benchmark of Weng et al., USENIX ATC 2023, behind `simulate pack`.
//!
//! Pods arrive one at a time until they have asked for 130% of the GPUs. A pod that fits nowhere
//! is dropped, and no pod ever ends. Amounts of GPU are in thousandths throughout this file.

use std::{cmp::Ordering, num::NonZero, panic::resume_unwind, thread};

use rand::{RngExt, SeedableRng, seq::SliceRandom};
use rand_pcg::Pcg64;
use remuda_common::{
    base::{error::UserError, ids::UserName},
    job::{spec::JobSpec, state::JobState},
    policy::{Placement, Policy},
};
use remuda_scheduler::{Input, SubmitOptions};
use serde::Serialize;

use crate::{
    replay::{
        OnProgress,
        options::ReplayOptions,
        simulation::{START, Simulation, submitted_by},
    },
    traces::{
        formats::alibaba::{POD_COLUMNS, read_pod},
        model::{MAX_ROWS, Node, Skipped, job_spec},
        nodes::read_node_list,
        source::Source,
        table::{Table, skip_row},
    },
};

/// The paper's first seed.
const FIRST_SEED: u64 = 42;
/// The loads at which the allocation is read, in percent of the cluster's GPUs.
const FULL_LOAD: u64 = 100;
const FINAL_LOAD: u64 = 130;
const ONE_GPU: u64 = 1000;

/// The nodes and pods of the benchmark.
pub struct Packing {
    nodes: Vec<Node>,
    pods: Vec<JobSpec>,
    /// The GPUs of all nodes.
    capacity: u64,
    pub skipped: Skipped,
}

/// How full one placement packed the cluster.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PackingResult {
    /// The percentage of the GPUs that is allocated at 100% load, as the mean over the seeds.
    pub allocated_at_100: f64,
    pub allocated_at_130: f64,
    /// The allocations at 100% and 130% load, for each seed.
    pub by_seed: Vec<[f64; 2]>,
    /// The pods of the list that not even an empty node could hold.
    pub too_large: usize,
    pub skipped_rows: u64,
    pub skipped: Skipped,
}

fn gpus_of(pod: &JobSpec) -> u64 {
    pod.roles.iter().map(|role| role.gpus.0).sum()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len();
    values.sum::<f64>() / count as f64
}

impl Packing {
    /// Reads both lists, and sorts them by name so that the order of their rows has no effect.
    pub fn read(nodes: &Source, pods: &Source) -> Result<Self, UserError> {
        let mut skipped = Skipped::default();
        let mut nodes = read_node_list(nodes, &mut skipped)?;
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let pods = read_pod_list(pods, &mut skipped)?;
        let capacity = nodes.iter().map(|node| node.inventory.gpus.len() as u64 * ONE_GPU).sum();
        let packing = Self { nodes, pods, capacity, skipped };
        if capacity == 0 || packing.pods_per_seed() > MAX_ROWS as u64 {
            return Err(UserError::new(
                "the nodes have no GPUs, or the pods ask for too few ever to fill them",
            ));
        }
        Ok(packing)
    }

    /// The GPUs that the pods ask for by the end of a run.
    fn final_demand(&self) -> u64 {
        self.capacity * FINAL_LOAD / 100
    }

    /// About how many pods arrive in one run.
    pub fn pods_per_seed(&self) -> u64 {
        let list_demand = self.pods.iter().map(gpus_of).sum();
        (self.final_demand() * self.pods.len() as u64).checked_div(list_demand).unwrap_or(u64::MAX)
    }

    /// Runs the benchmark once for each seed, on all cores.
    pub fn run(
        &self,
        placement: Placement,
        seeds: u32,
        on_progress: OnProgress<'_>,
    ) -> Result<PackingResult, UserError> {
        let user: UserName = "user".parse()?;
        let seeds: Vec<u64> = (FIRST_SEED..).take(seeds.max(1) as usize).collect();
        let run_seeds = |seeds: &[u64]| -> Result<Vec<_>, UserError> {
            seeds.iter().map(|seed| self.run_once(placement, *seed, &user, on_progress)).collect()
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let mut by_seed = Vec::new();
        thread::scope(|scope| -> Result<(), UserError> {
            let chunks = seeds.chunks(seeds.len().div_ceil(cores));
            let threads: Vec<_> = chunks.map(|chunk| scope.spawn(|| run_seeds(chunk))).collect();
            for thread in threads {
                by_seed.extend(thread.join().unwrap_or_else(|panic| resume_unwind(panic))?);
            }
            Ok(())
        })?;

        let idle = Simulation::new(&self.nodes, &Policy::default())?.scheduler;
        let is_too_large = |pod: &&JobSpec| {
            let job = submitted_by(user.clone(), (*pod).clone());
            idle.plan_submission(job, SubmitOptions::default()).is_err()
        };
        Ok(PackingResult {
            allocated_at_100: mean(by_seed.iter().map(|[at_100, _]| *at_100)),
            allocated_at_130: mean(by_seed.iter().map(|[_, at_130]| *at_130)),
            by_seed,
            too_large: self.pods.iter().filter(is_too_large).count(),
            skipped_rows: self.skipped.count(),
            skipped: self.skipped.clone(),
        })
    }

    /// Shuffles the list, and then cuts it or extends it with random draws to the final demand.
    fn draw_arrivals(&self, random: &mut Pcg64) -> Vec<&JobSpec> {
        let mut pods: Vec<&JobSpec> = self.pods.iter().collect();
        pods.shuffle(random);
        let mut demand: u64 = self.pods.iter().map(gpus_of).sum();
        if demand > self.final_demand() {
            // The order is already random, so dropping the last pods drops random ones.
            while demand > self.final_demand()
                && let Some(pod) = pods.pop()
            {
                demand -= gpus_of(pod);
            }
            return pods;
        }
        loop {
            let pod = &self.pods[random.random_range(0..self.pods.len())];
            // The paper's code counts at most one GPU of the pod in this test.
            if demand + gpus_of(pod).min(ONE_GPU) > self.final_demand() {
                return pods;
            }
            demand += gpus_of(pod);
            pods.push(pod);
        }
    }

    /// Returns the percentages of the GPUs that are allocated at the full and the final load.
    fn run_once(
        &self,
        placement: Placement,
        seed: u64,
        user: &UserName,
        on_progress: OnProgress<'_>,
    ) -> Result<[f64; 2], UserError> {
        let mut random = Pcg64::seed_from_u64(seed);
        let pods = self.draw_arrivals(&mut random);
        let mut nodes = self.nodes.clone();
        nodes.shuffle(&mut random);
        let policy = Policy { placement, ..ReplayOptions::fifo().policy };
        let mut simulation = Simulation::new(&nodes, &policy)?;
        // As in the paper, FGD knows the mix of pods in advance. No other placement does.
        if placement == Placement::Fgd {
            simulation.scheduler.seed_request_mix(&self.pods);
        }

        let percent = |amount: u64| amount as f64 * 100.0 / self.capacity as f64;
        let mut demand = 0;
        let mut allocated = 0;
        let mut readings = [FULL_LOAD, FINAL_LOAD].map(LoadSample::at);
        for pod in pods {
            demand += gpus_of(pod);
            if place_or_drop(&mut simulation, user, pod) {
                allocated += gpus_of(pod);
            }
            simulation.take_decisions()?;
            for reading in &mut readings {
                reading.observe(percent(demand), percent(allocated));
            }
            on_progress();
        }
        Ok(readings.map(LoadSample::allocation))
    }
}

fn read_pod_list(source: &Source, skipped: &mut Skipped) -> Result<Vec<JobSpec>, UserError> {
    let table = Table::find(source, &["num_gpu"]).ok_or_else(|| {
        UserError::new(format!("{} is not a list of pods", source.name))
            .hint(format!("it needs the columns {}", POD_COLUMNS.join(", ")))
    })?;
    table.require(&POD_COLUMNS)?;
    let mut named_pods = table.read(skipped, |row| {
        let pod = job_spec("pod", vec![read_pod(row)?]);
        if pod.check().is_err() {
            return skip_row("its size or its `gpu_spec` is absurd");
        }
        Ok((row.text("name").to_owned(), pod))
    })?;
    named_pods.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(named_pods.into_iter().map(|(_, pod)| pod).collect())
}

/// Submits a pod, and cancels it unless it is placed at once. Returns whether it was placed.
fn place_or_drop(simulation: &mut Simulation, user: &UserName, pod: &JobSpec) -> bool {
    let scheduler = &mut simulation.scheduler;
    let Ok(job) = scheduler.submit(START, submitted_by(user.clone(), pod.clone()), true) else {
        return false;
    };
    scheduler.advance(START);
    let is_placed = scheduler.state().job(job).is_some_and(|job| job.state() == JobState::Starting);
    if !is_placed {
        scheduler.handle(START, Input::Cancel { job, by: user.clone() });
    }
    is_placed
}

/// The allocation at one load, as the paper reads it: the mean over all arrivals after which the
/// load rounds to that percentage.
struct LoadSample {
    load_percent: u64,
    at_load: Vec<f64>,
    /// The last allocation at a lower load. It is used if one large pod jumps over this load.
    below_load: f64,
}

impl LoadSample {
    fn at(load_percent: u64) -> Self {
        Self { load_percent, at_load: Vec::new(), below_load: 0.0 }
    }

    fn observe(&mut self, load_percent: f64, allocated_percent: f64) {
        match (load_percent.round() as u64).cmp(&self.load_percent) {
            Ordering::Less => self.below_load = allocated_percent,
            Ordering::Equal => self.at_load.push(allocated_percent),
            Ordering::Greater => {}
        }
    }

    fn allocation(self) -> f64 {
        if self.at_load.is_empty() { self.below_load } else { mean(self.at_load.into_iter()) }
    }
}
