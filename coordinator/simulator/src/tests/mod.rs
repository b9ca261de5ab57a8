mod digests;
mod fuzz;

use std::{fs::File, io::Write, path::Path};

use flate2::{Compression, write::GzEncoder};
use remuda_common::{
    base::{
        error::UserError,
        units::{Gpus, Seconds},
    },
    policy::{Placement, Policy},
};

use crate::{
    Accuracy, FaultInjection, Metrics, Nodes, Packing, ReplayOptions, Sizing, Source, Trace,
    read_trace, replay, traces::synth::Workload,
};

/// The public traces are not part of the project.
/// docs/reference/simulator.md says where to get them.
pub(crate) fn public(name: &str) -> Option<Source> {
    let usual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    let path = std::env::var_os("REMUDA_TRACES").map_or(usual, Into::into).join(name);
    if !path.exists() && std::env::var_os("CI").is_none() {
        // Straight to stderr, which the test runner does not hide.
        writeln!(std::io::stderr(), "SKIPPED: there is no {}", path.display()).unwrap();
        return None;
    }
    Some(Source::read(name, File::open(path).unwrap()).unwrap())
}

fn source(text: impl AsRef<[u8]>) -> Source {
    Source::read("trace", text.as_ref()).unwrap()
}

pub(crate) fn on(nodes: u32) -> Sizing {
    Sizing { nodes: Some(Nodes::Count(nodes)), ..Sizing::default() }
}

fn read(text: impl AsRef<[u8]>, sizing: &Sizing) -> Result<Trace, UserError> {
    read_trace(&source(text), sizing, None)
}

fn metrics(trace: &Trace, trial: ReplayOptions) -> Metrics {
    replay(trace, &trial, &|| {}).unwrap().metrics(trace)
}

#[track_caller]
fn assert_within(got: f64, expected: f64, room: f64) {
    assert!((got - expected).abs() <= room, "{got} is not within {room} of {expected}");
}

#[track_caller]
fn assert_predicts_better_than_the_last_two(got: &Metrics) {
    let Accuracy { jobs, predicted, mean_of_last_two } = got.run_times.unwrap();
    assert!(jobs > got.jobs * 9 / 10);
    assert!(predicted.mean_absolute_s < mean_of_last_two.mean_absolute_s, "{:?}", got.run_times);
    assert!(predicted.typical_factor < mean_of_last_two.typical_factor, "{:?}", got.run_times);
}

#[test]
fn a_run_time_is_judged_by_what_had_finished_before_its_submission() {
    let rows = "user,gpu_num,submit_time,duration\na,1,0,100\na,1,50,300\na,1,200,400\na,1,500,200";
    let got = metrics(&read(rows, &on(1)).unwrap(), ReplayOptions::default()).run_times.unwrap();
    // The third is taken for 100 s, and the fourth for 200 s.
    assert_eq!((got.jobs, got.mean_of_last_two.mean_absolute_s), (2, 150.0));
    assert_within(got.mean_of_last_two.typical_factor, 2.0, 1e-9);
}

#[test]
fn scores_spare_most_failed_starts_take_repaired_nodes_back_and_blame_no_node_for_a_job() {
    let mut failed_starts = [0; 2];
    for seed in 1..=4 {
        let drill = FaultInjection {
            nodes: 100,
            faulty_percent: 5,
            failing_percent: 50,
            load_percent: 85,
            mean_run: Seconds::minutes(30),
            repair_after: Seconds::days(1),
            seed,
        };
        let [with, without] = ["", "scores.learn = false"]
            .map(|policy| drill.run(&Policy::read(policy).unwrap().0).unwrap());
        assert!(
            with.back_in_full_use_s.is_some_and(|after| after <= Seconds::minutes(60)),
            "{with:?}"
        );
        assert!(
            with.jobs_that_exited_1 > 1000 && with.lowest_score_of_a_sound_node.0 == 0,
            "{with:?}"
        );
        failed_starts =
            [failed_starts[0] + with.failed_starts, failed_starts[1] + without.failed_starts];
    }
    assert!(failed_starts[0] * 5 <= failed_starts[1], "{failed_starts:?}");
}

#[test]
fn kth_under_easy_gives_the_published_slowdown_and_the_default_beats_it() {
    let Some(log) = public("swf/KTH-SP2.swf.gz") else { return };
    let trace = read_trace(&log, &Sizing::default(), None).unwrap();
    let easy = metrics(&trace, ReplayOptions::easy());
    assert_eq!((easy.jobs, easy.skipped_rows), (28_481, 0));
    assert_within(easy.mean_bounded_slowdown, 92.58, 0.9258);
    let own = metrics(&trace, ReplayOptions::default());
    assert!(own.mean_bounded_slowdown <= 60.0 && own.max_wait_s <= 393_000.0, "{own:?}");
    assert_predicts_better_than_the_last_two(&own);
}

