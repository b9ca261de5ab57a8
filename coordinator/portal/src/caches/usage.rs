//! The GPU-hours of a period, cut down to what the usage page shows.

use remuda_common::{
    api::shares::{Usage, UsageBy},
    base::time::Timestamp,
};
use remuda_coordinator::portal_backend::{ApiError, Backend};

use crate::rest::ApiResult;

pub const MAX_ROWS_SHOWN: usize = 50;

/// Identifies a report by what the visitor typed. The times themselves would make a poor key,
/// because `7d` means another time at each request.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsageKey {
    pub by: UsageBy,
    pub since: String,
    pub until: String,
    pub zone: String,
}

/// What a report covers.
#[derive(Clone, Copy)]
pub struct UsageRequest {
    pub by: UsageBy,
    pub since: Timestamp,
    pub until: Timestamp,
}

pub struct UsageSummary {
    pub request: UsageRequest,
    /// The largest rows, with the largest first.
    pub largest: Vec<Usage>,
    /// The number of all rows, including those that are not in `largest`.
    pub row_count: usize,
    pub total: Usage,
}

impl UsageSummary {
    pub async fn load(backend: Backend, request: UsageRequest) -> ApiResult<Self> {
        let rows = backend.usage(request.by, request.since, request.until).await?;
        let summary = tokio::task::spawn_blocking(move || Self::new(request, rows));
        summary.await.map_err(ApiError::unavailable)
    }

    fn new(request: UsageRequest, mut rows: Vec<Usage>) -> Self {
        let mut total = Usage::default();
        for row in &rows {
            total.gpu_hours += row.gpu_hours;
            total.preempted_gpu_hours += row.preempted_gpu_hours;
            total.measured_gpu_hours += row.measured_gpu_hours;
            total.used_gpu_hours += row.used_gpu_hours;
            total.cpu_hours += row.cpu_hours;
        }
        let row_count = rows.len();
        rows.sort_by(|a, b| {
            b.gpu_hours.total_cmp(&a.gpu_hours).then(b.cpu_hours.total_cmp(&a.cpu_hours))
        });
        let largest = rows.into_iter().take(MAX_ROWS_SHOWN).collect();
        Self { request, largest, row_count, total }
    }
}
