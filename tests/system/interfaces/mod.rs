//! What other programs rely on: REST, NATS, the portal, schemas and stored formats.

pub mod formats;
pub mod nats;
pub mod portal;
pub mod portal_guards;
pub mod promises;
pub mod rest;
pub mod slurm_commands;
pub mod upgrade;
