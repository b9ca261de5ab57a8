//! Jobs that come from Slurm scripts.

use remuda_common::{
    base::{
        ids::JobId,
        time::{TimeZone, Timestamp},
        units::Seconds,
    },
    job::{
        spec::JobSpec,
        state::JobState::{Cancelled, Pending, Starting, Succeeded},
    },
};
use remuda_submit::{
    builder::{JobBuilder, SubmitContext},
    sbatch,
};

use crate::tests::scenario::Scenario;

fn script(options: &str) -> JobSpec {
    let mut builder = JobBuilder::new(SubmitContext {
        folder: "/".into(),
        home: None,
        now: Timestamp::from_millis(0),
        zone: TimeZone::UTC,
    });
    sbatch::read("job.sbatch", &format!("#!/bin/sh\n#SBATCH {options}\ntrue"), &mut builder)
        .unwrap();
    builder.finish().unwrap()
}

#[test]
fn the_policy_maps_partitions_accounts_and_qos_to_classes() {
    let policy = "pools.fast.nodes = 'b'
        classes.default = { partitions = 'gpu', other_pools = 'fast' }
        classes.vision = { partitions = 'gpu', accounts = 'cv-lab' }
        classes.urgent.qos = 'high'";
    let mut cluster = Scenario::under(policy, &[8, 8]);
    for (options, class) in [
        ("-p gpu", "default"),
        ("-p gpu -A cv-lab", "vision"),
        ("-A cv-lab --qos high", "urgent"),
        ("-p urgent", "urgent"),
    ] {
        let id = cluster.submit(script(options));
        assert_eq!(cluster.view(id).summary.class.as_str(), class, "{options}");
    }
    let id = cluster.submit(script("-p fast"));
    assert_eq!(cluster.nodes_of(id), "b");
    assert_eq!(
        cluster.try_submit(script("-A nobody"), false).unwrap_err().message,
        "the policy has no account `nobody`"
    );
}

#[test]
fn totals_get_the_fewest_nodes_that_hold_them() {
    for (options, nodes, gpus) in [
        ("-G 4", 1, 4),
        ("-G 8", 2, 4),
        ("-n 6 --gpus-per-task 1", 2, 3),
        ("-n 40", 3, 0),
        ("--exclusive", 1, 4),
    ] {
        let mut cluster = Scenario::with_gpus(&[4, 4, 4]);
        let id = cluster.run(script(options));
        assert_eq!((cluster.tasks_of(id), cluster.held(id).len()), (nodes, gpus), "{options}");
    }
}

#[test]
fn a_script_is_warned_ahead_of_its_limit_and_ends_its_other_nodes() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.run(script("-N 2 -t 10 --signal=B:USR1@90 -C a100"));
    let is_warned =
        |cluster: &Scenario| cluster.scheduler.assignments(&"a".parse().unwrap())[0].warn;
    cluster.advance_by(509);
    assert!(!is_warned(&cluster));
    cluster.advance_by(1);
    assert!(is_warned(&cluster) && cluster.stopping().is_empty());
    cluster.end_task(id, 0, 0);
    cluster.obey();
    assert_eq!(cluster.task_states(id), [Succeeded; 2]);
    assert!(
        cluster
            .try_submit(script("-C h100"), false)
            .unwrap_err()
            .message
            .contains("no label or GPU model h100")
    );
}

fn cancel_tasks(cluster: &mut Scenario, job: JobId, tasks: &str) {
    let by = "ann".parse().unwrap();
    cluster.scheduler.cancel_tasks(cluster.now, job, &tasks.parse().unwrap(), &by).unwrap();
    cluster.settle();
}

#[test]
fn cancelled_tasks_of_an_array_never_run_and_the_others_go_on() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let id = cluster.run(script("-a 0-5 -G 1"));
    let dependant = cluster.submit(script(&format!("-d afterok:{id}")));
    cancel_tasks(&mut cluster, id, "1,3,5,9");
    cluster.restart();
    cancel_tasks(&mut cluster, id, "0-1");
    cluster.run_for(10);
    let mut ran = Vec::new();
    while let [attempt] = &cluster.live()[..] {
        ran.push(attempt.id.task);
        cluster.start(id);
        cluster.finish(id);
    }
    assert_eq!(ran, [2, 4]);
    assert_eq!([cluster.state(id), cluster.state(dependant)], [Cancelled, Cancelled]);
    let job = cluster.scheduler.state().job(id).unwrap();
    assert_eq!(job.unsuccessful_tasks().unwrap().to_string(), "0-1,3-5:2");
}

#[test]
fn an_array_ends_when_its_last_waiting_task_is_cancelled() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.run(script("-G 1"));
    let id = cluster.submit(script("-a 1-2 -G 1"));
    cancel_tasks(&mut cluster, id, "2");
    assert_eq!(cluster.task_states(id), [Pending, Cancelled]);
    cancel_tasks(&mut cluster, id, "1");
    assert_eq!(cluster.state(id), Cancelled);
}

#[test]
fn a_job_or_an_array_waits_for_its_begin() {
    for options in ["", "-a 0-1"] {
        let mut cluster = Scenario::with_gpus(&[1]);
        let mut spec = script(options);
        spec.slurm.as_mut().unwrap().begin = Some(cluster.now + Seconds(100));
        let id = cluster.submit(spec);
        cluster.advance_by(99);
        assert!(cluster.reason(id).starts_with("it begins at"), "{}", cluster.reason(id));
        cluster.advance_by(1);
        assert_eq!(cluster.state(id), Starting, "{options}");
    }
}

#[test]
fn a_requeued_job_runs_again_unless_it_has_opted_out() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let id = cluster.run(script("-G 1"));
    let opted_out = cluster.run(script("-G 1 --no-requeue"));
    assert!(cluster.scheduler.requeue(cluster.now, opted_out, None).is_err());
    cluster.scheduler.requeue(cluster.now, id, None).unwrap();
    cluster.settle();
    cluster.obey();
    assert_eq!(cluster.view(id).tasks[0].attempt, 2);
}

#[test]
fn a_script_is_on_its_nodes_network_unless_it_or_its_class_says_otherwise() {
    let policy = "classes.default = {}\nclasses.closed.scripts_use_host_network = false";
    let mut cluster = Scenario::under(policy, &[8, 8]);
    for (options, is_on_host) in [
        ("-c 1", true),
        ("-c 1 --network=private", false),
        ("-c 1 -p closed", false),
        ("-c 1 -p closed --network host", true),
        ("-c 1 -p closed -N 2", true),
    ] {
        let id = cluster.submit(script(options));
        assert_eq!(
            cluster.live().iter().any(|attempt| attempt.id.job == id && attempt.ports.is_some()),
            is_on_host,
            "{options}"
        );
    }
}
