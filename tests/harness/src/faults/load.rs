//! Clients that submit jobs and wait for them, and the jobs, which record what happens to them.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::Duration,
};

use rand::RngExt;
use rand_pcg::Pcg64;

use crate::{Cli, Outcome};

/// Appends to the file `record` when it starts and when it ends. Each line has the time, the event,
/// and the job's name, attempt, node and GPUs.
const SCRIPT: &str = r#"note() { echo "$(date +%s.%N) $1 $NAME $REMUDA_JOB_ID-$REMUDA_TASK_INDEX-$REMUDA_ATTEMPT $REMUDA_NODE $REMUDA_GPUS" >> record; }
trap 'note stopped; exit 143' TERM
note started; echo "attempt $REMUDA_ATTEMPT"; sleep $LENGTH & wait; trap '' TERM; echo done; note ended; exit $CODE"#;
/// This is long, because a job may wait behind others, and for a node to come back.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);

/// A job as the client that submitted it knows it.
pub struct SubmittedJob {
    pub name: String,
    /// The code that the job's script exits with.
    pub exit_code: i32,
    pub tasks: u32,
    pub waits_for_its_node: bool,
    /// `None` if `remuda submit` failed.
    pub acknowledged: Option<Acknowledged>,
}

pub struct Acknowledged {
    /// The id that `remuda submit` printed.
    pub id: String,
    /// How `remuda wait` then ended.
    pub wait: Outcome,
}

/// Submits random jobs, one at a time, until `should_stop` is set.
pub fn client(
    number: u64,
    mut rng: Pcg64,
    alice: &Cli,
    flags: &str,
    should_stop: &AtomicBool,
) -> Vec<SubmittedJob> {
    let mut jobs = Vec::new();
    while !should_stop.load(Ordering::Relaxed) {
        let name = format!("job-{number}-{}", jobs.len());
        let waits_for_its_node = rng.random_bool(0.3);
        let (tasks, shape) = match rng.random_range(0..6usize) {
            0 => (2, "--array 0-1"),
            1 => (2, "--nodes 2"),
            _ => (1, ""),
        };
        let exit_code = if tasks == 1 && rng.random_bool(0.25) { 7 } else { 0 };
        let seconds =
            if rng.random_bool(0.15) { rng.random_range(15..35) } else { rng.random_range(0..5) };
        let on_node_loss = if waits_for_its_node { "wait" } else { "requeue" };
        let flags = format!(
            "{flags} {shape} --gpus 1 --wait-for-nodes --name {name} --on-node-loss {on_node_loss} \
             --env NAME={name} --env LENGTH={seconds} --env CODE={exit_code}"
        );
        let submit = alice.script("submit", &flags, SCRIPT).finish_within(COMMAND_TIMEOUT);
        let acknowledged = if submit.code == Some(0) {
            let id = submit.stdout.trim().to_owned();
            let wait = alice.spawn(&["wait", &id]).finish_within(COMMAND_TIMEOUT);
            Some(Acknowledged { id, wait })
        } else {
            assert_eq!(submit.code, Some(1), "{}", submit.stderr);
            sleep(Duration::from_secs(1));
            None
        };
        jobs.push(SubmittedJob { name, exit_code, tasks, waits_for_its_node, acknowledged });
    }
    jobs
}
