//! Reads the JSON of a SYNTH file as leniently as Hadoop does: keys in any letter case, numbers
//! in quotes, and defaults for missing keys. Errors name the path of the key.

use std::{cell::RefCell, collections::BTreeSet};

use remuda_common::base::{
    error::{UserError, quoted},
    units::Bytes,
};
use serde_json::{Map, Value};

const MAX_FILE: Bytes = Bytes::mib(1);
/// The parser recurses, so deeper nesting could overflow the stack.
const MAX_DEPTH: usize = 64;
const MAX_NUMBER: f64 = 1e15;

/// Parses JSON5, because the example in Hadoop's manual has comments and a trailing comma.
pub(super) fn parse(text: &str) -> Result<Value, UserError> {
    if Bytes::of(text.len()) > MAX_FILE || max_depth(text) > MAX_DEPTH {
        return Err(UserError::new(format!(
            "a SYNTH file is at most {MAX_FILE}, and {MAX_DEPTH} levels deep"
        )));
    }
    json5::from_str(text).map_err(|error| UserError::new(format!("not valid JSON: {error}")))
}

fn max_depth(text: &str) -> usize {
    let mut depth = 0usize;
    let mut max_depth = 0;
    for byte in text.bytes() {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        max_depth = max_depth.max(depth);
    }
    max_depth
}

pub(super) fn as_number(value: &Value) -> Option<f64> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (number.abs() < MAX_NUMBER).then_some(number)
}

/// A JSON object, and its place in the file.
pub(super) struct Object<'a> {
    /// What precedes a key in that key's path, such as `workloads[0].`.
    path: String,
    fields: &'a Map<String, Value>,
    /// The paths of the file's keys that have not been read. Those left at the end are unknown.
    unread: &'a RefCell<BTreeSet<String>>,
}

impl<'a> Object<'a> {
    pub fn new(
        path: String,
        value: &'a Value,
        unread: &'a RefCell<BTreeSet<String>>,
    ) -> Result<Self, UserError> {
        let fields = value
            .as_object()
            .ok_or_else(|| UserError::new("expected an object").at(path.trim_end_matches('.')))?;
        let keys = fields.keys().filter(|key| *key != "description");
        unread.borrow_mut().extend(keys.map(|key| format!("{path}{key}")));
        Ok(Self { path, fields, unread })
    }

    /// An error about one key, or about the whole object if `key` is empty.
    pub fn error(&self, key: &str, message: &str) -> UserError {
        UserError::new(message).at(format!("{}{key}", self.path).trim_end_matches('.'))
    }

    /// The value of a key, which is then marked as read. Null counts as missing.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        let (name, value) = self.fields.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?;
        self.unread.borrow_mut().remove(&format!("{}{name}", self.path));
        (!value.is_null()).then_some(value)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// A number that is zero or more. A missing number is 0, as in Hadoop.
    pub fn number(&self, key: &str) -> Result<f64, UserError> {
        let Some(value) = self.get(key) else { return Ok(0.0) };
        as_number(value)
            .filter(|number| *number >= 0.0)
            .ok_or_else(|| self.error(key, "expected a number, zero or more"))
    }

    pub fn text(&self, key: &str, default: &str) -> String {
        match self.get(key) {
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
            None => default.to_owned(),
        }
    }

    /// One of two words, in any letter case. A missing word is `default`.
    pub fn either(&self, key: &str, default: &str, other: &str) -> Result<String, UserError> {
        let text = self.text(key, default);
        match [default, other].into_iter().find(|word| word.eq_ignore_ascii_case(&text)) {
            Some(word) => Ok(word.to_owned()),
            None => {
                Err(self.error(key, &format!("{} is neither {default} nor {other}", quoted(&text))))
            }
        }
    }

    /// Wraps `value`, which is found under `key` in this object.
    pub fn child(&self, key: &str, value: &'a Value) -> Result<Self, UserError> {
        Self::new(format!("{}{key}.", self.path), value, self.unread)
    }

    fn list(&self, key: &str) -> Result<&'a [Value], UserError> {
        match self.get(key) {
            Some(Value::Array(items)) if !items.is_empty() => Ok(items),
            _ => Err(self.error(key, "expected a list with something in it")),
        }
    }

    pub fn objects(&self, key: &str) -> Result<Vec<Self>, UserError> {
        let items = self.list(key)?.iter().enumerate();
        items.map(|(index, item)| self.child(&format!("{key}[{index}]"), item)).collect()
    }

    pub fn numbers(&self, key: &str) -> Result<Vec<f64>, UserError> {
        let numbers: Option<Vec<f64>> = self.list(key)?.iter().map(as_number).collect();
        numbers.ok_or_else(|| self.error(key, "expected a list of numbers"))
    }
}
