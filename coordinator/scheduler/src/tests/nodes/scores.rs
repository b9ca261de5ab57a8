//! Node scores, backoffs and the throttle on starts.

use remuda_common::{
    api::nodes::NodeView,
    base::{ids::JobId, units::Bytes},
    job::{
        cache_keys::Fingerprint,
        ending::{Exit, StartFailureKind},
        spec::{JobSpec, RoleSpec},
    },
    node::score::{NodeScoring, Points},
    protocol::agent::{Observed, Progress},
};

use crate::tests::scenario::{Scenario, gpus, inventory_of, job, name, node_fault, tasks};
use crate::{Input, Load};

fn first_node(cluster: &Scenario) -> NodeView {
    cluster.scheduler.nodes().remove(0)
}

fn may_start(cluster: &Scenario) -> Vec<u64> {
    let all = cluster.heartbeating.keys().flat_map(|node| cluster.scheduler.assignments(node));
    all.filter(|assignment| assignment.may_start && !assignment.started)
        .map(|assignment| assignment.id.job.0)
        .collect()
}

fn on_a() -> JobSpec {
    job(RoleSpec { hosts: [name("a")].into(), ..tasks(1, 1) })
}

fn of_image(image: &str) -> JobSpec {
    job(RoleSpec { image: Some(image.to_owned()), ..tasks(1, 1) })
}

fn fail_a_start(cluster: &mut Scenario, exit: Exit) {
    let id = cluster.submit(on_a());
    cluster.exit(id, exit);
    cluster.cancel(id);
}

#[test]
fn each_kind_of_failed_start_has_its_penalty_and_the_score_decays_across_a_restart() {
    for (policy, lapse, points) in [
        ("", StartFailureKind::Fault, -3000),
        ("", StartFailureKind::RefusedConnection, -4000),
        ("", StartFailureKind::TimedOut, -5000),
        ("scores.timeout = -1", StartFailureKind::TimedOut, -1000),
    ] {
        let mut cluster = Scenario::under(policy, &[1]);
        fail_a_start(&mut cluster, Exit::NodeFault { detail: String::new(), lapse });
        assert_eq!(first_node(&cluster).score, Points(points));
        cluster.restart();
        cluster.advance_by(600);
        assert_eq!(first_node(&cluster).score, Points(points / 2));
    }
}

#[test]
fn a_jobs_own_failure_costs_its_node_nothing_and_a_slow_start_does() {
    let mut cluster = Scenario::with_gpus(&[1]);
    for exit in [Exit::with_code(1), Exit::OutOfMemory { code: 137 }] {
        let id = cluster.run(gpus(1));
        cluster.exit(id, exit);
    }
    let id = cluster.submit(gpus(1));
    cluster.exit(id, Exit::ImageMissing { detail: String::new() });
    assert_eq!(first_node(&cluster).score, Points(200));

    for (progress, points) in [(Progress::Starting, -500), (Progress::Cloning, 100)] {
        let mut cluster = Scenario::with_gpus(&[1]);
        let id = cluster.submit(gpus(1));
        cluster.report(id, Observed::Preparing(progress));
        cluster.advance_by(21);
        cluster.start(id);
        assert_eq!(first_node(&cluster).score, Points(points));
    }
}

#[test]
fn starts_that_fail_together_all_count_within_the_bound_and_cause_one_backoff() {
    let mut cluster = Scenario::with_gpus(&[4, 1, 1, 1]);
    let jobs = [(); 4].map(|()| cluster.submit(on_a()));
    for id in jobs {
        cluster.exit(id, node_fault());
    }
    let node = first_node(&cluster);
    assert_eq!((node.score, node.back_off_until.unwrap().millis()), (Points::MIN, 2700));
}

#[test]
fn an_attempt_does_not_sit_out_a_backoff_after_a_change_of_leader() {
    let mut cluster = Scenario::with_gpus(&[3, 1, 1, 1]);
    let [fails, waits, has_begun] = [(); 3].map(|()| cluster.submit(on_a()));
    cluster.exit(fails, node_fault());
    cluster.restart();
    cluster.report(waits, Observed::Preparing(Progress::Throttled));
    cluster.report(has_begun, Observed::Preparing(Progress::Starting));
    let assignments = cluster.scheduler.assignments(&name("a"));
    let stopped = assignments.iter().filter(|assignment| assignment.stop.is_some());
    assert_eq!(stopped.map(|assignment| assignment.id.job).collect::<Vec<_>>(), [waits]);
}

