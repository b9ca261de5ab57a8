//! Reads a policy from TOML, and remembers the line of each key.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IntoDeserializer};
use toml::{
    Value,
    de::{DeTable, DeValue},
};

use super::{
    Policy, PolicyError,
    keys::{Entry, Table},
};
use crate::base::{
    error::{UserError, quoted},
    limits,
};

#[derive(Debug, Default, Clone)]
pub struct Lines(BTreeMap<String, usize>);

impl Lines {
    /// At the line of its key, or else of the nearest table around that.
    pub fn place(&self, PolicyError { key, mistake }: PolicyError) -> UserError {
        let mut keys =
            std::iter::successors(Some(key.as_str()), |key| Some(key.rsplit_once('.')?.0));
        let line = keys.find_map(|key| self.0.get(key));
        let mistake = if key.is_empty() { mistake } else { mistake.at(&key) };
        line.into_iter().fold(mistake, |mistake, line| mistake.at(format_args!("line {line}")))
    }
}

pub(super) fn as_text(value: &Value) -> Result<String, UserError> {
    let plain = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) | Value::Table(_) => Err(UserError::new("a list here holds only text")),
        other => Ok(other.to_string()),
    };
    let items: Result<Vec<String>, UserError> = match value {
        Value::Array(items) => items.iter().map(plain).collect(),
        Value::Table(pairs) => {
            pairs.iter().map(|(key, value)| Ok(format!("{key}={}", plain(value)?))).collect()
        }
        other => return plain(other),
    };
    Ok(items?.join(","))
}

struct Reader {
    line_ends: Vec<usize>,
    lines: Lines,
}

impl Reader {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    fn read(
        &mut self,
        table: &mut dyn Table,
        path: &str,
        stated: DeTable<'_>,
    ) -> Result<(), UserError> {
        let mut stated = Vec::from_iter(stated);
        stated.sort_by_key(|(key, _)| key.span().start);
        for (key, value) in stated {
            let line = self.line(key.span().start);
            let here = |mistake: UserError| mistake.at(format_args!("line {line}"));
            let (name, entry) = table.entry(key.get_ref(), true).map_err(here)?;
            let path = format!("{path}{name}");
            if self.lines.0.insert(path.clone(), line).is_some() {
                return Err(here(UserError::new(format!("{} is given twice", quoted(&path)))));
            }
            match entry {
                Entry::Table(table) => match value.into_inner() {
                    DeValue::Table(stated) => self.read(table, &format!("{path}."), stated)?,
                    _ => {
                        let hint = format!("put its keys under `[{path}]`, with single brackets");
                        return Err(here(
                            UserError::new(format!("`{path}` is a table")).hint(hint),
                        ));
                    }
                },
                Entry::Field(field) => {
                    let text = match Value::deserialize(value.into_deserializer()) {
                        Ok(Value::Array(_) | Value::Table(_)) if !field.is_list() => {
                            Err(UserError::new("expected one value"))
                        }
                        Ok(value) => as_text(&value),
                        Err(error) => Err(UserError::new(error.message())),
                    };
                    text.and_then(|text| field.read(text.trim()))
                        .map_err(|mistake| here(mistake.at(&path)))?;
                }
            }
        }
        Ok(())
    }
}

impl Policy {
    /// What the text leaves out has its default. Checks all that needs no cluster.
    pub fn read(text: &str) -> Result<(Self, Lines), UserError> {
        if text.len() > limits::POLICY.length() {
            return Err(UserError::new(format!("a policy is at most {}", limits::POLICY)));
        }
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut reader = Reader { line_ends, lines: Lines::default() };
        let stated = DeTable::parse(text).map_err(|error| {
            let line = reader.line(error.span().map_or(0, |span| span.start));
            UserError::new(format!("line {line}: {}", error.message()))
                .hint("a policy is TOML, with text in straight quotes: `max_time = \"4h\"`")
        })?;
        let mut policy = Self { classes: BTreeMap::new(), ..Self::default() };
        reader.read(&mut policy, "", stated.into_inner())?;
        if policy.classes.is_empty() {
            policy.classes = Self::default().classes;
        }
        policy.check().map_err(|fault| reader.lines.place(fault))?;
        Ok((policy, reader.lines))
    }
}
