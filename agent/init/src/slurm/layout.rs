//! Where the tasks of a step run, among the job's nodes and beside its other steps. No I/O.

use super::options::{Gpus, Options};

/// What the job has, which is the same on each node.
pub struct Allocation {
    pub nodes: Vec<String>,
    pub cpus: usize,
    pub gpus: usize,
    pub tasks: Option<usize>,
    pub tasks_per_node: Option<usize>,
    pub cpus_per_task: Option<usize>,
    pub gpus_per_task: Option<usize>,
}

/// What a step holds on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Part {
    pub node: usize,
    pub cpus: usize,
    pub gpus: Vec<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Task {
    /// Its position among the step's parts.
    pub part: usize,
    pub local_id: usize,
    pub gpus: Vec<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub parts: Vec<Part>,
    /// By rank.
    pub tasks: Vec<Task>,
}

impl Allocation {
    fn candidates(&self, options: &Options) -> Result<Vec<usize>, String> {
        if let Some(stranger) = options.hosts.iter().find(|host| !self.nodes.contains(host)) {
            return Err(format!("{stranger} is not one of the job's nodes"));
        }
        let is_wanted = |name| {
            (options.hosts.is_empty() || options.hosts.contains(name))
                && !options.exclude.contains(name)
        };
        Ok((options.first_node..self.nodes.len())
            .filter(|node| is_wanted(&self.nodes[*node]))
            .collect())
    }

    /// How many nodes and tasks. What the step does not say, it takes from the job.
    fn size(&self, options: &Options, candidates: usize) -> Result<(usize, usize), String> {
        let most_nodes = options.nodes.unwrap_or(candidates);
        if most_nodes > candidates || candidates == 0 {
            return Err(format!(
                "the step needs {} nodes, and the job has {candidates} for it",
                most_nodes.max(1)
            ));
        }
        let on_each = |each: usize| each * most_nodes;
        let of_job = self
            .tasks_per_node
            .map(on_each)
            .map(|all| all.min(self.tasks.unwrap_or(all)))
            .or(self.tasks);
        let tasks =
            options.tasks.or(options.tasks_per_node.map(on_each)).or(of_job).unwrap_or(most_nodes);
        match options.tasks_per_node.map(|each| tasks.div_ceil(each)) {
            Some(needed) if needed > most_nodes => {
                Err(format!("{tasks} tasks need {needed} nodes, and the step has {most_nodes}"))
            }
            Some(needed) if options.nodes.is_none() => Ok((needed, tasks)),
            _ => Ok((most_nodes.min(tasks), tasks)),
        }
    }

    /// None while other steps hold what it needs.
    pub fn lay_out(&self, options: &Options, held: &[Part]) -> Result<Option<Layout>, String> {
        let held = if options.overlaps { &[] } else { held };
        let on = |node: usize| held.iter().filter(move |part| part.node == node);
        let busy_cpus = |node| on(node).map(|part| part.cpus).sum::<usize>();
        let free_gpus = |node| {
            (0..self.gpus)
                .filter(|gpu| on(node).all(|part| !part.gpus.contains(gpu)))
                .collect::<Vec<_>>()
        };

        let mut nodes = self.candidates(options)?;
        let (count, total) = self.size(options, nodes.len())?;
        nodes.sort_by_key(|node| (self.gpus - free_gpus(*node).len(), busy_cpus(*node)));
        nodes.truncate(count);
        nodes.sort_unstable();

        let gpus = options.gpus.or(self.gpus_per_task.map(Gpus::PerTask)).unwrap_or_default();
        let mut parts = Vec::new();
        let mut tasks = Vec::new();
        let mut fits = true;
        for (part, node) in nodes.into_iter().enumerate() {
            let share = |all: usize| all / count + usize::from(part < all % count);
            let cpus = share(total) * options.cpus_per_task.or(self.cpus_per_task).unwrap_or(1);
            let wanted = match gpus {
                Gpus::All => 0,
                Gpus::PerTask(each) => each * share(total),
                Gpus::PerNode(each) => each,
                Gpus::InAll(all) => share(all),
            };
            if wanted > self.gpus {
                return Err(format!(
                    "the step needs {wanted} GPUs on {}, where the job has {}",
                    self.nodes[node], self.gpus
                ));
            }
            let own: Vec<_> = free_gpus(node).into_iter().take(wanted).collect();
            fits &= own.len() == wanted
                && (busy_cpus(node) == 0 || busy_cpus(node) + cpus <= self.cpus);
            tasks.extend((0..share(total)).map(|local_id| {
                let gpus = match gpus {
                    Gpus::All => (0..self.gpus).collect(),
                    Gpus::PerTask(each) => {
                        own.iter().copied().skip(local_id * each).take(each).collect()
                    }
                    _ => own.clone(),
                };
                Task { part, local_id, gpus }
            }));
            parts.push(Part { node, cpus, gpus: own });
        }
        if options.is_cyclic {
            tasks.sort_by_key(|task| task.local_id);
        }
        Ok(fits.then_some(Layout { parts, tasks }))
    }
}
