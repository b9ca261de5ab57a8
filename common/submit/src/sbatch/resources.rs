//! Works out what each node must have from what a script asks for the job, a task or a node.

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

use crate::values::TaskRange;

/// What an amount in a script is counted for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Per {
    Job,
    Node,
    Task,
    Cpu,
    Gpu,
}

/// The script's options about resources that [`Batch`] does not keep.
#[derive(Default)]
pub(super) struct Request {
    pub nodes: Option<TaskRange>,
    pub gpus_in_all: Option<u32>,
    pub gpus_per_node: Option<u32>,
    pub cpus_per_gpu: Option<u32>,
    pub tasks_per_gpu: Option<u32>,
    pub memory: Option<(Per, Bytes)>,
}

/// How much of one resource each node gets.
struct NodeAmount<T> {
    amount: T,
    /// Whether the amount shrinks if the job is later spread over more nodes.
    is_divided: bool,
}

impl Request {
    /// Turns `--ntasks-per-gpu` into a number of tasks or, if that is stated, of GPUs.
    pub fn count_tasks_by_gpus(&mut self, batch: &mut Batch) -> Result<(), UserError> {
        let Some(per_gpu) = self.tasks_per_gpu else { return Ok(()) };
        if batch.gpus_per_task.is_some() || batch.ntasks_per_node.is_some() {
            return Err(UserError::new(
                "--ntasks-per-gpu excludes --gpus-per-task and --ntasks-per-node",
            ));
        }
        match (batch.ntasks, self.gpus_in_all, self.gpus_per_node) {
            (Some(tasks), None, None) => self.gpus_in_all = Some(tasks.div_ceil(per_gpu)),
            (Some(tasks), Some(gpus), _) if tasks != gpus.saturating_mul(per_gpu) => {
                return Err(UserError::new("--ntasks is not --ntasks-per-gpu times --gpus"));
            }
            (_, Some(gpus), _) => batch.ntasks = Some(gpus.saturating_mul(per_gpu)),
            (_, None, Some(gpus)) => batch.ntasks_per_node = Some(gpus.saturating_mul(per_gpu)),
            (None, None, None) => {
                return Err(UserError::new("--ntasks-per-gpu needs --ntasks, --gpus or --gres"));
            }
        }
        Ok(())
    }

    /// How many nodes the job takes. `None` means that the script gives no way to count them: the job
    /// is then put on one node, and admission may divide it among more.
    fn node_count(&self, batch: &Batch, role: &RoleSpec) -> Result<Option<TaskRange>, UserError> {
        let tasks_that_gpus_allow = self
            .gpus_per_node
            .zip(batch.gpus_per_task)
            .and_then(|(per_node, per_task)| per_node.checked_div(per_task))
            .filter(|tasks| *tasks > 0);
        let tasks_per_node = batch.ntasks_per_node.or(tasks_that_gpus_allow);
        let needed_for_tasks =
            batch.ntasks.zip(tasks_per_node).map(|(total, per_node)| total.div_ceil(per_node));
        let needed_for_gpus = self
            .gpus_in_all
            .zip(self.gpus_per_node)
            .map(|(total, per_node)| total.div_ceil(per_node.max(1)).max(1));
        let listed = Some(role.hosts.len() as u32).filter(|count| *count > 0);
        let implied = needed_for_tasks.or(needed_for_gpus).or(listed).map(TaskRange::exactly);
        let Some(range) = self.nodes.or(implied) else {
            return Ok(None);
        };

        if listed.is_some_and(|listed| listed < range.min) {
            return Err(UserError::new(
                "--nodelist must name at least as many nodes as the job has",
            ));
        }
        if needed_for_tasks.is_some_and(|needed| needed > range.max) {
            return Err(UserError::new(
                "--ntasks is more than --nodes can hold, by --ntasks-per-node or by their GPUs",
            ));
        }
        if needed_for_gpus.is_some_and(|needed| needed > range.max) {
            return Err(UserError::new("--gpus is more than --nodes times the GPUs of each"));
        }
        // As in Slurm, no node is left without a task.
        if let Some(tasks) = batch.ntasks
            && tasks < range.min
        {
            return Ok(Some(TaskRange::exactly(tasks)));
        }
        if self.gpus_in_all.is_some_and(|gpus| gpus > 0 && gpus < range.min) {
            return Err(UserError::new("--gpus is for the whole job, and is less than --nodes"));
        }
        // Totals are shared out among the fewest nodes, so more would only be wasted.
        if batch.ntasks.is_some() || self.gpus_in_all.is_some() {
            let needed = needed_for_tasks.max(needed_for_gpus).unwrap_or(0);
            return Ok(Some(TaskRange::exactly(range.min.max(needed))));
        }
        Ok(Some(range))
    }

