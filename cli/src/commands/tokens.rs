//! `token`, `login` and `logout`.

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::SystemTime,
};

use remuda_client::{
    Error,
    files::{directory_of, if_present, private_directory},
    meet,
};
use remuda_common::{
    api::status::Status,
    auth::{
        token::{Token, id_of},
        users::{NewToken, TokenKind, TokenRequest, TokenView},
    },
    base::{
        error::{UserError, quoted},
        ids::UserName,
        units::{Bytes, Seconds},
    },
};
use reqwest::Method;

use crate::{
    client::Client,
    files, login,
    output::{self, Format, or_dash},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new token. Unless a flag says otherwise, it is for nodes to join with
    Create(CreateArgs),
    /// List your tokens or, for an admin, all
    List(Format),
    /// Make a token stop working. Machines that have joined with it stay
    Revoke {
        /// As `remuda token list` has it, or the token itself
        id: String,
    },
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// For `remuda login` and REST, as this user or else as you
    #[arg(long, value_name = "NAME", group = "kind")]
    user: Option<Option<UserName>>,
    /// For a machine to join as a login host, which then says who its users are
    #[arg(long, group = "kind")]
    login_host: bool,
    /// For a machine to join as a head, which gets all the cluster's keys
    #[arg(long, group = "kind")]
    head: bool,
    /// A NATS credential that can only subscribe, as a .creds file
    #[arg(long, group = "kind")]
    monitor: bool,
    /// How long it works. By default a day for joining, an hour for a head, and else for ever
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Seconds>,
    /// What it is for
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    #[command(flatten)]
    format: Format,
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

pub fn explain(new: &NewToken) {
    let until = new.view.expires_at.map(|at| format!(" until {at:#}")).unwrap_or_default();
    let usage = match new.view.kind {
        TokenKind::User => format!(
            "{} can give this to `remuda login` on any machine{until}",
            or_dash(new.view.user.as_ref())
        ),
        TokenKind::Monitor if new.authority.is_some() => {
            format!("this subscribes at {}{until}; --json has the authority to trust too", new.url)
        }
        TokenKind::Monitor => format!("this subscribes at {}{until}", new.url),
        TokenKind::Head => format!(
            "`remuda join --head TOKEN` makes a machine a head with this{until}, and gives it all the cluster's keys"
        ),
        kind => format!("`remuda join TOKEN` makes a machine a {kind} with this{until}"),
    };
    output::note(format_args!("{usage}; it is shown once, and its id is {}", new.view.id));
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create(CreateArgs { user, login_host, head, monitor, ttl, note, format }) => {
            let kind = match () {
                () if user.is_some() => TokenKind::User,
                () if login_host => TokenKind::LoginHost,
                () if head => TokenKind::Head,
                () if monitor => TokenKind::Monitor,
                () => TokenKind::Node,
            };
            let new: NewToken = client
                .call(client.post("tokens").json(&TokenRequest {
                    kind,
                    user: user.flatten(),
                    ttl,
                    note,
                }))
                .await?;
            explain(&new);
            format.print(&new, |new| new.token.0.trim_end().to_owned())
        }
        Command::List(format) => {
            format.print(&client.call(client.get("tokens")).await?, |tokens: &Vec<TokenView>| {
                let rows = tokens.iter().map(|token| {
                    [
                        token.id.clone(),
                        token.kind.to_string(),
                        or_dash(token.user.as_ref()),
                        format!("{:#} by {}", token.created_at, token.created_by),
                        or_dash(token.expires_at.map(|at| format!("{at:#}"))),
                        token.note.clone().unwrap_or_default(),
                    ]
                });
                output::table(["ID", "KIND", "USER", "CREATED", "EXPIRES", "NOTE"], rows)
            })
        }
        Command::Revoke { id } => {
            let id = id.parse::<Token>().map_or(id, |token| id_of(&token.to_string()));
            if id.is_empty() || !id.chars().all(|c| c.is_ascii_hexdigit()) {
                let shown = quoted(&id.chars().take(12).collect::<String>());
                return Err(UserError::new(format!("{shown} is not a token's id"))
                    .hint("`remuda token list` has them")
                    .into());
            }
            let token: TokenView =
                client.call(client.request(Method::DELETE, &format!("tokens/{id}"))).await?;
            output::note(format_args!("{} token {} is revoked", token.kind, token.id));
            Ok(())
        }
    }
}

pub async fn login(stated: Option<&str>) -> anyhow::Result<()> {
    let token = read(stated)?;
    let file = login::own_file();
    let file = file.ok_or_else(|| {
        UserError::new("there is no home folder").hint("name a file in REMUDA_CONFIG")
    })?;
    if token.kind != TokenKind::User {
        return Err(UserError::new("that token is for `remuda join`")
            .hint("`remuda token create --user` makes one to log in with")
            .into());
    }
    let (link, head) = meet(&token).await?;
    let client = Client::new(link)?;
    let status: Status = match client.call(client.get("status")).await {
        Err(error @ Error::Unreachable(_)) => {
            return Err(head
                .check_clock(SystemTime::now().into())
                .err()
                .map_or(error.into(), Into::into));
        }
        other => other?,
    };
    private_directory(directory_of(&file))?;
    login::save(&file, &client.current_link())?;
    output::note(format_args!(
        "you are {} ({}) at {}; the login is in {}",
        status.user,
        status.role,
        client.link.url,
        file.display()
    ));
    Ok(())
}

pub fn logout() -> anyhow::Result<()> {
    let removed =
        login::own_file().map(|file| if_present(std::fs::remove_file(file))).transpose()?.flatten();
    output::note(removed.map_or(
        "you have no login here",
        |()| "the login is forgotten; `remuda token revoke` ends its token everywhere",
    ));
    Ok(())
}
