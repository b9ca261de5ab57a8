//! Splits a command line as GNU's `getopt_long` does, which all of Slurm's commands use.
//!
//! This is written out here because the init, which is `srun`, can have no dependencies.

use std::{ffi::OsString, fmt};

/// What follows an option.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    Value,
    /// A value only if that is joined to the option, as in `--nice=5` or `-K1`.
    JoinedValue,
}

/// How one option is written.
#[derive(Debug, Clone, Copy)]
pub struct Syntax {
    pub long: &'static str,
    pub short: Option<char>,
    pub takes: Takes,
}

/// An option that was given.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Given {
    /// The option's whole long name, however it was typed.
    pub name: &'static str,
    /// Empty if the option has none.
    pub value: String,
}

/// Where a command's options end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operands {
    /// At the first operand, since what follows is another program's.
    EndTheOptions,
    MixWithOptions,
}

/// A command line, in its two parts.
#[derive(Debug, Default)]
pub struct CommandLine {
    pub options: Vec<Given>,
    pub operands: Vec<OsString>,
}

/// Why a command line cannot be split. The text is getopt's, which scripts may match.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Error {
    UnknownLong(String),
    UnknownShort(char),
    Ambiguous(String, Vec<&'static str>),
    LongNeedsValue(&'static str),
    ShortNeedsValue(char),
    TakesNoValue(&'static str),
    NotUtf8(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownLong(name) => write!(f, "unrecognized option '--{}'", name.escape_debug()),
            Self::UnknownShort(letter) => write!(f, "invalid option -- {letter:?}"),
            Self::Ambiguous(name, candidates) => {
                let candidates = candidates.join("' '--");
                write!(f, "option '--{name}' is ambiguous; possibilities: '--{candidates}'")
            }
            Self::LongNeedsValue(name) => write!(f, "option '--{name}' requires an argument"),
            Self::ShortNeedsValue(letter) => write!(f, "option requires an argument -- '{letter}'"),
            Self::TakesNoValue(name) => write!(f, "option '--{name}' doesn't allow an argument"),
            Self::NotUtf8(word) => write!(f, "'{}' is not UTF-8", word.escape_debug()),
        }
    }
}

impl std::error::Error for Error {}

fn text_of(word: &OsString) -> Result<&str, Error> {
    word.to_str().ok_or_else(|| Error::NotUtf8(word.to_string_lossy().into_owned()))
}

/// The beginning of a name will do if no other option has it.
fn find_long(known: &[Syntax], typed: &str) -> Result<Syntax, Error> {
    if let Some(exact) = known.iter().find(|syntax| syntax.long == typed) {
        return Ok(*exact);
    }
    let candidates: Vec<_> = known.iter().filter(|syntax| syntax.long.starts_with(typed)).collect();
    match candidates[..] {
        [] => Err(Error::UnknownLong(typed.to_owned())),
        [only] => Ok(*only),
        _ => {
            let names = candidates.iter().map(|syntax| syntax.long).collect();
            Err(Error::Ambiguous(typed.to_owned(), names))
        }
    }
}

/// Reads `NAME` or `NAME=VALUE`. `rest` is the words that follow.
fn read_long<'a>(
    known: &[Syntax],
    word: &str,
    rest: &mut impl Iterator<Item = &'a OsString>,
) -> Result<Given, Error> {
    let (typed, joined) = match word.split_once('=') {
        Some((typed, value)) => (typed, Some(value)),
        None => (word, None),
    };
    let Syntax { long, takes, .. } = find_long(known, typed)?;
    let value = match (takes, joined) {
        (Takes::Nothing, Some(_)) => return Err(Error::TakesNoValue(long)),
        (_, Some(value)) => value,
        (Takes::Value, None) => text_of(rest.next().ok_or(Error::LongNeedsValue(long))?)?,
        (_, None) => "",
    };
    Ok(Given { name: long, value: value.to_owned() })
}

