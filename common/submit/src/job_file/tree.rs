//! YAML as a tree of text with places. Scalars get no type, so `no`, `1e-3` and `24:00:00` stay
//! as they were typed until a setting reads them.

use std::{collections::BTreeMap, fmt, rc::Rc};

use remuda_common::base::{error::UserError, limits};
use saphyr_parser::{Event, Marker, Parser, ScalarStyle, StrInput};

#[derive(Debug, Clone, Copy)]
pub(super) struct Place {
    line: usize,
    column: usize,
}

impl From<&Marker> for Place {
    fn from(marker: &Marker) -> Self {
        Self { line: marker.line(), column: marker.col() + 1 }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)
    }
}

#[derive(Debug, Clone)]
pub(super) struct Node {
    pub place: Place,
    pub value: Rc<Value>,
}

#[derive(Debug)]
pub(super) enum Value {
    Text { text: String, bare: bool },
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(&*self.value, Value::Text { text, bare: true }
            if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL"))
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

/// What a file amounts to once its aliases are expanded.
#[derive(Default, Clone, Copy)]
struct Weight {
    values: usize,
    bytes: usize,
}

struct Reader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, (Node, Weight)>,
    weight: Weight,
}

/// The file's one document, if it is not empty.
pub(super) fn parse(text: &str) -> Result<Option<Node>, UserError> {
    // JSON spells an emoji as two escapes, which YAML refuses.
    let json = text.contains("\\ud") || text.contains("\\uD");
    let json = json.then(|| serde_json::from_str::<serde_json::Value>(text).ok()).flatten();
    let respelt = json.map(|value| format!("{value:#}"));
    let text = respelt.as_deref().unwrap_or(text);
    let mut reader = Reader {
        text,
        parser: Parser::new_from_str(text),
        anchors: BTreeMap::new(),
        weight: Weight::default(),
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

fn likely_slip(text: &str) -> &'static str {
    let starts =
        |with: &str| text.lines().any(|line| line.trim_start_matches(' ').starts_with(with));
    match () {
        () if starts("```") => "remove the ``` lines around the text",
        () if text.contains('\u{a0}') => {
            "the file has no-break spaces, as from a web page; retype them"
        }
        () if starts("//") => "start a comment with `#`, not `//`",
        () if starts("\t") => "indent with spaces, not tabs",
        () => "check the indentation, and put quotes around a value that holds `: `",
    }
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Place), UserError> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, (&span.start).into())),
            Some(Err(error)) => Err(UserError::new(format!("not valid YAML: {}", error.info()))
                .hint(likely_slip(self.text))
                .at(Place::from(error.marker()))),
            None => Err(UserError::new("the file ends too early")),
        }
    }

    fn add(&mut self, weight: Weight, place: Place) -> Result<(), UserError> {
        self.weight.values += weight.values;
        self.weight.bytes += weight.bytes;
        if self.weight.values > limits::JOB_FILE_VALUES
            || self.weight.bytes > limits::JOB_FILE.length()
        {
            let values = limits::JOB_FILE_VALUES;
            let size = limits::JOB_FILE;
            let fault = format!("with its aliases, the file passes {values} values or {size}");
            return Err(UserError::new(fault).at(place));
        }
        Ok(())
    }

    /// The next value, or nothing at the end of a list or map.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, UserError> {
        let (event, place) = self.next()?;
        if depth > limits::JOB_FILE_NESTING {
            let fault = format!("nested more than {} deep", limits::JOB_FILE_NESTING);
            return Err(UserError::new(fault).at(place));
        }
        let before = self.weight;
        let (value, anchor) = match event {
            Event::Alias(anchor) => {
                let (node, weight) = self.anchors.get(&anchor).cloned().ok_or_else(|| {
                    UserError::new("an alias cannot refer to what contains it").at(place)
                })?;
                self.add(weight, place)?;
                return Ok(Some(node));
            }
            Event::Scalar(text, style, anchor, _) => {
                self.weight.bytes += text.len();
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
        self.add(Weight { values: 1, bytes: 0 }, place)?;
        let node = Node { place, value: Rc::new(value) };
        if anchor != 0 {
            let weight = Weight {
                values: self.weight.values - before.values,
                bytes: self.weight.bytes - before.bytes,
            };
            self.anchors.insert(anchor, (node.clone(), weight));
        }
        Ok(Some(node))
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, UserError> {
        std::iter::from_fn(|| self.node(depth + 1).transpose()).collect()
    }
}
