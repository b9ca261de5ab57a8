//! Who may do what, the audit log, and the limits on one user.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use remuda_harness::{Cli, Cluster, Setup, USER_ID, assert_has, until};
use serde_json::{Value, json};

use crate::{cluster, cluster_with};

const ROLES: [&str; 4] = ["viewer", "user", "operator", "admin"];

/// Each operation, under the least access role that may call it. `*` marks one on a job of someone
/// else's, which takes an operator.
const OPERATIONS: [&str; 4] = [
    "GET status, GET nodes, GET heads, GET gpus, GET jobs, GET jobs/{id}, GET jobs/{id}/watch, GET jobs/{id}/why, \
     GET jobs/{id}/usage, GET tasks, GET pools/usage, GET events, GET policy, GET classes, GET usage, \
     GET bookings, GET tokens, POST tokens, DELETE tokens/{id}",
    "POST jobs, POST jobs/plan, POST jobs/predict, GET store, HEAD store/chunks/{digest}, \
     GET store/chunks/{digest}, PUT store/chunks/{digest}, DELETE store/uploads/{upload}, GET secrets, \
     PUT secrets/{name}, DELETE secrets/{name}, POST bookings, POST bookings/{id}/cancel, \
     *POST jobs/{id}/cancel, *POST jobs/{id}/update, *POST jobs/{id}/hold, *POST jobs/{id}/release, \
     *POST jobs/{id}/retry, *GET jobs/{id}/session, *GET jobs/{id}/log, *GET jobs/{id}/trace, \
     *GET jobs/{id}/outputs, *DELETE jobs/{id}/files",
    "POST nodes/{name}/drain, POST nodes/{name}/resume, POST nodes/{name}/labels, POST log-level, \
     POST nodes/{name}/lost, POST nodes/{name}/test, GET history, GET users, GET machines",
    "POST policy, POST policy/set, PUT users/{name}, DELETE users/{name}, DELETE nodes/{name}, GET audit, \
     GET backup, DELETE heads/{name}",
];

fn add(cluster: &Cluster, name: &str, flags: &[&str]) -> Cli {
    let token =
        cluster.admin.call(&[&["user", "add", name, "--uid", "42500"], flags].concat()).ok();
    cluster.log_in(name, &token)
}

fn status(cluster: &Cluster, token: Option<&str>, method: &str, path: &str) -> u16 {
    let header = token.map(|token| format!("Bearer {}", token.trim()));
    let headers: Vec<_> = header.iter().map(|header| ("authorization", header.as_str())).collect();
    cluster.request(method, path, &headers, (method == "POST").then(|| json!({})).as_ref()).0
}

#[test]
fn every_route_is_walked_as_each_role_and_as_no_one() {
    let cluster = cluster(&[]);
    cluster.enrol("a");
    let job = cluster.alice.submit("--wait-for-nodes", "true");
    cluster.alice.call(&["cancel", &job]).ok();
    for role in ROLES.iter() {
        add(&cluster, role, &["--role", role]);
    }
    let tokens = ROLES.map(|role| cluster.token(role));
    let owner = cluster.token("alice");
    let of_node = remuda_client::Credential::require(&cluster.agent_state("a"))
        .unwrap()
        .link()
        .token
        .unwrap()
        .0;
    let no_users = [cluster.admin.call(&["token", "create"]).ok(), of_node];

    let document: Value =
        serde_json::from_str(&cluster.rest("/api/v1/openapi.json", &[], None).1).unwrap();
    let by_role = OPERATIONS.iter().enumerate();
    let mut expected: Vec<_> =
        by_role.flat_map(|(role, all)| all.split(", ").map(move |one| (role, one))).collect();
    for (route, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let operation = format!("{method} {}", route.trim_start_matches("/api/v1/"));
            let position =
                expected.iter().position(|(_, known)| known.trim_start_matches('*') == operation);
            let (least, known) =
                expected.remove(position.unwrap_or_else(|| panic!("who may {operation}?")));
            let path = route.replace("{id}", &job).replace(['{', '}'], "");
            let ask = |token| status(&cluster, token, &method, &path);
            assert_eq!([ask(None), ask(Some("wrong"))], [401; 2], "{operation}");
            assert_eq!([ask(Some(&no_users[0])), ask(Some(&no_users[1]))], [403; 2], "{operation}");
            let of_others = if known.starts_with('*') { 2 } else { least };
            let callers = tokens
                .iter()
                .enumerate()
                .map(|(role, token)| (ROLES[role], token, role >= of_others));
            for (who, token, may) in callers.chain([("its owner", &owner, least <= 1)]) {
                let status = ask(Some(token));
                assert!(
                    status != 401 && status < 500 && (status != 403) == may,
                    "{operation} as {who}: {status}"
                );
            }
        }
    }
    assert_eq!(expected, []);

    for (method, path) in [
        ("GET", "inheritance"),
        ("POST", "trace"),
        ("GET", "session"),
        ("GET", "welcome"),
        ("GET", "relay"),
        ("POST", "join"),
    ] {
        for token in [None, Some(&tokens[2][..])] {
            assert!(
                [401, 403].contains(&status(
                    &cluster,
                    token,
                    method,
                    &format!("/api/v1/agent/{path}")
                )),
                "{path}"
            );
        }
    }
    assert_eq!(
        status(&cluster, Some(&no_users[1]), "GET", "/api/v1/agent/relay?uid=42420&name=alice"),
        403
    );
    assert_eq!(
        status(&cluster, Some(&tokens[3]), "DELETE", "/api/v1/policy"),
        403,
        "it has no rule"
    );
    for reference in document.to_string().split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
}

