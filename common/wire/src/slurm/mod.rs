//! Slurm's syntax that `srun`, which is the init, shares with the programs outside a container.

pub mod getopt;
pub mod options;

/// The release of Slurm whose commands these follow. Clients choose their options by it.
pub const VERSION: &str = "22.05.8";

/// What `--version` prints. Clients take the second word for Slurm's release.
pub fn version_line() -> String {
    format!("slurm {VERSION} (remuda)")
}

/// Slurm pads a number to at most this many digits.
const MAX_WIDTH: usize = 10;

/// One placeholder in the name of an output file, such as `%j` or `%4a`.
pub struct Placeholder<'a> {
    /// The character after the `%` and any digits. `None` if the pattern ends there.
    pub letter: Option<char>,
    /// The whole placeholder, as it was written.
    pub text: &'a str,
    width: usize,
}

impl Placeholder<'_> {
    /// Pads a value with zeros to the width that the placeholder asks for.
    pub fn pad(&self, value: impl ToString) -> String {
        format!("{:0>width$}", value.to_string(), width = self.width)
    }
}

/// Expands a pattern like `slurm-%j.out`. The caller gives each placeholder's value, because the
/// letters mean different things for a batch script and for a step.
pub fn expand_file_pattern(pattern: &str, value_of: impl Fn(&Placeholder<'_>) -> String) -> String {
    let mut expanded = String::new();
    let mut rest = pattern;
    while let Some(start) = rest.find('%') {
        let (literal, from_percent) = rest.split_at(start);
        let digits = from_percent[1..].bytes().take_while(u8::is_ascii_digit).count();
        let width = from_percent[1..=digits].parse().unwrap_or(0).min(MAX_WIDTH);
        let letter = from_percent[1 + digits..].chars().next();
        let (text, after) = from_percent.split_at(1 + digits + letter.map_or(0, char::len_utf8));
        expanded += literal;
        expanded += &value_of(&Placeholder { letter, text, width });
        rest = after;
    }
    expanded + rest
}

/// Writes counts in the form of `SLURM_TASKS_PER_NODE`. For example, 2, 2, 2, 1 is `2(x3),1`.
pub fn run_lengths(counts: impl Iterator<Item = u64>) -> String {
    let counts: Vec<u64> = counts.collect();
    let runs = counts.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_has_its_letter_its_width_and_its_text() {
        let value_of = |placeholder: &Placeholder<'_>| match placeholder.letter {
            Some('j') => placeholder.pad(42),
            _ => format!("<{}>", placeholder.text),
        };
        for (pattern, expected) in [
            ("slurm-%j.out", "slurm-42.out"),
            ("%4j%1j", "004242"),
            ("%99j", "0000000042"),
            ("%%j %3é", "<%%>j <%3é>"),
            ("a%7", "a<%7>"),
            ("a%", "a<%>"),
        ] {
            assert_eq!(expand_file_pattern(pattern, value_of), expected);
        }
    }

    #[test]
    fn equal_counts_are_joined() {
        assert_eq!(run_lengths([2, 2, 2, 1].into_iter()), "2(x3),1");
    }
}
