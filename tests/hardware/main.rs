//! Tests for a machine with NVIDIA GPUs: `tests/run --hardware`, or the hardware kit.
//!
//! They do not use the harness, because it needs Docker's CLI and the kit has no room for that.

mod driver;
mod jobs;
mod programs;