#[test]
fn the_throttle_limits_starts_and_not_tasks() {
    let mut cluster = Scenario::with_gpus(&[]);
    let mut inventory = inventory_of("a", "A100", 4);
    inventory.scoring =
        NodeScoring { initial: Points::whole(-1), throttle: Some(Points::whole(2)) };
    cluster.describe("a", inventory);
    let jobs = [(); 4].map(|()| cluster.submit(gpus(1)));
    assert_eq!((first_node(&cluster).score, may_start(&cluster)), (Points::whole(-1), vec![1, 2]));
    cluster.start(jobs[0]);
    assert_eq!(may_start(&cluster), [2, 3]);
    cluster.obey();
    assert_eq!(first_node(&cluster).jobs, jobs);
}

#[test]
fn the_policy_caps_starts_and_transfers_across_the_cluster() {
    let mut cluster = Scenario::under("scores = { most_starts = 2, most_transfers = 1 }", &[1; 4]);
    for spec in [of_image("x"), of_image("y"), gpus(1), gpus(1)] {
        cluster.submit(spec);
    }
    assert_eq!(may_start(&cluster), [1, 3]);
    cluster.start(JobId(1));
    assert_eq!(may_start(&cluster), [2, 3]);
}

#[test]
fn what_is_in_flight_lowers_the_score_until_it_ends_however_it_ends() {
    let endings: [fn(&mut Scenario, JobId); 3] = [
        Scenario::start,
        |cluster, id| cluster.exit(id, Exit::ImageMissing { detail: String::new() }),
        |cluster, _| {
            cluster.heartbeating.clear();
            cluster.advance_by(300);
        },
    ];
    for end in endings {
        let mut cluster = Scenario::under("scores.learn = false", &[1]);
        let id = cluster.submit(of_image("x"));
        cluster
            .report(id, Observed::Preparing(Progress::Pulling { done: Bytes(0), total: Bytes(1) }));
        assert_eq!(first_node(&cluster).score_parts.to_string(), "-0.2 (pulls -0.2)");
        end(&mut cluster, id);
        assert_eq!(first_node(&cluster).score_parts.to_string(), "0");
    }
}

#[test]
fn a_node_that_fails_again_backs_off_for_longer_until_it_has_proved_itself() {
    let mut cluster = Scenario::with_gpus(&[1; 4]);
    let rest_ms = |cluster: &mut Scenario| {
        fail_a_start(cluster, node_fault());
        let rest = first_node(cluster).back_off_until.unwrap().since(cluster.now).as_millis();
        cluster.advance_by(3 * 3600);
        rest
    };
    assert_eq!([rest_ms(&mut cluster), rest_ms(&mut cluster)], [2700, 8100]);
    assert_eq!(first_node(&cluster).starts_allowed, 1);
    for _ in 0..8 {
        cluster.teach_run_time(on_a(), 1);
    }
    cluster.advance_by(3 * 3600);
    assert_eq!((first_node(&cluster).starts_allowed, rest_ms(&mut cluster)), (8, 2700));
}

#[test]
fn a_cached_image_draws_a_job_by_digest_unless_that_node_fails_its_starts() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let cached = vec![Fingerprint::of_image("mirror/torch@sha256:aa")];
    cluster.input(Input::Load { node: name("b"), load: Load { cached, ..Load::default() } });
    let other = cluster.submit(of_image("mirror/torch@sha256:bb"));
    assert_eq!(cluster.nodes_of(other), "a");
    cluster.finish(other);

    let same = cluster.submit(of_image("torch@sha256:aa"));
    assert_eq!(cluster.view(same).tasks[0].score_parts.unwrap().to_string(), "1 (cached 1)");
    cluster.exit(same, node_fault());
    cluster.finish(same);
    cluster.advance_by(60);
    let again = cluster.submit(of_image("torch@sha256:aa"));
    assert_eq!(cluster.nodes_of(again), "a");
}

#[test]
fn a_weighted_choice_goes_by_karajans_weights() {
    let mut cluster = Scenario::under("scores.choice = 'weighted-random'", &[1]);
    let mut inventory = inventory_of("b", "NVIDIA A100", 1);
    inventory.scoring.initial = Points::whole(2);
    cluster.describe("b", inventory);
    let on_b = (0..300).filter(|_| {
        let id = cluster.submit(gpus(1));
        let node = cluster.nodes_of(id);
        cluster.exit(id, Exit::ImageMissing { detail: String::new() });
        node == "b"
    });
    // Its weight is 3.05, against 1.
    assert!((205..=245).contains(&on_b.count()));
}

#[test]
fn a_node_that_is_busy_with_transfers_is_passed_over() {
    let mut cluster = Scenario::with_gpus(&[8, 8]);
    for _ in 0..5 {
        let id = cluster.submit(gpus(1));
        cluster.report(id, Observed::Preparing(Progress::Cloning));
    }
    let next = cluster.submit(gpus(1));
    assert_eq!([cluster.nodes_of(JobId(5)), cluster.nodes_of(next)], ["a", "b"]);
}
