//! The engine for output formats. A command has a table of [`Field`]s, a user's format picks and sizes
//! them as a [`Format`], and that prints rows in one [`Style`].
//!
//! A value is only ever cut or padded. Nothing in it is read as a format.

mod parse;

use std::io::{self, BufWriter, Write};

use crate::failure::Outcome;

/// One thing that can be printed of a `Row`.
pub struct Field<Row> {
    /// The field's letter in a format such as `%.8j`.
    pub letter: Option<char>,
    /// The field's name in a format such as `Name:8` or `JobName%8`.
    pub name: &'static str,
    pub title: &'static str,
    /// The width if a list of names gives none. If it is negative, the text is at the left.
    pub width: i32,
    pub value: fn(&Row) -> String,
}

impl<Row> Field<Row> {
    /// A field of `squeue` or `sinfo`. A space stands for no letter.
    pub const fn of_queue(
        letter: char,
        name: &'static str,
        title: &'static str,
        value: fn(&Row) -> String,
    ) -> Self {
        let letter = if letter == ' ' { None } else { Some(letter) };
        Self { letter, name, title, width: -20, value }
    }

    /// A field of `sacct`, `sshare` or `sacctmgr`.
    pub const fn of_accounting(name: &'static str, width: i32, value: fn(&Row) -> String) -> Self {
        Self { letter: None, name, title: name, width, value }
    }
}

pub struct Column<'a, Row> {
    pub field: &'a Field<Row>,
    /// `None` leaves the value as long as it is.
    pub width: Option<usize>,
    is_right_aligned: bool,
    /// The text after the value.
    suffix: String,
}

/// The columns that a user has asked for.
pub struct Format<'a, Row> {
    /// The text before the first column.
    prefix: String,
    pub columns: Vec<Column<'a, Row>>,
}

/// How columns are set.
pub enum Style {
    /// Only the format's own text stands between columns, as in `squeue`.
    Queue,
    /// A space follows each column, a `+` ends a value that is cut, and the titles are underlined.
    Table,
    /// Values are whole, with a delimiter between them.
    Parsable { delimiter: String, ends_with_delimiter: bool },
}

impl Style {
    /// The style of an accounting command, given which of `--parsable` and `--parsable2` came last.
    pub fn of_accounting(option: Option<&str>, delimiter: Option<&str>) -> Self {
        match option {
            None => Self::Table,
            Some(name) => Self::Parsable {
                delimiter: delimiter.unwrap_or("|").to_owned(),
                ends_with_delimiter: name == "parsable",
            },
        }
    }
}

impl<Row> Column<'_, Row> {
    fn write_fitted(&self, out: &mut impl Write, text: &str) -> io::Result<()> {
        match self.width {
            None => out.write_all(text.as_bytes()),
            Some(width) if self.is_right_aligned => write!(out, "{text:>width$.width$}"),
            Some(width) => write!(out, "{text:<width$.width$}"),
        }
    }

    /// Ends a text that is too long for the column with a `+`.
    fn marked_if_cut(&self, text: String) -> String {
        match self.width {
            Some(width) if text.chars().count() > width => {
                text.chars().take(width - 1).chain(['+']).collect()
            }
            _ => text,
        }
    }
}

impl<Row> Format<'_, Row> {
    pub fn has(&self, names: &[&str]) -> bool {
        self.columns.iter().any(|column| names.contains(&column.field.name))
    }

    fn write_line(
        &self,
        out: &mut impl Write,
        style: &Style,
        text_of: impl Fn(&Column<'_, Row>) -> String,
    ) -> io::Result<()> {
        out.write_all(self.prefix.as_bytes())?;
        for (position, column) in self.columns.iter().enumerate() {
            let text = text_of(column);
            let after = match style {
                Style::Queue => column.suffix.as_str(),
                Style::Table => " ",
                Style::Parsable { ends_with_delimiter: false, .. }
                    if position + 1 == self.columns.len() =>
                {
                    ""
                }
                Style::Parsable { delimiter, .. } => delimiter,
            };
            match style {
                Style::Parsable { .. } => out.write_all(text.as_bytes())?,
                Style::Queue | Style::Table => column.write_fitted(out, &text)?,
            }
            out.write_all(after.as_bytes())?;
        }
        out.write_all(b"\n")
    }

    fn write(
        &self,
        out: &mut impl Write,
        style: &Style,
        has_header: bool,
        rows: impl IntoIterator<Item = Row>,
    ) -> io::Result<()> {
        let is_table = matches!(style, Style::Table);
        if has_header {
            self.write_line(out, style, |column| column.field.title.to_owned())?;
        }
        if has_header && is_table {
            self.write_line(out, style, |column| "-".repeat(column.width.unwrap_or(0)))?;
        }
        for row in rows {
            self.write_line(out, style, |column| {
                let text = (column.field.value)(&row);
                if is_table { column.marked_if_cut(text) } else { text }
            })?;
        }
        out.flush()
    }

    pub fn print(
        &self,
        style: &Style,
        has_header: bool,
        rows: impl IntoIterator<Item = Row>,
    ) -> Outcome {
        let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        Ok(self.write(&mut out, style, has_header, rows)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIELDS: [Field<&str>; 2] = [
        Field::of_queue('j', "Name", "NAME", |name| (*name).to_owned()),
        Field::of_accounting("NNodes", 4, |_| "2".to_owned()),
    ];

    fn printed(format: Result<Format<'_, &'static str>, String>, style: &Style) -> String {
        let mut out = Vec::new();
        format.unwrap().write(&mut out, style, true, ["%i é long"]).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn each_syntax_sizes_its_columns_and_a_value_stays_text() {
        let letters = Format::of_letters("<%4j|%.10j|%j>", &FIELDS);
        assert_eq!(
            printed(letters, &Style::Queue),
            "<NAME|      NAME|NAME>\n<%i é| %i é long|%i é long>\n"
        );
        let names = Format::of_names("name:2x,NAME:\u{1f}", &FIELDS);
        assert_eq!(printed(names, &Style::Queue), "NAxNAME\u{1f}\n%ix%i é long\u{1f}\n");
        let columns = || Format::of_prefixes(["nam%-5", "nn"], &FIELDS);
        assert_eq!(printed(columns(), &Style::Table), "NAME  NNod \n----- ---- \n%i é+    2 \n");
        let parsable = Style::of_accounting(Some("parsable2"), None);
        assert_eq!(printed(columns(), &parsable), "NAME|NNodes\n%i é long|2\n");
    }

    #[test]
    fn an_unknown_field_or_a_huge_width_is_named() {
        assert_eq!(Format::of_letters("%j %5é", &FIELDS).err().unwrap(), "é");
        assert_eq!(Format::of_letters("%99999999999j", &FIELDS).err().unwrap(), "99999999999j");
        assert_eq!(Format::of_prefixes(["nnodes", "x%3"], &FIELDS).err().unwrap(), "x");
    }
}
