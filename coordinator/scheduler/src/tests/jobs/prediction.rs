//! Predictions, and what is sized and packed by them.

use remuda_common::{
    api::prediction::{Prediction, PredictionBasis},
    base::units::{Bytes, Cpus, Seconds},
    job::{
        ending::Exit,
        resource_usage::ResourceUsage,
        spec::{Accepted, Identity, JobSpec},
        state::JobState::{Failed, Pending, Running, Starting},
    },
    protocol::agent::{Ended, Observed},
};

use crate::tests::scenario::{Scenario, gpus, job, tasks};

fn command(name: &str, line: &str) -> JobSpec {
    let mut spec = JobSpec { name: name.to_owned(), ..gpus(1) };
    spec.roles[0].command = line.split(' ').map(str::to_owned).collect();
    spec
}

fn using(percent: u32, gpu_gib: u64) -> ResourceUsage {
    ResourceUsage {
        peak_cpus: Some(Cpus::whole(1)),
        peak_memory_bytes: Some(Bytes::gib(4)),
        peak_gpu_memory_bytes: Some(Bytes::gib(gpu_gib)),
        mean_gpu_percent: Some(percent),
        before_busy_s: Some(Seconds(30)),
        after_busy_s: Some(Seconds(60)),
        ..ResourceUsage::default()
    }
}

fn has_used(cluster: &mut Scenario, spec: JobSpec, seconds: u64, used: ResourceUsage) {
    let id = cluster.run(spec);
    cluster.advance_by(seconds);
    let ended = Ended { used: Some(used.into()), ..Ended::without_running(Exit::SUCCESS) };
    cluster.report(id, Observed::Ended(ended));
}

fn predict(cluster: &Scenario, spec: JobSpec) -> Prediction {
    let user = Identity { name: "user".parse().unwrap(), uid: 1000, gid: 1000, home: None };
    cluster.scheduler.prediction(&Accepted::new(user, spec))
}

#[test]
fn a_prediction_follows_a_numeric_flag_to_a_value_that_no_run_had() {
    let mut cluster = Scenario::with_gpus(&[1]);
    for (seed, batch) in [16, 32, 64, 128].into_iter().enumerate() {
        let spec = command("train", &format!("train.py --seed {seed} --batch-size={batch}"));
        has_used(&mut cluster, spec, 25_600 / batch, using(80, 2 + batch / 4));
    }
    cluster.restart();
    let prediction = predict(&cluster, command("train", "train.py --seed 9 --batch_size 256"));
    let total = prediction.total_s.unwrap();
    let memory = prediction.roles[0].gpu_memory_bytes.clone().unwrap();
    assert_eq!(
        (total.likely, total.runs, total.follows),
        (100.0, 4, vec!["batch-size".to_owned()])
    );
    assert_eq!((memory.likely / Bytes::gib(1).0 as f64).round(), 66.0);
    let busy = prediction.roles[0].gpu_percent.clone().unwrap();
    assert_eq!((busy.likely, busy.follows.len()), (80.0, 0));
}

#[test]
fn a_prediction_says_what_is_behind_it_and_one_odd_run_only_widens_its_range() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let failed = cluster.run(command("train", "x"));
    cluster.exit(failed, Exit::with_code(1));
    let nothing = predict(&cluster, command("train", "x"));
    assert_eq!((nothing.basis, nothing.total_s), (PredictionBasis::Nothing, None));

    for seconds in [100, 100, 100, 9000] {
        has_used(&mut cluster, command("train", "x"), seconds, using(80, 8));
    }
    let total = predict(&cluster, command("train", "x")).total_s.unwrap();
    assert_eq!([total.low, total.likely, total.high], [100.0, 100.0, 9000.0]);
    let other = predict(&cluster, command("eval", "y"));
    assert_eq!((other.basis, &other.roles[0].memory_bytes), (PredictionBasis::OtherJobs, &None));
}

#[test]
fn automatic_gpu_memory_doubles_until_a_whole_gpu_is_too_little() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let mut spec = job(tasks(1, 0));
    spec.roles[0].auto_gpu_memory = true;
    has_used(&mut cluster, spec.clone(), 10, using(50, 16));
    let id = cluster.run(spec);
    assert_eq!(cluster.live()[0].grant.resources().memory, Bytes::gib(5));
    for gib in [20, 40, 80] {
        let limit = cluster.live()[0].grant.gpu_memory;
        assert_eq!(limit, Bytes::gib(gib));
        cluster.exit(id, Exit::OverGpuMemory { used: limit + Bytes(1), limit });
    }
    assert_eq!(cluster.state(id), Failed);
}

