//! Replays of the public traces, checked against published results.

use remuda_common::policy::Placement;

use super::{assert_within, metrics, node_count, public_trace};
use crate::{
    Accuracy, Metrics, Nodes, Packing, ReplayOptions, Sizing, read_trace, synth::Workload,
};

#[track_caller]
fn assert_predicts_better_than_the_last_two(result: &Metrics) {
    let Accuracy { jobs, predicted, mean_of_last_two } = result.run_times.unwrap();
    assert!(jobs > result.jobs * 9 / 10);
    assert!(predicted.mean_absolute_s < mean_of_last_two.mean_absolute_s, "{:?}", result.run_times);
    assert!(predicted.typical_factor < mean_of_last_two.typical_factor, "{:?}", result.run_times);
}

#[test]
fn kth_under_easy_gives_the_published_slowdown_and_the_default_beats_it() {
    let Some(log) = public_trace("swf/KTH-SP2.swf.gz") else { return };
    let trace = read_trace(&log, &Sizing::default(), None).unwrap();
    let easy = metrics(&trace, ReplayOptions::easy());
    assert_eq!((easy.jobs, easy.skipped_rows), (28_481, 0));
    assert_within(easy.mean_bounded_slowdown, 92.58, 0.9258);
    let default = metrics(&trace, ReplayOptions::default());
    assert!(
        default.mean_bounded_slowdown <= 60.0 && default.max_wait_s <= 393_000.0,
        "{default:?}"
    );
    assert_predicts_better_than_the_last_two(&default);
}

#[test]
fn venus_under_sjf_gives_the_reference_completion_time() {
    let Some(jobs) = public_trace("helios-venus/venus_sept_jobs.csv.gz") else { return };
    let nodes = public_trace("helios-venus/vc_nodes.csv").map(Nodes::List);
    let result = metrics(
        &read_trace(&jobs, &Sizing { nodes, ..Sizing::default() }, None).unwrap(),
        ReplayOptions::sjf(),
    );
    assert_eq!(result.jobs, 23_859);
    assert_within(result.mean_completion_s, 21_095.0, 210.95);
}

#[test]
fn venus_as_one_pool_hardly_waits() {
    let Some(jobs) = public_trace("helios-venus/venus_sept_jobs.csv.gz") else { return };
    let result =
        metrics(&read_trace(&jobs, &node_count(135), None).unwrap(), ReplayOptions::default());
    assert!(
        result.mean_wait_s <= 150.0 && result.max_wait_s <= 50_000.0,
        "{} {}",
        result.mean_wait_s,
        result.max_wait_s
    );
    assert_predicts_better_than_the_last_two(&result);
}

/// The percentage of GPUs that is allocated at 130% load, or `None` if the trace is missing.
fn alibaba_allocation(placement: Placement) -> Option<f64> {
    let nodes = public_trace("alibaba-gpu-2023/openb_node_list_gpu_node.csv")?;
    let packing =
        Packing::read(&nodes, &public_trace("alibaba-gpu-2023/openb_pod_list_default.csv.gz")?)
            .unwrap();
    Some(packing.run(placement, 10, &|| {}).unwrap().allocated_at_130)
}

#[test]
fn alibaba_under_best_fit_gives_the_published_allocation() {
    let Some(allocation) = alibaba_allocation(Placement::BestFit) else { return };
    assert_within(allocation, 93.08, 0.2);
}

#[test]
fn alibaba_under_fgd_gives_the_published_allocation() {
    let Some(allocation) = alibaba_allocation(Placement::Fgd) else { return };
    assert_within(allocation, 95.39, 0.2);
}

#[test]
fn real_sacct_dumps_are_read_whole() {
    let Some(dump) = public_trace("sacct/xdmod-phillips.log.gz") else { return };
    let result =
        metrics(&read_trace(&dump, &Sizing::default(), None).unwrap(), ReplayOptions::default());
    assert_eq!(
        (result.jobs + result.skipped_rows, result.too_large, result.by_user.len()),
        (4285, 0, 4)
    );
    assert!(result.jobs > 4000);

    let steps =
        read_trace(&public_trace("sacct/slurm2sql-steps.txt").unwrap(), &Sizing::default(), None)
            .unwrap();
    assert_eq!(
        steps.jobs.iter().map(|job| job.parts[0].run_ms).collect::<Vec<_>>(),
        [12_805_000, 17_000]
    );
    assert_eq!(
        steps.skipped.to_string(),
        "3 rows skipped\n  3: it is a step of a job (first on line 3)"
    );
}

#[test]
fn hadoops_own_synth_files_generate_and_replay() {
    let Some(file) = public_trace("sls/syn_stream.json") else { return };
    let stream = Workload::generate(&file, None).unwrap();
    assert_eq!((stream.nodes, stream.racks, stream.jobs.len()), (20, 5, 5));
    for job in &stream.jobs {
        assert_eq!((job.submit_ms, job.tasks.len(), job.total_task_time_ms), (1000, 2, 120_000));
        assert!(job.tasks.iter().all(|task| (task.memory_mb, task.vcores) == (4096, 4)));
    }
    for name in ["sls/syn.json", "sls/syn_generic.json"] {
        let trace = read_trace(&public_trace(name).unwrap(), &Sizing::default(), None).unwrap();
        assert_eq!(
            (metrics(&trace, ReplayOptions::default()).jobs, trace.notes.len()),
            (10, 0),
            "{:?}",
            trace.notes
        );
    }
}
