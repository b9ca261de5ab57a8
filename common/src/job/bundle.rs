//! How the store holds files. A directory is packed as a tar archive, the archive is cut into chunks
//! at points that its content decides, and each chunk is named by its SHA-256. So equal parts are stored once.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use utoipa::ToSchema;

use crate::base::{
    error::{UserError, quoted},
    ids::{JobId, RoleName, UserName},
    time::Timestamp,
    units::{Bytes, Seconds},
};

pub const MIN_CHUNK: usize = 512 << 10;
pub const AVERAGE_CHUNK: usize = 1 << 20;
pub const MAX_CHUNK: usize = 4 << 20;
/// A SHA-256, and then a size in 4 bytes.
const MANIFEST_ENTRY_BYTES: usize = 36;
/// A tar archive with no entries is two blocks of zeros.
const EMPTY_ARCHIVE: Bytes = Bytes::kib(1);

/// A SHA-256, in hexadecimal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String", into = "String")]
#[schema(value_type = String)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl FromStr for Digest {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let plain = text.trim().to_lowercase();
        let mut bytes = [0; 32];
        hex::decode_to_slice(plain.trim_start_matches("sha256:"), &mut bytes)
            .map(|()| Self(bytes))
            .map_err(|_| {
                UserError::new(format!("{} is not a SHA-256", quoted(text)))
                    .hint("give the 64 digits that `sha256sum` prints")
            })
    }
}

stored_as_text!(Digest);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// One archive in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    /// The chunk that lists its chunks: for each, the SHA-256 and then the size in 4 bytes, big-endian.
    pub manifest: Digest,
    #[serde(rename = "size_bytes")]
    pub size: Bytes,
}

/// The digest and size of each chunk of a bundle, in order.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Manifest(pub Vec<(Digest, u32)>);

impl Bundle {
    /// Whether the archive has no entries.
    pub fn is_empty(self) -> bool {
        self.size <= EMPTY_ARCHIVE
    }

    pub fn read_manifest(self, chunk: &[u8]) -> Result<Manifest, UserError> {
        Manifest::decode(chunk)
            .ok_or_else(|| UserError::new(format!("chunk {} is no manifest", self.manifest)))
    }
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        self.0
            .iter()
            .flat_map(|(digest, size)| digest.0.into_iter().chain(size.to_be_bytes()))
            .collect()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (entries, []) = bytes.as_chunks::<MANIFEST_ENTRY_BYTES>() else { return None };
        let read = |entry: &[u8; MANIFEST_ENTRY_BYTES]| {
            Some((Digest(*entry.first_chunk()?), u32::from_be_bytes(*entry.last_chunk()?)))
        };
        entries.iter().map(read).collect::<Option<_>>().map(Self)
    }

    pub fn size(&self) -> Bytes {
        self.0.iter().map(|(_, size)| Bytes((*size).into())).sum()
    }
}

/// What an attempt has left in the store.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub outputs: Option<Bundle>,
    pub checkpoint: Option<Bundle>,
    /// The checkpoint of one task of a gang, in place of `checkpoint`. It counts only together with
    /// those of the gang's other tasks, which the scheduler decides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint_part: Option<CheckpointPart>,
    /// The attempt has outputs that the store has not taken. They are still where it wrote them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unstored_outputs: bool,
    /// The same for its checkpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unstored_checkpoint: bool,
    /// Messages about files that could not be saved.
    pub notes: Vec<String>,
}

/// The files that one task has written in its job's checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointPart {
    pub bundle: Bundle,
    /// The attempt has not changed the checkpoint that it started with.
    pub is_as_restored: bool,
}

/// The outputs of one task.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TaskOutputs {
    pub task: u32,
    pub role: RoleName,
    pub index: u32,
    /// The subdirectory for these files among the job's outputs, such as an array's index. If null,
    /// they go at the top.
    pub folder: Option<String>,
    pub bundle: Option<Bundle>,
    /// The task's last checkpoint, if the store carries one.
    #[serde(default)]
    pub checkpoint: Option<Bundle>,
    /// The task has outputs that the store has not taken. `notes` says where they are.
    #[serde(default)]
    pub has_unstored_outputs: bool,
    /// Messages about files that could not be saved.
    pub notes: Vec<String>,
}

/// One user's part of the store.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct StoreView {
    pub user: UserName,
    pub used_bytes: Bytes,
    pub quota_bytes: Bytes,
    pub retention_s: Seconds,
    pub jobs: Vec<StoredJob>,
}

/// What one job keeps in the store.
///
/// Jobs that have the same files share them, so these sizes may add up to more than is used.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct StoredJob {
    pub job: JobId,
    pub uploads_bytes: Bytes,
    pub outputs_bytes: Bytes,
    pub checkpoints_bytes: Bytes,
    /// When the files expire. Null until the job has ended.
    pub kept_until: Option<Timestamp>,
}
