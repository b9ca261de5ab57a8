//! Reads a job file, YAML or JSON. Its keys come from the table of settings.

mod files;
mod json;
#[cfg(test)]
mod tests;
mod tree;
mod yaml;

use std::collections::BTreeSet;

use remuda_common::{
    base::error::{UserError, closest, quoted},
    job::spec,
};

use self::tree::{Node, Value};
use crate::{
    builder::JobBuilder,
    settings::{self, Key, Setting},
    text,
};

/// What a key at the top of a file, or in a role, stands for.
#[derive(Clone, Copy)]
enum Entry {
    Setting(&'static Setting),
    Workspace,
    Roles,
}

/// The keys of one map in a file, each with its meaning.
type KnownKeys<T> = [(&'static str, T)];

fn role_keys() -> Vec<(&'static str, Entry)> {
    let of_roles = settings::all().filter(|setting| setting.role_accessor().is_some());
    of_roles.map(|setting| (setting.name, Entry::Setting(setting))).collect()
}

/// The keys that only the top of a file may have.
fn job_keys() -> Vec<(&'static str, Entry)> {
    let mut keys = Vec::new();
    for setting in settings::all() {
        if setting.job_accessor().is_some() && !matches!(setting.key, Key::InWorkspace(_)) {
            keys.push((setting.name, Entry::Setting(setting)));
        }
    }
    keys.push(("workspace", Entry::Workspace));
    keys.push(("roles", Entry::Roles));
    keys
}

/// Other schedulers' keys, each with ours, for the hint about an unknown key.
const FOREIGN_KEYS: [(&str, &str); 12] = [
    ("depends_on", "after"),
    ("is_ps", "auxiliary"),
    ("max_retries", "retries"),
    ("args", "command"),
    ("cmd", "command"),
    ("cwd", "workdir"),
    ("environment", "env"),
    ("job_name", "name"),
    ("ram", "memory"),
    ("script", "command"),
    ("volumes", "mounts"),
    ("walltime", "time"),
];

pub fn read(bytes: &[u8], builder: &mut JobBuilder) -> Result<(), UserError> {
    let text = text::decode(bytes)?;
    // JSON has a parser of its own, because YAML refuses the pairs of escapes that spell an emoji.
    let root = match serde_json::from_str(&text) {
        Ok(document) => json::parse(&text, document)?,
        Err(_) => yaml::parse(&text)?,
    };
    let Some(root) = root else {
        return Err(UserError::new("the file is empty").hint("start with `command: ...`"));
    };
    read_keys(&root, &[job_keys(), role_keys()].concat(), builder)
}

fn pairs(node: &Node) -> Result<&[(Node, Node)], UserError> {
    match &*node.value {
        Value::Map(pairs) => Ok(pairs),
        _ => Err(UserError::new("expected keys with values")
            .hint("write `key: value`, with a space after the colon")
            .at(node.place)),
    }
}

/// The items of a list. One value counts as a list of one. Empty items are left out.
fn items(node: &Node) -> impl Iterator<Item = &Node> {
    let all = match &*node.value {
        Value::List(items) => &items[..],
        _ => std::slice::from_ref(node),
    };
    all.iter().filter(|item| !item.is_null())
}

fn given_twice(key: &Node, name: &str) -> UserError {
    UserError::new(format!("{} is given twice", quoted(name))).hint("keep one").at(key.place)
}

/// The entries of a map that have a value, each with the meaning of its key.
fn known_entries<'a, T: Copy>(
    node: &'a Node,
    known: &KnownKeys<T>,
) -> Result<Vec<(T, &'a Node)>, UserError> {
    let mut seen = BTreeSet::new();
    let mut entries = Vec::new();
    for (key, value) in pairs(node)? {
        let typed = key.text()?.trim().to_lowercase().replace('-', "_");
        let Some(&(name, meaning)) = known.iter().find(|(name, _)| *name == typed) else {
            return Err(unknown_key(&typed, known).at(key.place));
        };
        if !seen.insert(name) {
            return Err(given_twice(key, name));
        }
        if seen.contains("nodes") && seen.contains("replicas") {
            let error = UserError::new("`nodes` and `replicas` both give the number of tasks");
            let hint =
                "keep `nodes` for one task on each node, or `replicas` to let tasks share nodes";
            return Err(error.hint(hint).at(key.place));
        }
        if !value.is_null() {
            entries.push((meaning, value));
        }
    }
    Ok(entries)
}

fn unknown_key<T>(typed: &str, known: &KnownKeys<T>) -> UserError {
    let error = UserError::new(format!("unknown key {}", quoted(typed)));
    if job_keys().iter().any(|(name, _)| *name == typed) {
        return error.hint("it belongs at the top of the file");
    }
    let names: Vec<&str> = known.iter().map(|(name, _)| *name).collect();
    let foreign = FOREIGN_KEYS.iter().find(|(theirs, _)| *theirs == typed).map(|(_, ours)| *ours);
    match foreign.or_else(|| closest(typed, names.iter().copied())) {
        Some(likely) => {
            error.hint(format!("did you mean `{likely}`? The keys are {}", names.join(", ")))
        }
        None => error.hint(format!("the keys are {}", names.join(", "))),
    }
}

fn read_keys(
    node: &Node,
    known: &KnownKeys<Entry>,
    builder: &mut JobBuilder,
) -> Result<(), UserError> {
    let mut entries = known_entries(node, known)?;
    // A role overrides the keys at the top, wherever it stands in the file, so roles are read last.
    entries.sort_by_key(|(entry, _)| matches!(entry, Entry::Roles));
    for (entry, value) in entries {
        match entry {
            Entry::Setting(setting) => read_setting(setting, value, builder)?,
            Entry::Workspace => files::read_workspace(value, builder)?,
            Entry::Roles => read_roles(value, builder)?,
        }
    }
    Ok(())
}

/// Gives a setting the one value that `node` holds.
fn read_value(setting: &Setting, node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    setting.set(builder, node.text()?).map_err(|error| error.at(node.place))
}

fn read_setting(setting: &Setting, node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    match (setting.key, &*node.value) {
        (Key::Command, Value::List(words)) => {
            let words = texts(words)?;
            builder.set_command(words.into_iter().map(str::to_owned).collect());
        }
        (Key::JoinedList, Value::List(items)) => {
            let list = texts(items)?.join(",");
            setting.set(builder, &list).map_err(|error| error.at(node.place))?;
        }
        (Key::Variables | Key::Labels, Value::List(items)) => {
            for item in items {
                read_value(setting, item, builder)?;
            }
        }
        (Key::Variables, _) => read_variables(node, builder)?,
        (Key::Labels, Value::Map(pairs)) => {
            for (key, value) in pairs {
                let label = format!("{}={}", key.text()?, value.text()?);
                setting.set(builder, &label).map_err(|error| error.at(key.place))?;
            }
        }
        (Key::List | Key::Inputs, _) => {
            for item in items(node) {
                if setting.key == Key::Inputs && item.is_map() {
                    files::read_input(item, builder)?;
                } else {
                    read_value(setting, item, builder)?;
                }
            }
        }
        _ => read_value(setting, node, builder)?,
    }
    Ok(())
}

fn texts(nodes: &[Node]) -> Result<Vec<&str>, UserError> {
    nodes.iter().map(Node::text).collect()
}

fn read_roles(node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    let roles = pairs(node)?;
    spec::check_role_count(roles.len()).map_err(|error| error.at(node.place))?;
    // The role keys at the top of the file are each role's defaults.
    let defaults = builder.role.clone();
    for (position, (name, role)) in roles.iter().enumerate() {
        if position > 0 {
            builder.next_role(defaults.clone());
        }
        builder.role.name =
            name.text()?.parse().map_err(|error: UserError| error.at(name.place))?;
        if !role.is_null() {
            read_keys(role, &role_keys(), builder)?;
        }
    }
    Ok(())
}

fn read_variables(node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    let mut seen = BTreeSet::new();
    for (key, value) in pairs(node)? {
        let name = key.text()?;
        if !seen.insert(name) {
            return Err(given_twice(key, name));
        }

        builder.set_variable(name, value.text()?).map_err(|error| error.at(key.place))?;
    }
    Ok(())
}
