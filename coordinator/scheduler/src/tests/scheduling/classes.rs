//! Classes, pools, quotas and allotments.

use remuda_common::{
    base::units::{Bytes, Cpus, Seconds},
    job::{
        spec::{JobSpec, RoleSpec},
        state::JobState::{Pending, Running, Starting},
    },
};

use crate::tests::scenario::{Scenario, array, gpus, job, limited, of_class, opportunistic, tasks};

const LAB: &str = include_str!("../../../../../deploy/policies/lab.toml");
const COMPANY: &str = include_str!("../../../../../deploy/policies/company.toml");
const POOLS: &str = "
    pools.fast = { parent = 'default', nodes = 'b', quantum = '15G' }
    pools.apart.nodes = 'c'
    classes.default = {}
    classes.fixed = { policy = 'fixed-share', other_pools = 'apart' }";

fn cpus(count: u64) -> JobSpec {
    job(RoleSpec { cpus: Some(Cpus::whole(count)), ..tasks(1, 0) })
}

fn in_pool(pool: &str, spec: JobSpec) -> JobSpec {
    JobSpec { pool: pool.parse().ok(), ..spec }
}

#[test]
fn fair_share_work_spills_into_sub_pools_and_no_other_work_does() {
    for (class, nodes) in [("default", ["a", "a", "b", ""]), ("fixed", ["a", "a", "", ""])] {
        let mut cluster = Scenario::under(POOLS, &[2, 1, 1]);
        let jobs = [(); 4].map(|()| cluster.submit(of_class(class, gpus(1))));
        assert_eq!(jobs.map(|id| cluster.nodes_of(id)), nodes, "{class}");
    }
}

#[test]
fn a_job_picks_a_pool_that_its_class_permits_and_its_memory_rounds_up() {
    let mut cluster = Scenario::under(POOLS, &[4, 4, 4]);
    let fast = cluster
        .submit(in_pool("fast", job(RoleSpec { memory: Some(Bytes::gib(31)), ..tasks(1, 1) })));
    let apart = cluster.submit(of_class("fixed", in_pool("apart", gpus(1))));
    assert_eq!(
        (
            cluster.nodes_of(fast) + &cluster.nodes_of(apart),
            cluster.view(fast).tasks[0].memory_bytes
        ),
        ("bc".to_owned(), Some(Bytes::gib(45)))
    );
    let refusal = cluster.try_submit(in_pool("apart", gpus(1)), false).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "class default has no pool apart\nhint: it may use: default, fast"
    );
}

#[test]
fn a_job_is_held_to_the_terms_of_its_class() {
    let policy = "
        classes.team = { users = 'ann', default_time = '1h', max_time = '2h', max_grace = '10s', allow_opportunistic = false }
        classes.open = {}
        users.ann.allotment.cpus = 0
        classes.secret.users = 'cy'";
    let mut cluster = Scenario::under(policy, &[4]);
    let spec = cluster.by("ann").submit(JobSpec { grace: Seconds(30), ..gpus(1) });
    let spec = cluster.view(spec).spec.unwrap();
    assert_eq!(
        (spec.class, spec.time_limit, spec.grace),
        ("team".parse().ok(), Some(Seconds(3600)), Seconds(10))
    );
    for (user, spec, said) in [
        (
            "ann",
            of_class("secret", gpus(1)),
            "ann may not use class secret\nhint: ann may use: open, team",
        ),
        ("ann", of_class("teem", gpus(1)), "there is no class teem\nhint: ann may use: open, team"),
        ("bo", gpus(1), "the job needs a `--class`\nhint: bo may use: open"),
        ("ann", limited(gpus(1), 7201), "class team allows a time limit of at most 2h"),
        (
            "ann",
            JobSpec { grace: Seconds(60), ..gpus(1) },
            "class team allows a grace period of at most 10s",
        ),
        (
            "bo",
            of_class("open", JobSpec { grace: Seconds(901), ..gpus(1) }),
            "class open allows a grace period of at most 15m",
        ),
        (
            "bo",
            of_class("open", JobSpec { grace: Seconds(121), ..opportunistic(gpus(1)) }),
            "class open allows opportunistic jobs a grace period of at most 2m",
        ),
        ("ann", opportunistic(gpus(1)), "class team allows no opportunistic jobs"),
        ("ann", JobSpec { no_preempt: true, ..gpus(1) }, "ann has no allotment"),
    ] {
        let error = cluster.by(user).try_submit(spec, false).unwrap_err().to_string();
        assert!(error.starts_with(said), "{error}");
    }
}

