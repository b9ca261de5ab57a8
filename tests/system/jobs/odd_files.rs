//! Files that are hard to pack, fetch or remove: deep trees, holes, hard links and odd names.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
};

use remuda_harness::{Cluster, Setup, assert_has, until};

use crate::{cluster, noise, sandbox};

/// Shell that makes this many nested directories under a path, with a file in the first.
fn nest(under: &str, depth: u32) -> String {
    format!(
        "/usr/bin/python3 -c 'import os, sys\nos.chdir(sys.argv[1])\nopen(\"top\", \"w\").write(\"top\")\n\
         for _ in range({depth}): os.mkdir(\"d\"); os.chdir(\"d\")' {under}"
    )
}

#[test]
fn deeply_nested_directories_are_removed_and_the_agent_goes_on() {
    let sandbox = sandbox();
    // A real disk can take a minute to remove so many directories.
    sandbox.small_disk("shared/state-a", "500m");
    let cluster = Cluster::start(sandbox, Setup::with_gpus(&[0]));
    let alice = &cluster.alice;
    let odd = "cd /tmp; mkfifo pipe; ln -s / root; mkdir -p closed/in; chmod 0 closed";
    let script =
        format!("{}; {}; {odd}", nest("$REMUDA_SCRATCH", 20_000), nest("/.remuda/log", 20_000));
    alice.run("", &script).ok();
    let attempts = cluster.agent_state("a").join("attempts");
    until("the job's directories are gone", || {
        let log = cluster.agents["a"].stderr();
        assert!(!log.contains("overflowed its stack"), "{log}");
        fs::read_dir(&attempts).unwrap().count() == 0
    });
    assert_eq!(alice.run("", "echo next").ok(), "next\n");
}

#[test]
fn a_path_that_cannot_be_packed_or_written_costs_no_other_file() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let odd_name = OsStr::from_bytes(&[0xff; 120]);
    let script = format!(
        "mkdir -p out/blocked; {}; cd out; mkfifo pipe; echo a > blocked/a; echo z > z; \
         /usr/bin/python3 -c 'open(bytes([255] * 120), \"w\").write(\"odd\")'",
        nest("out", 2500)
    );
    let of_run = alice.run("--outputs out", &script);

    alice.write("got/out/blocked", "mine");
    let printed = alice.call(&["fetch", "1", "got"]).fails_with(1);
    assert_has!(printed, "out/blocked is a file, where a directory is needed");
    assert_eq!(["got/out/top", "got/out/z"].map(|name| alice.read(name)), ["top", "z\n"]);
    assert_eq!(fs::read(alice.directory.join("got/out").join(odd_name)).unwrap(), b"odd");
    assert!(alice.directory.join("got/out").join("d/".repeat(1900)).is_dir());
    assert_has!(of_run.stderr, "a path has 4096 bytes or more");
    of_run.ok();
    alice.other("rm", &["-rf", "got"]).finish().ok();
}

#[test]
fn holes_and_hard_links_survive_an_upload_a_checkpoint_and_a_fetch() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let first = alice.write("project/given/first", noise(1, 1_000_000));
    fs::hard_link(first, alice.directory.join("project/given/second")).unwrap();
    let sparse = fs::File::create(alice.directory.join("project/given/sparse")).unwrap();
    sparse.write_all_at(b"middle", 1 << 39).unwrap();
    sparse.set_len(1 << 40).unwrap();

    let script = "[ $REMUDA_ATTEMPT = 2 ] && exec mv saved/kept out; mv given saved/kept; exit 1";
    let flags = "--upload project --checkpoint saved --outputs out --retries 1 --retry-delay 0s";
    alice.run(flags, script).ok();
    for _ in 0..2 {
        alice.call(&["fetch", "1", "got"]).ok();
    }

    let out = alice.directory.join("got/out");
    let [first, second, sparse] =
        ["first", "second", "sparse"].map(|name| fs::metadata(out.join(name)).unwrap());
    assert_eq!((first.ino(), first.nlink()), (second.ino(), 2));
    assert!(fs::read(out.join("second")).unwrap() == noise(1, 1_000_000));
    assert_eq!(sparse.len(), 1 << 40);
    assert!(sparse.blocks() < 1000, "{}", sparse.blocks());
    let mut middle = [1; 8];
    fs::File::open(out.join("sparse")).unwrap().read_exact_at(&mut middle, (1 << 39) - 1).unwrap();
    assert_eq!(&middle, b"\0middle\0");
    assert_eq!(fs::read_dir(alice.directory.join("got")).unwrap().count(), 1);
}

#[test]
fn fetch_keeps_a_local_file_that_differs_unless_it_is_told_to_overwrite() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.run("--outputs out", "mkdir out; echo job > out/model; echo job > out/other").ok();
    for _ in 0..2 {
        assert_has!(alice.call(&["fetch", "1", "."]).stderr, "fetched 2 files");
    }

    alice.write("out/model", "own\n");
    fs::remove_file(alice.directory.join("out/other")).unwrap();
    let outcome = alice.call(&["fetch", "1", "."]);
    assert_eq!(["out/model", "out/other"].map(|name| alice.read(name)), ["own\n", "job\n"]);
    assert_has!(outcome.fails_with(1), "kept your out/model, which differs from the job's");

    alice.call(&["fetch", "1", ".", "--overwrite"]).ok();
    assert_eq!(alice.read("out/model"), "job\n");
    assert_eq!(fs::read_dir(alice.directory.join("out")).unwrap().count(), 2);
}
