//! How the cluster is divided among classes and users.

use remuda_common::{
    base::units::{Cpus, Seconds},
    job::{
        spec::{JobSpec, RoleSpec},
        state::JobState::{Pending, Starting},
    },
};

use crate::tests::scenario::{Scenario, array, gpus, job, limited, of_class, tasks};

const WEIGHTS: &str = "classes.a.weight = 200\nclasses.b.weight = 100\nclasses.c.weight = 50";

fn entitled(cluster: &Scenario) -> Vec<f64> {
    cluster
        .scheduler
        .classes(cluster.now)
        .iter()
        .map(|class| class.share.entitled_gpus.count())
        .collect()
}

/// Each class has one user, of the same name.
fn submit_many(cluster: &mut Scenario, class: &str, count: u32, gpus_each: u64) {
    cluster.by(class).submit(of_class(class, array(&format!("1-{count}"), gpus(gpus_each))));
}

#[test]
fn classes_share_by_weight_and_what_one_cannot_use_goes_to_the_others() {
    for (first_wants, shares) in [(100, [57.143, 28.571, 14.286]), (10, [10.0, 60.0, 30.0])] {
        for arrival in ["together", "one by one"] {
            let brakes = ["a", "b", "c"]
                .map(|class| {
                    format!("classes.{class}.brakes = {{ initial_cap = 0, doubling = false }}")
                })
                .join("\n");
            let policy = format!(
                "paused = {}\npreempt = 'share'\nmin_run = 0\n{WEIGHTS}\n{brakes}",
                arrival == "together"
            );
            let mut cluster = Scenario::under(&policy, &[4; 25]);
            for (class, count) in [("c", 100), ("b", 100), ("a", first_wants)] {
                submit_many(&mut cluster, class, count, 1);
                cluster.obey();
            }
            cluster.set("paused", "false");
            cluster.obey();
            let held = ["a", "b", "c"].map(|class| cluster.held_by(class));
            assert_eq!((entitled(&cluster), held.iter().sum()), (shares.to_vec(), 100));
            assert!(
                held.iter().zip(shares).all(|(held, share)| (*held as f64 - share).abs() < 1.0),
                "{arrival}: {held:?}"
            );
            assert_eq!(cluster.preemptions() > 0, arrival == "one by one");
        }
    }
}

#[test]
fn equal_classes_of_wide_and_narrow_tasks_get_equal_gpus() {
    for order in [[("wide", 4), ("narrow", 1)], [("narrow", 1), ("wide", 4)]] {
        let mut cluster =
            Scenario::under("paused = true\n[classes.wide]\n[classes.narrow]", &[8, 8]);
        for (class, size) in order {
            for _ in 0..16 {
                cluster.by(class).submit(of_class(class, gpus(size)));
            }
        }
        cluster.set("paused", "false");
        assert_eq!([cluster.held_by("wide") / 4, cluster.held_by("narrow")], [2, 8]);
    }
}

#[test]
fn with_no_policy_users_share_equally_as_room_comes_free_and_nothing_is_preempted() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let first = [(); 8].map(|()| cluster.by("ann").submit(gpus(1)));
    let second = [(); 8].map(|()| cluster.by("bo").submit(gpus(1)));
    cluster.run_for(3600);
    assert_eq!((cluster.held_by("ann"), cluster.preemptions()), (4, 0));
    let why = cluster.why(second[0]);
    assert_eq!(why.user_share.unwrap().entitled_gpus.count(), 2.0);
    assert!(
        why.reasons
            .last()
            .unwrap()
            .message
            .starts_with("bo holds 0 GPUs in class default, and is entitled to 2 GPUs")
    );
    for id in first[..4].iter() {
        cluster.finish(*id);
    }
    assert_eq!([cluster.held_by("ann"), cluster.held_by("bo")], [2, 2]);
}

