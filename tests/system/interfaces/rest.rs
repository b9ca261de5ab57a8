//! REST, as a program uses it.

use std::{
    io::{Read, copy},
    net::{TcpListener, TcpStream},
    thread,
};

use remuda_harness::assert_has;
use serde_json::{Value, json};

use crate::cluster;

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
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let coordinator = cluster.rest_address();
    let login = format!(
        "url = 'http://{}'\ntoken = '{}'",
        relay.local_addr().unwrap(),
        cluster.token("alice")
    );
    let alice = cluster.sandbox.cli(Some(cluster.sandbox.write("relayed.toml", login)));
    let mut submit = alice.script("submit", "--wait-for-nodes", "true");
    let connect = || {
        let client = relay.accept().unwrap().0;
        let server = TcpStream::connect(coordinator).unwrap();
        let mut from = client.try_clone().unwrap();
        let mut to = server.try_clone().unwrap();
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
