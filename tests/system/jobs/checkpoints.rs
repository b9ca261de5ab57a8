//! Checkpoints that the store carries: when they are saved, and which saves count.

use remuda_harness::{Cli, Cluster, Setup, assert_has, docker, until};

use crate::{SMALL, cluster, cluster_with, gate};

fn cluster_with_short_timeouts(gpus: &[u32]) -> Cluster {
    cluster_with(Setup {
        coordinator_limits: "suspect_after = '4s'\nlost_after = '6s'",
        ..Setup::with_gpus(gpus)
    })
}

fn until_checkpoint_is_saved(user: &Cli) {
    until("the running job's checkpoint is in the store", || {
        user.json(&["files"])["jobs"][0]["checkpoints_bytes"].as_u64() > Some(0)
    });
}

/// Takes away the node of a job's first task, which never comes back.
fn lose_first_node(cluster: &mut Cluster, job: &str) {
    let node = cluster.alice.show(job)["tasks"][0]["node"].as_str().unwrap().to_owned();
    cluster.kill_agent(&node);
    for container in cluster.sandbox.containers() {
        let format = r#"{{index .Config.Labels "remuda.node"}}"#;
        if docker(&["inspect", "--format", format, &container]).trim() == node {
            docker(&["kill", &container]);
        }
    }
}

#[test]
fn a_job_whose_node_is_lost_for_good_resumes_from_its_last_complete_checkpoint() {
    let mut cluster = cluster_with_short_timeouts(&[0, 0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let go = gate(cluster.shared("go").to_str().unwrap());
    let script = format!(
        "[ $REMUDA_ATTEMPT = 1 ] || exec cat ck/state
         exec 4> ck/train.log; echo step 5 > ck/state; {go}
         exec 3> ck/state; printf ste >&3; echo writing; sleep 600"
    );
    let job = alice.submit(&format!("{SMALL} --checkpoint ck"), &script);
    until_checkpoint_is_saved(&alice);
    cluster.open_gate("go");
    alice.until_log(&job, "writing");
    // This is longer than a checkpoint must rest, and than the pause between two saves.
    std::thread::sleep(std::time::Duration::from_secs(24));

    lose_first_node(&mut cluster, &job);
    alice.call(&["wait", &job]).ok();
    assert_has!(alice.call(&["logs", &job]).stdout, "step 5\n");
}

#[test]
fn a_gang_resumes_from_a_checkpoint_at_which_all_its_tasks_were_at_one_step() {
    let mut cluster = cluster_with_short_timeouts(&[1, 1, 1]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let go = gate(cluster.shared("go").to_str().unwrap());
    // The second task writes its part of step 2 when it is stopped, and the first never does.
    let script = format!(
        "[ $REMUDA_ATTEMPT = 1 ] || exec echo resumed $(cat ck/*)
         trap 'echo 2 > ck/$NODE_RANK; exit 0' TERM; echo 1 > ck/$NODE_RANK; {go}"
    );
    let job = alice.submit(&format!("{SMALL} --nodes 2 --gpus 1 --checkpoint ck"), &script);
    until_checkpoint_is_saved(&alice);
    lose_first_node(&mut cluster, &job);
    alice.call(&["wait", &job]).ok();
    let log = alice.call(&["logs", &job]).stdout;
    assert_eq!(log.matches("resumed 1 1\n").count(), 2, "{log}");
}

#[test]
fn a_checkpoint_that_is_rewritten_every_second_is_saved_and_older_saves_take_no_room() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = "while :; do head -c 100000 /dev/urandom > new; mv new ck/state; sleep 1; done";
    let job = alice.submit("--checkpoint ck", script);
    until_checkpoint_is_saved(&alice);
    let fetch = |directory: &str| {
        alice.call(&["fetch", &job, directory, "--checkpoint"]).ok();
        std::fs::read(alice.directory.join(directory).join("ck/state")).unwrap()
    };
    let first = fetch("first");
    assert_eq!(first.len(), 100_000);
    let mut tries = 0;
    until("a later checkpoint is saved", || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        tries += 1;
        fetch(&format!("later-{tries}")) != first
    });
    until("only one is left", || alice.json(&["files"])["used_bytes"].as_u64() < Some(150_000));
}

#[test]
fn a_kill_or_a_failure_in_the_middle_of_a_write_does_not_replace_a_good_checkpoint() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = "case $REMUDA_ATTEMPT in
        1) echo whole > ck/a; echo whole > ck/b; exit 1;;
        2) printf ha > ck/a; kill -KILL $$;;
        3) printf ha > ck/a; echo later > ck/b; exit 1;;
        *) cat ck/a ck/b;;
        esac";
    let outcome = alice.run("--checkpoint ck --retries 3 --retry-delay 0s", script);
    assert_eq!(outcome.stdout, "whole\nwhole\n");
    assert_has!(outcome.stderr, "may have been writing its checkpoint");

    // A stop signal kills this one while it has the file open.
    let script =
        "[ -e ck/a ] && exec cat ck/a; exec 3> ck/a; echo half >&3; echo writing; sleep 600";
    let job = alice.submit("--checkpoint ck", script);
    alice.until_log(&job, "writing");
    alice.call(&["cancel", &job]).ok();
    alice.call(&["wait", &job]);
    let again = alice.call(&["retry", &job]).ok();
    alice.until_log(again.trim(), "writing");
}

