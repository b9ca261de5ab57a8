//! The states of nodes and GPUs.

words!(NodeState {
    Ready = "ready",
    /// It takes no new job, and still runs some.
    Draining = "draining",
    Drained = "drained",
    /// It answers, but can start no job.
    Faulty = "faulty",
    /// It has been silent for a while. Its jobs may well be running.
    Suspect = "suspect",
    Lost = "lost",
});

words!(GpuState {
    Free = "free",
    Allocated = "allocated",
    Unavailable = "unavailable",
});
