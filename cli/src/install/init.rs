//! `init`.

use std::{
    env,
    path::{self, PathBuf},
    time::Duration,
};

use remuda_client::{
    bus::{NatsCredentials, roots},
    files::{PRIVATE, private_directory},
};
use remuda_common::{
    auth::users::{AccessRole, NewToken, TokenKind, TokenRequest, UserRequest, UserSet},
    base::{
        error::{UserError, quoted},
        ids::UserName,
    },
    job::directories::check_shareable,
    policy::Policy,
};
use remuda_coordinator::{auth::keys, bootstrap, ha::Membership};
use reqwest::Method;

use super::{
    act_as_root,
    config_file::Settings,
    head::{Address, FIRST_LINES, Head},
    join,
    services::write_if_changed,
};
use crate::{
    local::{files, paths::Paths},
    output::{self, Format},
};

const STARTS_WITHIN: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    address: Address,
    /// A directory that every node has, and that jobs may use beside their user's home
    #[arg(long, value_name = "PATH")]
    shared: Vec<PathBuf>,
    /// The policy to start with
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// A group whose members get an account at first use
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// The first admin beside root. By default, whoever ran sudo
    #[arg(long, value_name = "USER")]
    admin: Option<UserName>,
    /// Make this machine a node too
    #[arg(long)]
    node: bool,
    /// With --node, do not turn on Docker's `live-restore`. Without that, a restart of Docker stops every job
    #[arg(long, requires = "node")]
    keep_docker_config: bool,
    /// The site's own certificate for --address, with its chain. It is read again when it changes
    #[arg(long, value_name = "FILE", requires_all = ["tls_key"], help_heading = "TLS")]
    tls_certificate: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_certificate", help_heading = "TLS")]
    tls_key: Option<PathBuf>,
    /// Its authority, unless every machine trusts that already
    #[arg(long, value_name = "FILE", requires = "tls_certificate", help_heading = "TLS")]
    tls_authority: Option<PathBuf>,
    /// Use the site's NATS: `tls://HOST:PORT`, with commas between several
    #[arg(long, value_name = "URLS", requires_all = ["nats_signing_key", "nats_system_user"], conflicts_with = "nats_port", help_heading = "The site's NATS")]
    nats: Option<String>,
    /// A signing key of its operator, with which remuda keeps its own account
    #[arg(long, value_name = "FILE", requires = "nats", help_heading = "The site's NATS")]
    nats_signing_key: Option<PathBuf>,
    /// The .creds file of a user of its system account
    #[arg(long, value_name = "FILE", requires = "nats", help_heading = "The site's NATS")]
    nats_system_user: Option<PathBuf>,
    /// The authority of its certificates, unless every machine trusts that already
    #[arg(long, value_name = "FILE", requires = "nats", help_heading = "The site's NATS")]
    nats_authority: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Args {
    fn starting_policy(&self) -> Result<Option<Policy>, UserError> {
        let mut policy = self.policy.as_deref().map(files::read_policy).transpose()?;
        for group in &self.group {
            let group = group.trim_start_matches('@');
            if group.parse::<u32>().is_err()
                && !matches!(nix::unistd::Group::from_name(group), Ok(Some(_)))
            {
                return Err(UserError::new(format!(
                    "this machine has no group named {}",
                    quoted(group)
                )));
            }
            policy.get_or_insert_default().access.users.insert(group.parse()?);
        }
        Ok(policy)
    }

    /// Each with its name in the state directory.
    fn site_nats_files(&self) -> Result<Vec<(&'static str, String)>, UserError> {
        type Test = fn(&str) -> bool;
        let wanted: [(_, _, Test, _); 3] = [
            (
                keys::SITE_SIGNING_KEY,
                &self.nats_signing_key,
                |text| keys::signing_key(text).is_some(),
                "operator's seed, which starts with `SO`",
            ),
            (
                keys::SITE_SYSTEM_USER,
                &self.nats_system_user,
                |text| NatsCredentials::from_file(text).is_some(),
                "NATS credential",
            ),
            (
                keys::SITE_AUTHORITY,
                &self.nats_authority,
                |text| roots(text).is_ok(),
                "certificate in PEM",
            ),
        ];
        let stated = wanted
            .into_iter()
            .filter_map(|(name, path, test, what)| Some((name, path.as_ref()?, test, what)));
        let read = stated.map(|(name, path, is_sound, what)| {
            match files::read_text(path, files::MAX_CONFIG)? {
                text if is_sound(&text) => Ok((name, text)),
                _ => Err(UserError::new(format!("{} holds no {what}", path.display()))),
            }
        });
        read.collect()
    }

    fn apply(&self, settings: &mut Settings) -> anyhow::Result<()> {
        for directory in &self.shared {
            let directory = PathBuf::from_iter(path::absolute(directory)?.components());
            check_shareable(&directory)?;
            settings.add_to("shared", directory.display());
        }
        for (key, file) in [
            ("certificate", &self.tls_certificate),
            ("key", &self.tls_key),
            ("authority", &self.tls_authority),
        ] {
            if let Some(file) = file {
                settings.set_in("tls", key, path::absolute(file)?.display());
            }
        }
        if let Some(urls) = &self.nats {
            settings.set("nats", urls);
        }
        Ok(())
    }
}

