//! `dev`: NATS, a coordinator and agents on one machine, on loopback.

mod demo;
mod directory;
mod nats;

use std::{
    env,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::try_join_all;
use remuda_agent::{STILL_PROBING, gpu::FakeGpus};
use remuda_client::{Client, Credential, routes};
use remuda_common::{
    api::nodes::NodeView,
    base::{error::UserError, ids::NodeName, text::counted},
    job::directories::check_shareable,
    node::state::NodeState,
    protocol::enrollment::MachineKind,
};
use remuda_coordinator::{Coordinator, DEFAULT_PORT, End, Keys, nats::server_config};

use self::{
    directory::Directory,
    nats::{Program, Server},
};
use crate::{
    client::login,
    commands::cluster::portal,
    local::{
        account::own_identity,
        files,
        logging::{set_log_level, start_logging},
        paths::dev_coordinator_directory,
        signals::Interrupts,
    },
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to keep the state [default: ~/.local/state/remuda/dev, or ~/.local/state/remuda/demo with --demo]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The port for REST. 0 picks a free port
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Give each node fake GPUs: `4`, or `A100:80G:4,T4:16G:1`
    #[arg(long, value_name = "SPEC")]
    fake_gpus: Option<FakeGpus>,
    /// How many fake nodes to run, each with 4 GPUs unless --fake-gpus says otherwise
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    fake_nodes: Option<u8>,
    /// Keep fake nodes busy with the jobs of three made-up teams, so that the portal has something to show
    #[arg(long)]
    demo: bool,
    /// A program that may use a GPU without making it unavailable to jobs, such as a display server
    #[arg(long, value_name = "PROGRAM")]
    gpu_service: Vec<String>,
    /// Run nats-server from this Docker image, even if one is installed
    #[arg(long, value_name = "IMAGE")]
    nats_image: Option<String>,
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// The given port if it is free, and otherwise 0, which lets the system pick one.
fn if_free(port: u16) -> u16 {
    if TcpListener::bind(loopback(port)).is_ok() { port } else { 0 }
}

fn end_error(end: End) -> anyhow::Error {
    match end {
        End::Again(why) => why.context("start `remuda dev` again"),
        End::ForGood(error) => error,
    }
}

/// A development cluster, apart from its nats-server.
struct Dev {
    keys: Keys,
    directory: Directory,
    nodes: Vec<NodeName>,
    fake_gpus: Option<FakeGpus>,
    gpu_services: Vec<String>,
    is_demo: bool,
}

impl Args {
    fn directory(&self) -> Result<PathBuf, UserError> {
        if let Some(directory) = &self.dir {
            return Ok(directory.clone());
        }
        let default = login::default_dev_directory()
            .ok_or_else(|| UserError::new("there is no home directory").hint("give --dir"))?;
        Ok(if self.demo { default.with_file_name("demo") } else { default })
    }

    /// The GPUs of each fake node, or `None` for one node with this machine's real GPUs.
    fn fake_gpus(&self) -> anyhow::Result<Option<FakeGpus>> {
        let gpus: FakeGpus = match &self.fake_gpus {
            Some(gpus) => gpus.clone(),
            None if self.demo => demo::GPUS.parse()?,
            None if self.fake_nodes.is_some() => "4".parse()?,
            None => return Ok(None),
        };
        Ok(Some(if self.demo { gpus.pretending_use() } else { gpus }))
    }

    fn fake_node_names(&self) -> Result<Vec<NodeName>, UserError> {
        let count = self.fake_nodes.unwrap_or(if self.demo { demo::NODES } else { 1 });
        (1..=count).map(|number| format!("fake-{number}").parse()).collect()
    }
}

/// The directories that jobs may use: the user's home, the temporary directory and the current one, each
/// also by its real path.
fn shared_directories(home: Option<PathBuf>) -> Vec<PathBuf> {
    let mut shared = Vec::new();
    for directory in [home, Some(env::temp_dir()), env::current_dir().ok()].into_iter().flatten() {
        shared.extend(directory.canonicalize().ok());
        shared.push(directory);
    }
    shared.retain(|directory| check_shareable(directory).is_ok());
    shared
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    start_logging();
    let fake_gpus = args.fake_gpus()?;
    let directory = Directory::open(&args.directory()?)?;
    let keys = Keys::open(&dev_coordinator_directory(&directory.root))?;
    let nodes = if fake_gpus.is_some() {
        args.fake_node_names()?
    } else {
        vec![remuda_agent::default_node_name()?]
    };
    let mut dev = Dev {
        keys,
        directory,
        nodes,
        fake_gpus,
        gpu_services: args.gpu_service,
        is_demo: args.demo,
    };

    let saved = &mut dev.directory.saved;
    let port = if args.port == 0 { if_free(saved.port) } else { args.port };
    let listener = remuda_coordinator::listen(loopback(port)).await?;
    saved.port = listener.local_addr()?.port();
    saved.nats_port = if_free(saved.nats_port);
    let program = Program::find(args.nats_image, format!("remuda-nats-{}", saved.id)).await;
    dev.directory.save()?;
    let nats_config = dev.write_nats_config()?;
    let mut server = Server::start(&program, &nats_config).await?;
    // From here on, a restart of the server keeps the port that it has just been given.
    dev.directory.saved.nats_port = server.address.port();
    dev.directory.save()?;
    dev.write_nats_config()?;

    let mut interrupts = Interrupts::catch()?;
    let stopped = tokio::select! {
        stopped = dev.serve(listener) => stopped,
        stopped = server.keep_running(&program, &nats_config) => stopped,
        () = interrupts.next() => {
            output::note("stopping; jobs that are running go on, and the next `remuda dev` here adopts them");
            Ok(())
        }
    };
    server.stop(&program).await?;
    dev.directory.withdraw()?;
    stopped
}

/// A node's credential from an earlier start, if it still works. Whatever is wrong with one, a new
/// credential replaces it.
async fn renewed_credential(
    admin: &Client,
    directory: &Path,
) -> anyhow::Result<Option<Credential>> {
    let Some(mut credential) = Credential::load(directory)? else { return Ok(None) };
    credential.url.clone_from(&admin.endpoint().url);
    let works = credential.check_machine(directory).is_ok() && credential.renew().await.is_ok();
    Ok(works.then_some(credential))
}

impl Dev {
    fn nats_url(&self) -> String {
        format!("nats://{}", loopback(self.directory.saved.nats_port))
    }

    /// Joins a node to the cluster, and gives its agent's configuration. This happens at every start,
    /// since the ports may have changed.
    async fn join(
        &self,
        admin: &Client,
        node: &NodeName,
        shared: &[PathBuf],
    ) -> anyhow::Result<remuda_agent::Config> {
        let directory = self.directory.state("nodes").join(node.as_str());
        let credential = match renewed_credential(admin, &directory).await? {
            Some(credential) => credential,
            None => {
                let issuer = self.keys.issuer_text();
                let mut credential =
                    Credential::new(MachineKind::Node, node.clone(), issuer, admin.endpoint())?;
                credential.enroll(admin).await?;
                credential
            }
        };
        credential.save(&directory)?;
        Ok(remuda_agent::Config {
            address: Some(Ipv4Addr::LOCALHOST.into()),
            hidden: self.directory.hidden(),
            // The directory that `dev` was started in may be deleted, which must not make the node faulty.
            not_mounted: shared.to_vec(),
            fake_gpus: self.fake_gpus.clone(),
            gpu_services: self.gpu_services.clone(),
            set_log_level: Some(set_log_level),
            ..remuda_agent::Config::new(directory)
        })
    }

    fn write_nats_config(&self) -> anyhow::Result<PathBuf> {
        let listen = loopback(self.directory.saved.nats_port);
        let store = self.directory.state("nats");
        let config = server_config::render(listen, &store, &self.keys, None)?;
        let path = store.join("server.conf");
        files::write_private(&path, &serde_json::to_string_pretty(&config)?)?;
        Ok(path)
    }

    async fn serve(&self, listener: tokio::net::TcpListener) -> anyhow::Result<()> {
        let founder = own_identity()?;
        let shared = shared_directories(founder.home.clone());
        let config = remuda_coordinator::Config {
            listen: listener.local_addr()?,
            state_dir: dev_coordinator_directory(&self.directory.root),
            socket: None,
            tls: None,
            text: None,
            set_log_level: Some(set_log_level),
            nats: self.nats_url(),
            shared: shared.clone(),
            homes: true,
            login_hosts: Vec::new(),
            url: None,
            ports: None,
            store: remuda_coordinator::StoreConfig::default(),
            limits: remuda_coordinator::Limits::default(),
            allow_root: founder.uid == 0,
        };
        let mut coordinator =
            Coordinator::start(config, listener, founder, remuda_portal::router).await?;
        coordinator.until_it_serves().await.map_err(end_error)?;
        let client = Client::new(coordinator.admin.clone())?;
        let joins = self.nodes.iter().map(|node| self.join(&client, node, &shared));
        let agents = try_join_all(joins).await?.into_iter().map(remuda_agent::run);
        tokio::select! {
            end = coordinator.end() => Err(end_error(end)),
            Err(error) = try_join_all(agents) => Err(error),
            Err(error) = self.announce_and_run_demo(&client) => Err(error),
        }
    }

    async fn announce_and_run_demo(&self, client: &Client) -> anyhow::Result<()> {
        let nodes = self.wait_for_nodes(client).await?;
        let demo =
            if self.is_demo { Some(demo::Demo::set_up(client, &nodes).await?) } else { None };
        self.announce(client, &nodes).await?;
        if let Some(demo) = demo {
            demo.run(client).await;
        }
        Ok(())
    }

    /// Waits until every node has reported its GPUs.
    async fn wait_for_nodes(&self, client: &Client) -> anyhow::Result<Vec<NodeView>> {
        let has_reported = |node: &NodeView| {
            self.nodes.contains(&node.name)
                && matches!(
                    node.state,
                    NodeState::Ready | NodeState::Faulty | NodeState::Draining | NodeState::Drained
                )
                && node.reason.as_deref() != Some(STILL_PROBING)
        };
        let mut nodes: Vec<NodeView> = Vec::new();
        while nodes.len() < self.nodes.len() {
            tokio::time::sleep(Duration::from_millis(20)).await;
            nodes = client.call(routes::list_nodes()).await?;
            nodes.retain(has_reported);
        }
        Ok(nodes)
    }

    /// Writes the logins, and tells the user that the cluster is ready.
    async fn announce(&self, client: &Client, nodes: &[NodeView]) -> anyhow::Result<()> {
        let link = portal::login_link(client).await?;
        let monitor = format!(
            "NATS_URL={}\n\n{}",
            self.nats_url(),
            self.keys.dev_monitor_credentials()?.to_file()
        );
        files::write_private(&self.directory.monitor_file(), &monitor)?;
        if login::running_dev_link().is_some_and(|other| other.exists()) {
            output::note(
                "from now on your commands go to this cluster, and not to your other `remuda dev`",
            );
        }
        if let Err(error) = self.directory.advertise() {
            tracing::warn!("commands will need REMUDA_CONFIG to find this cluster: {error}");
        }
        login::save(&self.directory.client_file(), client.endpoint())?;

        let gpus: u32 = nodes.iter().map(|node| node.gpus_total).sum();
        let kind = if self.fake_gpus.is_some() { "fake GPU" } else { "GPU" };
        let nodes = counted(nodes.len(), "node");
        let url = &client.endpoint().url;
        output::note(format_args!("ready at {url}, with {nodes} and {}", counted(gpus, kind)));
        output::note(format_args!("its login is {}", self.directory.client_file().display()));
        output::note(format_args!("the portal is at {link}"));
        output::note("that link works once; `remuda portal` makes another");
        output::note(match gpus {
            0 => {
                "in another terminal, try `remuda run -- hostname`; --fake-gpus 4 would pretend GPUs"
            }
            _ => "in another terminal, try `remuda run --gpus 1 -- printenv REMUDA_GPUS`",
        });
        Ok(())
    }
}
