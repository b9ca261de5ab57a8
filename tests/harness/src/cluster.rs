//! A cluster of separate processes: nats-server, a coordinator, and agents that reach Docker
//! through a fault proxy and their GPUs through the stand-in NVML.

use std::{
    collections::BTreeMap,
    fs,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::chown,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU8, Ordering},
};

use remuda_client::{Client, Credential, bus};
use remuda_common::protocol::{agent::ApiEndpoint, enrollment::MachineKind};
use remuda_coordinator::{Keys, nats::server_config};
use serde_json::Value;
use stand_in_nvml::{SCRIPT_VARIABLE, Script, XIDS_SUFFIX};
use tokio::runtime::Runtime;

use crate::{
    Cli, Process, Sandbox,
    proxy::{Proxy, engine_socket},
    stand_in_nvml, until,
};

/// The uid of `alice`, who has no account on the machine.
pub const USER_ID: u32 = 42_420;

/// One real agent, and the GPUs that the stand-in NVML shows it.
pub struct AgentSetup {
    pub name: &'static str,
    pub gpus: Script,
}

/// How a [`Cluster`] differs from the default, which has no agents.
#[derive(Default)]
pub struct Setup {
    pub agents: Vec<AgentSetup>,
    /// Lines for the `[limits]` table of each agent.
    pub agent_limits: &'static str,
    /// Lines for the coordinator's `[limits]` table.
    pub coordinator_limits: &'static str,
    /// The size limit of a NATS message, in bytes.
    pub max_payload: Option<u64>,
    /// Shared directories besides the sandbox's `shared`.
    pub more_shared: Vec<PathBuf>,
    /// Lines for the top of each agent's configuration file.
    pub agent_keys: String,
    /// Lines for the coordinator's `[store]` table.
    pub store: String,
    /// Off by default, because tests run side by side and would count each other as outside use.
    pub subtracts_outside_use: bool,
    /// Agents talk straight to Docker, so the proxy adds no delay, and strips no request for GPUs.
    pub bypasses_docker_proxy: bool,
    /// Agents report at their default intervals. Otherwise they do every second, so tests wait less.
    pub has_default_intervals: bool,
    /// The agents serve their metrics, at [`Cluster::metrics_address`].
    pub serves_metrics: bool,
    /// The nodes' driver has the stand-in CUDA, which [`Sandbox::script_cuda`] can make fail.
    pub has_cuda: bool,
}

impl Setup {
    /// Nodes `a`, `b`, ... with these numbers of GPUs.
    pub fn with_gpus(counts: &[u32]) -> Self {
        let agent = |(name, &count)| AgentSetup { name, gpus: Script::with_gpus(name, count) };
        Self {
            agents: ["a", "b", "c"].into_iter().zip(counts).map(agent).collect(),
            ..Self::default()
        }
    }
}

/// A running cluster. Its fields are dropped in order, so the processes end before the sandbox
/// is removed.
pub struct Cluster {
    pub agents: BTreeMap<&'static str, Process>,
    pub coordinator: Process,
    pub nats: Process,
    pub docker: Proxy,
    pub admin: Cli,
    /// An ordinary user, whose working directory is shared with jobs.
    pub alice: Cli,
    pub runtime: Runtime,
    pub sandbox: Sandbox,
    host: Ipv4Addr,
    setup: Setup,
}

const NATS_PORT: u16 = 24_222;
const REST_PORT: u16 = 27_460;
const METRICS_PORT: u16 = 27_500;

/// A loopback address that no other cluster uses, so a restarted server finds its port still free.
fn unique_address() -> Ipv4Addr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, high | 1, low, NEXT.fetch_add(1, Ordering::Relaxed))
}

fn spawn_nats(sandbox: &Sandbox) -> Process {
    let mut command = Command::new("nats-server");
    command.arg("--config").arg(sandbox.path("nats.conf"));
    let mut nats = Process::spawn(&mut command, &sandbox.directory("daemons"), "nats-server");
    nats.until_output("Server is ready");
    nats
}

fn spawn_daemon(sandbox: &Sandbox, verb: &str, name: &str) -> Process {
    let config = sandbox.path(&format!("{name}.toml"));
    let cli = sandbox.cli(None).with_env(SCRIPT_VARIABLE, sandbox.path(&format!("{name}.gpus")));
    let mut command = cli.command(&[verb, "--config", config.to_str().unwrap()]);
    Process::spawn(&mut command, &sandbox.directory("daemons"), name)
}

