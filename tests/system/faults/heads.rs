//! Three heads, any one of which may fail.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use nix::sys::signal::Signal;
use remuda_harness::{HEADS, Sandbox, ThreeHeads, assert_has, faults, until};

use crate::{gate, noise, sandbox};

/// Makes two tests of each function, one on the machine's `nats-server` and one on a later release,
/// because the two elect leaders by different rules.
macro_rules! on_both_servers {
    ($($test:ident),* $(,)?) => {
        mod installed_nats {
            $(#[test]
            fn $test() {
                super::$test(crate::sandbox());
            })*
        }

        mod newer_nats {
            $(#[test]
            fn $test() {
                super::$test(crate::sandbox().with_newer_nats());
            })*
        }
    };
}

on_both_servers!(
    a_running_cluster_grows_to_three_heads_outlives_the_first_and_replaces_it,
    a_paused_leader_that_wakes_changes_nothing_and_jobs_survive_losing_every_head,
    a_standby_that_was_paused_while_its_server_restarted_catches_up_and_takes_over,
    a_damaged_replica_of_the_journal_is_passed_over_for_an_intact_one,
    a_few_faults_under_load_break_no_guarantee,
    a_server_that_never_joins_raft_is_restarted_and_a_head_that_nats_has_forgotten_is_replaced,
    a_failed_migration_keeps_the_old_store_and_a_backup_survives_an_election,
);

fn open_gate(cluster: &ThreeHeads, name: &str) {
    fs::write(cluster.shared(name), "").unwrap();
}

fn until_status(cluster: &ThreeHeads, words: &str) {
    until(words, || cluster.admin.call(&["status"]).stdout.contains(words));
}

/// Waits until a service on a head has logged these words.
fn until_logged(cluster: &mut ThreeHeads, head: &str, service: &str, words: &str) {
    cluster.site.host(head).services.get_mut(service).unwrap().until_output(words);
}

/// The head whose nats-server was the last to log that it leads this stream.
fn stream_leader(cluster: &ThreeHeads, stream: &str) -> &'static str {
    let elected_at = |head: &&str| {
        let log = cluster.site.hosts[*head].services["nats"].stderr();
        let line = log
            .lines()
            .rfind(|line| line.contains("new stream leader") && line.contains(stream))?;
        // The time follows the process id.
        Some(line.split_once("] ")?.1.to_owned())
    };
    HEADS.into_iter().max_by_key(elected_at).unwrap()
}

