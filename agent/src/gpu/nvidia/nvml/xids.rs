//! Listens for Xid events, in a child process of the agent.

use std::{collections::BTreeMap, os::unix::process::parent_id, path::Path};

use nvml_wrapper::{bitmasks::event::EventTypes, error::NvmlError};
use remuda_common::base::ids::GpuUuid;
use serde::{Deserialize, Serialize};

use super::raw;

const WAIT_MS: u32 = 500;
/// NVML's GPU instance for an event that concerns the whole card.
const NO_INSTANCE: u32 = u32::MAX;

/// One line of the listener's output.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WatcherMessage {
    /// The first message. It lists each card that cannot be watched, with the cause.
    Watching {
        refused: Vec<String>,
    },
    Xid {
        card: GpuUuid,
        gpu_instance: Option<u32>,
        xid: u32,
    },
}

/// Sends each event until the parent process has gone, or returns at once if no card can be watched.
/// This blocks.
pub fn watch_xids(
    library: Option<&Path>,
    send: impl Fn(&WatcherMessage) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let parent = parent_id();
    let nvml = super::open(library).map_err(anyhow::Error::msg)?;
    let mut cards = BTreeMap::<usize, GpuUuid>::new();
    let mut refused = Vec::new();
    let set = nvml.create_event_set();
    for index in 0..nvml.device_count()? {
        let register = || {
            let device = nvml.device_by_index(index)?;
            let set = set.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?;
            raw::register_xids(&nvml, &device, set)?;
            anyhow::Ok((raw::address(&device), device.uuid()?.parse()?))
        };
        match register() {
            Ok((address, uuid)) => {
                cards.insert(address, uuid);
            }
            Err(error) => refused.push(format!("GPU {index}: {error}")),
        }
    }
    send(&WatcherMessage::Watching { refused })?;
    while let Ok(set) = &set
        && !cards.is_empty()
        && parent_id() == parent
    {
        let event = match raw::next_event(&nvml, set, WAIT_MS) {
            Err(NvmlError::Timeout) => continue,
            other => other?,
        };
        if let Some(card) = cards.get(&event.device)
            && let Ok(xid) = event.data.try_into()
            && event.kind & EventTypes::CRITICAL_XID_ERROR.bits() != 0
        {
            let gpu_instance = (event.gpu_instance != NO_INSTANCE).then_some(event.gpu_instance);
            send(&WatcherMessage::Xid { card: card.clone(), gpu_instance, xid })?;
        }
    }
    Ok(())
}
