//! Shows a policy as TOML or JSON, and describes the differences between two policies.

use std::collections::BTreeMap;

use toml::Value;

use super::{
    Policy,
    keys::{Entry, Table},
};

/// The path of a key, and the key's value.
type Leaf = (Vec<String>, Value);

/// Appends every key of `table`, and of the tables in it, to `found`.
fn collect_leaves(table: &mut dyn Table, path: &[String], found: &mut Vec<Leaf>) {
    for (name, entry) in table.entries() {
        let path = [path, &[name]].concat();
        match entry {
            Entry::Field(field) => found.push((path, field.show())),
            Entry::Table(table) => collect_leaves(table, &path, found),
        }
    }
}

/// Joins a path as TOML writes it. A user's name may contain `.` or `@`, and then needs quotes.
fn dotted(path: &[String]) -> String {
    let quote_if_needed = |name: &String| {
        if name.contains(['.', '@']) { format!("\"{name}\"") } else { name.clone() }
    };
    path.iter().map(quote_if_needed).collect::<Vec<_>>().join(".")
}

impl Policy {
    fn leaves(&self) -> Vec<Leaf> {
        let mut found = Vec::new();
        // `Table` gives only mutable access, hence the clone.
        collect_leaves(&mut self.clone(), &[], &mut found);
        found
    }

    /// The policy as a file, with every default filled in.
    pub fn to_toml(&self) -> String {
        let mut text = String::new();
        let mut current_table = Vec::new();
        for (mut path, value) in self.leaves() {
            let key = path.pop().unwrap_or_default();
            if path != current_table {
                text += &format!("\n[{}]\n", dotted(&path));
                current_table = path;
            }
            text += &format!("{key} = {value}\n");
        }
        text
    }

    /// The keys and values of [`Self::to_toml`], as nested JSON objects.
    pub fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!({ "users": {} });
        for (path, value) in self.leaves() {
            let mut slot = &mut json;
            for key in &path {
                slot = &mut slot[key];
            }
            *slot = serde_json::json!(value);
        }
        json
    }

    /// One line for each key whose value differs from `old`. A pool, class or user that was added
    /// or removed gets a single line.
    pub fn changes_from(&self, old: &Self) -> Vec<String> {
        let old: BTreeMap<_, _> = old.leaves().into_iter().collect();
        let new: BTreeMap<_, _> = self.leaves().into_iter().collect();
        // Keys come and go only with a pool, class or user, whose path is like `classes.NAME`.
        let table_of = |path: &[String]| dotted(&path[..2]);
        let mut lines = Vec::new();
        for (path, value) in &new {
            match old.get(path) {
                Some(old_value) if old_value == value => {}
                Some(old_value) => lines.push(format!("{}: {old_value} -> {value}", dotted(path))),
                None => lines.push(format!("{}: added", table_of(path))),
            }
        }
        for path in old.keys().filter(|path| !new.contains_key(*path)) {
            lines.push(format!("{}: removed", table_of(path)));
        }
        lines.dedup();
        lines
    }
}