fn a_running_cluster_grows_to_three_heads_outlives_the_first_and_replaces_it(sandbox: Sandbox) {
    let mut cluster = ThreeHeads::with_one(sandbox, &["gpu1"], &["head4"], "");
    let alice = cluster.alice.clone();
    let admin = cluster.admin.clone();
    alice.call_with_input(&["secret", "set", "KEY"], "hush").ok();
    let input = alice.write("input", noise(1, 2 << 20));
    alice.run("--cpus 0.1 --upload . --outputs out", "cp input out; echo copied").ok();
    let [grown, failed] =
        ["grown", "failed"].map(|name| gate(cluster.shared(name).to_str().unwrap()));
    let mut attached = alice.script(
        "run",
        "--cpus 0.1 --gpus 1 --outputs late",
        &format!("echo one; {grown}; echo two; {failed}; echo three | tee late"),
    );
    attached.until_output("one");
    let waiting = alice.submit(&cluster.flags("--gpus 1 --secret KEY"), "echo $KEY");

    let node_token = admin.call(&["token", "create"]).ok();
    let head_token = admin.call(&["token", "create", "--head"]).ok();
    let second = cluster.site.host("head2");
    assert_has!(
        second.root.call(&["join", "--head", &node_token]).fails_with(2),
        "token create --head"
    );
    assert_has!(second.root.call(&["join", &head_token]).fails_with(2), "add `--head`");
    assert_eq!(second.files(), ".\n");
    assert_has!(
        second.root.call(&["join", "--head", &head_token, "--name", "head1"]).fails_with(2),
        "has a head head1"
    );
    for _ in 0..2 {
        second.set_up(&["join", "--head", &head_token]);
    }
    second.until_serving();
    until_status(&cluster, "two heads do not outlast a failure");
    assert_eq!(cluster.site.user_on("head2", "alice").json(&["jobs"]).as_array().unwrap().len(), 2);

    // The first head keeps serving while the migration cannot work, and resumes the migration
    // after a crash.
    let third = cluster.site.hosts["head3"].address.clone();
    cluster.site.hosts["head2"].cut_off_from(&[third]);
    cluster.join("head3");
    until_status(&cluster, "have not found each other");
    cluster.site.hosts["head2"].cut_off_from(&[]);
    let first = cluster.site.host("head1");
    first.services.get_mut("coordinator").unwrap().until_output("restoring the backup");
    cluster.kill("head1");
    let old_store = cluster.site.hosts["head1"].path("var/lib/remuda/nats/jetstream");
    assert!(old_store.exists());
    cluster.restart("head1");
    assert_eq!(cluster.until_standbys_are_ready(), "head1");
    until("the old store is deleted", || !old_store.exists());
    open_gate(&cluster, "grown");
    attached.until_output("two");
    let credential = cluster.site.hosts["gpu1"].path("var/lib/remuda/agent/credential.json");
    until("the node knows every server", || {
        fs::read_to_string(&credential).unwrap().matches("tls://").count() == 3
    });

    let mut wait = alice.spawn(&["wait", &waiting]);
    let mut follow = alice.spawn(&["logs", "-f", "2"]);
    follow.until_output("two");
    assert_has!(admin.call(&["head", "remove", "head2"]).fails_with(2), "still runs");
    cluster.kill("head1");
    open_gate(&cluster, "failed");
    assert_eq!([attached.finish().ok(), follow.finish().ok()], ["one\ntwo\nthree\n"; 2]);
    wait.finish().ok();
    assert_eq!(alice.show("2")["tasks"][0]["attempt"], 1);

    until_status(&cluster, "head head1: its coordinator does not answer");
    let second = &cluster.site.hosts["head2"];
    let scrape = "import ssl, sys, urllib.request as web; print(web.urlopen(sys.argv[1], context=ssl.create_default_context(cafile=sys.argv[2])).read())";
    let url = format!("https://{}:7460/metrics", second.address);
    let authority = second.path("etc/remuda/authority.pem");
    let mut metrics =
        second.root.other("/usr/bin/python3", &["-c", scrape, &url, authority.to_str().unwrap()]);
    assert_has!(metrics.finish().ok(), "remuda_heads_silent 1");
    let fourth = &cluster.site.hosts["head4"];
    assert_has!(
        fourth
            .root
            .call(&["join", "--head", &admin.call(&["token", "create", "--head"]).ok()])
            .fails_with(2),
        "has its three heads"
    );
    admin.call(&["head", "remove", "head1"]).ok();
    // The removed head starts its services again, as it would after a reboot.
    cluster.restart("head1");
    for service in ["coordinator", "nats"] {
        until_logged(&mut cluster, "head1", service, "has been removed");
    }
    cluster.join("head4");
    cluster.until_standbys_are_ready();

    // With another head down, NATS has a majority only if the new head counts.
    let lost = if cluster.leader() == "head3" { "head3" } else { "head2" };
    cluster.kill(lost);
    alice.run(&cluster.flags("--gpus 1"), "true").ok();
    for (job, log) in [("1", "copied\n"), (&waiting, "hush\n")] {
        until("its log can be read", || alice.call(&["logs", job]).stdout == log);
    }
    for job in ["1", "2"] {
        alice.call(&["fetch", job, "back"]).ok();
    }
    assert!(fs::read(alice.directory.join("back/out")).unwrap() == fs::read(input).unwrap());
    assert_eq!(alice.read("back/late"), "three\n");
    // The lost head may have led the audit's stream, so this read may have to wait out an election.
    let newcomer = &cluster.site.hosts["head4"].root;
    assert_has!(newcomer.call(&["audit"]).ok(), "remove a head");
}

/// Kills every head for this long. One job ends during the outage, and one keeps running.
fn all_heads_go_down(cluster: &mut ThreeHeads, outage: Duration) {
    let alice = cluster.alice.clone();
    let [ends, goes_on] = [("down", "exit 9"), ("up", "true")].map(|(name, end)| {
        let job = alice.submit(
            &cluster.flags(""),
            &format!("echo before; {}; echo after; touch $REMUDA_JOB_ID.done; {end}", gate(name)),
        );
        alice.until_log(&job, "before");
        job
    });
    let mut wait = alice.spawn(&["wait", &ends]);
    for head in HEADS {
        cluster.kill(head);
    }
    open_gate(cluster, "down");
    until("the job has ended", || cluster.shared(&format!("{ends}.done")).exists());
    assert_has!(alice.call(&["jobs"]).fails_with(1), "cannot reach any head");
    // The outage must last longer than `lost_after`, to show that it makes no node lost.
    std::thread::sleep(outage);

    for head in HEADS {
        cluster.restart(head);
    }
    wait.finish().fails_with(9);
    assert_eq!(alice.show(&goes_on)["state"], "running");
    open_gate(cluster, "up");
    for job in [&ends, &goes_on] {
        assert_eq!(alice.call(&["logs", "-f", job]).ok(), "before\nafter\n");
        assert_eq!(alice.show(job)["tasks"][0]["attempt"], 1);
    }
}

