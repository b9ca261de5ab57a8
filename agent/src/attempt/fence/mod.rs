//! The agent's part of [the fence](remuda_wire::fence).
//!
//! - `directories`: where an attempt's marks may be.
//! - `marks`: writes the marks of the attempts that a new attempt supersedes.
//! - `leases`: gives each init its plan, and passes the heads' renewals on to it.
//! - `old_init`: looks for the mark of an attempt whose init is too old to do that itself.

mod directories;
pub mod leases;
pub mod marks;
pub mod old_init;