    fn gpus(&self, batch: &Batch, nodes: u32, tasks: u64) -> Result<NodeAmount<u64>, UserError> {
        let for_tasks = u64::from(batch.gpus_per_task.unwrap_or(0)) * tasks;
        let (per, amount) = match (self.gpus_per_node, self.gpus_in_all) {
            (Some(per_node), _) => (Per::Node, per_node.into()),
            (None, Some(total)) => (Per::Job, total.div_ceil(nodes).into()),
            (None, None) => (Per::Task, for_tasks),
        };
        if for_tasks > amount {
            return Err(UserError::new(format!(
                "by --gpus-per-task, a node's tasks need more than its {amount} GPUs"
            )));
        }
        Ok(NodeAmount { amount, is_divided: per != Per::Node })
    }

    fn cpus(
        &self,
        batch: &Batch,
        tasks: Option<u32>,
        gpus: &NodeAmount<u64>,
    ) -> Result<NodeAmount<Option<u64>>, UserError> {
        if let Some(per_gpu) = self.cpus_per_gpu {
            if batch.cpus_per_task.is_some() {
                return Err(UserError::new(
                    "--cpus-per-task and --cpus-per-gpu exclude each other",
                ));
            }
            let amount = u64::from(per_gpu) * gpus.amount.max(1);
            return Ok(NodeAmount { amount: Some(amount), is_divided: gpus.is_divided });
        }
        let memory_is_per_cpu = matches!(self.memory, Some((Per::Cpu, _)));
        if batch.cpus_per_task.is_none() && tasks.is_none() && !memory_is_per_cpu {
            return Ok(NodeAmount { amount: None, is_divided: false });
        }
        let amount = u64::from(batch.cpus_per_task.unwrap_or(1)) * u64::from(tasks.unwrap_or(1));
        Ok(NodeAmount { amount: Some(amount), is_divided: batch.ntasks.is_some() })
    }

    fn memory(
        &self,
        gpus: &NodeAmount<u64>,
        cpus: &NodeAmount<Option<u64>>,
    ) -> Result<NodeAmount<Option<Bytes>>, UserError> {
        let Some((per, size)) = self.memory else {
            return Ok(NodeAmount { amount: None, is_divided: false });
        };
        let (count, is_divided) = match per {
            Per::Gpu if gpus.amount == 0 => return Err(UserError::new("--mem-per-gpu needs GPUs")),
            Per::Gpu => (gpus.amount, gpus.is_divided),
            Per::Cpu => (cpus.amount.unwrap_or(1), cpus.is_divided),
            Per::Job | Per::Node | Per::Task => (1, false),
        };
        Ok(NodeAmount { amount: Some(size.share(count, 1)), is_divided })
    }

    /// Sizes the role. Returns whether the job wants all of a node's memory, as `--mem=0` does.
    pub fn apply(&self, batch: &mut Batch, role: &mut RoleSpec) -> Result<bool, UserError> {
        if batch.ntasks.is_none()
            && batch.ntasks_per_node.is_none()
            && let Some((total, per_task)) = self.gpus_in_all.zip(batch.gpus_per_task)
        {
            batch.ntasks = Some((total / per_task.max(1)).max(1));
        }
        let stated_nodes = self.node_count(batch, role)?;
        let nodes = stated_nodes.unwrap_or(TaskRange::exactly(1));
        role.replicas = nodes.min;
        role.max_replicas = nodes.max_replicas();
        role.one_per_node = true;

        let tasks_per_node =
            batch.ntasks.map(|total| total.div_ceil(nodes.min)).or(batch.ntasks_per_node);
        let gpus = self.gpus(batch, nodes.min, tasks_per_node.unwrap_or(1).into())?;
        let cpus = self.cpus(batch, tasks_per_node, &gpus)?;
        let memory = self.memory(&gpus, &cpus)?;
        role.gpus = Gpus::whole(gpus.amount);
        role.cpus = cpus.amount.map(Cpus::whole);
        role.memory = memory.amount.filter(|size| size.0 > 0);

        batch.cpus_per_gpu = self.cpus_per_gpu;
        match self.memory {
            Some((Per::Cpu, size)) => batch.memory_per_cpu_bytes = Some(size),
            Some((Per::Gpu, size)) => batch.memory_per_gpu_bytes = Some(size),
            _ => {}
        }
        if stated_nodes.is_none()
            && let Some(parts) = batch.ntasks.or(self.gpus_in_all)
            && parts > 1
        {
            batch.divide = Some(SlurmLayout {
                parts,
                gpus: gpus.is_divided,
                cpus: cpus.is_divided,
                memory: memory.is_divided,
            });
        }
        Ok(memory.amount == Some(Bytes(0)))
    }
}
