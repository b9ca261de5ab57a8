//! `doctor`.

use std::{
    net::{SocketAddr, TcpListener},
    path::Path,
    time::SystemTime,
};

use remuda_agent::node::doctor;
use remuda_client::{
    Credential, Endpoint, Error,
    bus::{options, servers},
    files::if_present,
    introduce,
};
use remuda_common::{
    base::error::UserError,
    node::doctor::{BusFacts, Finding, Verdict},
    protocol::{
        agent::ApiEndpoint,
        enrollment::{Release, SET_THE_CLOCK},
        heads::REPLICAS,
    },
};
use remuda_coordinator::{
    DEFAULT_PORT, Keys,
    auth::{
        keys::{NATS_KEY, SITE_SYSTEM_USER},
        tls,
    },
    ha::Membership,
    nats::server_config::{client_address, is_new_enough, route_address},
    recovery::repair::FINDINGS,
};

use super::head::NATS_PORT;
use crate::{
    local::{files, nats_server, paths::Paths},
    output::{self, Format},
};

fn of_mistake(check: &str, UserError { message, hint, .. }: UserError, otherwise: &str) -> Finding {
    Finding::fault(check, message, hint.unwrap_or_else(|| otherwise.to_owned()))
}

fn unusable(error: anyhow::Error) -> Vec<Finding> {
    let otherwise = if nix::unistd::geteuid().is_root() {
        "mend that file"
    } else {
        "run `remuda doctor` as root"
    };
    let text = format!("{error:#}");
    let (detail, hint) = text.split_once("\nhint: ").unwrap_or((&text, otherwise));
    vec![Finding::fault("configuration", detail, hint)]
}

fn of_server(BusFacts { server, version, syncs_always }: BusFacts) -> Finding {
    let server = remuda_common::base::error::excerpt(&server, 12);
    match (is_new_enough(&version), syncs_always) {
        (false, _) => Finding::fault(
            "nats",
            format!("{server} runs {version}, which is too old"),
            nats_server::GET_ONE,
        ),
        (_, false) => Finding::fault(
            "nats",
            format!("{server} does not sync each write, so a power cut would lose jobs"),
            "set `sync_interval: always` in its `jetstream` block, and restart it",
        ),
        _ => Finding::ok("nats", format!("{server} runs {version}, and syncs each write")),
    }
}

/// The coordinator, its clock and its NATS, as this link reaches them.
async fn cluster(link: ApiEndpoint) -> Vec<Finding> {
    let unreachable = "start remuda-coordinator on the head, and open its port; if the head has moved, run `remuda join` again";
    let mut url = link.url.clone();
    let heads = link.heads.len();
    let mut found = introduce(&url).await;
    for other in &link.heads {
        if found.is_err() {
            url = other.clone();
            found = introduce(other).await;
        }
    }
    let (head, own) = match (found, Endpoint::new(link)) {
        (Ok(head), Ok(own)) => (head, own),
        (Err(error), _) => {
            return vec![Finding::fault("coordinator", error.to_string(), unreachable)];
        }
        (_, Err(mistake)) => return vec![of_mistake("coordinator", mistake, unreachable)],
    };
    let mut findings = vec![
        match Release::own().check_against(&head.release) {
            Ok(()) => Finding::ok("coordinator", format!("{} answers at {url}", head.release)),
            Err(mistake) => of_mistake("coordinator", mistake, ""),
        },
        match head.check_clock(SystemTime::now().into()) {
            Ok(()) => Finding::ok("clock", "it agrees with the coordinator's"),
            Err(mistake) => of_mistake("clock", mistake, SET_THE_CLOCK),
        },
    ];
    match own.call::<Vec<BusFacts>>(own.get("agent/bus")).await {
        Ok(servers) => {
            if heads >= REPLICAS && servers.len() < REPLICAS {
                let found = format!("only {} of {REPLICAS} servers answer", servers.len());
                findings.push(Finding::warning(
                    "nats",
                    found,
                    "`remuda head list` says which is missing",
                ));
            }
            findings.extend(servers.into_iter().map(of_server));
        }
        Err(Error::Unknown(mistake) | Error::UserError(mistake)) => {
            findings.push(of_mistake("credential", mistake, "join again"))
        }
        Err(Error::Unreachable(cause)) => {
            findings.push(Finding::fault(
                "certificate",
                cause,
                "check the clock; if the head has a new authority, run `remuda join` again",
            ));
        }
        Err(error) => findings.push(Finding::fault(
            "nats",
            error.to_string(),
            "start remuda-nats on the head",
        )),
    }
    findings
}

