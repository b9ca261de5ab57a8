//! Who may do what, the audit log, and the limits on one user.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::TcpStream,
};

use remuda_harness::{Cli, Cluster, Setup, USER_ID, assert_has, until};
use serde_json::{Value, json};

use crate::{cluster, cluster_with};

const ROLES: [&str; 4] = ["viewer", "user", "operator", "admin"];
const USER: usize = 1;
const OPERATOR: usize = 2;
const ADMIN: usize = 3;

/// Every operation, listed under the lowest access role that may call it. `*` marks an operation that
/// only an operator may call on another user's job.
const OPERATIONS: [&str; 4] = [
    "GET status, GET nodes, GET heads, GET gpus, GET jobs, GET jobs/{id}, GET jobs/{id}/watch, GET jobs/{id}/why, \
     GET jobs/{id}/usage, GET tasks, GET pools/usage, GET events, GET policy, GET classes, GET usage, \
     GET bookings, GET tokens, POST tokens, POST tokens/{id}/renew, DELETE tokens/{id}",
    "POST jobs, POST jobs/plan, POST jobs/predict, GET store, HEAD store/chunks/{digest}, \
     GET store/chunks/{digest}, PUT store/chunks/{digest}, DELETE store/uploads/{upload}, GET secrets, \
     PUT secrets/{name}, DELETE secrets/{name}, POST bookings, POST bookings/{id}/cancel, \
     *POST jobs/{id}/cancel, *POST jobs/{id}/update, *POST jobs/{id}/hold, *POST jobs/{id}/release, \
     *POST jobs/{id}/retry, *GET jobs/{id}/session, *GET jobs/{id}/log, *GET jobs/{id}/trace, \
     *GET jobs/{id}/outputs, *DELETE jobs/{id}/files",
    "POST nodes/{name}/drain, POST nodes/{name}/resume, POST nodes/{name}/labels, POST log-level, \
     POST nodes/{name}/lost, POST nodes/{name}/test, GET history, GET users, GET machines",
    "POST policy, POST policy/set, PUT users/{name}, DELETE users/{name}, DELETE nodes/{name}, GET audit, GET audit/export, \
     GET backup, DELETE heads/{name}, GET recovery-keys, POST recovery-keys, POST recovery-keys/challenge, \
     DELETE recovery-keys/{id}, GET rotation, POST rotation, GET review, POST review",
];

fn add_user(cluster: &Cluster, name: &str, flags: &[&str]) -> Cli {
    let token =
        cluster.admin.call(&[&["user", "add", name, "--uid", "42500"], flags].concat()).ok();
    cluster.log_in(name, &token)
}

/// The status of a request. A POST has an empty JSON object as its body.
fn status(cluster: &Cluster, token: Option<&str>, method: &str, path: &str) -> u16 {
    let header = token.map(|token| format!("Bearer {}", token.trim()));
    let headers: Vec<_> = header.iter().map(|header| ("authorization", header.as_str())).collect();
    let body = if method == "POST" { Some(json!({})) } else { None };
    cluster.request(method, path, &headers, body.as_ref()).0
}

/// Who may call one operation. Roles are positions in [`ROLES`].
#[derive(Debug)]
struct Permission {
    /// The lowest role that may call it on the caller's own job.
    on_own_job: usize,
    /// The lowest role that may call it on another user's job.
    on_others_job: usize,
}

fn expected_permissions() -> BTreeMap<&'static str, Permission> {
    let mut permissions = BTreeMap::new();
    for (role, operations) in OPERATIONS.iter().enumerate() {
        for operation in operations.split(", ") {
            let on_others_job = if operation.starts_with('*') { OPERATOR } else { role };
            let permission = Permission { on_own_job: role, on_others_job };
            let earlier = permissions.insert(operation.trim_start_matches('*'), permission);
            assert!(earlier.is_none(), "{operation} is listed twice");
        }
    }
    permissions
}

