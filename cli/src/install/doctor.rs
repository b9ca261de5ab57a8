//! `doctor`: checks each role that this machine has, and says how to fix what is wrong.

use std::{
    net::{SocketAddr, TcpListener},
    path::Path,
    time::SystemTime,
};

use remuda_agent::node::doctor;
use remuda_client::{
    Client, Credential, Error,
    bus::{options, servers},
    fetch_server_info,
    files::if_present,
    routes,
};
use remuda_common::{
    api::keys::{recovery_key_problems, recovery_key_remedy},
    base::error::UserError,
    node::doctor::{Finding, NatsServerFacts, Verdict},
    protocol::{
        agent::ApiEndpoint,
        enrollment::{CLOCK_SKEW_HINT, Release, ServerInfo},
        heads::REPLICAS,
    },
};
use remuda_coordinator::{
    DEFAULT_PORT, Keys,
    auth::{
        keys::{NATS_KEY, SITE_SYSTEM_USER},
        succession, tls,
    },
    ha::Membership,
    nats::server_config::{client_address, is_new_enough, route_address},
    recovery::repair::FINDINGS,
};

use super::head::NATS_PORT;
use crate::{
    exit_code,
    local::{files, nats_server, paths::Paths},
    output::{self, Format},
};

/// A fault whose remedy is the error's hint, or else `default_remedy`.
fn fault_from(check: &str, error: UserError, default_remedy: &str) -> Finding {
    Finding::fault(check, error.message, error.hint.unwrap_or_else(|| default_remedy.to_owned()))
}

/// The finding for a file that could not be read or used, which ends the checks of its role.
fn configuration_fault(error: anyhow::Error) -> Finding {
    let default_remedy = if nix::unistd::geteuid().is_root() {
        "mend that file"
    } else {
        "run `remuda doctor` as root"
    };
    let text = format!("{error:#}");
    let (detail, remedy) = text.split_once("\nhint: ").unwrap_or((&text, default_remedy));
    Finding::fault("configuration", detail, remedy)
}

fn check_nats_server(facts: NatsServerFacts) -> Finding {
    let server = remuda_common::base::error::excerpt(&facts.server, 12);
    let version = facts.version;
    if !is_new_enough(&version) {
        let detail = format!("{server} runs {version}, which is too old");
        return Finding::fault("nats", detail, nats_server::INSTALL_HINT);
    }
    if !facts.syncs_always {
        return Finding::fault(
            "nats",
            format!("{server} does not sync each write, so a power cut would lose jobs"),
            "set `sync_interval: always` in its `jetstream` block, and restart it",
        );
    }
    Finding::ok("nats", format!("{server} runs {version}, and syncs each write"))
}

/// Asks the coordinator about its nats-servers. This is the first request that checks the coordinator's
/// certificate and uses this machine's token, so a failure may be about either of those.
async fn check_nats_servers(client: &Client) -> Vec<Finding> {
    let servers = match client.call(routes::agent::nats_servers()).await {
        Ok(servers) => servers,
        Err(Error::Unauthenticated(error) | Error::Refused(error)) => {
            return vec![fault_from("credential", error, "join again")];
        }
        Err(Error::Unreachable(error)) => {
            let remedy =
                "check the clock; if the head has a new authority, run `remuda join` again";
            return vec![Finding::fault("certificate", error.message, remedy)];
        }
        Err(error) => {
            return vec![Finding::fault(
                "nats",
                error.to_string(),
                "start remuda-nats on the head",
            )];
        }
    };
    let mut findings = Vec::new();
    if client.endpoint().heads.len() >= REPLICAS && servers.len() < REPLICAS {
        let detail = format!("only {} of {REPLICAS} servers answer", servers.len());
        findings.push(Finding::warning("nats", detail, "`remuda head list` says which is missing"));
    }
    findings.extend(servers.into_iter().map(check_nats_server));
    findings
}

/// The URL of the first head that answers, and its answer. The error is that of the last head.
async fn first_answering_head(endpoint: &ApiEndpoint) -> Result<(String, ServerInfo), Error> {
    let ask = async |url: &String| Ok((url.clone(), fetch_server_info(url).await?));
    let mut outcome = ask(&endpoint.url).await;
    for url in &endpoint.heads {
        if outcome.is_err() {
            outcome = ask(url).await;
        }
    }
    outcome
}

/// Checks the coordinator, its clock and its NATS, as this machine reaches them.
async fn check_cluster(endpoint: ApiEndpoint) -> Vec<Finding> {
    let remedy = "start remuda-coordinator on the head, and open its port; if the head has moved, run `remuda join` again";
    let (url, server) = match first_answering_head(&endpoint).await {
        Ok(answer) => answer,
        Err(error) => return vec![Finding::fault("coordinator", error.to_string(), remedy)],
    };
    let client = match Client::new(endpoint) {
        Ok(client) => client,
        Err(error) => return vec![fault_from("coordinator", error, remedy)],
    };
    let release = match Release::current().check_against(&server.release) {
        Ok(()) => Finding::ok("coordinator", format!("{} answers at {url}", server.release)),
        Err(error) => fault_from("coordinator", error, ""),
    };
    let clock = match server.check_clock(SystemTime::now().into()) {
        Ok(()) => Finding::ok("clock", "it agrees with the coordinator's"),
        Err(error) => fault_from("clock", error, CLOCK_SKEW_HINT),
    };
    let mut findings = vec![release, clock];
    findings.extend(check_nats_servers(&client).await);
    findings
}

