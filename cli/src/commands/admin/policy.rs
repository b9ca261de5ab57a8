//! `policy`: shows and changes the rules by which the cluster is shared.

use std::path::{Path, PathBuf};

use remuda_client::{Client, Error, routes};
use remuda_common::{
    base::limits,
    policy::{PolicyEffect, PolicyFile, PolicySetting},
};

use crate::{
    local::files,
    output::{self, Format, joined},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the policy as TOML, including every default
    Show(Format),
    /// Replace the policy with a TOML file. A key that the file leaves out gets its default, but one of `[access]` keeps its value
    Apply {
        /// The policy file, or `-` for standard input
        file: PathBuf,
        #[command(flatten)]
        options: ChangeOptions,
    },
    /// Set one key, such as `order first-come`, `paused true` or `classes.vision.weight 200`
    Set {
        /// The key, with dots between its parts
        key: String,
        /// The new value
        #[arg(allow_negative_numbers = true)]
        value: String,
        #[command(flatten)]
        options: ChangeOptions,
    },
}

#[derive(clap::Args)]
pub struct ChangeOptions {
    /// Show which jobs would start or be preempted, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

async fn apply(client: &Client, file: &Path, dry_run: bool) -> anyhow::Result<PolicyEffect> {
    let text = files::read_text(files::or_stdin(file), limits::POLICY)?;
    match client.call(routes::apply_policy(&PolicyFile { text, dry_run })).await {
        // The coordinator knows the line of an error, but not the name of the file.
        Err(Error::Refused(error)) if error.message.starts_with("line ") => {
            Err(error.at(file.display()).into())
        }
        outcome => Ok(outcome?),
    }
}

fn describe(effect: &PolicyEffect, dry_run: bool) -> String {
    let [change_label, start_label, preempt_label] = if dry_run {
        ["would change", "would start", "would preempt"]
    } else {
        ["changed", "starts", "preempts"]
    };
    let mut rows: Vec<_> =
        effect.changes.iter().map(|change| (change_label, change.clone())).collect();
    if rows.is_empty() {
        rows.push((change_label, "nothing".to_owned()));
    }
    rows.push((start_label, joined(&effect.start, ", ")));
    rows.push((preempt_label, joined(&effect.preempt, ", ")));
    output::fields(rows)
}

fn print_effect(effect: &PolicyEffect, options: &ChangeOptions) -> anyhow::Result<()> {
    output::notes(&effect.notes);
    options.format.print(effect, |effect| describe(effect, options.dry_run))
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Show(format) => {
            let view = client.call(routes::show_policy()).await?;
            format.print(&view.policy, |_| view.text.trim_end().to_owned())
        }
        Command::Apply { file, options } => {
            let effect = apply(client, &file, options.dry_run).await?;
            print_effect(&effect, &options)
        }
        Command::Set { key, value, options } => {
            let setting = PolicySetting { key, value, dry_run: options.dry_run };
            let effect = client.call(routes::set_policy_key(&setting)).await?;
            print_effect(&effect, &options)
        }
    }
}
