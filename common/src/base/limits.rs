//! The limits on what users and admins may submit. docs/reference/job-settings.md lists them.

use crate::base::units::{Bytes, Cpus, Gpus, Seconds};

pub const JOB_FILE: Bytes = Bytes::mib(1);
pub const JOB_FILE_NESTING: usize = 16;
/// The values in a job file, counted after its aliases are expanded.
pub const JOB_FILE_VALUES: usize = 50_000;
/// A job as JSON, with its command and inherited environment. It must fit one journal record.
pub const JOB: Bytes = Bytes::kib(512);
pub const ENVIRONMENT: Bytes = Bytes::kib(256);
/// Linux refuses to start a program with a longer argument or variable.
pub const ARGUMENT: Bytes = Bytes(128 * 1024 - 1);
pub const JOB_NAME_CHARACTERS: usize = 128;
pub const PATH_BYTES: usize = 4096;
pub const MOUNTS: usize = 64;
pub const GPUS: Gpus = Gpus::whole(1024);
/// The tasks of one gang. Their placement must fit one journal record.
pub const TASKS: u64 = 1024;
pub const ARRAY_TASKS: u32 = 10_000_000;
pub const ARRAY_RANGES: usize = FAILED_TASKS + 1;
pub const BOOKINGS: usize = 1000;
/// A policy as TOML. It must fit one journal record.
pub const POLICY: Bytes = Bytes::kib(256);
pub const CLASSES: usize = 256;
pub const POOLS: usize = 256;
pub const ROLES: usize = 32;
pub const HOSTS: usize = 10_000;
pub const LABELS: usize = 64;
pub const PRIORITY: i32 = 1000;
pub const MIN_CPUS: Cpus = Cpus(10);
pub const CPUS: Cpus = Cpus::whole(1 << 20);
/// Docker starts no container with less memory.
pub const MIN_MEMORY: Bytes = Bytes::mib(6);
pub const MEMORY: Bytes = Bytes::gib(1024 * 1024);
pub const MIN_SCRATCH: Bytes = Bytes::mib(1);
pub const SCRATCH: Bytes = Bytes::gib(1024 * 1024);
pub const TIME: Seconds = Seconds::days(3650);
pub const GRACE: Seconds = Seconds::days(1);
/// Bounds the size of a node's desired set and of its reports.
pub const ATTEMPTS_PER_NODE: u32 = 512;
/// How much is kept of an error from Docker or NVML.
pub const DETAIL_CHARACTERS: usize = 400;

pub const RETRIES: u32 = 1000;
pub const DEPENDENCIES: usize = 1000;
/// An array records the indexes of at most this many failed tasks.
pub const FAILED_TASKS: usize = 10_000;
pub const PORTS: usize = 32;
pub const URL_BYTES: usize = 4096;
pub const INPUTS: usize = 256;
pub const OUTPUTS: usize = 64;
/// One upload, download or unpacked archive, or one attempt's outputs.
pub const BUNDLE: Bytes = Bytes::gib(48);
pub const FILES_PER_BUNDLE: usize = 2_000_000;
/// One secret's value. All of a job's secrets must fit one message to its node.
pub const SECRET: Bytes = Bytes::kib(16);
pub const SECRETS_PER_JOB: usize = 16;
pub const SECRETS_PER_USER: usize = 256;
