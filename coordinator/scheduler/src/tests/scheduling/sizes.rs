//! The sizes of tasks: defaults that shrink for the sake of idle GPUs, and exact shares of a GPU.

use remuda_common::{
    base::{
        ids::JobId,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        ending::Exit,
        spec::{JobSpec, RoleSpec},
        state::JobState::{Failed, Pending, Starting},
    },
};

use crate::tests::scenario::{
    Scenario, array, gang, gpus, inventory_of, job, limited, name, opportunistic, tasks,
};

/// The CPUs and the GiB of memory of each of a job's tasks.
fn sizes(cluster: &Scenario, id: JobId) -> Vec<(f64, u64)> {
    let grants = cluster.live().into_iter().filter(|attempt| attempt.id.job == id);
    grants.map(|attempt| (attempt.grant.cpus.count(), attempt.grant.memory.0 >> 30)).collect()
}

fn stated(cpus: u64, gib: u64, gpus: u64) -> JobSpec {
    job(RoleSpec { cpus: Some(Cpus::whole(cpus)), memory: Some(Bytes::gib(gib)), ..tasks(1, gpus) })
}

#[test]
fn tasks_with_gpus_share_out_what_a_cpu_job_has_left() {
    let fraction = RoleSpec { gpus: Gpus(500), ..tasks(8, 0) };
    for (role, expected) in [
        (tasks(1, 4), vec![(15.0, 120)]),
        (tasks(4, 1), vec![(3.0, 30), (4.0, 30), (4.0, 30), (4.0, 30)]),
        (fraction, [vec![(1.0, 15)], vec![(2.0, 15); 7]].concat()),
    ] {
        let mut cluster = Scenario::with_gpus(&[4]);
        cluster.run(gpus(0));
        let id = cluster.submit(job(role));
        assert_eq!(sizes(&cluster, id), expected);
    }
}

#[test]
fn a_task_prefers_a_node_that_has_its_usual_size_and_waits_only_for_the_least_it_can_use() {
    let mut cluster = Scenario::with_gpus(&[4, 4]);
    cluster.run(stated(15, 8, 0));
    let [first, second] = [(); 2].map(|()| cluster.submit(gpus(4)));
    assert_eq!([sizes(&cluster, first), sizes(&cluster, second)], [[(16.0, 128)], [(1.0, 120)]]);

    cluster.finish(second);
    let exact = cluster.submit(stated(2, 8, 4));
    assert!(cluster.reason(exact).contains("a has 1 CPU free, of 2 wanted"));
    cluster.cancel(exact);
    cluster.run(stated(1, 8, 0));
    let starved = cluster.submit(gpus(4));
    assert!(cluster.reason(starved).contains("a has 0 CPUs free, of 1 wanted"));
}

#[test]
fn the_defaults_of_cpu_jobs_leave_a_quarter_for_idle_gpus_and_stated_cpus_do_not() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let flood = cluster.submit(array("0-99", gpus(0)));
    assert_eq!(cluster.tasks_of(flood), 12);
    assert!(cluster.reason(flood).contains("keeps 4 CPUs and 32 GiB of memory for its idle GPUs"));
    let on_gpus = cluster.submit(gpus(2));
    assert_eq!(sizes(&cluster, on_gpus), [(2.0, 16)]);
    // What this job leaves of what was kept for its GPUs goes to the array at once.
    cluster.submit(stated(1, 8, 2));
    assert_eq!(cluster.tasks_of(flood), 13);

    let mut cluster = Scenario::with_gpus(&[4]);
    let all = cluster.submit(job(RoleSpec { cpus: Some(Cpus::whole(1)), ..tasks(16, 0) }));
    assert_eq!(sizes(&cluster, all), [(1.0, 8); 16]);
}

#[test]
fn a_cpu_job_that_waits_holds_no_idle_gpu_and_is_still_served_next() {
    for time_limit in [None, Some(Seconds(600))] {
        let mut cluster = Scenario::with_gpus(&[4]);
        let running = [(); 12].map(|()| cluster.by("ann").run(JobSpec { time_limit, ..gpus(0) }));
        let waiting = cluster.by("bo").submit(gpus(0));
        assert_eq!(cluster.scheduler.reservations().len(), 1);
        let on_gpus = cluster.by("di").submit(gpus(2));
        assert_eq!(sizes(&cluster, on_gpus), [(2.0, 16)]);

        cluster.finish(running[0]);
        assert_eq!(sizes(&cluster, waiting), [(1.0, 8)]);
    }
}

