//! What programs rely on. docs/schemas has the OpenAPI document and the subjects' schemas, and
//! `REMUDA_WRITE_SCHEMAS=1` brings them up to date, unless that would break a program.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::Path,
};

use remuda_common::protocol::telemetry::{ClusterUsage, Heartbeat, JobEvent, NodeEvent, NodeUsage};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::cluster;

const PROSE: [&str; 5] = ["description", "summary", "example", "examples", "info"];

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let values = value.as_object().into_iter().flat_map(|object| object.values());
    values.chain(value.as_array().into_iter().flatten())
}

/// Adds the schemas that programs send, as JSON pointers.
fn find_sent(document: &Value, part: &Value, is_sent: bool, found: &mut BTreeSet<String>) {
    if let Some(pointer) = part["$ref"].as_str().and_then(|it| it.strip_prefix('#'))
        && is_sent
        && found.insert(pointer.to_owned())
    {
        find_sent(document, document.pointer(pointer).unwrap(), true, found);
    }
    for child in children(part) {
        find_sent(document, child, is_sent || std::ptr::eq(child, &part["requestBody"]), found);
    }
}

/// Where `new` lacks something of `old`, or demands more of a program.
fn breaks(at: &str, old: &Value, new: &Value, sent: &BTreeSet<String>) -> Vec<String> {
    let is_in =
        |list: &Value, item: &Value| children(list).any(|it| breaks(at, item, it, sent).is_empty());
    let is_sent = sent.iter().any(|pointer| format!("{at}/").starts_with(&format!("{pointer}/")));
    let keys = children(&new["required"]).filter(|key| is_sent && !is_in(&old["required"], key));
    let parameters = children(&new["parameters"]).filter(|it| {
        it["required"] == true
            && !children(&old["parameters"]).any(|known| known["name"] == it["name"])
    });
    let demands = keys.chain(parameters).map(|it| format!("{at} now requires {it}"));
    let losses = match old {
        Value::Object(fields) => {
            let is_prose = |key: &str| PROSE.contains(&key) && !at.ends_with("/properties");
            let kept = fields.iter().filter(|(key, _)| !is_prose(key));
            kept.flat_map(|(key, old)| breaks(&format!("{at}/{key}"), old, &new[key], sent))
                .collect()
        }
        Value::Array(items) => items
            .iter()
            .filter(|it| !is_in(new, it))
            .map(|it| format!("{at} has lost {it}"))
            .collect(),
        _ => Vec::from_iter((old != new).then(|| format!("{at} was {old}, and is {new}"))),
    };
    losses.into_iter().chain(demands).collect()
}

fn breaks_of(old: &Value, new: &Value) -> Vec<String> {
    let mut sent = BTreeSet::new();
    find_sent(old, old, false, &mut sent);
    breaks("", old, new, &sent)
}

fn assert_is_published(name: &str, current: &Value) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("docs/schemas/{name}.json"));
    let published: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(breaks_of(&published, current), [""; 0], "this breaks programs that use {name}");
    match env::var_os("REMUDA_WRITE_SCHEMAS") {
        Some(_) => fs::write(path, format!("{current:#}\n")).unwrap(),
        None => assert!(published == *current, "{name}.json is out of date"),
    }
}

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
fn the_subjects_keep_their_promises() {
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
fn the_routes_keep_their_promises_and_a_break_would_be_noticed() {
    let current = cluster(&[]).get("openapi.json");
    assert_is_published("openapi", &current);

    let with = |pointer: &str, change: &dyn Fn(&mut Value)| {
        let mut changed = current.clone();
        change(changed.pointer_mut(pointer).expect(pointer));
        breaks_of(&current, &changed).len()
    };
    let add = |item: Value| move |list: &mut Value| list.as_array_mut().unwrap().push(item.clone());
    let drop_last = |list: &mut Value| drop(list.as_array_mut().unwrap().pop());
    let schemas = |path| format!("/components/schemas/{path}");
    let of_listing = "/paths/~1api~1v1~1jobs/get";
    let parameters = format!("{of_listing}/parameters");
    for (case, found, is_break) in [
        ("a route goes", with(of_listing, &|it| *it = Value::Null), true),
        ("a state goes", with(&schemas("JobState/enum"), &drop_last), true),
        ("a key may be absent", with(&schemas("JobSummary/required"), &drop_last), true),
        (
            "a type changes",
            with(&schemas("JobSummary/properties/name/type"), &|it| *it = "integer".into()),
            true,
        ),
        ("a request needs more", with(&schemas("Submission/required"), &add(json!("new"))), true),
        (
            "a query needs more",
            with(&parameters, &add(json!({ "name": "new", "required": true }))),
            true,
        ),
        ("a query may have more", with(&parameters, &add(json!({ "name": "new" }))), false),
        ("an answer has more", with(&schemas("JobSummary/required"), &add(json!("new"))), false),
        (
            "the words change",
            with(&format!("{of_listing}/summary"), &|it| *it = "new".into()),
            false,
        ),
    ] {
        assert_eq!(found > 0, is_break, "{case}");
    }
}
