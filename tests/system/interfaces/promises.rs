//! Checks the published schemas in docs/schemas: the OpenAPI document, and one for each NATS subject.
//!
//! They must match the code, and a change must not break a program that relies on them. With
//! `REMUDA_WRITE_SCHEMAS=1` these tests rewrite the files, unless that would be a breaking change.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::Path,
};

use remuda_common::protocol::telemetry::{ClusterUsage, Heartbeat, JobEvent, NodeEvent, NodeUsage};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::cluster;

/// The keys of a schema that are for people, and may change freely.
const PROSE_KEYS: [&str; 5] = ["description", "summary", "example", "examples", "info"];

/// The values of an object, or the items of an array.
fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let values = value.as_object().into_iter().flat_map(|object| object.values());
    values.chain(value.as_array().into_iter().flatten())
}

/// Adds to `found` the JSON pointer of each schema that anything in `part` refers to.
fn find_references(part: &Value, found: &mut BTreeSet<String>) {
    let target = part["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
    found.extend(target.map(str::to_owned));
    for child in children(part) {
        find_references(child, found);
    }
}

/// Adds to `found` the JSON pointer of each schema that a request's body in `part` refers to.
fn find_request_schemas(
    document: &Value,
    part: &Value,
    is_in_request: bool,
    found: &mut BTreeSet<String>,
) {
    if let Some(pointer) = part["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'))
        && is_in_request
        && found.insert(pointer.to_owned())
    {
        find_request_schemas(document, document.pointer(pointer).unwrap(), true, found);
    }
    for child in children(part) {
        let is_request_body = std::ptr::eq(child, &part["requestBody"]);
        find_request_schemas(document, child, is_in_request || is_request_body, found);
    }
}

/// Compares parts of two versions of a document. `at` is always the parts' JSON pointer.
///
/// A schema's name is not part of any message, so a schema may be renamed if its content stays.
struct Comparison<'a> {
    old_document: &'a Value,
    new_document: &'a Value,
    /// The old pointers of the renamed schemas that are being compared. A schema can contain itself.
    renames_in_progress: RefCell<BTreeSet<String>>,
    /// The JSON pointers of the schemas that programs send.
    request_schemas: BTreeSet<String>,
    /// The JSON pointers of the schemas that the old document refers to.
    referenced_schemas: BTreeSet<String>,
}

impl Comparison<'_> {
    fn breaking_changes(&self, at: &str, old: &Value, new: &Value) -> Vec<String> {
        if at.ends_with("/$ref")
            && old != new
            && let Some(changes) = self.rename(old, new)
        {
            return changes;
        }
        // A schema that has left its name behind is compared at each place that refers to it.
        if new.is_null() && self.referenced_schemas.contains(at) {
            return Vec::new();
        }
        let mut changes = self.removals(at, old, new);
        changes.extend(self.new_requirements(at, old, new));
        changes
    }

    /// Compares the schemas behind two different references, if both are references.
    fn rename(&self, old: &Value, new: &Value) -> Option<Vec<String>> {
        let old_pointer = old.as_str()?.strip_prefix('#')?;
        let new_pointer = new.as_str()?.strip_prefix('#')?;
        let old_schema = self.old_document.pointer(old_pointer)?;
        let new_schema = self.new_document.pointer(new_pointer)?;
        if !self.renames_in_progress.borrow_mut().insert(old_pointer.to_owned()) {
            return Some(Vec::new());
        }
        let changes = self.breaking_changes(old_pointer, old_schema, new_schema);
        self.renames_in_progress.borrow_mut().remove(old_pointer);
        Some(changes)
    }

    /// Whether `list` has an item that can take the place of `item`.
    fn contains(&self, at: &str, list: &Value, item: &Value) -> bool {
        children(list).any(|candidate| self.breaking_changes(at, item, candidate).is_empty())
    }

    /// What `old` has, and `new` lacks or has changed.
    fn removals(&self, at: &str, old: &Value, new: &Value) -> Vec<String> {
        let mut changes = Vec::new();
        match old {
            Value::Object(fields) => {
                for (key, old_value) in fields {
                    // A type may have a property that is itself called `description`.
                    let is_prose =
                        PROSE_KEYS.contains(&key.as_str()) && !at.ends_with("/properties");
                    if !is_prose {
                        changes.extend(self.breaking_changes(
                            &format!("{at}/{key}"),
                            old_value,
                            &new[key],
                        ));
                    }
                }
            }
            Value::Array(items) => {
                for item in items.iter().filter(|item| !self.contains(at, new, item)) {
                    changes.push(format!("{at} has lost {item}"));
                }
            }
            _ if old != new => changes.push(format!("{at} was {old}, and is {new}")),
            _ => {}
        }
        changes
    }

    /// The keys and parameters that a request must have under `new`, but not under `old`.
    fn new_requirements(&self, at: &str, old: &Value, new: &Value) -> Vec<String> {
        let mut required = Vec::new();
        let is_within = |pointer: &String| format!("{at}/").starts_with(&format!("{pointer}/"));
        if self.request_schemas.iter().any(is_within) {
            required.extend(
                children(&new["required"]).filter(|key| !self.contains(at, &old["required"], key)),
            );
        }
        for parameter in children(&new["parameters"]) {
            let is_new =
                !children(&old["parameters"]).any(|known| known["name"] == parameter["name"]);
            if is_new && parameter["required"] == true {
                required.push(parameter);
            }
        }
        required.into_iter().map(|requirement| format!("{at} now requires {requirement}")).collect()
    }
}

