//! `join`: makes this machine a node or a login host. Running it again renews what it has set up.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;
use remuda_client::{Client, Credential, Error, files::PUBLIC, verify_server};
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
    config_file::ConfigFile,
    doctor, join_head, live_restore,
    services::{self, AGENT, RELAY, Systemd, USER},
};
use crate::{client::login, local::paths::Paths, output};

const NEW_FILE_HEADER: &str = "# remuda's docs/reference/configuration.md explains each key. Restart the agent after a change.\n";

#[derive(clap::Args)]
pub struct Args {
    /// A token from `remuda init` or `remuda token create`, or `-` to read it from standard input
    token: String,
    /// This machine's name in the cluster [default: the host name without its domain]
    #[arg(long)]
    name: Option<NodeName>,
    /// A label for this node, such as `rack=r1`
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    label: Vec<String>,
    /// The address at which tasks on other nodes reach this node's tasks [default: the address that
    /// reaches the head]. With --head, the host name or address by which every machine reaches this one
    #[arg(long)]
    address: Option<String>,
    /// Do not turn on Docker's `live-restore`. Without that setting, a restart of Docker stops every job
    #[arg(long, conflicts_with = "head")]
    keep_docker_config: bool,
    #[command(flatten)]
    head: join_head::Args,
}

impl Args {
    /// The arguments with which `init --node` joins its own machine.
    pub fn for_node(token: &str, keep_docker_config: bool) -> Self {
        Self {
            token: token.to_owned(),
            name: None,
            label: Vec::new(),
            address: None,
            keep_docker_config,
            head: join_head::Args::default(),
        }
    }

    /// Applies the flags to the agent's configuration in memory, and checks the result.
    fn agent_setup(&self, paths: &Paths) -> anyhow::Result<AgentSetup> {
        let mut file = ConfigFile::open(&paths.agent_file, NEW_FILE_HEADER)?;
        file.set_default("state_dir", paths.state.join("agent").display());
        if let Some(text) = &self.address {
            let address: IpAddr = text
                .parse()
                .map_err(|_| UserError::new(format!("{} is no IP address", quoted(text))))?;
            file.set("address", address);
        }
        for (key, value) in read_labels(&self.label.join(","))? {
            file.set_in("labels", &key, &value);
        }
        let config: remuda_agent::Config = file.read()?;
        config.check()?;
        Ok(AgentSetup { file, config })
    }

    /// What the token makes of this machine, if the flags fit that.
    fn machine_kind(&self, token: &Token, paths: &Paths) -> Result<MachineKind, UserError> {
        match token.kind {
            TokenKind::Node => Ok(MachineKind::Node),
            TokenKind::LoginHost if paths.coordinator_file.exists() => {
                Err(UserError::new("the head knows its users already"))
            }
            TokenKind::LoginHost if self.keep_docker_config => {
                Err(UserError::new("only a node uses Docker")
                    .hint("leave out `--keep-docker-config`"))
            }
            TokenKind::LoginHost if !self.label.is_empty() || self.address.is_some() => {
                Err(UserError::new("only a node has labels or an address"))
            }
            TokenKind::LoginHost => Ok(MachineKind::LoginHost),
            TokenKind::Head => Err(UserError::new("that token is for a head")
                .hint("add `--head`, or get a node's with `remuda token create`")),
            TokenKind::User | TokenKind::Monitor => {
                Err(UserError::new("that is a user's token, for `remuda login`")
                    .hint("`remuda token create` makes one to join with"))
            }
        }
    }
}

/// A node's configuration, which is not saved until the node has joined.
struct AgentSetup {
    file: ConfigFile,
    config: remuda_agent::Config,
}

/// The credential from an earlier join, if there is one. Fails if that credential is for another
/// cluster, machine or name.
fn earlier_credential(
    directory: &Path,
    token: &Token,
    name: Option<&NodeName>,
) -> anyhow::Result<Option<Credential>> {
    let Some(credential) = Credential::load(directory)? else { return Ok(None) };
    let start_afresh = format!(
        "to start afresh, delete {}; unless this is a copy of {name}, also run `remuda node remove {name}` on its head",
        directory.display(),
        name = credential.name
    );
    if credential.issuer != token.issuer() {
        // A join of another cluster that never succeeded can simply be replaced.
        if credential.enrollment.is_none() {
            return Ok(None);
        }
        let message = format!("this machine is in another cluster, at {}", credential.url);
        return Err(UserError::new(message).hint(start_afresh).into());
    }
    credential.check_machine(directory)?;
    // Giving the credential's name confirms that a machine with a new host name is no clone.
    if name == Some(&credential.name) {
        return Ok(Some(credential));
    }
    if !credential.was_made_under_this_hostname() {
        return Err(credential.clone_error(directory).into());
    }
    if name.is_some() {
        let message = format!("this machine has joined as {}", credential.name);
        return Err(UserError::new(message).hint(start_afresh).into());
    }
    Ok(Some(credential))
}

