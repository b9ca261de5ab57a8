//! Delimited files as spreadsheets save them: any separator, a title above the header, columns in
//! any order and letter case, and numbers and dates in the local spelling.

use std::{cell::OnceCell, collections::BTreeMap, ops::Range};

use csv::{ReaderBuilder, StringRecord, Trim};
use jiff::civil::DateTime;
use remuda_common::base::error::{UserError, quoted};

use crate::traces::{
    model::{MAX_ROWS, Skipped},
    source::Source,
};

const HEADER_WITHIN: usize = 50;
const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// Above any count, size in megabytes or time in seconds that a trace has.
const MAX_NUMBER: f64 = 1e13;
/// The years 1982 to 2091, as the days that a spreadsheet counts in.
const DAY_NUMBERS: Range<f64> = 30_000.0..70_000.0;
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

pub(crate) enum Unusable {
    /// Counted under this reason.
    Row(String),
    /// Guessing could misread the whole file.
    File(UserError),
}

pub(crate) fn unusable<T>(reason: &str) -> Result<T, Unusable> {
    Err(Unusable::Row(reason.to_owned()))
}

/// `Submit Time`, `submit-time` and `SubmitTime` are one column.
fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(crate) struct Table<'a> {
    name: &'a str,
    body: &'a str,
    lines_above: u64,
    separator: u8,
    columns: BTreeMap<String, usize>,
    width: usize,
    day_comes_first: OnceCell<Option<bool>>,
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut reader = ReaderBuilder::new();
    // sacct never quotes, and a job's name may well start with a quote mark.
    let quoting = separator != b'|' || text.starts_with('"');
    reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All).quoting(quoting);
    // Text in memory, read flexibly, can have no error.
    reader.from_reader(text.as_bytes()).into_records().map_while(Result::ok)
}

impl<'a> Table<'a> {
    /// Finds a header that has all these columns.
    pub fn find(source: &'a Source, needed: &[&str]) -> Option<Self> {
        let mut read = 0;
        for (line, number) in source.text.split_inclusive('\n').zip(1..).take(HEADER_WITHIN) {
            read += line.len();
            for separator in SEPARATORS {
                let header = records(line, separator).next().unwrap_or_default();
                let table = Self::new(source, &source.text[read..], number, separator, &header);
                if needed.iter().all(|column| table.has(column)) {
                    return Some(table);
                }
            }
        }
        None
    }

    pub fn without_header(source: &'a Source, separator: u8, columns: &[&str]) -> Self {
        Self::new(source, &source.text, 0, separator, &columns.iter().collect())
    }

