//! The routes of the OpenAPI document, which describes what each one does.

use bytes::Bytes;
use remuda_common::{
    api::{
        audit::{AuditEntry, AuditFilter},
        booking::{Booking, BookingRequest},
        explanation::Explanation,
        job_updates::{CancelQuery, JobUpdate, RetryRequest},
        jobs::{
            HistoryQuery, JobFilter, JobSummary, JobView, PastJob, SessionQuery, TaskPage,
            TraceLine,
        },
        keys::{Challenge, ChallengeRequest, RecoveryKey, RecoveryKeyProof, Rotation},
        logs::LogQuery,
        monitoring::{
            EventFilter, LoggedEvent, PoolFilter, PoolHistory, RunningTask, TaskFilter, TaskHistory,
        },
        nodes::{GpuView, NodeView},
        prediction::Prediction,
        review::{Review, ReviewConfirmation, ReviewConfirmed},
        shares::{ClassView, Usage, UsageQuery},
        status::Status,
        store::{ChunkQuery, OwnerQuery},
        submission::{DryRun, Submission, Submitted},
    },
    auth::users::{NewToken, TokenRequest, TokenView, User, UserRemoved, UserRequest, UserSaved},
    base::{
        ids::{BookingId, IdempotencyKey, JobId, NodeName, SecretName, UserName},
        secrets::SecretView,
    },
    job::bundle::{Digest, StoreView, TaskOutputs},
    node::{
        gpu_fault::ResumeRequest,
        gpu_test::GpuTest,
        maintenance::{DrainRequest, LabelChanges, LogLevelRequest},
    },
    policy::{PolicyEffect, PolicyFile, PolicySetting, PolicyView},
    protocol::{enrollment::MachineView, heads::HeadView},
};

use crate::request::{ByteStream, JsonLines, NoContent, Upgrade};

