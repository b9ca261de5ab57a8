//! Backing a cluster up, wiping its head, and restoring it.

use std::{fs, os::unix::fs::MetadataExt};

use remuda_harness::{Dev, RECOVERY_KEY, Site, assert_has, until};

use crate::{SMALL, cluster, gate, noise, sandbox};

#[test]
fn a_restored_head_has_all_its_state_and_adopts_running_jobs() {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    let token = site.init("head", &["--group", "lab"]);
    site.host("gpu01").set_up(&["join", &token]);
    site.until_ready("head", 1);
    let admin = site.hosts["head"].root.clone();
    let alice = site.user_on("head", "alice");
    let bob = site.user_on("gpu01", "bob");
    bob.call(&["login", &admin.call(&["user", "add", "bob", "--role", "viewer"]).ok()]).ok();
    admin.call(&["policy", "set", "order", "first-come"]).ok();
    alice.call_with_input(&["secret", "set", "KEY"], "hush").ok();
    let input = alice.write("input", noise(1, 3 << 20));
    alice.run(&format!("{SMALL} --upload . --outputs out"), "cp input out; echo copied").ok();
    let attempts = site.hosts["gpu01"].path("var/lib/remuda/agent/attempts");
    until("its log is stored", || fs::read_dir(&attempts).unwrap().next().is_none());
    let running = alice.submit(SMALL, &format!("echo one; {}; echo two", gate("go")));
    alice.until_log(&running, "one");
    let waiting = alice.submit(&format!("{SMALL} --after-ok {running} --secret KEY"), "echo $KEY");
    let begins_later = alice
        .submit(&format!("{SMALL} --after-any {}", alice.submit("--hold", "true")), "sleep 1000");

    let snapshot = || {
        [
            &["jobs", "--all", "--finished"][..],
            &["user", "list"],
            &["token", "list"],
            &["policy", "show"],
            &["node", "list"],
        ]
        .map(|command| admin.json(command))
    };
    let before = snapshot();
    let file = site.sandbox.path("cluster.backup");
    let file = file.to_str().unwrap();
    admin.back_up(file);
    alice.call(&["cancel", "4"]).ok();
    let unknown = alice.submit(&format!("{SMALL} --gpus 1"), "sleep 1000");
    for job in [&begins_later, &unknown] {
        alice.until_job(job, "state", "running");
    }
    let containers = site.sandbox.containers();
    let restore = ["restore", file, "--key", RECOVERY_KEY];
    assert_has!(admin.call(&restore).fails_with(2), "has a cluster already");

    let head = site.host("head");
    head.services.clear();
    for directory in ["etc", "var", "run"] {
        fs::remove_dir_all(head.path(directory)).unwrap();
    }
    let mut damaged = fs::read(file).unwrap();
    damaged[1 << 20] ^= 1;
    for (content, error) in [
        (&damaged[..], "its checksum is wrong"),
        (&damaged[..1 << 19], "cut short"),
        (b"PK", "no backup of remuda's"),
    ] {
        let file = admin.write("damaged", content);
        assert_has!(admin.call(&["restore", file.to_str().unwrap()]).fails_with(2), error);
        assert_eq!(head.files(), ".\n");
    }
    head.root
        .other(
            "sh",
            &["-c", "umask 077; \"$0\" init --port 7999", head.root.binary.to_str().unwrap()],
        )
        .finish()
        .ok();
    assert_eq!(head.path("etc/remuda").metadata().unwrap().mode() & 0o777, 0o755);
    fs::remove_dir_all(head.path("var/lib/remuda")).unwrap();
    head.set_up(&restore);
    head.until_serving();
    admin.until_node("warnings", &format!("job {begins_later} began"));
    admin.call(&["review", "--confirm", "--release-jobs"]).ok();
    let mut after = snapshot();
    // Job 5 differs, because it has started since and so stays held.
    after[0][4].clone_from(&before[0][4]);
    assert_eq!(after, before);
    assert_has!(admin.call(&["status"]).ok(), "no recovery key is set");
    assert_eq!(bob.json(&["status"])["role"], "viewer");
    assert_eq!(alice.call(&["logs", "1"]).ok(), "copied\n");
    alice.call(&["fetch", "1", "back"]).ok();
    assert!(fs::read(alice.directory.join("back/out")).unwrap() == fs::read(input).unwrap());
    for words in ["alice is user", "restore a backup"] {
        assert_has!(admin.call(&["audit"]).ok(), words);
    }

    alice.until_gpu(0, "reason", &format!("in use by job {unknown}, which began after the backup"));
    assert_eq!(site.sandbox.containers(), containers);
    alice.write("go", "");
    assert_eq!(alice.call(&["logs", "-f", &running]).ok(), "one\ntwo\n");
    assert_eq!(alice.call(&["logs", "-f", &waiting]).ok(), "hush\n");
    assert_eq!(alice.show(&running)["tasks"][0]["attempt"], 1);
    let next = alice.submit(&format!("{SMALL} --gpus 1"), "true");
    assert!(next.parse::<u64>().unwrap() > 1000 && alice.show(&next)["state"] == "pending");
    assert_has!(admin.call(&["release", &begins_later]).fails_with(2), "still runs on gpu01");
    admin.call(&["cancel", &unknown]).ok();
    alice.call(&["wait", &next]).ok();
}

#[test]
fn a_backup_waits_out_a_short_outage_of_nats() {
    let mut cluster = cluster(&[]);
    cluster.admin.add_recovery_key();
    cluster.nats.kill();
    let mut backup = cluster.admin.spawn(&["backup", "cluster.backup"]);
    backup.until_output("the cluster is not ready; trying again for up to 1m");
    cluster.start_nats();
    backup.finish().ok();
    let check = ["restore", "cluster.backup", "--dry-run", "--key", RECOVERY_KEY];
    assert_has!(cluster.admin.call(&check).stderr, "is whole");
}

#[test]
fn a_dev_cluster_is_restored_into_its_directory() {
    let sandbox = sandbox();
    let mut dev = Dev::start(&sandbox, &["--fake-gpus", "1"]);
    dev.cli.run("", "true").ok();
    dev.cli.back_up("dev.backup");
    let mut ids = std::collections::BTreeSet::new();
    for round in ["first", "second"] {
        dev.process.kill();
        fs::rename(sandbox.path("shared/dev"), sandbox.path(round)).unwrap();
        dev.cli.call(&["restore", "dev.backup", "--dir", "dev", "--key", RECOVERY_KEY]).ok();
        dev = Dev::start(&sandbox, &["--fake-gpus", "1"]);
        assert_eq!(dev.cli.show("1")["state"], "succeeded");
        dev.cli.call(&["review", "--confirm"]).ok();
        assert!(
            ids.insert(dev.cli.run("--gpus 1", "echo $REMUDA_JOB_ID").ok()),
            "an id is given twice"
        );
    }
}
