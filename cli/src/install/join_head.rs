//! `join --head`: makes this machine another head of an existing cluster.

use std::{
    path::{self, PathBuf},
    time::{Duration, SystemTime},
};

use remuda_client::{Client, files::private_directory, routes, verify_server};
use remuda_common::{
    auth::{token::Token, users::TokenKind},
    base::{error::UserError, ids::NodeName},
    protocol::{
        enrollment::Release,
        heads::{self, HeadFiles},
    },
};
use remuda_coordinator::{
    Keys,
    auth::{
        key_files,
        keys::{NATS_KEY, SITE_SYSTEM_USER},
    },
    ha::Membership,
    nats::server_config::route_address,
};

use super::{
    config_file::ConfigFile,
    head::{AddressArgs, Head, NEW_FILE_HEADER},
};
use crate::{local::paths::Paths, output};

const START_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Default, clap::Args)]
#[group(id = "further-head")]
#[command(next_help_heading = "A further head")]
pub struct Args {
    /// Make this machine one of three heads, with a token from `remuda token create --head`
    #[arg(long)]
    pub head: bool,
    /// The port for REST [default: 7460]
    #[arg(long, requires = "head", value_parser = clap::value_parser!(u16).range(1024..))]
    port: Option<u16>,
    /// The port for this head's NATS, which also uses the port after it [default: 7462]
    #[arg(long, requires = "head", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1024..65535))]
    nats_port: Option<u16>,
    /// This machine's certificate, if the cluster uses the site's certificates [default: the same path as on the leader]
    #[arg(long, value_name = "FILE", requires_all = ["head", "tls_key"])]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
}

impl Args {
    /// This head's configuration: the leader's, with this machine's addresses and paths.
    fn config_file(
        &self,
        paths: &Paths,
        files: &HeadFiles,
        address: Option<String>,
    ) -> anyhow::Result<ConfigFile> {
        let has_own_nats = !files.keys.contains_key(SITE_SYSTEM_USER);
        if !has_own_nats && self.nats_port.is_some() {
            return Err(UserError::new("this cluster is on the site's own NATS").into());
        }
        let mut config = ConfigFile::replacing(&paths.coordinator_file, &files.config)?;
        let uses_site_certificates = config.read::<remuda_coordinator::Config>()?.tls.is_some();
        for key in ["url", "listen", "socket", "state_dir"] {
            config.remove(key);
        }
        if has_own_nats {
            config.remove("nats");
        }
        let addresses = AddressArgs { address, port: self.port, nats_port: self.nats_port };
        addresses.apply(&mut config, paths, has_own_nats)?;
        for (key, file) in [("certificate", &self.tls_certificate), ("key", &self.tls_key)] {
            match file {
                Some(_) if !uses_site_certificates => {
                    return Err(UserError::new("this cluster makes its own certificates").into());
                }
                Some(file) => config.set_in("tls", key, path::absolute(file)?.display()),
                None => {}
            }
        }
        Ok(config)
    }
}

/// Finishes the setup of a head that has joined before, and may lack only its services.
/// `has_ignored_flags` says that a name or an address was given, which can no longer change.
async fn rejoin(
    paths: &Paths,
    token: &Token,
    membership: Option<Membership>,
    has_ignored_flags: bool,
) -> anyhow::Result<()> {
    let config = ConfigFile::open(&paths.coordinator_file, NEW_FILE_HEADER)?;
    let keys = Keys::open(&paths.state.join("coordinator"))?;
    let start_afresh = format!(
        "to start afresh, stop its services, and delete the directories `coordinator` and `nats` in {}",
        paths.state.display()
    );
    let membership = match membership {
        Some(membership) if keys.issuer_text() == token.issuer() => membership,
        _ => {
            let error = UserError::new("this machine is the head of a cluster already");
            return Err(error.hint(start_afresh).into());
        }
    };
    let head = Head::check(paths, config, !keys.uses_site_nats()).await?;
    let (mut endpoint, _) = verify_server(token).await?;
    endpoint.token = Some(keys.head_token());
    let leader = Client::new(endpoint)?;
    let Some(this_head) = leader.call(routes::agent::roster()).await?.head(&membership.id).cloned()
    else {
        return Err(UserError::new("this head has been removed from its cluster")
            .hint(start_afresh)
            .into());
    };
    head.write()?;
    head.start(false, START_TIMEOUT).await?;
    let kept = if has_ignored_flags { ", and keeps that name and address" } else { "" };
    output::note(format_args!(
        "this machine is head {} at {} already{kept}",
        this_head.name, this_head.url
    ));
    Ok(())
}