    fn new(
        source: &'a Source,
        body: &'a str,
        lines_above: u64,
        separator: u8,
        header: &StringRecord,
    ) -> Self {
        let mut columns = BTreeMap::new();
        for (position, name) in header.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            columns.entry(plain(name)).and_modify(|at| *at = usize::MAX).or_insert(position);
        }
        let name = source.name.as_str();
        let width = header.len();
        Self {
            name,
            body,
            lines_above,
            separator,
            columns,
            width,
            day_comes_first: OnceCell::new(),
        }
    }

    pub fn has(&self, column: &str) -> bool {
        self.columns.contains_key(&plain(column))
    }

    pub fn require(&self, columns: &[&str]) -> Result<(), UserError> {
        match columns.iter().find(|column| !self.has(column)) {
            Some(missing) => {
                Err(UserError::new(format!("{} has no column `{missing}`", self.name))
                    .hint(format!("it needs {}", columns.join(", "))))
            }
            None => Ok(()),
        }
    }

    /// A spreadsheet saves an unformatted date as a count of days, which would pass for seconds.
    pub fn refuse_day_numbers(&self, column: &str) -> Result<(), UserError> {
        let mut has_long_fraction = false;
        let mut rows = records(self.body, self.separator).map(|cells| Row { table: self, cells });
        let all_in_range = rows.all(|row| {
            let Ok(number) = row.number(column) else {
                return date_fields(row.text(column)).is_none();
            };
            has_long_fraction |= ((number * 1000.0).round() / 1000.0 - number).abs() > 1e-7;
            DAY_NUMBERS.contains(&number)
        });
        if all_in_range && has_long_fraction {
            let fault = format!(
                "`{column}` in {} could be seconds, or a spreadsheet's day numbers",
                self.name
            );
            return Err(UserError::new(fault)
                .hint("format it as 2031-05-17 09:00:00, or as whole seconds, and save it again"));
        }
        Ok(())
    }

    /// Every row that is not empty is either read or counted in `skipped`.
    pub fn read<T>(
        &self,
        skipped: &mut Skipped,
        mut read: impl FnMut(&Row<'_>) -> Result<T, Unusable>,
    ) -> Result<Vec<T>, UserError> {
        if let Some((twice, _)) = self.columns.iter().find(|(_, at)| **at == usize::MAX) {
            return Err(UserError::new(format!("{} has two columns `{twice}`", self.name))
                .hint("remove one"));
        }
        let mut rows = Vec::new();
        for cells in records(self.body, self.separator)
            .filter(|cells| cells.iter().any(|cell| !cell.is_empty()))
        {
            let line = self.lines_above + cells.position().map_or(0, csv::Position::line);
            let too_long = cells.iter().skip(self.width).any(|cell| !cell.is_empty());
            let holds_a_row = |cell: &str| {
                cell.lines()
                    .skip(1)
                    .any(|line| line.matches(char::from(self.separator)).count() + 1 >= self.width)
            };
            let row = if cells.iter().any(holds_a_row) {
                Err(Unusable::File(UserError::new(
                    "a quote mark is not closed, and hides the rows after it",
                )))
            } else if too_long {
                unusable("it has more cells than the header")
            } else {
                read(&Row { table: self, cells })
            };
            match row {
                Ok(row) => rows.push(row),
                Err(Unusable::Row(reason)) => skipped.add(&reason, Some(line)),
                Err(Unusable::File(error)) => {
                    return Err(error.at(format_args!("{}: line {line}", self.name)));
                }
            }
            if rows.len() > MAX_ROWS {
                return Err(too_many_rows(self.name));
            }
        }
        some_rows(self.name, rows, skipped)
    }

    /// Of dates that end with the year, as the first one that could only be read one way shows.
    fn day_comes_first(&self) -> Option<bool> {
        *self.day_comes_first.get_or_init(|| {
            records(self.body, self.separator).find_map(|cells| {
                cells.iter().find_map(|cell| match date_fields(cell)?[..] {
                    [first, second, (1000..), ..] if first.max(second) > 12 => Some(first > 12),
                    _ => None,
                })
            })
        })
    }
}

pub(crate) fn too_many_rows(name: &str) -> UserError {
    UserError::new(format!("{name} has more than {MAX_ROWS} rows"))
        .hint("cut it to a shorter period")
}

pub(crate) fn some_rows<T>(
    name: &str,
    rows: Vec<T>,
    skipped: &Skipped,
) -> Result<Vec<T>, UserError> {
    match rows.is_empty() {
        true if skipped.count() == 0 => Err(UserError::new(format!("{name} has no rows"))),
        true => Err(UserError::new(format!("{name} has no usable row: {skipped}"))),
        false => Ok(rows),
    }
}

/// The numbers of a date and time, in the order written.
fn date_fields(text: &str) -> Option<Vec<i16>> {
    let fields = text.split(|c: char| !c.is_ascii_digit()).filter(|field| !field.is_empty());
    let mut fields =
        fields.take(6).map(|field| field.parse().ok()).collect::<Option<Vec<i16>>>()?;
    let lower = text.to_lowercase();
    if let Some((month, _)) = (1..).zip(MONTHS).find(|(_, name)| lower.contains(name)) {
        let [one, other, ..] = fields[..] else { return None };
        fields.splice(..2, [one.max(other), month, one.min(other)]);
        return Some(fields);
    }
    let day_part = text.split([' ', 'T']).next()?;
    let is_date = day_part.matches(['-', '/', '.']).count() == 2 && day_part.len() <= 10;
    (is_date && fields.len() >= 3).then_some(fields)
}

pub(crate) struct Row<'a> {
    table: &'a Table<'a>,
    cells: StringRecord,
}

