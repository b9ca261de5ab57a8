//! Compares three accounts of a run: the clients', the containers' and the cluster's.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use remuda_common::base::{ids::AttemptId, time::Timestamp};
use serde_json::Value;

use super::{NODES, load::Told, nemesis::Struck};
use crate::{ThreeHeads, until};

/// One container, in its own words.
#[derive(Debug, Clone)]
struct Run {
    name: String,
    node: String,
    gpus: String,
    started: SystemTime,
    /// With whether it was stopped.
    ended: Option<(SystemTime, bool)>,
}

impl Run {
    fn overlaps(&self, other: &Self) -> bool {
        let ends_before =
            |one: &Self, two: &Self| one.ended.is_some_and(|(at, _)| at <= two.started);
        !ends_before(self, other) && !ends_before(other, self)
    }
}

fn read_record(text: &str) -> Result<BTreeMap<AttemptId, Run>, String> {
    let mut runs = BTreeMap::<AttemptId, Run>::new();
    for line in text.lines() {
        let [at, what, name, id, node, gpus] = line.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("cannot read `{line}`"));
        };
        let at = UNIX_EPOCH + Duration::from_secs_f64(at.parse().unwrap());
        let id = id.parse().unwrap();
        match (what, runs.get_mut(&id)) {
            ("started", Some(_)) => return Err(format!("attempt {id} has started twice")),
            // One that is stopped at once may not have said that it started.
            (_, None) => {
                let ended = (what != "started").then_some((at, true));
                runs.insert(
                    id,
                    Run {
                        name: name.to_owned(),
                        node: node.to_owned(),
                        gpus: gpus.to_owned(),
                        started: at,
                        ended,
                    },
                );
            }
            (_, Some(run)) => run.ended = Some((at, what == "stopped")),
        }
    }
    Ok(runs)
}

/// `losses` are the times at which the cluster says that it has given each node up.
fn of_containers(
    runs: &BTreeMap<AttemptId, Run>,
    told: &[Told],
    losses: &[(String, SystemTime)],
) -> Vec<String> {
    let mut faults = Vec::new();
    for (id, run) in runs {
        let waits = told.iter().any(|job| job.name == run.name && job.waits_for_its_node);
        for (other_id, other) in runs.range(..id) {
            if run.overlaps(other) && run.gpus == other.gpus {
                faults.push(format!(
                    "{} was in the containers of {id} and {other_id} at once",
                    run.gpus
                ));
            }
            if run.overlaps(other) && waits && (id.job, id.task) == (other_id.job, other_id.task) {
                faults.push(format!(
                    "{id} ran beside {other_id}, though its job waits for lost nodes"
                ));
            }
            if (run.name == other.name) != (id.job == other_id.job) {
                faults.push(format!(
                    "{} as {id} and {} as {other_id} are not one job each",
                    run.name, other.name
                ));
            }
        }
        // A gang goes back to the queue whole, so the node that was lost may be another task's.
        let later = runs.range(id..).any(|(other, _)| {
            (other.job, other.task) == (id.job, id.task) && other.number > id.number
        });
        let is_gang = told.iter().any(|job| job.name == run.name && job.tasks > 1);
        let was_lost = |at| {
            losses.iter().any(|(node, lost)| {
                *node == run.node && *lost <= at && *lost + Duration::from_secs(120) >= run.started
            })
        };
        match run.ended {
            None => faults.push(format!("{id} was killed outright, or still runs")),
            Some((at, true)) if !later || !(is_gang || was_lost(at)) => {
                faults.push(format!("{id} was stopped, and not superseded"))
            }
            Some((at, false)) if later && !is_gang && !was_lost(at + Duration::from_secs(60)) => {
                faults.push(format!("{id} ran to its end, and its task ran again for no reason"))
            }
            Some(_) => {}
        }
    }
    faults
}

