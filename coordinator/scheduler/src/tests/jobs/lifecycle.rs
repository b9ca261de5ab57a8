//! Starts, exits, cancels and time limits.

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    job::{
        ending::Exit,
        spec::JobSpec,
        state::JobState::{Cancelled, Failed, Pending, Running, Starting, Succeeded},
    },
    node::state::NodeState,
    protocol::agent::{Ended, Observed},
};

use crate::Input;
use crate::tests::scenario::{Scenario, gpus, name, node_fault};

const TERMINATED: Exit = Exit::Interrupted { code: Some(143) };

#[test]
fn a_finished_job_says_why_it_ended() {
    for (exit, state, reason) in [
        (Exit::SUCCESS, Succeeded, "exited with code 0"),
        (Exit::with_code(137), Failed, "exited with code 137"),
        (Exit::OutOfMemory { code: 137 }, Failed, "out of memory (limit 32 GiB)"),
        (Exit::ImageMissing { detail: "denied".into() }, Failed, "image missing"),
    ] {
        let mut cluster = Scenario::with_gpus(&[1]);
        let id = cluster.submit(gpus(1));
        cluster.exit(id, exit);
        assert_eq!(cluster.state(id), state);
        assert!(cluster.reason(id).starts_with(reason), "{}", cluster.reason(id));
    }
}

#[test]
fn a_cancel_in_any_state_leaves_nothing_held() {
    let mut cluster = Scenario::with_gpus(&[3]);
    let jobs @ [done, starting, running, _] = [1, 1, 1, 3].map(|n| cluster.submit(gpus(n)));
    cluster.start(running);
    cluster.exit(done, Exit::SUCCESS);
    assert_eq!(jobs.map(|id| cluster.state(id)), [Succeeded, Starting, Running, Pending]);

    for id in jobs.iter() {
        cluster.cancel(*id);
    }
    let written = cluster.journal.len();
    for id in jobs.iter() {
        cluster.cancel(*id);
    }
    assert_eq!(cluster.journal.len(), written, "a second cancel changes nothing");
    assert_eq!(cluster.scheduler.nodes()[0].gpus_free, 1, "GPUs stay held until the exit");

    cluster.exit(starting, Exit::Interrupted { code: None });
    cluster.exit(running, TERMINATED);
    assert_eq!(jobs.map(|id| cluster.state(id)), [Succeeded, Cancelled, Cancelled, Cancelled]);
    assert_eq!(cluster.reason(running), "cancelled by admin");
    let node = &cluster.scheduler.nodes()[0];
    assert_eq!((node.gpus_free, node.cpus_free), (3, node.cpus_total));
    assert_eq!(node.memory_free_bytes, node.memory_total_bytes);
}

#[test]
fn a_time_limit_counts_from_the_start_and_survives_a_restart() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let id = cluster.submit(JobSpec { time_limit: Some(Seconds(60)), ..gpus(1) });
    cluster.advance_by(100);
    cluster.start(id);
    cluster.restart();
    cluster.advance_by(59);
    assert!(cluster.scheduler.assignments(&name("a"))[0].stop.is_none());
    cluster.advance_by(1);
    assert!(cluster.scheduler.assignments(&name("a"))[0].stop.is_some());
    cluster.exit(id, TERMINATED);
    assert_eq!(cluster.reason(id), "reached its time limit of 1m");
}

#[test]
fn a_late_report_of_a_success_beats_a_time_limit() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let id = cluster.submit(JobSpec { time_limit: Some(Seconds(60)), ..gpus(1) });
    cluster.start(id);
    cluster.advance_by(90);
    let skewed = Timestamp::from_millis(1 << 40);
    let ran = Some((skewed, skewed + Seconds(10)));
    let ended = Ended { ran, ..Ended::without_running(Exit::SUCCESS) };
    cluster.report(id, Observed::Ended(ended));
    assert_eq!(cluster.state(id), Succeeded);
    assert_eq!(cluster.view(id).summary.finished_at, Some(Timestamp::from_millis(10_000)));
}

#[test]
fn a_failed_start_moves_the_job_to_another_node() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.submit(gpus(1));
    cluster.exit(id, node_fault());
    assert_eq!((cluster.nodes_of(id).as_str(), cluster.view(id).tasks[0].attempt), ("b", 2));
    assert_eq!(cluster.scheduler.nodes()[0].state, NodeState::Faulty);
}

#[test]
fn failed_starts_back_off_and_do_not_go_on_for_ever() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let id = cluster.submit(gpus(1));
    for rest in [3, 15, 15, 15] {
        cluster.exit(id, node_fault());
        cluster.advance_by(rest - 1);
        assert!(cluster.reason(id).ends_with("a rests after a failed start: no runtime"));
        cluster.advance_by(1);
        assert_eq!(cluster.state(id), Starting);
    }
    cluster.exit(id, node_fault());
    assert_eq!(cluster.reason(id), "nodes failed to start it 5 times, last a: no runtime");
}

#[test]
fn a_node_cannot_report_on_the_attempts_of_another() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.submit(gpus(1));
    let attempt = cluster.scheduler.assignments(&name("a"))[0].id;
    let attempts = vec![(attempt, Observed::Ended(Ended::without_running(TERMINATED)))];
    cluster.input(Input::Report { node: name("b"), attempts });
    assert_eq!(cluster.state(id), Starting);
}
