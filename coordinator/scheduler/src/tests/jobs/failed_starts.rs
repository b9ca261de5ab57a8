//! Jobs that a healthy node cannot start.

use remuda_common::{
    job::{
        ending::{Exit, NextTry},
        spec::{JobSpec, RoleSpec},
        state::JobState,
    },
    node::{inventory::Inventory, score::Points},
};

use crate::tests::scenario::{Scenario, gpus, inventory_of, job, tasks};

fn cannot_start(next_try: NextTry) -> Exit {
    Exit::CannotStart { detail: "no luck".to_owned(), next_try: Some(next_try) }
}

fn with_image() -> JobSpec {
    job(RoleSpec { image: Some("app".to_owned()), ..tasks(1, 1) })
}

fn a100(node: &str) -> Inventory {
    inventory_of(node, "NVIDIA A100", 1)
}

#[track_caller]
fn assert_no_node_is_blamed(cluster: &Scenario) {
    for node in cluster.scheduler.nodes() {
        assert!(node.score > Points(-1000), "{node:?}");
    }
}

#[test]
fn a_job_that_a_healthy_node_refuses_tries_each_other_node_once() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.submit(gpus(1));
    let first = cluster.nodes_of(id);
    cluster.exit(id, cannot_start(NextTry::OnAnotherNode));
    cluster.restart();
    assert_ne!(cluster.nodes_of(id), first);
    cluster.exit(id, cannot_start(NextTry::OnAnotherNode));
    assert_eq!(cluster.state(id), JobState::Failed);
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn a_cause_that_may_pass_is_tried_five_times_with_growing_pauses() {
    for nodes in [1, 2, 6] {
        tries_five_times(Scenario::with_gpus(&vec![1; nodes]));
    }
}

fn tries_five_times(mut cluster: Scenario) {
    let id = cluster.submit(with_image());
    for pause in [5, 30, 180, 1080] {
        cluster.exit(id, cannot_start(NextTry::Later));
        cluster.advance_by(pause - 1);
        assert!(cluster.live().is_empty(), "{pause}");
        cluster.advance_by(1);
        assert_eq!(cluster.live().len(), 1, "{pause}");
    }
    cluster.exit(id, cannot_start(NextTry::Later));
    assert_eq!(cluster.state(id), JobState::Failed);
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn after_a_cause_that_may_pass_other_nodes_go_first_but_only_for_a_while() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.submit(with_image());
    let first = cluster.nodes_of(id);
    cluster.exit(id, cannot_start(NextTry::Later));
    cluster.advance_by(5);
    assert_ne!(cluster.nodes_of(id), first);
    cluster.cancel(id);
    cluster.obey();

    cluster.run(gpus(1));
    let id = cluster.submit(with_image());
    cluster.exit(id, cannot_start(NextTry::Later));
    cluster.restart();
    cluster.advance_by(304);
    assert_eq!(cluster.tasks_of(id), 0);
    cluster.advance_by(1);
    assert_eq!(cluster.tasks_of(id), 1);
}

#[test]
fn jobs_are_placed_by_the_toolkit_and_by_the_cuda_that_their_image_turns_out_to_need() {
    let mut cluster = Scenario::with_gpus(&[]);
    let describe = |cluster: &mut Scenario, node, has_toolkit, cuda: &str| {
        let cuda_version = cuda.parse().ok();
        cluster.describe(
            node,
            Inventory { has_toolkit: Some(has_toolkit), cuda_version, ..a100(node) },
        );
    };
    describe(&mut cluster, "a", false, "13.0");
    describe(&mut cluster, "b", true, "12.4");
    let id = cluster.submit(with_image());
    assert_eq!(cluster.nodes_of(id), "b");

    describe(&mut cluster, "c", true, "12.8");
    describe(&mut cluster, "d", true, "13.1");
    cluster.exit(id, cannot_start(NextTry::WithCuda("13.0".parse().unwrap())));
    assert_eq!(cluster.nodes_of(id), "d");
    cluster.exit(id, cannot_start(NextTry::WithCuda("14.0".parse().unwrap())));
    assert_eq!(cluster.state(id), JobState::Failed);
    assert_no_node_is_blamed(&cluster);
}

#[test]
fn a_refusal_names_the_node_that_lacks_only_the_toolkit() {
    let mut cluster = Scenario::with_gpus(&[0]);
    cluster.describe("b", Inventory { has_toolkit: Some(false), ..a100("b") });
    let refusal = cluster.try_submit(with_image(), false).unwrap_err();
    assert!(refusal.message.contains("b has no working NVIDIA container toolkit"), "{refusal}");
}

#[test]
fn a_failed_home_directory_keeps_its_user_away_until_it_is_repaired() {
    let mut cluster = Scenario::with_gpus(&[]);
    let failed_homes = [("bob".parse().unwrap(), "his home hangs".to_owned())].into();
    cluster.describe("a", Inventory { failed_homes, ..a100("a") });
    let of_bob = cluster.by("bob").submit(gpus(1));
    assert!(cluster.reason(of_bob).contains("his home hangs"), "{}", cluster.reason(of_bob));
    let of_alice = cluster.by("alice").run(gpus(1));
    assert_eq!(cluster.state(of_alice), JobState::Running);
    cluster.finish(of_alice);
    assert!(cluster.live().is_empty());

    cluster.describe("a", a100("a"));
    assert_eq!(cluster.nodes_of(of_bob), "a");
}
