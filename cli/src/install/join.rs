//! `join`.

use std::{fs, net::IpAddr, path::Path, time::SystemTime};

use remuda_client::{Credential, Endpoint, Error, files::PUBLIC, meet};
use remuda_common::{
    auth::{token::Token, users::TokenKind},
    base::{
        error::{UserError, quoted},
        ids::NodeName,
    },
    node::{
        doctor::{Finding, Verdict},
        inventory::read_labels,
    },
    protocol::{
        agent::ApiEndpoint,
        enrollment::{MachineKind, Release},
    },
};

use super::{
    act_as_root,
    config_file::Settings,
    doctor, join_head, live_restore,
    services::{self, AGENT, RELAY, Systemd, USER},
};
use crate::{client::login, local::paths::Paths, output};

const FIRST_LINES: &str = "# remuda's docs/reference/configuration.md explains each key. Restart the agent after a change.\n";

#[derive(clap::Args)]
pub struct Args {
    /// From `remuda init` or `remuda token create`. `-` reads it from standard input
    token: String,
    /// By default, the host name without its domain
    #[arg(long)]
    name: Option<NodeName>,
    /// A label for this node, such as `rack=r1`
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    label: Vec<String>,
    /// Where tasks on other nodes reach this one's. By default, the address that reaches the head. With
    /// --head, the name or address by which every machine reaches this one
    #[arg(long)]
    address: Option<String>,
    /// Do not turn on Docker's `live-restore`. Without that, a restart of Docker stops every job
    #[arg(long, conflicts_with = "head")]
    keep_docker_config: bool,
    #[command(flatten)]
    head: join_head::Args,
}

impl Args {
    pub fn of(token: &str, keep_docker_config: bool) -> Self {
        Self {
            token: token.to_owned(),
            name: None,
            label: Vec::new(),
            address: None,
            keep_docker_config,
            head: join_head::Args::default(),
        }
    }

    fn agent_settings(&self, paths: &Paths) -> anyhow::Result<(Settings, remuda_agent::Config)> {
        let mut settings = Settings::open(&paths.agent_file, FIRST_LINES)?;
        settings.set_unless_stated("state_dir", paths.state.join("agent").display());
        if let Some(address) = &self.address {
            let no_address = |_| UserError::new(format!("{} is no IP address", quoted(address)));
            settings.set("address", address.parse::<IpAddr>().map_err(no_address)?);
        }
        for (key, value) in read_labels(&self.label.join(","))? {
            settings.set_in("labels", &key, &value);
        }
        let config: remuda_agent::Config = settings.read()?;
        config.check()?;
        Ok((settings, config))
    }
}

/// The credential that this machine has already, if it may go on with that.
fn known(
    directory: &Path,
    token: &Token,
    name: Option<&NodeName>,
) -> anyhow::Result<Option<Credential>> {
    let Some(own) = Credential::load(directory)?
        .filter(|own| own.welcome.is_some() || own.issuer == token.issuer())
    else {
        return Ok(None);
    };
    let start_afresh = format!(
        "to start afresh, delete {}; unless this is a copy of {name}, also run `remuda node remove {name}` on its head",
        directory.display(),
        name = own.name
    );
    if own.issuer != token.issuer() {
        return Err(UserError::new(format!("this machine is in another cluster, at {}", own.url))
            .hint(start_afresh)
            .into());
    }
    own.check_machine(directory)?;
    match name {
        _ if own.was_made_under_this_hostname() && name.is_none() => Ok(Some(own)),
        Some(name) if *name == own.name => Ok(Some(own)),
        _ if own.was_made_under_this_hostname() => {
            Err(UserError::new(format!("this machine has joined as {}", own.name))
                .hint(start_afresh)
                .into())
        }
        _ => Err(own.on_a_clone(directory).into()),
    }
}

/// The key is saved first, so that a join that is cut short can be run again.
async fn enrol(
    mut new: Credential,
    old: Option<Credential>,
    directory: &Path,
    inviter: ApiEndpoint,
) -> anyhow::Result<Credential> {
    let made: Vec<_> = directory.ancestors().take_while(|directory| !directory.exists()).collect();
    new.save(directory)?;
    let outcome = new.enrol(&Endpoint::new(inviter)?).await;
    if matches!(outcome, Err(Error::UserError(_) | Error::Unknown(_))) {
        match old {
            Some(old) => old.save(directory)?,
            None => Credential::remove(directory)?,
        }
        made.into_iter().try_for_each(fs::remove_dir)?;
    }
    Ok(outcome.map(|()| new)?)
}

fn note(findings: impl IntoIterator<Item = Finding>) {
    for finding in findings.into_iter().filter(|it| it.verdict != Verdict::Ok) {
        let remedy = finding.remedy.unwrap_or_default();
        output::note(format_args!("{}: {}; {remedy}", finding.check, finding.detail));
    }
}

