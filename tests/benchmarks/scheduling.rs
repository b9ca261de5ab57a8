//! Prints the figures about scheduling in docs/internals/benchmarks.md.
//! The arguments name the sections to run. With none, all sections run.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use remuda_common::{
    base::{
        ids::JobId,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        ending::Exit,
        spec::{Accepted, Identity, JobSpec, RoleSpec},
    },
    node::inventory::{Gpu, Inventory},
    policy::{Placement, Policy},
    protocol::agent::{Ended, Observed},
};
use remuda_scheduler::{Event, Input, Scheduler, Settings, State};
use remuda_simulator::{
    Accuracy, FaultInjection, FaultInjectionResult, Nodes, Packing, ReplayOptions, Sizing, Source,
    read_trace, replay,
};

fn path_of(name: &str) -> PathBuf {
    let default_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    std::env::var_os("REMUDA_TRACES").map_or(default_directory, Into::into).join(name)
}

fn public_trace(name: &str) -> Source {
    let path = path_of(name);
    Source::read(
        name,
        File::open(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())),
    )
    .unwrap()
}

/// A policy in which each of Venus's virtual clusters is a class, weighted by its nodes.
fn venus_classes(preempt: &str, checkpoint_every: Option<Seconds>) -> ReplayOptions {
    let list = fs::read_to_string(path_of("helios-venus/vc_nodes.csv")).unwrap();
    let classes = list.lines().skip(1).map(|line| {
        let cells: Vec<_> = line.split(',').collect();
        format!("classes.{}.weight = {}\n", cells[0], cells[1])
    });
    let policy =
        Policy::read(&format!("preempt = '{preempt}'\n{}", classes.collect::<String>())).unwrap().0;
    ReplayOptions { checkpoint_every, ..policy.into() }
}

fn queues() {
    println!(
        "| Trace | Policy | Mean completion, s | Mean wait, s | Longest wait, s | Slowdown | Preemptions | GPU-hours lost |"
    );
    let venus = |nodes| {
        read_trace(
            &public_trace("helios-venus/venus_sept_jobs.csv.gz"),
            &Sizing { nodes: Some(nodes), ..Sizing::default() },
            None,
        )
        .unwrap()
    };
    let kth =
        ("KTH", read_trace(&public_trace("swf/KTH-SP2.swf.gz"), &Sizing::default(), None).unwrap());
    let split = (
        "Venus, 15 virtual clusters",
        venus(Nodes::List(public_trace("helios-venus/vc_nodes.csv"))),
    );
    let pool = ("Venus, one pool", venus(Nodes::Count(135)));
    for ((title, trace), name, options) in [
        (&kth, "`easy`", ReplayOptions::easy()),
        (&kth, "default", ReplayOptions::default()),
        (&split, "`fifo`", ReplayOptions::fifo()),
        (&split, "`sjf`", ReplayOptions::sjf()),
        (&split, "default", ReplayOptions::default()),
        (&pool, "`fifo`", ReplayOptions::fifo()),
        (&pool, "`sjf`", ReplayOptions::sjf()),
        (&pool, "default", ReplayOptions::default()),
        (&pool, "15 classes", venus_classes("priority", None)),
        (&pool, "15 classes that preempt", venus_classes("share", None)),
        (&pool, "the same, saving every 30m", venus_classes("share", Some(Seconds::minutes(30)))),
    ] {
        let result = replay(trace, &options, &|| {}).unwrap().metrics(trace);
        assert_eq!(result.too_large, 0);
        println!(
            "| {title} | {name} | {:.0} | {:.0} | {:.0} | {:.2} | {} | {:.0} |",
            result.mean_completion_s,
            result.mean_wait_s,
            result.max_wait_s,
            result.mean_bounded_slowdown,
            result.preemptions,
            result.gpu_hours_lost
        );
        if name == "default"
            && let Some(Accuracy { jobs, predicted, mean_of_last_two }) = result.run_times
        {
            println!("  run times of {jobs} jobs: {predicted:.2?}, against {mean_of_last_two:.2?}");
        }
    }
}