#[test]
fn users_see_each_others_jobs_and_nothing_inside_them() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.with_env("INHERITED", "hush");
    let bob = cluster.add_user("bob", USER_ID + 1);
    let operator = add(&cluster, "olga", &["--role", "operator"]);
    let job = alice.submit("--env STATED=private", "sleep 1000");
    assert_eq!(bob.json(&["jobs"]), json!([]));
    assert_eq!(bob.json(&["jobs", "--all"])[0]["user"], "alice");
    assert!(!bob.show(&job).to_string().contains("sleep 1000"));
    assert_has!(
        cluster.admin.call(&["policy", "set", "access.admins", "bob"]).fails_with(2),
        "`bob` is no group"
    );
    cluster.admin.call(&["policy", "set", "access.show_commands", "true"]).ok();
    assert_has!(bob.call(&["show", &job]).ok(), "sleep 1000");
    assert!(!bob.show(&job).to_string().contains("private"));
    assert_has!(operator.show(&job), "private");
    assert!(!cluster.admin.show(&job).to_string().contains("hush"));
    assert_has!(bob.call(&["logs", &job]).fails_with(2), "only alice or an operator");
    assert_eq!(cluster.admin.json(&["audit", "--refused"])[1]["action"], "read a log");
    assert_eq!(bob.run("--cpus 0.1", "id -u").ok(), format!("{}\n", USER_ID + 1));

    for forbidden in [
        &["token", "create"][..],
        &["token", "create", "--monitor"],
        &["token", "create", "--user", "alice"],
        &["submit", "--user", "alice", "--", "id"],
    ] {
        assert_has!(operator.call(forbidden).fails_with(2), "only an admin");
    }
    cluster.admin.call(&["user", "add", "robot", "--role=viewer"]).ok();
    for (arguments, fault) in [
        (["eve", "--uid=0"], "no job runs as root"),
        (["remuda", "--uid=7"], "remuda's own"),
        (["root", "--role=viewer"], "stays its admin"),
        (["robot", "--role=user"], "no account named robot"),
    ] {
        assert_has!(
            cluster.admin.call(&[&["user", "add"], &arguments[..]].concat()).fails_with(2),
            fault
        );
    }
}

#[test]
fn a_submission_is_audited_once_whenever_the_coordinator_dies() {
    let mut cluster = cluster(&[]);
    for pause in [0, 1000, 0] {
        cluster.alice.submit("--wait-for-nodes", "true");
        // Entries are copied from the journal once a second.
        std::thread::sleep(std::time::Duration::from_millis(pause));
        cluster.coordinator.kill();
        cluster.start_coordinator();
    }
    let log = cluster.admin.json(&["audit", "--user", "alice"]);
    let details: Vec<_> = log.as_array().unwrap().iter().map(|entry| &entry["detail"]).collect();
    assert_eq!(details, ["job 1, as alice", "job 2, as alice", "job 3, as alice"]);
}