#[test]
fn venus_under_sjf_gives_the_reference_completion_time() {
    let Some(jobs) = public("helios-venus/venus_sept_jobs.csv.gz") else { return };
    let nodes = public("helios-venus/vc_nodes.csv").map(Nodes::List);
    let got = metrics(
        &read_trace(&jobs, &Sizing { nodes, ..Sizing::default() }, None).unwrap(),
        ReplayOptions::sjf(),
    );
    assert_eq!(got.jobs, 23_859);
    assert_within(got.mean_completion_s, 21_095.0, 210.95);
}

#[test]
fn venus_as_one_pool_hardly_waits() {
    let Some(jobs) = public("helios-venus/venus_sept_jobs.csv.gz") else { return };
    let got = metrics(&read_trace(&jobs, &on(135), None).unwrap(), ReplayOptions::default());
    assert!(
        got.mean_wait_s <= 150.0 && got.max_wait_s <= 50_000.0,
        "{} {}",
        got.mean_wait_s,
        got.max_wait_s
    );
    assert_predicts_better_than_the_last_two(&got);
}

#[test]
fn a_policy_makes_classes_of_queues_and_preemption_loses_what_was_not_saved() {
    let trace =
        read("user,vc,gpu_num,submit_time,duration\nann,low,8,0,7200\nbo,HIGH,8,5400,600", &on(1))
            .unwrap();
    let policy = Policy::read("[classes.low]\n[classes.high]\npriority = 1").unwrap().0;
    for (checkpoint_every, lost, ann_ends) in
        [(None, 12.0, 13_200.0), (Some(Seconds(3600)), 4.0, 9600.0)]
    {
        let got = metrics(&trace, ReplayOptions { checkpoint_every, ..policy.clone().into() });
        assert_eq!((got.preemptions, got.gpu_hours_lost, got.max_wait_s), (1, lost, 600.0));
        assert_eq!(got.mean_completion_s, (ann_ends + 600.0) / 2.0);
    }
}

#[test]
fn a_paused_policy_is_refused_by_name() {
    let trace = read("gpu_num,submit_time,duration\n1,0,60", &on(1)).unwrap();
    let paused = Policy { paused: true, ..Policy::default() };
    let refusal = replay(&trace, &paused.into(), &|| {}).err().unwrap();
    assert!(refusal.message.contains("`paused = true`"), "{refusal}");
}

fn alibaba(placement: Placement) -> Option<f64> {
    let nodes = public("alibaba-gpu-2023/openb_node_list_gpu_node.csv")?;
    let packing =
        Packing::read(&nodes, &public("alibaba-gpu-2023/openb_pod_list_default.csv.gz")?).unwrap();
    Some(packing.run(placement, 10, &|| {}).unwrap().allocated_at_130)
}

#[test]
fn alibaba_under_best_fit_gives_the_published_allocation() {
    alibaba(Placement::BestFit).inspect(|got| assert_within(*got, 93.08, 0.2));
}

#[test]
fn alibaba_under_fgd_gives_the_published_allocation() {
    alibaba(Placement::Fgd).inspect(|got| assert_within(*got, 95.39, 0.2));
}

#[test]
fn real_sacct_dumps_are_read_whole() {
    let Some(dump) = public("sacct/xdmod-phillips.log.gz") else { return };
    let got =
        metrics(&read_trace(&dump, &Sizing::default(), None).unwrap(), ReplayOptions::default());
    assert_eq!((got.jobs + got.skipped_rows, got.too_large, got.by_user.len()), (4285, 0, 4));
    assert!(got.jobs > 4000);

    let steps = read_trace(&public("sacct/slurm2sql-steps.txt").unwrap(), &Sizing::default(), None)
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
    let Some(file) = public("sls/syn_stream.json") else { return };
    let stream = Workload::generate(&file, None).unwrap();
    assert_eq!((stream.nodes, stream.racks, stream.jobs.len()), (20, 5, 5));
    for job in &stream.jobs {
        assert_eq!((job.submit_ms, job.tasks.len(), job.total_task_time_ms), (1000, 2, 120_000));
        assert!(job.tasks.iter().all(|task| (task.memory_mb, task.vcores) == (4096, 4)));
    }
    for name in ["sls/syn.json", "sls/syn_generic.json"] {
        let trace = read_trace(&public(name).unwrap(), &Sizing::default(), None).unwrap();
        assert_eq!(
            (metrics(&trace, ReplayOptions::default()).jobs, trace.notes.len()),
            (10, 0),
            "{:?}",
            trace.notes
        );
    }
}

