//! The routes that exist for the web portal alone.

use remuda_common::{
    api::{
        explanation::Explanation,
        jobs::JobSummary,
        monitoring::TaskHistory,
        portal::{AttemptView, JobSearch, NodeDetail, TaskQuery},
        submission::Submission,
    },
    auth::users::{NewToken, PortalLink, User},
    base::{
        ids::{JobId, NodeName},
        secrets::Secret,
    },
};

use crate::request::ByteStream;

routes! {
    /// Makes a link that logs a browser in as the caller, once.
    create_login_link: POST "/portal/link" -> PortalLink;
    /// Exchanges the code of a login link for a session's token.
    redeem_login_link: POST "/portal/session" json(Secret) -> NewToken;
    /// The caller's own account.
    current_user: GET "/portal/me" -> User;
    /// Finds jobs, the newest first.
    search_jobs: GET "/portal/jobs" query(JobSearch) -> Vec<JobSummary>;
    /// Every attempt of one task.
    task_attempts: GET "/portal/jobs/{id}/attempts" path(id: JobId) query(TaskQuery) -> Vec<AttemptView>;
    /// The recent resource usage of one task.
    task_usage: GET "/portal/jobs/{id}/usage" path(id: JobId) query(TaskQuery) -> Vec<TaskHistory>;
    /// One task's outputs, as a tar archive.
    task_outputs: GET "/portal/jobs/{id}/outputs/{task}" path(id: JobId, task: u32) -> ByteStream;
    /// One node, with its GPUs, its jobs and its latest readings.
    node_detail: GET "/portal/nodes/{name}" path(name: &NodeName) -> NodeDetail;
    /// Why a job would wait, and for how long, if it were submitted now.
    forecast: POST "/portal/forecast" json(Submission) -> Option<Explanation>;
}
