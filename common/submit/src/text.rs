//! The text of a job file or batch script, before it is parsed.

use std::borrow::Cow;

use remuda_common::base::{error::UserError, limits, units::Bytes};

/// What web pages use for indentation. Neither YAML nor a shell takes it for a space.
pub(crate) const NO_BREAK_SPACE: char = '\u{a0}';

/// Decodes UTF-8, or UTF-16 with a byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, UserError> {
    if Bytes::of(bytes.len()) > limits::JOB_FILE {
        return Err(UserError::new(format!("a job file is at most {}", limits::JOB_FILE))
            .hint("keep data in files that the job reads"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        let sound_lines = text.lines().take_while(|line| !line.contains(['\u{fffd}', '\0']));
        let line = sound_lines.count() + 1;
        return Err(UserError::new(format!("line {line}: this is not UTF-8 text"))
            .hint("save the file as UTF-8"));
    }
    Ok(text)
}

/// Replaces each no-break space with an ordinary one.
///
/// This is for text that cannot mean one: a line of options, or what was pasted from a web page. A
/// file's values and commands are left as they were saved.
pub(crate) fn with_plain_spaces(text: &str) -> String {
    text.replace(NO_BREAK_SPACE, " ")
}

/// Removes the code fence, indentation and no-break spaces that text has in a wiki or a chat.
pub fn clean_pasted(text: &str) -> String {
    let text = with_plain_spaces(text);
    let is_blank = |line: &&str| line.trim().is_empty();
    let mut lines: Vec<&str> = text.trim_end().lines().skip_while(is_blank).collect();
    if let [first, inner @ .., last] = &lines[..]
        && first.trim().starts_with("```")
        && last.trim() == "```"
    {
        lines = inner.to_vec();
    }

    let indent_of = |line: &&str| line.len() - line.trim_start_matches([' ', '\t']).len();
    let common_indent = lines.iter().filter(|line| !is_blank(line)).map(indent_of).min();
    let mut cleaned = String::new();
    for line in lines {
        cleaned += line.get(common_indent.unwrap_or(0)..).unwrap_or_default();
        cleaned.push('\n');
    }
    cleaned
}