/// Fails if this machine is a login host, or has a store that an earlier head left.
fn require_unused_machine(paths: &Paths) -> anyhow::Result<()> {
    if paths.relay_state().exists() {
        return Err(UserError::new(
            "this machine is a login host, and a head knows its users by itself",
        )
        .hint(format!("stop remuda-relay, and delete {}", paths.relay_state().display()))
        .into());
    }
    let store = paths.state.join("nats");
    if store.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(UserError::new(format!("{} still has a store", store.display()))
            .hint("move it away; a head joins with none")
            .into());
    }
    Ok(())
}

async fn require_ports_and_store(head: &Head<'_>, has_own_nats: bool) -> anyhow::Result<()> {
    head.require_free_ports().await?;
    if has_own_nats {
        remuda_coordinator::listen(route_address(&head.config)?).await?;
    }
    if let Some(directory) =
        head.config.store.folder.as_ref().filter(|directory| !directory.is_dir())
    {
        return Err(UserError::new(format!(
            "this machine lacks {}, where the cluster keeps its files",
            directory.display()
        ))
        .hint("every head must have that same directory, as over NFS")
        .into());
    }
    Ok(())
}

pub async fn run(
    paths: &Paths,
    token: &Token,
    name: Option<NodeName>,
    address: Option<String>,
    args: Args,
) -> anyhow::Result<()> {
    if token.kind != TokenKind::Head {
        return Err(UserError::new(format!("that is a {} token", token.kind))
            .hint("`remuda token create --head` makes one for a head")
            .into());
    }
    let state_dir = paths.state.join("coordinator");
    let membership = Membership::load(&state_dir)?;
    if state_dir.join(NATS_KEY).exists() {
        let has_ignored_flags =
            name.is_some() || address.is_some() || args.port.or(args.nats_port).is_some();
        return rejoin(paths, token, membership, has_ignored_flags).await;
    }
    require_unused_machine(paths)?;

    let (endpoint, server) = verify_server(token).await?;
    server.check_clock(SystemTime::now().into())?;
    Release::current().check_against(&server.release)?;
    let leader = Client::new(endpoint)?;
    let files = leader.call(routes::agent::head_files()).await?;
    let has_own_nats = !files.keys.contains_key(SITE_SYSTEM_USER);
    let head = Head::check(paths, args.config_file(paths, &files, address)?, has_own_nats).await?;
    require_ports_and_store(&head, has_own_nats).await?;

    // The head's id is saved first, and the key that marks a cluster is written last, so that a join
    // that is cut short can be run again.
    let name = name.map_or_else(remuda_agent::default_node_name, Ok)?;
    let mut membership = membership.unwrap_or_else(|| Membership::new(Some(&name)));
    private_directory(&state_dir)?;
    membership.save(&state_dir)?;
    let this_head = heads::Head {
        id: membership.id.clone(),
        name,
        hostname: gethostname::gethostname().to_string_lossy().into_owned(),
        url: head.config.url.clone().unwrap_or_default(),
        nats: has_own_nats.then(|| head.config.nats.clone()),
    };
    membership.roster = leader.call(routes::agent::join_head(&this_head)).await?;
    membership.save(&state_dir)?;
    head.save_config()?;
    key_files::write(&state_dir, |name| Some(&files.keys.get(name)?.0))?;
    head.write()?;
    head.start(false, START_TIMEOUT).await?;

    output::note(format_args!("this machine is head {} at {}", this_head.name, this_head.url));
    output::note(match &membership.roster {
        roster if roster.is_ready_to_replicate() => {
            "the store now moves to all three, and for that while the cluster takes no requests; jobs run on, and `remuda head list` shows when it is done"
        }
        roster if has_own_nats && !roster.is_replicated => {
            "two heads do not outlast a failure, so join a third in the same way"
        }
        _ => "`remuda head list` shows when it can take over",
    });
    Ok(())
}