async fn bus(credential: &Credential) -> anyhow::Result<String> {
    let welcome = credential.welcome.clone().ok_or_else(|| anyhow::anyhow!("it has not joined"))?;
    let pass = credential.pass();
    let options = options(welcome.nats_authority.as_deref(), move || pass.clone())?;
    let connected = options.connect(servers(&welcome.nats_urls)?).await;
    connected
        .map(|_| welcome.nats_urls.clone())
        .map_err(|error| anyhow::anyhow!("NATS at {}: {error}", welcome.nats_urls))
}

/// What can be checked only once it has joined.
pub(super) async fn as_node(
    config: &remuda_agent::Config,
    credential: &Credential,
) -> Vec<Finding> {
    let shared = credential.welcome.as_ref().map_or(&[][..], |welcome| &welcome.shared);
    let mut findings = doctor::mounts(config, shared).await;
    findings.push(match bus(credential).await {
        Ok(urls) => Finding::ok("port", format!("NATS takes this node's credential at {urls}")),
        Err(error) => Finding::fault("port", error.to_string(), "start NATS, open its port to this machine, and start the agent, which renews its credential"),
    });
    findings
}

fn port(address: SocketAddr, service: &str, should_be_taken: bool) -> Finding {
    let port = address.port();
    match (TcpListener::bind(address).is_err(), should_be_taken) {
        (true, true) => Finding::ok("port", format!("{port} is in use, as {service} has it")),
        (false, false) => Finding::ok("port", format!("{port} is free for {service}")),
        (false, true) => {
            Finding::fault("port", format!("nothing listens on {port}"), format!("start {service}"))
        }
        (true, false) => Finding::warning(
            "port",
            format!("{port} is taken"),
            "on a head, free it or give `remuda init` another",
        ),
    }
}

async fn installed_nats() -> Finding {
    match nats_server::require().await {
        Ok(program) => Finding::ok("nats", format!("{} is new enough", program.display())),
        Err(error) => Finding::warning(
            "nats",
            format!("a head needs one, and {}", error.message),
            nats_server::GET_ONE,
        ),
    }
}

async fn head(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let config: remuda_coordinator::Config = files::read_toml(&paths.coordinator_file)?;
    config.check()?;
    let mut findings = vec![port(config.listen, "remuda-coordinator", true)];
    let membership = Membership::load(&config.state_dir)?.unwrap_or_else(|| Membership::new(None));
    if let Err(removal) = membership.require_member() {
        return Ok(vec![of_mistake("head", removal, "")]);
    }
    if !config.state_dir.join(SITE_SYSTEM_USER).exists() {
        findings.push(installed_nats().await);
        let has_server = membership.is_first() || membership.group().is_some();
        let has_routes = membership.group().is_some();
        let ports = [(client_address(&config)?, has_server), (route_address(&config)?, has_routes)];
        findings.extend(
            ports
                .into_iter()
                .filter(|(_, is_used)| *is_used)
                .map(|(address, _)| port(address, "remuda-nats", true)),
        );
    }
    if let Some(damage) = if_present(std::fs::read_to_string(config.state_dir.join(FINDINGS)))? {
        findings.push(Finding::fault("journal", damage, "`remuda repair` says what can be saved"));
    }
    findings.push(
        doctor::disk(&config.state_dir, config.limits.least_free_disk, config.store.keep_free)
            .await,
    );
    if let Some(Err(error)) = config.tls.as_ref().map(|site| site.load(&config.host()?)) {
        findings.push(of_mistake("certificate", error, "put a good one in its place"));
    }
    let url = config.url.clone().unwrap_or(format!("http://{}", config.listen));
    let authority = tls::authority(&config)?;
    let keys = config
        .state_dir
        .join(NATS_KEY)
        .exists()
        .then(|| Keys::open(&config.state_dir))
        .transpose()?;
    findings
        .extend(cluster(ApiEndpoint::to(url, authority, keys.map(|keys| keys.head_token()))).await);
    Ok(findings)
}

