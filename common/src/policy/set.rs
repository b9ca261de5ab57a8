//! Changes one key of a policy, for `remuda policy set`.

use toml::Value;

use super::{
    Policy,
    file::as_text,
    keys::{Entry, Table},
};
use crate::base::error::{UserError, quoted};

/// Splits a dotted key into its names. A dot inside double quotes is part of a name.
fn split_key(key: &str) -> impl Iterator<Item = &str> {
    let mut in_quotes = false;
    let names = key.split(move |c| {
        if c == '"' {
            in_quotes = !in_quotes;
        }
        c == '.' && !in_quotes
    });
    names.map(|name| name.trim_matches('"'))
}

impl Policy {
    /// Sets one key. `key` is a dotted path as in TOML, and `value` is plain text or a TOML value.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), UserError> {
        let text = match value.trim().parse::<Value>() {
            Ok(toml_value) => as_text(&toml_value)?,
            Err(_) => value.to_owned(),
        };
        let names: Vec<&str> = split_key(key).collect();
        let mut table: &mut dyn Table = self;
        let mut parent = String::new();
        for (position, name) in names.iter().enumerate() {
            // Only users are created this way. A typo in a name must not create a class or a pool.
            let may_add = parent == "users";
            let is_last = position + 1 == names.len();
            if is_last && let (name, Entry::Field(field)) = table.entry(name, may_add)? {
                field.read(text.trim()).map_err(|error| error.at(quoted(key)))?;
                table.on_stated(&[name]);
                return Ok(());
            }
            (parent, table) = match table.entry(name, may_add)? {
                (name, Entry::Table(inner)) => (name, inner),
                (name, Entry::Field(_)) => {
                    return Err(UserError::new(format!("`{name}` has no keys of its own")));
                }
            };
        }
        let keys: Vec<String> = table.entries().into_iter().map(|(name, _)| name).collect();
        Err(UserError::new(format!("{} is a table", quoted(key)))
            .hint(format!("add one of: {}", keys.join(", "))))
    }
}
