//! A head whose disk is full.

use std::{fs, io};

use remuda_harness::{Site, assert_has, until};

use crate::sandbox;

#[test]
fn status_and_jobs_answer_while_the_journal_cannot_be_written_and_it_recovers_by_itself() {
    let mut site = Site::new(sandbox(), &["head"]);
    let disk = site.sandbox.small_disk("head/var/lib/remuda/nats", "32m");
    site.init("head", &["--group", "lab"]);
    let alice = site.user_on("head", "alice");
    let kept = alice.submit("--wait-for-nodes --name kept", "true");

    let filler = disk.join("filler");
    io::copy(&mut io::repeat(1), &mut fs::File::create(&filler).unwrap()).unwrap_err();
    let mut unwritten = alice.script("submit", "--wait-for-nodes", &"x".repeat(100_000));
    unwritten.until_output("no space left on device");
    unwritten.kill();

    let listed = alice.call(&["jobs", "--json"]).ok();
    let listed: Vec<serde_json::Value> = serde_json::from_str(&listed).unwrap();
    assert_eq!(listed.len(), 1, "only what is in the journal shows: {listed:?}");
    assert_eq!(alice.show(&kept)["name"], "kept");
    assert_has!(alice.call(&["status", "--json"]).stdout, "no space left on device");
    assert_has!(alice.call(&["hold", &kept]).fails_with(1), "nothing can be changed now");

    fs::remove_file(filler).unwrap();
    until("the job can be cancelled", || alice.call(&["cancel", &kept]).code == Some(0));
    assert_eq!(alice.show(&kept)["state"], "cancelled");
    assert!(!alice.call(&["status", "--json"]).ok().contains("JetStream"));
}
