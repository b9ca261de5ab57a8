//! Places the tasks of a step on the job's nodes, beside the job's other steps. It does no I/O.

use super::options::{Gpus, Options};

/// The job's nodes, the CPUs and GPUs that it has on each, and its defaults for steps.
pub struct JobAllocation {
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
    /// An index into the job's nodes.
    pub node: usize,
    pub cpus: usize,
    pub gpus: Vec<usize>,
}

/// One process of a step.
#[derive(Debug, PartialEq, Eq)]
pub struct Task {
    /// An index into the step's parts, which says which node the task runs on.
    pub part: usize,
    pub local_id: usize,
    pub gpus: Vec<usize>,
}

/// Where a step runs.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub parts: Vec<Part>,
    /// The tasks, in order of rank.
    pub tasks: Vec<Task>,
}

impl JobAllocation {
    /// The nodes that the options allow the step to use.
    fn candidates(&self, options: &Options) -> Result<Vec<usize>, String> {
        if let Some(unknown) = options.hosts.iter().find(|host| !self.nodes.contains(host)) {
            return Err(format!("{unknown} is not one of the job's nodes"));
        }
        let is_wanted = |name| {
            (options.hosts.is_empty() || options.hosts.contains(name))
                && !options.exclude.contains(name)
        };
        Ok((options.first_node..self.nodes.len())
            .filter(|node| is_wanted(&self.nodes[*node]))
            .collect())
    }

    /// The step's numbers of nodes and of tasks. The job's values fill in for missing options.
    fn size(&self, options: &Options, candidates: usize) -> Result<(usize, usize), String> {
        let max_nodes = options.nodes.unwrap_or(candidates);
        if max_nodes > candidates || candidates == 0 {
            return Err(format!(
                "the step needs {} nodes, and the job has {candidates} for it",
                max_nodes.max(1)
            ));
        }
        let on_all_nodes = |per_node: usize| per_node * max_nodes;
        let job_tasks = match (self.tasks_per_node.map(on_all_nodes), self.tasks) {
            (Some(by_nodes), Some(total)) => Some(by_nodes.min(total)),
            (by_nodes, total) => by_nodes.or(total),
        };
        let step_tasks = options.tasks.or(options.tasks_per_node.map(on_all_nodes));
        let tasks = step_tasks.or(job_tasks).unwrap_or(max_nodes);
        match options.tasks_per_node.map(|each| tasks.div_ceil(each)) {
            Some(needed) if needed > max_nodes => {
                Err(format!("{tasks} tasks need {needed} nodes, and the step has {max_nodes}"))
            }
            Some(needed) if options.nodes.is_none() => Ok((needed, tasks)),
            _ => Ok((max_nodes.min(tasks), tasks)),
        }
    }

    /// Places a step. Returns `None` if it must wait, because other steps hold what it needs.
    pub fn lay_out(&self, options: &Options, held: &[Part]) -> Result<Option<Layout>, String> {
        let held = if options.overlaps { &[] } else { held };
        let held_on = |node: usize| held.iter().filter(move |part| part.node == node);
        let busy_cpus = |node| held_on(node).map(|part| part.cpus).sum::<usize>();
        let free_gpus = |node| {
            (0..self.gpus)
                .filter(|gpu| held_on(node).all(|part| !part.gpus.contains(gpu)))
                .collect::<Vec<_>>()
        };

        let mut nodes = self.candidates(options)?;
        let (node_count, task_count) = self.size(options, nodes.len())?;
        // Take the least busy nodes, and then put them back in the job's order.
        nodes.sort_by_key(|node| (self.gpus - free_gpus(*node).len(), busy_cpus(*node)));
        nodes.truncate(node_count);
        nodes.sort_unstable();

        let gpus = options.gpus.or(self.gpus_per_task.map(Gpus::PerTask)).unwrap_or_default();
        let mut parts = Vec::new();
        let mut tasks = Vec::new();
        let mut fits = true;
        for (part, node) in nodes.into_iter().enumerate() {
            // A total is split evenly, and the first nodes take the remainder.
            let share_of =
                |total: usize| total / node_count + usize::from(part < total % node_count);
            let local_tasks = share_of(task_count);
            let cpus = local_tasks * options.cpus_per_task.or(self.cpus_per_task).unwrap_or(1);
            let wanted = match gpus {
                Gpus::All => 0,
                Gpus::PerTask(count) => count * local_tasks,
                Gpus::PerNode(count) => count,
                Gpus::Total(count) => share_of(count),
            };
            if wanted > self.gpus {
                return Err(format!(
                    "the step needs {wanted} GPUs on {}, where the job has {}",
                    self.nodes[node], self.gpus
                ));
            }
            let taken: Vec<_> = free_gpus(node).into_iter().take(wanted).collect();
            // A step that is alone on a node may ask for more CPUs than the job has there.
            let has_cpus = busy_cpus(node) == 0 || busy_cpus(node) + cpus <= self.cpus;
            fits &= has_cpus && taken.len() == wanted;
            for local_id in 0..local_tasks {
                let gpus = match gpus {
                    Gpus::All => (0..self.gpus).collect(),
                    Gpus::PerTask(count) => {
                        taken.iter().copied().skip(local_id * count).take(count).collect()
                    }
                    Gpus::PerNode(_) | Gpus::Total(_) => taken.clone(),
                };
                tasks.push(Task { part, local_id, gpus });
            }
            parts.push(Part { node, cpus, gpus: taken });
        }
        if options.is_cyclic {
            tasks.sort_by_key(|task| task.local_id);
        }
        Ok(fits.then_some(Layout { parts, tasks }))
    }
}
