//! A job file as a tree of text with positions. Scalars get no type, so `no`, `1e-3` and `24:00:00`
//! stay as they were typed until a setting reads them.

use std::{fmt, rc::Rc};

use remuda_common::base::{error::UserError, limits};

/// A position in a file. Both numbers count from 1.
#[derive(Debug, Clone, Copy)]
pub(super) struct Place {
    pub line: usize,
    pub column: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)
    }
}

#[derive(Debug, Clone)]
pub(super) struct Node {
    pub place: Place,
    /// Shared, so that an alias copies nothing.
    pub value: Rc<Value>,
}

#[derive(Debug)]
pub(super) enum Value {
    Text {
        text: String,
        /// Whether the text has no quotes. Only such text can mean null.
        bare: bool,
    },
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(&*self.value, Value::Text { text, bare: true }
            if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL"))
    }

    pub fn is_map(&self) -> bool {
        matches!(*self.value, Value::Map(_))
    }

    pub fn text(&self) -> Result<&str, UserError> {
        match &*self.value {
            Value::Text { text, .. } => Ok(text),
            Value::List(_) => {
                Err(UserError::new("expected one value, and found a list").at(self.place))
            }
            Value::Map(_) => Err(UserError::new("expected one value, and found keys")
                .hint("put quotes around a value that holds `: ` or starts with `{`")
                .at(self.place)),
        }
    }
}

pub(super) fn check_depth(depth: usize, place: Place) -> Result<(), UserError> {
    if depth > limits::JOB_FILE_NESTING {
        let message = format!("nested more than {} deep", limits::JOB_FILE_NESTING);
        return Err(UserError::new(message).at(place));
    }
    Ok(())
}