/// Renews an earlier credential at the token's address. `None` if the cluster does not know it.
async fn renew(
    mut credential: Credential,
    endpoint: &ApiEndpoint,
) -> Result<Option<Credential>, Error> {
    credential.url.clone_from(&endpoint.url);
    credential.authority.clone_from(&endpoint.authority);
    match credential.renew().await {
        Ok(()) => Ok(Some(credential)),
        Err(Error::Unauthenticated(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Registers a new credential. It is saved first, so that a join that is cut short can be run again.
/// If the cluster refuses it, the directory is put back as it was.
async fn register(
    mut new: Credential,
    earlier: Option<&Credential>,
    directory: &Path,
    endpoint: ApiEndpoint,
) -> anyhow::Result<Credential> {
    let created_directories: Vec<&Path> =
        directory.ancestors().take_while(|path| !path.exists()).collect();
    new.save(directory)?;
    let outcome = new.enroll(&Client::new(endpoint)?).await;
    if outcome.as_ref().is_err_and(Error::is_user_error) {
        match earlier {
            Some(earlier) => earlier.save(directory)?,
            None => Credential::remove(directory)?,
        }
        for created in created_directories {
            fs::remove_dir(created)?;
        }
    }
    outcome?;
    Ok(new)
}

/// Whether a service that runs with one credential must restart to use the other.
fn connects_differently(old: &Credential, new: &Credential) -> bool {
    let nats = |credential: &Credential| {
        let enrollment = credential.enrollment.clone()?;
        Some((enrollment.nats_urls, enrollment.nats_authority))
    };
    old.endpoint() != new.endpoint() || nats(old) != nats(new)
}

fn print_problems(findings: Vec<Finding>) {
    for finding in findings {
        if finding.verdict != Verdict::Ok {
            let remedy = finding.remedy.unwrap_or_default();
            output::note(format_args!("{}: {}; {remedy}", finding.check, finding.detail));
        }
    }
}

/// Turns the first fault into an error, and prints the other problems.
fn require_no_fault(mut findings: Vec<Finding>) -> Result<(), UserError> {
    let position = findings.iter().position(|finding| finding.verdict == Verdict::Fault);
    let first_fault = position.map(|position| findings.remove(position));
    print_problems(findings);
    let Some(fault) = first_fault else { return Ok(()) };
    let mut error = UserError::new(format!("{}: {}", fault.check, fault.detail));
    error.hint = fault.remedy;
    Err(error)
}

/// The checks that a node must pass before it joins.
async fn check_node(config: &remuda_agent::Config) -> anyhow::Result<()> {
    let mut findings = remuda_agent::node::doctor::machine(config).await?;
    // `live-restore` is turned on and reported after the join, so that a refused join changes nothing.
    findings.retain(|finding| finding.check != remuda_agent::node::doctor::LIVE_RESTORE);
    Ok(require_no_fault(findings)?)
}

/// Finds or makes this machine's credential, and registers it if the cluster does not know it.
async fn obtain_credential(
    args: &Args,
    token: &Token,
    machine: &Machine,
    earlier: Option<&Credential>,
) -> anyhow::Result<Credential> {
    let (endpoint, server) = verify_server(token).await?;
    server.check_clock(SystemTime::now().into())?;
    Release::current().check_against(&server.release)?;

    let renewed = match earlier {
        Some(earlier) => renew(earlier.clone(), &endpoint).await?,
        None => None,
    };
    // A machine that the cluster still knows needs no valid token.
    if renewed.is_none()
        && let Some(expiry) = token.expires_at
        && expiry <= server.time
    {
        return Err(UserError::new(format!("the token expired at {expiry:#}"))
            .hint("`remuda token create` on the head makes another")
            .into());
    }
    if let Some(agent) = &machine.agent {
        check_node(&agent.config).await?;
    }
    if let Some(credential) = renewed {
        return Ok(credential);
    }
    let name = match args.name.as_ref().or(earlier.map(|earlier| &earlier.name)) {
        Some(name) => name.clone(),
        None => remuda_agent::default_node_name()?,
    };
    let new = Credential::new(machine.kind, name, server.issuer, &endpoint)?;
    register(new, earlier, &machine.state_dir, endpoint).await
}

/// What this machine is to become.
struct Machine {
    kind: MachineKind,
    /// Where the credential is kept.
    state_dir: PathBuf,
    /// `None` for a login host.
    agent: Option<AgentSetup>,
}

impl Machine {
    fn new(args: &Args, token: &Token, paths: &Paths) -> anyhow::Result<Self> {
        let kind = args.machine_kind(token, paths)?;
        if kind != MachineKind::Node {
            return Ok(Self { kind, state_dir: paths.relay_state(), agent: None });
        }
        let agent = args.agent_setup(paths)?;
        Ok(Self { kind, state_dir: agent.config.state_dir.clone(), agent: Some(agent) })
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let token = login::read_token(Some(&args.token))?;
    let paths = Paths::find();
    act_as_root("join")?;
    if args.head.head {
        if !args.label.is_empty() {
            return Err(UserError::new("only a node has labels")
                .hint("join it as a node too, with a node's token")
                .into());
        }
        return join_head::run(&paths, &token, args.name, args.address, args.head).await;
    }
    let machine = Machine::new(&args, &token, &paths)?;
    let earlier = earlier_credential(&machine.state_dir, &token, args.name.as_ref())?;
    let credential = obtain_credential(&args, &token, &machine, earlier.as_ref()).await?;
    credential.save(&machine.state_dir)?;

    let mut needs_restart =
        earlier.as_ref().is_some_and(|earlier| connects_differently(earlier, &credential));
    let mut health = Ok(());
    if let Some(AgentSetup { file, config }) = &machine.agent {
        needs_restart |= file.save(PUBLIC)? && earlier.is_some();
        live_restore::turn_on(&paths, config.docker_socket()?, args.keep_docker_config).await;
        // A GPU that fails its test is withheld, and the rest of the node works.
        print_problems(
            remuda_agent::node::doctor::test_gpus(config, credential.name.clone()).await?,
        );
        health = require_no_fault(doctor::check_joined_node(config, &credential).await);
        services::start(&paths, &[AGENT], needs_restart)?;
    } else {
        if let Some(systemd) = Systemd::find(&paths) {
            systemd.set_owner(USER, &machine.state_dir)?;
        }
        services::start(&paths, &[RELAY], needs_restart)?;
    }
    output::note(format_args!(
        "this machine is {} {} of the cluster at {}",
        machine.kind, credential.name, credential.url
    ));
    health.context("it takes no job until this is mended")
}
