//! The `workspace` and `inputs` of a job file.

use remuda_common::base::{error::UserError, units::yes_or_no};

use super::{known_entries, read_value, tree::Node};
use crate::{
    builder::{InputParts, JobBuilder},
    settings::{
        self, Key, Setting,
        files::{GIT, UPLOAD},
    },
};

#[derive(Clone, Copy)]
enum InputKey {
    /// Holds the prefix that the one-line form puts before the value.
    Source(&'static str),
    To,
    Sha256,
    Unpack,
}

const INPUT_KEYS: [(&str, InputKey); 6] = [
    ("upload", InputKey::Source("")),
    ("url", InputKey::Source("")),
    ("job", InputKey::Source("job:")),
    ("to", InputKey::To),
    ("sha256", InputKey::Sha256),
    ("unpack", InputKey::Unpack),
];

pub(super) fn read_workspace(node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    let mut known = Vec::new();
    for setting in settings::all() {
        if let Key::InWorkspace(key) = setting.key {
            known.push((key, setting));
        }
    }
    let mut entries = if node.is_map() { known_entries(node, &known)? } else { Vec::new() };

    let is_source = |setting: &Setting| [UPLOAD.name, GIT.name].contains(&setting.name);
    if entries.iter().filter(|(setting, _)| is_source(setting)).count() != 1 {
        return Err(UserError::new("a workspace is either uploaded or from git")
            .hint("write `{upload: .}`, or `{git: URL, ref: main}`")
            .at(node.place));
    }
    // A ref or a secret needs its repository to be set first.
    entries.sort_by_key(|(setting, _)| !is_source(setting));
    for (setting, value) in entries {
        read_value(setting, value, builder)?;
    }
    Ok(())
}

/// Reads an input that is written as a map.
pub(super) fn read_input(node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    let mut parts = InputParts::default();
    for (key, value) in known_entries(node, &INPUT_KEYS)? {
        let text = value.text()?;
        match key {
            InputKey::Source(_) if !parts.source.is_empty() => {
                return Err(
                    UserError::new("an input has one of `upload`, `url` and `job`").at(value.place)
                );
            }
            InputKey::Source(prefix) => parts.source = format!("{prefix}{text}"),
            InputKey::To => parts.to = Some(text),
            InputKey::Sha256 => parts.sha256 = Some(text),
            InputKey::Unpack => {
                parts.unpack = yes_or_no(text).map_err(|error| error.at(value.place))?
            }
        }
    }
    builder.add_input(parts).map_err(|error| error.at(node.place))
}
