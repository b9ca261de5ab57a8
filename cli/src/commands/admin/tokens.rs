//! `token`.

use remuda_common::{
    auth::{
        token::{Token, id_of},
        users::{NewToken, TokenKind, TokenRequest, TokenView},
    },
    base::{
        error::{UserError, quoted},
        ids::UserName,
        units::Seconds,
    },
};
use reqwest::Method;

use crate::{
    client::Client,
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
