//! Which of a node's GPUs are best connected.

use std::{cmp::Reverse, sync::Arc};

use remuda_common::node::inventory::{Gpu, Topology};

/// From the best down.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Link {
    /// By NVLink.
    #[default]
    Direct,
    PcieSwitch,
    NumaNode,
    Far,
}

/// Between each two GPUs, by their positions in the inventory.
#[derive(Clone, Hash)]
pub(crate) struct Links(Arc<[Vec<Link>]>);

fn link(from: &Gpu, to: &Gpu) -> Link {
    let Topology { nvlink_peers, switch_peers, numa_node, .. } = &from.topology;
    match () {
        () if nvlink_peers.contains(&to.index) => Link::Direct,
        () if switch_peers.contains(&to.index) => Link::PcieSwitch,
        () if numa_node.is_some() && *numa_node == to.topology.numa_node => Link::NumaNode,
        () => Link::Far,
    }
}

impl Links {
    /// None where nothing is known.
    pub fn among(gpus: &[Gpu]) -> Option<Self> {
        let row = |from| gpus.iter().map(|to| link(from, to)).collect();
        let is_known = gpus.iter().any(|gpu| gpu.topology != Topology::default());
        is_known.then(|| Self(gpus.iter().map(row).collect()))
    }

    /// The worst link from one GPU to these others, and then all those links together.
    fn reach(&self, from: usize, others: &[usize]) -> (Link, u32) {
        let links = others.iter().filter(|to| **to != from).map(|to| self.0[from][*to]);
        links.fold(Default::default(), |(worst, sum), link| (worst.max(link), sum + link as u32))
    }

    /// Cuts the candidates down to the set whose worst link is best, and gives that link. Of equal
    /// sets it keeps the one that comes first.
    pub fn keep_closest(&self, candidates: &mut Vec<usize>, count: usize) -> Link {
        let pairs =
            (0..candidates.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
        let mut best: Option<((Link, u32), Vec<usize>)> = None;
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
                sum = sum + more;
                set.push(next);
            }
            best = best.filter(|(known, _)| *known <= (worst, sum)).or(Some(((worst, sum), set)));
            if sum == 0 || count == candidates.len() {
                break;
            }
        }
        let Some(((worst, _), set)) = best else { return Link::Far };
        *candidates = set;
        worst
    }

    /// Of some GPUs that are alike, the one that a task with several would miss the least.
    pub fn loneliest(&self, alike: impl Iterator<Item = usize>, free: &[usize]) -> Option<usize> {
        alike.min_by_key(|gpu| Reverse(self.reach(*gpu, free).1))
    }
}
