//! REST, as a program uses it.

use std::{
    io::{Read, copy},
    net::{TcpListener, TcpStream},
    thread,
};

use remuda_harness::{Setup, assert_has, eventually};
use serde_json::{Value, json};

use crate::{cluster, cluster_with};

#[test]
fn a_program_can_run_a_job_with_rest_alone() {
    let cluster = cluster(&[0]);
    let token = format!("Bearer {}", cluster.token("alice"));
    let headers = [("authorization", token.as_str()), ("idempotency-key", "one")];
    let origin =
        json!({ "hostname": "a-laptop", "folder": cluster.shared(""), "env": { "LAPTOP": "yes" } });
    let job = json!({ "name": "n", "roles": [{ "command": ["sh", "-c", "echo hello$LAPTOP"] }] });
    let submission = json!({ "job": job, "origin": origin });
    // The second request has the same idempotency key, and so makes no second job.
    for _ in 0..2 {
        let (status, answer) = cluster.rest("/api/v1/jobs", &headers, Some(&submission));
        assert_eq!(status, 200);
        assert_has!(answer, r#"{"id":1,"notes":["a-laptop is no cluster machine"#);
    }
    assert_eq!(
        cluster.rest("/api/v1/jobs/1/log?follow=true", &headers, None),
        (200, "hello\n".to_owned())
    );
}

/// Checks that a response is an error with this status and code, and with `words` in its message.
#[track_caller]
fn assert_error(response: (u16, String), status: u16, code: &str, words: &str) {
    let (actual_status, body) = response;
    assert_eq!(actual_status, status, "{body}");
    let error: Value = serde_json::from_str(&body).unwrap();
    assert_eq!(error["code"], code, "{body}");
    assert_has!(error["message"], words);
}

#[test]
fn errors_from_middleware_and_extractors_have_codes() {
    let cluster = cluster(&[]);
    let token = format!("Bearer {}", cluster.token("alice"));
    let send = |method: &str, path: &str, body: Option<Value>| {
        let headers = [("authorization", token.as_str())];
        cluster.request(method, &format!("/api/v1{path}"), &headers, body.as_ref())
    };

    assert_error(cluster.rest("/api/v1/jobs", &[], None), 401, "unauthenticated", "no token");
    assert_error(send("GET", "/audit", None), 403, "forbidden", "only an admin");
    assert_error(send("PATCH", "/jobs", None), 403, "forbidden", "no rule allows");
    assert_error(send("GET", "/nothing", None), 404, "not_found", "no such path");
    let huge = json!({ "job": { "name": "x".repeat(1 << 20) } });
    assert_error(send("POST", "/jobs", Some(huge)), 413, "too_large", "at most 1 MiB");

    assert_error(send("GET", "/jobs/x", None), 400, "invalid_input", "x");
    assert_error(send("GET", "/jobs?limt=1", None), 400, "invalid_input", "limt");
    assert_error(send("POST", "/jobs", None), 415, "invalid_input", "application/json");
    let misspelt = json!({ "job": { "nmae": "n" } });
    assert_error(
        send("POST", "/jobs", Some(misspelt)),
        422,
        "invalid_input",
        "unknown field `nmae`",
    );
}

#[test]
fn too_many_requests_are_refused_with_a_code() {
    let limits = "requests_per_second = 5";
    let cluster = cluster_with(Setup { coordinator_limits: limits, ..Setup::default() });
    let token = format!("Bearer {}", cluster.token("alice"));
    let refusal = eventually("a request is refused", || {
        let mut responses =
            (0..100).map(|_| cluster.rest("/api/v1/jobs", &[("authorization", &token)], None));
        responses.find(|(status, _)| *status != 200)
    });
    assert_error(refusal, 429, "rate_limited", "at most 5 requests");
}

#[test]
fn a_code_says_why_a_job_is_refused() {
    let cluster = cluster(&[]);
    cluster.admin.call(&["policy", "set", "classes.default.max_time", "1h"]).ok();
    let token = format!("Bearer {}", cluster.token("alice"));
    let headers = [("authorization", token.as_str()), ("idempotency-key", "one")];
    let get = |path: &str| cluster.rest(&format!("/api/v1{path}"), &headers, None);
    let post =
        |path: &str, body: &Value| cluster.rest(&format!("/api/v1{path}"), &headers, Some(body));
    let submission = |key: &str, value: Value| {
        let mut job = json!({ "name": "n", "roles": [{ "command": ["true"] }] });
        job[key] = value;
        json!({ "job": job, "wait_for_nodes": true })
    };

    let no_roles = submission("roles", json!([]));
    let too_long = submission("time_limit_s", json!(7200));
    let unknown_class = submission("class", json!("nope"));
    let mut without_nodes = submission("name", json!("n"));
    without_nodes["wait_for_nodes"] = json!(false);
    for path in ["/jobs/plan", "/jobs"] {
        assert_error(post(path, &no_roles), 400, "invalid_input", "number of roles");
        assert_error(post(path, &too_long), 400, "class_forbids", "at most 1h");
        assert_error(post(path, &unknown_class), 400, "not_found", "there is no class nope");
        assert_error(post(path, &without_nodes), 400, "never_fits", "node");
    }

    assert_eq!(post("/jobs", &submission("name", json!("first"))).0, 200);
    let second = submission("name", json!("second"));
    assert_error(post("/jobs", &second), 400, "conflict", "was used for job 1");
    assert_error(post("/jobs/1/retry", &json!({})), 400, "conflict", "has not ended yet");
    assert_eq!(post("/jobs/1/cancel", &json!({})).0, 200);
    for action in ["hold", "release"] {
        assert_error(post(&format!("/jobs/1/{action}"), &json!({})), 400, "conflict", "has ended");
    }

    // A prediction does not need the job to be one that could be queued now.
    let after_unknown = submission("after", json!({ "jobs": [{ "job": 77, "condition": "ok" }] }));
    assert_error(post("/jobs/plan", &after_unknown), 400, "not_found", "there is no job 77");
    assert_eq!(post("/jobs/predict", &after_unknown).0, 200);

    assert_error(get("/jobs/2"), 404, "not_found", "there is no job 2");
    assert_error(get("/jobs/18446744073709551615"), 404, "not_found", "there is no job");
}

#[test]
fn a_submission_whose_reply_is_lost_makes_one_job_even_across_a_restart() {
    let mut cluster = cluster(&[]);
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let coordinator = cluster.rest_address();
    let login = format!(
        "url = 'http://{}'\ntoken = '{}'",
        relay.local_addr().unwrap(),
        cluster.token("alice")
    );
    let alice = cluster.sandbox.cli(Some(cluster.sandbox.write("relayed.toml", login)));
    let mut submit = alice.script("submit", "--wait-for-nodes", "true");
    // Forwards one connection's requests to the coordinator. Its replies are left to the test.
    let connect = || {
        let client = relay.accept().unwrap().0;
        let server = TcpStream::connect(coordinator).unwrap();
        let mut from = client.try_clone().unwrap();
        let mut to = server.try_clone().unwrap();
        thread::spawn(move || copy(&mut from, &mut to));
        (client, server)
    };

    // The coordinator accepts the job, but its reply never reaches the CLI.
    let (client, mut server) = connect();
    let mut reply = [0; 12];
    server.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"HTTP/1.1 200");
    cluster.coordinator.kill();
    cluster.start_coordinator();
    client.shutdown(std::net::Shutdown::Both).unwrap();

    // The CLI tries again, and this time the reply gets through.
    let (mut client, mut server) = connect();
    thread::spawn(move || copy(&mut server, &mut client));

    assert_eq!(submit.finish().ok(), "1\n");
    assert_eq!(cluster.alice.json(&["jobs"]).as_array().unwrap().len(), 1);
}
