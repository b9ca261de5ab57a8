//! Clients that submit jobs and wait for them, and the jobs, which record what happens to them.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::Duration,
};

use rand::RngExt;
use rand_pcg::Pcg64;

use crate::{Cli, Outcome};

/// Appends to the file `record` when it starts, twice a second while it runs, and when it ends. Each
/// line has the time, the event, and the job's name, attempt, node and GPUs. It runs for `LENGTH`
/// seconds, but the first attempt of a job with `ENDLESS` runs until it is stopped.
const SCRIPT: &str = r#"note() { echo "$(date +%s.%N) $1 $NAME $REMUDA_JOB_ID-$REMUDA_TASK_INDEX-$REMUDA_ATTEMPT $REMUDA_NODE ${REMUDA_GPUS:-none}" >> record; }
trap 'note stopped; exit 143' TERM
note started; echo "attempt $REMUDA_ATTEMPT"; left=$((LENGTH * 2))
while [ $left -gt 0 ] || [ "$ENDLESS$REMUDA_ATTEMPT" = yes1 ]; do sleep 0.5 & wait; note wrote; left=$((left - 1)); done
trap '' TERM; echo done; note ended; exit $CODE"#;
/// This is long, because a job may wait behind others, and for a node to come back.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);

/// A job as the client that submitted it knows it.
pub struct SubmittedJob {
    pub name: String,
    /// The code that the job's script exits with.
    pub exit_code: i32,
    pub tasks: u32,
    pub is_gang: bool,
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
        let is_gang = shape.starts_with("--nodes");
        jobs.push(SubmittedJob {
            name,
            exit_code,
            tasks,
            is_gang,
            waits_for_its_node,
            acknowledged,
        });
    }
    jobs
}

/// A job whose first attempt never ends by itself. It asks for no GPU, so that its second attempt
/// can start at once, whatever the clients are running.
pub struct EndlessJob {
    name: String,
    id: String,
    /// The node of the first attempt.
    pub node: String,
}

impl EndlessJob {
    /// Returns once the first attempt runs.
    pub fn start(name: String, alice: &Cli, flags: &str) -> Self {
        let flags = format!(
            "{flags} --wait-for-nodes --name {name} --env NAME={name} --env LENGTH=2 --env CODE=0 \
             --env ENDLESS=yes"
        );
        let id = alice.submit(&flags, SCRIPT);
        alice.until_log(&id, "attempt");
        let node = alice.show(&id)["tasks"][0]["node"].as_str().unwrap().to_owned();
        Self { name, id, node }
    }

    pub fn wait(self, alice: &Cli) -> SubmittedJob {
        let wait = alice.spawn(&["wait", &self.id]).finish_within(COMMAND_TIMEOUT);
        SubmittedJob {
            name: self.name,
            exit_code: 0,
            tasks: 1,
            is_gang: false,
            waits_for_its_node: false,
            acknowledged: Some(Acknowledged { id: self.id, wait }),
        }
    }
}
