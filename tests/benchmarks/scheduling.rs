//! Every figure about scheduling in docs/internals/benchmarks.md. Arguments pick sections by name.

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
    let usual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    std::env::var_os("REMUDA_TRACES").map_or(usual, Into::into).join(name)
}

fn data(name: &str) -> Source {
    let path = path_of(name);
    Source::read(
        name,
        File::open(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())),
    )
    .unwrap()
}

/// Each virtual cluster is a class, weighted by its nodes.
fn venus_classes(preempt: &str, checkpoint_every: Option<Seconds>) -> ReplayOptions {
    let list = fs::read_to_string(path_of("helios-venus/vc_nodes.csv")).unwrap();
    let classes = list.lines().skip(1).map(|line| {
        let cells: Vec<_> = line.split(',').collect();
        format!("classes.{}.weight = {}\n", cells[0], cells[1])
    });
    let policy =
        Policy::read(&format!("preempt = '{preempt}'\n{}", String::from_iter(classes))).unwrap().0;
    ReplayOptions { checkpoint_every, ..policy.into() }
}

fn queues() {
    println!(
        "| Trace | Policy | Mean completion, s | Mean wait, s | Longest wait, s | Slowdown | Preemptions | GPU-hours lost |"
    );
    let venus = |nodes| {
        read_trace(
            &data("helios-venus/venus_sept_jobs.csv.gz"),
            &Sizing { nodes: Some(nodes), ..Sizing::default() },
            None,
        )
        .unwrap()
    };
    let kth = ("KTH", read_trace(&data("swf/KTH-SP2.swf.gz"), &Sizing::default(), None).unwrap());
    let split = ("Venus, split", venus(Nodes::List(data("helios-venus/vc_nodes.csv"))));
    let pool = ("Venus, one pool", venus(Nodes::Count(135)));
    for ((title, trace), name, trial) in [
        (&kth, "`easy`", ReplayOptions::easy()),
        (&kth, "default", ReplayOptions::default()),
        (&split, "`sjf`", ReplayOptions::sjf()),
        (&split, "default", ReplayOptions::default()),
        (&pool, "`fifo`", ReplayOptions::fifo()),
        (&pool, "default", ReplayOptions::default()),
        (&pool, "15 classes", venus_classes("priority", None)),
        (&pool, "15 classes that preempt", venus_classes("share", None)),
        (&pool, "the same, saving every 30m", venus_classes("share", Some(Seconds::minutes(30)))),
    ] {
        let got = replay(trace, &trial, &|| {}).unwrap().metrics(trace);
        assert_eq!(got.too_large, 0);
        println!(
            "| {title} | {name} | {:.0} | {:.0} | {:.0} | {:.2} | {} | {:.0} |",
            got.mean_completion_s,
            got.mean_wait_s,
            got.max_wait_s,
            got.mean_bounded_slowdown,
            got.preemptions,
            got.gpu_hours_lost
        );
        if let Some(Accuracy { jobs, predicted, mean_of_last_two }) =
            got.run_times.filter(|_| name == "default")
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
        let [with, without] = ["", "scores.learn = false"].map(|policy| {
            let drill = |seed| FaultInjection {
                nodes: 100,
                faulty_percent: 5,
                failing_percent: 50,
                load_percent,
                mean_run: Seconds::minutes(minutes),
                repair_after: Seconds::days(1),
                seed,
            };
            (1..=12)
                .map(|seed| drill(seed).run(&Policy::read(policy).unwrap().0).unwrap())
                .collect::<Vec<_>>()
        });
        let sums = |of: fn(&FaultInjectionResult) -> f64| {
            [&with, &without].map(|all| all.iter().map(of).sum::<f64>())
        };
        let [failed, failed_without] = sums(|it| it.failed_starts as f64);
        let [lost, lost_without] = sums(|it| it.jobs_lost as f64);
        let [wait, wait_without] = sums(|it| it.mean_wait_s / 12.0);
        let cut = |with: f64, without: f64| 100.0 - 100.0 * with / without;
        let worst = with
            .iter()
            .zip(&without)
            .map(|(on, off)| cut(on.failed_starts as f64, off.failed_starts as f64))
            .fold(100.0, f64::min);
        let slowest = with
            .iter()
            .map(|it| it.back_in_full_use_s.unwrap_or(Seconds::minutes(180)))
            .max()
            .unwrap();
        assert!(with.iter().all(|it| it.lowest_score_of_a_sound_node.0 == 0));
        println!(
            "| {load_percent}% | {minutes}m | {failed} | {failed_without} | {:.1}% | {worst:.1}% | {slowest} | {wait:.0} | {wait_without:.0} | {lost} | {lost_without} |",
            cut(failed, failed_without)
        );
    }
}

fn packing() {
    println!("| List | Placement | At 100% | At 130% |");
    let nodes = data("alibaba-gpu-2023/openb_node_list_gpu_node.csv");
    let others = ["cpu200", "gpushare60", "gpuspec20", "multigpu30"]
        .map(|list| (list, Placement::LeastWaste));
    let default = [Placement::BestFit, Placement::Fgd, Placement::LeastWaste]
        .map(|placement| ("default", placement));
    for (list, placement) in default.into_iter().chain(others) {
        let pods = data(&format!("alibaba-gpu-2023/openb_pod_list_{list}.csv.gz"));
        let got = Packing::read(&nodes, &pods).unwrap().run(placement, 10, &|| {}).unwrap();
        println!(
            "| {list} | {placement} | {:.2} | {:.2} |",
            got.allocated_at_100, got.allocated_at_130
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
    /// Without it, no two jobs are alike.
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
        // A hundred tasks wait for each node.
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
        let distinct = if self.shapes.is_none() { self.submitted } else { 0 };
        let role = RoleSpec {
            replicas: TASKS_PER_JOB,
            gpus: Gpus(gpus),
            cpus: Some(Cpus(gpus * (3 + shape / 10 % 10))),
            memory: Some(Bytes(
                Bytes::mib(gpus * (40 + shape / 100 * 4 + shape % 10)).0 + distinct,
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

fn decisions() {
    println!(
        "| Shapes | 1,000 nodes: mean, median | 10,000 nodes: mean, median | Ratio of means |"
    );
    for (title, shapes, count) in
        [("1,000", Some(1000), DECISIONS), ("all distinct", None, DECISIONS / 10)]
    {
        let [small, large] = [1000, 10_000].map(|nodes| {
            let mut churn = Churn::new(nodes, shapes);
            let mut times: Vec<Duration> = (0..count).map(|_| churn.decide()).collect();
            times.sort();
            [times.iter().sum::<Duration>() / count as u32, times[count / 2]]
                .map(|time| time.as_secs_f64() * 1000.0)
        });
        let ratio = large[0] / small[0];
        println!(
            "| {title} | {:.2} ms, {:.2} ms | {:.2} ms, {:.2} ms | {ratio:.1} |",
            small[0], small[1], large[0], large[1]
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
