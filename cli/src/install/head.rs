//! The head's files and services, which `init`, `join --head` and `restore` put in place.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use remuda_client::{
    bus::servers,
    files::{PUBLIC, private_directory},
};
use remuda_common::{
    api::status::Status,
    base::{
        error::{UserError, quoted},
        url::WebUrl,
    },
};
use remuda_coordinator::{
    Config, DEFAULT_PORT, Keys,
    auth::tls,
    nats::server_config::{client_address, route_address},
};
use tokio::time::{Instant, sleep};

use super::{
    config_file::Settings,
    services::{self, COORDINATOR, NATS, Systemd, USER, write_if_changed},
};
use crate::{
    client::Client,
    local::{
        nats_server,
        paths::{Paths, socket_link},
    },
};

/// Not NATS's usual one, which a distribution's own nats-server takes when it is installed.
pub const NATS_PORT: u16 = 7462;
pub const FIRST_LINES: &str = "# remuda's docs/reference/configuration.md explains each key. Restart the coordinator after a change.\n";
/// It may hold the keys to S3.
const FOR_THE_GROUP: u32 = 0o640;

#[derive(clap::Args)]
pub struct Address {
    /// The name or address by which every machine reaches this one. By default, that of its default route
    #[arg(long, value_name = "HOST")]
    pub address: Option<String>,
    /// For REST. By default, 7460
    #[arg(long, value_parser = clap::value_parser!(u16).range(1024..))]
    pub port: Option<u16>,
    /// For the head's own NATS. By default, 7462
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1024..65535))]
    pub nats_port: Option<u16>,
}

impl Address {
    pub fn is_stated(&self) -> bool {
        self.address.is_some() || self.port.is_some() || self.nats_port.is_some()
    }

    /// What is not stated stays as the file has it.
    pub fn apply(
        &self,
        settings: &mut Settings,
        paths: &Paths,
        has_own_nats: bool,
    ) -> Result<(), UserError> {
        let known_host = settings
            .text_of("url")
            .and_then(|url| Some(url.parse::<WebUrl>().ok()?.host().to_owned()));
        let is_new = known_host.is_none();
        let host = self
            .address
            .clone()
            .or(known_host)
            .or_else(|| Some(remuda_agent::likely_address()?.to_string()));
        let host = host.ok_or_else(|| {
            UserError::new("this machine has no address but loopback").hint("give `--address`")
        })?;
        let host = host.trim().trim_matches(['[', ']']).to_lowercase();
        if rustls::pki_types::ServerName::try_from(&host[..]).is_err() {
            return Err(UserError::new(format!(
                "{} is neither a host name nor an address",
                quoted(&host)
            ))
            .hint("leave out any scheme and port"));
        }
        if host.parse().is_ok_and(|address: IpAddr| address.is_unspecified()) {
            return Err(UserError::new(format!("no machine can reach {host}"))
                .hint("give this machine's own address; it listens on all of them anyway"));
        }
        let (host, any) = match host.parse::<Ipv6Addr>() {
            Ok(_) => (format!("[{host}]"), IpAddr::from([0u16; 8])),
            Err(_) => (host, IpAddr::from([0u8; 4])),
        };
        if is_new || self.address.is_some() || self.port.is_some() {
            let known =
                settings.text_of("listen").and_then(|listen| listen.parse::<SocketAddr>().ok());
            let port = self.port.or(known.map(|listen| listen.port())).unwrap_or(DEFAULT_PORT);
            settings.set("listen", SocketAddr::new(any, port));
            settings.set("url", format!("https://{host}:{port}"));
        }
        if has_own_nats && (is_new || self.is_stated()) {
            let known =
                settings.text_of("nats").and_then(|urls| Some(servers(urls).ok()?.pop()?.port()));
            settings.set(
                "nats",
                format!("tls://{host}:{}", self.nats_port.or(known).unwrap_or(NATS_PORT)),
            );
        }
        settings.set_unless_stated("socket", paths.socket.display());
        settings.set_unless_stated("state_dir", paths.state.join("coordinator").display());
        Ok(())
    }
}