routes! {
    // Submitting jobs
    /// Takes an idempotency key.
    submit_job: POST "/jobs" json(Submission) -> Submitted;
    /// Takes an idempotency key.
    retry_job: POST "/jobs/{id}/retry" path(id: JobId) json(RetryRequest) -> Submitted;
    /// A dry run of [`submit_job`].
    plan_job: POST "/jobs/plan" json(Submission) -> DryRun;
    predict_job: POST "/jobs/predict" json(Submission) -> Prediction;

    // Inspecting jobs
    list_jobs: GET "/jobs" query(JobFilter) -> Vec<JobSummary>;
    show_job: GET "/jobs/{id}" path(id: JobId) query(TaskPage) -> JobView;
    watch_job: GET "/jobs/{id}/watch" path(id: JobId) -> JsonLines<JobView>;
    explain_job: GET "/jobs/{id}/why" path(id: JobId) -> Explanation;
    job_trace: GET "/jobs/{id}/trace" path(id: JobId) -> Vec<TraceLine>;
    /// Answers with status 204 if the attempt does not exist and never will.
    job_log: GET "/jobs/{id}/log" path(id: JobId) query(LogQuery) -> ByteStream;
    job_usage: GET "/jobs/{id}/usage" path(id: JobId) query(TaskPage) -> Vec<TaskHistory>;
    job_outputs: GET "/jobs/{id}/outputs" path(id: JobId) -> Vec<TaskOutputs>;
    open_session: GET "/jobs/{id}/session" path(id: JobId) query(SessionQuery) -> Upgrade;
    job_history: GET "/history" query(HistoryQuery) -> Vec<PastJob>;

    // Changing jobs
    /// Answers `None` for a job that began after the backup from which the cluster was restored.
    cancel_job: POST "/jobs/{id}/cancel" path(id: JobId) query(CancelQuery) -> Option<JobView>;
    hold_job: POST "/jobs/{id}/hold" path(id: JobId) -> JobView;
    release_job: POST "/jobs/{id}/release" path(id: JobId) -> JobView;
    update_job: POST "/jobs/{id}/update" path(id: JobId) json(JobUpdate) -> JobView;

    // The store
    show_store: GET "/store" query(OwnerQuery) -> StoreView;
    /// Answers with status 404 if the store lacks the chunk.
    has_chunk: HEAD "/store/chunks/{digest}" path(digest: Digest) query(ChunkQuery) -> NoContent;
    get_chunk: GET "/store/chunks/{digest}" path(digest: Digest) query(OwnerQuery) -> ByteStream;
    put_chunk: PUT "/store/chunks/{digest}" path(digest: Digest) query(ChunkQuery)
        body("application/octet-stream", Bytes) -> NoContent;
    close_upload: DELETE "/store/uploads/{upload}" path(upload: &IdempotencyKey) query(OwnerQuery)
        -> NoContent;
    delete_job_files: DELETE "/jobs/{id}/files" path(id: JobId) -> NoContent;

    // Secrets
    list_secrets: GET "/secrets" -> Vec<SecretView>;
    set_secret: PUT "/secrets/{name}" path(name: &SecretName) body("text/plain", String) -> NoContent;
    remove_secret: DELETE "/secrets/{name}" path(name: &SecretName) -> NoContent;

    // Monitoring
    status: GET "/status" -> Status;
    list_tasks: GET "/tasks" query(TaskFilter) -> Vec<RunningTask>;
    list_events: GET "/events" query(EventFilter) -> Vec<LoggedEvent>;
    pool_usage: GET "/pools/usage" query(PoolFilter) -> Vec<PoolHistory>;

    // Nodes and heads
    list_nodes: GET "/nodes" -> Vec<NodeView>;
    list_gpus: GET "/gpus" -> Vec<GpuView>;
    list_machines: GET "/machines" -> Vec<MachineView>;
    drain_node: POST "/nodes/{name}/drain" path(name: &NodeName) json(DrainRequest) -> NodeView;
    resume_node: POST "/nodes/{name}/resume" path(name: &NodeName) json(ResumeRequest) -> NodeView;
    label_node: POST "/nodes/{name}/labels" path(name: &NodeName) json(LabelChanges) -> NodeView;
    declare_node_lost: POST "/nodes/{name}/lost" path(name: &NodeName) -> NodeView;
    test_node: POST "/nodes/{name}/test" path(name: &NodeName) -> Vec<GpuTest>;
    remove_node: DELETE "/nodes/{name}" path(name: &NodeName) -> Vec<MachineView>;
    list_heads: GET "/heads" -> Vec<HeadView>;
    remove_head: DELETE "/heads/{name}" path(name: &NodeName) -> NoContent;

    // Sharing the cluster
    show_policy: GET "/policy" -> PolicyView;
    apply_policy: POST "/policy" json(PolicyFile) -> PolicyEffect;
    set_policy_key: POST "/policy/set" json(PolicySetting) -> PolicyEffect;
    list_classes: GET "/classes" -> Vec<ClassView>;
    usage: GET "/usage" query(UsageQuery) -> Vec<Usage>;
    list_bookings: GET "/bookings" -> Vec<Booking>;
    create_booking: POST "/bookings" json(BookingRequest) -> Booking;
    cancel_booking: POST "/bookings/{id}/cancel" path(id: BookingId) -> Booking;

    // Users and tokens
    list_users: GET "/users" -> Vec<User>;
    set_user: PUT "/users/{name}" path(name: &UserName) json(UserRequest) -> UserSaved;
    remove_user: DELETE "/users/{name}" path(name: &UserName) -> UserRemoved;
    list_tokens: GET "/tokens" -> Vec<TokenView>;
    create_token: POST "/tokens" json(TokenRequest) -> NewToken;
    renew_token: POST "/tokens/{id}/renew" path(id: &str) -> TokenView;
    revoke_token: DELETE "/tokens/{id}" path(id: &str) -> TokenView;

    // Administration
    audit_log: GET "/audit" query(AuditFilter) -> Vec<AuditEntry>;
    export_audit_log: GET "/audit/export" query(AuditFilter) -> JsonLines<AuditEntry>;
    backup: GET "/backup" -> ByteStream;
    list_recovery_keys: GET "/recovery-keys" -> Vec<RecoveryKey>;
    recovery_key_challenge: POST "/recovery-keys/challenge" json(ChallengeRequest) -> Challenge;
    add_recovery_key: POST "/recovery-keys" json(RecoveryKeyProof) -> RecoveryKey;
    remove_recovery_key: DELETE "/recovery-keys/{id}" path(id: &str) -> NoContent;
    show_review: GET "/review" -> Review;
    confirm_review: POST "/review" json(ReviewConfirmation) -> ReviewConfirmed;
    show_rotation: GET "/rotation" -> Rotation;
    rotate_keys: POST "/rotation" -> Rotation;
    set_log_level: POST "/log-level" json(LogLevelRequest) -> NoContent;
}
