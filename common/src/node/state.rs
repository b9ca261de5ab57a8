//! The states of nodes and GPUs.

words!(NodeState {
    Ready = "ready",
    /// The node takes no new job, and still runs some.
    Draining = "draining",
    Drained = "drained",
    /// The node answers, but can start no job.
    Faulty = "faulty",
    /// The node has been silent for a while. Its jobs may well be running.
    Suspect = "suspect",
    Lost = "lost",
});

words!(GpuState {
    Free = "free",
    Allocated = "allocated",
    Unavailable = "unavailable",
});
