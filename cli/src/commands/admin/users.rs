//! `user`.

use std::path::PathBuf;

use remuda_common::{
    auth::users::{
        AccessRole, NewToken, TokenKind, TokenRequest, User, UserRemoved, UserRequest, UserSet,
    },
    base::{ids::UserName, text::counted},
    job::spec::Identity,
};
use reqwest::Method;

use super::tokens;
use crate::{
    client::Client,
    output::{self, Format, joined, or_dash},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a user and print their first token, or change a user who is there
    Add(NewUser),
    /// Revoke a user's tokens, hold their jobs, and keep them out
    Remove { name: UserName },
    /// List the users
    List(Format),
}

#[derive(clap::Args)]
pub struct NewUser {
    name: UserName,
    /// `viewer`, `user`, `operator` or `admin`. For a new user, `user` by default
    #[arg(long)]
    role: Option<AccessRole>,
    /// An account for a program: it has only tokens, and is in no group
    #[arg(long)]
    service: bool,
    /// By default, that of the head's account of the same name
    #[arg(long)]
    uid: Option<u32>,
    /// By default, that account's, or else the uid
    #[arg(long)]
    gid: Option<u32>,
    /// By default, that account's
    #[arg(long, value_name = "PATH")]
    home: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

async fn add(
    client: &Client,
    NewUser { name, role, service, uid, gid, home, format }: NewUser,
) -> anyhow::Result<()> {
    let request = client.request(Method::PUT, &format!("users/{name}")).json(&UserRequest {
        role,
        uid,
        gid,
        home,
        service,
    });
    let UserSet { user, is_new, notes } = client.call(request).await?;
    notes.iter().for_each(output::note);
    output::note(format_args!(
        "{name} has the access role {}, and uid {}",
        user.role, user.identity.uid
    ));
    let mut shown = serde_json::to_value(user)?;
    if is_new {
        let request =
            TokenRequest { kind: TokenKind::User, user: Some(name), ttl: None, note: None };
        let new: NewToken = client.call(client.post("tokens").json(&request)).await?;
        tokens::explain(&new);
        shown["url"] = new.url.into();
        shown["token"] = new.token.0.into();
    }
    match shown["token"].as_str() {
        None if !format.json => Ok(()),
        token => format.print(&shown, |_| token.unwrap_or_default().to_owned()),
    }
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(new) => add(client, new).await,
        Command::Remove { name } => {
            let UserRemoved { revoked_tokens, held_jobs } =
                client.call(client.request(Method::DELETE, &format!("users/{name}"))).await?;
            output::note(format_args!(
                "{name} is removed, with {}",
                counted(revoked_tokens, "token")
            ));
            if !held_jobs.is_empty() {
                output::note(format_args!(
                    "these jobs are held, and what runs of them goes on: {}",
                    joined(held_jobs, " ")
                ));
            }
            Ok(())
        }
        Command::List(format) => {
            format.print(&client.call(client.get("users")).await?, |users: &Vec<User>| {
                let rows = users.iter().map(
                    |User { identity: Identity { name, uid, gid, home }, role, kind }| {
                        let home = or_dash(home.as_ref().map(|home| home.display()));
                        [
                            name.to_string(),
                            role.to_string(),
                            kind.to_string(),
                            uid.to_string(),
                            gid.to_string(),
                            home,
                        ]
                    },
                );
                output::table(["USER", "ACCESS ROLE", "KIND", "UID", "GID", "HOME"], rows)
            })
        }
    }
}
