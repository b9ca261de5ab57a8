//! The scheduler's tests. Most are scenarios, written with the helpers in `scenario.rs`, and every
//! step of a scenario runs the checks in `invariants.rs`.

mod broken_invariants;
mod formats;
mod invariants;
mod jobs;
mod nodes;
mod properties;
mod scenario;
mod scheduling;