fn faults() {
    println!(
        "| Load | Mean run | Failed starts | Without | Cut | Worst seed | Slowest back | Mean wait, s | Without | Jobs lost | Without |"
    );
    for (load_percent, minutes) in [(60, 30), (85, 30), (100, 30), (85, 240)] {
        let [with_scores, without_scores] = ["", "scores.learn = false"].map(|policy| {
            let experiment = |seed| FaultInjection {
                nodes: 100,
                faulty_percent: 5,
                failing_percent: 50,
                load_percent,
                mean_run: Seconds::minutes(minutes),
                repair_after: Seconds::days(1),
                seed,
            };
            (1..=12)
                .map(|seed| experiment(seed).run(&Policy::read(policy).unwrap().0).unwrap())
                .collect::<Vec<_>>()
        });
        let sums = |figure: fn(&FaultInjectionResult) -> f64| {
            [&with_scores, &without_scores].map(|all| all.iter().map(figure).sum::<f64>())
        };
        let [failed, failed_without] = sums(|run| run.failed_starts as f64);
        let [lost, lost_without] = sums(|run| run.jobs_lost as f64);
        let [wait, wait_without] = sums(|run| run.mean_wait_s / 12.0);
        let cut = |with: f64, without: f64| 100.0 - 100.0 * with / without;
        let worst = with_scores
            .iter()
            .zip(&without_scores)
            .map(|(with, without)| cut(with.failed_starts as f64, without.failed_starts as f64))
            .fold(100.0, f64::min);
        let slowest = with_scores
            .iter()
            .map(|run| run.back_in_full_use_s.unwrap_or(Seconds::minutes(180)))
            .max()
            .unwrap();
        assert!(with_scores.iter().all(|run| run.lowest_score_of_a_sound_node.0 == 0));
        println!(
            "| {load_percent}% | {minutes}m | {failed} | {failed_without} | {:.1}% | {worst:.1}% | {slowest} | {wait:.0} | {wait_without:.0} | {lost} | {lost_without} |",
            cut(failed, failed_without)
        );
    }
}

fn packing() {
    println!("| List | Placement | At 100% | At 130% |");
    let nodes = public_trace("alibaba-gpu-2023/openb_node_list_gpu_node.csv");
    let others = ["cpu200", "gpushare60", "gpuspec20", "multigpu30"]
        .map(|list| (list, Placement::LeastWaste));
    let default = [Placement::BestFit, Placement::Fgd, Placement::LeastWaste]
        .map(|placement| ("default", placement));
    for (list, placement) in default.into_iter().chain(others) {
        let pods = public_trace(&format!("alibaba-gpu-2023/openb_pod_list_{list}.csv.gz"));
        let result = Packing::read(&nodes, &pods).unwrap().run(placement, 10, &|| {}).unwrap();
        println!(
            "| {list} | {placement} | {:.2} | {:.2} |",
            result.allocated_at_100, result.allocated_at_130
        );
    }
}

const TASKS_PER_JOB: u32 = 10;
const DECISIONS: usize = 2000;

/// A full cluster with a long queue, in which each job that ends is replaced by a new one.
struct Churn {
    scheduler: Scheduler,
    now: Timestamp,
    random: Pcg64,
    running: Vec<JobId>,
    /// The number of different shapes of job. With `None`, no two jobs are alike.
    shapes: Option<u64>,
    submitted: u64,
}

impl Churn {
    fn new(nodes: u32, shapes: Option<u64>) -> Self {
        let now = Timestamp::from_millis(0);
        let never = Seconds(u64::MAX);
        let settings = Settings { suspect_after: never, lost_after: never, ..Settings::default() };
        let scheduler = Scheduler::new(now, settings, State::default());
        let mut churn = Self {
            scheduler,
            now,
            random: Pcg64::seed_from_u64(1),
            running: Vec::new(),
            shapes,
            submitted: 0,
        };
        for node in 0..nodes {
            let gpu =
                |index| Gpu::new(format!("g{node}-{index}").parse().unwrap(), index, None, None);
            let labels = BTreeMap::from([("rack".to_owned(), (node / 40).to_string())]);
            let cpus = Cpus::whole(96);
            let memory = Bytes::gib(768);
            let gpus = (0..8).map(gpu).collect();
            let inventory = Inventory { cpus, memory, gpus, labels, ..Inventory::default() };
            churn.scheduler.handle(
                now,
                Input::Heartbeat { node: format!("n{node}").parse().unwrap(), inventory },
            );
        }
        // Submit until a hundred tasks wait for each node.
        while churn.submitted - (churn.running.len() as u64)
            < u64::from(nodes * 100 / TASKS_PER_JOB)
        {
            for _ in 0..nodes {
                churn.submit();
            }
            churn.settle();
        }
        churn
    }

