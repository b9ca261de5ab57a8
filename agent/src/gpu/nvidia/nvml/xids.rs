//! Listens for Xid events, in a process of its own, and prints each as a line of JSON.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    os::unix::process::parent_id,
    path::Path,
};

use nvml_wrapper::{bitmasks::event::EventTypes, error::NvmlError};
use remuda_common::base::ids::GpuUuid;
use serde::{Deserialize, Serialize};

use super::raw;

const WAIT_MS: u32 = 500;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Line {
    /// The first. With each card that cannot be watched comes the cause.
    Watching {
        refused: Vec<String>,
    },
    Xid {
        card: GpuUuid,
        gpu_instance: Option<u32>,
        xid: u32,
    },
}

fn say(line: &Line) -> anyhow::Result<()> {
    // The driver's library may have left a line of its own unfinished.
    Ok(writeln!(io::stdout(), "\n{}", serde_json::to_string(line)?)?)
}

/// Until its parent has gone. This blocks.
pub fn watch(library: Option<&Path>) -> anyhow::Result<()> {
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
            Ok((address, uuid)) => drop(cards.insert(address, uuid)),
            Err(error) => refused.push(format!("GPU {index}: {error}")),
        }
    }
    say(&Line::Watching { refused })?;
    while let Ok(set) = &set
        && !cards.is_empty()
        && parent_id() == parent
    {
        let event = match raw::next_event(&nvml, set, WAIT_MS) {
            Err(NvmlError::Timeout) => continue,
            other => other?,
        };
        if let Some((card, xid)) = cards.get(&event.device).zip(event.data.try_into().ok())
            && event.kind & EventTypes::CRITICAL_XID_ERROR.bits() != 0
        {
            let gpu_instance = Some(event.gpu_instance).filter(|instance| *instance != u32::MAX);
            say(&Line::Xid { card: card.clone(), gpu_instance, xid })?;
        }
    }
    Ok(())
}
