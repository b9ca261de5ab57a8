//! The variables that CUDA and NVIDIA's container hook read. No I/O.

use remuda_common::{
    base::ids::GpuUuid,
    job::environment::{DEVICE_GRANTS, Environment},
};

use super::devices::Injector;
use crate::runtime::{Devices, Image, comma_separated};

pub const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

pub fn defaults() -> Environment {
    let pairs =
        [("CUDA_DEVICE_ORDER", "PCI_BUS_ID"), ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")];
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

/// Whether the hook reads this variable from a container. Other names that start with `NVIDIA_`,
/// such as `NVIDIA_API_KEY`, may be secrets.
pub fn is_read_by_hook(name: &str) -> bool {
    const SETTINGS: [&str; 7] = [
        "CUDA_VERSION",
        "NVIDIA_DISABLE_REQUIRE",
        "NVIDIA_DRIVER_CAPABILITIES",
        "NVIDIA_GDRCOPY",
        "NVIDIA_GDS",
        "NVIDIA_MOFED",
        "NVIDIA_NVSWITCH",
    ];
    DEVICE_GRANTS.contains(&name) || SETTINGS.contains(&name) || name.starts_with("NVIDIA_REQUIRE_")
}

/// Tells the hook which GPUs to add. Where the hook is Docker's default runtime, it reads this variable
/// in every container, so a container that does not use the hook must name none.
pub fn for_hook(devices: &Devices) -> Environment {
    let visible = match Injector::of(devices) {
        Some(Injector::Hook) => comma_separated(&devices.gpus),
        _ => "void".to_owned(),
    };
    [("NVIDIA_VISIBLE_DEVICES".to_owned(), visible)].into()
}

/// Overrides every variable with which a job or its image could widen what it is given.
pub fn confine(env: &mut Environment, devices: &Devices, assigned: &[GpuUuid], image: &Image) {
    for name in DEVICE_GRANTS {
        if image.variable(name).is_some() {
            env.insert(name.to_owned(), String::new());
        }
    }
    // The task can open the GPUs of its gang's other tasks, but computes only on its own.
    if devices.gpus.len() > assigned.len() {
        let visible = visible_among(assigned, env.get(CUDA_VISIBLE_DEVICES));
        env.insert(CUDA_VISIBLE_DEVICES.to_owned(), visible);
    }
    env.extend(for_hook(devices));
}

/// Lists a task's GPUs by UUID. If the job has set a list itself, its indexes count among those GPUs.
fn visible_among(assigned: &[GpuUuid], stated: Option<&String>) -> String {
    let Some(stated) = stated else { return comma_separated(assigned) };
    let find = |item: &str| match item.trim().parse::<usize>() {
        Ok(index) => assigned.get(index).cloned(),
        Err(_) => assigned.iter().find(|gpu| gpu.as_str() == item.trim()).cloned(),
    };
    // CUDA, too, stops at the first item that it does not know.
    let visible: Vec<_> = stated.split(',').map_while(find).collect();
    comma_separated(&visible)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_own_list_of_cuda_devices_counts_among_its_own_gpus() {
        let assigned = ["GPU-c", "GPU-d"].map(|uuid| uuid.parse().unwrap());
        let visible = |stated: &str| visible_among(&assigned, Some(&stated.to_owned()));
        assert_eq!(visible_among(&assigned, None), "GPU-c,GPU-d");
        assert_eq!(["1,0", "0,2,1", "GPU-a", ""].map(visible), ["GPU-d,GPU-c", "GPU-c", "", ""]);
    }
}
