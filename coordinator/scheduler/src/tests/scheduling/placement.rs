//! Which node and which GPUs a task gets.

use remuda_common::{
    base::units::{Bytes, Cpus, Gpus},
    job::{
        ending::Exit,
        spec::RoleSpec,
        state::JobState::{Pending, Starting},
    },
    protocol::telemetry::{GpuReading, HostUsage},
};

use crate::tests::scenario::{Scenario, gpus, inventory_of, job, name, tasks};
use crate::{Input, Load};

#[test]
fn unstated_cpus_and_memory_are_a_fair_part_of_the_node() {
    for (gpus, cpus, expected) in
        [(1, None, (4, 32)), (3, None, (12, 96)), (0, None, (1, 8)), (0, Some(2), (2, 16))]
    {
        let mut cluster = Scenario::with_gpus(&[4]);
        let cpus = cpus.map(Cpus::whole);
        let id = cluster.submit(job(RoleSpec { cpus, ..tasks(1, gpus) }));
        let task = &cluster.view(id).tasks[0];
        assert_eq!(task.cpus, Some(Cpus::whole(expected.0)));
        assert_eq!(task.memory_bytes, Some(Bytes::gib(expected.1)));
    }
}

#[test]
fn staggered_jobs_never_share_a_gpu() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let first = cluster.submit(gpus(2));
    cluster.advance_by(7);
    let second = cluster.submit(gpus(2));
    let wide = cluster.submit(gpus(4));
    assert_eq!([cluster.held(first), cluster.held(second)], [["a-0", "a-1"], ["a-2", "a-3"]]);

    cluster.exit(first, Exit::SUCCESS);
    assert!(cluster.reason(wide).starts_with("waiting for room: a has 2 GPUs free, of 4 wanted"));
    cluster.exit(second, Exit::SUCCESS);
    assert_eq!(cluster.held(wide).len(), 4);
}

fn share(thousandths: u64) -> RoleSpec {
    RoleSpec { gpus: Gpus(thousandths), ..RoleSpec::default() }
}

#[test]
fn fractions_share_one_gpu_and_never_span_two() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let jobs = [600, 600, 400, 500].map(|part| cluster.submit(job(share(part))));
    assert_eq!(jobs.map(|id| cluster.held(id).concat()), ["a-0", "a-1", "a-0", ""]);
    assert!(cluster.reason(jobs[3]).contains("a has at most 0.4 of a GPU free, of 0.5 wanted"));
    assert_eq!(cluster.view(jobs[0]).tasks[0].cpus, Some(Cpus(2400)), "its part of the node");
    assert_eq!(cluster.scheduler.gpus()[0].jobs, [jobs[0], jobs[2]]);
}

#[test]
fn gpu_memory_is_a_share_of_whichever_gpu_it_lands_on() {
    let mut cluster = Scenario::with_gpus(&[]);
    let mut mixed = inventory_of("a", "NVIDIA A100", 2);
    mixed.gpus[0].memory = Some(Bytes::gib(16));
    cluster.describe("a", mixed);
    let of = |gib, gpus| job(RoleSpec { gpu_memory: Some(Bytes::gib(gib)), ..tasks(1, gpus) });
    let refusal = cluster.try_submit(of(81, 0), false).unwrap_err().to_string();
    assert!(
        refusal.contains("at most 80 GiB, of 81 GiB wanted")
            && refusal.contains("`--gpu-memory 80GiB`")
    );

    let whole = cluster.submit(of(20, 1));
    let part = cluster.submit(of(10, 0));
    cluster.finish(whole);
    let large_part = cluster.submit(of(20, 0));
    let got = [whole, part, large_part]
        .map(|id| (cluster.held(id).concat(), cluster.view(id).tasks[0].gpu_share.unwrap().0));
    assert_eq!(
        got,
        [("a-1", 1000), ("a-0", 625), ("a-1", 250)].map(|(gpu, share)| (gpu.to_owned(), share))
    );
}

#[test]
fn the_named_placements_differ() {
    for (placement, second) in [("best-fit", "a"), ("fgd", "a"), ("spread", "b")] {
        let mut cluster = Scenario::under(&format!("placement = '{placement}'"), &[4, 4]);
        let [_, id] = [(); 2].map(|()| cluster.submit(gpus(1)));
        assert_eq!(cluster.nodes_of(id), second, "{placement:?}");
    }
}

