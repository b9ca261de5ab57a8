//! `init`: makes this machine the first head of a cluster. Running it again applies changed flags.

use std::{
    env,
    path::{self, Path, PathBuf},
    time::Duration,
};

use remuda_client::{
    bus::{NatsCredentials, roots},
    files::{PRIVATE, private_directory},
    routes,
};
use remuda_common::{
    auth::users::{AccessRole, TokenKind, TokenRequest, UserRequest},
    base::{
        error::{UserError, quoted},
        ids::UserName,
    },
    job::{directories::check_shareable, spec::Identity},
    policy::Policy,
};
use remuda_coordinator::{auth::keys, bootstrap, ha::Membership};

use super::{
    act_as_root,
    config_file::ConfigFile,
    head::{AddressArgs, Head, NEW_FILE_HEADER},
    join,
    services::write_if_changed,
};
use crate::{
    local::{files, paths::Paths},
    output::{self, Format},
};

const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    address: AddressArgs,
    /// A directory that every node has, and that jobs may use as well as their user's home
    #[arg(long, value_name = "PATH")]
    shared: Vec<PathBuf>,
    /// A file with the policy that the cluster starts with
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// A Unix group whose members get an account when they first use remuda
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// The first admin besides root [default: the user who ran sudo]
    #[arg(long, value_name = "USER")]
    admin: Option<UserName>,
    /// Make this machine a node too
    #[arg(long)]
    node: bool,
    /// With --node, do not turn on Docker's `live-restore`. Without that setting, a restart of Docker stops every job
    #[arg(long, requires = "node")]
    keep_docker_config: bool,
    /// The site's own certificate for --address, with its chain. remuda reloads the file when it changes
    #[arg(long, value_name = "FILE", requires_all = ["tls_key"], help_heading = "TLS")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_certificate", help_heading = "TLS")]
    tls_key: Option<PathBuf>,
    /// The authority that signed the certificate, unless every machine already trusts it
    #[arg(long, value_name = "FILE", requires = "tls_certificate", help_heading = "TLS")]
    tls_authority: Option<PathBuf>,
    /// Use the site's NATS servers, as `tls://HOST:PORT`, separated by commas
    #[arg(long, value_name = "URLS", requires_all = ["nats_signing_key", "nats_system_user"], conflicts_with = "nats_port", help_heading = "The site's NATS")]
    nats: Option<String>,
    /// A signing key of the NATS operator, with which remuda manages its own account
    #[arg(long, value_name = "FILE", requires = "nats", help_heading = "The site's NATS")]
    nats_signing_key: Option<PathBuf>,
    /// The .creds file of a user in the NATS system account
    #[arg(long, value_name = "FILE", requires = "nats", help_heading = "The site's NATS")]
    nats_system_user: Option<PathBuf>,
    /// The authority that signed the NATS servers' certificates, unless every machine already trusts it
    #[arg(long, value_name = "FILE", requires = "nats", help_heading = "The site's NATS")]
    nats_authority: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// A file for the site's NATS, which is copied into the state directory.
struct SiteFile {
    name: &'static str,
    text: String,
}

fn read_site_file(
    path: &Path,
    name: &'static str,
    expected: &str,
    is_valid: fn(&str) -> bool,
) -> Result<SiteFile, UserError> {
    let text = files::read_text(path, files::MAX_CONFIG)?;
    if !is_valid(&text) {
        return Err(UserError::new(format!("{} holds no {expected}", path.display())));
    }
    Ok(SiteFile { name, text })
}

impl Args {
    /// The policy of `--policy` and `--group`, if either is given.
    fn starting_policy(&self) -> Result<Option<Policy>, UserError> {
        let mut policy = self.policy.as_deref().map(files::read_policy).transpose()?;
        for group in &self.group {
            let group = group.trim_start_matches('@');
            let is_gid = group.parse::<u32>().is_ok();
            if !is_gid && !matches!(nix::unistd::Group::from_name(group), Ok(Some(_))) {
                return Err(UserError::new(format!(
                    "this machine has no group named {}",
                    quoted(group)
                )));
            }
            policy.get_or_insert_default().access.users.insert(group.parse()?);
        }
        Ok(policy)
    }

