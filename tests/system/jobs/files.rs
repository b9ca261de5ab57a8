//! Workspaces, inputs and outputs.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use remuda_common::job::bundle::Digest;
use remuda_harness::{
    Image, assert_has,
    web::{Server, answer},
};

use crate::{cluster, gate, noise};

#[test]
fn a_directory_is_sent_once_and_cached_on_the_node() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write("data.bin", noise(1, 9_000_000));
    alice.write("z.txt", "first");
    let run = || alice.run("--upload . --trace", "cat z.txt; wc -c < data.bin");
    let stored_bytes = || alice.json(&["files"])["used_bytes"].as_u64().unwrap();

    let first = run();
    assert_has!(first.stderr, "sent 8.5 MiB of 8.5 MiB");
    first.ok();
    let stored_at_first = stored_bytes();

    let second = run();
    assert_has!(second.stderr, "nothing was sent");
    assert_eq!(second.ok(), "first9000000\n");
    assert_eq!(stored_bytes(), stored_at_first);
    assert_has!(alice.call(&["trace", "2"]).ok(), "with 8.5 MiB from the node's cache");

    // A change to one small file costs at most one chunk.
    alice.write("z.txt", "later");
    assert_eq!(run().ok(), "later9000000\n");
    let added = stored_bytes() - stored_at_first;
    assert!(added < 4_200_000, "{added}");
}

#[test]
fn inputs_arrive_checked_and_unpacked_and_a_failed_download_is_the_jobs() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write("set/a.txt", "of the archive ");
    alice.write("my 'notes' $HOME.txt", "local ");
    alice
        .other("sh", &["-c", "tar czf set.tgz set && tar cPf evil.tar ../laptop/set/a.txt"])
        .finish()
        .ok();
    let archive = fs::read(alice.directory.join("set.tgz")).unwrap();
    let digest = Digest::of(&archive);
    let server = Server::start(&cluster.runtime, move |request| match request.uri().path() {
        "/set.tgz" => answer(200, &[], archive.clone()),
        _ => answer(404, &[], ""),
    });
    let run_with_input = |input: &str, script: &str| {
        alice.call(&["run", "--no-upload", "--input", input, "--", "sh", "-c", script])
    };

    let url = format!("{},to=data,unpack,sha256={digest}", server.url("/set.tgz"));
    for _ in 0..2 {
        assert_eq!(run_with_input(&url, "cat data/set/a.txt").ok(), "of the archive ");
    }
    assert_eq!(server.bodies_received("/set.tgz").len(), 1, "the node has cached it");
    assert_eq!(run_with_input("my 'notes' $HOME.txt", "cat my*").ok(), "local ");
    assert_eq!(run_with_input("set,to=deep/er", "cat deep/er/a.txt").ok(), "of the archive ");
    assert_eq!(run_with_input("set.tgz,unpack", "cat set/a.txt").ok(), "of the archive ");

    for (input, words) in [
        (server.url("/gone?signature=abc"), format!("{}: the server answers 404", server.url(""))),
        (
            format!("{},sha256={}", server.url("/set.tgz"), Digest([0; 32])),
            format!("its SHA-256 is {digest}"),
        ),
        (
            "evil.tar,unpack".to_owned(),
            "the path ../laptop/set/a.txt leads outside its directory".to_owned(),
        ),
    ] {
        assert_has!(run_with_input(&input, "true").fails_with(125), words);
    }
    assert_eq!(alice.show("6")["ending_owner"], "job");
    fs::set_permissions(alice.write("x.sh", "echo runs"), fs::Permissions::from_mode(0o755))
        .unwrap();
    assert_eq!(
        run_with_input(&format!("x.sh,sha256={}", Digest::of(b"echo runs")), "./x.sh").ok(),
        "runs\n"
    );
    assert_has!(
        run_with_input(&format!("x.sh,sha256={digest}"), "true").fails_with(2),
        "its SHA-256 is"
    );
    assert_has!(run_with_input("set.zip,unpack", "true").fails_with(2), "no .zip");
    assert_eq!(alice.json(&["nodes"])[0]["state"], "ready");
}