/// Notes all but the first fault, and gives that one.
fn report(mut findings: Vec<Finding>) -> Option<Finding> {
    let first = findings.iter().position(|it| it.verdict == Verdict::Fault);
    let first = first.map(|position| findings.remove(position));
    note(findings);
    first
}

fn as_mistake(fault: Finding) -> anyhow::Error {
    UserError {
        message: format!("{}: {}", fault.check, fault.detail),
        hint: fault.remedy,
        code: None,
    }
    .into()
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let token = login::read(Some(&args.token))?;
    let paths = Paths::find();
    act_as_root("join")?;
    if args.head.head {
        let labelled = UserError::new("only a node has labels")
            .hint("join it as a node too, with a node's token");
        args.label.first().map_or(Ok(()), |_| Err(labelled))?;
        return join_head::run(&paths, &token, args.name, args.address, args.head).await;
    }
    let (kind, agent) = match token.kind {
        TokenKind::Head => {
            return Err(UserError::new("that token is for a head")
                .hint("add `--head`, or get a node's with `remuda token create`")
                .into());
        }
        TokenKind::Node => (MachineKind::Node, Some(args.agent_settings(&paths)?)),
        TokenKind::LoginHost if paths.coordinator_file.exists() => {
            return Err(UserError::new("the head knows its users already").into());
        }
        TokenKind::LoginHost if args.keep_docker_config => {
            return Err(UserError::new("only a node uses Docker")
                .hint("leave out `--keep-docker-config`")
                .into());
        }
        TokenKind::LoginHost if args.label.is_empty() && args.address.is_none() => {
            (MachineKind::LoginHost, None)
        }
        TokenKind::LoginHost => {
            return Err(UserError::new("only a node has labels or an address").into());
        }
        _ => {
            return Err(UserError::new("that is a user's token, for `remuda login`")
                .hint("`remuda token create` makes one to join with")
                .into());
        }
    };
    let directory =
        agent.as_ref().map_or(paths.relay_state(), |(_, config)| config.state_dir.clone());
    let old = known(&directory, &token, args.name.as_ref())?;
    let (inviter, head) = meet(&token).await?;
    head.check_clock(SystemTime::now().into())?;
    Release::own().check_against(&head.release)?;

    let mut current = old.clone();
    if let Some(own) = &mut current {
        own.url = inviter.url.clone();
        own.authority = inviter.authority.clone();
        match own.renew().await {
            Err(Error::Unknown(_)) => current = None,
            other => other?,
        }
    }
    if let Some(at) = token.expires_at.filter(|at| current.is_none() && *at <= head.time) {
        return Err(UserError::new(format!("the token expired at {at:#}"))
            .hint("`remuda token create` on the head makes another")
            .into());
    }
    if let Some((_, config)) = &agent {
        let mut findings = remuda_agent::node::doctor::machine(config).await?;
        // `live-restore` is turned on and reported below, so that a refused join changes nothing.
        findings.retain(|finding| finding.check != remuda_agent::node::doctor::LIVE_RESTORE);
        if let Some(fault) = report(findings) {
            return Err(as_mistake(fault));
        }
    }
    let credential = match current {
        Some(own) => own,
        None => {
            let name = args
                .name
                .or(old.as_ref().map(|old| old.name.clone()))
                .map_or_else(remuda_agent::default_node_name, Ok)?;
            enrol(
                Credential::new(kind, name, head.issuer, &inviter)?,
                old.clone(),
                &directory,
                inviter,
            )
            .await?
        }
    };
    credential.save(&directory)?;

    let reach = |own: &Credential| {
        (
            own.link(),
            own.welcome.as_ref().map(|it| (it.nats_urls.clone(), it.nats_authority.clone())),
        )
    };
    let mut is_changed = old.as_ref().is_some_and(|old| reach(old) != reach(&credential));
    let mut fault = None;
    if let Some((settings, config)) = &agent {
        is_changed |= settings.save(PUBLIC)? && old.is_some();
        live_restore::turn_on(&paths, config.docker_socket()?, args.keep_docker_config).await;
        let tested = remuda_agent::node::doctor::cuda(config, credential.name.clone()).await?;
        // A GPU that has failed is withheld, and the rest of the node works.
        note(tested);
        fault = report(doctor::as_node(config, &credential).await);
    } else if let Some(systemd) = Systemd::find(&paths) {
        systemd.hand_over(USER, &[&directory])?;
    }
    services::start(&paths, &[if agent.is_some() { AGENT } else { RELAY }], is_changed)?;
    output::note(format_args!(
        "this machine is {kind} {} of the cluster at {}",
        credential.name, credential.url
    ));
    fault.map_or(Ok(()), |fault| {
        Err(as_mistake(fault).context("it takes no job until this is mended"))
    })
}
