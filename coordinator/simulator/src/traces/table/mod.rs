//! Delimited files as spreadsheets save them: with any of four separators, a title above the
//! header, columns in any order and letter case, and numbers and dates in the local spelling.
//!
//! `csv` splits the rows. `numbers` and `dates` read the cells.

mod dates;
mod numbers;

use std::{cell::OnceCell, collections::BTreeMap, ops::Range};

use csv::{ReaderBuilder, StringRecord, Trim};
use remuda_common::base::error::{UserError, quoted};

use self::{
    dates::{DateError, DateOrder},
    numbers::NumberError,
};
use crate::traces::{
    model::{MAX_ROWS, Skipped, require_rows, too_many_rows},
    source::Source,
};

/// How many lines at the top of a file are searched to recognise its format.
pub(crate) const LINES_SEARCHED: usize = 50;
const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The years 1982 to 2091, in the day numbers by which a spreadsheet stores dates.
const DAY_NUMBERS: Range<f64> = 30_000.0..70_000.0;

/// Why a row cannot be used.
pub(crate) enum RowError {
    /// The row is left out, and counted under this reason.
    Skip(String),
    /// Reading stops, because a guess could misread the whole file.
    Fatal(UserError),
}

pub(crate) fn skip_row<T>(reason: &str) -> Result<T, RowError> {
    Err(RowError::Skip(reason.to_owned()))
}

/// Makes `Submit Time`, `submit-time` and `SubmitTime` the same column.
fn column_key(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    // sacct never quotes, and a job's name may well start with a quote mark.
    let quoting = separator != b'|' || text.starts_with('"');
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .quoting(quoting)
        .from_reader(text.as_bytes())
        .into_records()
        // Reading cannot fail: the text is valid UTF-8 in memory, and rows may have any length.
        .map_while(Result::ok)
}

/// The names of a table's columns.
struct Header {
    /// Each column's position, by its `column_key`.
    positions: BTreeMap<String, usize>,
    /// The key of a column that is named twice, if there is one.
    duplicate: Option<String>,
    width: usize,
}

impl Header {
    fn new(names: &StringRecord) -> Self {
        let mut header = Self { positions: BTreeMap::new(), duplicate: None, width: names.len() };
        for (position, name) in names.iter().enumerate() {
            if !name.is_empty() && header.positions.insert(column_key(name), position).is_some() {
                header.duplicate.get_or_insert(column_key(name));
            }
        }
        header
    }

    fn position(&self, column: &str) -> Option<usize> {
        self.positions.get(&column_key(column)).copied()
    }
}

/// A delimited file whose separator and columns are known.
pub(crate) struct Table<'a> {
    file: &'a str,
    header: Header,
    separator: u8,
    /// The text below the header.
    body: &'a str,
    lines_above_body: u64,
    /// Found when the first date needs it. `None` inside means that no date shows the order.
    date_order: OnceCell<Option<DateOrder>>,
}

impl<'a> Table<'a> {
    /// Looks near the top of the file for a header that has all these columns.
    pub fn find(source: &'a Source, columns: &[&str]) -> Option<Self> {
        let mut body = source.text.as_str();
        // Each line is parsed alone, so that a quote mark in a title cannot hide the header.
        for (line, line_number) in source.text.split_inclusive('\n').zip(1..).take(LINES_SEARCHED) {
            body = &body[line.len()..];
            for separator in SEPARATORS {
                let header = Header::new(&records(line, separator).next().unwrap_or_default());
                if columns.iter().all(|column| header.position(column).is_some()) {
                    return Some(Self {
                        file: &source.name,
                        header,
                        separator,
                        body,
                        lines_above_body: line_number,
                        date_order: OnceCell::new(),
                    });
                }
            }
        }
        None
    }

    pub fn without_header(source: &'a Source, separator: u8, columns: &[&str]) -> Self {
        Self {
            file: &source.name,
            header: Header::new(&columns.iter().collect()),
            separator,
            body: &source.text,
            lines_above_body: 0,
            date_order: OnceCell::new(),
        }
    }

    pub fn has(&self, column: &str) -> bool {
        self.header.position(column).is_some()
    }

    pub fn has_any(&self, columns: &[&str]) -> bool {
        columns.iter().any(|column| self.has(column))
    }