fn of_job(
    cluster: &ThreeHeads,
    told: &Told,
    listed: &[Value],
    runs: &BTreeMap<AttemptId, Run>,
) -> Result<(), String> {
    let own: Vec<_> = listed.iter().filter(|job| job["name"] == told.name).collect();
    let (job, waited) = match (&own[..], &told.outcome) {
        ([], None) => return Ok(()),
        ([job], None) => (job, None),
        ([job], Some((id, waited))) if job["id"].as_u64() == id.parse().ok() => (job, Some(waited)),
        _ => {
            return Err(format!(
                "it was acknowledged as {:?}, and the cluster has {own:?}",
                told.outcome.as_ref().map(|(id, _)| id)
            ));
        }
    };
    if job["exit_code"] != told.code || waited.is_some_and(|waited| waited.code != Some(told.code))
    {
        return Err(format!(
            "it exits with {}, but the cluster has {job} and `wait` had {waited:?}",
            told.code
        ));
    }
    let id = job["id"].to_string();
    let shown = cluster.alice.show(&id);
    let log = cluster.alice.call(&["logs", &id]).stdout;
    let tasks = shown["tasks"].as_array().unwrap();
    for task in tasks {
        let accepted: AttemptId =
            format!("{id}-{}-{}", task["index"], task["attempt"]).parse().unwrap();
        let is_true = runs.get(&accepted).is_some_and(|run| {
            task["node"] == run.node && run.ended.is_some_and(|(_, was_stopped)| !was_stopped)
        });
        let has_later = runs
            .range(accepted..)
            .nth(1)
            .is_some_and(|(other, _)| (other.job, other.task) == (accepted.job, accepted.task));
        if !is_true
            || has_later
            || !log.contains(&format!("attempt {}", accepted.number))
            || !log.contains("done")
        {
            return Err(format!(
                "its result is that of {accepted}, which was {:?} and has logged {log:?}",
                runs.get(&accepted)
            ));
        }
    }
    (tasks.len() == told.tasks as usize)
        .then_some(())
        .ok_or(format!("it has the results {tasks:?}"))
}

pub fn check(cluster: &ThreeHeads, told: &[Told], struck: &Struck) -> String {
    until("every job has ended", || cluster.alice.json(&["jobs"]) == serde_json::json!([]));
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

    let runs = read_record(&fs::read_to_string(cluster.shared("record")).unwrap()).unwrap();
    let mut losses = Vec::new();
    for node in NODES {
        let events = cluster.admin.json(&["events", "--node", node, "--last", "1000"]);
        let lost = events.as_array().unwrap().iter().filter(|event| event["state"] == "lost");
        let at = |event: &Value| {
            UNIX_EPOCH
                + Duration::from_millis(
                    event["time"]
                        .as_str()
                        .unwrap()
                        .parse::<Timestamp>()
                        .unwrap()
                        .millis()
                        .unsigned_abs(),
                )
        };
        losses.extend(lost.map(|event| (node.to_owned(), at(event))));
    }
    let mut faults = of_containers(&runs, told, &losses);
    for (node, at) in losses
        .iter()
        .filter(|(node, at)| !struck.has_silenced(node, *at - Duration::from_secs(12), *at))
    {
        faults.push(format!("{node} was given up at {at:?}, though no fault had silenced it"));
    }
    let listed = cluster.alice.json(&["jobs", "--finished"]);
    let listed = listed.as_array().unwrap();
    faults.extend(told.iter().filter_map(|job| {
        Some(format!("{}: {}", job.name, of_job(cluster, job, listed, &runs).err()?))
    }));
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    let acknowledged = told.iter().filter(|job| job.outcome.is_some()).count();
    assert!(acknowledged > 0, "no job was acknowledged, so nothing has been checked");
    let stopped =
        runs.values().filter(|run| run.ended.is_some_and(|(_, was_stopped)| was_stopped)).count();
    format!(
        "{acknowledged} jobs acknowledged and {} not; {} containers, of which {stopped} were superseded and stopped; {} nodes lost; no violation",
        told.len() - acknowledged,
        runs.len(),
        losses.len()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_violation_is_found_in_a_record() {
        let told = [Told {
            name: "a".to_owned(),
            code: 0,
            tasks: 1,
            waits_for_its_node: true,
            outcome: None,
        }];
        let check = |lines: &str| {
            read_record(&lines.replace("; ", "\n"))
                .map_or_else(|fault| fault, |runs| of_containers(&runs, &told, &[]).join("\n"))
        };
        let first = "1 started a 1-0-1 n g; 3 ended a 1-0-1 n g";
        assert_eq!(check(&format!("{first}; 4 started b 2-0-1 n g; 5 ended b 2-0-1 n g")), "");
        for (rest, fault) in [
            ("2 started b 2-0-1 n g; 5 ended b 2-0-1 n g", "at once"),
            ("4 started a 1-0-1 n g", "started twice"),
            ("2 started a 1-0-2 m h; 5 ended a 1-0-2 m h", "ran beside"),
            ("4 started a 1-0-2 m h; 5 ended a 1-0-2 m h", "ran again"),
            ("4 started a 2-0-1 n g; 5 ended a 2-0-1 n g", "not one job each"),
            ("4 started b 2-0-1 n g; 5 stopped b 2-0-1 n g", "not superseded"),
            ("4 started b 2-0-1 n g", "killed outright"),
        ] {
            crate::assert_has!(check(&format!("{first}; {rest}")), fault);
        }
    }
}
