//! Compares three accounts of a run: the clients', the containers' and the cluster's.

use std::{
    collections::BTreeMap,
    fs,
    ops::RangeInclusive,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use remuda_common::base::{ids::AttemptId, time::Timestamp};
use serde_json::{Value, json};

use super::{NODES, load::SubmittedJob, nemesis::FaultLog};
use crate::{ThreeHeads, until};

/// A node may be marked lost for a fault this long before: `lost_after` and one heartbeat.
const MAX_TIME_TO_LOSS: Duration = Duration::from_secs(12);
/// An agent that was cut off may still start a container this long after its node was marked lost.
const MAX_START_AFTER_LOSS: Duration = Duration::from_secs(120);
/// A container's result may be lost with its node for this long after the container has ended.
const MAX_LOSS_AFTER_END: Duration = Duration::from_secs(60);

/// One container, as it recorded itself.
#[derive(Debug, Clone)]
struct Run {
    job_name: String,
    node: String,
    gpus: String,
    started_at: SystemTime,
    last_wrote_at: SystemTime,
    /// The numbers of the first and the last line that it has written to the record.
    lines: RangeInclusive<usize>,
    /// `None` for a container that was killed, as the fence does.
    end: Option<End>,
}

#[derive(Debug, Clone, Copy)]
struct End {
    time: SystemTime,
    /// Whether SIGTERM stopped the container before its script had finished.
    was_stopped: bool,
}

impl Run {
    fn ends_before(&self, other: &Self) -> bool {
        self.last_wrote_at <= other.started_at
    }

    fn overlaps(&self, other: &Self) -> bool {
        !self.ends_before(other) && !other.ends_before(self)
    }
}

type Runs = BTreeMap<AttemptId, Run>;

/// An event in which the cluster marked a node as lost.
struct NodeLoss {
    node: &'static str,
    time: SystemTime,
}

/// Parses the file that the containers append to.
fn read_record(text: &str) -> Result<Runs, String> {
    let mut runs = Runs::new();
    for (number, line) in text.lines().enumerate() {
        let [time, event, job_name, id, node, gpus] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            return Err(format!("cannot read `{line}`"));
        };
        let time = UNIX_EPOCH + Duration::from_secs_f64(time.parse().unwrap());
        let id = id.parse().unwrap();
        match runs.get_mut(&id) {
            Some(_) if event == "started" => return Err(format!("attempt {id} has started twice")),
            Some(run) => {
                run.last_wrote_at = time;
                run.lines = *run.lines.start()..=number;
                if event != "wrote" {
                    run.end = Some(End { time, was_stopped: event == "stopped" });
                }
            }
            None => {
                // A container that is stopped at once may not have recorded its start.
                let end = (event != "started").then_some(End { time, was_stopped: true });
                let run = Run {
                    job_name: job_name.to_owned(),
                    node: node.to_owned(),
                    gpus: gpus.to_owned(),
                    started_at: time,
                    last_wrote_at: time,
                    lines: number..=number,
                    end,
                };
                runs.insert(id, run);
            }
        }
    }
    Ok(runs)
}

fn is_same_task(a: AttemptId, b: AttemptId) -> bool {
    a.job == b.job && a.task == b.task
}

fn has_later_attempt(runs: &Runs, id: AttemptId) -> bool {
    runs.range(id..).any(|(other, _)| is_same_task(*other, id) && other.number > id.number)
}

