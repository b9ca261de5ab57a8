//! Which of a node's GPUs are best connected.

use std::{cmp::Reverse, hash::Hash, sync::Arc};

use remuda_common::node::inventory::{Gpu, Topology};

/// How two GPUs are connected, from the best to the worst.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum GpuLink {
    /// By NVLink.
    #[default]
    Direct,
    PcieSwitch,
    NumaNode,
    Far,
}

/// The link between each two GPUs of a node, by their positions in the inventory.
#[derive(Clone, Hash)]
pub(crate) struct GpuLinks(Arc<[Vec<GpuLink>]>);

fn link(from: &Gpu, to: &Gpu) -> GpuLink {
    let Topology { nvlink_peers, switch_peers, numa_node, .. } = &from.topology;
    if nvlink_peers.contains(&to.index) {
        GpuLink::Direct
    } else if switch_peers.contains(&to.index) {
        GpuLink::PcieSwitch
    } else if numa_node.is_some() && *numa_node == to.topology.numa_node {
        GpuLink::NumaNode
    } else {
        GpuLink::Far
    }
}

impl GpuLinks {
    /// `None` if the node reports no topology.
    pub fn among(gpus: &[Gpu]) -> Option<Self> {
        let row = |from| gpus.iter().map(|to| link(from, to)).collect();
        let is_known = gpus.iter().any(|gpu| gpu.topology != Topology::default());
        is_known.then(|| Self(gpus.iter().map(row).collect()))
    }

    /// The worst link from one GPU to the others, and the sum of all those links.
    fn reach(&self, from: usize, others: &[usize]) -> (GpuLink, u32) {
        let links = others.iter().filter(|to| **to != from).map(|to| self.0[from][*to]);
        links.fold(Default::default(), |(worst, sum), link| (worst.max(link), sum + link as u32))
    }

    /// Cuts `candidates` down to the `count` GPUs whose worst link is best, and returns that link.
    /// Of equal sets, the first is kept.
    pub fn keep_closest(&self, candidates: &mut Vec<usize>, count: usize) -> GpuLink {
        let pairs =
            (0..candidates.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
        let mut best: Option<((GpuLink, u32), Vec<usize>)> = None;
        for pair in pairs {
            let mut set = Vec::from(pair.map(|at| candidates[at]));
            let (mut worst, mut sum) = self.reach(set[0], &set);
            while set.len() < count
                && let Some(&next) = candidates
                    .iter()
                    .filter(|gpu| !set.contains(gpu))
                    .min_by_key(|gpu| self.reach(**gpu, &set))
            {
                let (link, more) = self.reach(next, &set);
                worst = worst.max(link);
                sum += more;
                set.push(next);
            }
            best = best.filter(|(known, _)| *known <= (worst, sum)).or(Some(((worst, sum), set)));
            if sum == 0 || count == candidates.len() {
                break;
            }
        }
        let Some(((worst, _), set)) = best else { return GpuLink::Far };
        *candidates = set;
        worst
    }

    /// Picks, from GPUs that are otherwise alike, the one that a multi-GPU task would miss the
    /// least.
    pub fn least_connected(
        &self,
        alike: impl Iterator<Item = usize>,
        free: &[usize],
    ) -> Option<usize> {
        alike.min_by_key(|gpu| Reverse(self.reach(*gpu, free).1))
    }
}
