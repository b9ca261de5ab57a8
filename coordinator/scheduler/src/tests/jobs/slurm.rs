//! Jobs that come from Slurm scripts.

use remuda_common::{
    base::time::{TimeZone, Timestamp},
    job::{spec::JobSpec, state::JobState::Succeeded},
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
