//! Finds a script's `#SBATCH` options, as sbatch does.

use remuda_common::{
    base::error::{UserError, closest, quoted},
    job::slurm::DIRECTIVE_PREFIX,
};

use self::Takes::{Nothing, Value};
use crate::text::with_plain_spaces;

const MAX_WARNINGS: usize = 20;

/// Whether an option is followed by a value.
#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Value,
    /// The option can have a value only after `=`.
    Nothing,
}

/// The options that remuda acts on: the long name, the short name, and what follows.
const HONOURED: [(&str, Option<char>, Takes); 39] = [
    ("account", Some('A'), Value),
    ("array", Some('a'), Value),
    ("chdir", Some('D'), Value),
    ("constraint", Some('C'), Value),
    ("container-image", None, Value),
    ("container-mounts", None, Value),
    ("container-workdir", None, Value),
    ("cpus-per-gpu", None, Value),
    ("cpus-per-task", Some('c'), Value),
    ("dependency", Some('d'), Value),
    ("error", Some('e'), Value),
    ("exclude", Some('x'), Value),
    ("exclusive", None, Nothing),
    ("export", None, Value),
    ("gpus", Some('G'), Value),
    ("gpus-per-node", None, Value),
    ("gpus-per-task", None, Value),
    ("gres", None, Value),
    ("hold", Some('H'), Nothing),
    ("job-name", Some('J'), Value),
    ("mem", None, Value),
    ("mem-per-cpu", None, Value),
    ("mem-per-gpu", None, Value),
    ("no-requeue", None, Nothing),
    ("nodelist", Some('w'), Value),
    ("nodes", Some('N'), Value),
    ("ntasks", Some('n'), Value),
    ("ntasks-per-node", None, Value),
    ("open-mode", None, Value),
    ("output", Some('o'), Value),
    ("partition", Some('p'), Value),
    ("qos", Some('q'), Value),
    ("requeue", None, Nothing),
    ("reservation", None, Value),
    ("signal", None, Value),
    ("tasks-per-node", None, Value),
    ("time", Some('t'), Value),
    ("tmp", None, Value),
    ("workdir", None, Value),
];

/// The options that are accepted with a warning, because the job would run no differently.
const WITHOUT_EFFECT: [(&str, Option<char>, Takes); 15] = [
    ("comment", None, Value),
    ("get-user-env", None, Nothing),
    ("gres-flags", None, Value),
    ("hint", None, Value),
    ("kill-on-invalid-dep", None, Value),
    ("mail-type", None, Value),
    ("mail-user", None, Value),
    ("ntasks-per-core", None, Value),
    ("oversubscribe", Some('s'), Nothing),
    ("parsable", None, Nothing),
    ("quiet", Some('Q'), Nothing),
    ("threads-per-core", None, Value),
    ("time-min", None, Value),
    ("verbose", Some('v'), Nothing),
    ("wckey", None, Value),
];

pub(super) struct Directive {
    pub line: usize,
    /// The option's long name.
    pub name: &'static str,
    pub value: String,
}

impl Directive {
    pub fn place(&self) -> String {
        format!("line {}: --{}", self.line, self.name)
    }
}

fn known() -> impl Iterator<Item = (&'static str, Option<char>, Takes)> + Clone {
    HONOURED.into_iter().chain(WITHOUT_EFFECT)
}

fn unsupported(option: &str) -> UserError {
    let likely = closest(option.trim_start_matches('-'), known().map(|(name, ..)| name));
    let likely = likely.map(|name| format!("did you mean `--{name}`? ")).unwrap_or_default();
    UserError::new(format!("remuda does not support the option {}", quoted(option)))
        .hint(format!("{likely}Write `#{DIRECTIVE_PREFIX}` to leave a line out"))
}

/// Finds the option that a word starts with. Also returns any value that is part of the word.
fn option(word: &str) -> Result<(&'static str, Takes, Option<&str>), UserError> {
    if let Some(long) = word.strip_prefix("--") {
        let (typed, value) =
            long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        // As in sbatch, the beginning of a name will do if no other has it.
        let candidates: Vec<_> = known().filter(|(name, ..)| name.starts_with(typed)).collect();
        let only = match candidates[..] {
            [only] if typed.len() > 2 => Some(only),
            _ => None,
        };
        let found = known().find(|(name, ..)| *name == typed).or(only);
        return found
            .map(|(name, _, takes)| (name, takes, value))
            .ok_or_else(|| unsupported(&format!("--{typed}")));
    }
    let mut letters = word.strip_prefix('-').unwrap_or_default().chars();
    let Some(letter) = letters.next() else {
        let hint = if word.starts_with(['–', '—', '−']) {
            "it starts with a long dash, as from a web page; retype it with `-`"
        } else {
            "put quotes around a value that has spaces, and none around `=`"
        };
        return Err(UserError::new(format!("{} is not an option", quoted(word))).hint(hint));
    };
    let (name, _, takes) = known()
        .find(|(_, short, _)| *short == Some(letter))
        .ok_or_else(|| unsupported(&format!("-{letter}")))?;
    Ok((name, takes, Some(letters.as_str()).filter(|rest| !rest.is_empty())))
}

fn read_line(line: usize, text: &str, found: &mut Vec<Directive>) -> Result<(), UserError> {
    let words = shell_words::split(&with_plain_spaces(text))
        .map_err(|_| UserError::new("a quote is not closed"))?;
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let (name, takes, value) = option(word)?;
        let value = match (value, takes) {
            (Some(value), _) => value,
            (None, Nothing) => "",
            (None, Value) => {
                words.next().ok_or_else(|| UserError::new(format!("--{name} needs a value")))?
            }
        };
        found.push(Directive { line, name, value: value.to_owned() });
    }
    Ok(())
}

/// Returns the directives that take effect, in order, and warnings about the others.
pub(super) fn find(script: &str) -> Result<(Vec<Directive>, Vec<String>), UserError> {
    let mut found = Vec::new();
    let mut warnings = Vec::new();
    let mut first_command = None;
    for (text, line) in script.lines().zip(1..) {
        let trimmed = text.trim_start();
        let start = trimmed.get(..DIRECTIVE_PREFIX.len()).unwrap_or_default();
        if let Some(options) = text.strip_prefix(DIRECTIVE_PREFIX) {
            match first_command {
                None => read_line(line, options, &mut found)
                    .map_err(|error| error.at(format_args!("line {line}")))?,
                Some(first) => warnings.push(format!(
                    "line {line} is a comment, as in Slurm: directives end at the command on line {first}"
                )),
            }
        } else if start.eq_ignore_ascii_case(DIRECTIVE_PREFIX) {
            warnings.push(format!(
                "line {line} is a comment, as in Slurm: `{DIRECTIVE_PREFIX}` must start the line, in capitals"
            ));
        } else if !trimmed.is_empty() && !trimmed.starts_with('#') {
            first_command = first_command.or(Some(line));
        }
    }

    let mut effective = Vec::new();
    for directive in found {
        if WITHOUT_EFFECT.iter().any(|(name, ..)| *name == directive.name) {
            warnings.push(format!("{} changes nothing here", directive.place()));
        } else {
            effective.push(directive);
        }
    }
    warnings.truncate(MAX_WARNINGS);
    Ok((effective, warnings))
}