fn a_paused_leader_that_wakes_changes_nothing_and_jobs_survive_losing_every_head(sandbox: Sandbox) {
    let mut cluster =
        ThreeHeads::start(sandbox, &["gpu1"], "suspect_after = '8s'\nlost_after = '14s'");
    let alice = cluster.alice.clone();
    let old = cluster.leader();
    let held = alice.submit(&cluster.flags("--hold --gpus 1"), "echo $REMUDA_ATTEMPT >> runs");
    cluster.site.hosts[old].signal("coordinator", Signal::SIGSTOP);
    // This request waits in the old leader's socket, and is read when that leader wakes.
    let mut stale = cluster.site.hosts[old].root.spawn(&["release", &held]);
    let running = alice.submit(&cluster.flags("--gpus 1"), &format!("echo up; {}", gate("go")));
    alice.until_log(&running, "up");
    alice.call(&["cancel", &held]).ok();
    assert_ne!(cluster.leader(), old);

    cluster.site.hosts[old].signal("coordinator", Signal::SIGCONT);
    assert_ne!(stale.finish().code, Some(0));
    until_logged(&mut cluster, old, "coordinator", "another coordinator has taken over");
    assert_ne!(cluster.until_standbys_are_ready(), old);
    open_gate(&cluster, "go");
    alice.call(&["wait", &running]).ok();
    assert_eq!(alice.show(&running)["tasks"][0]["attempt"], 1);
    assert!(alice.show(&held)["state"] == "cancelled" && !cluster.shared("runs").exists());

    all_heads_go_down(&mut cluster, Duration::from_secs(15));
}

fn a_standby_that_was_paused_while_its_server_restarted_catches_up_and_takes_over(
    sandbox: Sandbox,
) {
    let mut cluster = ThreeHeads::start(sandbox, &[], "snapshot_every = '4K'");
    let alice = cluster.alice.clone();
    let leader = cluster.leader();
    let [paused, other] =
        <[_; 2]>::try_from(HEADS.into_iter().filter(|head| *head != leader).collect::<Vec<_>>())
            .unwrap();
    cluster.site.hosts[paused].signal("coordinator", Signal::SIGSTOP);
    cluster.site.host(paused).start("nats");
    // This many jobs get the journal trimmed past the point that the paused standby has read.
    let jobs: Vec<_> = (0..20).map(|_| alice.submit("--wait-for-nodes", "true")).collect();
    alice.call(&["cancel", &jobs[0]]).ok();
    for head in [other, leader] {
        cluster.site.host(head).kill("coordinator");
    }
    cluster.site.hosts[paused].signal("coordinator", Signal::SIGCONT);
    assert_eq!(cluster.leader(), paused);
    assert_eq!(alice.json(&["jobs"]).as_array().unwrap().len(), 19);
    assert_eq!(alice.show(&jobs[0])["state"], "cancelled");
}

fn a_damaged_replica_of_the_journal_is_passed_over_for_an_intact_one(sandbox: Sandbox) {
    let mut cluster = ThreeHeads::start(sandbox, &[], "");
    let job = cluster.alice.submit("--wait-for-nodes --name precious", "true");
    cluster.until_standbys_are_ready();
    // Reads are served from the replica on the stream's leader.
    let damaged = stream_leader(&cluster, "JOURNAL");
    for head in HEADS {
        cluster.site.host(head).kill("coordinator");
    }
    let host = &cluster.site.hosts[damaged];
    let directory = host.path("var/lib/remuda/nats");
    let edit = "for f in \"$0\"/*/jetstream/*/streams/REMUDA_JOURNAL/msgs/*.blk; do at=$(grep -abom1 precious $f | head -1); printf X | dd of=$f bs=1 seek=${at%:*} conv=notrunc; done";
    host.root.other("sh", &["-ec", edit, directory.to_str().unwrap()]).finish().ok();
    // Wait until nats-server has dropped its cached copy of the block.
    std::thread::sleep(Duration::from_secs(12));
    cluster.site.host(damaged).start("coordinator");
    until_logged(&mut cluster, damaged, "coordinator", "so another is tried");
    assert_eq!(cluster.leader(), damaged);
    assert_eq!(cluster.alice.show(&job)["name"], "precious");
}

