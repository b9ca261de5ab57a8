//! What goes wrong with GPUs, and how severe it is. docs/admin/health.md has the table.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{ids::GpuUuid, time::Timestamp};

/// A fault that a card has had. The agent reports it again and again until the journal has it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incident {
    /// Counts the incidents of one node, so that a repeated report is recognised.
    pub number: u64,
    pub card: GpuUuid,
    /// The MIG slice that the fault came from, if NVML says.
    pub slice: Option<GpuUuid>,
    pub symptom: GpuFault,
}

/// A kind of hardware or driver fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuFault {
    Xid(u32),
    Vanished,
    NeedsReset,
    UncorrectableEcc,
    RemapFailed,
}

pub const CONTAINED_ECC_XID: u32 = 94;

/// How remuda responds to a GPU fault, from the mildest response up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The fault only raises an event.
    Notice,
    /// The program usually caused the fault. Its task gets a note, and is not stopped.
    Application,
    /// The task's data is corrupt, but the GPU is sound.
    Contained,
    /// The GPU takes no more jobs.
    Quarantine,
}

impl Severity {
    /// The default severity of an Xid, which follows the actions in NVIDIA's Xid catalogue.
    ///
    /// Programs cause Xid 109 too, and an event of 144 to 150 lacks the subcode that gives its
    /// severity. For those Xids, the GPU's recovery action decides whether it is quarantined.
    pub fn of_xid(xid: u32) -> Self {
        match xid {
            CONTAINED_ECC_XID => Self::Contained,
            46 | 48 | 54 | 62 | 64 | 74 | 79 | 95 | 110 | 119 | 120 | 136 | 140 | 143 | 151
            | 155 | 156 | 158 => Self::Quarantine,
            8
            | 11
            | 13
            | 25
            | 31
            | 32
            | 39..=41
            | 60
            | 68..=72
            | 75..=77
            | 80
            | 82..=86
            | 88
            | 89
            | 96..=105
            | 109
            | 126..=135
            | 139 => Self::Application,
            _ => Self::Notice,
        }
    }
}

fn meaning(xid: u32) -> Option<&'static str> {
    Some(match xid {
        13 => "a kernel misbehaved",
        31 => "a bad memory access",
        43 => "a program's work was stopped",
        45 => "cleaning up after another error",
        48 => "a double-bit memory error",
        54 => "its power cable is loose",
        62 => "a microcontroller halted",
        63 => "a memory row is being replaced",
        64 => "a memory row could not be replaced",
        74 | 144..=150 => "an NVLink error",
        79 => "it has left the bus",
        94 => "a contained memory error",
        95 => "an uncontained memory error",
        109 => "a context switch timed out",
        119 | 120 => "its firmware failed",
        154 => "its recovery action has changed",
        _ => return None,
    })
}

impl fmt::Display for GpuFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Xid(xid) => match meaning(xid) {
                Some(meaning) => write!(f, "Xid {xid} ({meaning})"),
                None => write!(f, "Xid {xid}"),
            },
            Self::Vanished => f.write_str("it has vanished"),
            Self::NeedsReset => f.write_str("it needs a reset"),
            Self::UncorrectableEcc => f.write_str("an uncorrectable ECC error"),
            Self::RemapFailed => f.write_str("row remapping has failed"),
        }
    }
}

/// Why a GPU has been taken out of service, and since when.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Quarantine {
    pub since: Timestamp,
    pub cause: String,
    /// False if the cap on quarantines had been reached. The GPU is then only used last.
    pub is_enforced: bool,
}

impl fmt::Display for Quarantine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_enforced {
            write!(f, "quarantined: {}", self.cause)
        } else {
            write!(f, "used last, since too many GPUs are quarantined already: {}", self.cause)
        }
    }
}

/// A request to put a drained or quarantined node or GPU back in service.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ResumeRequest {
    /// The index or UUID of the GPU to resume. If null, the node and all its GPUs are resumed, and the
    /// node's score is reset.
    pub gpu: Option<String>,
}