#[test]
fn after_a_failure_a_renamed_checkpoint_counts_and_a_copy_that_was_cut_short_does_not() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = r#"case $REMUDA_ATTEMPT in
        1) perl -e 'open F, ">ck/t"; print F "1" x 9000; close F; rename "ck/t", "ck/model"';;
        2) cat ck/model ck/model > new; mv new ck/model;;
        3) mkdir ck.new; cat ck/model ck/model > ck.new/model; mv ck ck.old; mv ck.new ck;;
        4) mkdir new; cp ck/model new; sleep 0.1; ulimit -f 9; trap '' XFSZ; cp -a new ck/later;;
        5) echo more > ck/t; mv ck/t ck/model; head -c 5000 /dev/zero >> ck/model;;
        *) ls ck; wc -c < ck/model; exit 0;;
        esac; exit 1"#;
    let outcome = alice.run("--checkpoint ck --retries 5 --retry-delay 0s", script);
    assert_eq!(outcome.stdout, "model\n36000\n");
}

#[test]
fn an_earlier_rename_of_its_directory_does_not_vouch_for_a_file_that_is_written_later() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = "case $REMUDA_ATTEMPT in
        1) mkdir t; seq 9000 > t/model; mv t ck/latest;;
        2) mkdir t; seq 9000 > t/model; mv t ck/next; sleep 2
           touch ck/next/lock; seq 3000 > ck/next/model; rm ck/next/lock;;
        *) ls ck; exit 0;;
        esac; exit 1";
    let outcome = alice.run("--checkpoint ck --retries 2 --retry-delay 0s", script);
    assert_eq!(outcome.stdout, "latest\n");
}

#[test]
fn many_writes_do_not_hide_the_renames_that_came_before_them() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = r#"case $REMUDA_ATTEMPT in
        1) seq 9000 > ck/t; mv ck/t ck/model
           perl -e 'open A, ">ck/a.log"; open B, ">ck/b.log";
               for (1..50000) { syswrite A, "a"; syswrite B, "b" }';;
        *) wc -l < ck/model; exit 0;;
        esac; exit 1"#;
    let outcome = alice.run("--checkpoint ck --retries 1 --retry-delay 0s", script);
    assert_eq!(outcome.stdout, "9000\n");
}

#[test]
fn a_checkpoint_that_may_be_half_written_can_be_fetched_beside_the_last_complete_one() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = "case $REMUDA_ATTEMPT in
        1) echo first > ck/model;;
        2) mkdir ck/more; seq 9000 > ck/more/model; echo second > ck/model; echo 1 > metrics;;
        esac; exit 1";
    let outcome = alice.run("--checkpoint ck --retries 1 --retry-delay 0s", script);
    assert_has!(outcome.stderr, "`remuda fetch 1` brings it as ck.unverified-1-0-2");
    alice.call(&["fetch", "1", "all"]).ok();
    assert_eq!(alice.read("all/ck/model"), "first\n");
    assert_eq!(alice.read("all/ck.unverified-1-0-2/model"), "second\n");
    assert_eq!(alice.read("all/ck.unverified-1-0-2/more/model").lines().count(), 9000);
    assert_eq!(alice.read("all/metrics"), "1\n");
}

#[test]
fn the_last_checkpoint_of_a_success_can_be_fetched() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let outcome = alice.run("--checkpoint ck", "echo final > ck/state");
    alice.call(&["fetch", "1", "all"]).ok();
    assert_eq!(alice.read("all/ck/state"), "final\n");
    assert_has!(outcome.stderr, "`remuda fetch 1` brings its last checkpoint");

    alice.run("--checkpoint ck --outputs model", "echo final > ck/state; touch model").ok();
    assert_has!(alice.call(&["show", "2"]).ok(), "`remuda fetch 2 --checkpoint`");
    assert_has!(alice.call(&["fetch", "2", "outputs"]).stderr, "fetched 1 file");
    alice.call(&["fetch", "2", "last", "--checkpoint"]).ok();
    assert_eq!(alice.read("last/ck/state"), "final\n");

    // Running a success again starts from the beginning.
    alice.run("--checkpoint ck", "ls ck; touch ck/done").ok();
    alice.call(&["retry", "3"]).ok();
    assert_eq!(alice.call(&["attach", "4"]).ok(), "");
}
