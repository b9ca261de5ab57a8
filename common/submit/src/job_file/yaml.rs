//! Parses YAML into a tree, with a limit on how far aliases may expand it.

use std::{collections::BTreeMap, rc::Rc};

use remuda_common::base::{error::UserError, limits};
use saphyr_parser::{Event, Marker, Parser, ScalarStyle, StrInput};

use super::tree::{Node, Place, Value, check_depth};
use crate::text::NO_BREAK_SPACE;

impl From<&Marker> for Place {
    fn from(marker: &Marker) -> Self {
        Self { line: marker.line(), column: marker.col() + 1 }
    }
}

/// The size of a file, or of part of one, once its aliases are expanded.
#[derive(Default, Clone, Copy)]
struct ExpandedSize {
    values: usize,
    bytes: usize,
}

struct YamlReader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, (Node, ExpandedSize)>,
    size_so_far: ExpandedSize,
}

/// Returns the file's one document, or `None` if it is empty.
pub(super) fn parse(text: &str) -> Result<Option<Node>, UserError> {
    let mut reader = YamlReader {
        text,
        parser: Parser::new_from_str(text),
        anchors: BTreeMap::new(),
        size_so_far: ExpandedSize::default(),
    };
    let mut document = None;
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => return Ok(document),
            (Event::DocumentStart(_), place) => {
                let node = reader.node(0)?.filter(|node| !node.is_null());
                if node.is_some() && document.is_some() {
                    return Err(UserError::new("a second document starts here")
                        .hint("a file holds one job; remove the `---` or split the file")
                        .at(place));
                }
                document = document.or(node);
            }
            _ => {}
        }
    }
}

/// A hint for a syntax error, from what people most often get wrong.
fn likely_cause(text: &str) -> &'static str {
    let a_line_starts_with =
        |start: &str| text.lines().any(|line| line.trim_start_matches(' ').starts_with(start));
    if a_line_starts_with("```") {
        "remove the ``` lines around the text"
    } else if text.contains(NO_BREAK_SPACE) {
        "the file has no-break spaces, as from a web page; retype them"
    } else if a_line_starts_with("//") {
        "start a comment with `#`, not `//`"
    } else if a_line_starts_with("\t") {
        "indent with spaces, not tabs"
    } else {
        "check the indentation, and put quotes around a value that holds `: `"
    }
}

impl<'a> YamlReader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Place), UserError> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, (&span.start).into())),
            Some(Err(error)) => Err(UserError::new(format!("not valid YAML: {}", error.info()))
                .hint(likely_cause(self.text))
                .at(Place::from(error.marker()))),
            None => Err(UserError::new("the file ends too early")),
        }
    }

    fn add(&mut self, size: ExpandedSize, place: Place) -> Result<(), UserError> {
        self.size_so_far.values += size.values;
        self.size_so_far.bytes += size.bytes;
        if self.size_so_far.values > limits::JOB_FILE_VALUES
            || self.size_so_far.bytes > limits::JOB_FILE.length()
        {
            let values = limits::JOB_FILE_VALUES;
            let size = limits::JOB_FILE;
            let message = format!("with its aliases, the file passes {values} values or {size}");
            return Err(UserError::new(message).at(place));
        }
        Ok(())
    }

    /// The next value, or nothing at the end of a list or map.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, UserError> {
        let (event, place) = self.next()?;
        check_depth(depth, place)?;
        let before = self.size_so_far;
        let (value, anchor) = match event {
            Event::Alias(anchor) => {
                let (node, size) = self.anchors.get(&anchor).cloned().ok_or_else(|| {
                    UserError::new("an alias cannot refer to what contains it").at(place)
                })?;
                self.add(size, place)?;
                return Ok(Some(node));
            }
            Event::Scalar(text, style, anchor, _) => {
                self.size_so_far.bytes += text.len();
                (Value::Text { text: text.into_owned(), bare: style == ScalarStyle::Plain }, anchor)
            }
            Event::SequenceStart(anchor, _) => (Value::List(self.children(depth)?), anchor),
            Event::MappingStart(anchor, _) => {
                let children = self.children(depth)?;
                let pairs = children.as_chunks().0.iter().cloned().map(|[key, value]| (key, value));
                (Value::Map(pairs.collect()), anchor)
            }
            _ => return Ok(None),
        };
        self.add(ExpandedSize { values: 1, bytes: 0 }, place)?;
        let node = Node { place, value: Rc::new(value) };
        if anchor != 0 {
            let size = ExpandedSize {
                values: self.size_so_far.values - before.values,
                bytes: self.size_so_far.bytes - before.bytes,
            };
            self.anchors.insert(anchor, (node.clone(), size));
        }
        Ok(Some(node))
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, UserError> {
        std::iter::from_fn(|| self.node(depth + 1).transpose()).collect()
    }
}
