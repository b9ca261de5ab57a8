//! Reads a job file, YAML or JSON, into a draft.

mod files;
#[cfg(test)]
mod tests;
mod tree;

use std::{borrow::Cow, collections::BTreeSet};

use remuda_common::{
    base::{
        error::{UserError, closest, quoted},
        limits,
        units::Bytes,
    },
    job::{dependencies::Condition, spec},
};

use self::tree::{Node, Value};
use crate::builder::{JobBuilder, Setting};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Key {
    Single(Setting),
    /// One value, or a list of them.
    Many(Setting),
    Command,
    Env,
    Labels,
    Workspace,
    Inputs,
    /// A list of nodes, as one text or as a list.
    Hosts(Setting),
    Roles,
}

impl Key {
    pub(crate) fn settings(self) -> Vec<Setting> {
        match self {
            Self::Single(setting) | Self::Many(setting) | Self::Hosts(setting) => vec![setting],
            Self::Command => vec![Setting::Script],
            Self::Env => vec![Setting::Variable],
            Self::Labels => vec![Setting::Label],
            Self::Workspace | Self::Inputs | Self::Roles => Vec::new(),
        }
    }
}

const JOB_KEYS: [(&str, Key); 33] = [
    ("name", Key::Single(Setting::Name)),
    ("class", Key::Single(Setting::Class)),
    ("pool", Key::Single(Setting::Pool)),
    ("booking", Key::Single(Setting::Booking)),
    ("array", Key::Single(Setting::Array)),
    ("opportunistic", Key::Single(Setting::Opportunistic)),
    ("no_preempt", Key::Single(Setting::NoPreempt)),
    ("signal", Key::Single(Setting::Signal)),
    ("time", Key::Single(Setting::Time)),
    ("grace", Key::Single(Setting::Grace)),
    ("output", Key::Single(Setting::Output)),
    ("priority", Key::Single(Setting::Priority)),
    ("deadline", Key::Single(Setting::Deadline)),
    ("locality", Key::Single(Setting::Locality)),
    ("exclusive", Key::Single(Setting::Exclusive)),
    ("lead", Key::Single(Setting::Lead)),
    ("after_ok", Key::Many(Setting::AfterJobs(Condition::Ok))),
    ("after_any", Key::Many(Setting::AfterJobs(Condition::Any))),
    ("after_failed", Key::Many(Setting::AfterJobs(Condition::Failed))),
    ("retries", Key::Single(Setting::Retries)),
    ("retry_delay", Key::Single(Setting::RetryDelay)),
    ("requeue", Key::Single(Setting::Requeue)),
    ("on_node_loss", Key::Single(Setting::OnNodeLoss)),
    ("speculate", Key::Single(Setting::Speculate)),
    ("secrets", Key::Many(Setting::Secret)),
    ("ports", Key::Many(Setting::Port)),
    ("webhook", Key::Single(Setting::Webhook)),
    ("trace", Key::Single(Setting::Trace)),
    ("workspace", Key::Workspace),
    ("inputs", Key::Inputs),
    ("outputs", Key::Many(Setting::Outputs)),
    ("checkpoint", Key::Single(Setting::Checkpoint)),
    ("roles", Key::Roles),
];

pub(crate) const ROLE_KEYS: [(&str, Key); 19] = [
    ("image", Key::Single(Setting::Image)),
    ("entrypoint", Key::Single(Setting::Entrypoint)),
    ("command", Key::Command),
    ("env", Key::Env),
    ("gpus", Key::Single(Setting::Gpus)),
    ("cpus", Key::Single(Setting::Cpus)),
    ("memory", Key::Single(Setting::Memory)),
    ("mounts", Key::Many(Setting::Mount)),
    ("workdir", Key::Single(Setting::Workdir)),
    ("replicas", Key::Single(Setting::Replicas)),
    ("nodes", Key::Single(Setting::Nodes)),
    ("gpu_memory", Key::Single(Setting::GpuMemory)),
    ("cuda", Key::Single(Setting::Cuda)),
    ("labels", Key::Labels),
    ("hosts", Key::Hosts(Setting::Hosts)),
    ("exclude", Key::Hosts(Setting::Exclude)),
    ("constraint", Key::Many(Setting::Constraint)),
    ("auxiliary", Key::Single(Setting::Auxiliary)),
    ("after", Key::Many(Setting::After)),
];

