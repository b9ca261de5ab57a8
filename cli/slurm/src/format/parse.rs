//! Slurm's three syntaxes for a format. Each fails with the part that it cannot read.

use super::{Column, Field, Format};

const MAX_WIDTH: usize = 10_000;

/// The `[.][WIDTH]` of a column.
struct Sizing {
    width: Option<usize>,
    is_right_aligned: bool,
}

/// Also returns the text after the sizing. A width of 0 means none.
fn read_sizing(text: &str) -> Result<(Sizing, &str), String> {
    let unsigned = text.strip_prefix('.').unwrap_or(text);
    let (digits, rest) = unsigned.split_at(unsigned.bytes().take_while(u8::is_ascii_digit).count());
    let width = if digits.is_empty() { Some(0) } else { digits.parse().ok() };
    let width = width.filter(|width| *width <= MAX_WIDTH).ok_or(text)?;
    let sizing =
        Sizing { width: (width > 0).then_some(width), is_right_aligned: text.starts_with('.') };
    Ok((sizing, rest))
}

impl<'a, Row> Column<'a, Row> {
    fn new(field: &'a Field<Row>, sizing: Sizing, suffix: &str) -> Self {
        let Sizing { width, is_right_aligned } = sizing;
        Self { field, width, is_right_aligned, suffix: suffix.to_owned() }
    }

    /// A negative width puts the text at the left.
    fn with_signed_width(field: &'a Field<Row>, width: i32) -> Self {
        let sizing =
            Sizing { width: Some(width.unsigned_abs() as usize), is_right_aligned: width > 0 };
        Self::new(field, sizing, "")
    }
}

impl<'a, Row> Format<'a, Row> {
    /// Reads the `--format` of `squeue` and `sinfo`, such as `%.18i %9P`.
    pub fn of_letters(text: &str, fields: &'a [Field<Row>]) -> Result<Self, String> {
        let mut parts = text.split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let mut columns = Vec::new();
        for part in parts.filter(|part| !part.is_empty()) {
            let (sizing, rest) = read_sizing(part.strip_prefix('-').unwrap_or(part))?;
            let mut characters = rest.chars();
            let letter = characters.next().ok_or(part)?;
            let field =
                fields.iter().find(|field| field.letter == Some(letter)).filter(|_| part != "all");
            let unknown = || if part == "all" { part.to_owned() } else { letter.to_string() };
            columns.push(Column::new(field.ok_or_else(unknown)?, sizing, characters.as_str()));
        }
        Ok(Self { prefix, columns })
    }

    /// Reads the `--Format` of `squeue` and `sinfo`, such as `JobID,Name:.8|`.
    pub fn of_names(text: &str, fields: &'a [Field<Row>]) -> Result<Self, String> {
        let mut columns = Vec::new();
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let name = item.split(':').next().unwrap_or(item);
            let field =
                fields.iter().find(|field| field.name.eq_ignore_ascii_case(name)).ok_or(name)?;
            columns.push(match item.split_once(':') {
                Some((_, rest)) => {
                    let (sizing, suffix) = read_sizing(rest)?;
                    Column::new(field, sizing, suffix)
                }
                None => Column::with_signed_width(field, field.width),
            });
        }
        Ok(Self { prefix: String::new(), columns })
    }

    /// Reads the items of the accounting commands' `--format`, such as `JobName%-30`. The beginning of
    /// a name selects the first field that has it.
    pub fn of_prefixes<'t>(
        items: impl IntoIterator<Item = &'t str>,
        fields: &'a [Field<Row>],
    ) -> Result<Self, String> {
        let mut columns = Vec::new();
        for item in items {
            let (name, width) = item.trim().split_once('%').unwrap_or((item.trim(), "0"));
            let begins_so = |field: &&Field<Row>| {
                field.name.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
            };
            let exact = fields.iter().find(|field| field.name.eq_ignore_ascii_case(name));
            let field = exact.or_else(|| fields.iter().find(begins_so)).ok_or(name)?;
            let width = width
                .parse::<i32>()
                .ok()
                .filter(|width| width.unsigned_abs() as usize <= MAX_WIDTH);
            let width = width.ok_or(item)?;
            columns.push(Column::with_signed_width(
                field,
                if width == 0 { field.width } else { width },
            ));
        }
        Ok(Self { prefix: String::new(), columns })
    }
}