#[test]
fn every_route_is_walked_as_each_role_and_as_no_one() {
    let cluster = cluster(&[]);
    cluster.enrol("a");
    let job = cluster.alice.submit("--wait-for-nodes", "true");
    cluster.alice.call(&["cancel", &job]).ok();
    for role in ROLES {
        add_user(&cluster, role, &["--role", role]);
    }
    let role_tokens = ROLES.map(|role| cluster.token(role));
    let owner_token = cluster.token("alice");
    let join_token = cluster.admin.call(&["token", "create"]).ok();
    let node_credential = remuda_client::Credential::require(&cluster.agent_state("a")).unwrap();
    let node_token = node_credential.endpoint().token.unwrap().0;

    let document: Value =
        serde_json::from_str(&cluster.rest("/api/v1/openapi.json", &[], None).1).unwrap();
    let mut permissions = expected_permissions();
    for (route, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let operation = format!("{method} {}", route.trim_start_matches("/api/v1/"));
            let Some(permission) = permissions.remove(operation.as_str()) else {
                panic!("add {operation} to OPERATIONS");
            };
            let path = route.replace("{id}", &job).replace(['{', '}'], "");
            let status_with = |token: Option<&str>| status(&cluster, token, &method, &path);
            assert_eq!(status_with(None), 401, "{operation}");
            assert_eq!(status_with(Some("wrong")), 401, "{operation}");
            assert_eq!(status_with(Some(&join_token)), 403, "{operation}");
            assert_eq!(status_with(Some(&node_token)), 403, "{operation}");

            let check = |caller: &str, token: &str, is_allowed: bool| {
                let status = status_with(Some(token));
                assert!(status != 401 && status < 500, "{operation} as {caller}: {status}");
                assert_eq!(status != 403, is_allowed, "{operation} as {caller}: {status}");
            };
            for (role, token) in role_tokens.iter().enumerate() {
                check(ROLES[role], token, role >= permission.on_others_job);
            }
            check("the job's owner", &owner_token, USER >= permission.on_own_job);
        }
    }
    assert!(permissions.is_empty(), "there are no such operations: {permissions:?}");

    let machine_routes = [
        ("GET", "inheritance"),
        ("POST", "trace"),
        ("GET", "session"),
        ("GET", "welcome"),
        ("GET", "relay"),
        ("POST", "join"),
    ];
    for (method, name) in machine_routes {
        for token in [None, Some(role_tokens[OPERATOR].as_str())] {
            let status = status(&cluster, token, method, &format!("/api/v1/agent/{name}"));
            assert!(matches!(status, 401 | 403), "{name}: {status}");
        }
    }
    let relay_as_alice = "/api/v1/agent/relay?uid=42420&name=alice";
    assert_eq!(status(&cluster, Some(&node_token), "GET", relay_as_alice), 403);
    let without_a_rule = status(&cluster, Some(&role_tokens[ADMIN]), "DELETE", "/api/v1/policy");
    assert_eq!(without_a_rule, 403);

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
    let operator = add_user(&cluster, "olga", &["--role", "operator"]);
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
    for (arguments, message) in [
        (["eve", "--uid=0"], "no job runs as root"),
        (["remuda", "--uid=7"], "remuda's own"),
        (["root", "--role=viewer"], "stays its admin"),
        (["robot", "--role=user"], "no account named robot"),
    ] {
        assert_has!(
            cluster.admin.call(&[&["user", "add"], &arguments[..]].concat()).fails_with(2),
            message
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
    let short_token = alice.call(&["token", "create", "--user", "--ttl", "4s"]).ok();
    let with_short_token = cluster.log_in("brief", &short_token);
    let child = with_short_token.json(&["token", "create", "--user"]);
    let tokens = alice.json(&["token", "list"]);
    assert_eq!(child["expires_at"], tokens[1]["expires_at"], "a token cannot outlast its parent");
    until("the token has expired", || {
        with_short_token.call(&["jobs"]).stderr.contains("the token expired at")
    });

    let robot = add_user(&cluster, "robot", &["--service"]);
    let id = robot.json(&["token", "list"])[0]["id"].as_str().unwrap().to_owned();
    assert_has!(alice.call(&["token", "revoke", &id]).fails_with(2), "there is no token");
    robot.call(&["token", "revoke", &cluster.token("robot")]).ok();
    assert_has!(robot.call(&["jobs"]).fails_with(2), "has been revoked");

    let running = alice.submit("", "sleep 1000");
    let waiting = alice.submit("--gpus 1 --wait-for-nodes", "true");
    alice.until_job(&running, "state", "running");
    let mut inside = alice.spawn(&["exec", &running, "--", "sh", "-c", "echo in; sleep 1000"]);
    inside.until_output("in");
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
    let entries = log.as_array().unwrap().iter().map(|entry| {
        ["who", "outcome", "action", "detail"]
            .map(|key| entry[key].as_str().unwrap_or("-"))
            .join(" | ")
    });
    let lines = entries.collect::<Vec<_>>().join("\n");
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
    let robots_changes = admin.json(&["audit", "--user", "robot", "--changes", "--since", "1h"]);
    assert_eq!(robots_changes.as_array().unwrap().len(), 1);
    let source = robots_changes[0]["from"].as_str().unwrap();
    assert!(source.starts_with("127.") && source.ends_with(&id), "{source}");

    let stored = admin
        .other("grep", &["-rlaF", "-e", &cluster.token("alice"), "../nats", "../coordinator"])
        .finish();
    assert_eq!(stored.code, Some(1), "only hashes are kept");
    assert_eq!(stored.stdout, "", "only hashes are kept");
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
    // These are more requests than one user may have open, and none ever sends its body.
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
    assert_eq!(
        cluster.alice.json(&["jobs", "--all"])[0]["user"],
        "bob",
        "the CLI retries until it is under the limit"
    );
}