pub struct Head<'a> {
    paths: &'a Paths,
    settings: Settings,
    pub config: Config,
    /// None where the site has its own NATS.
    nats_server: Option<PathBuf>,
}

impl<'a> Head<'a> {
    /// Finds all that would make the setting up fail, and changes nothing.
    pub async fn check(
        paths: &'a Paths,
        settings: Settings,
        has_own_nats: bool,
    ) -> anyhow::Result<Self> {
        let config: Config = settings.read()?;
        config.check().map_err(|error| error.at(paths.coordinator_file.display()))?;
        if let Some(site) = &config.tls {
            site.load(&config.host()?)?;
            let mut files = [&site.certificate, &site.key].into_iter().chain(&site.authority);
            Systemd::find(paths).map_or(Ok(()), |systemd| {
                files.try_for_each(|file| systemd.require_readable(file))
            })?;
        }
        let s3_credentials = config.store.s3.as_ref().and_then(|s3| s3.credentials_file.as_ref());
        if let Some(file) = s3_credentials
            && let Some(systemd) = Systemd::find(paths)
        {
            systemd.require_readable(file)?;
        }
        if has_own_nats
            && [client_address(&config)?, route_address(&config)?].contains(&config.listen)
        {
            return Err(UserError::new("REST and NATS each need a port of their own")
                .hint("NATS also keeps the one after its own, for further heads")
                .into());
        }
        let nats_server = if has_own_nats { Some(nats_server::require().await?) } else { None };
        Ok(Self { paths, settings, config, nats_server })
    }

    pub async fn require_free_ports(&self) -> anyhow::Result<()> {
        let own_nats =
            self.nats_server.as_ref().map(|_| client_address(&self.config)).transpose()?;
        let mut held = Vec::new();
        for address in [self.config.listen].into_iter().chain(own_nats) {
            held.push(remuda_coordinator::listen(address).await?);
        }
        Ok(())
    }

    pub fn save_settings(&self) -> anyhow::Result<bool> {
        self.settings.save(FOR_THE_GROUP)
    }

    /// Says whether anything has changed.
    pub fn write(&self) -> anyhow::Result<bool> {
        let config = &self.config;
        Keys::open(&config.state_dir)?;
        let is_changed = self.save_settings()?;
        if let Some(authority) = tls::authority(config)? {
            write_if_changed(&self.paths.etc.join("authority.pem"), authority.as_bytes(), PUBLIC)?;
        }
        tls::renew(config, SystemTime::now().into())?;
        if self.nats_server.is_some() {
            private_directory(&self.paths.state.join("nats"))?;
        }
        Ok(is_changed)
    }

    pub fn client(&self) -> anyhow::Result<Client> {
        Client::new(socket_link(self.config.socket.as_ref().unwrap_or(&self.paths.socket)))
    }

    pub async fn answers(&self) -> anyhow::Result<bool> {
        let client = self.client()?;
        Ok(client.call::<Status>(client.get("status")).await.is_ok())
    }

    /// Says whether it runs now.
    pub async fn start(&self, is_changed: bool, patience: Duration) -> anyhow::Result<bool> {
        let systemd = Systemd::find(self.paths);
        if let Some(systemd) = &systemd {
            systemd.hand_over(USER, &[&self.config.state_dir])?;
            systemd.hand_over("root", &[&self.paths.coordinator_file])?;
            if let Some(program) = &self.nats_server {
                services::for_the_system(program)?;
                systemd.hand_over(USER, &[&self.paths.state.join("nats")])?;
            }
        }
        let all = [NATS, COORDINATOR];
        services::start(self.paths, &all[usize::from(self.nats_server.is_none())..], is_changed)?;
        let give_up_at = Instant::now() + patience;
        while systemd.is_some() && !self.answers().await? {
            anyhow::ensure!(
                Instant::now() < give_up_at,
                "the coordinator does not answer yet; `journalctl -u remuda-coordinator -u remuda-nats` has the cause"
            );
            sleep(Duration::from_millis(200)).await;
        }
        Ok(systemd.is_some())
    }
}
