//! Reads a policy from TOML, and records the line of each key for error messages.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IntoDeserializer};
use toml::{
    Spanned, Value,
    de::{DeTable, DeValue},
};

use super::{
    Access, Policy, PolicyError,
    field::Field,
    keys::{Entry, Table},
};
use crate::base::{
    error::{UserError, quoted},
    limits,
};

/// The line number of each dotted key in a policy file.
#[derive(Debug, Default, Clone)]
pub struct KeyLines(BTreeMap<String, usize>);

impl KeyLines {
    /// Whether the file has stated nothing at all.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the key and its line number to an error. If the file does not have the key, the line is
    /// that of the nearest table around the key.
    pub fn locate(&self, policy_error: PolicyError) -> UserError {
        let mut error = policy_error.error;
        if !policy_error.key.is_empty() {
            error = error.at(&policy_error.key);
        }
        match self.nearest(&policy_error.key) {
            Some(line) => error.at(format_args!("line {line}")),
            None => error,
        }
    }

    /// The line of `key`, or else of the nearest table around it.
    fn nearest(&self, mut key: &str) -> Option<usize> {
        loop {
            if let Some(line) = self.0.get(key) {
                return Some(*line);
            }
            let (table, _) = key.rsplit_once('.')?;
            key = table;
        }
    }
}

/// Converts a TOML value to the text that a [`Field`] parses. The items of a list or a table are
/// joined with commas.
pub(super) fn as_text(value: &Value) -> Result<String, UserError> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) | Value::Table(_) => Err(UserError::new("a list here holds only text")),
        other => Ok(other.to_string()),
    };
    let items: Result<Vec<String>, UserError> = match value {
        Value::Array(items) => items.iter().map(scalar).collect(),
        Value::Table(pairs) => {
            pairs.iter().map(|(key, value)| Ok(format!("{key}={}", scalar(value)?))).collect()
        }
        other => return scalar(other),
    };
    Ok(items?.join(","))
}

/// Applies the keys of a TOML document to a policy.
struct PolicyReader {
    /// The byte offset of each newline in the document.
    line_ends: Vec<usize>,
    lines: KeyLines,
}

impl PolicyReader {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    /// Applies the keys in `stated` to `table`. `prefix` is the table's path with a dot after it,
    /// or empty at the top level.
    fn read_table(
        &mut self,
        table: &mut dyn Table,
        prefix: &str,
        stated: DeTable<'_>,
    ) -> Result<(), UserError> {
        // Keys are read in the file's order, so that an earlier error is reported first.
        let mut stated: Vec<_> = stated.into_iter().collect();
        stated.sort_by_key(|(key, _)| key.span().start);
        let mut names = Vec::new();
        for (key, value) in stated {
            let line = self.line(key.span().start);
            let at_line = |error: UserError| error.at(format_args!("line {line}"));
            let (name, entry) = table.entry(key.get_ref(), true).map_err(at_line)?;
            let path = format!("{prefix}{name}");
            // TOML itself allows two spellings of one key, such as `weight` and `Weight`.
            if self.lines.0.insert(path.clone(), line).is_some() {
                return Err(at_line(UserError::new(format!("{} is given twice", quoted(&path)))));
            }
            match entry {
                Entry::Table(table) => {
                    let DeValue::Table(stated) = value.into_inner() else {
                        let error = UserError::new(format!("`{path}` is a table"))
                            .hint(format!("put its keys under `[{path}]`, with single brackets"));
                        return Err(at_line(error));
                    };
                    self.read_table(table, &format!("{path}."), stated)?;
                }
                Entry::Field(field) => {
                    read_field(field, value).map_err(|error| at_line(error.at(&path)))?;
                }
            }
            names.push(name);
        }
        table.on_stated(&names);
        Ok(())
    }
}

fn read_field(field: &mut dyn Field, stated: Spanned<DeValue<'_>>) -> Result<(), UserError> {
    let value = Value::deserialize(stated.into_deserializer())
        .map_err(|error| UserError::new(error.message()))?;
    if matches!(value, Value::Array(_) | Value::Table(_)) && !field.is_list() {
        return Err(UserError::new("expected one value"));
    }
    field.read(as_text(&value)?.trim())
}

impl Policy {
    /// Parses a policy file, and runs every check that needs no cluster. A key that `text` leaves
    /// out gets its default.
    pub fn read(text: &str) -> Result<(Self, KeyLines), UserError> {
        if text.len() > limits::POLICY.length() {
            return Err(UserError::new(format!("a policy is at most {}", limits::POLICY)));
        }
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let mut reader = PolicyReader { line_ends, lines: KeyLines::default() };
        let stated = DeTable::parse(text).map_err(|error| {
            let line = reader.line(error.span().map_or(0, |span| span.start));
            UserError::new(format!("line {line}: {}", error.message()))
                .hint("a policy is TOML, with text in straight quotes: `max_time = \"4h\"`")
        })?;
        // A file that has any classes has only those, so the default class is added afterwards.
        let mut policy = Self { classes: BTreeMap::new(), ..Self::default() };
        reader.read_table(&mut policy, "", stated.into_inner())?;
        if policy.classes.is_empty() {
            policy.classes = Self::default().classes;
        }
        policy.check().map_err(|error| reader.lines.locate(error))?;
        Ok((policy, reader.lines))
    }

    /// Gives each key of `[access]` that the file left out its `current` value, so that nobody
    /// loses access by omission. If the file lists some groups, its author may have meant to drop
    /// the others, so this returns a note for each list that it keeps.
    pub fn keep_unstated_access(&mut self, current: &Access, lines: &KeyLines) -> Vec<String> {
        let is_stated = |key: &str| lines.0.contains_key(&format!("access.{key}"));
        let access = &mut self.access;
        if !is_stated("show_commands") {
            access.show_commands = current.show_commands;
        }
        let lists = [
            ("viewers", &mut access.viewers, &current.viewers),
            ("users", &mut access.users, &current.users),
            ("operators", &mut access.operators, &current.operators),
            ("admins", &mut access.admins, &current.admins),
        ];
        let lists_groups = lists.iter().any(|(key, ..)| is_stated(key));
        let mut notes = Vec::new();
        for (key, groups, current_groups) in lists {
            if is_stated(key) || current_groups.is_empty() {
                continue;
            }
            groups.clone_from(current_groups);
            if lists_groups {
                notes.push(format!(
                    "the file leaves out access.{key}, which stays as it is; `{key} = []` empties it"
                ));
            }
        }
        notes
    }
}