    pub fn require(&self, columns: &[&str]) -> Result<(), UserError> {
        match columns.iter().find(|column| !self.has(column)) {
            Some(missing) => {
                Err(UserError::new(format!("{} has no column `{missing}`", self.file))
                    .hint(format!("it needs {}", columns.join(", "))))
            }
            None => Ok(()),
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        records(self.body, self.separator).map(|cells| Row { table: self, cells })
    }

    /// Fails if a column of times looks like unformatted dates. A spreadsheet saves those as
    /// counts of days, which would pass for seconds.
    pub fn refuse_day_numbers(&self, column: &str) -> Result<(), UserError> {
        let mut is_finer_than_milliseconds = false;
        for row in self.rows() {
            match row.number(column) {
                Ok(number) if DAY_NUMBERS.contains(&number) => {
                    let rounded = (number * 1000.0).round() / 1000.0;
                    is_finer_than_milliseconds |= (rounded - number).abs() > 1e-7;
                }
                Ok(_) => return Ok(()),
                Err(_) if dates::is_date(row.text(column)) => return Ok(()),
                Err(_) => {}
            }
        }
        if is_finer_than_milliseconds {
            let message = format!(
                "`{column}` in {} could be seconds, or a spreadsheet's day numbers",
                self.file
            );
            return Err(UserError::new(message)
                .hint("format it as 2031-05-17 09:00:00, or as whole seconds, and save it again"));
        }
        Ok(())
    }

    /// Converts the rows. Every row that is not empty is either returned or counted in `skipped`.
    pub fn read<T>(
        &self,
        skipped: &mut Skipped,
        mut convert: impl FnMut(&Row<'_>) -> Result<T, RowError>,
    ) -> Result<Vec<T>, UserError> {
        if let Some(column) = &self.header.duplicate {
            return Err(UserError::new(format!("{} has two columns `{column}`", self.file))
                .hint("remove one"));
        }
        let mut converted = Vec::new();
        for row in self.rows().filter(|row| !row.is_empty()) {
            match row.check_shape().and_then(|()| convert(&row)) {
                Ok(value) => converted.push(value),
                Err(RowError::Skip(reason)) => skipped.add(&reason, Some(row.line())),
                Err(RowError::Fatal(error)) => {
                    return Err(error.at(format_args!("{}: line {}", self.file, row.line())));
                }
            }
            if converted.len() > MAX_ROWS {
                return Err(too_many_rows(self.file));
            }
        }
        require_rows(self.file, &converted, skipped)?;
        Ok(converted)
    }

    /// The order of day and month, as shown by the first date that can be read only one way.
    fn date_order(&self) -> Option<DateOrder> {
        *self.date_order.get_or_init(|| {
            self.rows().find_map(|row| row.cells.iter().find_map(dates::only_possible_order))
        })
    }
}

pub(crate) struct Row<'a> {
    table: &'a Table<'a>,
    cells: StringRecord,
}

impl Row<'_> {
    fn is_empty(&self) -> bool {
        self.cells.iter().all(str::is_empty)
    }

    fn line(&self) -> u64 {
        self.table.lines_above_body + self.cells.position().map_or(0, csv::Position::line)
    }

    /// Catches the two kinds of damage that `csv` reads without complaint.
    fn check_shape(&self) -> Result<(), RowError> {
        let width = self.table.header.width;
        let separator = char::from(self.table.separator);
        let mut later_lines_of_cells = self.cells.iter().flat_map(|cell| cell.lines().skip(1));
        if later_lines_of_cells.any(|line| line.split(separator).count() >= width) {
            let message = "a quote mark is not closed, and hides the rows after it";
            return Err(RowError::Fatal(UserError::new(message)));
        }
        if self.cells.iter().skip(width).any(|cell| !cell.is_empty()) {
            return skip_row("it has more cells than the header");
        }
        Ok(())
    }

    /// The cell in this column, which is empty if the table has no such column.
    pub fn text(&self, column: &str) -> &str {
        let position = self.table.header.position(column);
        position.and_then(|position| self.cells.get(position)).unwrap_or_default()
    }

    /// The first of these columns that has a value in this row.
    pub fn first_filled<'c>(&self, columns: &[&'c str]) -> Option<&'c str> {
        columns.iter().copied().find(|column| !self.text(column).is_empty())
    }

    /// The first value that any of these columns has, or else an empty text.
    pub fn first_text(&self, columns: &[&str]) -> &str {
        self.first_filled(columns).map_or("", |column| self.text(column))
    }

    /// A number that is zero or more.
    pub fn number(&self, column: &str) -> Result<f64, RowError> {
        let text = self.text(column);
        let skip = |problem: &str| RowError::Skip(format!("`{column}` {problem}"));
        let fatal = |problem: &str, hint: &str| {
            let message = format!("{} in `{column}` {problem}", quoted(text));
            RowError::Fatal(UserError::new(message).hint(hint))
        };
        numbers::parse(text, self.table.separator).map_err(|error| match error {
            NumberError::Empty => skip("is empty"),
            NumberError::NotANumber => skip("is not a number"),
            NumberError::OutOfRange => skip("is negative or absurd"),
            NumberError::Rounded => fatal(
                "has been rounded by a spreadsheet",
                "format the column as a number, and save it again",
            ),
            NumberError::Ambiguous => {
                fatal("could be thousands or a fraction", "save it with no thousands separator")
            }
        })
    }

    pub fn whole_number(&self, column: &str) -> Result<u64, RowError> {
        let number = self.number(column)?;
        if number.fract() != 0.0 {
            return skip_row(&format!("`{column}` is not a whole number"));
        }
        Ok(number as u64)
    }

    /// A point in time, in milliseconds. The cell holds either seconds or a date.
    pub fn time_ms(&self, column: &str) -> Result<i64, RowError> {
        let text = self.text(column);
        match dates::parse(text, || self.table.date_order()) {
            Ok(time) => Ok(time.as_second() * 1000),
            Err(DateError::NotWrittenAsDate) => Ok((self.number(column)? * 1000.0).round() as i64),
            Err(DateError::Invalid) => skip_row(&format!("`{column}` is not a date")),
            Err(DateError::UnclearOrder) => {
                let message =
                    format!("the order of day, month and year in {} is unclear", quoted(text));
                let error = UserError::new(message).hint("save dates as 2031-05-17 09:00:00");
                Err(RowError::Fatal(error))
            }
        }
    }
}
