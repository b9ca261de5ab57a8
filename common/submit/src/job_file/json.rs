//! Parses JSON into a tree. Numbers stay as they were typed, and keys keep their order and repeats.

use std::{fmt, rc::Rc};

use remuda_common::base::{error::UserError, limits};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::tree::{Node, Place, Value, check_depth};

/// Returns the tree of `document`, which is a slice of `text`, or `None` if it is `null`.
pub(super) fn parse(text: &str, document: &RawValue) -> Result<Option<Node>, UserError> {
    let mut reader = JsonReader { unread: text, place: Place { line: 1, column: 1 }, values: 0 };
    let root = reader.node(document, 0)?;
    Ok(if root.is_null() { None } else { Some(root) })
}

struct JsonReader<'a> {
    /// The text from `place` on.
    unread: &'a str,
    place: Place,
    /// How many values have been read.
    values: usize,
}

impl JsonReader<'_> {
    /// Moves on to the start of `value`. Values are visited in the file's order.
    fn advance_to(&mut self, value: &str) -> Place {
        let distance = value.as_ptr().addr() - self.unread.as_ptr().addr();
        let (passed, unread) = self.unread.split_at(distance);
        for character in passed.chars() {
            if character == '\n' {
                self.place = Place { line: self.place.line + 1, column: 1 };
            } else {
                self.place.column += 1;
            }
        }
        self.unread = unread;
        self.place
    }

    fn node(&mut self, raw: &RawValue, depth: usize) -> Result<Node, UserError> {
        let source = raw.get();
        let place = self.advance_to(source);
        check_depth(depth, place)?;
        self.values += 1;
        if self.values > limits::JOB_FILE_VALUES {
            let message = format!("the file passes {} values", limits::JOB_FILE_VALUES);
            return Err(UserError::new(message).at(place));
        }

        let invalid = |error| UserError::new(format!("not valid JSON: {error}")).at(place);
        let value = if source.starts_with('{') {
            let Entries(entries) = serde_json::from_str(source).map_err(invalid)?;
            let mut pairs = Vec::new();
            for (key, value) in entries {
                pairs.push((self.node(key, depth + 1)?, self.node(value, depth + 1)?));
            }
            Value::Map(pairs)
        } else if source.starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(source).map_err(invalid)?;
            let nodes = items.into_iter().map(|item| self.node(item, depth + 1));
            Value::List(nodes.collect::<Result<_, _>>()?)
        } else if source.starts_with('"') {
            Value::Text { text: serde_json::from_str(source).map_err(invalid)?, bare: false }
        } else {
            Value::Text { text: source.to_owned(), bare: true }
        };
        Ok(Node { place, value: Rc::new(value) })
    }
}

/// The keys and values of an object. A map type would sort the keys, and hide a repeated one.
struct Entries<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
