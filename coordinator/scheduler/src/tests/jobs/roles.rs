//! Jobs with several roles and stages, and their retries.

use std::collections::BTreeSet;

use remuda_common::{
    base::units::Seconds,
    job::{
        network::Gang,
        retries::Retries,
        spec::{JobSpec, RoleSpec},
        state::JobState::{Cancelled, Failed, Pending, Running, Succeeded},
    },
};

use crate::tests::scenario::{Scenario, gang, job, tasks};

fn auxiliary() -> RoleSpec {
    RoleSpec { auxiliary: true, ..tasks(1, 0) }
}

fn after(name: &str, role: RoleSpec) -> RoleSpec {
    RoleSpec { after: [name.parse().unwrap()].into(), ..role }
}

#[test]
fn an_auxiliary_role_is_stopped_when_the_others_have_finished() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let id = cluster.run(gang(&[auxiliary(), tasks(2, 1)]));
    cluster.end_task(id, 1, 0);
    assert_eq!(cluster.stopping(), []);
    cluster.end_task(id, 2, 0);
    assert_eq!(cluster.stopping(), [id]);
    cluster.end_task(id, 0, 1);
    assert_eq!((cluster.state(id), cluster.view(id).summary.exit_code), (Succeeded, Some(0)));
}

#[test]
fn the_outcome_of_the_lead_is_that_of_the_job() {
    for (code, state) in [(0, Succeeded), (3, Failed)] {
        let mut cluster = Scenario::with_gpus(&[4]);
        let id =
            cluster.run(JobSpec { lead: "r0".parse().ok(), ..gang(&[tasks(1, 1), tasks(2, 1)]) });
        cluster.end_task(id, 1, 9);
        assert_eq!(cluster.reason(id), "r1.0 has failed, and the lead goes on");
        cluster.end_task(id, 0, code);
        cluster.obey();
        assert_eq!((cluster.state(id), cluster.view(id).summary.exit_code), (state, Some(code)));
    }
}

#[test]
fn a_later_role_holds_nothing_until_the_earlier_has_finished() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let id = cluster.run(gang(&[tasks(1, 3), auxiliary(), after("r0", tasks(1, 3))]));
    assert_eq!(cluster.task_states(id), [Running, Running, Pending]);
    cluster.end_task(id, 0, 0);
    cluster.obey();
    assert_eq!(cluster.task_states(id), [Succeeded, Running, Running]);
    assert_eq!(
        cluster.view(id).tasks.iter().map(|task| task.attempt).collect::<Vec<_>>(),
        [1, 2, 1]
    );
    cluster.end_task(id, 2, 0);
    cluster.obey();
    assert_eq!(cluster.state(id), Succeeded);
}

#[test]
fn no_later_role_starts_after_a_failure_or_a_cancel() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let staged = gang(&[tasks(1, 1), after("r0", tasks(1, 1))]);
    let failing = cluster.run(staged.clone());
    cluster.end_task(failing, 0, 1);
    assert_eq!(cluster.task_states(failing), [Failed, Cancelled]);

    let cancelled = cluster.run(staged);
    cluster.cancel(cancelled);
    cluster.end_task(cancelled, 0, 0);
    assert_eq!(cluster.state(cancelled), Cancelled);
}

#[test]
fn a_cycle_of_roles_is_refused_by_name() {
    let cycle =
        gang(&[after("r1", tasks(1, 0)), after("r2", tasks(1, 0)), after("r1", tasks(1, 0))]);
    let error = Scenario::with_gpus(&[1]).try_submit(cycle, false).unwrap_err();
    assert_eq!(error.message, "the roles form a cycle: r1 after r2 after r1");
}

#[test]
fn a_gang_restarts_together_after_a_delay_that_doubles() {
    let mut cluster = Scenario::with_gpus(&[2, 2]);
    let retries = Retries { count: 2, delay: Seconds(10), ..Retries::default() };
    let id = cluster.run(JobSpec { retries, ..job(tasks(2, 2)) });
    for (delay, attempt) in [(10, 2), (20, 3)] {
        cluster.end_task(id, 1, 7);
        cluster.obey();
        assert!(cluster.reason(id).starts_with("exited with code 7; it tries again at"));
        cluster.advance_by(delay - 1);
        assert_eq!(cluster.state(id), Pending);
        cluster.advance_by(1);
        cluster.obey();
        assert!(
            cluster
                .view(id)
                .tasks
                .iter()
                .all(|task| (task.state, task.attempt) == (Running, attempt))
        );
    }
    cluster.end_task(id, 0, 7);
    cluster.obey();
    assert_eq!((cluster.state(id), cluster.view(id).summary.retries), (Failed, 2));
}

#[test]
fn a_lost_node_costs_no_retry() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let retries = Retries { count: 1, delay: Seconds(0), ..Retries::default() };
    let id = cluster.run(JobSpec { retries, ..job(tasks(1, 1)) });
    let node = cluster.live()[0].grant.node.clone();
    cluster.heartbeating.remove(&node);
    cluster.run_for(310);
    cluster.end_task(id, 0, 1);
    cluster.obey();
    assert_eq!((cluster.state(id), cluster.view(id).tasks[0].attempt), (Running, 3));
}

#[test]
fn tasks_are_told_of_each_other_as_their_frameworks_expect() {
    let mut cluster = Scenario::with_gpus(&[8]);
    let mut spec = gang(&[auxiliary(), tasks(2, 1)]);
    spec.roles[0].name = "ps".parse().unwrap();
    let id = cluster.run(spec.clone());
    let _other = cluster.run(job(tasks(2, 1)));
    let attempts = cluster.live();
    assert_eq!(BTreeSet::from_iter(attempts.iter().filter_map(|attempt| attempt.ports)).len(), 5);

    let peers = cluster.scheduler.state().peers_of(attempts[0].id);
    let env = Gang { job: id, spec: &spec, peers: &peers, own: &peers[2] }.frameworks();
    let at = |task: usize, offset| format!("127.0.0.1:{}", peers[task].ports.0 + offset);
    let expected = serde_json::json!({
        "cluster": { "ps": [at(0, 0)], "worker": [at(1, 0), at(2, 0)] },
        "task": { "type": "worker", "index": 1 },
    });
    assert_eq!(env["TF_CONFIG"], expected.to_string());
    assert_eq!([&env["PET_NNODES"], &env["PET_NODE_RANK"]], ["2", "1"]);
    assert_eq!(format!("{}:{}", env["PET_MASTER_ADDR"], env["PET_MASTER_PORT"]), at(1, 1));
    assert_eq!(env["JAX_COORDINATOR_ADDRESS"], at(1, 2));
    assert!(!env.contains_key("RANK") && !env.contains_key("WORLD_SIZE"));
}
