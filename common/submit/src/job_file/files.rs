//! The `workspace` and `inputs` of a job file.

use remuda_common::base::{error::UserError, units::yes_or_no};

use super::{
    known_entries,
    tree::{Node, Value},
};
use crate::builder::{InputParts, JobBuilder, Setting};

const WORKSPACE_KEYS: [(&str, Setting); 4] = [
    ("upload", Setting::Upload),
    ("git", Setting::Git),
    ("ref", Setting::GitRef),
    ("secret", Setting::GitSecret),
];

#[derive(Clone, Copy)]
enum InputKey {
    /// With what goes before its value.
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
    let is_source = |setting: Setting| matches!(setting, Setting::Upload | Setting::Git);
    let mut entries = match &*node.value {
        Value::Map(_) => known_entries(node, &WORKSPACE_KEYS)?,
        _ => Vec::new(),
    };
    if entries.iter().filter(|(setting, _)| is_source(*setting)).count() != 1 {
        return Err(UserError::new("a workspace is either uploaded or from git")
            .hint("write `{upload: .}`, or `{git: URL, ref: main}`")
            .at(node.place));
    }
    entries.sort_by_key(|(setting, _)| !is_source(*setting));
    entries.into_iter().try_for_each(|(setting, value)| {
        builder.set(setting, value.text()?).map_err(|error| error.at(value.place))
    })
}

pub(super) fn read_input(node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    let Value::Map(_) = &*node.value else {
        return builder.set(Setting::Input, node.text()?).map_err(|error| error.at(node.place));
    };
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
