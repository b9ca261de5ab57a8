//! Where a job's tasks go: whether they fit on a node, which node is best, and which ports they
//! get.
//!
//! Nothing here knows about the queue, quotas or reservations. Callers pass in the free resources
//! that a job may use. To add a constraint on nodes, see `fit.rs`.

pub(crate) mod fit;
pub(crate) mod gang;
mod ports;
pub(crate) mod request_histogram;
pub(crate) mod score;
pub(crate) mod shape;
mod task_size;

use remuda_common::{
    base::time::Timestamp,
    job::{network::Ports, spec::JobSpec},
    policy::{NodeChoice, Placement},
};

use crate::{
    invariant::Checked,
    nodes::{ClusterView, index::NodeIndex},
    placement::{
        request_histogram::RequestHistogram,
        score::{Affinity, Scorer},
    },
    policy::settings::Settings,
    state::{State, event::Grant, job::Job},
};

use self::ports::PortAllocator;

/// The part that ranks nodes for tasks, and remembers what that ranking depends on.
#[derive(Clone)]
pub(crate) struct Placer {
    requests: RequestHistogram,
    /// The number of placements so far. It seeds the weighted-random choice of a node.
    placements: u64,
    ports: PortAllocator,
}

impl Placer {
    pub fn new(now: Timestamp, settings: Settings) -> Self {
        // Starting from the time keeps a restarted scheduler from repeating its choices.
        let seed = now.millis().unsigned_abs();
        Self {
            requests: RequestHistogram::default(),
            placements: seed,
            ports: PortAllocator::new(settings.ports, seed),
        }
    }

    /// Counts a job's requests in the histogram.
    pub fn on_submitted(&mut self, spec: &JobSpec) {
        for role in &spec.roles {
            self.requests.add(&role.demand());
        }
    }

    /// Counts these jobs' requests, and no later ones.
    pub fn seed_request_mix(&mut self, jobs: &[JobSpec]) {
        for job in jobs {
            self.on_submitted(job);
        }
        self.requests.freeze();
    }

    /// Rebuilds the fragmentation model, if it is out of date.
    pub fn refresh_model(&mut self, index: &NodeIndex) {
        self.requests.learn(&index.kinds);
    }

    /// A scorer that follows the policy's placement.
    pub fn scorer<'a>(&'a self, cluster: ClusterView<'a>) -> Scorer<'a> {
        self.scorer_by(cluster.rules.policy.placement, cluster.index)
    }

    pub fn scorer_by<'a>(&'a self, placement: Placement, index: &'a NodeIndex) -> Scorer<'a> {
        Scorer::new(Some(placement), index, self.requests.model())
    }

    /// A scorer that takes the first place that fits, for asking whether a job fits at all.
    pub fn first_fit<'a>(&'a self, index: &'a NodeIndex) -> Scorer<'a> {
        Scorer::new(None, index, self.requests.model())
    }

    /// A scorer that follows the policy's placement, and prefers nodes that have cached the job's
    /// files.
    pub fn scorer_for<'a>(&'a self, cluster: ClusterView<'a>, job: &Job) -> Scorer<'a> {
        let policy = &cluster.rules.policy.scores;
        let mut scorer = self.scorer(cluster);
        scorer.affinity = Affinity {
            cacheable: job.accepted.cacheable(),
            points_per_cached: policy.cached,
            random_seed: (policy.choice == NodeChoice::WeightedRandom).then_some(self.placements),
        };
        scorer
    }

    /// Counts a placement, and notes in each grant what its node scored for having the job's files.
    pub fn on_placed(
        &mut self,
        cluster: ClusterView<'_>,
        job: &Job,
        grants: &mut [Grant],
    ) -> Checked<()> {
        self.placements = self.placements.wrapping_add(1);
        let cacheable = job.accepted.cacheable();
        if cacheable.is_empty() {
            return Ok(());
        }
        for grant in grants {
            let node = &cluster.index.nodes[cluster.index.require_position(&grant.node)?];
            grant.score.cached =
                cluster.rules.policy.scores.cached.times(node.cached_count(&cacheable).into());
        }
        Ok(())
    }

    /// Ports for each grant, or none if the job's tasks have private networks.
    pub fn assign_ports(&mut self, state: &State, job: &Job, grants: &[Grant]) -> Vec<Ports> {
        if job.accepted.spec.uses_node_network(job.stage) {
            self.ports.assign(state, grants)
        } else {
            Vec::new()
        }
    }
}