/// Each way in which a program that was written for `old` could fail with `new`.
fn breaking_changes(old: &Value, new: &Value) -> Vec<String> {
    let mut request_schemas = BTreeSet::new();
    find_request_schemas(old, old, false, &mut request_schemas);
    let mut referenced_schemas = BTreeSet::new();
    find_references(old, &mut referenced_schemas);
    let comparison = Comparison {
        old_document: old,
        new_document: new,
        renames_in_progress: RefCell::default(),
        request_schemas,
        referenced_schemas,
    };
    comparison.breaking_changes("", old, new)
}

fn assert_is_published(name: &str, current: &Value) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("docs/schemas/{name}.json"));
    let published: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(
        breaking_changes(&published, current),
        [""; 0],
        "this breaks programs that use {name}"
    );
    match env::var_os("REMUDA_WRITE_SCHEMAS") {
        Some(_) => fs::write(path, format!("{current:#}\n")).unwrap(),
        None => assert!(published == *current, "{name}.json is out of date"),
    }
}

/// A JSON Schema of one message that stands alone, without the OpenAPI document.
fn schema_of<T: ToSchema>(subject: &str) -> Value {
    let mut parts = Vec::new();
    T::schemas(&mut parts);
    let mut schema = json!(T::schema());
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = subject.into();
    schema["$defs"] = json!(BTreeMap::from_iter(parts));
    schema.to_string().replace("#/components/schemas/", "#/$defs/").parse().unwrap()
}

#[test]
fn the_subjects_match_their_published_schemas() {
    for (name, schema) in [
        ("heartbeat", schema_of::<Heartbeat>("remuda.heartbeat.<node>")),
        ("metrics-node", schema_of::<NodeUsage>("remuda.metrics.node.<node>")),
        ("metrics-cluster", schema_of::<ClusterUsage>("remuda.metrics.cluster")),
        ("events-job", schema_of::<JobEvent>("remuda.events.job.<id>")),
        ("events-node", schema_of::<NodeEvent>("remuda.events.node.<node>")),
    ] {
        assert_is_published(name, &schema);
    }
}

#[test]
fn the_routes_match_the_published_document_and_a_breaking_change_would_be_noticed() {
    let current = cluster(&[]).get("openapi.json");
    assert_is_published("openapi", &current);

    let is_breaking = |pointer: &str, change: &dyn Fn(&mut Value)| {
        let mut changed = current.clone();
        change(changed.pointer_mut(pointer).expect(pointer));
        !breaking_changes(&current, &changed).is_empty()
    };
    let set = |new: Value| move |value: &mut Value| *value = new.clone();
    let push =
        |item: Value| move |list: &mut Value| list.as_array_mut().unwrap().push(item.clone());
    let pop = |list: &mut Value| drop(list.as_array_mut().unwrap().pop());
    let schema = |path| format!("/components/schemas/{path}");
    let route = "/paths/~1api~1v1~1jobs/get";
    let parameters = format!("{route}/parameters");

    assert!(is_breaking(route, &set(Value::Null)), "a route is removed");
    assert!(is_breaking(&schema("JobState/enum"), &pop), "a state is removed");
    assert!(is_breaking(&schema("JobSummary/required"), &pop), "a response may lack a key");
    let name_type = schema("JobSummary/properties/name/type");
    assert!(is_breaking(&name_type, &set(json!("integer"))), "a type changes");
    assert!(
        is_breaking(&schema("Submission/required"), &push(json!("new"))),
        "a request needs more"
    );
    let required_parameter = json!({ "name": "new", "required": true });
    assert!(is_breaking(&parameters, &push(required_parameter)), "a query needs more");

    assert!(!is_breaking(&parameters, &push(json!({ "name": "new" }))), "a query may have more");
    assert!(
        !is_breaking(&schema("JobSummary/required"), &push(json!("new"))),
        "a response has more"
    );
    assert!(!is_breaking(&format!("{route}/summary"), &set(json!("new"))), "the prose changes");

    let renamed = current
        .to_string()
        .replace("/JobState\"", "/Phase\"")
        .replace("\"JobState\":", "\"Phase\":");
    let mut renamed: Value = renamed.parse().unwrap();
    assert_eq!(breaking_changes(&current, &renamed), [""; 0], "a schema is renamed");
    pop(renamed.pointer_mut(&schema("Phase/enum")).unwrap());
    assert!(!breaking_changes(&current, &renamed).is_empty(), "a renamed schema loses a state");
}
