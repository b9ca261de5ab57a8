//! `user`.

use std::path::PathBuf;

use remuda_common::{
    api::{AccessRole, NewToken, User},
    folders::check_shareable,
    ids::UserName,
    mistake::Mistake,
    spec::Identity,
};

use crate::{
    client::Client,
    login::Login,
    output::{self, Format, or_dash},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a user, and print their login file
    Add(NewUser),
    /// Give a user a new token in place of the old, and print their login file
    Token {
        name: UserName,
        #[command(flatten)]
        format: Format,
    },
    /// List the users
    List(Format),
}

#[derive(clap::Args)]
pub struct NewUser {
    name: UserName,
    /// `user` or `admin`
    #[arg(long, default_value = "user")]
    role: AccessRole,
    /// By default, that of this machine's account of the same name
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

impl NewUser {
    fn user(&self) -> anyhow::Result<User> {
        let name = self.name.clone();
        let local = nix::unistd::User::from_name(name.as_str())?;
        let local = local.filter(|local| self.uid.is_none_or(|uid| uid == local.uid.as_raw()));
        let uid = self.uid.or(local.as_ref().map(|local| local.uid.as_raw())).ok_or_else(|| {
            Mistake::new(format!("this machine has no account named {name}"))
                .hint("give the uid that their files belong to, with --uid")
        })?;
        let gid = self.gid.or(local.as_ref().map(|local| local.gid.as_raw())).unwrap_or(uid);
        let usual_home = local.map(|local| local.dir).filter(|home| check_shareable(home).is_ok());
        let identity = Identity { name, uid, gid, home: self.home.clone().or(usual_home) };
        Ok(User { identity, role: self.role })
    }
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let (request, format) = match command {
        Command::Add(new) => (client.post("users").json(&new.user()?), new.format),
        Command::Token { name, format } => (client.post(&format!("users/{name}/token")), format),
        Command::List(format) => return list(client, format).await,
    };
    let NewToken { user, token } = client.call(request).await?;
    output::note(format_args!(
        "{user} should save this as ~/.config/remuda/client.toml; it is shown once"
    ));
    let login = Login { url: client.login.url.clone(), token };
    let file = toml::to_string(&login)?;
    format.print(&login, |_| file.trim_end().to_owned())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let users: Vec<User> = client.call(client.get("users")).await?;
    format.print(&users, |users| {
        let rows =
            users.iter().map(|User { identity: Identity { name, uid, gid, home }, role }| {
                let home = or_dash(home.as_ref().map(|home| home.display()));
                [name.to_string(), role.to_string(), uid.to_string(), gid.to_string(), home]
            });
        output::table(["USER", "ACCESS ROLE", "UID", "GID", "HOME"], rows)
    })
}
