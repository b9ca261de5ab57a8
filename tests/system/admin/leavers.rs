//! People who leave lose their access, and nobody loses it by accident.

use std::fs;

use remuda_common::base::{time::Timestamp, units::Seconds};
use remuda_harness::{BOB_ID, Cli, Cluster, Setup, Site, USER_ID, assert_has, eventually, until};
use serde_json::{Value, json};

use crate::{SMALL, cluster, cluster_with, sandbox};

/// A head that admits the group `lab`, which alice is in. Returns the site and a join token.
fn head_for_lab(hosts: &[&'static str]) -> (Site, String) {
    let mut site = Site::new(sandbox(), hosts);
    let token = site.init("head", &["--group", "lab"]);
    (site, token)
}

/// Rewrites the site's `passwd` or `group` in place, since the head has that very file mounted.
fn edit(site: &Site, file: &str, change: impl FnOnce(String) -> String) {
    let path = site.sandbox.path(file);
    fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
}

fn without(text: String, user: &str) -> String {
    text.split_inclusive('\n').filter(|line| !line.starts_with(&format!("{user}:"))).collect()
}

/// A CLI on the head that is logged in with a token, and so does not depend on its own uid.
fn with_token(site: &Site, name: &str, token: &str) -> Cli {
    let file = site.sandbox.path(&format!("{name}-login.toml"));
    let cli = site.hosts["head"].root.with_env("REMUDA_CONFIG", file);
    cli.call(&["login", token]).ok();
    cli
}

#[track_caller]
fn until_refused(cli: &Cli, words: &str) {
    until(&format!("it is refused with {words:?}"), || cli.call(&["jobs"]).stderr.contains(words));
}

fn time(value: &Value) -> Timestamp {
    value.as_str().expect("a time").parse().unwrap()
}

#[test]
fn a_token_stops_working_when_its_user_is_deleted() {
    let (site, _) = head_for_lab(&["head"]);
    let admin = &site.hosts["head"].root;
    let add = |arguments: &[&str]| {
        with_token(&site, arguments[0], &admin.call(&[&["user", "add"], arguments].concat()).ok())
    };
    let bob = add(&["bob"]);
    let unlisted = add(&["carol", "--uid", "43000"]);
    let job = bob.submit("--wait-for-nodes", "true");

    edit(&site, "passwd", |text| without(text, "bob"));
    until_refused(&bob, "the head's name service no longer has bob");
    edit(&site, "passwd", |text| text + &format!("dave:x:{BOB_ID}:{BOB_ID}::/:/bin/sh\n"));
    until_refused(&bob, "now belongs to someone else");
    admin.until_job(&job, "reason", "bob has lost access");
    assert_has!(admin.call(&["release", &job]).fails_with(2), "while bob has no access");
    until("the list shows it", || admin.call(&["user", "list"]).ok().contains("none (replaced)"));

    // `useradd` gives the name and the uid to somebody else.
    let newcomer = format!("bob:x:{BOB_ID}:{BOB_ID}:Another Bob:/:/bin/sh\n");
    edit(&site, "passwd", |text| without(text, "dave") + &newcomer);
    assert_has!(bob.call(&["jobs"]).fails_with(2), "now belongs to someone else");
    assert_has!(
        admin.call(&["user", "add", "bob"]).fails_with(2),
        "`remuda user remove bob` first"
    );
    assert_has!(admin.call(&["audit", "--user", "remuda"]).ok(), "take access from an account");
    unlisted.call(&["jobs"]).ok();
}

#[test]
fn leaving_the_group_ends_sessions_and_holds_jobs_until_the_user_is_back() {
    let (mut site, token) = head_for_lab(&["head", "gpu01"]);
    site.host("gpu01").set_up(&["join", &token]);
    site.until_ready("head", 1);
    let admin = &site.hosts["head"].root;
    let alice = site.user_on("head", "alice");
    let one_gpu = format!("{SMALL} --gpus 1");
    let running = alice.submit(&one_gpu, "echo started; sleep 1000");
    let waiting = alice.submit(&one_gpu, "echo it ran");
    let mut log = alice.spawn(&["logs", "-f", &running]);
    log.until_output("started");
    alice.until_job(&running, "state", "running");
    let mut shell = alice.spawn(&["exec", &running, "--", "sh", "-c", "echo in; sleep 1000"]);
    shell.until_output("in");

    edit(&site, "group", |text| text.replace("4200:alice", "4200:"));
    until("her session has ended", || shell.has_ended());
    assert_has!(log.finish().stderr, "alice is no longer in a group that gives access");
    assert_eq!(admin.show(&running)["state"], "running");
    admin.call(&["cancel", &running]).ok();
    admin.until_job(&running, "state", "cancelled");
    let held = admin.show(&waiting);
    assert_eq!(held["waiting"]["restraint"], json!({ "kind": "no_access", "user": "alice" }));

    edit(&site, "group", |text| text.replace("4200:", "4200:alice"));
    admin.until_job(&waiting, "state", "succeeded");
    assert_eq!(alice.call(&["logs", &waiting]).ok(), "it ran\n");
}

#[test]
fn an_outage_of_the_name_service_takes_nothing_away() {
    let (site, _) = head_for_lab(&["head"]);
    let admin = &site.hosts["head"].root;
    let token = site.user_on("head", "alice").call(&["token", "create", "--user"]).ok();
    let alice = with_token(&site, "alice", &token);
    admin.call(&["user", "add", "bob"]).ok();
    alice.call_with_input(&["secret", "set", "KEY"], "value").ok();
    let job = alice.submit("--wait-for-nodes", "true");

    let everyone = fs::read_to_string(site.sandbox.path("passwd")).unwrap();
    edit(&site, "passwd", |text| without(without(text, "alice"), "bob"));
    until("the outage is reported", || {
        admin.json(&["status"])["problems"].to_string().contains("has lost 2 of 2 users")
    });
    assert_eq!(admin.show(&job)["held_by"], Value::Null);

    edit(&site, "passwd", |_| everyone);
    assert_has!(alice.call(&["secret", "list"]).ok(), "KEY");
    assert_eq!(admin.json(&["audit", "--user", "remuda"]), json!([]));
}

#[test]
fn a_policy_that_says_nothing_about_access_leaves_it_alone() {
    let (site, _) = head_for_lab(&["head"]);
    let admin = &site.hosts["head"].root;
    let alice = site.user_on("head", "alice");
    let job = alice.submit("--wait-for-nodes", "true");
    let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/policies");
    for file in fs::read_dir(shipped).unwrap() {
        admin.call(&["policy", "apply", file.unwrap().path().to_str().unwrap()]).ok();
        assert_eq!(alice.json(&["status"])["role"], "user");
    }

    let apply = |text: &str| admin.call_with_input(&["policy", "apply", "-"], text).stderr;
    assert_has!(apply("access.viewers = ['@root']"), "leaves out access.users, which stays");
    alice.call(&["jobs"]).ok();
    assert_has!(
        apply("access.users = []"),
        "takes access from 1 user, and holds their jobs: alice"
    );
    alice.call(&["jobs"]).fails_with(2);
    admin.until_job(&job, "reason", "alice has lost access");
}

/// Removes alice, and adds a user of that name with these flags.
fn add_alice_again(cluster: &Cluster, flags: &[&str]) -> Cli {
    cluster.admin.call(&["user", "remove", "alice"]).ok();
    let token = cluster.admin.call(&[&["user", "add", "alice"], flags].concat()).ok();
    cluster.log_in("new-alice", &token)
}

#[test]
fn a_reused_name_inherits_nothing() {
    let cluster = cluster(&[0]);
    let old = &cluster.alice;
    old.call_with_input(&["secret", "set", "KEY"], "value").ok();
    old.call_with_input(&["secret", "login", "ghcr.io", "--username", "al"], "word").ok();
    old.on_laptop(&cluster.sandbox).run("--env A=hush --outputs out", "echo hush | tee out").ok();
    let waiting = old.submit("--hold", "true");

    let new = add_alice_again(&cluster, &["--uid", "42999"]);
    assert_eq!(new.json(&["secret", "list"]), json!([]));
    assert_eq!(new.json(&["jobs", "--finished"]), json!([]));
    assert_eq!(new.json(&["files"])["jobs"], json!([]));
    assert_eq!(new.show("1")["spec"], Value::Null);
    for command in ["logs", "fetch", "retry", "trace"] {
        assert_has!(new.call(&[command, "1"]).fails_with(2), "an earlier user named alice");
    }
    assert_has!(new.run("--input job:1", "true").fails_with(2), "an earlier user named alice");
    // A job that claims to be a retry would get the earlier job's checkpoint.
    let token = format!("Bearer {}", new.call(&["token", "create", "--user"]).ok().trim());
    let job = json!({ "name": "n", "retry_of": 1, "roles": [{ "command": ["true"] }] });
    let retry = json!({ "job": job });
    let (_, refusal) = cluster.rest("/api/v1/jobs", &[("authorization", &token)], Some(&retry));
    assert_has!(refusal, "an earlier user named alice");
    cluster.admin.call(&["retry", "1"]).fails_with(2);
    cluster.admin.call(&["release", &waiting]).fails_with(2);
    assert_eq!(cluster.admin.call(&["logs", "1"]).ok(), "hush\n");
    assert_eq!(new.run("", "id -u").ok(), "42999\n");
}

#[test]
fn a_user_who_returns_keeps_what_they_had() {
    let cluster = cluster(&[]);
    cluster.alice.call_with_input(&["secret", "set", "KEY"], "value").ok();
    let job = cluster.alice.submit("--wait-for-nodes", "true");
    let other_uid = ["user", "add", "alice", "--uid", "42999"];
    assert_has!(cluster.admin.call(&other_uid).fails_with(2), "may be someone else");

    let alice = add_alice_again(&cluster, &["--uid", &USER_ID.to_string(), "--same-person"]);
    assert_has!(alice.call(&["secret", "list"]).ok(), "KEY");
    cluster.admin.call(&["release", &job]).ok();
    assert_eq!(alice.json(&["jobs"])[0]["held_by"], Value::Null);
}

#[test]
fn the_tokens_that_an_admin_has_made_end_with_their_role() {
    let cluster = cluster(&[]);
    let root = &cluster.admin;
    let add_admin = |name: &str, uid: &str| {
        let add = ["user", "add", name, "--uid", uid, "--role", "admin"];
        cluster.log_in(name, &root.call(&add).ok())
    };
    let staying = add_admin("staying", "43000");
    let removal = ["user", "remove", "leaving"];
    let demotion = ["user", "add", "leaving", "--role", "operator"];
    for departure in [&removal[..], &demotion] {
        let leaving = add_admin("leaving", "43001");
        let token_from = |cli: &Cli, name: &str, user: &str| {
            cluster.log_in(name, &cli.call(&["token", "create", "--user", user]).ok())
        };
        let made = token_from(&leaving, "made", "staying");
        let made_with_it = token_from(&made, "child", "staying");
        let for_a_user = token_from(&made_with_it, "grandchild", "alice");
        leaving.call(&["token", "create", "--monitor"]).ok();
        made.call(&["token", "create"]).ok();

        root.call(departure).ok();
        for cli in [made, made_with_it, for_a_user] {
            assert_has!(cli.call(&["jobs"]).fails_with(2), "the token has been revoked");
        }
        let tokens = staying.json(&["token", "list"]);
        assert!(tokens.as_array().unwrap().iter().all(|token| token["kind"] == "user"), "{tokens}");
        cluster.alice.call(&["jobs"]).ok();
    }
}

#[test]
fn an_admin_who_is_demoted_during_an_outage_loses_their_recovery_key_after_it() {
    let (site, _) = head_for_lab(&["head"]);
    let root = &site.hosts["head"].root;
    edit(&site, "group", |text| text + "it:x:4300:alice\n");
    root.call(&["policy", "set", "access.admins", "@it"]).ok();
    let alice = site.user_on("head", "alice");
    let key = alice.call(&["recovery-key", "create", "-"]).ok();
    alice.call_with_input(&["recovery-key", "add", "-"], &key).ok();
    let has_her_key = || root.call(&["recovery-key", "list"]).stdout.contains("alice");

    edit(&site, "group", |text| without(text, "it"));
    until("she is demoted", || root.call(&["audit"]).ok().contains("alice has access, as user"));
    assert!(has_her_key());
    edit(&site, "group", |text| text + "it:x:4300:\n");
    until("her key has gone", || !has_her_key());
}

#[test]
fn a_persons_token_expires_and_a_service_accounts_does_not() {
    let cluster = cluster(&[]);
    let token = &cluster.alice.json(&["token", "list"])[0];
    let created_at = time(&token["created_at"]);
    assert_eq!(token["expires_at"], json!(created_at + Seconds::days(90)));
    assert_eq!(token["renewable_until"], json!(created_at + Seconds::days(365)));
    let too_long = ["token", "create", "--user", "alice", "--ttl", "400d"];
    assert_has!(cluster.admin.call(&too_long).fails_with(2), "a person's token lives from 1s to");

    let token = cluster.admin.call(&["user", "add", "ci", "--service", "--uid", "43000"]).ok();
    let service = cluster.log_in("ci", &token);
    assert_eq!(service.json(&["token", "list"])[0]["expires_at"], Value::Null);
}

#[test]
fn a_token_warns_before_it_expires_and_is_renewed_in_place() {
    let coordinator_limits = "token_life = '40s'";
    let cluster = cluster_with(Setup { coordinator_limits, ..Setup::default() });
    let alice = &cluster.alice;
    let first_expiry = time(&alice.json(&["token", "list"])[0]["expires_at"]);
    let warning = eventually("she is warned", || {
        Some(alice.call(&["jobs"]).stderr).filter(|stderr| stderr.contains("your token expires"))
    });
    assert_has!(warning, "`remuda token renew` extends it");
    let renewed = alice.json(&["token", "renew"]);
    assert!(time(&renewed["expires_at"]) >= first_expiry + Seconds(30), "{renewed}");
    assert!(!alice.call(&["jobs"]).stderr.contains("your token"));
}