/// Connects to NATS as the agent would, and gives the servers' URLs.
async fn connect_to_nats(credential: &Credential) -> anyhow::Result<String> {
    let Some(enrollment) = &credential.enrollment else { anyhow::bail!("it has not joined") };
    let urls = &enrollment.nats_urls;
    let nats_credentials = credential.nats_credentials();
    let options = options(enrollment.nats_authority.as_deref(), move || nats_credentials.clone())?;
    match options.connect(servers(urls)?).await {
        Ok(_) => Ok(urls.clone()),
        Err(error) => anyhow::bail!("NATS at {urls}: {error}"),
    }
}

/// The checks of a node that are possible only once it has joined.
pub(super) async fn check_joined_node(
    config: &remuda_agent::Config,
    credential: &Credential,
) -> Vec<Finding> {
    let shared = credential.enrollment.as_ref().map_or(&[][..], |enrollment| &enrollment.shared);
    let mut findings = doctor::mounts(config, shared).await;
    let remedy = "start NATS, open its port to this machine, and start the agent, which renews its credential";
    findings.push(match connect_to_nats(credential).await {
        Ok(urls) => Finding::ok("port", format!("NATS takes this node's credential at {urls}")),
        Err(error) => Finding::fault("port", error.to_string(), remedy),
    });
    findings
}

fn is_in_use(address: SocketAddr) -> bool {
    TcpListener::bind(address).is_err()
}

fn check_listening(address: SocketAddr, service: &str) -> Finding {
    let port = address.port();
    if is_in_use(address) {
        Finding::ok("port", format!("{port} is in use, as {service} has it"))
    } else {
        Finding::fault("port", format!("nothing listens on {port}"), format!("start {service}"))
    }
}

fn check_port_is_free(port: u16, service: &str) -> Finding {
    if is_in_use(([0, 0, 0, 0], port).into()) {
        let remedy = "on a head, free it or give `remuda init` another";
        Finding::warning("port", format!("{port} is taken"), remedy)
    } else {
        Finding::ok("port", format!("{port} is free for {service}"))
    }
}

async fn check_installed_nats() -> Finding {
    match nats_server::require().await {
        Ok(program) => Finding::ok("nats", format!("{} is new enough", program.display())),
        Err(error) => {
            let detail = format!("a head needs one, and {}", error.message);
            Finding::warning("nats", detail, nats_server::INSTALL_HINT)
        }
    }
}

/// The coordinator may not write to /etc, so a rotation leaves the copy of the authority there as it was.
fn check_public_authority(paths: &Paths, state_dir: &Path) -> anyhow::Result<Option<Finding>> {
    let copy = paths.etc.join(tls::AUTHORITY);
    let Some(text) = if_present(std::fs::read_to_string(&copy))? else { return Ok(None) };
    if !succession::is_former(state_dir, &text)? {
        return Ok(None);
    }
    let detail = format!("{} is an authority that has been replaced", copy.display());
    let current = state_dir.join(tls::AUTHORITY);
    let remedy = format!("copy {} over it, and to whatever else trusts it", current.display());
    Ok(Some(Finding::warning("certificate", detail, remedy)))
}

/// Checks that backups can be taken, and that someone has lately shown a key that opens them.
async fn check_recovery_keys(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let keys = match Client::new(paths.socket_endpoint())?.call(routes::list_recovery_keys()).await
    {
        Ok(keys) => keys,
        Err(error) => {
            let detail = format!("cannot list the recovery keys: {}", error.detail().message);
            return Ok(vec![Finding::warning("backups", detail, "run `remuda recovery-key list`")]);
        }
    };
    let problems = recovery_key_problems(&keys, SystemTime::now().into());
    if problems.is_empty() {
        return Ok(vec![Finding::ok("backups", "a recovery key is set, and was proved lately")]);
    }
    let warn = |problem| Finding::warning("backups", problem, recovery_key_remedy(&keys));
    Ok(problems.into_iter().map(warn).collect())
}

