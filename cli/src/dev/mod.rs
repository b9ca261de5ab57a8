//! `dev`: NATS, a coordinator and agents on one machine, on loopback.

mod demo;
mod directory;
mod nats;

use std::{
    env,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use futures_util::future::try_join_all;
use remuda_agent::{STILL_PROBING, gpu::FakeGpus};
use remuda_client::Credential;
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
    client::{Client, login},
    commands::cluster::portal,
    local::{
        files,
        logging::{set_log_level, start_logging},
        paths::coordinator_directory,
        signals::Interrupts,
    },
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to keep the state. By default, ~/.local/state/remuda/dev, or `demo` beside it
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The port for REST; 0 picks a free one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Pretend that each node has GPUs: `4`, or `A100:80G:4,T4:16G:1`
    #[arg(long, value_name = "SPEC")]
    fake_gpus: Option<FakeGpus>,
    /// How many nodes to pretend, each with 4 GPUs unless --fake-gpus says otherwise
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    fake_nodes: Option<u8>,
    /// Keep fake nodes busy with the jobs of three made-up teams, to look at in the portal
    #[arg(long)]
    demo: bool,
    /// A program that, like a display server, withholds no GPU
    #[arg(long, value_name = "PROGRAM")]
    gpu_service: Vec<String>,
    /// Run nats-server from this Docker image, even if one is installed
    #[arg(long, value_name = "IMAGE")]
    nats_image: Option<String>,
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// The port of the last start, or 0 if that has been taken.
fn if_free(port: u16) -> u16 {
    if TcpListener::bind(loopback(port)).is_ok() { port } else { 0 }
}

fn cause(end: End) -> anyhow::Error {
    match end {
        End::Again(why) => why.context("start `remuda dev` again"),
        End::ForGood(error) => error,
    }
}

struct Dev {
    keys: Keys,
    folder: Directory,
    nodes: Vec<NodeName>,
    fake_gpus: Option<FakeGpus>,
    gpu_services: Vec<String>,
    is_demo: bool,
}

pub async fn run(mut args: Args) -> anyhow::Result<()> {
    start_logging();
    if args.demo {
        args.fake_nodes.get_or_insert(demo::NODES);
        args.fake_gpus = Some(args.fake_gpus.map_or(demo::GPUS.parse(), Ok)?.pretending_use());
    }
    let own = |dev: PathBuf| if args.demo { dev.with_file_name("demo") } else { dev };
    let root = args.dir.or_else(|| login::default_dev_directory().map(own));
    let root = root.ok_or_else(|| UserError::new("there is no home folder").hint("give --dir"))?;
    let default_fakes = args.fake_nodes.map(|_| "4".parse()).transpose()?;
    let fake_gpus = args.fake_gpus.or(default_fakes);
    let nodes = match fake_gpus {
        Some(_) => {
            (1..=args.fake_nodes.unwrap_or(1)).map(|n| format!("fake-{n}").parse()).collect()
        }
        None => remuda_agent::default_node_name().map(|name| vec![name]),
    };
    let folder = Directory::open(&root)?;
    let mut dev = Dev {
        keys: Keys::open(&coordinator_directory(&folder.root))?,
        folder,
        nodes: nodes?,
        fake_gpus,
        gpu_services: args.gpu_service,
        is_demo: args.demo,
    };

    let remembered = &mut dev.folder.remembered;
    let port = if args.port == 0 { if_free(remembered.port) } else { args.port };
    let listener = remuda_coordinator::listen(loopback(port)).await?;
    remembered.port = listener.local_addr()?.port();
    remembered.nats_port = if_free(remembered.nats_port);
    let program = Program::find(args.nats_image, format!("remuda-nats-{}", remembered.id)).await;
    dev.folder.save()?;
    let nats_config = dev.write_nats_config()?;
    let mut server = Server::start(&program, &nats_config).await?;
    // From here on, a restart of the server keeps the port that it has just been given.
    dev.folder.remembered.nats_port = server.address.port();
    dev.folder.save()?;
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
    dev.folder.withdraw()?;
    stopped
}

impl Dev {
    fn nats_url(&self) -> String {
        format!("nats://{}", loopback(self.folder.remembered.nats_port))
    }

    /// At each start, since the ports may have changed.
    async fn join(
        &self,
        admin: &Client,
        node: &NodeName,
        shared: &[PathBuf],
    ) -> anyhow::Result<remuda_agent::Config> {
        let directory = self.folder.state("nodes").join(node.as_str());
        let mut credential = match Credential::load(&directory)? {
            Some(mut own) if own.check_machine(&directory).is_ok() => {
                own.url.clone_from(&admin.link.url);
                own.renew().await.ok().map(|()| own)
            }
            _ => None,
        };
        if credential.is_none() {
            credential
                .insert(Credential::new(
                    MachineKind::Node,
                    node.clone(),
                    self.keys.issuer_text(),
                    &admin.link,
                )?)
                .enrol(admin)
                .await?;
        }
        credential.iter().try_for_each(|own| own.save(&directory))?;
        Ok(remuda_agent::Config {
            address: Some(Ipv4Addr::LOCALHOST.into()),
            hidden: self.folder.hidden(),
            // The directory that it was started in may well be deleted.
            not_mounted: shared.to_vec(),
            fake_gpus: self.fake_gpus.clone(),
            gpu_services: self.gpu_services.clone(),
            set_log_level: Some(set_log_level),
            ..remuda_agent::Config::new(directory)
        })
    }

    fn write_nats_config(&self) -> anyhow::Result<PathBuf> {
        let listen = loopback(self.folder.remembered.nats_port);
        let store = self.folder.state("nats");
        let config = server_config::render(listen, &store, &self.keys, None)?;
        let path = store.join("server.conf");
        files::write_private(&path, &serde_json::to_string_pretty(&config)?)?;
        Ok(path)
    }

    async fn serve(&self, listener: tokio::net::TcpListener) -> anyhow::Result<()> {
        let founder = login::own_identity()?;
        let directories = [founder.home.clone(), Some(env::temp_dir()), env::current_dir().ok()];
        let directories = directories
            .into_iter()
            .flatten()
            .flat_map(|path| [path.canonicalize().ok(), Some(path)]);
        let config = remuda_coordinator::Config {
            listen: listener.local_addr()?,
            state_dir: coordinator_directory(&self.folder.root),
            socket: None,
            tls: None,
            text: None,
            set_log_level: Some(set_log_level),
            nats: self.nats_url(),
            shared: directories
                .flatten()
                .filter(|directory| check_shareable(directory).is_ok())
                .collect(),
            homes: true,
            login_hosts: Vec::new(),
            url: None,
            ports: None,
            store: remuda_coordinator::StoreConfig::default(),
            limits: remuda_coordinator::Limits::default(),
            allow_root: founder.uid == 0,
        };
        let shared = config.shared.clone();
        let mut coordinator =
            Coordinator::start(config, listener, founder, remuda_portal::router).await?;
        coordinator.until_it_serves().await.map_err(cause)?;
        let client = Client::new(coordinator.admin.clone())?;
        let agents = try_join_all(self.nodes.iter().map(|node| self.join(&client, node, &shared)))
            .await?
            .into_iter()
            .map(remuda_agent::run);
        tokio::select! {
            end = coordinator.end() => Err(cause(end)),
            Err(error) = try_join_all(agents) => Err(error),
            Err(error) = self.announce_and_play(&client) => Err(error),
        }
    }

    async fn announce_and_play(&self, client: &Client) -> anyhow::Result<()> {
        let nodes = self.until_the_nodes_speak(client).await?;
        let demo =
            if self.is_demo { Some(demo::Demo::set_up(client, &nodes).await?) } else { None };
        self.announce(client, &nodes).await?;
        match demo {
            Some(demo) => demo.play(client).await,
            None => Ok(()),
        }
    }

    /// Waits until every node has said what it has.
    async fn until_the_nodes_speak(&self, client: &Client) -> anyhow::Result<Vec<NodeView>> {
        let has_spoken = |node: &NodeView| {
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
            nodes = client.call(client.get("nodes")).await?;
            nodes.retain(has_spoken);
        }
        Ok(nodes)
    }

    /// Publishes the logins.
    async fn announce(&self, client: &Client, nodes: &[NodeView]) -> anyhow::Result<()> {
        let link = portal::link(client).await?;
        let monitor =
            format!("NATS_URL={}\n\n{}", self.nats_url(), self.keys.own_monitor_pass()?.to_file());
        files::write_private(&self.folder.monitor_file(), &monitor)?;
        if login::running_dev_link().is_some_and(|other| other.exists()) {
            output::note(
                "from now on your commands go to this cluster, and not to your other `remuda dev`",
            );
        }
        if let Err(error) = self.folder.advertise() {
            tracing::warn!("commands will need REMUDA_CONFIG to find this cluster: {error}");
        }
        login::save(&self.folder.client_file(), &client.link)?;

        let gpus: u32 = nodes.iter().map(|node| node.gpus_total).sum();
        let kind = if self.fake_gpus.is_some() { "fake GPU" } else { "GPU" };
        let nodes = counted(nodes.len(), "node");
        let url = &client.link.url;
        output::note(format_args!("ready at {url}, with {nodes} and {}", counted(gpus, kind)));
        output::note(format_args!("its login is {}", self.folder.client_file().display()));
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
