//! Nodes that fall silent, and the jobs on them.

use remuda_common::{
    base::{ids::JobId, units::Seconds},
    job::{
        ending::Exit,
        retries::{NodeLoss, Retries},
        spec::JobSpec,
        state::JobState::{Cancelled, Failed, Pending, Running, Starting, Succeeded},
    },
    node::state::NodeState,
};

use crate::Input;
use crate::tests::scenario::{Scenario, array, gpus, inventory_of, job, limited, name, tasks};

const REBOOTED: Exit = Exit::Interrupted { code: Some(255) };

fn choosing(choice: NodeLoss, spec: JobSpec) -> JobSpec {
    JobSpec { retries: Retries { on_node_loss: Some(choice), ..Retries::default() }, ..spec }
}

impl Scenario {
    fn silence(&mut self, nodes: &str) {
        self.heartbeating.retain(|node, _| !nodes.contains(node.as_str()));
    }

    fn bring_back(&mut self, node: &str) {
        self.describe(node, inventory_of(node, "NVIDIA A100", 1));
    }

    /// The first letter of each node's state.
    fn node_states(&self) -> String {
        self.scheduler.nodes().iter().map(|node| node.state.to_string().remove(0)).collect()
    }

    fn attempt(&self, job: JobId) -> u32 {
        self.view(job).tasks[0].attempt
    }
}

#[test]
fn a_silent_node_is_suspect_and_then_lost() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let running = cluster.run(choosing(NodeLoss::Fail, gpus(1)));
    cluster.silence("a");
    cluster.advance_by(20);
    let waiting = cluster.submit(gpus(1));
    cluster.advance_by(279);
    assert_eq!([cluster.state(running), cluster.state(waiting)], [Running, Pending]);
    assert_eq!(cluster.scheduler.nodes()[0].state, NodeState::Suspect);
    cluster.advance_by(1);
    assert_eq!(cluster.reason(running), "node lost: a stopped answering");

    cluster.describe("a", inventory_of("a", "NVIDIA A100", 2));
    cluster.finish(running);
    assert_eq!([cluster.state(running), cluster.state(waiting)], [Failed, Starting]);
}

#[test]
fn silence_does_not_count_while_no_heartbeat_could_arrive() {
    let deafness: [fn(&mut Scenario); 2] = [Scenario::restart, |c| c.input(Input::Listening)];
    for resume in deafness {
        let mut cluster = Scenario::with_gpus(&[1]);
        let id = cluster.submit(gpus(1));
        cluster.silence("a");
        cluster.now = cluster.now + Seconds::days(1);
        resume(&mut cluster);
        cluster.advance_by(299);
        assert_eq!(cluster.state(id), Starting);
        cluster.advance_by(1);
        assert_eq!(cluster.state(id), Pending);
    }
}

#[test]
fn a_lost_nodes_jobs_requeue_wait_or_fail_as_each_has_chosen() {
    let no_requeue = Retries { requeue: Some(false), ..Retries::default() };
    for (spec, when_lost, when_rebooted) in [
        (gpus(1), (Starting, 2), (Starting, 2)),
        (choosing(NodeLoss::Wait, gpus(1)), (Running, 1), (Starting, 2)),
        (choosing(NodeLoss::Fail, gpus(1)), (Failed, 1), (Failed, 1)),
        (JobSpec { retries: no_requeue, ..gpus(1) }, (Failed, 1), (Failed, 1)),
        (JobSpec { shell: true, ..gpus(1) }, (Failed, 1), (Failed, 1)),
    ] {
        for (reboots, expected) in [(false, when_lost), (true, when_rebooted)] {
            let mut cluster = Scenario::with_gpus(&[1, 1]);
            let id = cluster.run(spec.clone());
            if reboots {
                cluster.exit(id, REBOOTED)
            } else {
                cluster.silence(&cluster.nodes_of(id))
            }
            cluster.advance_by(310);
            assert_eq!((cluster.state(id), cluster.attempt(id)), expected, "{spec:?} {reboots}");
        }
    }
}

#[test]
fn a_job_that_waits_outlasts_restarts_and_its_time_limit_and_keeps_its_result() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let id = cluster.run(choosing(NodeLoss::Wait, limited(gpus(1), 1000)));
    cluster.silence("a");
    cluster.advance_by(400);
    assert!(cluster.reason(id).contains("a is lost, and the job waits"), "{}", cluster.reason(id));
    cluster.restart();
    cluster.advance_by(1000);
    cluster.bring_back("a");
    cluster.finish(id);
    assert_eq!((cluster.state(id), cluster.attempt(id)), (Succeeded, 1));
}