/// As the agent would have it by now.
async fn renewed(directory: &Path) -> anyhow::Result<Credential> {
    let saved = Credential::require(directory)?;
    let mut fresh = saved.clone();
    Ok(fresh.renew().await.map_or(saved, |()| fresh))
}

async fn node(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let config: remuda_agent::Config = files::read_toml(&paths.agent_file)?;
    config.check()?;
    let mut findings = doctor::machine(&config).await?;
    let credential = match renewed(&config.state_dir).await {
        Ok(credential) => credential,
        Err(error) => return Ok([findings, unusable(error)].concat()),
    };
    findings.extend(doctor::cuda(&config, credential.name.clone()).await?);
    findings.extend(as_node(&config, &credential).await);
    findings.extend(cluster(credential.link()).await);
    findings.push(if remuda_agent::is_running(&config.state_dir) {
        Finding::ok("agent", "it runs")
    } else {
        Finding::fault(
            "agent",
            "it does not run",
            "start remuda-agent; `journalctl -u remuda-agent` says why it ended",
        )
    });
    Ok(findings)
}

async fn login_host(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let mut findings = cluster(Credential::require(&paths.relay_state())?.link()).await;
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

/// It may become either.
async fn newcomer(paths: &Paths) -> anyhow::Result<Vec<Finding>> {
    let config = remuda_agent::Config::new(paths.state.join("agent"));
    let mut findings = doctor::machine(&config).await?;
    findings.extend(doctor::cuda(&config, "localhost".parse()?).await?);
    findings.push(installed_nats().await);
    let ports = [(DEFAULT_PORT, "remuda-coordinator"), (NATS_PORT, "remuda-nats")];
    findings
        .extend(ports.map(|(number, service)| port(([0, 0, 0, 0], number).into(), service, false)));
    Ok(findings)
}

/// Gives the exit code.
pub async fn run(format: Format) -> anyhow::Result<u8> {
    let paths = Paths::find();
    let mut parts = Vec::new();
    if paths.coordinator_file.exists() {
        parts.push(head(&paths).await);
    }
    if paths.agent_file.exists() {
        parts.push(node(&paths).await);
    }
    if paths.relay_state().exists() {
        parts.push(login_host(&paths).await);
    }
    if parts.is_empty() {
        parts.push(newcomer(&paths).await);
    }
    let mut findings: Vec<Finding> = Vec::new();
    for finding in parts.into_iter().flat_map(|part| part.unwrap_or_else(unusable)) {
        if findings
            .iter()
            .all(|known| (&known.check, &known.detail) != (&finding.check, &finding.detail))
        {
            findings.push(finding);
        }
    }
    format.print(&findings, |findings| {
        output::columns(findings.iter().flat_map(|it| {
            let remedy = it
                .remedy
                .iter()
                .map(|remedy| vec![String::new(), String::new(), format!("to mend it: {remedy}")]);
            [vec![it.verdict.to_string(), it.check.clone(), it.detail.clone()]]
                .into_iter()
                .chain(remedy)
        }))
    })?;
    Ok(findings.iter().any(|finding| finding.verdict == Verdict::Fault).into())
}