#[test]
fn jobs_are_packed_by_use_while_their_utilisations_sum_to_under_130() {
    for (policy, percents, state) in [
        ("classes.default.packing.by_use = true", [60, 69], Starting),
        ("classes.default.packing.by_use = true", [60, 70], Pending),
        ("", [20, 20], Pending),
    ] {
        let mut cluster = Scenario::under(policy, &[1]);
        let specs = ["a", "b"].map(|name| command(name, "x"));
        for (spec, percent) in specs.iter().zip(percents) {
            has_used(&mut cluster, spec.clone(), 10, using(percent, 8));
        }
        let [_, second] = specs.map(|spec| cluster.submit(spec));
        assert_eq!(cluster.state(second), state, "{percents:?}");
    }
}

#[test]
fn packed_jobs_take_empty_gpus_first_and_must_fit_in_gpu_memory() {
    let mut cluster = Scenario::under("classes.default.packing.by_use = true", &[2]);
    has_used(&mut cluster, command("light", "x"), 10, using(20, 8));
    has_used(&mut cluster, command("large", "x"), 10, using(20, 60));
    let [first, second, large] =
        ["light", "light", "large"].map(|name| cluster.submit(command(name, "x")));
    assert_ne!(cluster.held(first), cluster.held(second));
    assert_eq!(cluster.state(large), Pending);
}

#[test]
fn the_next_job_prepares_as_the_last_winds_down_and_gives_up_if_that_runs_on() {
    let mut cluster = Scenario::under("classes.default.packing.overlap = true", &[1]);
    has_used(&mut cluster, gpus(1), 1000, using(90, 8));
    let [last, next] = [cluster.run(gpus(1)), cluster.submit(gpus(1))];
    // The last one's 60 s of winding down, the next one's 30 s of warming up, and 15 s to start.
    cluster.advance_by(894);
    assert_eq!(cluster.state(next), Pending);
    cluster.advance_by(1);
    cluster.restart();
    assert_eq!([cluster.state(last), cluster.state(next)], [Running, Starting]);

    cluster.start(next);
    cluster.advance_by(225);
    assert_eq!(cluster.stopping(), [next]);
    cluster.obey();
    assert_eq!([cluster.state(last), cluster.state(next)], [Running, Pending]);
    cluster.finish(last);
    assert_eq!(cluster.state(next), Starting);
}

/// The coordinator takes a task to need 500 bytes and a GPU 44, when it checks that a job fits a
/// record.
#[test]
fn an_attempt_with_all_its_figures_is_stored_in_the_room_that_is_kept_for_it() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.now = remuda_common::base::time::Timestamp::from_millis(1_900_000_000_123);
    cluster.restart();
    cluster.advance_by(1);
    let long = Seconds::days(30);
    let used = ResourceUsage {
        sampled_s: long,
        measured_gpu_ms: long.0 * 8000,
        used_gpu_ms: long.0 * 7000,
        peak_gpu_percent: Some(100),
        gpus_used: Some(8),
        mean_received_bytes_per_s: Some(Bytes::gib(1)),
        ..using(88, 80)
    };
    has_used(&mut cluster, crate::tests::scenario::limited(gpus(1), 60), 10, used.clone());
    let job = cluster.scheduler.state().job(remuda_common::base::ids::JobId(1)).unwrap();
    let attempt = job.latest_attempt(0).unwrap();
    assert_eq!(attempt.used.as_deref(), Some(&used));
    let stored = serde_json::to_string(attempt).unwrap();
    assert!(stored.len() <= 500, "{}: {stored}", stored.len());
}

#[test]
fn a_size_that_had_to_grow_is_remembered_though_no_sample_saw_why() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let mut spec = gpus(1);
    spec.roles[0].auto_memory = true;
    has_used(&mut cluster, spec.clone(), 10, using(50, 8));
    let id = cluster.run(spec.clone());
    cluster.exit(id, Exit::OutOfMemory { code: 0 });
    let ended = Ended { used: Some(using(50, 8).into()), ..Ended::without_running(Exit::SUCCESS) };
    cluster.report(id, Observed::Ended(ended));
    for _ in 0..20 {
        has_used(&mut cluster, spec.clone(), 10, using(50, 8));
    }
    cluster.submit(spec);
    assert_eq!(cluster.live()[0].grant.memory, Bytes::gib(10));
}