async fn check_head(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let config: remuda_coordinator::Config = files::read_toml(&paths.coordinator_file)?;
    config.check()?;
    let state_dir = &config.state_dir;
    let membership = Membership::load(state_dir)?.unwrap_or_else(|| Membership::new(None));
    if let Err(removal) = membership.require_member() {
        return Ok(vec![fault_from("head", removal, "")]);
    }

    let mut findings = vec![check_listening(config.listen, "remuda-coordinator")];
    if !state_dir.join(SITE_SYSTEM_USER).exists() {
        findings.push(check_installed_nats().await);
        // A second head runs no nats-server until a third has joined.
        let is_clustered = membership.group().is_some();
        if membership.is_first() || is_clustered {
            findings.push(check_listening(client_address(&config)?, "remuda-nats"));
        }
        if is_clustered {
            findings.push(check_listening(route_address(&config)?, "remuda-nats"));
        }
    }
    if let Some(damage) = if_present(std::fs::read_to_string(state_dir.join(FINDINGS)))? {
        findings.push(Finding::fault("journal", damage, "`remuda repair` says what can be saved"));
    }
    findings
        .push(doctor::disk(state_dir, config.limits.least_free_disk, config.store.keep_free).await);
    if let Some(site_tls) = &config.tls
        && let Err(error) = config.host().and_then(|host| site_tls.load(&host))
    {
        findings.push(fault_from("certificate", error, "put a good one in its place"));
    }

    let url = config.url.clone().unwrap_or(format!("http://{}", config.listen));
    let authority = tls::authority(&config)?;
    findings.extend(check_public_authority(paths, state_dir)?);
    // Opening the keys would create any that are missing.
    let has_keys = state_dir.join(NATS_KEY).exists();
    let token = if has_keys { Some(Keys::open(state_dir)?.head_token()) } else { None };
    findings.extend(check_cluster(ApiEndpoint::new(url, authority, token)).await);
    findings.extend(check_recovery_keys(paths).await?);
    Ok(findings)
}

async fn check_node(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let config: remuda_agent::Config = files::read_toml(&paths.agent_file)?;
    config.check()?;
    let mut findings = doctor::machine(&config).await?;
    let mut credential = match Credential::require(&config.state_dir) {
        Ok(credential) => credential,
        Err(error) => {
            findings.push(configuration_fault(error));
            return Ok(findings);
        }
    };
    // The agent would renew the credential as it starts. If that fails, `check_cluster` finds out why.
    drop(credential.renew().await);
    findings.extend(doctor::test_gpus(&config, credential.name.clone()).await?);
    findings.extend(check_joined_node(&config, &credential).await);
    findings.extend(check_cluster(credential.endpoint()).await);
    findings.push(if remuda_agent::is_running(&config.state_dir) {
        Finding::ok("agent", "it runs")
    } else {
        let remedy = "start remuda-agent; `journalctl -u remuda-agent` says why it ended";
        Finding::fault("agent", "it does not run", remedy)
    });
    Ok(findings)
}

async fn check_login_host(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let credential = Credential::require(&paths.relay_state())?;
    let mut findings = check_cluster(credential.endpoint()).await;
    findings.push(match tokio::net::UnixStream::connect(&paths.socket).await {
        Ok(_) => Finding::ok("relay", "it runs"),
        Err(error) => Finding::fault(
            "relay",
            format!("{}: {error}", paths.socket.display()),
            "start remuda-relay",
        ),
    });
    Ok(findings)
}

/// Checks a machine that has no role yet, and may become a node or a head.
async fn check_new_machine(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let config = remuda_agent::Config::new(paths.state.join("agent"));
    let mut findings = doctor::machine(&config).await?;
    findings.extend(doctor::test_gpus(&config, "localhost".parse()?).await?);
    findings.push(check_installed_nats().await);
    findings.push(check_port_is_free(DEFAULT_PORT, "remuda-coordinator"));
    findings.push(check_port_is_free(NATS_PORT, "remuda-nats"));
    Ok(findings)
}

fn describe(findings: &[Finding]) -> String {
    let mut rows = Vec::new();
    for finding in findings {
        rows.push(vec![finding.verdict.to_string(), finding.check.clone(), finding.detail.clone()]);
        if let Some(remedy) = &finding.remedy {
            rows.push(vec![String::new(), String::new(), format!("to mend it: {remedy}")]);
        }
    }
    output::columns(rows)
}

/// Gives the exit code, which is a failure if any check has found a fault.
pub async fn run(format: Format) -> anyhow::Result<u8> {
    let paths = Paths::find();
    let mut by_role = Vec::new();
    if paths.coordinator_file.exists() {
        by_role.push(check_head(&paths).await);
    }
    if paths.agent_file.exists() {
        by_role.push(check_node(&paths).await);
    }
    if paths.relay_state().exists() {
        by_role.push(check_login_host(&paths).await);
    }
    if by_role.is_empty() {
        by_role.push(check_new_machine(&paths).await);
    }

    // A machine with two roles makes some checks twice.
    let mut findings: Vec<Finding> = Vec::new();
    for outcome in by_role {
        for finding in outcome.unwrap_or_else(|error| vec![configuration_fault(error)]) {
            let is_repeat =
                |known: &Finding| known.check == finding.check && known.detail == finding.detail;
            if !findings.iter().any(is_repeat) {
                findings.push(finding);
            }
        }
    }
    format.print(findings.as_slice(), describe)?;
    let has_fault = findings.iter().any(|finding| finding.verdict == Verdict::Fault);
    Ok(if has_fault { exit_code::FAILURE } else { exit_code::SUCCESS })
}
