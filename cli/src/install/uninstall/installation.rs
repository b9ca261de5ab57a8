//! The roles that this machine has, and what is running for them.

use std::{io, net::TcpListener, os::unix::net::UnixStream, path::Path, time::Duration};

use remuda_agent::node::uninstall::InstalledNode;
use remuda_client::{Client, Credential, routes};
use remuda_common::{
    base::{error::UserError, ids::NodeName},
    job::state::JobState,
};
use remuda_coordinator::{ha::Membership, nats::server_config::client_address};
use tokio::time::timeout;

use crate::{
    install::services::Systemd,
    local::{
        files,
        paths::{Paths, socket_endpoint},
    },
};

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

/// What `init` and `join` have set up on this machine.
pub struct Installation {
    pub paths: Paths,
    pub systemd: Option<Systemd>,
    pub head: Option<remuda_coordinator::Config>,
    pub has_other_heads: bool,
    pub node: Option<InstalledNode>,
    /// The names under which this machine has joined, as a node and as a login host.
    pub machine_names: Vec<NodeName>,
}

impl Installation {
    pub fn find() -> anyhow::Result<Self> {
        let paths = Paths::find();
        let mut head = None;
        let mut has_other_heads = false;
        if paths.coordinator_file.exists() {
            let config: remuda_coordinator::Config = files::read_toml(&paths.coordinator_file)?;
            has_other_heads = Membership::load(&config.state_dir)?
                .is_some_and(|membership| membership.roster.is_shared());
            head = Some(config);
        }
        let agent_config = if paths.agent_file.exists() {
            files::read_toml(&paths.agent_file)?
        } else {
            remuda_agent::Config::new(paths.state.join("agent"))
        };
        let mut machine_names = Vec::new();
        for directory in [&agent_config.state_dir, &paths.relay_state()] {
            machine_names.extend(Credential::load(directory)?.map(|credential| credential.name));
        }
        machine_names.dedup();
        Ok(Self {
            systemd: Systemd::find(&paths),
            node: InstalledNode::find(&agent_config)?,
            paths,
            head,
            has_other_heads,
            machine_names,
        })
    }

    /// The socket of the coordinator, or else of the relay.
    fn socket(&self) -> &Path {
        self.head.as_ref().and_then(|head| head.socket.as_ref()).unwrap_or(&self.paths.socket)
    }

    /// How many running jobs would be left with no head. A coordinator that does not answer counts
    /// none, since its jobs have no head already.
    pub async fn jobs_that_need_this_head(&self) -> anyhow::Result<u64> {
        if self.head.is_none()
            || self.has_other_heads
            || UnixStream::connect(self.socket()).is_err()
        {
            return Ok(0);
        }
        let client = Client::new(socket_endpoint(self.socket()))?;
        let Ok(Ok(status)) = timeout(STATUS_TIMEOUT, client.call(routes::status())).await else {
            return Ok(0);
        };
        let counts =
            [JobState::Starting, JobState::Running].map(|state| status.totals.jobs.get(&state));
        Ok(counts.into_iter().flatten().sum())
    }

    fn is_nats_running(&self) -> anyhow::Result<bool> {
        let Some(head) = &self.head else { return Ok(false) };
        if !self.paths.state.join("nats").exists() {
            return Ok(false);
        }
        let bound = TcpListener::bind(client_address(head)?);
        Ok(bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))
    }

    /// Fails if a service runs that systemd does not manage, and that would write its files again.
    pub fn require_stopped(&self) -> anyhow::Result<()> {
        let mut running = Vec::new();
        if self.node.as_ref().is_some_and(|node| remuda_agent::is_running(&node.state_dir)) {
            running.push("`remuda agent`");
        }
        if UnixStream::connect(self.socket()).is_ok() {
            running.push(if self.head.is_some() {
                "`remuda coordinator`"
            } else {
                "`remuda relay`"
            });
        }
        if self.is_nats_running()? {
            running.push("`remuda nats`");
        }
        if running.is_empty() {
            return Ok(());
        }
        Err(UserError::new(format!("still running outside systemd: {}", running.join(", ")))
            .hint("stop each in the way that you started it, and run this again")
            .into())
    }
}
