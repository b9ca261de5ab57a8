//! Checks the table of routes against the OpenAPI document, and how arguments are encoded.

use std::collections::BTreeMap;

use remuda_common::{
    api::{audit::AuditFilter, job_updates::CancelQuery},
    base::ids::JobId,
};
use serde_json::Value;

use super::{agent, portal, public, slurm};
use crate::{
    request::{API_PREFIX, Request},
    routes,
};

/// One line of a table of routes, as text. A part that the line leaves out is empty.
pub(super) struct Definition {
    pub method: &'static str,
    pub route: &'static str,
    pub parameters: &'static [&'static str],
    pub query: &'static str,
    pub json: &'static str,
    pub other_body: &'static str,
    pub response: &'static str,
}

/// What a definition and its operation must agree on.
#[derive(Debug, PartialEq)]
struct Signature {
    has_query: bool,
    body_type: Option<String>,
    response: ResponseKind,
}

#[derive(Debug, PartialEq)]
enum ResponseKind {
    NoContent,
    Upgrade,
    Bytes,
    JsonLines,
    JsonList,
    JsonValue,
}

fn signature_of_definition(definition: &Definition) -> Signature {
    let body_type = if !definition.json.is_empty() {
        Some("application/json".to_owned())
    } else if !definition.other_body.is_empty() {
        Some(definition.other_body.to_owned())
    } else {
        None
    };
    let outer_type = definition.response.split('<').next().unwrap().trim();
    let response = match outer_type {
        "NoContent" => ResponseKind::NoContent,
        "Upgrade" => ResponseKind::Upgrade,
        "ByteStream" => ResponseKind::Bytes,
        "JsonLines" => ResponseKind::JsonLines,
        "Vec" => ResponseKind::JsonList,
        _ => ResponseKind::JsonValue,
    };
    Signature { has_query: !definition.query.is_empty(), body_type, response }
}

fn first_key(object: &Value) -> Option<String> {
    object.as_object()?.keys().next().cloned()
}

fn signature_of_operation(operation: &Value) -> Signature {
    let mut parameters = operation["parameters"].as_array().into_iter().flatten();
    let content = &operation["responses"]["200"]["content"];
    let is_list = content["application/json"]["schema"]["type"] == "array";
    let response = match first_key(content).as_deref() {
        None if operation["responses"].get("101").is_some() => ResponseKind::Upgrade,
        None => ResponseKind::NoContent,
        Some("application/json") if is_list => ResponseKind::JsonList,
        Some("application/json") => ResponseKind::JsonValue,
        Some("application/x-ndjson") => ResponseKind::JsonLines,
        Some(_) => ResponseKind::Bytes,
    };
    Signature {
        has_query: parameters.any(|parameter| parameter["in"] == "query"),
        body_type: first_key(&operation["requestBody"]["content"]),
        response,
    }
}

#[test]
fn the_public_routes_are_exactly_the_operations_of_the_openapi_document() {
    let text = include_str!("../../../../docs/schemas/openapi.json");
    let document: Value = serde_json::from_str(text).unwrap();
    let mut operations = BTreeMap::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let name = format!("{} {path}", method.to_uppercase());
            operations.insert(name, signature_of_operation(operation));
        }
    }

    for definition in public::DEFINITIONS {
        let name = format!("{} {API_PREFIX}{}", definition.method, definition.route);
        let Some(operation) = operations.remove(&name) else {
            panic!("{name} is defined twice, or is not in the OpenAPI document");
        };
        assert_eq!(signature_of_definition(definition), operation, "{name}");
    }
    assert!(operations.is_empty(), "add these to routes/public.rs: {:?}", operations.keys());
}

#[test]
fn a_private_route_cannot_pass_for_a_public_one() {
    for (prefix, definitions) in [
        ("/agent/", agent::DEFINITIONS),
        ("/portal/", portal::DEFINITIONS),
        ("/slurm/", slurm::DEFINITIONS),
    ] {
        for definition in definitions {
            assert!(definition.route.starts_with(prefix), "{}", definition.route);
        }
    }
}

#[test]
fn every_placeholder_in_a_route_has_a_parameter() {
    for definition in
        [public::DEFINITIONS, agent::DEFINITIONS, portal::DEFINITIONS, slurm::DEFINITIONS]
            .into_iter()
            .flatten()
    {
        let placeholders: Vec<&str> = definition
            .route
            .split('/')
            .filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'))
            .collect();
        assert_eq!(placeholders, definition.parameters, "{}", definition.route);
    }
}

fn target<T>(request: Request<T>) -> String {
    request.into_raw().unwrap().path_and_query
}

#[test]
fn a_parameter_cannot_lead_to_another_route() {
    assert_eq!(
        target(routes::revoke_token("a/../b?c#d %")),
        "/api/v1/tokens/a%2F..%2Fb%3Fc%23d%20%25"
    );
    for id in ["", ".", ".."] {
        assert!(routes::revoke_token(id).into_raw().is_err(), "{id:?}");
    }
}

#[test]
fn a_valid_name_is_not_escaped() {
    let name = "ada.l-b_c@lab".parse().unwrap();
    assert_eq!(target(routes::remove_user(&name)), "/api/v1/users/ada.l-b_c@lab");
}

#[test]
fn a_query_is_escaped_and_left_out_if_it_is_empty() {
    assert_eq!(target(routes::audit_log(&AuditFilter::default())), "/api/v1/audit");
    let filter = AuditFilter { who: Some("a&b".to_owned()), ..AuditFilter::default() };
    assert_eq!(target(routes::audit_log(&filter)), "/api/v1/audit?who=a%26b");
    let kill = CancelQuery { kill: true };
    assert_eq!(target(routes::cancel_job(JobId(7), &kill)), "/api/v1/jobs/7/cancel?kill=true");
}
