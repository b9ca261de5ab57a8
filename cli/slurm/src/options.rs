//! A command's options, from its variables and its command line.

use std::{env, ffi::OsString};

use nix::unistd::{Uid, User};
use remuda_common::base::ids::{NodeName, UserName};
use remuda_submit::sbatch::check_clusters;
use remuda_wire::slurm::{
    getopt::{self, Given, Operands, Syntax, Takes},
    version_line,
};

use crate::failure::{Failure, Outcome, print};

pub const fn flag(long: &'static str, short: Option<char>) -> Syntax {
    Syntax { long, short, takes: Takes::Nothing }
}

pub const fn value(long: &'static str, short: Option<char>) -> Syntax {
    Syntax { long, short, takes: Takes::Value }
}

const OF_EVERY_COMMAND: [Syntax; 3] =
    [flag("help", None), flag("usage", None), flag("version", Some('V'))];

/// The options of a command other than `sbatch` and `srun`.
pub struct Grammar {
    pub command: &'static str,
    /// What follows the command's name in its help.
    pub usage: &'static str,
    pub supported: &'static [Syntax],
    /// Slurm's other options, which are refused by name.
    pub refused: &'static [Syntax],
    /// Second names of options, each with the first name.
    pub aliases: &'static [(&'static str, &'static str)],
    /// Variables, each with the option whose default it sets.
    pub variables: &'static [(&'static str, &'static str)],
}

/// What a command was given.
pub struct Options {
    command: &'static str,
    given: Vec<Given>,
    pub operands: Vec<String>,
}

/// The failure for a command line that cannot be split.
pub fn bad_syntax(command: &str, error: &getopt::Error) -> Failure {
    Failure::new(format!("{command}: {error}\nTry \"{command} --help\" for more information"))
}

/// Whether the value of a variable leaves its switch off.
pub fn means_off(value: &str) -> bool {
    ["0", "no", "f", "false"].contains(&value.to_lowercase().as_str())
}

impl Grammar {
    fn syntax(&self) -> Vec<Syntax> {
        let mut syntax = [self.supported, self.refused, &OF_EVERY_COMMAND].concat();
        for (alias, name) in self.aliases {
            let option = self.supported.iter().find(|option| option.long == *name);
            syntax.extend(option.map(|option| Syntax { long: alias, short: None, ..*option }));
        }
        syntax
    }

    fn first_name(&self, name: &'static str) -> &'static str {
        self.aliases.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, first)| first)
    }

    /// Splits the words. A prefix that only an option and its own aliases have is not ambiguous.
    fn split(&self, words: &[OsString]) -> Result<getopt::CommandLine, getopt::Error> {
        let mut syntax = self.syntax();
        loop {
            match getopt::split(&syntax, words, Operands::MixWithOptions) {
                Err(getopt::Error::Ambiguous(_, names))
                    if names
                        .iter()
                        .all(|name| self.first_name(name) == self.first_name(names[0])) =>
                {
                    syntax.retain(|option| !names[1..].contains(&option.long));
                }
                outcome => return outcome,
            }
        }
    }

    /// Reads the options. For `--help` or `--version`, it prints the answer and ends the command.
    pub fn read(&self, words: &[OsString]) -> Outcome<Options> {
        let command = self.command;
        let line = self.split(words).map_err(|error| bad_syntax(command, &error))?;
        let mut given = line.options;
        for option in &mut given {
            option.name = self.first_name(option.name);
        }
        for &(variable, name) in self.variables {
            let takes_value = |option: &Syntax| option.long == name && option.takes == Takes::Value;
            let is_switch = !self.supported.iter().chain(self.refused).any(takes_value);
            if let Ok(value) = env::var(variable)
                && !(is_switch && means_off(&value))
                && given.iter().all(|option| option.name != name)
            {
                given.insert(0, Given { name, value });
            }
        }
        let operands = line.operands.iter().map(|word| word.to_string_lossy().into_owned());
        let options = Options { command, given, operands: operands.collect() };

        if options.has("help") || options.has("usage") {
            print(getopt::help(
                &format!("{command} {}", self.usage),
                self.supported.iter().copied(),
            ))?;
            return Err(Failure::silent(0));
        }
        if options.has("version") {
            print(version_line())?;
            return Err(Failure::silent(0));
        }
        if let Some(refused) = self.refused.iter().find(|option| options.has(option.long)) {
            return Err(options.error(format!("remuda does not support --{}", refused.long)));
        }
        if let Some(clusters) = options.value("clusters") {
            check_clusters(clusters).map_err(|error| options.error(error))?;
        }
        Ok(options)
    }
}

impl Options {
    pub fn error(&self, message: impl std::fmt::Display) -> Failure {
        Failure::error(self.command, message)
    }

    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// The last value of an option.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.last_of(&[name]).map(|option| option.value.as_str())
    }

    /// Whichever of these options was given last.
    pub fn last_of(&self, names: &[&str]) -> Option<&Given> {
        self.given.iter().rfind(|option| names.contains(&option.name))
    }

    /// The items of an option that takes a list with commas, and may be repeated.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.given.iter().filter(|option| option.name == name);
        values.flat_map(|option| items(&option.value)).collect()
    }

    /// Fails if an operand or an option's value names nothing, as when a shell variable is unset.
    /// An empty filter would select every job.
    pub fn refuse_empty_values(&self, syntax: &[Syntax]) -> Outcome {
        let is_empty = |text: &str| items(text.trim()).next().is_none();
        if self.operands.iter().any(|operand| is_empty(operand)) {
            return Err(self.error("Invalid job id: it is empty"));
        }
        for option in syntax.iter().filter(|option| option.takes == Takes::Value) {
            if self.given.iter().any(|given| given.name == option.long && is_empty(&given.value)) {
                return Err(self.error(format!("--{} is empty", option.long)));
            }
        }
        Ok(())
    }

    /// The nodes of an option that takes a list such as `gpu[1-3]`.
    pub fn nodes(&self, name: &str) -> Outcome<Vec<NodeName>> {
        let nodes = remuda_common::base::hostlist::expand(self.value(name).unwrap_or_default());
        nodes.map_err(|error| self.error(error))
    }

    /// The users of an option that takes names or uids. `invalid` is Slurm's words before a bad one.
    pub fn users(&self, name: &str, invalid: &str) -> Outcome<Vec<UserName>> {
        let find =
            |text: &str| user_name(text).ok_or_else(|| self.error(format!("{invalid}: {text}")));
        self.list(name).into_iter().map(find).collect()
    }
}

/// Splits a list at its commas, apart from those in brackets.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_in_brackets = false;
    let items = list.split(move |c: char| {
        is_in_brackets = (is_in_brackets || c == '[') && c != ']';
        !is_in_brackets && c == ','
    });
    items.filter(|item| !item.is_empty())
}

fn user_name(text: &str) -> Option<UserName> {
    match text.parse() {
        Ok(uid) => User::from_uid(Uid::from_raw(uid)).ok()??.name.parse().ok(),
        Err(_) => text.parse().ok(),
    }
}