const JOBS: &str = "\
job_id,user,vc,gpu_num,submit_time,duration
1,ann,a,8,2020-09-13 00:00:00,1000
2,bo,a,12,2020-09-13 00:01:40,100
3,bo,b,1,2020-09-13 13:00:00,2500.5
";

#[test]
fn a_small_trace_gives_the_figures_worked_out_by_hand() {
    let got = metrics(&read(JOBS, &on(2)).unwrap(), ReplayOptions::fifo());
    assert_eq!((got.jobs, got.mean_wait_s, got.max_wait_s), (3, 300.0, 900.0));
    assert_eq!((got.mean_completion_s, got.mean_bounded_slowdown), (4500.5 / 3.0, 4.0));
    assert_within(got.utilization, (8000.0 + 1200.0 + 2500.5) / (16.0 * 49_300.5), 1e-9);
    assert_eq!((got.by_user["bo"].mean_wait_s, got.by_queue["b"].jobs), (450.0, 1));
}

#[test]
fn a_trace_saved_by_a_spreadsheet_is_the_same_trace() {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(JOBS.as_bytes()).unwrap();
    let reversed = JOBS
        .lines()
        .map(|line| line.rsplit(',').collect::<Vec<_>>().join("\t") + "\n")
        .collect::<String>();
    let saved: [Vec<u8>; 12] = [
        JOBS.replace("2020-09-13", "13 Sep 2020").into(),
        JOBS.replace("13:00:00", "15:00:00+02:00").into(),
        JOBS.replace(",1000", ",1.000E+03").into(),
        gzip.finish().unwrap(),
        reversed.into(),
        format!("\u{feff}{}", JOBS.replace('\n', "\r\n")).into(),
        format!("Jobs of September,,\n,,\n{}", JOBS.replace('\n', "\n,,,,,\n\n")).into(),
        JOBS.replace(',', ";")
            .replace("2500.5", "2.500,5")
            .replace("2020-09-13", "13.09.2020")
            .into(),
        JOBS.replace("2020-09-13 13:", "9/13/2020 1:").replace(":00,2500", ":00 PM,2500").into(),
        JOBS.replace("2020-09-13", "13/09/2020").replace(",1000", ",\"1,000\"").into(),
        JOBS.replace("gpu_num,submit_time", "GPU Num, Submit_Time ").replace(",8,", ",8.0,").into(),
        format!("\u{feff}{JOBS}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    let clean = read(JOBS, &on(2)).unwrap();
    for bytes in saved {
        let trace = read(&bytes, &on(2)).unwrap();
        assert_eq!(
            (&trace.jobs, trace.skipped.count()),
            (&clean.jobs, 0),
            "{}",
            String::from_utf8_lossy(&bytes)
        );
    }
}

#[test]
fn what_is_ambiguous_or_missing_is_named() {
    for (text, cause) in [
        (JOBS.replace("2020-09-13", "01/02/2020"), "line 2: the order of day, month and year"),
        (JOBS.replace(',', ";").replace("1000", "1.000"), "could be thousands or a fraction"),
        (JOBS.replace("1000", "1.23E+07"), "rounded by a spreadsheet"),
        (JOBS.replace("1,ann", "1,\"ann"), "line 2: a quote mark is not closed"),
        (
            "gpu_num,submit_time,duration\n1,44087,5\n1,44087.0011574,5".to_owned(),
            "a spreadsheet's day numbers",
        ),
        ("JobID,Submit,Elapsed,NCPUS\n1,0,1:30,1".to_owned(), "could be hours or minutes"),
        (
            "JobID,Submit,Elapsed,NCPUS,Timelimit\n1,0,01:30,1,2 days".to_owned(),
            "`Timelimit` is not a duration",
        ),
        ("gpu_num,submit_time,duration\n".to_owned(), "has no rows"),
        (JOBS.replace("duration", "length"), "no column `duration`"),
        (JOBS.replace("job_id", "duration"), "two columns `duration`"),
        ("hello".to_owned(), "no format that can be replayed"),
    ] {
        let error = read(text, &on(2)).err().unwrap();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn unusable_rows_and_jobs_too_large_are_counted() {
    let text = format!(
        "{JOBS}4,bo,a,,5,5\n5,bo,a,1,5,-1\n6,bo,a,n/a,5,5\n7,bo,a,17,5,5\n8,bo,a,9999999999,5,5\n"
    );
    let got = metrics(&read(text, &on(2)).unwrap(), ReplayOptions::fifo());
    assert_eq!((got.jobs, got.skipped_rows, got.too_large), (3, 3, 2));
    assert!(
        got.skipped.to_string().contains("1: `gpu_num` is empty (first on line 5)"),
        "{}",
        got.skipped
    );
}

#[test]
fn jobs_are_cut_to_the_listed_nodes_and_a_row_of_totals_is_no_node() {
    let list = "sn,cpu_milli,memory_mib,gpu\na,9000,9000,4\nb,9000,9000,4\nc,9000,9000,4\nTotal,27000,27000,12";
    let trace = read(JOBS, &Sizing { nodes: Some(Nodes::List(source(list))), ..Sizing::default() })
        .unwrap();
    let got = metrics(&trace, ReplayOptions::fifo());
    assert_eq!((got.jobs, got.skipped_rows, got.max_wait_s), (3, 1, 900.0));
}

#[test]
fn an_swf_log_is_backfilled_by_requested_time() {
    let line = |id, submit, run, size, limit| {
        format!("{id} {submit} 0 {run} {size} -1 -1 {size} {limit} -1 1 1 1 -1 -1 -1 -1 -1\n")
    };
    let log = format!(
        "; MaxProcs: 4\n{}{}{}{}",
        line(1, 0, 100, 3, 100),
        line(2, 1, 50, 4, 50),
        line(3, 2, 10, 1, 90),
        line(4, 3, 10, 1, 200)
    );
    for log in [log.clone(), format!("A title\n{}", log.replace(' ', ";").replace('\n', "\r\n"))] {
        let trace = read(log, &Sizing::default()).unwrap();
        let waits = [ReplayOptions::fifo(), ReplayOptions::easy()]
            .map(|trial| metrics(&trace, trial).mean_wait_s * 4.0);
        assert_eq!(waits, [99.0 + 148.0 + 147.0, 99.0 + 147.0]);
    }
}

#[test]
fn a_sacct_dump_brings_its_gangs_its_gpus_and_its_nodes() {
    let dump = "JobID|User|Submit|Start|Elapsed|Timelimit|NodeList|AllocTRES|JobName
7|ann|2024-01-01T00:00:00|2024-01-01T00:00:00|01:00:00|2-00:00:00|g[1-2]|cpu=16,gres/gpu=8,gres/gpu:a100=8,mem=64G,node=2|\"a
8|bo|2024-01-01T00:10:00|2024-01-01T00:10:00|10:00|UNLIMITED|g1|cpu=8,gres/gpu:a100=4,mem=32G,node=1|b
9|bo|2024-01-01T00:20:00|None|00:00:00|10|None assigned||c\n";
    let trace = read(dump, &Sizing::default()).unwrap();
    let role = &trace.jobs[0].parts[0].spec.roles[0];
    assert_eq!((role.replicas, role.gpus, trace.skipped.count()), (2, Gpus::whole(4), 1));
    assert_eq!(
        trace.pools[0].machines.iter().map(|(_, node)| node.gpus.len()).collect::<Vec<_>>(),
        [8, 4]
    );
    assert_eq!(metrics(&trace, ReplayOptions::fifo()).max_wait_s, 0.0);

    let smaller = Sizing {
        remove_nodes: vec!["g1".parse().unwrap()],
        add_nodes: 1,
        like: "g2".parse().ok(),
        ..Sizing::default()
    };
    assert_eq!(metrics(&read(dump, &smaller).unwrap(), ReplayOptions::fifo()).max_wait_s, 3000.0);
}

fn synth(class: &str, jobs: u32) -> String {
    format!(
        r#"{{ "num_nodes": 1, "num_jobs": {jobs}, "rand_seed": 7, // as in the manual
        "workloads": [{{ "workload_weight": 1, "queue_name": "q", "job_classes": [{{ "class_name": "c", "class_weight": 1,
        "duration": {{"val": 60}}, "reservation": {{"val": 1}}, "deadline_factor": {{"val": 10}}, {class} }}],
        "time_distribution": [{{"time": 1, "weight": 66}}, {{"time": 60, "weight": 33}}, {{"time": 120, "jobs": 0}},] }}] }}"#
    )
}

fn task(kind: &str, more: &str) -> String {
    format!(
        r#"{{"type": "{kind}", "time": {{"val": 25000}}, "max_memory": {{"val": 1}}, "max_vcores": {{"val": 10}}, {more}}}"#
    )
}

#[test]
fn synth_draws_by_its_weights_and_its_seed() {
    let more = r#""count": {"val": 5, "std": 2, "dist": "NORM"}, "gpus": {"discrete": [0.5, "2"], "weights": [3, 1]}"#;
    let file = source(synth(&format!(r#""tasks": [{}]"#, task("map", more)), 3000));
    let workload = Workload::generate(&file, None).unwrap();
    assert_eq!(workload, Workload::generate(&file, Some(7)).unwrap());
    assert_ne!(workload.jobs, Workload::generate(&file, Some(8)).unwrap().jobs);
    assert_eq!(workload.unknown_keys, ["workloads[0].time_distribution[2].jobs"]);

    let part = |holds: &dyn Fn(&crate::traces::synth::Job) -> bool| {
        workload.jobs.iter().filter(|job| holds(job)).count() as f64 / 3000.0
    };
    assert_within(part(&|job| job.submit_ms < 60_000), 2.0 / 3.0, 0.03);
    assert_within(part(&|job| job.tasks.iter().all(|task| task.gpus == Gpus(500))), 0.75, 0.03);
    assert_within(
        workload.jobs.iter().map(|job| job.tasks.len() as f64).sum::<f64>() / 3000.0,
        5.0,
        0.15,
    );
    assert_eq!(
        part(&|job| (1000..120_000).contains(&job.submit_ms)
            && job.deadline_ms == Some(job.submit_ms + 600_000)),
        1.0
    );
    assert_eq!(
        (workload.jobs[12].name.as_str(), workload.jobs[12].tasks[0].memory_mb),
        ("c_000012", 1024)
    );
}

/// Each task fills the one node, so the order of their starts shows.
#[test]
fn synth_tasks_run_by_stage_execution_type_and_priority_and_streams_repeat() {
    let tasks = [
        ("reduce", r#""priority": 1, "gpus": 1"#),
        ("map", r#""priority": 1, "gpus": 2, "execution_type": "OPPORTUNISTIC""#),
        ("map", r#""priority": 30, "gpus": 3"#),
        ("map", r#""priority": 20, "gpus": 4"#),
    ];
    let tasks = tasks.map(|(kind, more)| task(kind, &format!(r#""count": 1, {more}"#))).join(",");
    let trace = read(synth(&format!(r#""tasks": [{tasks}]"#), 1), &Sizing::default()).unwrap();
    let run = replay(&trace, &ReplayOptions::default(), &|| {}).unwrap();
    assert_eq!(
        run.holdings.iter().map(|held| held.gpus).collect::<Vec<_>>(),
        [4000, 3000, 2000, 1000]
    );
    assert_eq!((run.metrics(&trace).max_wait_s, run.metrics(&trace).max_task_wait_s), (0.0, 50.0));
    assert_eq!(
        (run.metrics(&trace).mean_completion_s, run.metrics(&trace).deadlines_met),
        (100.0, 1)
    );

    let stream =
        synth(&format!(r#""type": "stream", "tasks": [{}]"#, task("stream", r#""count": 1"#)), 1);
    let run =
        replay(&read(stream, &Sizing::default()).unwrap(), &ReplayOptions::fifo(), &|| {}).unwrap();
    assert_eq!(
        run.holdings.iter().map(|held| held.until_ms - held.from_ms).collect::<Vec<_>>(),
        [25_000, 25_000, 10_000]
    );
}

#[test]
fn a_bad_synth_sample_is_refused_with_its_path() {
    for (count, fault) in [
        (r#"{"val": 1, "discrete": [1]}"#, "tasks[0].count: is not a sample"),
        (r#"{"val": 1, "dist": "NORM"}"#, "tasks[0].count: is not a sample"),
        (r#"{"val": -1, "std": 1}"#, "count.val: expected a number, zero or more"),
        (r#"{"val": 1, "std": 1, "dist": "ZIPF"}"#, "neither LOGNORM nor NORM"),
        (r#"{"discrete": [1, 2], "weights": [1]}"#, "count.weights: must be as many"),
        ("null", "tasks[0].count: is missing"),
        ("1e12", "more than 2000000 jobs or tasks"),
    ] {
        let file = source(synth(
            &format!(r#""tasks": [{}]"#, task("map", &format!(r#""count": {count}"#))),
            1,
        ));
        let error = Workload::generate(&file, None).unwrap_err();
        assert!(error.message.contains(fault), "{error}");
    }
}
