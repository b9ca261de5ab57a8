//! Completions and man pages, from the same definitions as `--help`.

use std::{fs, path::Path};

use crate::output;

/// The command line without its hidden commands, which only remuda itself runs.
fn visible_commands(all: &clap::Command) -> clap::Command {
    let commands = all.get_subcommands().filter(|command| !command.is_hide_set());
    let about = all.get_about().cloned().unwrap_or_default();
    clap::Command::new("remuda").version(remuda_common::VERSION).about(about).subcommands(commands)
}

pub fn completions(all: &clap::Command, shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible_commands(all), "remuda", &mut script);
    output::print(String::from_utf8(script)?)
}

pub fn man_pages(all: &clap::Command, directory: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(directory)?;
    Ok(clap_mangen::generate_to(visible_commands(all), directory)?)
}