#[test]
fn a_git_workspace_is_pinned_to_its_commit() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let repository = cluster.shared("repo").display().to_string();
    let commit = |text: &str| {
        let script = format!(
            "git init -q -b main repo && cd repo && echo {text} > version && git add . && git -c user.name=t -c user.email=t@example.org commit -qm {text} && git tag {text}"
        );
        alice.other("sh", &["-c", &script]).finish().ok();
    };
    commit("v1");
    let held = alice.submit(
        &format!("--git {repository} --ref main --hold"),
        "cat version; pwd; touch version",
    );
    commit("v2");
    alice.call(&["release", &held]).ok();
    assert_eq!(alice.call(&["attach", &held]).ok(), "v1\n/workspace\n");
    let short = alice.other("git", &["-C", "repo", "rev-parse", "--short=9", "v1"]).finish().ok();
    for (flags, expected) in [
        (String::new(), "v2\n"),
        ("--ref v1".to_owned(), "v1\n"),
        (format!("--ref {short}"), "v1\n"),
    ] {
        assert_eq!(alice.run(&format!("--git {repository} {flags}"), "cat version").ok(), expected);
    }

    for (flags, words) in [
        ("--git --upload-pack=touch".to_owned(), "looks like an option"),
        (format!("--git {repository} --ref --upload-pack=touch"), "looks like an option"),
        (format!("--git {repository} --ref v3"), "has no branch or tag `v3`"),
        ("--git /etc/repo".to_owned(), "not on the allow-list"),
    ] {
        assert_has!(alice.run(&flags, "true").fails_with(2), words);
    }
    assert_has!(
        alice.run("--git http://127.0.0.1:1/none.git", "true").fails_with(125),
        "cannot clone http://127.0.0.1:1: "
    );
}

#[test]
fn outputs_come_back_from_a_failed_job_and_nothing_from_outside_their_directory() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = "mkdir -p out/empty; echo ok > 'out/é $x \"y\"'; ln -s /etc/shadow out/leak; ln -s /etc linked; exit 4";
    alice.run("--outputs out --outputs linked/passwd --outputs typo", script).fails_with(4);
    let printed = alice.call(&["fetch", "1"]).stderr;
    for words in [
        "the link out/leak leads outside its directory",
        "the link linked leads outside",
        "nothing was left of typo",
        "fetched 1 file",
    ] {
        assert_has!(printed, words);
    }
    assert_eq!(alice.read("outputs-1/out/é $x \"y\""), "ok\n");
    assert!(alice.directory.join("outputs-1/out/empty").is_dir());
    assert!(!alice.directory.join("outputs-1/out/leak").is_symlink());

    assert_has!(
        cluster.add_user("bob", 42_421).call(&["fetch", "1"]).fails_with(2),
        "only alice or an operator"
    );
    assert_has!(alice.run("--outputs ../up", "true").fails_with(2), "leads outside");
    symlink("/etc", alice.directory.join("elsewhere")).unwrap();
    assert_has!(
        alice.run("--upload .", "true").fails_with(2),
        "the link elsewhere leads outside its directory"
    );
    fs::File::create(alice.directory.join("huge")).unwrap().set_len(49 << 30).unwrap();
    assert_has!(alice.run("--input huge,unpack", "true").fails_with(2), "over the limit of 48 GiB");
}

#[test]
fn a_success_that_leaves_no_outputs_says_so_and_does_not_return_an_earlier_attempts() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = "[ $REMUDA_ATTEMPT = 2 ] && exec touch modle; echo partial > model; exit 1";
    let outcome = alice.run("--retries 1 --retry-delay 0s --outputs model", script);
    for printed in [outcome.stderr, alice.call(&["wait", "1"]).stderr] {
        assert_has!(
            printed,
            "it has left nothing at model; `remuda fetch 1` brings the other files"
        );
    }
    assert_has!(alice.call(&["fetch", "1"]).fails_with(1), "has left nothing of model");
    assert!(alice.directory.join("outputs-1/modle").exists());
    assert!(!alice.directory.join("outputs-1/model").exists());

    alice.run("--outputs model", "echo partial > model; exit 1").fails_with(1);
    assert_has!(alice.run("--input job:2", "true").fails_with(130), "can never be met");
    assert_eq!(alice.run("--input job:2 --after-any 2", "cat model").ok(), "partial\n");
    assert_has!(alice.run("--after-ok 2 --after-failed 2", "true").fails_with(2), "cannot both");
}

#[test]
fn on_a_shared_directory_outputs_are_collected_in_place_and_a_checkpoint_stays() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let image = Image::with_shell(&[]);
    let flags = format!(
        "--image {} --retries 1 --retry-delay 0s --checkpoint {}/%j --outputs *.txt",
        image.name,
        cluster.shared("saved").display()
    );
    alice.run(&flags, "cat $REMUDA_CHECKPOINT/state > result.txt || { echo half > $REMUDA_CHECKPOINT/state; exit 1; }").ok();
    alice.call(&["fetch", "1", "copy"]).ok();
    assert_eq!(
        ["result.txt", "copy/result.txt", "saved/1/state"].map(|name| alice.read(name)),
        ["half\n"; 3]
    );
}

#[test]
fn outputs_are_saved_by_another_agent_for_another_coordinator() {
    let mut cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let job = alice.submit(
        "--outputs out",
        &format!("echo kept | tee out; {}", gate(cluster.shared("go").to_str().unwrap())),
    );
    alice.until_log(&job, "kept");
    cluster.kill_agent("a");
    cluster.coordinator.kill();
    cluster.open_gate("go");
    cluster.start_agent("a");
    cluster.start_coordinator();
    alice.call(&["wait", &job]).ok();
    alice.call(&["fetch", &job, "."]).ok();
    assert_eq!(alice.read("out"), "kept\n");
}