    fn submit(&mut self) {
        self.submitted += 1;
        let shape = self.random.random_range(0..self.shapes.unwrap_or(1000));
        let gpus = [250, 500, 1000, 1000, 1000, 1000, 2000, 2000, 4000, 8000][shape as usize % 10];
        // A few extra bytes of memory make a shape unique.
        let extra_bytes = if self.shapes.is_none() { self.submitted } else { 0 };
        let role = RoleSpec {
            replicas: TASKS_PER_JOB,
            gpus: Gpus(gpus),
            cpus: Some(Cpus(gpus * (3 + shape / 10 % 10))),
            memory: Some(Bytes(
                Bytes::mib(gpus * (40 + shape / 100 * 4 + shape % 10)).0 + extra_bytes,
            )),
            command: vec!["train".to_owned()],
            ..RoleSpec::default()
        };
        let time_limit = Some(Seconds::minutes(60 * (1 + shape % 23)));
        let spec =
            JobSpec { name: "job".to_owned(), time_limit, roles: vec![role], ..JobSpec::default() };
        let name = format!("user{}", self.random.random_range(0..500)).parse().unwrap();
        let user = Identity { name, uid: 1, gid: 1, home: None };
        self.scheduler.submit(self.now, Accepted::new(user, spec), false).unwrap();
    }

    fn report(&mut self, job: JobId, observed: &Observed) {
        for attempt in self.scheduler.state().attempts_of(job, None).cloned().collect::<Vec<_>>() {
            let attempts = vec![(attempt.id, observed.clone())];
            self.scheduler.handle(self.now, Input::Report { node: attempt.grant.node, attempts });
        }
    }

    fn settle(&mut self) {
        while self.scheduler.next_deadline(self.now).is_some_and(|at| at <= self.now) {
            self.scheduler.advance(self.now);
        }
        for decision in self.scheduler.take_decisions() {
            if let Event::JobPlaced { job, .. } = decision.event {
                self.report(job, &Observed::Running { since: self.now });
                self.running.push(job);
            }
        }
    }

    /// One decision: a job ends, a job arrives, and the scheduler does all that follows from that.
    fn decide(&mut self) -> Duration {
        self.now = self.now + Seconds(1);
        let job = self.running.swap_remove(self.random.random_range(0..self.running.len()));
        let start = Instant::now();
        self.report(job, &Observed::Ended(Ended::without_running(Exit::SUCCESS)));
        self.submit();
        self.settle();
        start.elapsed()
    }
}

struct Timing {
    mean_ms: f64,
    median_ms: f64,
}

fn time_decisions(nodes: u32, shapes: Option<u64>, count: usize) -> Timing {
    let mut churn = Churn::new(nodes, shapes);
    let mut times_ms: Vec<f64> =
        (0..count).map(|_| churn.decide().as_secs_f64() * 1000.0).collect();
    times_ms.sort_by(f64::total_cmp);
    Timing { mean_ms: times_ms.iter().sum::<f64>() / count as f64, median_ms: times_ms[count / 2] }
}

fn decisions() {
    println!(
        "| Shapes | 1,000 nodes: mean, median | 10,000 nodes: mean, median | Ratio of means |"
    );
    for (title, shapes, count) in
        [("1,000", Some(1000), DECISIONS), ("all distinct", None, DECISIONS / 10)]
    {
        let small = time_decisions(1000, shapes, count);
        let large = time_decisions(10_000, shapes, count);
        println!(
            "| {title} | {:.2} ms, {:.2} ms | {:.2} ms, {:.2} ms | {:.1} |",
            small.mean_ms,
            small.median_ms,
            large.mean_ms,
            large.median_ms,
            large.mean_ms / small.mean_ms
        );
    }
}

fn main() {
    let picked: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for (name, section) in [
        ("queues", queues as fn()),
        ("packing", packing),
        ("faults", faults),
        ("decisions", decisions),
    ] {
        if picked.is_empty() || picked.iter().any(|word| word == name) {
            section();
            println!();
        }
    }
}
