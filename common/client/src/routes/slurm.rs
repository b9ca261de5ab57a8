//! The routes that exist for Slurm's commands alone.

use remuda_common::{
    api::slurm::{Association, JobListing, JobQuery, SlurmCluster, TaskSelection},
    base::ids::JobId,
    job::array::Array,
};

use crate::request::NoContent;

routes! {
    /// Finds jobs. This changes nothing, and is a POST because a query may name thousands of jobs.
    list_jobs: POST "/slurm/jobs" json(JobQuery) -> JobListing;
    /// Cancels some tasks of an array.
    cancel_tasks: POST "/slurm/jobs/{id}/cancel" path(id: JobId) json(Array) -> NoContent;
    /// Stops a running job or tasks, and puts them back in the queue.
    requeue: POST "/slurm/jobs/{id}/requeue" path(id: JobId) json(TaskSelection) -> NoContent;
    /// The partitions and the nodes.
    cluster: GET "/slurm/cluster" -> SlurmCluster;
    /// The accounts that the caller may use.
    associations: GET "/slurm/associations" -> Vec<Association>;
}
