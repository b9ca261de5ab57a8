//! A backup has jobs that have run since, and access that has been taken away since. After a restore,
//! neither may take effect before an admin has reviewed it.

use std::{fs, time::SystemTime};

use remuda_common::base::{time::Timestamp, units::Seconds};
use remuda_harness::{RECOVERY_KEY, Site, assert_has, until};

use crate::{SMALL, admin::install::with_clock, sandbox};

/// A head and one node with one GPU. alice is a user.
fn site() -> Site {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    let token = site.init("head", &["--group", "lab"]);
    site.host("gpu01").set_up(&["join", &token]);
    site.until_ready("head", 1);
    site
}

fn back_up(site: &Site) {
    site.hosts["head"].root.back_up("cluster.backup");
}

fn lose_the_head_and_restore(site: &mut Site) {
    let head = site.host("head");
    head.services.clear();
    for directory in ["etc", "var", "run"] {
        fs::remove_dir_all(head.path(directory)).unwrap();
    }
    head.set_up(&["restore", "cluster.backup", "--key", RECOVERY_KEY]);
    head.until_serving();
}

#[test]
fn a_job_that_has_run_since_the_backup_does_not_run_again() {
    let mut site = site();
    let root = site.hosts["head"].root.clone();
    let alice = site.user_on("head", "alice");
    let one_gpu = format!("{SMALL} --gpus 1");
    let blocker = alice.submit(&one_gpu, "sleep 1000");
    alice.until_job(&blocker, "state", "running");
    let finishes = alice.submit(&one_gpu, "echo ran >> runs");
    let never_ran = alice.submit(&one_gpu, "echo late");
    back_up(&site);
    alice.call(&["hold", &never_ran]).ok();
    alice.call(&["cancel", "--kill", &blocker]).ok();
    alice.call(&["wait", &finishes]).ok();
    until("only the machines' own containers are left", || site.sandbox.containers().len() == 2);

    lose_the_head_and_restore(&mut site);
    root.until_job(&blocker, "state", "pending");
    // The queue is in order, so a later job has run only once every earlier one that can start has.
    let later = root.submit(&format!("{one_gpu} --user alice"), "true");
    let confirmed = root.call(&["review", "--confirm"]);
    root.call(&["wait", &later]).ok();
    assert_eq!(alice.read("runs"), "ran\n");
    assert_has!(confirmed.stderr, "held for their users to release or cancel: 2 jobs");
    assert_has!(confirmed.stderr, "held for an operator, as they may have finished: 1 job");

    assert_has!(alice.show(&blocker)["reason"], "ran on after the backup and may have finished");
    assert_has!(alice.show(&finishes)["reason"], "it may have run after the backup");
    alice.call(&["release", &never_ran]).ok();
    assert_eq!(alice.call(&["logs", "-f", &never_ran]).ok(), "late\n");
    assert_has!(alice.call(&["release", &blocker]).fails_with(2), "only an operator");
    assert_has!(root.call(&["review"]).fails_with(2), "no restore or repair is waiting");
}

#[test]
fn restored_admins_tokens_and_nodes_can_do_nothing_until_they_are_confirmed() {
    let mut site = site();
    let root = site.hosts["head"].root.clone();
    let alice = site.user_on("head", "alice");
    alice.call(&["status"]).ok();
    let bob = site.user_on("gpu01", "bob");
    bob.call(&["login", &root.call(&["user", "add", "bob", "--role", "admin"]).ok()]).ok();
    let leaked = root.json(&["token", "create", "--login-host"]);
    let leaked_id = leaked["id"].as_str().unwrap();
    back_up(&site);
    root.call(&["user", "remove", "bob"]).ok();
    root.call(&["token", "revoke", leaked_id]).ok();

    lose_the_head_and_restore(&mut site);
    let add_an_admin = ["user", "add", "mallory", "--uid", "42999", "--role", "admin"];
    assert_has!(bob.call(&add_an_admin).fails_with(2), "access is suspended");
    assert_has!(bob.call(&["review", "--confirm"]).fails_with(2), "access is suspended");
    assert_has!(bob.call(&["audit"]).fails_with(1), "access is suspended");
    assert_has!(alice.script("submit", "", "true").finish().fails_with(2), "access is suspended");
    let join = site.hosts["gpu01"].root.call(&["join", leaked["token"].as_str().unwrap()]);
    assert_has!(join.fails_with(2), "access is suspended");

    // The node is back, and gets no work.
    site.until_ready("head", 1);
    let job = root.submit(&format!("{SMALL} --user alice"), "true");
    root.until_job(&job, "reason", "`remuda review`");
    assert_has!(root.call(&["status"]).ok(), "`remuda review`");

    // The suspension outlives a restart, and spares the tokens that root makes during the review.
    site.host("head").start("coordinator");
    site.hosts["head"].until_serving();
    let review = root.call(&["review"]).ok();
    for restored in ["bob", leaked_id, "gpu01", "@lab"] {
        assert_has!(review, restored);
    }
    let remote_alice = site.user_on("gpu01", "alice");
    remote_alice.call(&["login", &root.call(&["token", "create", "--user", "alice"]).ok()]).ok();
    assert_eq!(remote_alice.show(&job)["state"], "pending");

    root.call(&["user", "remove", "bob"]).ok();
    root.call(&["review", "--confirm"]).ok();
    alice.call(&["wait", &job]).ok();
    assert_has!(bob.call(&add_an_admin).fails_with(2), "revoked");
    assert_has!(root.call(&["audit"]).ok(), "confirm a restore");
}

#[test]
fn an_old_backup_is_restored_with_none_of_its_nodes_left() {
    let mut site = site();
    site.host("head").set_limits("coordinator", "suspect_after = '3s'\nlost_after = '6s'");
    site.hosts["head"].until_serving();
    back_up(&site);
    site.host("gpu01").kill("agent");
    let date = site.sandbox.write("head.date", "+3d");
    let head = site.host("head");
    head.root = with_clock(&head.root, &date);

    lose_the_head_and_restore(&mut site);
    let root = site.hosts["head"].root.clone();
    root.until_node("state", "suspect");
    let expiry = root.json(&["token", "create"])["expires_at"].take();
    let in_three_days = Timestamp::from(SystemTime::now()) + Seconds::days(3);
    assert!(serde_json::from_value::<Timestamp>(expiry).unwrap() > in_three_days);
}
