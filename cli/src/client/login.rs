//! The login file, which says where the cluster is and holds the user's token.

use std::{
    env,
    io::{self, IsTerminal},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::geteuid;
use remuda_common::{
    auth::token::Token,
    base::{error::UserError, secrets::Secret, units::Bytes},
    protocol::agent::ApiEndpoint,
};
use serde::Deserialize;

use crate::{
    local::{files, paths::Paths},
    output,
};

pub const FILE: &str = "client.toml";

/// Where this user's commands go.
pub struct Login {
    pub endpoint: ApiEndpoint,
    /// `None` for the local socket, which needs no login file.
    pub file: Option<PathBuf>,
}

/// The fields of an [`ApiEndpoint`], read strictly because a person may have typed them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LoginFile {
    url: String,
    #[serde(default)]
    heads: Vec<String>,
    token: Option<Secret>,
    authority: Option<String>,
}

/// remuda's directory under the one that an XDG variable names, or else under its default in the home.
fn xdg_directory(variable: &str, default_in_home: &str) -> Option<PathBuf> {
    let base = match env::var_os(variable).map(PathBuf::from) {
        Some(directory) if directory.is_absolute() => directory,
        _ => env::home_dir()?.join(default_in_home),
    };
    Some(base.join("remuda"))
}

fn state_directory() -> Option<PathBuf> {
    xdg_directory("XDG_STATE_HOME", ".local/state")
}

/// Where `remuda dev` keeps its state unless it is given `--dir`.
pub fn default_dev_directory() -> Option<PathBuf> {
    Some(state_directory()?.join("dev"))
}

/// A symbolic link to the login file of the `remuda dev` that this user started last.
pub fn running_dev_link() -> Option<PathBuf> {
    Some(state_directory()?.join("running-dev.toml"))
}

/// The login file that `REMUDA_CONFIG` names.
pub fn file_from_environment() -> Option<PathBuf> {
    env::var_os("REMUDA_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The file that `remuda login` writes.
pub fn user_file() -> Option<PathBuf> {
    file_from_environment()
        .or_else(|| Some(xdg_directory("XDG_CONFIG_HOME", ".config")?.join(FILE)))
}

pub fn save(path: &Path, endpoint: &ApiEndpoint) -> anyhow::Result<()> {
    files::write_private(path, &toml::to_string(endpoint)?)
}

/// Updates the URL, the heads and their authority in a login file, and leaves its other lines as they are.
pub fn save_heads(path: &Path, endpoint: &ApiEndpoint) -> anyhow::Result<()> {
    let mut document: toml_edit::DocumentMut =
        files::read_text(path, files::MAX_CONFIG)?.parse()?;
    let heads: toml_edit::Array = endpoint.heads.iter().collect();
    document["url"] = toml_edit::value(&endpoint.url);
    document["heads"] = toml_edit::value(heads);
    if let Some(authority) = &endpoint.authority {
        document["authority"] = toml_edit::value(authority);
    }
    // Root may be using another user's file, or a link to one.
    let path = path.canonicalize()?;
    anyhow::ensure!(path.metadata()?.uid() == geteuid().as_raw(), "it is another user's");
    files::write_private(&path, &document.to_string())
}

fn read(path: PathBuf) -> Result<Login, UserError> {
    let LoginFile { url, heads, token, authority } = files::read_toml(&path)?;
    Ok(Login { endpoint: ApiEndpoint { url, heads, authority, token }, file: Some(path) })
}

/// Finds the user's cluster. In order, it tries the user's own login file, a running `remuda dev`,
/// this machine's socket, and the default directory of `remuda dev`.
pub fn find() -> Result<Login, UserError> {
    let if_exists = |path: Option<PathBuf>| path.filter(|path| path.exists());
    if let Some(file) = file_from_environment().or(if_exists(user_file())) {
        return read(file);
    }
    let paths = Paths::find();
    let is_installed =
        paths.socket.exists() || paths.coordinator_file.exists() || paths.relay_state().exists();
    if let Some(file) = if_exists(running_dev_link()) {
        if is_installed {
            output::note("this goes to your `remuda dev`, and not to this machine's cluster");
        }
        return read(file);
    }
    if is_installed {
        return Ok(Login { endpoint: paths.socket_endpoint(), file: None });
    }
    match if_exists(default_dev_directory().map(|directory| directory.join(FILE))) {
        Some(file) => read(file),
        None => Err(UserError::new("no cluster is set up for you")
            .hint("give `remuda login` a token, or start one on this machine with `remuda dev`")),
    }
}

/// Parses a token from an argument. With no argument, or with `-`, the token is read from standard
/// input, where no list of processes shows it.
pub fn read_token(argument: Option<&str>) -> anyhow::Result<Token> {
    let text = match argument {
        Some(text) if text != "-" => text.to_owned(),
        _ if io::stdin().is_terminal() => {
            output::note("paste the token, and press Enter");
            io::stdin().lines().next().transpose()?.unwrap_or_default()
        }
        _ => files::read_text(Path::new(files::STDIN), Bytes::kib(16))?,
    };
    Ok(text.parse()?)
}
