//! Keeps a listener for Xid events running, and turns what it hears into incidents.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use remuda_common::{
    base::{error::excerpt, ids::GpuUuid, limits::DETAIL_CHARACTERS},
    node::gpu_fault::GpuFault,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    time::sleep,
};

use super::nvml::Line;
use crate::{
    Node,
    gpu::{Probe, WATCH_SUBCOMMAND, incidents, spawn},
};

const AGAIN_AFTER_AN_END: Duration = Duration::from_secs(2);
const AGAIN_AFTER_A_REFUSAL: Duration = Duration::from_secs(300);
/// After these, only the GPU's recovery action says whether it is sound.
const MAY_NEED_RECOVERY: [u32; 9] = [109, 144, 145, 146, 147, 148, 149, 150, 154];

fn cards(probe: &Option<Probe>) -> BTreeSet<GpuUuid> {
    probe.iter().flat_map(|probe| &probe.gpus).map(|reading| reading.gpu.card().clone()).collect()
}

pub(crate) async fn listen(node: &Arc<Node>) -> anyhow::Result<()> {
    let mut probes = node.probe.subscribe();
    while node.config.fake_gpus.is_none() {
        let known = cards(&*probes.wait_for(|probe| !cards(probe).is_empty()).await?);
        let one_more =
            async { probes.wait_for(|probe| !cards(probe).is_subset(&known)).await.map(drop) };
        let mut child = spawn(WATCH_SUBCOMMAND, node.config.nvml_library.as_deref());
        let heard = async {
            let outcome = match &mut child {
                Ok(child) => hear(node, child).await,
                Err(error) => Err(anyhow::anyhow!("{error}")),
            };
            match outcome {
                Ok(()) => std::future::pending().await,
                Err(error) => {
                    complain(node, Some(format!("{error:#}")));
                    sleep(AGAIN_AFTER_AN_END).await;
                }
            }
        };
        tokio::select! {
            () = heard => {}
            changed = one_more => changed?,
            () = refused_for_long(node) => {}
        }
        // A hung driver keeps it alive, and then no other may start.
        if let Ok(child) = &mut child {
            child.kill().await?;
        }
    }
    Ok(())
}

/// A card that has refused is asked again, though the others are heard.
async fn refused_for_long(node: &Node) {
    sleep(AGAIN_AFTER_A_REFUSAL).await;
    if node.deafness.borrow().is_none() {
        std::future::pending().await
    }
}

fn complain(node: &Node, cause: Option<String>) {
    let warning = cause
        .map(|cause| excerpt(&format!("Xid events are not heard: {cause}"), DETAIL_CHARACTERS));
    node.deafness.send_replace(warning);
    node.recheck.notify_one();
}

/// Ends well only if no card can be watched.
async fn hear(node: &Arc<Node>, child: &mut Child) -> anyhow::Result<()> {
    let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line) {
            Ok(Line::Watching { refused }) => complain(node, refused.into_iter().next()),
            Ok(Line::Xid { card, gpu_instance, xid }) => {
                let slice =
                    node.probe.borrow().iter().flat_map(|probe| &probe.gpus).find_map(|reading| {
                        let is_it = *reading.gpu.card() == card
                            && Some(reading.instance?[0]) == gpu_instance;
                        is_it.then(|| reading.gpu.uuid.clone())
                    });
                incidents::raise(node, card, slice, GpuFault::Xid(xid));
                if MAY_NEED_RECOVERY.contains(&xid) {
                    node.probe_now.notify_one();
                }
            }
            Err(_) => tracing::debug!("NVML says: {line}"),
        }
    }
    let status = child.wait().await?;
    anyhow::ensure!(status.success(), "the listener ended with {status}");
    Ok(())
}