#[test]
fn a_model_that_others_insist_on_is_left_for_them() {
    let mut cluster = Scenario::with_gpus(&[8]);
    cluster.describe("b", inventory_of("b", "Tesla T4", 2));
    let before = cluster.submit(gpus(1));
    assert_eq!(cluster.nodes_of(before), "b", "the tighter fit, while nobody has asked for a T4");
    cluster.finish(before);
    cluster.submit(job(RoleSpec { gpu_model: Some("t4".into()), ..tasks(1, 1) }));
    let after = cluster.submit(gpus(1));
    assert_eq!(cluster.nodes_of(after), "a");
}

#[test]
fn a_task_does_not_take_the_cpus_that_idle_gpus_will_need() {
    let mut cluster = Scenario::with_gpus(&[2]);
    cluster.describe(
        "b",
        remuda_common::node::inventory::Inventory {
            cpus: Cpus::whole(64),
            ..inventory_of("b", "NVIDIA A100", 4)
        },
    );
    for _ in 0..3 {
        cluster.teach_run_time(gpus(1), 1);
    }
    let hungry = cluster.submit(job(RoleSpec { cpus: Some(Cpus::whole(8)), ..tasks(1, 1) }));
    assert_eq!(cluster.nodes_of(hungry), "b");
}

#[test]
fn small_jobs_pack_and_cpu_work_avoids_idle_gpus() {
    let mut cluster = Scenario::with_gpus(&[4, 4, 0]);
    let jobs = [0, 1, 1, 4].map(|count| cluster.submit(gpus(count)));
    assert_eq!(jobs.map(|id| cluster.nodes_of(id)), ["c", "a", "a", "b"]);
}

#[test]
fn load_from_outside_steers_work_away() {
    let mut cluster = Scenario::with_gpus(&[2, 2]);
    let host = HostUsage { cpu_percent: Some(90), ..HostUsage::default() };
    cluster.input(Input::Load { node: name("a"), load: Load { host, ..Load::default() } });
    let first = GpuReading::unmeasured(inventory_of("b", "NVIDIA A100", 1).gpus.remove(0));
    let busy = GpuReading { memory_used_bytes: Some(Bytes::gib(40)), ..first };
    let load = Load { gpus: vec![busy], ..Load::default() };
    cluster.input(Input::Load { node: name("b"), load });

    let id = cluster.submit(gpus(1));
    assert_eq!(cluster.held(id), ["b-1"]);
    assert_eq!(
        cluster
            .scheduler
            .nodes()
            .iter()
            .map(|node| node.score_parts.to_string())
            .collect::<Vec<_>>(),
        ["-3.6 (load -3.6)", "-0.2 (starts -0.2)"]
    );
}

#[test]
fn a_model_picks_its_gpus_on_a_mixed_node() {
    let mut cluster = Scenario::with_gpus(&[]);
    let mut mixed = inventory_of("a", "NVIDIA A100", 3);
    mixed.gpus[2].model = Some("Tesla T4".into());
    cluster.describe("a", mixed);
    let t4 = || {
        job(RoleSpec { gpus: Gpus::whole(1), gpu_model: Some("t4".into()), ..RoleSpec::default() })
    };
    let [first, second] = [t4(), t4()].map(|spec| cluster.submit(spec));
    assert_eq!(cluster.held(first), ["a-2"]);
    assert_eq!(cluster.state(second), Pending);
}

#[test]
fn an_impossible_shape_is_refused_with_the_nearest_that_fits() {
    let one = RoleSpec { gpus: Gpus::whole(1), ..RoleSpec::default() };
    for (role, cause, nearest) in [
        (
            RoleSpec { gpus: Gpus::whole(12), ..one.clone() },
            "b has 8 GPUs, of 12 wanted",
            "`--gpus 8`",
        ),
        (
            RoleSpec { gpu_model: Some("h100".into()), ..one.clone() },
            "has no h100 GPU (the cluster has NVIDIA A100)",
            "`--gpus 1`",
        ),
        (
            RoleSpec { memory: Some(Bytes::gib(999)), ..one.clone() },
            "b has 256 GiB of memory, of 999 GiB wanted",
            "`--gpus 1 --memory 256GiB`",
        ),
        (
            RoleSpec { cpus: Some(Cpus::whole(64)), ..one.clone() },
            "b has 32 CPUs, of 64 wanted",
            "`--gpus 1 --cpus 32`",
        ),
    ] {
        let error = Scenario::with_gpus(&[4, 8]).try_submit(job(role), false).unwrap_err();
        assert!(error.message.ends_with(cause), "{error}");
        assert!(error.hint.as_ref().unwrap().contains(nearest), "{error}");
    }
}

