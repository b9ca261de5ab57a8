//! What `why` says of a waiting job, and whether its forecasts come true.

use remuda_common::{
    api::explanation::Explanation,
    base::{
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        spec::{JobSpec, RoleSpec},
        state::JobState::Starting,
    },
};

use crate::tests::scenario::{Scenario, gpus, inventory_of, job, limited, of_class, tasks};

fn messages(why: &Explanation) -> Vec<&str> {
    why.reasons.iter().map(|reason| reason.message.as_str()).collect()
}

#[test]
fn why_gives_each_reason_the_holders_and_a_forecast() {
    let mut cluster = Scenario::with_gpus(&[4, 4, 4, 1]);
    let holders = [600, 300].map(|limit| cluster.run(limited(gpus(3), limit)));
    let gang = cluster.submit(limited(job(tasks(3, 2)), 1000));
    let after = cluster.submit(limited(job(tasks(3, 4)), 1000));

    let why = cluster.why(gang);
    assert_eq!(
        messages(&why),
        [
            "there is room for 2 of its 3 r0 tasks",
            "a has 1 GPU free, of 2 wanted (and 1 other node likewise)",
            "d has 1 GPU, of 2 wanted"
        ]
    );
    assert_eq!(
        why.holders.iter().map(|holder| (holder.job, holder.gpus)).collect::<Vec<_>>(),
        [(holders[1], Gpus(3000)), (holders[0], Gpus(3000))]
    );
    assert_eq!(why.would_start_with, ["--replicas 2", "--gpus 1"]);
    assert_eq!((why.expected_start, why.is_guess), (Some(Timestamp::from_millis(300_000)), false));
    assert_eq!(cluster.why(after).expected_start, Some(Timestamp::from_millis(1_300_000)));
}

#[test]
fn a_shared_forecast_says_the_same_except_for_a_newer_job() {
    let mut cluster = Scenario::with_gpus(&[2, 2]);
    for limit in [600, 300] {
        cluster.run(limited(gpus(2), limit));
    }
    let waiting = [limited(gpus(2), 1000), gpus(1), gpus(2)].map(|job| cluster.submit(job));
    let starts = cluster.scheduler.clone().starts(cluster.now);
    for job in waiting {
        let shared = cluster.scheduler.why_by(cluster.now, job, &starts).unwrap();
        assert!(shared.expected_start.is_some());
        assert_eq!(format!("{shared:?}"), format!("{:?}", cluster.why(job)));
    }
    let newer = cluster.submit(gpus(1));
    let shared = cluster.scheduler.why_by(cluster.now, newer, &starts).unwrap();
    assert_eq!((shared.expected_start, messages(&shared)), (None, messages(&cluster.why(newer))));
}

#[test]
fn a_forecast_follows_predictions_and_comes_true() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.teach_run_time(gpus(1), 100);
    let jobs = [cluster.run(gpus(1)), cluster.submit(gpus(1)), cluster.submit(gpus(1))];
    let why = cluster.why(jobs[2]);
    assert_eq!(
        (why.expected_start, why.is_guess, why.jobs_ahead),
        (Some(cluster.now + Seconds(200)), true, 1)
    );
    for id in &jobs[..2] {
        cluster.start(*id);
        cluster.advance_by(100);
        cluster.finish(*id);
    }
    assert_eq!((cluster.state(jobs[2]), Some(cluster.now)), (Starting, why.expected_start));
}

#[test]
fn a_job_that_no_node_can_hold_has_no_forecast() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.run(gpus(1));
    cluster.submit(gpus(1));
    let id = cluster.try_submit(gpus(2), true).unwrap();
    assert_eq!(cluster.why(id).expected_start, None);
}

#[test]
fn each_change_that_why_suggests_does_start_the_job() {
    let asked = RoleSpec { cpus: Some(Cpus::whole(1)), memory: Some(Bytes::gib(1)), ..tasks(1, 1) };
    let with = |role: RoleSpec| limited(job(role), 60);
    let cases: [(JobSpec, &str, JobSpec); 4] = [
        (job(asked.clone()), "--time 59m", limited(job(asked.clone()), 59 * 60)),
        (
            with(RoleSpec { cpus: Some(Cpus::whole(9)), ..asked.clone() }),
            "--cpus 4",
            with(RoleSpec { cpus: Some(Cpus::whole(4)), ..asked.clone() }),
        ),
        (
            with(RoleSpec { memory: Some(Bytes::gib(99)), ..asked.clone() }),
            "--memory 32GiB",
            with(RoleSpec { memory: Some(Bytes::gib(32)), ..asked.clone() }),
        ),
        (
            with(RoleSpec { gpu_model: Some("t4".into()), ..asked.clone() }),
            "--gpus 1",
            with(asked.clone()),
        ),
    ];
    for (blocked, advice, changed) in cases {
        let mut cluster = Scenario::with_gpus(&[4]);
        cluster.describe("b", inventory_of("b", "Tesla T4", 1));
        cluster.run(limited(gpus(1), 3600));
        cluster.run(limited(gpus(3), 3600));
        cluster.submit(gpus(4));
        let id = cluster.submit(blocked);
        assert_eq!(cluster.why(id).would_start_with, [advice]);
        cluster.cancel(id);
        cluster.run(changed);
    }
}

#[test]
fn why_names_class_priority_to_each_side_of_a_preemption_and_allows_for_grace() {
    let policy =
        "preempt = 'share'\nmin_run = '1m'\n[classes.default]\n[classes.high]\npriority = 1";
    let mut cluster = Scenario::under(policy, &[1]);
    cluster.teach_run_time(gpus(1), 70);
    let low = cluster.run(JobSpec { grace: Seconds(600), ..gpus(1) });
    let high = cluster.by("ann").submit(of_class("high", gpus(1)));
    assert!(messages(&cluster.why(high)).last().unwrap().ends_with("of a lower priority: default"));
    cluster.advance_by(60);
    assert_eq!(cluster.why(high).expected_start, Some(cluster.now + Seconds(600)));
    cluster.obey();
    assert_eq!(
        messages(&cluster.why(low)).last(),
        Some(&"work of a higher class priority goes first: high")
    );
}

#[test]
fn the_holders_of_a_job_over_its_quota_are_those_that_fill_it() {
    let mut cluster = Scenario::under("classes.default = {}\nclasses.small.quota.gpus = 1", &[4]);
    cluster.run(gpus(1));
    cluster.run(of_class("small", gpus(0)));
    let [first, second] = [(); 2].map(|()| cluster.submit(of_class("small", gpus(1))));
    assert_eq!(
        cluster.why(second).holders.iter().map(|holder| holder.job).collect::<Vec<_>>(),
        [first]
    );
}