impl Cluster {
    pub fn start(sandbox: Sandbox, setup: Setup) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "agents run as root; use tests/run");
        let host = unique_address();
        let runtime = Runtime::new().unwrap();
        let docker = Proxy::start(runtime.handle(), sandbox.path("docker.sock"));

        // This fails only if another test has already installed the provider.
        drop(bus::provider().as_ref().clone().install_default());
        let listen = SocketAddr::from((host, NATS_PORT));
        let keys = Keys::open(&sandbox.path("coordinator")).unwrap();
        let mut config =
            server_config::render(listen, &sandbox.directory("nats"), &keys, None).unwrap();
        if let Some(limit) = setup.max_payload {
            config["max_payload"] = limit.into();
        }
        sandbox.write("nats.conf", serde_json::to_string_pretty(&config).unwrap());
        let nats = spawn_nats(&sandbox);

        let config = format!(
            "listen = '{host}:{REST_PORT}'\nstate_dir = {:?}\nshared = {:?}\nnats = 'nats://{listen}'\n[limits]\n{}\n[store]\n{}",
            sandbox.path("coordinator"),
            [&[sandbox.directory("shared")][..], &setup.more_shared].concat(),
            setup.coordinator_limits,
            setup.store
        );
        sandbox.write("coordinator.toml", config);
        let mut coordinator = spawn_daemon(&sandbox, "coordinator", "coordinator");
        coordinator.until_output("serving");

        let admin = sandbox.cli(Some(sandbox.path("coordinator/client.toml")));
        let agents = BTreeMap::new();
        let alice = admin.clone();
        let mut cluster =
            Self { agents, coordinator, nats, docker, admin, alice, runtime, sandbox, host, setup };
        cluster.alice = cluster.add_user("alice", USER_ID);
        for agent in &cluster.setup.agents {
            cluster.script_gpus(agent.name, &agent.gpus);
            cluster.write_agent_config(agent.name, agent.name);
            cluster.enrol(agent.name);
        }
        for name in cluster.setup.agents.iter().map(|agent| agent.name).collect::<Vec<_>>() {
            cluster.start_agent(name);
        }
        until("every node has joined", || {
            let joined = cluster.admin.json(&["nodes"]);
            let probed = !joined.to_string().contains("first probe");
            joined.as_array().unwrap().len() == cluster.setup.agents.len() && probed
        });
        cluster
    }

    /// An agent's state directory. It is inside the shared directory, so that every job tests that
    /// it is hidden from containers.
    pub fn agent_state(&self, file_name: &str) -> PathBuf {
        self.sandbox.path(&format!("shared/state-{file_name}"))
    }

    pub fn admin_link(&self) -> ApiEndpoint {
        self.link_of("coordinator/client.toml")
    }

    fn link_of(&self, file: &str) -> ApiEndpoint {
        toml::from_str(&fs::read_to_string(self.sandbox.path(file)).unwrap()).unwrap()
    }

    /// Gives a node its credential as `remuda join` does, but without checking the machine.
    pub fn enrol(&self, node: &str) {
        let admin = self.admin_link();
        let issuer = self.keys().issuer_text();
        let mut credential =
            Credential::new(MachineKind::Node, node.parse().unwrap(), issuer, &admin).unwrap();
        self.runtime.block_on(credential.enroll(&Client::new(admin).unwrap())).unwrap();
        credential.save(&self.agent_state(node)).unwrap();
    }

    pub fn keys(&self) -> Keys {
        Keys::open(&self.sandbox.path("coordinator")).unwrap()
    }

    pub fn write_agent_config(&self, file_name: &str, node: &str) {
        let setup = &self.setup;
        let docker_socket =
            if setup.bypasses_docker_proxy { engine_socket() } else { self.docker.socket.clone() };
        // CPUs and memory are left as the machine's own, so that tests see real limits.
        let mut lines = vec![
            format!("state_dir = {:?}", self.agent_state(file_name)),
            format!("docker_socket = {docker_socket:?}"),
            format!("nvml_library = {:?}", self.nvml_library()),
            format!("labels = {{ rack = 'of-{file_name}' }}"),
            format!("address = '{}'", self.host),
        ];
        if setup.serves_metrics {
            lines.push(format!("metrics = '{}'", self.metrics_address(node)));
        }
        lines.push(setup.agent_keys.clone());

        lines.push("[limits]".to_owned());
        if !setup.has_default_intervals {
            lines.push("heartbeat_every = '1s'\nusage_every = '1s'".to_owned());
        }
        lines.push(setup.agent_limits.to_owned());
        lines.push(format!("subtract_outside_use = {}", setup.subtracts_outside_use));
        // Only a test that sets this limit may depend on how full this machine's disk is.
        if !setup.agent_limits.contains("clean_below") {
            lines.push("clean_below = '1M'".to_owned());
        }
        self.sandbox.write(&format!("{file_name}.toml"), lines.join("\n") + "\n");
    }

    fn nvml_library(&self) -> PathBuf {
        if !self.setup.has_cuda {
            return stand_in_nvml();
        }
        self.sandbox.install_cuda()
    }

    /// Sets what the stand-in NVML reports on a node from now on.
    pub fn script_gpus(&self, node: &str, script: &Script) {
        self.sandbox.write(&format!("{node}.gpus"), serde_json::to_vec(script).unwrap());
    }

    /// Raises Xids, each given with its GPU's index. Returns when the node's agent has taken them.
    pub fn raise_xids(&self, node: &str, xids: &[(usize, u64)]) {
        let file = self
            .sandbox
            .write(&format!("{node}.gpus{XIDS_SUFFIX}"), serde_json::to_vec(xids).unwrap());
        until("the Xids are taken", || !file.exists());
    }

    pub fn metrics_address(&self, node: &str) -> SocketAddr {
        (self.host, METRICS_PORT + u16::from(node.as_bytes()[0])).into()
    }

    /// A free address for a server that the test starts.
    pub fn spare_address(&self) -> SocketAddr {
        (self.host, METRICS_PORT).into()
    }

    /// The process id, as seen from outside, of the init of a job's latest container.
    pub fn pid_of(&self, job: &str) -> u32 {
        let attempt = self.admin.until_job(job, "state", "running")["tasks"][0]["attempt"].take();
        let is_latest = |name: &String| name.ends_with(&format!("-{job}-0-{attempt}"));
        let container = self.sandbox.containers().into_iter().find(is_latest).unwrap();
        crate::docker(&["inspect", "--format", "{{.State.Pid}}", &container])
            .trim()
            .parse()
            .unwrap()
    }

    /// Sends a GET to the API as alice, and parses the answer.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let token = format!("Bearer {}", self.token("alice"));
        let (status, body) =
            self.rest(&format!("/api/v1/{path}"), &[("authorization", &token)], None);
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    /// Waits until a finished job has been copied to history.
    #[track_caller]
    pub fn until_history_has_a_job(&self) {
        let token = format!("Bearer {}", self.admin_link().token.unwrap().0);
        until("history has a job", || {
            let path = "/api/v1/history?within_s=3600";
            self.rest(path, &[("authorization", &token)], None).1.starts_with("[{")
        });
    }

    pub fn add_user(&self, name: &str, uid: u32) -> Cli {
        let home = self.sandbox.path(&format!("home-{name}"));
        fs::create_dir(&home).unwrap();
        chown(&home, Some(uid), Some(uid)).unwrap();
        let add =
            ["user", "add", name, "--uid", &uid.to_string(), "--home", home.to_str().unwrap()];
        self.log_in(name, &self.admin.call(&add).ok()).with_env("HOME", home)
    }

    pub fn log_in(&self, name: &str, token: &str) -> Cli {
        let cli = self.sandbox.cli(Some(self.sandbox.path(&format!("{name}-login.toml"))));
        cli.call(&["login", token]).ok();
        cli
    }

    pub fn start_agent(&mut self, name: &'static str) {
        self.agents.insert(name, spawn_daemon(&self.sandbox, "agent", name));
    }

    pub fn kill_agent(&mut self, name: &str) {
        self.agents.remove(name).unwrap().kill();
    }

    pub fn spawn_coordinator(&self) -> Process {
        spawn_daemon(&self.sandbox, "coordinator", "coordinator")
    }

    pub fn start_coordinator(&mut self) {
        self.coordinator = self.spawn_coordinator();
        self.coordinator.until_output("serving");
    }

    pub fn start_nats(&mut self) {
        self.nats = spawn_nats(&self.sandbox);
    }

    pub fn shared(&self, name: &str) -> PathBuf {
        self.sandbox.path("shared").join(name)
    }

    /// Creates a file in the shared directory, which releases the jobs that wait for it.
    pub fn open_gate(&self, name: &str) {
        fs::write(self.shared(name), "").unwrap();
    }

    #[track_caller]
    pub fn apply_policy(&self, text: &str) {
        fs::write(self.shared("policy.toml"), text).unwrap();
        self.admin.call(&["policy", "apply", "policy.toml"]).ok();
    }

    pub fn rest_address(&self) -> SocketAddr {
        (self.host, REST_PORT).into()
    }

    pub fn link(&self, user: &str) -> ApiEndpoint {
        self.link_of(&format!("{user}-login.toml"))
    }

    pub fn token(&self, user: &str) -> String {
        self.link(user).token.unwrap().0
    }

    /// Sends a GET, or a POST if there is a body. Returns the status and the answer.
    pub fn rest(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: Option<&Value>,
    ) -> (u16, String) {
        self.request(if body.is_some() { "POST" } else { "GET" }, path, headers, body)
    }

    pub fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Option<&Value>,
    ) -> (u16, String) {
        self.fetch(method, &format!("http://{}{path}", self.rest_address()), headers, body).unwrap()
    }

    /// Sends a request to any URL. Returns `None` if nothing answers.
    pub fn fetch(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Option<(u16, String)> {
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let mut request = http.request(method.parse().unwrap(), url);
        if let Some(body) = body {
            request = request.json(body);
        }
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        self.runtime.block_on(async {
            let response = request.send().await.ok()?;
            Some((response.status().as_u16(), response.text().await.unwrap()))
        })
    }

    pub fn nats_url(&self) -> String {
        format!("nats://{}:{NATS_PORT}", self.host)
    }

    /// Options to connect to NATS as `coordinator`, as `monitor`, or as the node of this name.
    pub fn nats_options(&self, user: &str) -> async_nats::ConnectOptions {
        let pass = match user {
            "coordinator" => self.keys().coordinator_credentials().unwrap(),
            "monitor" => bus::NatsCredentials::from_file(
                &self.admin.call(&["token", "create", "--monitor"]).ok(),
            )
            .unwrap(),
            node => Credential::require(&self.agent_state(node)).unwrap().nats_credentials(),
        };
        bus::options(None, move || pass.clone()).unwrap()
    }
}
