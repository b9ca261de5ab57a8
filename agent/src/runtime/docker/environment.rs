//! The variables of a task's container. Each group overrides those before it.

use remuda_common::{
    base::{ids::GpuUuid, units::Seconds},
    job::{
        environment::{DEVICE_GRANTS, Environment},
        files::WORKSPACE,
    },
    protocol::agent::Main,
};

use super::request::{Container, comma_separated, private, text};
use crate::{
    attempt::slurm,
    state_dir::{REMAINING, WARNING},
};

/// These name one of the node's interfaces, which a task with a network of its own does not have.
const INTERFACE_VARIABLES: [&str; 2] = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];
/// Slurm gives a job with no time limit an end so far off.
const NO_TIME_LIMIT: Seconds = Seconds::days(365);

fn environment<const N: usize>(pairs: [(&str, String); N]) -> Environment {
    pairs.map(|(name, value)| (name.to_owned(), value)).into()
}

/// A task's own GPUs, by UUID. A list that the job has set counts among those alone.
fn own_cuda_devices(own: &[GpuUuid], stated: Option<&String>) -> String {
    let Some(stated) = stated else { return comma_separated(own) };
    let find = |item: &str| match item.trim().parse::<usize>() {
        Ok(index) => own.get(index).cloned(),
        Err(_) => own.iter().find(|gpu| gpu.as_str() == item.trim()).cloned(),
    };
    // CUDA, too, stops at the first item that it does not know.
    comma_separated(&stated.split(',').map_while(find).collect::<Vec<_>>())
}

impl Container<'_> {
    pub(super) fn environment(&self) -> Environment {
        let launch = self.launch;
        let mut all = self.defaults();
        all.retain(|name, _| self.image.variable(name).is_none());
        all.extend(self.defaults_for_a_fraction());
        all.extend(launch.inherited_env.clone());
        all.extend(environment([
            ("USER", launch.user.name.to_string()),
            ("LOGNAME", launch.user.name.to_string()),
            ("HOME", text(&self.home)),
        ]));
        all.extend(self.config.env.clone());
        if launch.network.is_none() {
            all.retain(|name, _| !INTERFACE_VARIABLES.contains(&name.as_str()));
        }
        all.extend(launch.gang_env.clone());
        all.extend(self.slurm_variables());
        all.extend(launch.role.env.clone());

        // Last, so that neither the job nor its image can widen what it is given.
        for name in DEVICE_GRANTS.into_iter().filter(|name| self.image.variable(name).is_some()) {
            all.insert(name.to_owned(), String::new());
        }
        if self.devices.gpus.len() > self.assignment.gpus.len() {
            let own = own_cuda_devices(&self.assignment.gpus, all.get("CUDA_VISIBLE_DEVICES"));
            all.insert("CUDA_VISIBLE_DEVICES".to_owned(), own);
        }
        all.extend(self.facts());
        all
    }

    /// An image's own values take the place of these.
    fn defaults(&self) -> Environment {
        let cpu_count = self.cpus().0.div_ceil(1000);
        let mut all = environment([
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
            ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility".to_owned()),
            // Python holds output back when it goes to a pipe, and the log would not be live.
            ("PYTHONUNBUFFERED", "1".to_owned()),
            ("TMPDIR", "/tmp".to_owned()),
            // torchrun would kill workers that are still saving after 30 seconds.
            ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", self.launch.grace.0.to_string()),
        ]);
        if self.cpus().0.next_multiple_of(1000) < self.engine.cpus.0 {
            // Python's pools go by the machine's CPUs, and not by the cpuset.
            all.insert("PYTHON_CPU_COUNT".to_owned(), cpu_count.to_string());
            // Only a last resort: each of a launcher's workers would take this many threads.
            if self.cpuset.as_ref().is_none_or(|cpus| cpus.len() as u64 > cpu_count) {
                all.insert("OMP_NUM_THREADS".to_owned(), cpu_count.to_string());
            }
        }
        if let Some(interface) = &self.interface {
            all.insert("NCCL_SOCKET_IFNAME".to_owned(), interface.clone());
        }
        all
    }

    /// Left alone, JAX and TensorFlow take most of a GPU's memory at once, whoever shares it.
    fn defaults_for_a_fraction(&self) -> Environment {
        let share = self.assignment.gpu_share;
        if share.is_whole() {
            return Environment::new();
        }
        environment([
            ("XLA_PYTHON_CLIENT_MEM_FRACTION", share.share(9, 10).to_string()),
            ("TF_FORCE_GPU_ALLOW_GROWTH", "true".to_owned()),
        ])
    }

    /// Those that only the node knows, since a time limit counts from the container's start.
    fn slurm_variables(&self) -> Environment {
        if !matches!(self.launch.main, Main::Slurm { .. }) {
            return Environment::new();
        }
        let start = crate::now();
        let end = start + self.launch.time_limit.unwrap_or(NO_TIME_LIMIT);
        let mut all = environment([
            ("SLURM_JOB_START_TIME", (start.millis() / 1000).to_string()),
            ("SLURM_JOB_END_TIME", (end.millis() / 1000).to_string()),
        ]);
        all.extend([slurm::fallback_variable()]);
        all
    }

    fn facts(&self) -> Environment {
        let launch = self.launch;
        let id = self.assignment.id;
        let mut all = environment([
            ("NVIDIA_VISIBLE_DEVICES", self.devices.visible_to_the_hook()),
            ("REMUDA_JOB_ID", id.job.to_string()),
            ("REMUDA_ROLE", launch.role.name.to_string()),
            ("REMUDA_TASK_INDEX", launch.index.to_string()),
            ("REMUDA_REPLICAS", launch.replicas.to_string()),
            ("REMUDA_GPU_SHARE", self.assignment.gpu_share.to_string()),
            ("REMUDA_ATTEMPT", id.number.to_string()),
            ("REMUDA_NODE", self.owner.node.to_string()),
            ("REMUDA_GPUS", comma_separated(&self.assignment.gpus)),
            ("REMUDA_SCRATCH", text(&private("scratch"))),
            ("REMUDA_WARNING_FILE", text(&private("log").join(WARNING))),
            ("REMUDA_REMAINING_FILE", text(&private("log").join(REMAINING))),
        ]);
        if launch.has_workspace() {
            all.insert("REMUDA_WORKSPACE".to_owned(), WORKSPACE.to_owned());
        }
        if let Some(directory) = launch.checkpoint() {
            all.insert("REMUDA_CHECKPOINT".to_owned(), text(&directory));
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_own_list_of_cuda_devices_counts_among_its_own_gpus() {
        let own = ["GPU-c", "GPU-d"].map(|uuid| uuid.parse().unwrap());
        let visible = |stated: &str| own_cuda_devices(&own, Some(&stated.to_owned()));
        assert_eq!(own_cuda_devices(&own, None), "GPU-c,GPU-d");
        assert_eq!(["1,0", "0,2,1", "GPU-a", ""].map(visible), ["GPU-d,GPU-c", "GPU-c", "", ""]);
    }
}