/// Returns the violations that the containers' record shows.
fn check_runs(runs: &Runs, jobs: &[SubmittedJob], losses: &[NodeLoss]) -> Vec<String> {
    let mut violations = Vec::new();
    for (&id, run) in runs {
        let job = jobs.iter().find(|job| job.name == run.job_name);
        let waits_for_its_node = job.is_some_and(|job| job.waits_for_its_node);
        let is_gang = job.is_some_and(|job| job.is_gang);
        for (&other_id, other) in runs.range(..id) {
            if run.overlaps(other) && run.gpus == other.gpus && run.gpus != "none" {
                let gpus = &run.gpus;
                violations
                    .push(format!("{gpus} was in the containers of {id} and {other_id} at once"));
            }
            if run.overlaps(other) && waits_for_its_node && is_same_task(id, other_id) {
                violations.push(format!(
                    "{id} ran beside {other_id}, though its job waits for lost nodes"
                ));
            }
            // The record is itself a shared file, so the order of its lines is the order of writes.
            if is_same_task(id, other_id) || (is_gang && id.job == other_id.job) {
                let (earlier, later) =
                    if other_id.number < id.number { (other, run) } else { (run, other) };
                if other_id.number != id.number && earlier.lines.end() > later.lines.start() {
                    violations.push(format!(
                        "{other_id} and {id} wrote to a shared directory at the same time"
                    ));
                }
            }
            if (run.job_name == other.job_name) != (id.job == other_id.job) {
                violations.push(format!(
                    "{} as {id} and {} as {other_id} are not one job each",
                    run.job_name, other.job_name
                ));
            }
        }

        let was_lost_by = |time| {
            losses.iter().any(|loss| {
                loss.node == run.node
                    && loss.time <= time
                    && loss.time + MAX_START_AFTER_LOSS >= run.started_at
            })
        };
        let ran_again = has_later_attempt(runs, id);
        let Some(end) = run.end else {
            if !ran_again || !was_lost_by(run.last_wrote_at + MAX_TIME_TO_LOSS) {
                violations.push(format!("{id} was killed outright, and not superseded"));
            }
            continue;
        };
        // A gang is requeued as a whole, so the node that was lost may be another task's.
        if end.was_stopped {
            let is_superseded = ran_again && (is_gang || was_lost_by(end.time));
            if !is_superseded {
                violations.push(format!("{id} was stopped, and not superseded"));
            }
        } else if ran_again && !is_gang && !was_lost_by(end.time + MAX_LOSS_AFTER_END) {
            violations.push(format!("{id} ran to its end, and its task ran again for no reason"));
        }
    }
    violations
}

/// Checks that the cluster, the client and the containers agree on one job's result.
fn check_job(
    cluster: &ThreeHeads,
    job: &SubmittedJob,
    finished_jobs: &[Value],
    runs: &Runs,
) -> Result<(), String> {
    let matches: Vec<_> = finished_jobs.iter().filter(|view| view["name"] == job.name).collect();
    let acknowledged_id = job.acknowledged.as_ref().map(|acknowledged| &acknowledged.id);
    let view = match (&matches[..], acknowledged_id) {
        // A submission that was not acknowledged may or may not have been accepted.
        ([], None) => return Ok(()),
        ([view], None) => view,
        ([view], Some(id)) if view["id"].as_u64() == id.parse().ok() => view,
        _ => {
            return Err(format!(
                "it was acknowledged as {acknowledged_id:?}, and the cluster has {matches:?}"
            ));
        }
    };
    let wait = job.acknowledged.as_ref().map(|acknowledged| &acknowledged.wait);
    let code = job.exit_code;
    if view["exit_code"] != code || wait.is_some_and(|wait| wait.code != Some(code)) {
        return Err(format!(
            "it exits with {code}, but the cluster has {view} and `wait` had {wait:?}"
        ));
    }

    let id = view["id"].to_string();
    let shown = cluster.alice.show(&id);
    let log = cluster.alice.call(&["logs", &id]).stdout;
    let tasks = shown["tasks"].as_array().unwrap();
    for task in tasks {
        let attempt: AttemptId =
            format!("{id}-{}-{}", task["index"], task["attempt"]).parse().unwrap();
        let run = runs.get(&attempt);
        let ran_to_its_end = run.is_some_and(|run| {
            task["node"] == run.node && run.end.is_some_and(|end| !end.was_stopped)
        });
        let is_logged =
            log.contains(&format!("attempt {}", attempt.number)) && log.contains("done");
        if !ran_to_its_end || has_later_attempt(runs, attempt) || !is_logged {
            return Err(format!(
                "its result is that of {attempt}, which was {run:?} and has logged {log:?}"
            ));
        }
    }
    if tasks.len() != job.tasks as usize {
        return Err(format!("it has the results {tasks:?}"));
    }
    Ok(())
}

