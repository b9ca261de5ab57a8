//! `secret`: tokens and registry logins that the cluster keeps for a user's jobs.

use std::{
    io::{self, IsTerminal},
    path::Path,
};

use remuda_client::{Client, routes};
use remuda_common::base::{
    error::UserError,
    ids::SecretName,
    limits,
    secrets::{self, SecretView},
};

use crate::{
    local::{files, signals::Interrupts, terminal},
    output::{self, Format},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a secret, read from standard input. A job gets it with `--secret NAME`
    Set {
        /// The name of the secret, which is also the name of its environment variable
        name: String,
        // Accepted only in order to explain that a value must not be an argument.
        #[arg(hide = true, allow_hyphen_values = true)]
        value: Vec<String>,
    },
    /// Store your login to a private registry, with the password read from standard input
    Login {
        /// The registry, such as `ghcr.io`
        registry: String,
        /// Your user name at the registry
        #[arg(short, long)]
        username: String,
    },
    /// List the names of your secrets
    List(Format),
    /// Remove a secret. Running tasks keep their copy
    Remove {
        /// The name of the secret
        name: SecretName,
    },
}

/// Reads a secret from standard input, without showing it. The line end after a single line is removed.
async fn read_value(what: &str) -> anyhow::Result<String> {
    let text = if io::stdin().is_terminal() {
        let mut interrupts = Interrupts::catch()?;
        let _hidden = terminal::Mode::without_echo()?;
        output::note(format_args!("type {what}, which is not shown, and then Enter"));
        let read_line = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose());
        tokio::select! {
            line = read_line => line??.unwrap_or_default(),
            () = interrupts.next() => anyhow::bail!("nothing was stored"),
        }
    } else {
        files::read_text(Path::new(files::STDIN), limits::SECRET)?
    };
    let line = text.trim_end_matches(['\r', '\n']);
    if line.is_empty() {
        return Err(UserError::new(format!("{what} is empty"))
            .hint("give it on standard input, as in `< token.txt`")
            .into());
    }
    Ok(if line.contains('\n') { text } else { line.to_owned() })
}

async fn store(client: &Client, name: &SecretName, value: String) -> anyhow::Result<()> {
    client.send(routes::set_secret(name, value)).await?;
    output::note(format_args!("{name} is stored"));
    Ok(())
}

fn table(secrets: &[SecretView]) -> String {
    let rows =
        secrets.iter().map(|secret| [secret.name.to_string(), format!("{:#}", secret.set_at)]);
    output::table(["NAME", "SET"], rows)
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Set { name, value } => {
            if name.contains('=') || !value.is_empty() {
                // The message must not repeat the value.
                return Err(UserError::new(
                    "a secret's value is no argument, since others can see those",
                )
                .hint("use `remuda secret set NAME < FILE`, or type it when asked")
                .into());
            }
            let name = name.parse()?;
            store(client, &name, read_value("the value").await?).await
        }
        Command::Login { registry, username } => {
            let name = secrets::of_registry(&registry)?;
            let password = read_value("the password").await?;
            store(client, &name, format!("{username}:{password}")).await
        }
        Command::Remove { name } => Ok(client.send(routes::remove_secret(&name)).await?),
        Command::List(format) => {
            let secrets = client.call(routes::list_secrets()).await?;
            for secret in secrets.iter().filter(|secret| secret.should_replace) {
                output::note(format_args!(
                    "{} is older than the cluster's keys, and whoever has the old ones may know it; get a new value, and set it again",
                    secret.name
                ));
            }
            format.print(secrets.as_slice(), table)
        }
    }
}
