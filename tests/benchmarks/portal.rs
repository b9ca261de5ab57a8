//! How long each page of the portal takes on a cluster ten times as large, and what fifty open pages do to
//! scheduling. Both clusters run at once, with simulated agents, and take turns.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use remuda_client::Endpoint;
use remuda_common::api::submission::Submitted;
use remuda_harness::{
    Cluster, Fleet, Sandbox, Setup,
    figures::{millis, quantile},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

const USERS: u64 = 20;
const TURNS: usize = 101;
/// Longer than the portal keeps what nobody looks at.
const QUIET: Duration = Duration::from_secs(32);
const OPEN_PAGES: usize = 50;
const ROUNDS: usize = 6;
const JOBS_PER_ROUND: usize = 200;

struct Site {
    fleet: Fleet,
    admin: Endpoint,
    http: reqwest::Client,
    cookie: String,
    /// The first job that has finished, that runs and that waits.
    examples: [u64; 3],
    cluster: Cluster,
}

fn job(number: u64, gpus: u64, seconds: u64) -> Value {
    let role = json!({ "gpus": gpus, "cpus": 1, "memory_bytes": 1 << 30, "command": ["sleep", seconds.to_string()] });
    let job = json!({ "name": format!("run-{number}"), "time_limit_s": seconds + 60 + number % 3600, "roles": [role] });
    json!({ "job": job, "user": format!("user{}", number % USERS) })
}

impl Site {
    fn start(nodes: u32, history: u64) -> Self {
        let setup =
            Setup { coordinator_limits: "requests_per_second = 1000000", ..Setup::default() };
        let cluster = Cluster::start(Sandbox::new(env!("CARGO_BIN_EXE_remuda")), setup);
        for user in 0..USERS {
            cluster.add_user(&format!("user{user}"), 43_000 + user as u32);
        }
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        let http = http.redirect(reqwest::redirect::Policy::none()).build().unwrap();
        let link = cluster.admin.call(&["portal", "--print"]).ok();
        let login = cluster.runtime.block_on(async { http.get(link.trim()).send().await }).unwrap();
        let cookie =
            login.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned();
        let running = u64::from(nodes) * 2;
        let site = Self {
            fleet: Fleet::start(&cluster, nodes, 8),
            admin: Endpoint::new(cluster.admin_link()).unwrap(),
            examples: [1, history + 1, history + running + 1],
            http,
            cookie,
            cluster,
        };
        site.submit_all(history, |number| job(number, 1, 0), "succeeded", history);
        site.submit_all(running, |number| job(number, 4, 7200), "running", running);
        site.submit_all(
            running / 4,
            |number| job(number, 1 << (number % 4), 7200),
            "pending",
            running / 4,
        );
        site
    }

    async fn submit(&self, job: Value) -> Submitted {
        self.admin.call(self.admin.post("jobs").json(&job)).await.unwrap()
    }

    fn submit_all(&self, count: u64, job: fn(u64) -> Value, state: &str, until: u64) {
        let all = stream::iter(0..count)
            .for_each_concurrent(16, async |it| drop(self.submit(job(it)).await));
        self.cluster.runtime.block_on(all);
        while self.cluster.get("status")["jobs"][state] != until {
            sleep(Duration::from_millis(500));
        }
        eprintln!("{until} jobs are {state}");
    }

    fn request(&self, page: &str) -> reqwest::RequestBuilder {
        let kinds = ["FINISHED", "RUNNING", "WAITING"].into_iter().zip(self.examples);
        let path =
            kinds.fold(page.to_owned(), |path, (kind, id)| path.replace(kind, &id.to_string()));
        self.http
            .get(format!("http://{}{path}", self.cluster.rest_address()))
            .header("cookie", &self.cookie)
    }

    fn time_page(&self, page: &str) -> f64 {
        self.cluster.runtime.block_on(async {
            let start = Instant::now();
            self.request(page)
                .send()
                .await
                .unwrap()
                .error_for_status()
                .unwrap()
                .bytes()
                .await
                .unwrap();
            millis(start.elapsed())
        })
    }

    /// As a browser keeps them up to date.
    fn open_pages(&self) -> JoinSet<()> {
        let mut open = JoinSet::new();
        for page in PAGES[..LIVE_PAGES].iter().cycle().take(OPEN_PAGES) {
            let request = self.request(page).header("accept", "text/event-stream");
            let follow = async move {
                let mut events = request.send().await.unwrap();
                while events.chunk().await.unwrap().is_some() {}
            };
            open.spawn_on(follow, self.cluster.runtime.handle());
            sleep(Duration::from_millis(40));
        }
        open
    }

    /// From each submission until an agent knows how to start the job.
    fn time_starts(&self) -> Vec<f64> {
        let one = async || {
            let start = Instant::now();
            let id = self.submit(job(0, 0, 0)).await.id;
            self.fleet.latest_start.clone().wait_for(|latest| *latest >= id).await.unwrap();
            millis(start.elapsed())
        };
        let paced = |_| {
            sleep(Duration::from_millis(30));
            self.cluster.runtime.block_on(one())
        };
        (0..JOBS_PER_ROUND).map(paced).collect()
    }
}

const LIVE_PAGES: usize = 14;
const PAGES: [&str; 19] = [
    "/",
    "/?map=utilisation",
    "/jobs?who=all",
    "/jobs?who=all&q=run-12",
    "/jobs?who=all&user=user3&state=succeeded",
    "/timeline?who=all",
    "/jobs/FINISHED",
    "/jobs/RUNNING",
    "/jobs/WAITING",
    "/nodes",
    "/nodes/gpu00007",
    "/classes",
    "/usage",
    "/audit",
    "/jobs",
    "/submit",
    "/policy",
    "/users",
    "/tokens",
];

fn compare(sites: &[Site; 2], page: &str, turns: usize) {
    let mut times: [Vec<f64>; 2] = Default::default();
    for side in (0..turns).flat_map(|turn| [turn % 2, 1 - turn % 2]) {
        times[side].push(sites[side].time_page(page));
    }
    let [small, large] = times.map(|times| quantile(times, 0.5));
    println!("| `{page}` | {small:.2} ms | {large:.2} ms | {:.1} |", large / small);
}

fn main() {
    let sites = [Site::start(100, 10_000), Site::start(1000, 100_000)];
    sleep(QUIET);
    println!("| The first view after a quiet spell | 100 nodes | 1,000 nodes | Ratio |");
    for page in ["/", "/timeline?who=all", "/classes", "/usage", "/audit"].iter() {
        compare(&sites, page, 1);
    }
    println!("\n| Page | 100 nodes | 1,000 nodes | Ratio |");
    for page in PAGES.iter() {
        compare(&sites, page, TURNS);
    }

    let [_, large] = sites;
    let mut times: [Vec<f64>; 3] = Default::default();
    for round in 0..ROUNDS {
        times[round % 2].extend(large.time_starts());
        let mut open = large.open_pages();
        times[2].extend(large.time_starts());
        assert!(open.try_join_next().is_none(), "a page has stopped");
        drop(open);
        sleep(Duration::from_secs(1));
    }
    println!("\n| From submission to start | Median | 99th percentile |");
    for (what, times) in
        ["no page, even rounds", "no page, odd rounds", "50 pages"].into_iter().zip(times)
    {
        println!(
            "| {what} | {:.2} ms | {:.2} ms |",
            quantile(times.clone(), 0.5),
            quantile(times, 0.99)
        );
    }
}
