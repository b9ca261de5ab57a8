//! `policy`.

use std::path::PathBuf;

use remuda_common::{
    base::limits,
    policy::{PolicyEffect, PolicyFile, PolicySetting, PolicyView},
};

use crate::{
    client::{self, Client},
    local::files,
    output::{self, Format, joined},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the policy as TOML, with every default
    Show(Format),
    /// Replace the policy with a TOML file. What the file leaves out has its default
    Apply {
        /// `-` reads standard input
        file: PathBuf,
        #[command(flatten)]
        how: How,
    },
    /// Set one key, such as `order first-come`, `paused true` or `classes.vision.weight 200`
    Set {
        key: String,
        #[arg(allow_negative_numbers = true)]
        value: String,
        #[command(flatten)]
        how: How,
    },
}

#[derive(clap::Args)]
pub struct How {
    /// Say which jobs would start or be preempted, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let (effect, how): (PolicyEffect, _) = match command {
        Command::Show(format) => {
            let view: PolicyView = client.call(client.get("policy")).await?;
            return format.print(&view.policy, |_| view.text.trim_end().to_owned());
        }
        Command::Apply { file, how } => {
            let body = PolicyFile {
                text: files::read_text(files::or_stdin(&file), limits::POLICY)?,
                dry_run: how.dry_run,
            };
            let effect =
                client.call(client.post("policy").json(&body)).await.map_err(|error| match error {
                    client::Error::UserError(mistake) if mistake.message.starts_with("line ") => {
                        client::Error::UserError(mistake.at(file.display()))
                    }
                    other => other,
                });
            (effect?, how)
        }
        Command::Set { key, value, how } => {
            let body = PolicySetting { key, value, dry_run: how.dry_run };
            (client.call(client.post("policy/set").json(&body)).await?, how)
        }
    };
    effect.notes.iter().for_each(output::note);
    how.format.print(&effect, |effect| {
        let labels = if how.dry_run {
            ["would change", "would start", "would preempt"]
        } else {
            ["changed", "starts", "preempts"]
        };
        let nothing = effect.changes.is_empty().then(|| "nothing".to_owned());
        let changes =
            effect.changes.iter().cloned().chain(nothing).map(|change| (labels[0], change));
        output::fields(changes.chain([
            (labels[1], joined(&effect.start, ", ")),
            (labels[2], joined(&effect.preempt, ", ")),
        ]))
    })
}
