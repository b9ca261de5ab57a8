//! `token`: creates, lists, renews and revokes tokens.

use remuda_client::{Client, routes};
use remuda_common::{
    auth::{
        token::{Token, token_id},
        users::{NewToken, TokenKind, TokenRequest, TokenView},
    },
    base::{
        error::{UserError, quoted},
        ids::UserName,
        units::Seconds,
    },
};

use crate::output::{self, Format, or_dash};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a token and print it. Without a flag for another kind, the token lets nodes join
    Create(CreateArgs),
    /// List your tokens. An admin sees everyone's
    List(Format),
    /// Extend the life of a token. The token stays the same, so no new login is needed
    Renew {
        /// The token's id from `remuda token list` [default: the token that you are logged in with]
        id: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Revoke a token. Machines that have already joined with it stay in the cluster
    Revoke {
        /// The token's id from `remuda token list`, or the token itself
        id: String,
    },
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// Create a token for `remuda login` and REST, for this user or else for you
    #[arg(long, value_name = "NAME", group = "kind")]
    // This is how clap spells a flag whose value is optional.
    user: Option<Option<UserName>>,
    /// Create a token for joining a login host. The cluster trusts a login host to identify its users
    #[arg(long, group = "kind")]
    login_host: bool,
    /// Create a token for joining a head. A head gets all the cluster's keys
    #[arg(long, group = "kind")]
    head: bool,
    /// Create a NATS credential that can only subscribe, printed as a .creds file
    #[arg(long, group = "kind")]
    monitor: bool,
    /// How long the token is valid [default: 90 days and renewable for a person, a day for a node or a login host, an hour for a head, and otherwise no limit]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Seconds>,
    /// A note on what the token is for
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    #[command(flatten)]
    format: Format,
}

/// Tells the user how to use a new token.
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

impl CreateArgs {
    fn kind(&self) -> TokenKind {
        if self.user.is_some() {
            TokenKind::User
        } else if self.login_host {
            TokenKind::LoginHost
        } else if self.head {
            TokenKind::Head
        } else if self.monitor {
            TokenKind::Monitor
        } else {
            TokenKind::Node
        }
    }
}

async fn create(client: &Client, args: CreateArgs) -> anyhow::Result<()> {
    let request = TokenRequest {
        kind: args.kind(),
        user: args.user.flatten(),
        ttl: args.ttl,
        note: args.note,
    };
    let new = client.call(routes::create_token(&request)).await?;
    explain(&new);
    args.format.print(&new, |new| new.token.0.trim_end().to_owned())
}

pub(super) fn table(tokens: &[TokenView]) -> String {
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
}

/// A token's id, given either the id or the token itself.
fn id_of(id_or_token: String) -> anyhow::Result<String> {
    let id = match id_or_token.parse::<Token>() {
        Ok(token) => token_id(&token.to_string()),
        Err(_) => id_or_token,
    };
    if id.is_empty() || !id.chars().all(|c| c.is_ascii_hexdigit()) {
        // This may be a damaged token, so only its start is shown.
        let start: String = id.chars().take(12).collect();
        return Err(UserError::new(format!("{} is not a token's id", quoted(&start)))
            .hint("`remuda token list` has them")
            .into());
    }
    Ok(id)
}

async fn renew(client: &Client, id: Option<String>, format: Format) -> anyhow::Result<()> {
    let id = match (id, &client.endpoint().token) {
        (Some(id), _) => id_of(id)?,
        (None, Some(token)) => token_id(&token.0),
        (None, None) => {
            let error = UserError::new("you use no token on this machine");
            return Err(error.hint("give the id of one from `remuda token list`").into());
        }
    };
    // The usual warning would tell the user to do what they are doing.
    let client = client.clone().with_expiry_warning(|_| {});
    let token = client.call(routes::renew_token(&id)).await?;
    format.print(&token, |token| {
        let until = or_dash(token.expires_at.map(|at| format!("{at:#}")));
        format!("token {} is valid until {until}", token.id)
    })
}

async fn revoke(client: &Client, id_or_token: String) -> anyhow::Result<()> {
    let token = client.call(routes::revoke_token(&id_of(id_or_token)?)).await?;
    output::note(format_args!("{} token {} is revoked", token.kind, token.id));
    Ok(())
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create(args) => create(client, args).await,
        Command::List(format) => {
            let tokens = client.call(routes::list_tokens()).await?;
            format.print(tokens.as_slice(), table)
        }
        Command::Renew { id, format } => renew(client, id, format).await,
        Command::Revoke { id } => revoke(client, id).await,
    }
}
