//! Scenarios of what happens to a job, from its admission to its end.

mod admission;
mod clock_steps;
mod dependencies;
mod failed_starts;
mod lifecycle;
mod prediction;
mod roles;
mod saving;
mod scaling;
mod slurm;
mod speculation;
mod updates;
