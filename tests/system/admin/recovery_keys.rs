//! Backups are encrypted to keys that an admin has proved to hold.

use std::{fs, os::unix::fs::MetadataExt};

use remuda_harness::{RECOVERY_KEY, Site, assert_has};
use serde_json::json;

use crate::{cluster, sandbox};

#[test]
fn a_stolen_backup_gives_nothing_away() {
    let cluster = cluster(&[]);
    let admin = &cluster.admin;
    cluster.alice.submit("--wait-for-nodes --name private-project", "true");
    admin.back_up("cluster.backup");

    let file = admin.directory.join("cluster.backup");
    let backup = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
    for name in ["nats.key", "secrets.key", "admin.token"] {
        let key = fs::read_to_string(cluster.sandbox.path("coordinator").join(name)).unwrap();
        assert!(!backup.contains(key.trim()), "the backup shows {name}");
    }
    assert!(!backup.contains("private-project") && !backup.contains("alice"));
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn no_backup_is_taken_for_a_key_that_nobody_has_proved_to_hold() {
    let cluster = cluster(&[]);
    let admin = &cluster.admin;
    let older = admin.write("cluster.backup", "an older backup");
    let refusal = admin.call(&["backup", "cluster.backup"]).fails_with(2);
    assert_has!(refusal, "remuda recovery-key create");
    assert_eq!(fs::read_to_string(older).unwrap(), "an older backup");
    assert_has!(admin.call(&["status"]).ok(), "no recovery key is set");
    assert!(!cluster.alice.call(&["status"]).ok().contains("recovery key"));

    let key_file = fs::read_to_string(RECOVERY_KEY).unwrap();
    let public_key = key_file.split_whitespace().find(|word| word.starts_with("age1")).unwrap();
    admin.write("public", public_key);
    assert_has!(admin.call(&["recovery-key", "add", "public"]).fails_with(2), "no private key");
    let token = admin.call(&["user", "add", "eve", "--uid", "42500", "--role", "admin"]).ok();
    let bearer = format!("Bearer {}", token.trim());
    let headers = [("authorization", bearer.as_str())];
    let guess = json!({ "public_key": public_key, "answer": "9999999999999.00" });
    assert_eq!(cluster.request("POST", "/api/v1/recovery-keys", &headers, Some(&guess)).0, 400);
    assert_eq!(cluster.request("GET", "/api/v1/backup", &headers, None).0, 409);
}

#[test]
fn a_recovery_key_is_replaced_and_each_backup_opens_only_with_its_own_keys() {
    let cluster = cluster(&[]);
    let admin = &cluster.admin;
    let check = |file, key| admin.call(&["restore", file, "--dry-run", "--key", key]);
    admin.back_up("first");
    assert!(!admin.call(&["status"]).ok().contains("recovery key"));
    let old = admin.json(&["recovery-key", "list"])[0].take();
    let old_id = old["id"].as_str().unwrap();

    admin.call(&["recovery-key", "create", "new.key"]).ok();
    assert_eq!(admin.directory.join("new.key").metadata().unwrap().mode() & 0o777, 0o600);
    assert_has!(admin.call(&["recovery-key", "create", "new.key"]).fails_with(2), "exists");
    assert_has!(admin.call(&["recovery-key", "check", "new.key"]).fails_with(2), "NOT encrypted");
    admin.call(&["recovery-key", "add", "new.key"]).ok();
    assert_has!(admin.call(&["backup", "second"]).stderr, old_id);
    admin.call(&["recovery-key", "check", RECOVERY_KEY]).ok();
    let checked = admin.json(&["recovery-key", "list"])[0].take();
    assert!(checked["added_at"] == old["added_at"] && checked["proved_at"] != old["proved_at"]);
    admin.call(&["recovery-key", "remove", old_id]).ok();
    admin.call(&["backup", "third"]).ok();

    assert_has!(admin.call(&["restore", "first", "--dry-run"]).fails_with(2), old_id);
    assert_has!(check("first", "new.key").fails_with(2), old_id);
    check("first", RECOVERY_KEY).ok();
    check("second", RECOVERY_KEY).ok();
    check("second", "new.key").ok();
    check("third", "new.key").ok();
    check("third", RECOVERY_KEY).fails_with(2);
}

#[test]
fn a_head_keeps_no_private_half_and_its_doctor_asks_for_a_key() {
    let mut site = Site::new(sandbox(), &["head"]);
    site.init("head", &[]);
    let head = &site.hosts["head"];
    assert_has!(head.root.call(&["doctor"]).stdout, "no recovery key is set");
    for arguments in [["recovery-key", "create", "new.key"], ["recovery-key", "add", RECOVERY_KEY]]
    {
        assert_has!(head.root.call(&arguments).fails_with(2), "must be kept off the heads");
    }
    let key = head.root.call(&["recovery-key", "create", "-"]).ok();
    head.root.call_with_input(&["recovery-key", "add", "-"], &key).ok();
    assert_has!(head.root.call(&["doctor"]).stdout, "a recovery key is set");
    head.root.call(&["backup", "cluster.backup"]).ok();
    head.root.call_with_input(&["restore", "cluster.backup", "--dry-run", "--key", "-"], &key).ok();
    let search = ["-r", "AGE-SECRET-KEY", head.root_directory.to_str().unwrap()];
    head.root.other("grep", &search).finish().fails_with(1);
}

#[test]
fn a_former_admins_key_opens_no_later_backup() {
    let cluster = cluster(&[]);
    let root = &cluster.admin;
    root.back_up("first");
    root.call(&["recovery-key", "create", "eve.key"]).ok();
    let key = root.read("eve.key");
    let removal = ["user", "remove", "eve"];
    let demotion = ["user", "add", "eve", "--role", "operator"];
    for departure in [&removal[..], &demotion] {
        let token = root.call(&["user", "add", "eve", "--uid", "42500", "--role", "admin"]).ok();
        cluster.log_in("eve", &token).call_with_input(&["recovery-key", "add", "-"], &key).ok();
        assert_has!(root.call(departure).stderr, "which eve had added");
        root.call(&["backup", "later"]).ok();
        root.call(&["restore", "later", "--dry-run", "--key", "eve.key"]).fails_with(2);
        root.call(&["restore", "later", "--dry-run", "--key", RECOVERY_KEY]).ok();
    }
}