/// What other schedulers call the same things.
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

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, UserError> {
    if Bytes::of(bytes.len()) > limits::JOB_FILE {
        return Err(UserError::new(format!("a job file is at most {}", limits::JOB_FILE))
            .hint("keep data in files that the job reads"));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed || text.contains('\0') {
        let line = text.lines().take_while(|line| !line.contains(['\u{fffd}', '\0'])).count() + 1;
        return Err(UserError::new(format!("line {line}: this is not UTF-8 text"))
            .hint("save the file as UTF-8"));
    }
    Ok(text)
}

pub fn read(bytes: &[u8], builder: &mut JobBuilder) -> Result<(), UserError> {
    let root = tree::parse(&decode(bytes)?)?
        .ok_or_else(|| UserError::new("the file is empty").hint("start with `command: ...`"))?;
    read_keys(&root, &[&JOB_KEYS[..], &ROLE_KEYS[..]].concat(), builder)
}

fn pairs(node: &Node) -> Result<&[(Node, Node)], UserError> {
    match &*node.value {
        Value::Map(pairs) => Ok(pairs),
        _ => Err(UserError::new("expected keys with values")
            .hint("write `key: value`, with a space after the colon")
            .at(node.place)),
    }
}

/// One value counts as a list of one. Empty items are left out.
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

/// The keys of a map that have a value, each with its meaning.
fn known_entries<'a, T: Copy>(
    node: &'a Node,
    known: &[(&str, T)],
) -> Result<Vec<(T, &'a Node)>, UserError> {
    let mut seen = BTreeSet::new();
    let mut entries = Vec::new();
    for (key, value) in pairs(node)? {
        let name = key.text()?.trim().to_lowercase().replace('-', "_");
        let &(name, meaning) = known
            .iter()
            .find(|(known, _)| *known == name)
            .ok_or_else(|| unknown_key(&name, known).at(key.place))?;
        if !seen.insert(name) {
            return Err(given_twice(key, name));
        }
        if seen.contains("nodes") && seen.contains("replicas") {
            return Err(UserError::new("`nodes` and `replicas` both give the number of tasks")
                .hint("keep `nodes` for one task on each node, or `replicas` to let tasks share nodes").at(key.place));
        }
        if !value.is_null() {
            entries.push((meaning, value));
        }
    }
    Ok(entries)
}

fn read_keys(
    node: &Node,
    known: &[(&str, Key)],
    builder: &mut JobBuilder,
) -> Result<(), UserError> {
    let mut entries = known_entries(node, known)?;
    // A role overrides the keys at the top, wherever it stands in the file.
    entries.sort_by_key(|(meaning, _)| matches!(meaning, Key::Roles));
    entries.into_iter().try_for_each(|(meaning, value)| read_value(meaning, value, builder))
}

fn unknown_key<T>(name: &str, known: &[(&str, T)]) -> UserError {
    let names: Vec<&str> = known.iter().map(|(name, _)| *name).collect();
    let foreign = FOREIGN_KEYS.iter().find(|(theirs, _)| *theirs == name).map(|(_, ours)| *ours);
    let hint = match foreign.or_else(|| closest(name, names.iter().copied())) {
        _ if JOB_KEYS.iter().any(|(job_key, _)| *job_key == name) => {
            "it belongs at the top of the file".to_owned()
        }
        Some(likely) => format!("did you mean `{likely}`? The keys are {}", names.join(", ")),
        None => format!("the keys are {}", names.join(", ")),
    };
    UserError::new(format!("unknown key {}", quoted(name))).hint(hint)
}

fn read_value(key: Key, node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    let mut set = |setting, node: &Node| {
        builder.set(setting, node.text()?).map_err(|error| error.at(node.place))
    };
    match (key, &*node.value) {
        (Key::Single(setting), _) => set(setting, node),
        (Key::Command, Value::List(words)) => {
            let words = words.iter().map(|word| word.text().map(str::to_owned));
            builder.set_command(words.collect::<Result<_, _>>()?);
            Ok(())
        }
        (Key::Command, _) => set(Setting::Script, node),
        (Key::Many(setting), _) => items(node).try_for_each(|item| set(setting, item)),
        (Key::Workspace, _) => files::read_workspace(node, builder),
        (Key::Inputs, _) => items(node).try_for_each(|input| files::read_input(input, builder)),
        (Key::Env, Value::List(items)) => items.iter().try_for_each(|v| set(Setting::Variable, v)),
        (Key::Env, _) => read_variables(node, builder),
        (Key::Labels, Value::List(items)) => items.iter().try_for_each(|l| set(Setting::Label, l)),
        (Key::Labels, Value::Map(pairs)) => pairs.iter().try_for_each(|(key, value)| {
            let label = format!("{}={}", key.text()?, value.text()?);
            builder.set(Setting::Label, &label).map_err(|error| error.at(key.place))
        }),
        (Key::Labels, _) => set(Setting::Label, node),
        (Key::Hosts(setting), Value::List(items)) => {
            let list = items.iter().map(Node::text).collect::<Result<Vec<_>, _>>()?.join(",");
            builder.set(setting, &list).map_err(|error| error.at(node.place))
        }
        (Key::Hosts(setting), _) => set(setting, node),
        (Key::Roles, _) => read_roles(node, builder),
    }
}

fn read_roles(node: &Node, builder: &mut JobBuilder) -> Result<(), UserError> {
    let roles = pairs(node)?;
    let from_the_top = builder.role.clone();
    spec::check_role_count(roles.len()).map_err(|error| error.at(node.place))?;
    for (position, (name, role)) in roles.iter().enumerate() {
        if position > 0 {
            builder.next_role(from_the_top.clone());
        }
        builder.role.name =
            name.text()?.parse().map_err(|error: UserError| error.at(name.place))?;
        if !role.is_null() {
            read_keys(role, &ROLE_KEYS, builder)?;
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