#[test]
fn a_share_goes_by_the_dominant_resource() {
    let mut cluster = Scenario::under("paused = true", &[8]);
    let hungry = job(RoleSpec { cpus: Some(Cpus::whole(8)), ..tasks(1, 1) });
    let frugal = job(RoleSpec { cpus: Some(Cpus::whole(1)), ..tasks(1, 1) });
    for _ in 0..8 {
        cluster.by("ann").submit(hungry.clone());
        cluster.by("bo").submit(frugal.clone());
    }
    cluster.set("paused", "false");
    assert_eq!([cluster.held_by("ann"), cluster.held_by("bo")], [3, 5]);
}

#[test]
fn recent_use_breaks_a_tie_until_it_has_faded() {
    for (idle_s, next) in [(0, "bo"), (3000, "ann")] {
        let mut cluster = Scenario::under("half_life = '2m'", &[1]);
        cluster.by("ann").teach_run_time(gpus(1), 600);
        let blocker = cluster.by("cy").run(gpus(1));
        for user in ["ann", "bo"] {
            cluster.by(user).submit(limited(gpus(1), 60));
        }
        cluster.advance_by(idle_s);
        cluster.finish(blocker);
        assert_eq!(cluster.held_by(next), 1, "after {idle_s} s");
    }
}

#[test]
fn users_take_turns_however_old_ones_backlog_is() {
    let mut cluster = Scenario::with_gpus(&[4]);
    for _ in 0..12 {
        cluster.by("ann").submit(gpus(4));
    }
    cluster.run_for(3 * 86_400);
    for _ in 0..12 {
        cluster.by("bo").submit(gpus(4));
    }
    let turns = [(); 12].map(|()| {
        cluster.run_for(3600);
        cluster.finish(cluster.live()[0].id.job);
        cluster.held_by("bo") > 0
    });
    assert!(turns.iter().filter(|is_bos| **is_bos).count() >= 5, "{turns:?}");
}

#[test]
fn a_users_arrays_share_what_that_user_gets() {
    let mut cluster = Scenario::under(
        "paused = true\nclasses.default.brakes = { initial_cap = 0, doubling = false }",
        &[8],
    );
    let arrays = ["ann", "ann", "bo"].map(|user| cluster.by(user).submit(array("0-99", gpus(1))));
    cluster.set("paused", "false");
    assert_eq!(arrays.map(|id| cluster.tasks_of(id)), [2, 2, 4]);
}

#[test]
fn a_priority_or_a_deadline_passes_other_users_only_where_the_policy_allows() {
    for (policy, passes) in [
        ("", false),
        ("order = 'first-come'", false),
        ("order = 'priority'", true),
        ("classes.default.queue_jumping = true", true),
    ] {
        for by_deadline in [false, true] {
            let mut cluster = Scenario::under(policy, &[1]);
            let blocker = cluster.by("cy").run(gpus(1));
            cluster.by("ann").submit(limited(gpus(1), 60));
            cluster.advance_by(1);
            let (priority, deadline) =
                if by_deadline { (0, Some(cluster.now + Seconds(600))) } else { (1000, None) };
            let pushy =
                cluster.by("bo").submit(JobSpec { priority, deadline, ..limited(gpus(1), 60) });
            cluster.finish(blocker);
            // A deadline moves a job in the queue, but takes no reservation over.
            let expected = if passes && !by_deadline { Starting } else { Pending };
            assert_eq!(cluster.state(pushy), expected, "{policy}");
        }
    }
}

#[test]
fn a_priority_holds_nodes_against_its_users_own_jobs_and_no_others() {
    let mut cluster = Scenario::with_gpus(&[4]);
    cluster.teach_run_time(gpus(1), 600);
    cluster.by("ann").run(gpus(2));
    let wide = cluster.submit(JobSpec { priority: 5, ..gpus(4) });
    let [of_same_user, other] = ["ann", "bo"].map(|user| cluster.by(user).submit(gpus(1)));
    assert_eq!(
        [wide, of_same_user, other].map(|id| cluster.state(id)),
        [Pending, Pending, Starting]
    );
}
