//! `secret`.

use std::io::{self, IsTerminal};

use remuda_common::base::{
    error::UserError,
    ids::SecretName,
    limits,
    secrets::{self, SecretView},
};
use reqwest::Method;

use crate::{
    client::Client,
    local::{files, signals::Interrupts, terminal},
    output::{self, Format},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a secret, read from standard input. A job gets it with `--secret NAME`
    Set {
        name: String,
        /// Caught only to say that a value is no argument.
        #[arg(hide = true, allow_hyphen_values = true)]
        value: Vec<String>,
    },
    /// Store your login to a private registry, with its password from standard input
    Login {
        /// Such as `ghcr.io`
        registry: String,
        #[arg(short, long)]
        username: String,
    },
    /// List the names of your secrets
    List(Format),
    /// Remove a secret. Tasks that are running keep it
    Remove { name: SecretName },
}

/// The line end after a single line is no part of it.
async fn read_value(what: &str) -> anyhow::Result<String> {
    let text = if io::stdin().is_terminal() {
        let mut interrupts = Interrupts::catch()?;
        let _hidden = terminal::Mode::without_echo()?;
        output::note(format_args!("type {what}, which is not shown, and then Enter"));
        tokio::select! {
            line = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose()) => line??.unwrap_or_default(),
            () = interrupts.next() => anyhow::bail!("nothing was stored"),
        }
    } else {
        files::read_text(files::or_stdin("-".as_ref()), limits::SECRET)?
    };
    let line = text.trim_end_matches(['\r', '\n']);
    if line.is_empty() {
        return Err(UserError::new(format!("{what} is empty"))
            .hint("give it on standard input, as in `< token.txt`")
            .into());
    }
    Ok(if line.contains('\n') { text } else { line.to_owned() })
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let about = |method, name: &SecretName| client.request(method, &format!("secrets/{name}"));
    let (name, value) = match command {
        // The value stays out of the message.
        Command::Set { name, value } if name.contains('=') || !value.is_empty() => {
            let error =
                UserError::new("a secret's value is no argument, since others can see those");
            return Err(error
                .hint("use `remuda secret set NAME < FILE`, or type it when asked")
                .into());
        }
        Command::Set { name, .. } => (name.parse()?, read_value("the value").await?),
        Command::Login { registry, username } => (
            secrets::of_registry(&registry)?,
            format!("{username}:{}", read_value("the password").await?),
        ),
        Command::Remove { name } => {
            return Ok(client.send(about(Method::DELETE, &name)).await.map(drop)?);
        }
        Command::List(format) => {
            let all: Vec<SecretView> = client.call(client.get("secrets")).await?;
            return format.print(&all, |all| {
                output::table(
                    ["NAME", "SET"],
                    all.iter().map(|it| [it.name.to_string(), format!("{:#}", it.set_at)]),
                )
            });
        }
    };
    client.send(about(Method::PUT, &name).body(value)).await?;
    output::note(format_args!("{name} is stored"));
    Ok(())
}
