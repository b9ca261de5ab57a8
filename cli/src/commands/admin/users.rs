//! `user`: adds, changes, removes and lists users.

use std::path::PathBuf;

use remuda_client::{Client, routes};
use remuda_common::{
    auth::users::{AccessRole, TokenKind, TokenRequest, User, UserRemoved, UserRequest, UserSaved},
    base::{ids::UserName, text::counted},
    job::spec::Identity,
};

use super::tokens;
use crate::output::{self, Format, joined, or_dash};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a user and print their first token, or change an existing user
    Add(AddArgs),
    /// Remove a user: revoke their tokens and those that they made for others, hold their jobs, and refuse them from now on
    Remove {
        /// The name of the user
        name: UserName,
    },
    /// List the users
    List(Format),
}

#[derive(clap::Args)]
pub struct AddArgs {
    /// The name of the user
    name: UserName,
    /// The access role: `viewer`, `user`, `operator` or `admin` [default for a new user: user]
    #[arg(long)]
    role: Option<AccessRole>,
    /// Make this an account for a program. It logs in only with tokens, and is in no group
    #[arg(long)]
    service: bool,
    /// The uid that the user's jobs run as [default: that of the account with the same name on the head]
    #[arg(long)]
    uid: Option<u32>,
    /// The gid that the user's jobs run as [default: that of the head's account, or else the uid]
    #[arg(long)]
    gid: Option<u32>,
    /// The user's home directory [default: that of the head's account]
    #[arg(long, value_name = "PATH")]
    home: Option<PathBuf>,
    /// This is the person who had the name before, and keeps its secrets and jobs. Without this, a removed user's name starts with nothing, and a uid cannot change
    #[arg(long)]
    same_person: bool,
    #[command(flatten)]
    format: Format,
}

async fn add(client: &Client, args: AddArgs) -> anyhow::Result<()> {
    let AddArgs { name, role, service, uid, gid, home, same_person, format } = args;
    let request = UserRequest { role, uid, gid, home, service, same_person };
    let UserSaved { user, is_new, notes } = client.call(routes::set_user(&name, &request)).await?;
    output::notes(notes);
    output::note(format_args!(
        "{name} has the access role {}, and uid {}",
        user.role, user.identity.uid
    ));
    let mut json = serde_json::to_value(user)?;
    if !is_new {
        return if format.json {
            output::print(serde_json::to_string_pretty(&json)?)
        } else {
            Ok(())
        };
    }

    let request = TokenRequest { kind: TokenKind::User, user: Some(name), ttl: None, note: None };
    let new = client.call(routes::create_token(&request)).await?;
    tokens::explain(&new);
    json["url"] = new.url.into();
    json["token"] = new.token.0.clone().into();
    format.print(&json, |_| new.token.0)
}

async fn remove(client: &Client, name: &UserName) -> anyhow::Result<()> {
    let UserRemoved { revoked_tokens, held_jobs, removed_recovery_keys } =
        client.call(routes::remove_user(name)).await?;
    output::note(format_args!("{name} is removed, with {}", counted(revoked_tokens, "token")));
    if !held_jobs.is_empty() {
        let jobs = joined(held_jobs, " ");
        output::note(format_args!("these jobs are held, and what runs of them goes on: {jobs}"));
    }
    for id in removed_recovery_keys {
        output::note(format_args!("removed recovery key {id}, which {name} had added"));
    }
    Ok(())
}

pub(super) fn table(users: &[User]) -> String {
    let rows = users.iter().map(|user| {
        let Identity { name, uid, gid, home } = &user.identity;
        [
            name.to_string(),
            match user.lost_access {
                Some(loss) => format!("none ({loss})"),
                None => user.role.to_string(),
            },
            user.kind.to_string(),
            uid.to_string(),
            gid.to_string(),
            or_dash(home.as_ref().map(|home| home.display())),
        ]
    });
    output::table(["USER", "ACCESS ROLE", "KIND", "UID", "GID", "HOME"], rows)
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(args) => add(client, args).await,
        Command::Remove { name } => remove(client, &name).await,
        Command::List(format) => {
            let users = client.call(routes::list_users()).await?;
            format.print(users.as_slice(), table)
        }
    }
}
