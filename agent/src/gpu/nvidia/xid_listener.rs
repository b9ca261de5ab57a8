//! Keeps a child process listening for Xid events, and turns those events into incidents.

use std::{collections::BTreeSet, future::pending, io, time::Duration};

use anyhow::Context;
use remuda_common::{
    base::{error::excerpt, ids::GpuUuid, limits::DETAIL_CHARACTERS},
    node::gpu_fault::GpuFault,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    sync::watch,
    time::sleep,
};

use super::{helper::Helpers, nvml::WatcherMessage};
use crate::gpu::{Probe, WatchContext};

/// The delay before a child that has failed is started again.
const RESTART_DELAY: Duration = Duration::from_secs(2);
/// How often the child is restarted while some card refuses to be watched.
const REFUSAL_RETRY_INTERVAL: Duration = Duration::from_secs(300);
/// After these Xids, only the GPU's recovery action says whether it is healthy, so a probe is due.
const XIDS_THAT_MAY_NEED_RECOVERY: [u32; 9] = [109, 144, 145, 146, 147, 148, 149, 150, 154];

fn cards(probe: &Option<Probe>) -> BTreeSet<GpuUuid> {
    probe.iter().flat_map(|probe| &probe.gpus).map(|reading| reading.gpu.card().clone()).collect()
}

/// The MIG slice of a card that has this GPU instance.
fn find_slice(probe: &Probe, card: &GpuUuid, gpu_instance: u32) -> Option<GpuUuid> {
    let slice = probe.gpus.iter().find(|reading| {
        reading.gpu.card() == card && reading.instance.is_some_and(|[id, _]| id == gpu_instance)
    });
    slice.map(|reading| reading.gpu.uuid.clone())
}

/// Runs the child, and remembers why any events are being missed.
#[derive(Default)]
pub struct XidListener {
    warning: watch::Sender<Option<String>>,
}

impl XidListener {
    pub fn warning(&self) -> Option<String> {
        self.warning.borrow().clone()
    }

    /// Starts a new child whenever the last has failed, or a probe shows a card that it does not watch.
    pub async fn run(&self, helpers: &Helpers, context: &WatchContext) -> anyhow::Result<()> {
        let mut probes = context.probes.subscribe();
        loop {
            let watched = cards(&*probes.wait_for(|probe| !cards(probe).is_empty()).await?);
            let new_card = async {
                probes.wait_for(|probe| !cards(probe).is_subset(&watched)).await.map(drop)
            };
            let mut child = helpers.spawn_xid_watcher();
            tokio::select! {
                () = self.until_failure(&mut child, context) => {}
                found = new_card => found?,
                () = self.until_refusal_retry_is_due() => {}
            }
            // This waits for the child to die. A hung driver keeps it alive, and no other may start then.
            if let Ok(child) = &mut child {
                child.kill().await?;
            }
        }
    }

    async fn until_failure(&self, child: &mut io::Result<Child>, context: &WatchContext) {
        let cause = match child {
            Err(error) => error.to_string(),
            Ok(child) => match self.read_events(child, context).await {
                Ok(()) => pending().await,
                Err(error) => format!("{error:#}"),
            },
        };
        self.set_warning(Some(cause), context);
        sleep(RESTART_DELAY).await;
    }

    async fn until_refusal_retry_is_due(&self) {
        sleep(REFUSAL_RETRY_INTERVAL).await;
        if self.warning().is_none() {
            pending().await
        }
    }

    fn set_warning(&self, cause: Option<String>, context: &WatchContext) {
        let warning = cause.map(|cause| format!("Xid events are not heard: {cause}"));
        self.warning.send_replace(warning.map(|warning| excerpt(&warning, DETAIL_CHARACTERS)));
        context.recheck_health.fire();
    }

    /// Reads until the child exits. The child exits with success only if no card can be watched.
    async fn read_events(&self, child: &mut Child, context: &WatchContext) -> anyhow::Result<()> {
        let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
        while let Some(line) = lines.next_line().await? {
            match serde_json::from_str(&line) {
                Ok(WatcherMessage::Watching { refused }) => {
                    self.set_warning(refused.into_iter().next(), context);
                }
                Ok(WatcherMessage::Xid { card, gpu_instance, xid }) => {
                    let slice = gpu_instance
                        .and_then(|instance| find_slice(&context.probes.latest(), &card, instance));
                    context.incidents.raise(card, slice, GpuFault::Xid(xid));
                    if XIDS_THAT_MAY_NEED_RECOVERY.contains(&xid) {
                        context.probes.request();
                    }
                }
                Err(_) => tracing::debug!("NVML says: {line}"),
            }
        }
        let status = child.wait().await?;
        anyhow::ensure!(status.success(), "the listener ended with {status}");
        Ok(())
    }
}
