//! Keeps docs/schemas true to the types of the messages. `REMUDA_WRITE_SCHEMAS=1` rewrites them.

use std::{collections::BTreeMap, env, fs, path::Path};

use serde_json::json;
use utoipa::ToSchema;

use crate::telemetry::{ClusterUsage, Heartbeat, JobEvent, NodeEvent, NodeUsage};

fn schema_of<T: ToSchema>(subject: &str) -> String {
    let mut parts = Vec::new();
    T::schemas(&mut parts);
    let mut schema = json!(T::schema());
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = subject.into();
    schema["$defs"] = json!(BTreeMap::from_iter(parts));
    format!("{schema:#}\n").replace("#/components/schemas/", "#/$defs/")
}

#[test]
fn the_published_schemas_are_current() {
    for (name, schema) in [
        ("heartbeat", schema_of::<Heartbeat>("remuda.heartbeat.<node>")),
        ("metrics-node", schema_of::<NodeUsage>("remuda.metrics.node.<node>")),
        ("metrics-cluster", schema_of::<ClusterUsage>("remuda.metrics.cluster")),
        ("events-job", schema_of::<JobEvent>("remuda.events.job.<id>")),
        ("events-node", schema_of::<NodeEvent>("remuda.events.node.<node>")),
    ] {
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../docs/schemas/{name}.json"));
        if env::var_os("REMUDA_WRITE_SCHEMAS").is_some() {
            fs::write(&path, &schema).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == schema, "{name}.json is out of date");
    }
}