    fn site_nats_files(&self) -> Result<Vec<SiteFile>, UserError> {
        let mut files = Vec::new();
        if let Some(path) = &self.nats_signing_key {
            let expected = "operator's seed, which starts with `SO`";
            let is_valid = |text: &str| keys::signing_key(text).is_some();
            files.push(read_site_file(path, keys::SITE_SIGNING_KEY, expected, is_valid)?);
        }
        if let Some(path) = &self.nats_system_user {
            let is_valid = |text: &str| NatsCredentials::from_file(text).is_some();
            files.push(read_site_file(path, keys::SITE_SYSTEM_USER, "NATS credential", is_valid)?);
        }
        if let Some(path) = &self.nats_authority {
            let is_valid = |text: &str| roots(text).is_ok();
            files.push(read_site_file(path, keys::SITE_AUTHORITY, "certificate in PEM", is_valid)?);
        }
        Ok(files)
    }

    /// Writes the flags other than the addresses into the configuration.
    fn apply(&self, file: &mut ConfigFile) -> anyhow::Result<()> {
        for directory in &self.shared {
            // Going through the components drops a trailing slash.
            let directory: PathBuf = path::absolute(directory)?.components().collect();
            check_shareable(&directory)?;
            file.add_to("shared", directory.display());
        }
        let tls_files = [
            ("certificate", &self.tls_certificate),
            ("key", &self.tls_key),
            ("authority", &self.tls_authority),
        ];
        for (key, tls_file) in tls_files {
            if let Some(tls_file) = tls_file {
                file.set_in("tls", key, path::absolute(tls_file)?.display());
            }
        }
        if let Some(urls) = &self.nats {
            file.set("nats", urls);
        }
        Ok(())
    }
}

/// What `init` is about to set up.
struct Setup<'a> {
    head: Head<'a>,
    /// The machine has no cluster yet.
    is_new: bool,
    /// An existing cluster gets a new URL for REST or NATS.
    has_moved: bool,
    has_other_heads: bool,
}

/// The URLs by which other machines know this head.
fn public_urls(file: &ConfigFile) -> [Option<String>; 2] {
    ["url", "nats"].map(|key| file.get_text(key).map(str::to_owned))
}

/// Applies the flags to the configuration in memory, and checks the result.
async fn plan<'a>(args: &Args, paths: &'a Paths) -> anyhow::Result<Setup<'a>> {
    let mut file = ConfigFile::open(&paths.coordinator_file, NEW_FILE_HEADER)?;
    let state_dir =
        file.get_text("state_dir").map_or(paths.state.join("coordinator"), PathBuf::from);
    let is_new = !state_dir.join(keys::NATS_KEY).exists();
    let had_site_nats = state_dir.join(keys::SITE_SYSTEM_USER).exists();
    let asks_for_other_nats =
        if had_site_nats { args.address.nats_port.is_some() } else { args.nats.is_some() };
    if !is_new && asks_for_other_nats {
        let message =
            "this cluster is on another kind of NATS, which holds its jobs, and cannot change";
        return Err(UserError::new(message).into());
    }

    let old_urls = public_urls(&file);
    let has_own_nats = args.nats.is_none() && !had_site_nats;
    args.address.apply(&mut file, paths, has_own_nats)?;
    args.apply(&mut file)?;
    let has_moved = !is_new && public_urls(&file) != old_urls;
    let has_other_heads =
        Membership::load(&state_dir)?.is_some_and(|membership| membership.roster.is_shared());
    if has_moved && has_other_heads {
        return Err(UserError::new(
            "this is one of several heads, and the others know it by its address",
        )
        .hint("stop it, run `remuda head remove` elsewhere, and join it afresh")
        .into());
    }
    let head = Head::check(paths, file, has_own_nats).await?;
    Ok(Setup { head, is_new, has_moved, has_other_heads })
}

