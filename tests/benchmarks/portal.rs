//! How much slower each page of the portal is on a cluster ten times as large, and how much fifty
//! open pages delay scheduling. Both clusters run at once, with simulated agents, and take turns.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use remuda_client::{Client, routes};
use remuda_common::api::submission::Submitted;
use remuda_harness::{
    Cluster, Fleet, Sandbox, Setup,
    figures::{interleave, median, millis, quantile},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

const USERS: u64 = 20;
const TURNS: usize = 101;
/// After this long with no visitor, the portal has dropped its shared caches.
const CACHE_EXPIRY: Duration = Duration::from_secs(32);
const OPEN_PAGES: usize = 50;
const ROUNDS: usize = 6;
const JOBS_PER_ROUND: usize = 200;

struct Site {
    fleet: Fleet,
    admin: Client,
    http: reqwest::Client,
    cookie: String,
    /// The ids that replace `FINISHED`, `RUNNING` and `WAITING` in the path of a page.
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
            admin: Client::new(cluster.admin_link()).unwrap(),
            examples: [1, history + 1, history + running + 1],
            http,
            cookie,
            cluster,
        };
        site.submit_all(history, |number| job(number, 1, 0), "succeeded");
        site.submit_all(running, |number| job(number, 4, 7200), "running");
        site.submit_all(running / 4, |number| job(number, 1 << (number % 4), 7200), "pending");
        site
    }

    async fn submit(&self, job: Value) -> Submitted {
        let submission = serde_json::from_value(job).unwrap();
        self.admin.call(routes::submit_job(&submission)).await.unwrap()
    }

    /// Submits jobs, and waits until they are all in this state.
    fn submit_all(&self, count: u64, job: fn(u64) -> Value, state: &str) {
        let all = stream::iter(0..count).for_each_concurrent(16, async |number| {
            self.submit(job(number)).await;
        });
        self.cluster.runtime.block_on(all);
        while self.cluster.get("status")["jobs"][state] != count {
            sleep(Duration::from_millis(500));
        }
        eprintln!("{count} jobs are {state}");
    }

    fn request(&self, page: &str) -> reqwest::RequestBuilder {
        let mut path = page.to_owned();
        for (placeholder, id) in ["FINISHED", "RUNNING", "WAITING"].into_iter().zip(self.examples) {
            path = path.replace(placeholder, &id.to_string());
        }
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

    /// Opens pages and follows their updates, as browsers would, until the result is dropped.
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

    /// Times jobs from their submission until a simulated agent has their launch details.
    fn time_starts(&self) -> Vec<f64> {
        let time_one = async || {
            let start = Instant::now();
            let id = self.submit(job(0, 0, 0)).await.id;
            self.fleet.latest_start.clone().wait_for(|latest| *latest >= id).await.unwrap();
            millis(start.elapsed())
        };
        let paced = |_| {
            sleep(Duration::from_millis(30));
            self.cluster.runtime.block_on(time_one())
        };
        (0..JOBS_PER_ROUND).map(paced).collect()
    }
}

/// The first this many of `PAGES` update themselves.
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
    let [small, large] = interleave(sites, turns, |site| site.time_page(page)).map(median);
    println!("| `{page}` | {small:.2} ms | {large:.2} ms | {:.1} |", large / small);
}

fn main() {
    let sites = [Site::start(100, 10_000), Site::start(1000, 100_000)];
    sleep(CACHE_EXPIRY);
    println!("| The first view with empty caches | 100 nodes | 1,000 nodes | Ratio |");
    for page in ["/", "/timeline?who=all", "/classes", "/usage", "/audit"] {
        compare(&sites, page, 1);
    }
    println!("\n| Page | 100 nodes | 1,000 nodes | Ratio |");
    for page in PAGES {
        compare(&sites, page, TURNS);
    }

    let [_, large] = sites;
    // The rounds with no page are split into two sets, whose difference shows the noise.
    let mut without_pages = [Vec::new(), Vec::new()];
    let mut with_pages = Vec::new();
    for round in 0..ROUNDS {
        without_pages[round % 2].extend(large.time_starts());
        let mut open = large.open_pages();
        with_pages.extend(large.time_starts());
        assert!(open.try_join_next().is_none(), "a page has stopped");
        drop(open);
        sleep(Duration::from_secs(1));
    }
    println!("\n| From submission to start | Median | 99th percentile |");
    let [even, odd] = without_pages;
    for (case, times) in
        [("no page, even rounds", even), ("no page, odd rounds", odd), ("50 pages", with_pages)]
    {
        println!("| {case} | {:.2} ms | {:.2} ms |", median(times.clone()), quantile(times, 0.99));
    }
}