/// Reads a run of letters such as `ln4`. `rest` is the words that follow.
fn read_short<'a>(
    known: &[Syntax],
    word: &str,
    rest: &mut impl Iterator<Item = &'a OsString>,
) -> Result<Vec<Given>, Error> {
    let mut options = Vec::new();
    let mut letters = word.chars();
    while let Some(letter) = letters.next() {
        let syntax = known.iter().find(|syntax| syntax.short == Some(letter));
        let Syntax { long, takes, .. } = *syntax.ok_or(Error::UnknownShort(letter))?;
        let value = match (takes, letters.as_str()) {
            (Takes::Nothing, _) => "",
            (Takes::Value, "") => text_of(rest.next().ok_or(Error::ShortNeedsValue(letter))?)?,
            (_, joined) => joined,
        };
        options.push(Given { name: long, value: value.to_owned() });
        if takes != Takes::Nothing {
            break;
        }
    }
    Ok(options)
}

/// Splits the words that follow a command's name.
pub fn split(known: &[Syntax], words: &[OsString], mode: Operands) -> Result<CommandLine, Error> {
    let mut line = CommandLine::default();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        if word == "--" {
            break;
        }
        if word == "-" || !word.as_encoded_bytes().starts_with(b"-") {
            line.operands.push(word.clone());
            if mode == Operands::EndTheOptions {
                break;
            }
            continue;
        }
        let word = text_of(word)?;
        match word.strip_prefix("--") {
            Some(long) => line.options.push(read_long(known, long, &mut words)?),
            None => line.options.extend(read_short(known, &word[1..], &mut words)?),
        }
    }
    line.operands.extend(words.cloned());
    Ok(line)
}

/// What `--help` prints: how the command is called, and how each of these options is written.
pub fn help(usage: &str, options: impl Iterator<Item = Syntax>) -> String {
    let mut text = format!(
        "Usage: {usage}\n\nThis command is remuda's. These options have their meaning in Slurm:"
    );
    for Syntax { long, short, takes } in options {
        let short = short.map_or_else(String::new, |letter| format!("-{letter},"));
        let value = match takes {
            Takes::Nothing => "",
            Takes::Value => "=VALUE",
            Takes::JoinedValue => "[=VALUE]",
        };
        text += &format!("\n  {short:3} --{long}{value}");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: [Syntax; 4] = [
        Syntax { long: "all", short: Some('a'), takes: Takes::Nothing },
        Syntax { long: "name", short: Some('n'), takes: Takes::Value },
        Syntax { long: "names", short: None, takes: Takes::Nothing },
        Syntax { long: "kill", short: Some('K'), takes: Takes::JoinedValue },
    ];

    fn describe(text: &str, mode: Operands) -> String {
        let words: Vec<_> = text.split(' ').map(OsString::from).collect();
        match split(&KNOWN, &words, mode) {
            Ok(line) => {
                let options =
                    line.options.iter().map(|Given { name, value }| format!("{name}={value} "));
                format!("{}{:?}", options.collect::<String>(), line.operands)
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn options_may_be_joined_shortened_and_mixed_with_operands() {
        for (text, expected) in [
            ("-an x -nx", r#"all= name=x name=x []"#),
            ("--name -a --ki=1 -K 2", r#"name=-a kill=1 kill= ["2"]"#),
            ("7 -a - -- -n", r#"all= ["7", "-", "-n"]"#),
            ("--na", "option '--na' is ambiguous; possibilities: '--name' '--names'"),
            ("--all=1", "option '--all' doesn't allow an argument"),
            ("-an", "option requires an argument -- 'n'"),
            ("-aé", "invalid option -- 'é'"),
        ] {
            assert_eq!(describe(text, Operands::MixWithOptions), expected);
        }
        assert_eq!(describe("-a run -n", Operands::EndTheOptions), r#"all= ["run", "-n"]"#);
    }
}
