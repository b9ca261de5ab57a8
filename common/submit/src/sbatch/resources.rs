//! From what a script asks for the whole job, each task or each node, to what each node must have.

use remuda_common::{
    base::{
        error::UserError,
        units::{Bytes, Cpus, Gpus},
    },
    job::{
        slurm::{Batch, SlurmLayout},
        spec::RoleSpec,
    },
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Per {
    Job,
    Node,
    Task,
    Cpu,
    Gpu,
}

#[derive(Default)]
pub(crate) struct Request {
    pub nodes: Option<(u32, u32)>,
    pub gpus_in_all: Option<u32>,
    pub gpus_per_node: Option<u32>,
    pub cpus_per_gpu: Option<u32>,
    pub memory: Option<(Per, Bytes)>,
}

impl Request {
    /// Where the script gives no way to count them, the job is put on one, to be divided later.
    fn nodes(&self, batch: &Batch, role: &RoleSpec) -> Result<Option<(u32, u32)>, UserError> {
        let fed = self
            .gpus_per_node
            .zip(batch.gpus_per_task)
            .and_then(|(of_node, each)| of_node.checked_div(each))
            .filter(|tasks| *tasks > 0);
        let by_tasks =
            batch.ntasks.zip(batch.ntasks_per_node.or(fed)).map(|(all, each)| all.div_ceil(each));
        let by_gpus = self
            .gpus_in_all
            .zip(self.gpus_per_node)
            .map(|(all, each)| all.div_ceil(each.max(1)).max(1));
        let listed = Some(role.hosts.len() as u32).filter(|count| *count > 0);
        let Some((least, most)) =
            self.nodes.or(by_tasks.or(by_gpus).or(listed).map(|count| (count, count)))
        else {
            return Ok(None);
        };
        let fault = match () {
            () if listed.is_some_and(|listed| listed < least) => {
                "--nodelist must name at least as many nodes as the job has"
            }
            () if by_tasks.is_some_and(|needed| needed > most) => {
                "--ntasks is more than --nodes can hold, by --ntasks-per-node or by their GPUs"
            }
            () if by_gpus.is_some_and(|needed| needed > most) => {
                "--gpus is more than --nodes times the GPUs of each"
            }
            // As in Slurm, no node is left without a task.
            () if let Some(tasks) = batch.ntasks.filter(|tasks| *tasks < least) => {
                return Ok(Some((tasks, tasks)));
            }
            () if self.gpus_in_all.is_some_and(|gpus| gpus > 0 && gpus < least) => {
                "--gpus is for the whole job, and is less than --nodes"
            }
            // Totals are shared out among the least, so more nodes would only be wasted.
            () if batch.ntasks.or(self.gpus_in_all).is_some() => {
                let count = least.max(by_tasks.max(by_gpus).unwrap_or(0));
                return Ok(Some((count, count)));
            }
            () => return Ok(Some((least, most))),
        };
        Err(UserError::new(fault))
    }

    /// Says whether the job wants all of a node's memory.
    pub fn apply(&self, batch: &mut Batch, role: &mut RoleSpec) -> Result<bool, UserError> {
        if let (None, None, Some((all, each))) =
            (batch.ntasks, batch.ntasks_per_node, self.gpus_in_all.zip(batch.gpus_per_task))
        {
            batch.ntasks = Some((all / each.max(1)).max(1));
        }
        let stated = self.nodes(batch, role)?;
        let (nodes, most) = stated.unwrap_or((1, 1));
        role.replicas = nodes;
        role.max_replicas = Some(most).filter(|most| *most > nodes);
        role.one_per_node = true;

        let tasks = batch.ntasks.map(|all| all.div_ceil(nodes)).or(batch.ntasks_per_node);
        let of_tasks = |each: u32| u64::from(each) * u64::from(tasks.unwrap_or(1));
        let (gpus_are_per, gpus) = match (self.gpus_per_node, self.gpus_in_all, batch.gpus_per_task)
        {
            (Some(each), ..) => (Per::Node, each.into()),
            (_, Some(all), _) => (Per::Job, all.div_ceil(nodes).into()),
            (.., each) => (Per::Task, of_tasks(each.unwrap_or(0))),
        };
        if of_tasks(batch.gpus_per_task.unwrap_or(0)) > gpus {
            return Err(UserError::new(format!(
                "by --gpus-per-task, a node's tasks need more than its {gpus} GPUs"
            )));
        }
        let gpus_are_divided = gpus_are_per != Per::Node;
        let (cpus_are_divided, cpus) = match (batch.cpus_per_task, self.cpus_per_gpu) {
            (Some(_), Some(_)) => {
                return Err(UserError::new(
                    "--cpus-per-task and --cpus-per-gpu exclude each other",
                ));
            }
            (_, Some(each)) => (gpus_are_divided, Some(u64::from(each) * gpus.max(1))),
            (None, _) if tasks.is_none() && !matches!(self.memory, Some((Per::Cpu, _))) => {
                (false, None)
            }
            (each, _) => (batch.ntasks.is_some(), Some(of_tasks(each.unwrap_or(1)))),
        };
        let (memory_is_divided, memory) = match self.memory {
            Some((Per::Gpu, _)) if gpus == 0 => {
                return Err(UserError::new("--mem-per-gpu needs GPUs"));
            }
            Some((Per::Gpu, each)) => (gpus_are_divided, Some(each.share(gpus, 1))),
            Some((Per::Cpu, each)) => (cpus_are_divided, Some(each.share(cpus.unwrap_or(1), 1))),
            other => (false, other.map(|(_, size)| size)),
        };
        role.gpus = Gpus::whole(gpus);
        role.cpus = cpus.map(Cpus::whole);
        role.memory = memory.filter(|size| size.0 > 0);
        batch.cpus_per_gpu = self.cpus_per_gpu;
        match self.memory {
            Some((Per::Cpu, each)) => batch.memory_per_cpu_bytes = Some(each),
            Some((Per::Gpu, each)) => batch.memory_per_gpu_bytes = Some(each),
            _ => {}
        }

        let parts =
            batch.ntasks.or(self.gpus_in_all).filter(|parts| stated.is_none() && *parts > 1);
        batch.divide = parts.map(|parts| SlurmLayout {
            parts,
            gpus: gpus_are_divided,
            cpus: cpus_are_divided,
            memory: memory_is_divided,
        });
        Ok(memory == Some(Bytes(0)))
    }
}
