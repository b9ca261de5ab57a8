//! Data that costs more the larger the cluster is, and is the same for every visitor. Each kind is
//! made once and shared, so many open pages cost little more than one.
//!
//! A cache does not check permissions. A page must call `Visitor::require` before it reads one.

pub mod cluster_snapshot;
pub mod forecast;
pub mod usage;

use remuda_common::{
    api::{explanation::Explanation, shares::ClassView},
    base::ids::JobId,
};
use remuda_coordinator::portal_backend::Cache;

use self::{
    cluster_snapshot::ClusterSnapshot,
    forecast::Forecast,
    usage::{UsageKey, UsageSummary},
};

#[derive(Default)]
pub struct Caches {
    pub cluster: Cache<(), ClusterSnapshot>,
    pub forecast: Cache<(), Forecast>,
    pub classes: Cache<(), Vec<ClassView>>,
    pub usage: Cache<UsageKey, UsageSummary>,
    pub explanations: Cache<JobId, Explanation>,
}
