//! The client's file, which says where the cluster is and who the user is.

use std::{
    env,
    io::{self, IsTerminal},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::{User, getegid, geteuid};
use remuda_common::{
    auth::token::Token,
    base::{error::UserError, secrets::Secret, units::Bytes},
    job::{directories::check_shareable, spec::Identity},
    protocol::agent::ApiEndpoint,
};
use serde::Deserialize;

use crate::{
    local::{files, paths::Paths},
    output,
};

pub const FILE: &str = "client.toml";

/// A [`ApiEndpoint`] that a person may have typed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Login {
    url: String,
    #[serde(default)]
    heads: Vec<String>,
    token: Option<Secret>,
    authority: Option<String>,
}

fn own_directory(variable: &str, in_home: &str) -> Option<PathBuf> {
    let stated =
        env::var_os(variable).map(PathBuf::from).filter(|directory| directory.is_absolute());
    Some(stated.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("remuda"))
}

pub fn default_dev_directory() -> Option<PathBuf> {
    Some(own_directory("XDG_STATE_HOME", ".local/state")?.join("dev"))
}

/// A link to the file of the `remuda dev` that this user started last.
pub fn running_dev_link() -> Option<PathBuf> {
    Some(own_directory("XDG_STATE_HOME", ".local/state")?.join("running-dev.toml"))
}

fn stated_file() -> Option<PathBuf> {
    env::var_os("REMUDA_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Where `remuda login` keeps a login.
pub fn own_file() -> Option<PathBuf> {
    stated_file().or_else(|| Some(own_directory("XDG_CONFIG_HOME", ".config")?.join(FILE)))
}

pub fn save(path: &Path, link: &ApiEndpoint) -> anyhow::Result<()> {
    files::write_private(path, &toml::to_string(link)?)
}

/// The other lines of the file stay as they are.
pub fn remember_heads(path: &Path, link: &ApiEndpoint) -> anyhow::Result<()> {
    let mut document: toml_edit::DocumentMut =
        files::read_text(path, files::MAX_CONFIG)?.parse()?;
    document["url"] = toml_edit::value(&link.url);
    document["heads"] = toml_edit::value(toml_edit::Array::from_iter(&link.heads));
    // Root may be using another user's file, or a link to one.
    let (path, owner) = (path.canonicalize()?, path.metadata()?.uid());
    anyhow::ensure!(owner == geteuid().as_raw(), "it is another user's");
    files::write_private(&path, &document.to_string())
}

/// With the file that it is in, if any.
pub fn find() -> Result<(ApiEndpoint, Option<PathBuf>), UserError> {
    let existing = |path: Option<PathBuf>| path.filter(|path| path.exists());
    let login = stated_file().or(existing(own_file()));
    let paths = Paths::find();
    let is_installed = [&paths.socket, &paths.coordinator_file, &paths.relay_state()]
        .iter()
        .any(|path| path.exists());
    let dev = existing(running_dev_link()).filter(|_| login.is_none());
    if is_installed && dev.is_some() {
        crate::output::note("this goes to your `remuda dev`, and not to this machine's cluster");
    }
    let own = login.or(dev);
    if own.is_none() && is_installed {
        return Ok((paths.local_link(), None));
    }
    let path = own
        .or(existing(default_dev_directory().map(|directory| directory.join(FILE))))
        .ok_or_else(|| {
            UserError::new("no cluster is set up for you")
                .hint("give `remuda login` a token, or start one on this machine with `remuda dev`")
        })?;
    let Login { url, heads, token, authority } = files::read_toml(&path)?;
    Ok((ApiEndpoint { url, heads, authority, token }, Some(path)))
}

/// Whoever runs this process, as a user of the cluster.
pub fn own_identity() -> anyhow::Result<Identity> {
    let uid = geteuid();
    let gid = getegid();
    let name = User::from_uid(uid)?.and_then(|user| user.name.parse().ok());
    Ok(Identity {
        name: name.map_or_else(|| format!("uid{uid}").parse(), Ok)?,
        uid: uid.as_raw(),
        gid: gid.as_raw(),
        home: env::home_dir().filter(|home| check_shareable(home).is_ok()),
    })
}

/// With none, or with `-`, it comes from standard input, where no list of processes shows it.
pub fn read(stated: Option<&str>) -> anyhow::Result<Token> {
    let text = match stated.filter(|text| *text != "-") {
        Some(text) => text.to_owned(),
        None if io::stdin().is_terminal() => {
            output::note("paste the token, and press Enter");
            io::stdin().lines().next().transpose()?.unwrap_or_default()
        }
        None => files::read_text(files::or_stdin(Path::new("-")), Bytes::kib(16))?,
    };
    Ok(text.parse()?)
}
