//! The head's files and services, which `init`, `join --head` and `restore` put in place.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use backon::Retryable;
use remuda_client::{
    Client,
    bus::servers,
    files::{PUBLIC, if_present, private_directory},
    retry, routes,
};
use remuda_common::base::{
    error::{UserError, quoted},
    url::WebUrl,
};
use remuda_coordinator::{
    Config, DEFAULT_PORT, Keys,
    auth::tls,
    nats::server_config::{client_address, route_address},
};
use tokio::time::Instant;

use super::{
    config_file::ConfigFile,
    services::{self, COORDINATOR, NATS, Systemd, USER, write_if_changed},
};
use crate::local::{
    nats_server,
    paths::{Paths, socket_endpoint},
};

/// This is not NATS's usual port, which a distribution's nats-server takes as soon as it is installed.
pub const NATS_PORT: u16 = 7462;
pub const NEW_FILE_HEADER: &str = "# remuda's docs/reference/configuration.md explains each key. Restart the coordinator after a change.\n";
/// Only root and the services' group may read the configuration, since it may hold the keys to S3.
const CONFIG_MODE: u32 = 0o640;
const ANYONE_MAY_ENTER: u32 = 0o111;

#[derive(clap::Args)]
pub struct AddressArgs {
    /// The host name or address by which every machine reaches this one [default: the address of this machine's default route]
    #[arg(long, value_name = "HOST")]
    pub address: Option<String>,
    /// The port for REST [default: 7460]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1024..))]
    pub port: Option<u16>,
    /// The port for the head's own NATS [default: 7462]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1024..65535))]
    pub nats_port: Option<u16>,
}

impl AddressArgs {
    pub fn is_given(&self) -> bool {
        self.address.is_some() || self.port.is_some() || self.nats_port.is_some()
    }

    /// Writes the addresses into the coordinator's configuration. Whatever no flag gives stays as the
    /// file has it.
    pub fn apply(
        &self,
        file: &mut ConfigFile,
        paths: &Paths,
        has_own_nats: bool,
    ) -> Result<(), UserError> {
        let saved_url: Option<WebUrl> = file.get_text("url").and_then(|url| url.parse().ok());
        let is_new = saved_url.is_none();
        let saved_host = saved_url.map(|url| url.host().to_owned());
        let host = match self.address.clone().or(saved_host) {
            Some(host) => host,
            None => default_host()?,
        };
        let mut host = check_host(&host)?;
        let mut every_address = IpAddr::from(Ipv4Addr::UNSPECIFIED);
        if host.parse::<Ipv6Addr>().is_ok() {
            host = format!("[{host}]");
            every_address = Ipv6Addr::UNSPECIFIED.into();
        }

        if is_new || self.address.is_some() || self.port.is_some() {
            let port = self.port.or(saved_rest_port(file)).unwrap_or(DEFAULT_PORT);
            file.set("listen", SocketAddr::new(every_address, port));
            file.set("url", format!("https://{host}:{port}"));
        }
        if has_own_nats && (is_new || self.is_given()) {
            let port = self.nats_port.or(saved_nats_port(file)).unwrap_or(NATS_PORT);
            file.set("nats", format!("tls://{host}:{port}"));
        }
        file.set_default("socket", paths.socket.display());
        file.set_default("state_dir", paths.state.join("coordinator").display());
        Ok(())
    }
}

fn default_host() -> Result<String, UserError> {
    match remuda_agent::likely_address() {
        Some(address) => Ok(address.to_string()),
        None => {
            Err(UserError::new("this machine has no address but loopback").hint("give `--address`"))
        }
    }
}

/// Checks that other machines could use a host name or an address, and gives it in lower case without
/// brackets.
fn check_host(text: &str) -> Result<String, UserError> {
    let host = text.trim().trim_matches(['[', ']']).to_lowercase();
    if rustls::pki_types::ServerName::try_from(host.as_str()).is_err() {
        let message = format!("{} is neither a host name nor an address", quoted(&host));
        return Err(UserError::new(message).hint("leave out any scheme and port"));
    }
    if host.parse().is_ok_and(|address: IpAddr| address.is_unspecified()) {
        return Err(UserError::new(format!("no machine can reach {host}"))
            .hint("give this machine's own address; it listens on all of them anyway"));
    }
    Ok(host)
}

fn saved_rest_port(file: &ConfigFile) -> Option<u16> {
    let address: SocketAddr = file.get_text("listen")?.parse().ok()?;
    Some(address.port())
}

fn saved_nats_port(file: &ConfigFile) -> Option<u16> {
    let servers = servers(file.get_text("nats")?).ok()?;
    Some(servers.last()?.port())
}

