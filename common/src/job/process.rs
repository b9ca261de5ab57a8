//! What a job's processes take from the submitter's shell, apart from variables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::error::UserError;

// Locked memory is not among these: a shell's few megabytes would cut NCCL off from InfiniBand.
words!(ResourceLimit {
    AddressSpace = "as",
    CoreSize = "core",
    CpuTime = "cpu",
    DataSize = "data",
    FileSize = "fsize",
    OpenFiles = "nofile",
    Processes = "nproc",
    StackSize = "stack",
});

// When `remuda run` has gone, a terminal's input is ended. A stream's stays open, since it is incomplete.
words!(InputKind { Terminal = "terminal", Stream = "stream", });

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ProcessSettings {
    /// The umask as a number: 63 is `umask 077`. If null, the umask is 022.
    pub umask: Option<u32>,
    /// The soft resource limits, by the names of `prlimit` and in the units of `setrlimit`. Null is unlimited.
    #[schema(value_type = BTreeMap<String, Option<u64>>)]
    pub soft_limits: BTreeMap<ResourceLimit, Option<u64>>,
    /// If set, the first task's standard input comes through a session, as `remuda run` sends it.
    #[schema(value_type = Option<String>)]
    pub stdin: Option<InputKind>,
    /// If true, the submitter reads the job's logs with `attached=true`, as `remuda run` does. The
    /// job then waits for a reader that falls far behind, so that the reader misses nothing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub attached: bool,
}

impl ProcessSettings {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn check(&self) -> Result<(), UserError> {
        match self.umask {
            Some(umask) if umask > 0o777 => {
                Err(UserError::new(format!("{umask} is not a umask")).hint("give 0 to 511"))
            }
            _ => Ok(()),
        }
    }
}