/// Makes the first nats-server that `head` starts take no part in Raft, as a race in 2.10 can.
fn start_mute_once(cluster: &mut ThreeHeads, head: &str) {
    let directory = cluster.site.sandbox.directory("mute");
    let path = std::env::var("PATH").unwrap();
    // A server that is in no cluster sends no Raft messages.
    let without_cluster = "import json, sys; sys.stdin.readline(); c = json.load(sys.stdin); del c['cluster']; print(json.dumps(c, indent=1))";
    let mute_once = format!(
        r#"#!/bin/sh
[ "$1" = --config ] && mkdir "$0.used" && /usr/bin/python3 -c "{without_cluster}" < "$2" > "$0.conf" && set -- "$1" "$0.conf"
PATH='{path}' exec nats-server "$@""#
    );
    let script = cluster.site.sandbox.write("mute/nats-server", mute_once);
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    let host = cluster.site.host(head);
    host.root = host.root.with_env("PATH", format!("{}:{path}", directory.display()));
}

fn a_server_that_never_joins_raft_is_restarted_and_a_head_that_nats_has_forgotten_is_replaced(
    sandbox: Sandbox,
) {
    let mut cluster = ThreeHeads::with_one(sandbox, &[], &["head4"], "");
    // Only 2.10 has that race, so `remuda nats` watches for it only on that version.
    let can_be_mute =
        cluster.site.hosts["head1"].services["nats"].stderr().contains("Version:  2.10.");
    if can_be_mute {
        start_mute_once(&mut cluster, "head3");
    }
    for head in &HEADS[1..] {
        cluster.join(head);
    }
    cluster.until_standbys_are_ready();
    let third_log = cluster.site.hosts["head3"].services["nats"].stderr();
    assert_eq!(third_log.contains("without a voice"), can_be_mute, "{third_log}");

    for head in HEADS {
        cluster.kill(head);
    }
    for head in &HEADS[..2] {
        cluster.restart(head);
    }
    until("the head is removed", || {
        cluster.admin.call(&["head", "remove", "head3"]).code == Some(0)
    });
    cluster.join("head4");
    cluster.until_standbys_are_ready();
}

fn a_failed_migration_keeps_the_old_store_and_a_backup_survives_an_election(sandbox: Sandbox) {
    let mut cluster = ThreeHeads::with_one(sandbox, &[], &[], "");
    let before = cluster.alice.submit("--wait-for-nodes --name before", "true");
    // While `remuda nats` is paused, the migration cannot restart the first head's nats-server.
    let signal_supervisor = |cluster: &ThreeHeads, signal| {
        cluster.site.hosts["head1"].services["nats"].signal(signal);
    };
    signal_supervisor(&cluster, Signal::SIGSTOP);
    for head in &HEADS[1..] {
        cluster.join(head);
    }
    let first = cluster.site.host("head1");
    first.services.get_mut("coordinator").unwrap().until_output("is joining the other two");
    for head in &HEADS[1..] {
        cluster.kill(head);
    }
    signal_supervisor(&cluster, Signal::SIGCONT);

    let failure = cluster.site.hosts["head1"].path("var/lib/remuda/coordinator/growth.failed");
    until("the migration is given up", || failure.exists());
    until_status(&cluster, "it is tried again after 10m");
    let between = cluster.alice.submit("--wait-for-nodes --name between", "true");
    for head in &HEADS[1..] {
        cluster.restart(head);
    }
    fs::remove_file(failure).unwrap();
    let leader = cluster.until_standbys_are_ready();
    assert_eq!(cluster.alice.show(&before)["name"], "before");
    assert_eq!(cluster.alice.show(&between)["name"], "between");

    // When a standby dies, the leader goes on, but the streams that the standby led need an election.
    let stream_leaders = ["HISTORY", "LOGS", "AUDIT", "TRACES", "JOB_EVENTS"]
        .map(|stream| stream_leader(&cluster, stream));
    let lost = stream_leaders.into_iter().find(|head| *head != leader).unwrap_or(leader);
    cluster.admin.add_recovery_key();
    cluster.kill(lost);
    cluster.admin.call(&["backup", "cluster.backup"]).ok();
}

#[test]
#[ignore = "it takes six minutes; tests/run --ignored five_minutes"]
fn jobs_outlast_five_minutes_with_no_head() {
    all_heads_go_down(&mut ThreeHeads::start(sandbox(), &["gpu1"], ""), Duration::from_secs(310));
}

fn a_few_faults_under_load_break_no_guarantee(sandbox: Sandbox) {
    faults::run(sandbox, 5, 1);
}

#[test]
#[ignore = "200 take half an hour; tests/run --faults"]
fn many_faults() {
    let [count, seed] =
        ["FAULTS", "FAULT_SEED"].map(|name| std::env::var(name).unwrap().parse::<u64>().unwrap());
    println!("{}", faults::run(sandbox(), count as usize, seed));
}
