//! REST, its credentials, and what one user may do to another's jobs.

use std::{
    io::{Read, copy},
    net::{TcpListener, TcpStream},
    thread,
};

use remuda_harness::{USER_ID, assert_has};
use serde_json::{Value, json};

use crate::cluster;

#[test]
fn every_documented_operation_needs_a_token() {
    let cluster = cluster(&[]);
    let document: Value =
        serde_json::from_str(&cluster.rest("/api/v1/openapi.json", &[], None).1).unwrap();
    let mut operations = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let path = path.replace("{id}", "1").replace(['{', '}'], "");
            for headers in [&[][..], &[("authorization", "Bearer wrong")]] {
                assert_eq!(
                    cluster.request(&method.to_uppercase(), &path, headers, None).0,
                    401,
                    "{method} {path}"
                );
            }
            operations += 1;
        }
    }
    assert_eq!(operations, 45);
    for (method, path) in [("GET", "inheritance"), ("POST", "trace"), ("GET", "session")] {
        let as_user = format!("Bearer {}", cluster.token("alice"));
        assert_eq!(
            cluster
                .request(
                    method,
                    &format!("/api/v1/agent/{path}"),
                    &[("authorization", &as_user)],
                    None
                )
                .0,
            401,
            "{path}"
        );
    }
    for reference in document.to_string().split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
}

#[test]
fn a_program_can_run_a_job_with_rest_alone() {
    let cluster = cluster(&[0]);
    let token = format!("Bearer {}", cluster.token("alice"));
    let headers = [("authorization", token.as_str()), ("idempotency-key", "one")];
    let origin =
        json!({ "hostname": "a-laptop", "folder": cluster.shared(""), "env": { "LAPTOP": "yes" } });
    let job = |word| json!({ "job": { "name": "n", "roles": [{ "command": ["sh", "-c", word] }] }, "origin": origin });
    for _ in 0..2 {
        let (status, answer) =
            cluster.rest("/api/v1/jobs", &headers, Some(&job("echo hello$LAPTOP")));
        assert_eq!(status, 200);
        assert_has!(answer, r#"{"id":1,"notes":["a-laptop is no cluster machine"#);
    }
    assert_eq!(
        cluster.rest("/api/v1/jobs/1/log?follow=true", &headers, None),
        (200, "hello\n".to_owned())
    );

    let huge = json!({ "job": { "name": "x".repeat(1 << 20) } });
    for (path, body, status, words) in [
        ("/api/v1/jobs", Some(&job("echo other")), 400, "was used for job 1"),
        ("/api/v1/jobs", Some(&json!({ "job": { "nmae": "n" } })), 422, "unknown field `nmae`"),
        (
            "/api/v1/jobs/plan",
            Some(&json!({ "job": { "name": "n", "roles": [] } })),
            400,
            "number of roles",
        ),
        ("/api/v1/jobs", Some(&huge), 413, "at most 1 MiB"),
        ("/api/v1/jobs/2", None, 404, "there is no job 2"),
        ("/api/v1/jobs/18446744073709551615", None, 404, "there is no job"),
        ("/api/v1/jobs?limt=1", None, 400, "limt"),
    ] {
        let answer = cluster.rest(path, &headers, body);
        assert_eq!(answer.0, status, "{path}");
        assert_has!(serde_json::from_str::<Value>(&answer.1).unwrap()["message"], words);
    }
}

#[test]
fn a_submission_whose_reply_is_lost_makes_one_job_even_across_a_restart() {
    let mut cluster = cluster(&[]);
    let (relay, coordinator) = (TcpListener::bind("127.0.0.1:0").unwrap(), cluster.rest_address());
    let login = format!(
        "url = 'http://{}'\ntoken = '{}'",
        relay.local_addr().unwrap(),
        cluster.token("alice")
    );
    let alice = cluster.sandbox.cli(Some(cluster.sandbox.write("relayed.toml", login)));
    let mut submit = alice.script("submit", "--wait-for-nodes", "true");
    let connect = || {
        let (client, server) =
            (relay.accept().unwrap().0, TcpStream::connect(coordinator).unwrap());
        let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
        thread::spawn(move || copy(&mut from, &mut to));
        (client, server)
    };

    let (client, mut server) = connect();
    let mut reply = [0; 12];
    server.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"HTTP/1.1 200");
    cluster.coordinator.kill();
    cluster.start_coordinator();
    client.shutdown(std::net::Shutdown::Both).unwrap();
    let (mut client, mut server) = connect();
    thread::spawn(move || copy(&mut server, &mut client));

    assert_eq!(submit.finish().ok(), "1\n");
    assert_eq!(cluster.alice.json(&["jobs"]).as_array().unwrap().len(), 1);
}

#[test]
fn users_see_each_others_jobs_and_nothing_inside_them() {
    let cluster = cluster(&[0]);
    let (alice, bob) =
        (cluster.alice.with_env("INHERITED", "hush"), cluster.add_user("bob", USER_ID + 1));
    let job = alice.submit("--env STATED=private", "sleep 1000");
    assert_eq!(bob.json(&["jobs"]), json!([]));
    assert_eq!(bob.json(&["jobs", "--all"])[0]["user"], "alice");
    assert!(!bob.show(&job).to_string().contains("private"));
    assert_has!(alice.show(&job), "private");
    assert!(!cluster.admin.show(&job).to_string().contains("hush"));
    for forbidden in [&["logs", &job][..], &["cancel", &job], &["user", "token", "alice"]] {
        assert_has!(bob.call(forbidden).fails_with(2), "only alice or an admin");
    }
    assert_has!(bob.call(&["user", "add", "eve", "--uid", "7"]).fails_with(2), "only an admin");
    assert_eq!(bob.run("--cpus 0.1", "id -u").ok(), format!("{}\n", USER_ID + 1));

    for (arguments, fault) in
        [(["eve", "--uid=0"], "no job runs as root"), (["bob", "--uid=7"], "already a user")]
    {
        assert_has!(
            cluster.admin.call(&[&["user", "add"], &arguments[..]].concat()).fails_with(2),
            fault
        );
    }
    cluster.admin.call(&["user", "token", "bob"]).ok();
    assert_has!(bob.call(&["jobs"]).fails_with(2), "no token that this cluster knows");
}
