//! The keys of a policy. Reading, setting and showing all go by this one list.

use std::collections::BTreeMap;

use toml::Value;

use super::{
    Access, Brakes, Class, Health, Idle, Overrides, Packing, Policy, Pool, Scores, UserTerms,
    field::Field,
};
use crate::{
    base::{
        error::{UserError, closest, quoted},
        limits,
    },
    node::resources::Resources,
};

pub(super) enum Entry<'a> {
    Field(&'a mut dyn Field),
    Table(&'a mut dyn Table),
}

pub(super) trait Table {
    fn entries(&mut self) -> Vec<(String, Entry<'_>)>;

    /// With its name as the policy has it. `may_add` lets a new pool, class or user in.
    fn entry(&mut self, key: &str, _may_add: bool) -> Result<(String, Entry<'_>), UserError> {
        let plain = key.trim().to_lowercase().replace(['-', ' '], "_");
        let mut entries = self.entries();
        match entries.iter().position(|(name, _)| *name == plain) {
            Some(position) => Ok(entries.swap_remove(position)),
            None => Err(unknown("key", key, entries.iter().map(|(name, _)| name.as_str()))),
        }
    }
}

pub(super) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> UserError {
    let known: Vec<&str> = known.collect();
    let likely =
        closest(name, known.iter().copied()).map(|name| format!("did you mean `{name}`? "));
    UserError::new(format!("unknown {what} {}", quoted(name))).hint(format!(
        "{}There are: {}",
        likely.unwrap_or_default(),
        known.join(", ")
    ))
}

macro_rules! table {
    ($($type:ty),+ => $fields:tt $tables:tt) => { $(table!(@one $type, $fields $tables);)+ };
    (@one $type:ty, [$($field:ident),*] [$($table:ident),*]) => {
        impl Table for $type {
            fn entries(&mut self) -> Vec<(String, Entry<'_>)> {
                vec![
                    $((stringify!($field).to_owned(), Entry::Field(&mut self.$field)),)*
                    $((stringify!($table).to_owned(), Entry::Table(&mut self.$table)),)*
                ]
            }
        }
    };
}

table!(Policy =>
    [order, placement, paused, backfill, reservations, patience, preempt, min_run, half_life, default_class,
     proportional_allotments, webhook_hosts]
    [access, allotment, scores, health, pools, classes, users]);
table!(Access => [viewers, users, operators, admins, show_commands] []);
table!(Pool => [parent, nodes, labels, quantum] []);
table!(Class =>
    [policy, pool, other_pools, priority, weight, users, default_time, max_time, max_grace,
     max_opportunistic_grace, max_ahead, enforce_memory, queue_jumping, allow_opportunistic, keep_percent,
     default_shell_time, max_shell_time, partitions, accounts, qos]
    [quota, allotment, brakes, packing, idle]);
table!(Scores => [learn, choice, success, node_fault, refused_connection, timeout, slow_start,
    slow_after, in_flight, cached, half_life, throttle, back_off_base, longest_back_off, most_starts,
    most_transfers] []);
table!(Health => [quarantine_xids, fail_job_xids, ignore_xids, most_quarantined_percent,
    hold_after] []);
table!(Packing => [by_use, under_percent, overlap] []);
table!(Idle => [warn_after, stop_after, below_percent] []);
table!(Brakes => [initial_cap, prove_after, doubling, predict, fudge] []);
table!(Resources, Overrides => [gpus, gpu_memory, cpus, memory] []);
table!(UserTerms => [class] [allotment]);

impl<Name, T> Table for BTreeMap<Name, T>
where
    Name: Ord + ToString + std::str::FromStr<Err = UserError>,
    T: Table + Default,
{
    fn entries(&mut self) -> Vec<(String, Entry<'_>)> {
        self.iter_mut().map(|(name, table)| (name.to_string(), Entry::Table(table))).collect()
    }

    fn entry(&mut self, key: &str, may_add: bool) -> Result<(String, Entry<'_>), UserError> {
        let name: Name = key.parse()?;
        if !may_add && !self.contains_key(&name) {
            let known: Vec<String> = self.keys().map(ToString::to_string).collect();
            return Err(unknown("name", key, known.iter().map(String::as_str)));
        }
        Ok((key.to_owned(), Entry::Table(self.entry(name).or_default())))
    }
}

/// A key's path, and its value.
type Leaf = (Vec<String>, Value);

fn leaves(table: &mut dyn Table, path: &[String], found: &mut Vec<Leaf>) {
    for (name, entry) in table.entries() {
        let path = [path, &[name]].concat();
        match entry {
            Entry::Field(field) => found.push((path, field.show())),
            Entry::Table(table) => leaves(table, &path, found),
        }
    }
}

/// A user's name may have a dot.
fn dotted(path: &[String]) -> String {
    let key = |name: &String| {
        if name.contains(['.', '@']) { format!("\"{name}\"") } else { name.clone() }
    };
    path.iter().map(key).collect::<Vec<_>>().join(".")
}

impl Policy {
    fn leaves(&self) -> Vec<Leaf> {
        let mut found = Vec::new();
        leaves(&mut self.clone(), &[], &mut found);
        found
    }

    /// With every default.
    pub fn to_toml(&self) -> String {
        let mut text = String::new();
        let mut table = Vec::new();
        for (mut path, value) in self.leaves() {
            let key = path.pop().unwrap_or_default();
            if path != table {
                text += &format!("\n[{}]\n", dotted(&path));
                table = path;
            }
            text += &format!("{key} = {value}\n");
        }
        text
    }

    pub fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!({ "users": {} });
        for (path, value) in self.leaves() {
            *path.iter().fold(&mut json, |json, key| &mut json[key]) = serde_json::json!(value);
        }
        json
    }

    /// Each key that differs. A pool or class that comes or goes is one line.
    pub fn changes_from(&self, old: &Self) -> Vec<String> {
        let [old, new] = [old, self].map(|policy| BTreeMap::from_iter(policy.leaves()));
        let gone = old.keys().filter(|path| !new.contains_key(*path));
        let changed = new.iter().filter_map(|(path, value)| match old.get(path) {
            Some(was) => (was != value).then(|| format!("{}: {was} -> {value}", dotted(path))),
            None => Some(format!("{}: added", dotted(&path[..2]))),
        });
        let mut lines: Vec<String> =
            changed.chain(gone.map(|path| format!("{}: removed", dotted(&path[..2])))).collect();
        lines.dedup();
        lines
    }

    /// `key` is dotted as in TOML. `value` is plain text, or a TOML value.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), UserError> {
        let text = value
            .trim()
            .parse()
            .map_or(Ok(value.to_owned()), |value| super::file::as_text(&value))?;
        let mut in_quotes = false;
        let path = key.split(|c| {
            in_quotes ^= c == '"';
            c == '.' && !in_quotes
        });
        let mut entry = Entry::Table(self);
        let mut above = String::new();
        for name in path.map(|name| name.trim_matches('"')) {
            let Entry::Table(table) = entry else {
                return Err(UserError::new(format!("`{above}` has no keys of its own")));
            };
            // A slip in a class's name must not make a new class.
            (above, entry) = table.entry(name, above == "users")?;
        }
        match entry {
            Entry::Field(field) => field.read(text.trim()).map_err(|error| error.at(quoted(key))),
            Entry::Table(table) => {
                let keys: Vec<String> = table.entries().into_iter().map(|(name, _)| name).collect();
                Err(UserError::new(format!("{} is a table", quoted(key)))
                    .hint(format!("add one of: {}", keys.join(", "))))
            }
        }
    }

    pub(super) fn check_size(&self) -> Result<(), UserError> {
        let size = serde_json::to_vec(self).map_or(0, |json| json.len());
        match () {
            () if self.classes.len() > limits::CLASSES || self.pools.len() > limits::POOLS => {
                Err(UserError::new(format!(
                    "a policy has at most {} classes and {} pools",
                    limits::CLASSES,
                    limits::POOLS
                )))
            }
            () if size > limits::POLICY.length() => Err(UserError::new(format!(
                "with its defaults, a policy is at most {}",
                limits::POLICY
            ))),
            () => Ok(()),
        }
    }
}