#[test]
fn tokens_expire_and_removal_revokes_them_holds_jobs_and_is_audited() {
    let mut cluster = cluster(&[0]);
    let admin = cluster.admin.clone();
    let alice = cluster.alice.clone();
    let brief = alice.call(&["token", "create", "--user", "--ttl", "4s"]).ok();
    let briefly = cluster.log_in("brief", &brief);
    let child = briefly.json(&["token", "create", "--user"]);
    assert!(child["expires_at"].is_string(), "a token that expires makes none that lasts");
    until("it has expired", || briefly.call(&["jobs"]).stderr.contains("the token expired at"));

    let robot = add(&cluster, "robot", &["--service"]);
    let id = robot.json(&["token", "list"])[0]["id"].as_str().unwrap().to_owned();
    assert_has!(alice.call(&["token", "revoke", &id]).fails_with(2), "there is no token");
    robot.call(&["token", "revoke", &cluster.token("robot")]).ok();
    assert_has!(robot.call(&["jobs"]).fails_with(2), "has been revoked");

    let running = alice.submit("", "sleep 1000");
    let waiting = alice.submit("--gpus 1 --wait-for-nodes", "true");
    alice.until_job(&running, "state", "running");
    let mut inside = alice.spawn(&["exec", &running, "--", "sh", "-c", "echo in; sleep 1000"]);
    inside.until_it_says("in");
    assert_has!(
        admin.call(&["user", "remove", "alice"]).stderr,
        "held, and what runs of them goes on: 1 2"
    );
    assert_ne!(inside.finish().code, Some(0));
    cluster.coordinator.kill();
    cluster.start_coordinator();
    assert_has!(alice.call(&["release", &waiting]).fails_with(2), "has been revoked");
    assert_eq!(
        [&admin.show(&waiting)["held_by"], &admin.show(&running)["state"]],
        ["root", "running"]
    );

    let log = admin.json(&["audit"]);
    let lines = log.as_array().unwrap().iter().map(|entry| {
        ["who", "outcome", "action", "detail"]
            .map(|key| entry[key].as_str().unwrap_or("-"))
            .join(" | ")
    });
    let lines = Vec::from_iter(lines).join("\n");
    for line in [
        "root | done | add or change a user | robot is user (service), with uid 42500",
        "alice | done | submit a job | job 1, as alice",
        "alice | done | enter a job",
        "alice | refused | revoke a token | there is no token",
        "root | done | remove a user | tokens revoked: 1; jobs held: 2",
        "- | refused | release a job | the token has been revoked",
    ] {
        assert_has!(lines, line);
    }
    let own = admin.json(&["audit", "--user", "robot", "--changes", "--since", "1h"]);
    assert_eq!(own.as_array().unwrap().len(), 1);
    assert!(
        own[0]["from"].as_str().unwrap().starts_with("127.")
            && own[0]["from"].as_str().unwrap().ends_with(&id)
    );

    let stored = admin
        .other("grep", &["-rlaF", "-e", &cluster.token("alice"), "../nats", "../coordinator"])
        .finish();
    assert_eq!((stored.code, stored.stdout.as_str()), (Some(1), ""), "only hashes are kept");
}

#[test]
fn one_users_flood_is_refused_and_locks_nobody_else_out() {
    let cluster =
        cluster_with(Setup { coordinator_limits: "requests_per_second = 5", ..Setup::default() });
    let bob = cluster.add_user("bob", USER_ID + 1);
    let token = cluster.token("alice");
    let send = |request: String| {
        let mut connection = TcpStream::connect(cluster.rest_address()).unwrap();
        connection.write_all(request.as_bytes()).unwrap();
        connection
    };
    let status_of = |mut connection: TcpStream| {
        let mut line = [0; 12];
        connection.read_exact(&mut line).unwrap();
        String::from_utf8_lossy(&line[9..]).into_owned()
    };
    let head =
        format!("HTTP/1.1\r\nauthorization: Bearer {token}\r\ncontent-type: application/json\r\n");
    assert_eq!(
        status_of(send(format!("GET /api/v1/jobs {head}x: {}\r\n\r\n", "x".repeat(70_000)))),
        "431"
    );
    // More than she has turns for, and none ever sends its body.
    let stalled: Vec<_> = (0..300)
        .map(|_| send(format!("POST /api/v1/jobs {head}content-length: 9\r\n\r\n")))
        .collect();
    until("the flood is in the audit log", || {
        cluster.admin.call(&["audit", "--refused"]).ok().contains("at most 5 requests a second")
    });
    bob.submit("--wait-for-nodes", "true");
    drop(stalled);
    let statuses: Vec<_> =
        (0..200).map(|_| status_of(send(format!("GET /api/v1/jobs {head}\r\n")))).collect();
    assert!(statuses.contains(&"429".to_owned()));
    assert_eq!(cluster.alice.json(&["jobs", "--all"])[0]["user"], "bob", "the CLI waits its turn");
}