#[test]
fn a_role_with_all_of_a_nodes_gpus_leaves_room_for_its_gangs_other_roles() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let id = cluster.submit(gang(&[tasks(1, 4), tasks(1, 0)]));
    assert_eq!(sizes(&cluster, id), [(15.0, 120), (1.0, 8)]);
}

#[test]
fn preemption_and_reservations_do_not_wait_for_a_cpu_job() {
    let mut cluster = Scenario::with_gpus(&[4]);
    cluster.run(opportunistic(gpus(0)));
    let victim = cluster.run(opportunistic(gpus(2)));
    let wide = cluster.submit(gpus(4));
    assert_eq!(cluster.stopping(), [victim]);
    cluster.obey();
    assert_eq!(sizes(&cluster, wide), [(15.0, 120)]);

    let mut cluster = Scenario::with_gpus(&[4]);
    cluster.run(gpus(0));
    cluster.by("bo").run(limited(gpus(2), 600));
    let wide = cluster.by("cy").submit(gpus(4));
    let start = cluster.why(wide).expected_start.unwrap();
    assert!(start.since(cluster.now).as_secs() <= 600);
}

#[test]
fn a_default_size_shrinks_to_fit_a_quota() {
    let mut cluster = Scenario::under("classes.default.quota.cpus = 10", &[4]);
    cluster.run(gpus(0));
    let id = cluster.submit(gpus(4));
    assert_eq!(sizes(&cluster, id), [(9.0, 120)]);
}

#[test]
fn a_task_that_runs_out_of_a_shrunken_default_starts_again_with_its_usual_memory() {
    let out_of_memory = Exit::OutOfMemory { code: 137 };
    let mut cluster = Scenario::with_gpus(&[4]);
    let neighbour = cluster.run(stated(1, 100, 0));
    let id = cluster.run(gpus(4));
    assert_eq!(sizes(&cluster, id), [(15.0, 28)]);
    cluster.exit(id, out_of_memory.clone());
    assert_eq!(cluster.state(id), Pending);

    cluster.finish(neighbour);
    cluster.obey();
    assert_eq!(sizes(&cluster, id), [(16.0, 128)]);
    cluster.exit(id, out_of_memory);
    assert_eq!(cluster.state(id), Failed);
}

#[test]
fn requests_for_gpu_memory_fit_exactly_when_their_bytes_do() {
    let card = Bytes::mib(81_559);
    let of = |bytes| job(RoleSpec { gpu_memory: Some(bytes), ..RoleSpec::default() });
    for count in [3, 7, 19] {
        let exact = card.share(1, count);
        for (each, expected) in [(exact, count), (exact + Bytes(1), count - 1)] {
            let mut inventory = inventory_of("a", "NVIDIA H100", 1);
            inventory.gpus[0].memory = Some(card);
            let mut cluster = Scenario::with_gpus(&[]);
            cluster.describe("a", inventory);
            let id = cluster.submit(array("0-99", of(each)));
            cluster.restart();
            assert_eq!(cluster.tasks_of(id) as u64, expected);
            let assignments = cluster.scheduler.assignments(&name("a"));
            assert!(assignments.iter().all(|task| task.gpu_memory_limit == Some(each)));
        }
    }

    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.submit(job(RoleSpec { gpus: Gpus(250), ..RoleSpec::default() }));
    let jobs = [1, 59, 1].map(|gib| cluster.submit(of(Bytes::gib(gib))));
    assert_eq!(jobs.map(|id| cluster.state(id)), [Starting, Starting, Pending]);
}

#[test]
fn a_job_whose_shape_changes_reserves_again_for_its_new_shape() {
    let mut cluster = Scenario::with_gpus(&[4, 0]);
    cluster.by("ann").run(gpus(1));
    let first = cluster.by("bo").submit(gpus(4));
    // This job keeps the old shape class in use.
    cluster.by("cy").submit(gpus(4));
    let before = cluster.scheduler.reservations()[0].entry;
    assert_eq!(before.job(), first);

    let mut inventory = inventory_of("b", "NVIDIA A100", 0);
    inventory.failed_homes.insert("bo".parse().unwrap(), "it hangs".to_owned());
    cluster.describe("b", inventory);
    let after = cluster.scheduler.reservations()[0].entry;
    assert_eq!(after.job(), first);
    assert_ne!(after.shape_class, before.shape_class);
}
