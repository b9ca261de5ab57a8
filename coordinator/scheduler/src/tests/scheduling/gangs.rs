//! Jobs whose tasks start together.

use remuda_common::{
    job::{
        ending::Exit,
        spec::{JobSpec, Locality, RoleSpec},
        state::JobState::{Failed, Pending, Running, Starting, Succeeded},
    },
    protocol::agent::{Ended, Observed},
};

use crate::tests::scenario::{Scenario, gang, gpus, inventory_of, job, name, tasks};

fn ended(exit: Exit) -> Observed {
    Observed::Ended(Ended::without_running(exit))
}

/// Nodes `a`, `b`, ..., each with its rack and its GPUs.
fn racked(nodes: &[(&str, u32)]) -> Scenario {
    let mut cluster = Scenario::with_gpus(&[]);
    for (node, (rack, count)) in ["a", "b", "c", "d", "e"].into_iter().zip(nodes) {
        let mut inventory = inventory_of(node, "NVIDIA A100", *count);
        inventory.labels.insert("rack".into(), (*rack).into());
        cluster.describe(node, inventory);
    }
    cluster
}

#[test]
fn a_gang_starts_whole_or_waits() {
    for (free, nodes) in [(&[4, 4][..], "ab"), (&[4, 3], ""), (&[4, 2, 2], ""), (&[8], "aa")] {
        let mut cluster = Scenario::with_gpus(free);
        let id = cluster.try_submit(job(tasks(2, 4)), true).unwrap();
        assert_eq!(cluster.nodes_of(id), nodes, "{free:?}");
    }
}

#[test]
fn two_whole_cluster_gangs_take_turns_and_a_failed_start_rolls_back() {
    let mut cluster = Scenario::with_gpus(&[4, 4, 4]);
    let [first, second] = [(); 2].map(|()| cluster.submit(job(tasks(3, 4))));
    assert_eq!([cluster.nodes_of(first), cluster.nodes_of(second)], ["abc", ""]);

    cluster.report_task(first, 0, Observed::Running { since: cluster.now });
    cluster.report_task(first, 1, ended(crate::tests::scenario::node_fault()));
    assert!(
        ["a", "c"].iter().all(|node| cluster.scheduler.assignments(&name(node))[0].stop.is_some())
    );
    cluster.exit(first, Exit::Interrupted { code: Some(143) });
    assert_eq!([cluster.state(first), cluster.state(second)], [Pending, Pending]);
    assert!(cluster.scheduler.nodes().iter().all(|node| node.jobs.is_empty()));

    cluster.advance_by(3);
    assert_eq!((cluster.view(first).tasks[2].attempt, cluster.state(second)), (2, Pending));
    cluster.finish(first);
    assert_eq!(cluster.nodes_of(second), "abc");
}

#[test]
fn a_gang_runs_until_its_last_task_or_its_first_failure() {
    let mut cluster = Scenario::with_gpus(&[3]);
    let id = cluster.run(job(tasks(3, 1)));
    cluster.report_task(id, 0, ended(Exit::SUCCESS));
    assert_eq!((cluster.state(id), cluster.scheduler.nodes()[0].gpus_free), (Running, 1));
    cluster.report_task(id, 2, ended(Exit::with_code(3)));
    assert_eq!(cluster.reason(id), "stopping: exited with code 3");
    cluster.exit(id, Exit::Interrupted { code: Some(143) });

    let view = cluster.view(id);
    assert_eq!((view.summary.state, view.summary.exit_code), (Failed, Some(3)));
    assert_eq!(
        view.tasks.iter().map(|task| task.state).collect::<Vec<_>>(),
        [Succeeded, Failed, Failed]
    );
}

#[test]
fn locality_packs_or_spreads_over_racks_and_nodes() {
    for (locality, replicas, nodes) in [
        (Locality::Pack, 3, "aaa"),
        (Locality::Pack, 6, "bbccdd"),
        (Locality::Pack, 7, "abbccdd"),
        (Locality::Spread, 3, "abe"),
        (Locality::Spread, 6, "aaabce"),
    ] {
        let mut cluster = racked(&[("1", 4), ("2", 2), ("2", 2), ("2", 2), ("3", 1)]);
        let id = cluster.submit(JobSpec { locality, ..job(tasks(replicas, 1)) });
        let placed = cluster.nodes_of(id);
        match (locality, replicas) {
            // The seventh may go to either of the other racks.
            (_, 7) => assert_eq!(placed.replace(['a', 'e'], ""), nodes.replace('a', "")),
            (Locality::Spread, 6) => {
                assert!(['a', 'b', 'c', 'e'].iter().all(|node| placed.contains(*node)), "{placed}")
            }
            _ => assert_eq!(placed, nodes, "{locality} {replicas}"),
        }
    }
}

#[test]
fn each_role_has_its_own_labels_and_hosts() {
    let mut cluster = racked(&[("1", 1), ("2", 1), ("2", 1), ("3", 1)]);
    let id = cluster.submit(gang(&[
        tasks(1, 1),
        RoleSpec {
            labels: [("rack".into(), "2".into())].into(),
            exclude: [name("b")].into(),
            ..tasks(1, 1)
        },
        RoleSpec { hosts: [name("a"), name("b")].into(), ..tasks(2, 1) },
    ]));
    assert_eq!(cluster.nodes_of(id), "dcab");
}

#[test]
fn a_range_takes_what_is_free_and_then_stays_fixed() {
    let mut cluster = Scenario::with_gpus(&[2, 2, 2, 2]);
    let busy = cluster.run(gpus(2));
    let range = |replicas, max| {
        job(RoleSpec { max_replicas: Some(max), one_per_node: true, ..tasks(replicas, 1) })
    };
    let [wide, capped] = [range(2, 8), range(1, 2)].map(|spec| cluster.submit(spec));
    cluster.finish(busy);
    assert_eq!([cluster.nodes_of(wide), cluster.nodes_of(capped)], ["bcd", "bc"]);
    assert_eq!(cluster.state(wide), Starting);
}

#[test]
fn a_gang_that_the_cluster_cannot_hold_is_refused() {
    for (roles, said) in [
        (
            vec![RoleSpec { one_per_node: true, ..tasks(3, 1) }],
            "only 2 nodes could hold one of its 3 tasks\nhint: the nearest that fits is `--nodes 2`",
        ),
        (vec![tasks(5, 2)], "only 4 of its 5 tasks\nhint: the nearest that fits is `--replicas 4`"),
        (vec![tasks(2, 4), tasks(1, 1)], "each role of this job, but not all at once"),
        (vec![tasks(1, 8)], "`--gpus 4`, and `--nodes 2` would run one such task on each"),
        (vec![RoleSpec { hosts: [name("z")].into(), ..tasks(1, 1) }], "there is no node z"),
        (
            vec![RoleSpec { labels: [("net".into(), "ib".into())].into(), ..tasks(1, 1) }],
            "a lacks the label net=ib",
        ),
    ] {
        let error = Scenario::with_gpus(&[4, 4]).try_submit(gang(&roles), false).unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
    }
}
