//! Numbers as spreadsheets write them: with a decimal point or comma, grouped thousands, or an
//! exponent.

/// Larger than any count, size in megabytes or time in seconds that a real trace has.
const MAX_NUMBER: f64 = 1e13;
/// The characters that separate either a fraction or groups of thousands, depending on the locale.
const MARKS: [char; 2] = [',', '.'];

#[derive(Debug, PartialEq)]
pub(super) enum NumberError {
    Empty,
    NotANumber,
    OutOfRange,
    /// Scientific notation has dropped digits, as in `1.23E+07`.
    Rounded,
    /// The mark in a number like `1.000` could separate thousands or a fraction.
    Ambiguous,
}

/// Reads a number that is zero or more. `separator` is the separator of the table's cells.
pub(super) fn parse(cell: &str, separator: u8) -> Result<f64, NumberError> {
    // Spaces and apostrophes can only group thousands.
    let text = cell.replace(|c: char| c.is_whitespace() || c == '\'' || c == '’', "");
    if text.is_empty() {
        return Err(NumberError::Empty);
    }
    let plain = match text.split_once("E+") {
        Some((digits, exponent)) if has_every_digit(digits, exponent) => text.replace(',', "."),
        Some(_) => return Err(NumberError::Rounded),
        None => without_grouping(&text, separator)?,
    };
    let number: f64 = plain.parse().map_err(|_| NumberError::NotANumber)?;
    if (0.0..MAX_NUMBER).contains(&number) { Ok(number) } else { Err(NumberError::OutOfRange) }
}

/// Whether scientific notation shows all digits down to the ones, as `1.234E+03` does.
fn has_every_digit(digits: &str, exponent: &str) -> bool {
    let decimals = digits.len().checked_sub("1.".len());
    exponent.parse().is_ok_and(|exponent: usize| Some(exponent) <= decimals)
}

/// Rewrites a number with a decimal point, and with no marks between thousands.
fn without_grouping(text: &str, separator: u8) -> Result<String, NumberError> {
    let Some(last_mark) = text.rfind(MARKS) else { return Ok(format!("{text}.")) };
    let before = &text[..last_mark];
    let mark = &text[last_mark..=last_mark];
    let after = &text[last_mark + 1..];

    let could_be_thousands = after.len() == 3 && (1..=3).contains(&before.len()) && before != "0";
    // Semicolons suggest a locale that writes decimal commas, but do not prove it.
    if could_be_thousands && separator == b';' {
        return Err(NumberError::Ambiguous);
    }
    let is_thousands = before.contains(mark) || (could_be_thousands && mark == ",");
    let point = if is_thousands { "" } else { "." };
    Ok(format!("{}{point}{after}", before.replace(MARKS, "")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_spellings_give_the_same_number() {
        for text in ["1234.5", "1234,5", "1,234.5", "1.234,5", "1 234,5", "1'234.5", "1,2345E+03"] {
            assert_eq!(parse(text, b';'), Ok(1234.5), "{text}");
        }
        assert_eq!(parse("1.234.567", b';'), Ok(1_234_567.0));
        assert_eq!(parse("1,234", b','), Ok(1234.0));
        assert_eq!(parse("1.234", b','), Ok(1.234));
    }

    #[test]
    fn doubtful_numbers_are_refused_with_their_cause() {
        for (text, error) in [
            ("1.234", NumberError::Ambiguous),
            ("1.23E+03", NumberError::Rounded),
            ("-1", NumberError::OutOfRange),
            ("NaN", NumberError::NotANumber),
            (" ", NumberError::Empty),
        ] {
            assert_eq!(parse(text, b';'), Err(error), "{text}");
        }
    }
}
