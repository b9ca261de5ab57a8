//! Finds a script's `#SBATCH` options, as sbatch does.

use std::{ffi::OsString, fmt};

use remuda_common::{
    base::error::{UserError, closest, quoted},
    job::slurm::DIRECTIVE_PREFIX,
};
use remuda_wire::slurm::{
    getopt::{self, Given, Operands, Syntax},
    options::Context,
};

use crate::text::with_plain_spaces;

/// Where an option was given. A later source overrides an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Line(usize),
    Variable(&'static str),
    CommandLine,
}

/// One of sbatch's options, from any source.
#[derive(Debug, Clone)]
pub struct Directive {
    pub source: Source,
    /// The option's long name.
    pub name: &'static str,
    pub value: String,
}

/// Says where the option is, for messages.
impl fmt::Display for Directive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source {
            Source::Line(line) => write!(f, "line {line}: --{}", self.name),
            Source::Variable(variable) => f.write_str(variable),
            Source::CommandLine => write!(f, "--{}", self.name),
        }
    }
}

/// What a script's `#SBATCH` lines hold.
#[derive(Default)]
pub(super) struct Found {
    pub directives: Vec<Directive>,
    /// One for each line that cannot be read.
    pub errors: Vec<UserError>,
    pub warnings: Vec<String>,
}

fn unsupported(option: &str, known: &[Syntax]) -> UserError {
    let likely = closest(option.trim_start_matches('-'), known.iter().map(|syntax| syntax.long));
    let likely = likely.map(|name| format!("did you mean `--{name}`? ")).unwrap_or_default();
    UserError::new(format!("remuda does not support the option {}", quoted(option)))
        .hint(format!("{likely}Write `#{DIRECTIVE_PREFIX}` to leave a line out"))
}

fn not_an_option(word: &str) -> UserError {
    let hint = if word.starts_with(['–', '—', '−']) {
        "it starts with a long dash, as from a web page; retype it with `-`"
    } else if ["hetjob", "packjob"].contains(&word) {
        "remuda has no heterogeneous jobs; a job file can have several roles"
    } else {
        "put quotes around a value that has spaces, and none around `=`"
    };
    UserError::new(format!("{} is not an option", quoted(word))).hint(hint)
}

fn read_line(text: &str, known: &[Syntax]) -> Result<Vec<Given>, UserError> {
    let words = shell_words::split(&with_plain_spaces(text))
        .map_err(|_| UserError::new("a quote is not closed"))?;
    let words: Vec<_> = words.into_iter().map(OsString::from).collect();
    let line =
        getopt::split(known, &words, Operands::EndTheOptions).map_err(|error| match error {
            getopt::Error::UnknownLong(name) => unsupported(&format!("--{name}"), known),
            getopt::Error::UnknownShort(letter) => unsupported(&format!("-{letter}"), known),
            getopt::Error::LongNeedsValue(name) => {
                UserError::new(format!("--{name} needs a value"))
            }
            error => UserError::new(error.to_string()),
        })?;
    match line.operands.first() {
        Some(word) => Err(not_an_option(&word.to_string_lossy())),
        None => Ok(line.options),
    }
}

pub(super) fn find(script: &str) -> Found {
    let known = Context::Batch.syntax();
    let mut found = Found::default();
    let mut first_command = None;
    for (text, line) in script.lines().zip(1..) {
        let trimmed = text.trim_start();
        let start = trimmed.get(..DIRECTIVE_PREFIX.len()).unwrap_or_default();
        if let Some(options) = text.strip_prefix(DIRECTIVE_PREFIX) {
            if let Some(first) = first_command {
                found.warnings.push(format!(
                    "line {line} is a comment, as in Slurm: directives end at the command on line {first}"
                ));
                continue;
            }
            match read_line(options, &known) {
                Ok(options) => {
                    let source = Source::Line(line);
                    let place = |Given { name, value }| Directive { source, name, value };
                    found.directives.extend(options.into_iter().map(place));
                }
                Err(error) => found.errors.push(error.at(format_args!("line {line}"))),
            }
        } else if start.eq_ignore_ascii_case(DIRECTIVE_PREFIX) {
            found.warnings.push(format!(
                "line {line} is a comment, as in Slurm: `{DIRECTIVE_PREFIX}` must start the line, in capitals"
            ));
        } else if !trimmed.is_empty() && !trimmed.starts_with('#') {
            first_command = first_command.or(Some(line));
        }
    }
    found
}

/// Whether `later` takes the place of `earlier`.
fn overrides(later: &Directive, earlier: &Directive) -> bool {
    let is_line = |directive: &Directive| matches!(directive.source, Source::Line(_));
    let has_same_source = later.source == earlier.source || (is_line(later) && is_line(earlier));
    let are_both_in = |names: &[&str]| names.contains(&later.name) && names.contains(&earlier.name);
    if has_same_source {
        return later.name == earlier.name && !["container-mounts", "export"].contains(&later.name);
    }
    later.name == earlier.name
        || are_both_in(&["mem", "mem-per-cpu", "mem-per-gpu"])
        || are_both_in(&["cpus-per-task", "cpus-per-gpu"])
}

/// Leaves out each option that a later one overrides, so that its value is not even read.
pub(super) fn effective(all: impl IntoIterator<Item = Directive>) -> Vec<Directive> {
    let mut effective: Vec<Directive> = Vec::new();
    for directive in all {
        effective.retain(|earlier| !overrides(&directive, earlier));
        effective.push(directive);
    }
    effective
}