/// The files that the configuration names, and that the coordinator's service must be able to read.
fn referenced_files(config: &Config) -> Vec<&PathBuf> {
    let mut files = Vec::new();
    if let Some(tls) = &config.tls {
        files.extend([&tls.certificate, &tls.key]);
        files.extend(&tls.authority);
    }
    if let Some(s3) = &config.store.s3 {
        files.extend(&s3.credentials_file);
    }
    files
}

/// A head's configuration that has been checked, and is ready to be written and started.
pub struct Head<'a> {
    paths: &'a Paths,
    file: ConfigFile,
    pub config: Config,
    /// The program to run, or `None` if the cluster uses the site's NATS.
    nats_server: Option<PathBuf>,
}

impl<'a> Head<'a> {
    /// Looks for everything that would make the setup fail, and changes none of remuda's files.
    pub async fn check(
        paths: &'a Paths,
        file: ConfigFile,
        has_own_nats: bool,
    ) -> anyhow::Result<Self> {
        let config: Config = file.read()?;
        config.check().map_err(|error| error.at(paths.coordinator_file.display()))?;
        if let Some(tls) = &config.tls {
            tls.load(&config.host()?)?;
        }
        if let Some(systemd) = Systemd::find(paths) {
            for path in referenced_files(&config) {
                systemd.require_readable(path)?;
            }
        }
        if has_own_nats
            && [client_address(&config)?, route_address(&config)?].contains(&config.listen)
        {
            return Err(UserError::new("REST and NATS each need a port of their own")
                .hint("NATS also keeps the one after its own, for further heads")
                .into());
        }
        let nats_server = if has_own_nats { Some(nats_server::require().await?) } else { None };
        Ok(Self { paths, file, config, nats_server })
    }

    pub async fn require_free_ports(&self) -> anyhow::Result<()> {
        let _rest_listener = remuda_coordinator::listen(self.config.listen).await?;
        if self.nats_server.is_some() {
            remuda_coordinator::listen(client_address(&self.config)?).await?;
        }
        Ok(())
    }

    /// Writes the configuration file alone, and returns whether it has changed.
    pub fn save_config(&self) -> anyhow::Result<bool> {
        self.file.save(CONFIG_MODE)
    }

    /// Writes the configuration, and creates any missing keys and certificates. Returns whether the
    /// configuration has changed.
    pub fn write(&self) -> anyhow::Result<bool> {
        let config = &self.config;
        Keys::open(&config.state_dir)?;
        let is_changed = self.save_config()?;
        if let Some(authority) = tls::authority(config)? {
            write_if_changed(&self.paths.etc.join("authority.pem"), authority.as_bytes(), PUBLIC)?;
        }
        tls::renew(config, SystemTime::now().into())?;
        if self.nats_server.is_some() {
            private_directory(&self.paths.state.join("nats"))?;
        }
        self.let_services_enter_state_root()?;
        Ok(is_changed)
    }

    /// The state root may be a directory that `uninstall` has kept, which only root can enter.
    fn let_services_enter_state_root(&self) -> anyhow::Result<()> {
        if let Some(metadata) = if_present(fs::metadata(&self.paths.state))? {
            let mode = metadata.permissions().mode() | ANYONE_MAY_ENTER;
            fs::set_permissions(&self.paths.state, fs::Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    /// A client of the coordinator's socket, on which root needs no token.
    pub fn client(&self) -> anyhow::Result<Client> {
        let socket = self.config.socket.as_ref().unwrap_or(&self.paths.socket);
        Ok(Client::new(socket_endpoint(socket))?)
    }

    pub async fn is_serving(&self) -> anyhow::Result<bool> {
        let client = self.client()?;
        Ok(client.call(routes::status()).await.is_ok())
    }

    /// Starts the head's services, and waits until the coordinator answers. Returns `false` if there
    /// is no systemd, in which case the admin has been told what to start.
    pub async fn start(&self, is_changed: bool, timeout: Duration) -> anyhow::Result<bool> {
        let services: &[_] =
            if self.nats_server.is_some() { &[NATS, COORDINATOR] } else { &[COORDINATOR] };
        let Some(systemd) = Systemd::find(self.paths) else {
            services::start(self.paths, services, is_changed)?;
            return Ok(false);
        };
        systemd.set_owner(USER, &self.config.state_dir)?;
        systemd.set_owner("root", &self.paths.coordinator_file)?;
        if let Some(program) = &self.nats_server {
            services::install_program(program)?;
            systemd.set_owner(USER, &self.paths.state.join("nats"))?;
        }
        services::start(self.paths, services, is_changed)?;

        let client = self.client()?;
        let deadline = Instant::now() + timeout;
        let ask_status = || client.call(routes::status());
        let status =
            ask_status.retry(retry::during_outage()).when(|_| Instant::now() < deadline).await;
        anyhow::ensure!(
            status.is_ok(),
            "the coordinator does not answer yet; `journalctl -u remuda-coordinator -u remuda-nats` has the cause"
        );
        Ok(true)
    }
}
