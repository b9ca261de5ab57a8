//! Clients that submit jobs and wait for them, and the jobs, which record what happens to them.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::Duration,
};

use rand::RngExt;
use rand_pcg::Pcg64;

use crate::{Cli, Outcome};

/// Each line of `record` is a time, what has happened, the job's name, its attempt, its node and its GPUs.
const SCRIPT: &str = r#"note() { echo "$(date +%s.%N) $1 $NAME $REMUDA_JOB_ID-$REMUDA_TASK_INDEX-$REMUDA_ATTEMPT $REMUDA_NODE $REMUDA_GPUS" >> record; }
trap 'note stopped; exit 143' TERM
note started; echo "attempt $REMUDA_ATTEMPT"; sleep $LENGTH & wait; trap '' TERM; echo done; note ended; exit $CODE"#;
/// A job may wait behind others, and for a node that comes back.
const ENDS_WITHIN: Duration = Duration::from_secs(600);

pub struct Told {
    pub name: String,
    pub code: i32,
    pub tasks: u32,
    pub waits_for_its_node: bool,
    /// The id that `submit` has printed, and what `wait` has then exited with. None if it was not confirmed.
    pub outcome: Option<(String, Outcome)>,
}

pub fn client(
    number: u64,
    mut rng: Pcg64,
    alice: &Cli,
    flags: &str,
    is_done: &AtomicBool,
) -> Vec<Told> {
    let mut all = Vec::new();
    while !is_done.load(Ordering::Relaxed) {
        let name = format!("job-{number}-{}", all.len());
        let waits_for_its_node = rng.random_bool(0.3);
        let (tasks, shape) =
            [(2, "--array 0-1"), (2, "--nodes 2"), (1, ""), (1, ""), (1, ""), (1, "")]
                [rng.random_range(0..6)];
        let code = if tasks == 1 && rng.random_bool(0.25) { 7 } else { 0 };
        let length =
            if rng.random_bool(0.15) { rng.random_range(15..35) } else { rng.random_range(0..5) };
        let choice = if waits_for_its_node { "wait" } else { "requeue" };
        let flags = format!(
            "{flags} {shape} --gpus 1 --wait-for-nodes --name {name} --on-node-loss {choice} --env NAME={name} --env LENGTH={length} --env CODE={code}"
        );
        let submitted = alice.script("submit", &flags, SCRIPT).finish_within(ENDS_WITHIN);
        let outcome = (submitted.code == Some(0)).then(|| {
            let id = submitted.stdout.trim().to_owned();
            let waited = alice.spawn(&["wait", &id]).finish_within(ENDS_WITHIN);
            (id, waited)
        });
        if outcome.is_none() {
            assert_eq!(submitted.code, Some(1), "{}", submitted.stderr);
            sleep(Duration::from_secs(1));
        }
        all.push(Told { name, code, tasks, waits_for_its_node, outcome });
    }
    all
}