#[test]
fn a_wait_for_a_lost_node_ends_with_a_cancel_or_when_an_operator_declares_it_lost() {
    let mut cluster = Scenario::with_gpus(&[3]);
    let [cancelled, sweep, moved] = [gpus(1), array("0", gpus(1)), gpus(1)]
        .map(|spec| cluster.run(choosing(NodeLoss::Wait, spec)));
    assert_eq!(
        cluster.scheduler.declare_lost(cluster.now, &name("a")).unwrap_err().message,
        "a is not silent"
    );
    cluster.silence("a");
    cluster.advance_by(300);
    cluster.restart();
    for id in [cancelled, sweep] {
        cluster.cancel(id);
    }
    assert_eq!(
        [cancelled, sweep, moved].map(|id| cluster.state(id)),
        [Cancelled, Cancelled, Running]
    );
    cluster.scheduler.declare_lost(cluster.now, &name("a")).unwrap();
    assert_eq!(cluster.state(moved), Pending);
}

#[test]
fn a_gang_that_waits_does_not_start_again_beside_a_task_that_may_live() {
    let mut cluster = Scenario::with_gpus(&[1, 1, 1]);
    let id = cluster.run(choosing(NodeLoss::Wait, job(tasks(2, 1))));
    let [lost, rebooted] = <[_; 2]>::try_from(cluster.live()).unwrap();
    cluster.silence(lost.grant.node.as_str());
    cluster.report_on(
        &rebooted,
        remuda_common::protocol::agent::Observed::Ended(
            remuda_common::protocol::agent::Ended::without_running(REBOOTED),
        ),
    );
    cluster.advance_by(3000);
    assert_eq!(cluster.live().iter().map(|attempt| attempt.id).collect::<Vec<_>>(), [lost.id]);
    cluster.bring_back(lost.grant.node.as_str());
    cluster.run_for(20);
    assert_eq!((cluster.state(id), cluster.attempt(id)), (Running, 2));
}

#[test]
fn a_job_that_keeps_bringing_its_node_down_is_not_requeued_for_ever() {
    for spec in [gpus(1), array("0", gpus(1))] {
        let mut cluster = Scenario::with_gpus(&[1]);
        let id = cluster.submit(spec);
        for run_s in [10, 10, 10, 10, 3600, 10, 10, 10, 10, 10] {
            cluster.run_for(20 + run_s);
            assert_eq!(cluster.state(id), Running);
            cluster.exit(id, REBOOTED);
        }
        assert!(cluster.state(id) == Failed && cluster.reason(id).contains("from outside remuda"));
    }
}

#[test]
fn when_many_fall_silent_none_is_lost_until_most_are_back() {
    let mut cluster = Scenario::with_gpus(&[1; 6]);
    let jobs = [(); 6].map(|()| cluster.run(gpus(1)));
    cluster.silence("abcd");
    cluster.advance_by(3000);
    assert_eq!(
        (cluster.node_states().as_str(), cluster.scheduler.mass_silence()),
        ("ssssrr", Some((4, 6)))
    );
    assert_eq!(jobs.map(|id| cluster.state(id)), [Running; 6]);
    let on_a = jobs.into_iter().find(|id| cluster.nodes_of(*id) == "a").unwrap();
    assert!(cluster.reason(on_a).contains("requeueing is paused"), "{}", cluster.reason(on_a));
    cluster.cancel(on_a);
    assert_eq!(cluster.state(on_a), Cancelled);

    cluster.scheduler.declare_lost(cluster.now, &name("d")).unwrap();
    cluster.bring_back("a");
    cluster.advance_by(299);
    assert_eq!(
        (cluster.node_states().as_str(), cluster.scheduler.mass_silence()),
        ("rsslrr", None)
    );
    cluster.advance_by(1);
    assert_eq!(cluster.node_states(), "rlllrr");
}

#[test]
fn nodes_that_were_drained_before_they_went_off_pause_nothing() {
    let mut cluster = Scenario::with_gpus(&[1; 5]);
    for node in ["a", "b", "c"] {
        cluster.drain(node, 0).unwrap();
    }
    cluster.silence("abcd");
    cluster.advance_by(300);
    assert_eq!(cluster.node_states(), "llllr");
}

#[test]
fn a_given_up_attempt_is_fenced_by_the_next_to_start_of_its_job_or_of_its_users_retry() {
    let superseded = |cluster: &Scenario, job: JobId| -> Vec<String> {
        let state = cluster.scheduler.state();
        let job = state.job(job).unwrap();
        let fenced = state.superseded_by(job, job.live_attempts().next().unwrap());
        fenced.iter().map(|id| id.attempt.to_string()).collect()
    };
    let mut cluster = Scenario::with_gpus(&[2]);
    let requeued = cluster.run(gpus(1));
    let cancelled = cluster.run(gpus(1));
    cluster.silence("a");
    cluster.cancel(cancelled);
    cluster.describe("b", inventory_of("b", "NVIDIA A100", 4));
    cluster.advance_by(400);
    assert_eq!(superseded(&cluster, requeued), ["1-0-1"]);
    cluster.start(requeued);
    assert!(superseded(&cluster, requeued).is_empty());

    let retry = || JobSpec { retry_of: Some(cancelled), ..gpus(1) };
    let own = cluster.submit(retry());
    let foreign = cluster.by("mallory").run(retry());
    assert!(superseded(&cluster, foreign).is_empty());
    assert_eq!(superseded(&cluster, own), ["2-0-1"]);
}