fn wait_until_all_is_cleaned_up(cluster: &ThreeHeads) {
    until("every job has ended", || cluster.alice.json(&["jobs"]) == json!([]));
    until("no container is left", || {
        cluster.site.sandbox.containers().iter().all(|name| !name.starts_with("remuda-"))
    });
    for node in NODES {
        let attempts = cluster.site.hosts[node].path("var/lib/remuda/agent/attempts");
        until("no attempt's files are left", || fs::read_dir(&attempts).unwrap().next().is_none());
    }
    until("every GPU is free", || {
        cluster.alice.json(&["gpus", "--free"]).as_array().unwrap().len() == NODES.len()
    });
}

fn node_losses(cluster: &ThreeHeads) -> Vec<NodeLoss> {
    let mut losses = Vec::new();
    for node in NODES {
        let events = cluster.admin.json(&["events", "--node", node, "--last", "1000"]);
        for event in events.as_array().unwrap().iter().filter(|event| event["state"] == "lost") {
            let time: Timestamp = event["time"].as_str().unwrap().parse().unwrap();
            let time = UNIX_EPOCH + Duration::from_millis(time.millis().unsigned_abs());
            losses.push(NodeLoss { node, time });
        }
    }
    losses
}

/// Panics with every violation that it finds, and otherwise returns a summary.
pub fn check(cluster: &ThreeHeads, jobs: &[SubmittedJob], faults: &FaultLog) -> String {
    wait_until_all_is_cleaned_up(cluster);
    let runs = read_record(&fs::read_to_string(cluster.shared("record")).unwrap()).unwrap();
    let losses = node_losses(cluster);

    let mut violations = check_runs(&runs, jobs, &losses);
    for &NodeLoss { node, time } in &losses {
        if !faults.could_have_silenced(node, time - MAX_TIME_TO_LOSS, time) {
            violations
                .push(format!("{node} was lost at {time:?}, though no fault had silenced it"));
        }
    }
    let finished_jobs = cluster.alice.json(&["jobs", "--finished"]);
    for job in jobs {
        if let Err(violation) = check_job(cluster, job, finished_jobs.as_array().unwrap(), &runs) {
            violations.push(format!("{}: {violation}", job.name));
        }
    }
    assert!(violations.is_empty(), "{}", violations.join("\n"));

    let acknowledged = jobs.iter().filter(|job| job.acknowledged.is_some()).count();
    assert!(acknowledged > 0, "no job was acknowledged, so nothing has been checked");
    let stopped = runs.values().filter(|run| run.end.is_some_and(|end| end.was_stopped)).count();
    let fenced = runs.values().filter(|run| run.end.is_none()).count();
    assert!(fenced > 0, "no container outlived the loss of its node, so no fence has been checked");
    format!(
        "{acknowledged} jobs acknowledged and {} not; {} containers, of which {stopped} were \
         superseded and stopped, and {fenced} were killed by the fence; {} nodes lost; no violation",
        jobs.len() - acknowledged,
        runs.len(),
        losses.len()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_violation_is_found_in_a_record() {
        let jobs = [SubmittedJob {
            name: "a".to_owned(),
            exit_code: 0,
            tasks: 1,
            is_gang: false,
            waits_for_its_node: true,
            acknowledged: None,
        }];
        let check = |lines: &str| match read_record(&lines.replace("; ", "\n")) {
            Ok(runs) => check_runs(&runs, &jobs, &[]).join("\n"),
            Err(violation) => violation,
        };
        let first = "1 started a 1-0-1 n g; 3 ended a 1-0-1 n g";
        assert_eq!(check(&format!("{first}; 4 started b 2-0-1 n g; 5 ended b 2-0-1 n g")), "");
        for (rest, violation) in [
            ("2 started b 2-0-1 n g; 5 ended b 2-0-1 n g", "at once"),
            ("4 started a 1-0-1 n g", "started twice"),
            ("2 started a 1-0-2 m h; 5 ended a 1-0-2 m h", "ran beside"),
            ("4 started a 1-0-2 m h; 5 ended a 1-0-2 m h", "ran again"),
            ("4 started a 2-0-1 n g; 5 ended a 2-0-1 n g", "not one job each"),
            ("4 started b 2-0-1 n g; 5 stopped b 2-0-1 n g", "not superseded"),
            ("4 started a 1-0-2 m h; 5 wrote a 1-0-1 n g", "at the same time"),
            ("4 started b 2-0-1 n g", "killed outright"),
        ] {
            crate::assert_has!(check(&format!("{first}; {rest}")), violation);
        }
    }
}