/// For a coordinator that runs.
async fn ask_for_token(head: &Head<'_>, admin: Option<&UserName>) -> anyhow::Result<String> {
    let client = head.client()?;
    if let Some(name) = admin {
        let request = UserRequest { role: Some(AccessRole::Admin), ..UserRequest::default() };
        client
            .call::<UserSet>(client.request(Method::PUT, &format!("users/{name}")).json(&request))
            .await?;
    }
    let request = TokenRequest {
        kind: TokenKind::Node,
        user: None,
        ttl: None,
        note: Some("from `remuda init`".to_owned()),
    };
    Ok(client.call::<NewToken>(client.post("tokens").json(&request)).await?.token.0)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    act_as_root("init")?;
    let paths = Paths::find();
    let mut policy = args.starting_policy()?;
    let site_files = args.site_nats_files()?;
    let mut settings = Settings::open(&paths.coordinator_file, FIRST_LINES)?;
    let state_dir =
        settings.text_of("state_dir").map_or(paths.state.join("coordinator"), PathBuf::from);
    let is_new = !state_dir.join(keys::NATS_KEY).exists();
    let had_site_nats = state_dir.join(keys::SITE_SYSTEM_USER).exists();
    if !is_new
        && ((args.nats.is_some() && !had_site_nats)
            || (args.address.nats_port.is_some() && had_site_nats))
    {
        return Err(UserError::new(
            "this cluster is on another kind of NATS, which holds its jobs, and cannot change",
        )
        .into());
    }
    let reach =
        |settings: &Settings| ["url", "nats"].map(|key| settings.text_of(key).map(str::to_owned));
    let known_reach = reach(&settings);
    let has_own_nats = args.nats.is_none() && !had_site_nats;
    args.address.apply(&mut settings, &paths, has_own_nats)?;
    args.apply(&mut settings)?;
    let has_moved = !is_new && reach(&settings) != known_reach;
    let is_shared =
        Membership::load(&state_dir)?.is_some_and(|membership| membership.roster.is_shared());
    if has_moved && is_shared {
        return Err(UserError::new(
            "this is one of several heads, and the others know it by its address",
        )
        .hint("stop it, run `remuda head remove` elsewhere, and join it afresh")
        .into());
    }
    let head = Head::check(&paths, settings, has_own_nats).await?;
    for directory in head.config.shared.iter().filter(|directory| !directory.is_dir()) {
        let directory = directory.display();
        let file = paths.coordinator_file.display();
        output::note(format_args!(
            "{directory} is no folder here, and a node that lacks it takes no job; if it is a slip, take it from `shared` in {file}"
        ));
    }
    let by_sudo = env::var("SUDO_USER")
        .ok()
        .and_then(|name| bootstrap::first_admin(&name.parse().ok()?).ok());
    let admin =
        args.admin.as_ref().map(bootstrap::first_admin).transpose()?.or(by_sudo.filter(|_| is_new));
    if is_new {
        head.require_free_ports().await?;
    } else if bootstrap::is_done(&head.config) && policy.take().is_some() {
        output::note(
            "the cluster has started before, so it keeps its policy; `remuda policy apply` and `remuda policy set access.users` change that",
        );
    }

    private_directory(&state_dir)?;
    let mut is_changed = false;
    for (name, text) in site_files {
        is_changed |= write_if_changed(&state_dir.join(name), text.as_bytes(), PRIVATE)?;
    }
    is_changed |= head.write()?;
    let admins =
        admin.iter().fold("root".to_owned(), |all, admin| format!("{all} and {}", admin.name));
    let goes_on = !is_changed && head.answers().await?;
    // What is left in a directory is read only when its head next leads.
    let left = (!goes_on && !is_shared)
        .then(|| bootstrap::leave(&head.config, policy, admin))
        .transpose()?;
    let is_running = head.start(is_changed && !is_new, STARTS_WITHIN).await? || goes_on;
    let token = match left {
        Some(token) => token,
        None => ask_for_token(&head, args.admin.as_ref()).await?,
    };
    let url = head.config.url.clone().unwrap_or_default();
    output::note(format_args!(
        "the head is at {url}; here, {admins} can administer it with no login, and `remuda portal` opens it in a browser"
    ));
    if has_moved {
        output::note(
            "that is a new address, so each machine must join again, this one too, and users log in again",
        );
    }
    match (args.node, is_running) {
        (true, true) => join::run(join::Args::of(&token, args.keep_docker_config)).await?,
        (true, false) if args.keep_docker_config => output::note(
            "once those run, make this machine a node too with the command below, and add `--keep-docker-config` to it",
        ),
        (true, false) => {
            output::note("once those run, make this machine a node too with the command below")
        }
        _ => {}
    }
    output::note(
        "on each GPU box, run this as root within a day; `remuda token create` makes another token",
    );
    args.format.print(&serde_json::json!({ "url": url, "token": token }), |_| {
        format!("remuda join {token}")
    })
}