#[test]
fn a_job_that_waits_for_nodes_blocks_nobody_and_starts_when_one_joins() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let wide = cluster.try_submit(gpus(8), true).unwrap();
    let small = cluster.submit(gpus(1));
    assert_eq!([cluster.state(wide), cluster.state(small)], [Pending, Starting]);
    cluster.describe("b", inventory_of("b", "NVIDIA H100", 8));
    assert_eq!(cluster.nodes_of(wide), "b");
}

#[test]
fn a_failed_probe_stops_placements_and_forgets_no_gpu() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let running = cluster.submit(gpus(1));
    let mut broken = inventory_of("a", "NVIDIA A100", 2);
    broken.gpus = Vec::new();
    broken.gpu_fault = Some("versions differ".into());
    cluster.describe("a", broken);

    let waiting = cluster.submit(gpus(1));
    assert!(
        cluster
            .reason(waiting)
            .ends_with("has 0 GPUs working, of 1 wanted: NVML no longer lists it: versions differ")
    );
    assert_eq!(cluster.state(running), Starting);
    let written = cluster.journal.len();
    cluster.advance_by(30);
    assert_eq!(cluster.journal.len(), written, "steady heartbeats write nothing");

    cluster.describe("a", inventory_of("a", "NVIDIA A100", 2));
    assert_eq!(cluster.held(waiting), ["a-1"]);
}

#[test]
fn a_long_queue_starts_over_several_passes() {
    let mut cluster = Scenario::with_gpus(&[]);
    let tiny = job(RoleSpec { cpus: Some(Cpus(10)), ..RoleSpec::default() });
    for _ in 0..300 {
        cluster.try_submit(tiny.clone(), true).unwrap();
    }
    cluster.describe("a", inventory_of("a", "none", 0));
    assert_eq!(cluster.scheduler.totals().jobs[&Starting], 300);
}

#[test]
fn a_mig_slice_goes_to_who_names_its_profile_and_to_others_only_for_want_of_a_card() {
    let mut inventory = inventory_of("a", "NVIDIA H100 80GB", 3);
    for slice in &mut inventory.gpus[..2] {
        slice.model = Some("NVIDIA H100 80GB MIG 1g.10gb".into());
        slice.slice_of = "card".parse().ok();
    }
    let mut cluster = Scenario::with_gpus(&[]);
    cluster.describe("a", inventory);
    let held = [None, Some("h100"), Some("1g.10gb"), None].map(|model| {
        let id = cluster.submit(job(RoleSpec { gpu_model: model.map(Into::into), ..tasks(1, 1) }));
        if cluster.state(id) == Pending {
            cluster.cancel(id);
        }
        cluster.held(id).concat()
    });
    assert_eq!(held, ["a-2", "", "a-0", "a-1"]);
}

#[test]
fn stated_scratch_is_placed_by_and_unstated_scratch_waits_for_nothing() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let mut inventory = inventory_of("a", "NVIDIA A100", 4);
    inventory.scratch = Bytes::gib(300);
    cluster.describe("a", inventory);
    let asking = |gib| job(RoleSpec { scratch: Some(Bytes::gib(gib)), ..tasks(1, 1) });
    let refusal = cluster.try_submit(asking(400), false).unwrap_err().to_string();
    assert!(refusal.contains("has 300 GiB of scratch space, of 400 GiB wanted"), "{refusal}");

    let first = cluster.run(asking(300));
    let unstated = cluster.submit(gpus(1));
    let second = cluster.submit(asking(200));
    cluster.restart();
    cluster.advance_by(1);
    assert_eq!([cluster.state(unstated), cluster.state(second)], [Starting, Pending]);
    let reason = cluster.reason(second);
    assert!(reason.contains("of scratch space free, of 200 GiB wanted"), "{reason}");
    cluster.exit(first, Exit::SUCCESS);
    assert_eq!(cluster.state(second), Starting);
}