#[test]
fn work_over_a_quota_waits_and_says_so() {
    for (quota, said) in [
        ("gpus = 2", "2 GPUs: it wants 1 GPU, beside 2 GPUs held"),
        (
            "gpu_memory = '200G'",
            "200 GiB of GPU memory: it wants 80 GiB of GPU memory, beside 160 GiB of GPU memory held",
        ),
        ("cpus = 8", "8 CPUs: it wants 4 CPUs, beside 8 CPUs held"),
        (
            "memory = '64G'",
            "64 GiB of memory: it wants 32 GiB of memory, beside 64 GiB of memory held",
        ),
    ] {
        let mut cluster = Scenario::under(&format!("classes.default.quota.{quota}"), &[8]);
        let [first, _, third] = ["ann", "bo", "cy"].map(|user| cluster.by(user).submit(gpus(1)));
        assert_eq!(
            cluster.reason(third),
            format!("over the quota of class default, which is {said}")
        );
        cluster.run(opportunistic(gpus(4)));
        cluster.finish(first);
        assert_eq!(cluster.state(third), Starting);
    }
}

#[test]
fn a_range_is_cut_to_its_quota_and_small_jobs_do_not_keep_a_wide_one_from_it() {
    let mut cluster = Scenario::under("classes.default.quota.gpus = 3", &[2; 4]);
    let range =
        cluster.submit(job(RoleSpec { max_replicas: Some(4), one_per_node: true, ..tasks(1, 1) }));
    assert_eq!(cluster.tasks_of(range), 3);
    cluster.finish(range);

    let smalls = [(); 3].map(|()| cluster.by("ann").run(gpus(1)));
    let wide = cluster.by("bo").submit(job(tasks(3, 1)));
    let later = cluster.by("ann").submit(gpus(1));
    cluster.finish(smalls[0]);
    assert_eq!(
        cluster.reason(later),
        format!("the rest of the quota of class default is held for job {wide}")
    );
    for id in smalls.iter() {
        cluster.finish(*id);
    }
    assert_eq!([cluster.state(wide), cluster.state(later)], [Starting, Pending]);
}

#[test]
fn an_allotment_spans_all_work_that_is_never_preempted_unless_overridden() {
    let policy = "
        allotment.gpus = 3
        users.bo.allotment.gpus = 0
        classes.default = {}
        classes.fixed.policy = 'fixed-share'
        classes.small = { policy = 'fixed-share', allotment.gpus = 1 }";
    let mut cluster = Scenario::under(policy, &[8, 8, 8, 8]);
    let kept = JobSpec { no_preempt: true, ..gpus(2) };
    let specs = [
        kept,
        of_class("fixed", gpus(1)),
        of_class("fixed", gpus(1)),
        gpus(4),
        of_class("small", gpus(1)),
        of_class("small", gpus(1)),
    ];
    let [ann, bo] =
        ["ann", "bo"].map(|user| specs.clone().map(|spec| cluster.by(user).submit(spec)));
    assert_eq!(
        ann.map(|id| cluster.state(id)),
        [Starting, Starting, Pending, Starting, Starting, Pending]
    );
    assert_eq!(bo.map(|id| cluster.state(id)), [Starting; 6]);
    assert!(cluster.reason(ann[2]).starts_with("over the allotment of ann, which is 3 GPUs"));
}

#[test]
fn a_users_own_allotment_is_one_total_over_all_classes() {
    let policy = "
        users.ann.allotment.gpus = 2
        classes.default = {}
        classes.small = { policy = 'fixed-share', allotment = { gpus = 1, cpus = 12 } }";
    let mut cluster = Scenario::under(policy, &[8]);
    cluster.by("ann").run(of_class("small", gpus(2)));
    let kept = cluster.submit(JobSpec { no_preempt: true, ..gpus(1) });
    assert!(cluster.reason(kept).starts_with("over the allotment of ann, which is 2 GPUs"));
    let wide = cluster.submit(of_class("small", cpus(5)));
    assert!(
        cluster
            .reason(wide)
            .starts_with("over the allotment of ann in class small, which is 12 CPUs")
    );
}

#[test]
fn in_the_shipped_policies_work_without_gpus_is_held_to_an_allotment_too() {
    for (policy, spec, max) in [
        (LAB, of_class("interactive", cpus(8)), 1),
        (COMPANY, of_class("research", JobSpec { no_preempt: true, ..cpus(8) }), 8),
    ] {
        let mut cluster = Scenario::under(policy, &[8; 4]);
        for _ in 0..max {
            cluster.run(spec.clone());
        }
        let over = cluster.submit(spec);
        assert!(cluster.reason(over).starts_with("over the allotment of user"));
        assert!(cluster.apply(policy).unwrap().notes.iter().all(|note| !note.contains("booked")));
    }
}

