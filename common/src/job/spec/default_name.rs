//! The name of a job that gives none.
//!
//! Every user sees a job's name, but not its command. So a default name is only ever the file name
//! of a script, a program or an image, and never a part of a variable, an option or a URL.

use std::path::Path;

use super::{RoleSpec, check_name};
use crate::base::error::excerpt;

const FALLBACK: &str = "job";
const MAX_CHARACTERS: usize = 40;
/// How many words of a shell line are searched for the name of a script.
const MAX_WORDS: usize = 16;
/// Commands that only set variables for what follows them.
const VARIABLE_SETTERS: [&str; 3] = ["env", "/usr/bin/env", "export"];

/// The name of a role's script, else of its program, else of its image.
pub fn default_name(role: &RoleSpec) -> String {
    let entrypoint = role.entrypoint.iter().filter(|program| !program.is_empty());
    let words: Vec<&str> = entrypoint.chain(&role.command).map(String::as_str).collect();
    if words.is_empty() {
        return valid_or_fallback(role.image.as_deref().and_then(|image| image.rsplit('/').next()));
    }
    name_of_words(&words)
}

/// The name of the script, or else of the program, in a line that a shell runs.
pub fn name_of_shell_line(line: &str) -> String {
    // If the quotes do not match, there is no telling where a value ends.
    let words = shell_words::split(line).unwrap_or_default();
    let words: Vec<&str> = words.iter().take(MAX_WORDS).map(String::as_str).collect();
    name_of_words(&words)
}

fn name_of_words(words: &[&str]) -> String {
    let is_script = |name: &&str| name.ends_with(".py") || name.ends_with(".sh");
    let script = words.iter().filter_map(|word| plain_file_name(word)).find(is_script);
    valid_or_fallback(script.or_else(|| program(words)))
}

/// The file name of the first word that sets no variable.
fn program<'a>(words: &[&'a str]) -> Option<&'a str> {
    for word in words {
        // The words that follow may be the rest of a substitution, and so of a variable's value.
        if word.contains(['(', '`']) || word.contains("${") && !word.contains('}') {
            return None;
        }
        if !word.contains('=') && !VARIABLE_SETTERS.contains(word) {
            return plain_file_name(word);
        }
    }
    None
}

/// The last part of a word, if the word is a path and nothing else.
fn plain_file_name(word: &str) -> Option<&str> {
    if word.starts_with('-') || word.contains(['=', ':']) || word.contains(char::is_whitespace) {
        return None;
    }
    let name = Path::new(word).file_name()?.to_str()?;
    name.chars().all(|c| c.is_alphanumeric() || "._-+".contains(c)).then_some(name)
}

fn valid_or_fallback(name: Option<&str>) -> String {
    let name = excerpt(name.unwrap_or_default(), MAX_CHARACTERS);
    if check_name(&name).is_ok() { name } else { FALLBACK.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_takes_nothing_from_a_variable_an_option_or_a_url() {
        for (line, name) in [
            ("python src/train.py --lr 1", "train.py"),
            ("API_KEY=hush python -m train", "python"),
            ("API_KEY='hush hush' B=a/hush.py /opt/bin/serve", "serve"),
            ("export API_KEY=hush; env A=hush torchrun", "torchrun"),
            ("API_KEY=$(echo hush hush) python", "job"),
            ("API_KEY=\"hush hush python", "job"),
            ("curl --key=hush.sh https://example.org/hush.sh", "curl"),
            ("# hush\nmake all", "make"),
            ("API_KEY=hush", "job"),
        ] {
            assert_eq!(name_of_shell_line(line), name, "{line}");
        }
    }

    #[test]
    fn a_whole_line_in_one_word_is_no_name() {
        let command = vec!["train --key hush".to_owned()];
        assert_eq!(default_name(&RoleSpec { command, ..RoleSpec::default() }), "job");
        let image = Some("ghcr.io/lab/model:1".to_owned());
        assert_eq!(default_name(&RoleSpec { image, ..RoleSpec::default() }), "model:1");
    }
}
