//! Checks NVIDIA's driver and container toolkit, for `remuda doctor` and `remuda join`.

use remuda_common::{base::text::counted, node::doctor::Finding};

use super::{
    devices::Injector,
    toolkit::{self, RENEW_CDI},
};
use crate::{
    gpu::Probe,
    runtime::{RuntimeError, trial::KnownGoodContainer},
};

const INSTALL_DRIVER: &str =
    "install NVIDIA's driver, or reboot if it was upgraded, until `nvidia-smi` lists every GPU";
const INSTALL_TOOLKIT: &str =
    "install nvidia-container-toolkit, then run `systemctl restart docker`";

pub fn check_driver(probe: &Probe) -> Finding {
    if let Some(fault) = &probe.fault {
        return Finding::warning("driver", fault.clone(), INSTALL_DRIVER);
    }
    for reading in &probe.gpus {
        if let Some(fault) = &reading.gpu.fault {
            let detail = format!("GPU {}: {fault}", reading.gpu.index);
            return Finding::warning("driver", detail, INSTALL_DRIVER);
        }
    }
    if probe.gpus.is_empty() {
        return Finding::warning("driver", "it finds no GPU", INSTALL_DRIVER);
    }
    let version = probe.driver_version.as_deref().unwrap_or_default();
    let cuda = probe.cuda_version.map(|newest| format!(", for CUDA up to {newest}"));
    let gpus = counted(probe.gpus.len(), "GPU");
    Finding::ok("driver", format!("{version}{}, with {gpus}", cuda.unwrap_or_default()))
}

/// Tries each way of giving a healthy GPU to an image, until one works.
pub async fn check_toolkit(
    known_good: &KnownGoodContainer,
    probe: &Probe,
) -> Result<Vec<Finding>, RuntimeError> {
    let mut findings = Vec::new();
    let Some(healthy) = probe.gpus.iter().find(|reading| reading.gpu.fault.is_none()) else {
        return Ok(findings);
    };
    let gpus = [healthy.gpu.uuid.clone()];
    for injector in Injector::candidates(&known_good.engine.cdi_devices().await?, &gpus) {
        let outcome = toolkit::try_injector(known_good, injector, &gpus, probe.clone()).await;
        findings.push(match (injector, &outcome) {
            (Injector::Cdi, Ok(())) => {
                Finding::ok("toolkit", "a container has got a GPU through CDI")
            }
            (Injector::Hook, Ok(())) => {
                Finding::ok("toolkit", "a container has got a GPU through its hook")
            }
            (Injector::Cdi, Err(failure)) => {
                Finding::warning("toolkit", format!("CDI gives no GPU: {failure}"), RENEW_CDI)
            }
            (Injector::Hook, Err(failure)) => {
                let detail = format!("jobs with an image and a GPU will not run here: {failure}");
                Finding::warning("toolkit", detail, INSTALL_TOOLKIT)
            }
        });
        if outcome.is_ok() {
            break;
        }
    }
    Ok(findings)
}