impl Row<'_> {
    /// Empty where there is no such column.
    pub fn text(&self, column: &str) -> &str {
        self.table
            .columns
            .get(&plain(column))
            .and_then(|at| self.cells.get(*at))
            .unwrap_or_default()
    }

    /// The first of these columns that has a value.
    pub fn first_of<'c>(&self, columns: &[&'c str]) -> Option<&'c str> {
        columns.iter().copied().find(|column| !self.text(column).is_empty())
    }

    /// Zero or more.
    pub fn number(&self, column: &str) -> Result<f64, Unusable> {
        let typed = self.text(column);
        let text: String =
            typed.chars().filter(|c| !c.is_whitespace() && !['\'', '’'].contains(c)).collect();
        let doubtful = |why: &str, hint: &str| {
            Err(Unusable::File(
                UserError::new(format!("{} in `{column}` {why}", quoted(typed))).hint(hint),
            ))
        };
        if let Some((digits, power)) = text.split_once("E+") {
            let is_exact = power.parse().is_ok_and(|power: usize| digits.len() >= power + 2);
            let number = text.replace(',', ".").parse().ok();
            if let Some(number) =
                number.filter(|number| is_exact && (0.0..MAX_NUMBER).contains(number))
            {
                return Ok(number);
            }
            return doubtful(
                "has been rounded by a spreadsheet",
                "format the column as a number, and save it again",
            );
        }
        let (whole, fraction) = match text.rfind([',', '.']).map(|at| text.split_at(at)) {
            None => (text.as_str(), ""),
            Some((before, last)) => {
                let (mark, digits) = last.split_at(1);
                let could_group =
                    digits.len() == 3 && (1..=3).contains(&before.len()) && before != "0";
                if could_group && self.table.separator == b';' {
                    return doubtful(
                        "could be thousands or a fraction",
                        "save it with no thousands separator",
                    );
                }
                let groups = before.contains(mark) || (could_group && mark == ",");
                if groups { (text.as_str(), "") } else { (before, digits) }
            }
        };
        match format!("{}.{fraction}", whole.replace([',', '.'], "")).parse::<f64>() {
            Ok(number) if (0.0..MAX_NUMBER).contains(&number) => Ok(number),
            Ok(_) => unusable(&format!("`{column}` is negative or absurd")),
            Err(_) if text.is_empty() => unusable(&format!("`{column}` is empty")),
            Err(_) => unusable(&format!("`{column}` is not a number")),
        }
    }

    pub fn count(&self, column: &str) -> Result<u64, Unusable> {
        match self.number(column)? {
            number if number.fract() == 0.0 => Ok(number as u64),
            _ => unusable(&format!("`{column}` is not a whole number")),
        }
    }

    /// In milliseconds, from seconds or from a date and time. A time with no offset is taken as UTC.
    pub fn moment(&self, column: &str) -> Result<i64, Unusable> {
        let text = self.text(column);
        if let Ok(moment) = text.replace(" +", "+").replace(" -", "-").parse::<jiff::Timestamp>() {
            return Ok(moment.as_second() * 1000);
        }
        let is_date = |fields: &Vec<i16>| {
            fields.len() > 3 || fields[0].max(fields[2]) >= 1000 || !text.contains('.')
        };
        let Some(mut fields) = date_fields(text).filter(is_date) else {
            return Ok((self.number(column)? * 1000.0).round() as i64);
        };
        fields.resize(6, 0);
        if fields[0] < 1000 {
            let day_first =
                if text.contains('.') { Some(true) } else { self.table.day_comes_first() };
            let Some(day_first) = day_first.filter(|_| fields[2] >= 1000) else {
                let fault =
                    format!("the order of day, month and year in {} is unclear", quoted(text));
                return Err(Unusable::File(
                    UserError::new(fault).hint("save dates as 2031-05-17 09:00:00"),
                ));
            };
            fields[..3].rotate_right(1);
            if day_first {
                fields.swap(1, 2);
            }
        }
        match text.to_lowercase() {
            text if text.ends_with("am") => fields[3] %= 12,
            text if text.ends_with("pm") => fields[3] = fields[3] % 12 + 12,
            _ => {}
        }
        let small = |at: usize| i8::try_from(fields[at]).unwrap_or(-1);
        match DateTime::new(fields[0], small(1), small(2), small(3), small(4), small(5), 0) {
            Ok(moment) => {
                Ok(moment.duration_since(jiff::civil::date(1970, 1, 1).into()).as_secs() * 1000)
            }
            Err(_) => unusable(&format!("`{column}` is not a date")),
        }
    }
}
