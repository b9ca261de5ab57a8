//! GPU faults, quarantines and idle GPUs.

use remuda_common::{
    base::ids::JobId,
    job::{
        ending::Exit,
        state::JobState::{Failed, Pending, Running, Starting},
    },
};

use crate::tests::scenario::{Scenario, gpus, inventory_of, job, name, tasks};

fn faulty(cluster: &Scenario) -> Vec<String> {
    cluster
        .scheduler
        .gpus()
        .iter()
        .filter(|gpu| gpu.state == remuda_common::node::state::GpuState::Unavailable)
        .map(|gpu| gpu.uuid.to_string())
        .collect()
}

#[test]
fn the_policy_overrides_an_xids_class() {
    let policy = "health = { quarantine_xids = [13], ignore_xids = [95], fail_job_xids = [31] }";
    let mut cluster = Scenario::under(policy, &[4]);
    let [spared, spoilt] = [(); 2].map(|()| cluster.run(gpus(1)));
    for (gpu, xid) in [("a-0", 95), ("a-1", 31), ("a-2", 13)] {
        cluster.xid(gpu, xid);
    }
    cluster.obey();
    assert_eq!([cluster.state(spared), cluster.state(spoilt)], [Running, Failed]);
    assert_eq!(faulty(&cluster), ["a-2"]);
}

#[test]
fn a_gang_requeues_at_no_cost_even_if_a_peer_died_of_the_fault_first() {
    let mut cluster = Scenario::with_gpus(&[1; 4]);
    let id = cluster.run(job(tasks(2, 1)));
    cluster.end_task(id, 1, 1);
    cluster.xid("a-0", 79);
    cluster.exit(id, Exit::with_code(1));
    assert_eq!((cluster.state(id), cluster.nodes_of(id)), (Starting, "bc".to_owned()));
}

#[test]
fn a_job_that_breaks_each_gpu_is_held_and_quarantines_are_capped() {
    let mut cluster = Scenario::with_gpus(&[8]);
    let id = cluster.run(gpus(1));
    for _ in 0..3 {
        cluster.xid(&cluster.held(id)[0], 48);
        cluster.obey();
    }
    assert_eq!((cluster.state(id), faulty(&cluster).len()), (Pending, 2));
    assert!(cluster.reason(id).contains("held"), "{}", cluster.reason(id));
    let next = cluster.run(gpus(5));
    assert_eq!(cluster.held(next), ["a-3", "a-4", "a-5", "a-6", "a-7"]);

    cluster.scheduler.resume(cluster.now, &name("a"), Some("1")).unwrap();
    assert_eq!(faulty(&cluster), ["a-0", "a-2"]);
    assert!(format!("{:?}", cluster.why(id).reasons).contains("a:2 in attempt 3"));
}

const IDLE: &str = "classes.default.idle = { warn_after = '10m', stop_after = '30m' }";

fn minutes_at(cluster: &mut Scenario, id: JobId, minutes: u32, percent: Option<u32>) {
    for _ in 0..minutes {
        cluster.advance_by(60);
        cluster.sample(&[id], percent);
    }
}

#[test]
fn an_idle_job_is_left_alone_until_another_waits_and_then_gets_its_whole_notice() {
    let mut cluster = Scenario::under(IDLE, &[1]);
    let idler = cluster.run(gpus(1));
    minutes_at(&mut cluster, idler, 120, Some(0));
    assert_eq!(cluster.view(idler).summary.reason, None);

    let waiting = cluster.submit(gpus(1));
    minutes_at(&mut cluster, idler, 20, Some(0));
    assert!(cluster.reason(idler).contains("idle for over 10m") && cluster.stopping().is_empty());
    minutes_at(&mut cluster, idler, 1, Some(0));
    cluster.obey();
    assert_eq!([cluster.state(idler), cluster.state(waiting)], [Failed, Running]);
}

#[test]
fn a_missing_reading_a_gap_or_any_use_ends_an_idle_spell() {
    let breaks: [fn(&mut Scenario, JobId); 3] = [
        |cluster, id| cluster.sample(&[id], None),
        |cluster, id| cluster.sample(&[id], Some(5)),
        |cluster, _| cluster.advance_by(600),
    ];
    for interrupt in breaks {
        let mut cluster = Scenario::under(IDLE, &[1]);
        let [idler, _] = [cluster.run(gpus(1)), cluster.submit(gpus(1))];
        for _ in 0..3 {
            minutes_at(&mut cluster, idler, 25, Some(0));
            interrupt(&mut cluster, idler);
        }
        assert_eq!(cluster.stopping(), []);
    }
}

fn idle_minutes(cluster: &mut Scenario, jobs: &[JobId], minutes: u32) {
    for _ in 0..minutes {
        cluster.advance_by(60);
        cluster.sample(jobs, Some(0));
    }
}

#[test]
fn only_as_many_idle_jobs_are_stopped_as_let_another_start() {
    for (wanted, stopped) in [(1, 1), (2, 2), (4, 0)] {
        let mut cluster = Scenario::under(IDLE, &[4]);
        let jobs = [(); 4].map(|()| cluster.run(gpus(1)));
        cluster.submit(gpus(wanted));
        idle_minutes(&mut cluster, &jobs[1..], 60);
        assert_eq!(cluster.stopping().len(), stopped);
        cluster.obey();
        idle_minutes(&mut cluster, &jobs[1..], 1);
        assert_eq!((cluster.stopping(), cluster.view(jobs[3]).summary.reason), (vec![], None));
    }
}

#[test]
fn an_idle_warning_ends_with_the_wait_and_the_next_one_gives_full_notice() {
    let mut cluster = Scenario::under(IDLE, &[1]);
    let [idler, first] = [cluster.run(gpus(1)), cluster.submit(gpus(1))];
    idle_minutes(&mut cluster, &[idler], 15);
    cluster.cancel(first);
    idle_minutes(&mut cluster, &[idler], 60);
    cluster.submit(gpus(1));
    idle_minutes(&mut cluster, &[idler], 20);
    assert_eq!(cluster.stopping(), []);
}

#[test]
fn one_fault_on_all_its_gpus_does_not_hold_a_job() {
    let mut cluster = Scenario::with_gpus(&[4; 4]);
    let id = cluster.run(gpus(4));
    for gpu in cluster.held(id).iter() {
        cluster.xid(gpu, 74);
    }
    cluster.obey();
    assert_eq!((cluster.state(id), faulty(&cluster).len()), (Running, 4));
}

#[test]
fn beyond_the_cap_a_job_does_not_loop_and_a_resumption_makes_room_for_the_next_quarantine() {
    let mut cluster = Scenario::with_gpus(&[2]);
    cluster.xid("a-0", 95);
    let id = cluster.run(gpus(1));
    for _ in 0..3 {
        cluster.xid("a-1", 95);
        cluster.obey();
    }
    assert_eq!(cluster.state(id), Pending);
    cluster.scheduler.resume(cluster.now, &name("a"), Some("0")).unwrap();
    assert_eq!(faulty(&cluster), ["a-1"]);
}

#[test]
fn a_quarantine_follows_its_card_to_another_node() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    cluster.xid("a-0", 48);
    cluster.describe("a", inventory_of("new", "NVIDIA A100", 1));
    assert!(faulty(&cluster).is_empty());
    cluster.describe("b", inventory_of("a", "NVIDIA A100", 1));
    assert_eq!(faulty(&cluster), ["a-0"]);
}