#[test]
fn an_entitlement_ends_at_a_proportional_allotment() {
    let mut cluster = Scenario::under(LAB, &[8]);
    let id = cluster.submit(of_class("interactive", cpus(32)));
    assert_eq!(cluster.why(id).user_share.unwrap().entitled_cpus, Cpus::whole(8));
}

#[test]
fn room_that_is_kept_has_the_cpus_that_its_gpus_need() {
    let mut cluster = Scenario::under(LAB, &[10]);
    let hogs = [(); 10].map(|()| cluster.submit(cpus(4)));
    assert!(cluster.reason(hogs[9]).contains("keeps room for class interactive"));
    cluster.by("bo").run(of_class("interactive", gpus(1)));
}

#[test]
fn a_reserve_class_takes_whole_idle_nodes_and_is_charged_for_them() {
    let mut cluster = Scenario::under(
        "classes.default = {}\nclasses.whole = { policy = 'reserve', quota.gpus = 8 }",
        &[8, 4, 4],
    );
    cluster.run(gpus(1));
    let [first, second] = [(); 2].map(|()| cluster.submit(of_class("whole", gpus(1))));
    let task = &cluster.view(first).tasks[0];
    assert_eq!(
        (cluster.nodes_of(first), task.gpus.len(), task.cpus),
        ("c".to_owned(), 4, Some(Cpus::whole(16)))
    );
    assert!(
        cluster.reason(second).contains("it wants 8 GPUs, beside 4 GPUs held"),
        "{}",
        cluster.reason(second)
    );
}

#[test]
fn the_lab_policy_keeps_room_for_interactive_work() {
    let mut cluster = Scenario::under(LAB, &[8, 8, 4]);
    let sweep = cluster.by("ann").submit(array("0-99", gpus(1)));
    cluster.run_for(100);
    assert_eq!(cluster.tasks_of(sweep), 18);
    assert!(cluster.reason(sweep).contains("keeps room for class interactive"));
    cluster.by("bo").run(of_class("interactive", gpus(1)));
}

#[test]
fn a_cancel_in_any_state_leaves_no_quota_in_use() {
    let policy = "min_run = 0\nclasses.default.quota.gpus = 9\nclasses.high = { priority = 1, quota.gpus = 9 }";
    let mut cluster = Scenario::under(policy, &[4]);
    let mut jobs = vec![
        cluster.run(gpus(2)),
        cluster.submit(gpus(1)),
        cluster.submit(array("0-9", gpus(1))),
        cluster.submit(gpus(4)),
    ];
    jobs.push(cluster.submit(of_class("high", gpus(2))));
    assert!(!cluster.stopping().is_empty() && cluster.reason(jobs[4]).contains("to stop"));
    for id in jobs.iter().rev() {
        cluster.cancel(*id);
    }
    cluster.obey();
    assert!(cluster.scheduler.has_no_charges());
    assert!(cluster.scheduler.totals().classes.values().all(|share| *share == Default::default()));
    cluster.run(gpus(4));
}

#[test]
fn a_change_of_policy_says_what_it_does_and_loses_no_job() {
    let mut cluster = Scenario::under("[classes.low]\n[classes.high]", &[1, 1]);
    let low = [(); 2].map(|()| cluster.run(of_class("low", gpus(1))));
    let high = cluster.submit(of_class("high", gpus(1)));
    let before = cluster.scheduler.state().policy().clone();
    for (policy, said) in [
        ("[classes.high]", "class low cannot be removed: it has jobs 1, 2"),
        (
            "[classes.low]\n[classes.high]\n[pools.x]\nnodes = 'a*'\n[pools.y]\nnodes = '*a'",
            "line 6: pools.y.nodes: a is in two pools, x and y",
        ),
    ] {
        assert_eq!(cluster.apply(policy).unwrap_err().message, said);
        assert_eq!(*cluster.scheduler.state().policy(), before);
    }
    let effect = cluster.apply("min_run = 0\n[classes.low]\n[classes.high]\npriority = 1").unwrap();
    assert_eq!((effect.start, effect.preempt.len(), effect.changes.len()), (vec![high], 1, 2));

    cluster.set("paused", "yes");
    cluster.obey();
    cluster.restart();
    cluster.run_for(10);
    assert_eq!(cluster.reason(high), "the scheduler is paused");
    cluster.set("paused", "no");
    cluster.obey();
    assert_eq!(
        (cluster.state(high), low.iter().filter(|id| cluster.state(**id) == Pending).count()),
        (Running, 1)
    );
}