fn warn_of_missing_directories(head: &Head<'_>, paths: &Paths) {
    let file = paths.coordinator_file.display();
    for directory in head.config.shared.iter().filter(|directory| !directory.is_dir()) {
        let directory = directory.display();
        output::note(format_args!(
            "{directory} is not a directory here, and a node that lacks it takes no job; if that is a typing error, remove it from `shared` in {file}"
        ));
    }
}

/// The user who ran sudo, if that account could be an admin.
fn sudo_user() -> Option<Identity> {
    let name = env::var("SUDO_USER").ok()?.parse().ok()?;
    bootstrap::first_admin(&name).ok()
}

/// Has a running coordinator make a user an admin, and create a join token.
async fn ask_for_token(head: &Head<'_>, admin: Option<&UserName>) -> anyhow::Result<String> {
    let client = head.client()?;
    if let Some(name) = admin {
        let request = UserRequest { role: Some(AccessRole::Admin), ..UserRequest::default() };
        client.send(routes::set_user(name, &request)).await?;
    }
    let note = Some("from `remuda init`".to_owned());
    let request = TokenRequest { kind: TokenKind::Node, user: None, ttl: None, note };
    Ok(client.call(routes::create_token(&request)).await?.token.0)
}

/// `--node`. Joining needs a running coordinator, so without one this only says what to do.
async fn join_as_node(args: &Args, token: &str, is_running: bool) -> anyhow::Result<()> {
    if is_running {
        return join::run(join::Args::for_node(token, args.keep_docker_config)).await;
    }
    let advice = "once those run, make this machine a node too with the command below";
    if args.keep_docker_config {
        output::note(format_args!("{advice}, and add `--keep-docker-config` to it"));
    } else {
        output::note(advice);
    }
    Ok(())
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    act_as_root("init")?;
    let paths = Paths::find();
    let mut policy = args.starting_policy()?;
    let site_files = args.site_nats_files()?;
    let Setup { head, is_new, has_moved, has_other_heads } = plan(&args, &paths).await?;
    warn_of_missing_directories(&head, &paths);
    let admin = match &args.admin {
        Some(name) => Some(bootstrap::first_admin(name)?),
        None if is_new => sudo_user(),
        None => None,
    };
    if is_new {
        head.require_free_ports().await?;
    } else if bootstrap::is_done(&head.config) && policy.is_some() {
        policy = None;
        output::note(
            "the cluster has started before, so it keeps its policy; `remuda policy apply` and `remuda policy set access.users` change that",
        );
    }

    let state_dir = &head.config.state_dir;
    private_directory(state_dir)?;
    let mut is_changed = false;
    for SiteFile { name, text } in site_files {
        is_changed |= write_if_changed(&state_dir.join(name), text.as_bytes(), PRIVATE)?;
    }
    is_changed |= head.write()?;

    let admins = match &admin {
        Some(admin) => format!("root and {}", admin.name),
        None => "root".to_owned(),
    };
    let keeps_running = !is_changed && head.is_serving().await?;
    // A coordinator reads the policy, the admin and the token that are left in its state directory only
    // when it next becomes the leader. If that may not be soon, they go through REST instead.
    let mut saved_token = None;
    if !keeps_running && !has_other_heads {
        saved_token = Some(bootstrap::leave(&head.config, policy, admin)?);
    }
    let is_running = head.start(is_changed && !is_new, START_TIMEOUT).await? || keeps_running;
    let token = match saved_token {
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
    if args.node {
        join_as_node(&args, &token, is_running).await?;
    }
    output::note(
        "on each GPU box, run this as root within a day; `remuda token create` makes another token",
    );
    let json = serde_json::json!({ "url": url, "token": token });
    args.format.print(&json, |_| format!("remuda join {token}"))
}
