//! Checks that the store can move to three heads, before the first head stops serving for the move.

use std::time::Duration;

use anyhow::{Context, ensure};
use remuda_common::{
    base::units::Bytes,
    protocol::heads::{Head, Roster},
};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::{
    config::Config,
    nats::{
        connection::{Bus, Login, Traffic},
        server_config,
    },
    util::disk::free_space,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// From this version on, servers with empty Raft logs elect a leader only if all three vote. The two new
/// servers then have no leader until the first head's server has joined them.
const FIRST_VERSION_TO_NEED_ALL_VOTES: [u64; 3] = [2, 12, 0];

/// A check of the two new heads' servers, and of the first head's port and disk.
pub(super) struct ReadinessCheck<'a> {
    pub config: &'a Config,
    pub login: &'a Login,
    pub system_login: &'a Login,
    pub roster: &'a Roster,
}

impl ReadinessCheck<'_> {
    /// Fails with what the move is still waiting for. It changes nothing.
    pub async fn run(&self) -> anyhow::Result<()> {
        let [_, second, third] = &self.roster.heads[..] else {
            anyhow::bail!("the cluster does not have three heads");
        };
        let port = server_config::route_address(self.config)?;
        TcpListener::bind(port)
            .await
            .with_context(|| format!("port {} is not free on the first head", port.port()))?;
        for other in [second, third] {
            check_route_port(other).await?;
        }
        let (second_bus, third_bus) = tokio::try_join!(self.connect(second), self.connect(third))?;
        let found_each_other = async {
            tokio::try_join!(self.check_route(second, third), self.check_route(third, second))?;
            // Older servers can elect a leader by themselves, which also shows that neither is mute.
            if !needs_all_votes(&second_bus) && !needs_all_votes(&third_bus) {
                tokio::try_join!(check_leader(&second_bus), check_leader(&third_bus))?;
            }
            anyhow::Ok(())
        };
        found_each_other.await.context("the new heads' nats-servers have not found each other")?;
        self.check_disk().await
    }

    /// Connects to another head's server with remuda's own account.
    async fn connect(&self, other: &Head) -> anyhow::Result<Bus> {
        let login = login_at(self.login, other);
        let bus = in_time(async { Ok(Bus::connect(&login, Traffic::Monitoring).await?) })
            .await
            .with_context(|| {
                format!("cannot use the nats-server of {} at {}", other.name, login.urls)
            })?;
        ensure!(
            bus.client.server_info().cluster == self.roster.group,
            "`remuda nats` on {} has not restarted its server yet",
            other.name
        );
        Ok(bus)
    }

    /// Asks the server of `to` about itself by way of the server of `from`. That needs a route between the
    /// two, but no Raft leader.
    async fn check_route(&self, from: &Head, to: &Head) -> anyhow::Result<()> {
        let login = login_at(self.system_login, from);
        let ask = async {
            let client = Bus::connect(&login, Traffic::System).await?.client;
            let filter = json!({ "server_name": to.id }).to_string();
            let answer = client.request("$SYS.REQ.SERVER.PING.VARZ", filter.into()).await?;
            Ok(serde_json::from_slice::<Value>(&answer.payload)?)
        };
        let answer = in_time(ask)
            .await
            .with_context(|| format!("{} does not hear {}", from.name, to.name))?;
        ensure!(answer["server"]["jetstream"] == true, "JetStream is not running on {}", to.name);
        Ok(())
    }

    async fn check_disk(&self) -> anyhow::Result<()> {
        let measure = async {
            let bus = Bus::connect(self.login, Traffic::Monitoring).await?;
            let stored = Bytes(bus.jetstream().query_account().await?.storage);
            Ok((stored, free_space(&self.config.state_dir).await?))
        };
        let (stored, free) =
            in_time(measure).await.context("cannot measure the first head's store")?;
        let needed = stored + stored + self.config.limits.least_free_disk;
        ensure!(
            free >= needed,
            "the first head needs {needed} free, for a backup and a second store"
        );
        Ok(())
    }
}

async fn in_time<T>(request: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    timeout(ANSWER_TIMEOUT, request).await.ok().context("no answer came in time")?
}

async fn check_route_port(other: &Head) -> anyhow::Result<()> {
    let route = server_config::route_of(other)?;
    let reached = timeout(ANSWER_TIMEOUT, TcpStream::connect(&route)).await;
    ensure!(
        matches!(reached, Ok(Ok(_))),
        "{route} cannot be reached; start remuda-nats on {}, and open that port",
        other.name
    );
    Ok(())
}

fn needs_all_votes(bus: &Bus) -> bool {
    server_config::is_at_least(&bus.client.server_info().version, FIRST_VERSION_TO_NEED_ALL_VOTES)
}

async fn check_leader(bus: &Bus) -> anyhow::Result<()> {
    let ask = async { Ok(bus.jetstream().query_account().await?) };
    in_time(ask).await.context("they have elected no leader")?;
    Ok(())
}

/// The same credential, for another head's server.
fn login_at(login: &Login, other: &Head) -> Login {
    Login { urls: other.nats.clone().unwrap_or_default(), ..login.clone() }
}
