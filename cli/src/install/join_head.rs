//! `join --head`.

use std::{
    path::{self, PathBuf},
    time::{Duration, SystemTime},
};

use remuda_client::{Endpoint, files::private_directory, meet};
use remuda_common::{
    auth::{token::Token, users::TokenKind},
    base::{error::UserError, ids::NodeName},
    protocol::{
        enrollment::Release,
        heads::{self, HeadFiles, Roster},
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
    config_file::Settings,
    head::{Address, FIRST_LINES, Head},
};
use crate::{local::paths::Paths, output};

const STARTS_WITHIN: Duration = Duration::from_secs(180);

#[derive(Default, clap::Args)]
#[group(id = "further-head")]
#[command(next_help_heading = "A further head")]
pub struct Args {
    /// Make it one of three heads, with a token from `remuda token create --head`
    #[arg(long)]
    pub head: bool,
    /// For REST. By default, 7460
    #[arg(long, requires = "head", value_parser = clap::value_parser!(u16).range(1024..))]
    port: Option<u16>,
    /// For its NATS, which takes the next one too. By default, 7462
    #[arg(long, requires = "head", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1024..65535))]
    nats_port: Option<u16>,
    /// If the cluster uses the site's certificates, this machine's. By default, at the same path as on the leader
    #[arg(long, value_name = "FILE", requires_all = ["head", "tls_key"])]
    tls_certificate: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
}

impl Args {
    /// The leader's file, less all that is the leader's own.
    fn settings(
        &self,
        paths: &Paths,
        files: &HeadFiles,
        address: Option<String>,
    ) -> anyhow::Result<Settings> {
        let has_own_nats = !files.keys.contains_key(SITE_SYSTEM_USER);
        if !has_own_nats && self.nats_port.is_some() {
            return Err(UserError::new("this cluster is on the site's own NATS").into());
        }
        let mut settings = Settings::in_place_of(&paths.coordinator_file, &files.config)?;
        let uses_site_certificates = settings.read::<remuda_coordinator::Config>()?.tls.is_some();
        for key in ["url", "listen", "socket", "state_dir"]
            .into_iter()
            .chain(has_own_nats.then_some("nats"))
        {
            settings.remove(key);
        }
        Address { address, port: self.port, nats_port: self.nats_port }.apply(
            &mut settings,
            paths,
            has_own_nats,
        )?;
        for (key, file) in [("certificate", &self.tls_certificate), ("key", &self.tls_key)] {
            match file {
                Some(_) if !uses_site_certificates => {
                    return Err(UserError::new("this cluster makes its own certificates").into());
                }
                Some(file) => settings.set_in("tls", key, path::absolute(file)?.display()),
                None => {}
            }
        }
        Ok(settings)
    }
}

/// It has joined before, so only its services may be missing.
async fn again(
    paths: &Paths,
    token: &Token,
    membership: Option<Membership>,
    is_restated: bool,
) -> anyhow::Result<()> {
    let settings = Settings::open(&paths.coordinator_file, FIRST_LINES)?;
    let keys = Keys::open(&paths.state.join("coordinator"))?;
    let start_afresh = format!(
        "to start afresh, stop its services, and delete the folders `coordinator` and `nats` in {}",
        paths.state.display()
    );
    let Some(membership) = membership.filter(|_| keys.issuer_text() == token.issuer()) else {
        return Err(UserError::new("this machine is the head of a cluster already")
            .hint(start_afresh)
            .into());
    };
    let head = Head::check(paths, settings, !keys.uses_site_nats()).await?;
    let (mut link, _) = meet(token).await?;
    link.token = Some(keys.head_token());
    let leader = Endpoint::new(link)?;
    let Some(own) =
        leader.call::<Roster>(leader.get("agent/roster")).await?.head(&membership.id).cloned()
    else {
        return Err(UserError::new("this head has been removed from its cluster")
            .hint(start_afresh)
            .into());
    };
    head.write()?;
    head.start(false, STARTS_WITHIN).await?;
    let kept = if is_restated { ", and keeps that name and address" } else { "" };
    output::note(format_args!("this machine is head {} at {} already{kept}", own.name, own.url));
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
        let is_restated =
            name.is_some() || address.is_some() || args.port.or(args.nats_port).is_some();
        return again(paths, token, membership, is_restated).await;
    }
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
    let (inviter, leader) = meet(token).await?;
    leader.check_clock(SystemTime::now().into())?;
    Release::own().check_against(&leader.release)?;
    let inviter = Endpoint::new(inviter)?;
    let files: HeadFiles = inviter.call(inviter.get("agent/head-files")).await?;
    let has_own_nats = !files.keys.contains_key(SITE_SYSTEM_USER);
    let head = Head::check(paths, args.settings(paths, &files, address)?, has_own_nats).await?;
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
        .hint("every head must have that same folder, as over NFS")
        .into());
    }

    // Its id is saved first and the key that marks a cluster last, so that a join that is cut short can be run again.
    let name = name.map_or_else(remuda_agent::default_node_name, Ok)?;
    let mut membership = membership.unwrap_or_else(|| Membership::new(Some(&name)));
    private_directory(&state_dir)?;
    membership.save(&state_dir)?;
    let own = heads::Head {
        id: membership.id.clone(),
        name,
        hostname: gethostname::gethostname().to_string_lossy().into_owned(),
        url: head.config.url.clone().unwrap_or_default(),
        nats: has_own_nats.then(|| head.config.nats.clone()),
    };
    membership.roster = inviter.call(inviter.post("agent/head").json(&own)).await?;
    membership.save(&state_dir)?;
    head.save_settings()?;
    key_files::write(&state_dir, |name| Some(&files.keys.get(name)?.0))?;
    head.write()?;
    head.start(false, STARTS_WITHIN).await?;

    output::note(format_args!("this machine is head {} at {}", own.name, own.url));
    output::note(match &membership.roster {
        roster if roster.is_ready_to_grow() => {
            "the store now moves to all three, and for that while the cluster takes no requests; jobs run on, and `remuda head list` shows when it is done"
        }
        roster if has_own_nats && !roster.is_replicated => {
            "two heads do not outlast a failure, so join a third in the same way"
        }
        _ => "`remuda head list` shows when it can take over",
    });
    Ok(())
}
