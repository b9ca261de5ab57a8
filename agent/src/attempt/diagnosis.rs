//! Decides who is to blame when the runtime refuses a container. The node is blamed only if a container
//! that is known to be good fails there too.

use std::sync::Arc;

use remuda_common::job::{ending::NextTry, environment::Environment};
use tokio::sync::watch;

use crate::{
    base::{Trigger, off_thread},
    failure::Failure,
    gpu::GpuBackend,
    runtime::{
        Devices, Feature, Image, RuntimeError, node_devices::NodeDevices, trial::KnownGoodContainer,
    },
};

/// Diagnoses failed starts, and remembers the features that the runtime has refused.
pub struct Diagnoser {
    pub known_good: KnownGoodContainer,
    pub gpu_backend: Arc<dyn GpuBackend>,
    pub node_devices: NodeDevices,
    pub recheck_health: Trigger,
    pub is_cpuset_refused: watch::Sender<bool>,
    pub is_memlock_refused: watch::Sender<bool>,
}

impl Diagnoser {
    /// `devices` are those of the container that has failed.
    pub async fn diagnose(&self, error: RuntimeError, devices: &Devices) -> Failure {
        let detail = error.to_string();
        // The next start does without a feature that has been refused.
        if let RuntimeError::Unsupported { feature, .. } = error {
            self.record_refusal(feature, &detail);
            return Failure::Transient(detail);
        }
        if let RuntimeError::UnmetCondition { condition, .. } = &error
            && let Some(failure) = self.gpu_backend.explain_unmet_condition(condition)
        {
            return failure;
        }

        let Err(with_same_devices) = self.run_known_good(devices.clone()).await else {
            let has_timed_out = matches!(error, RuntimeError::TimedOut(_));
            let next_try = if has_timed_out { NextTry::Later } else { NextTry::OnAnotherNode };
            return Failure::Retry(detail, next_try);
        };
        if devices.request.is_none() {
            return blame_node(with_same_devices, detail);
        }
        if let Err(without_gpus) = self.run_known_good_without_gpus().await {
            return blame_node(without_gpus, detail);
        }
        // Only the container toolkit is at fault. The next start takes another way to the GPUs, or gives
        // the task back.
        self.gpu_backend.record_toolkit_fault(devices, &with_same_devices.to_string());
        self.recheck_health.fire();
        Failure::Transient(detail)
    }

    fn record_refusal(&self, feature: Feature, detail: &str) {
        match feature {
            Feature::Cpuset => {
                tracing::warn!("tasks will not be kept on CPUs of their own: {detail}");
                self.is_cpuset_refused.send_replace(true);
            }
            Feature::UnlimitedMemlock => {
                self.is_memlock_refused.send_replace(true);
                self.recheck_health.fire();
            }
        }
    }

    async fn run_known_good(&self, devices: Devices) -> Result<(), Failure> {
        let mut env = Environment::new();
        self.gpu_backend.confine_variables(&mut env, &devices, &devices.gpus, &Image::default());
        self.known_good.run(devices, env).await
    }

    async fn run_known_good_without_gpus(&self) -> Result<(), Failure> {
        let node_devices = self.node_devices.clone();
        let files = off_thread(move || node_devices.files()).await?;
        self.run_known_good(Devices { files, ..Devices::default() }).await
    }
}

/// The user sees their own container's error, unless the trial has found the runtime to be down.
fn blame_node(trial_failure: Failure, detail: String) -> Failure {
    match trial_failure {
        Failure::Node(_) => Failure::Node(detail),
        runtime_is_down => runtime_is_down,
    }
}
