//! The store: its three backends (JetStream, a directory and S3), and its limits.

pub mod stand_in_s3;

use std::fs;

use remuda_harness::{Cluster, Setup, assert_has, until};

use self::stand_in_s3::{Addressing, Keys, StandInS3};
use crate::{noise, sandbox};

/// A cluster with one node, and with these lines as the configuration of its store.
fn with_store(store: impl FnOnce(&remuda_harness::Sandbox) -> String) -> Cluster {
    let sandbox = sandbox();
    let store = store(&sandbox);
    Cluster::start(sandbox, Setup { store, ..Setup::with_gpus(&[0]) })
}

/// Asserts that files are stored, outlast a restart, can be fetched, and take no room once deleted.
/// `stored` measures the bytes in the backend.
fn assert_keeps_files(mut cluster: Cluster, stored: impl Fn(&Cluster) -> u64) {
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let data = noise(2, 5_000_000);
    alice.write("in.bin", &data);
    alice.run("--input in.bin --outputs out.bin", "tail -c +8 in.bin > out.bin").ok();
    cluster.coordinator.kill();
    cluster.start_coordinator();
    alice.call(&["fetch", "1", "."]).ok();
    assert!(fs::read(alice.directory.join("out.bin")).unwrap() == data[7..]);
    assert!(stored(&cluster) > 5_000_000);

    alice.call(&["files", "delete", "1"]).ok();
    assert_has!(alice.call(&["fetch", "1"]).fails_with(2), "have been deleted");
    assert_eq!(alice.json(&["files"])["used_bytes"], 0);
    until("the chunks are gone", || stored(&cluster) == 0);
}

#[test]
fn jetstream_keeps_files() {
    assert_keeps_files(with_store(|_| String::new()), |cluster| {
        cluster.runtime.block_on(async {
            let client =
                cluster.nats_options("coordinator").connect(cluster.nats_url()).await.unwrap();
            let stream =
                async_nats::jetstream::new(client).get_stream("REMUDA_FILES").await.unwrap();
            stream.cached_info().state.bytes
        })
    });
}

#[test]
fn a_directory_keeps_files() {
    let cluster = with_store(|sandbox| format!("folder = {:?}", sandbox.directory("store")));
    assert_keeps_files(cluster, |cluster| {
        let store = cluster.sandbox.path("store");
        let arguments = [store.to_str().unwrap(), "-type", "f", "-printf", "%s\n"];
        let sizes = cluster.admin.other("find", &arguments).finish().stdout;
        sizes.lines().map(|size| size.parse::<u64>().unwrap()).sum()
    });
}

#[test]
fn s3_keeps_files() {
    let s3 = StandInS3::start(Addressing::Path, Keys::new("key", "secret", None));
    let config = format!(
        "s3 = {{ endpoint = '{}', bucket = 'files', access_key = 'key', secret_key = 'secret' }}",
        s3.url()
    );
    assert_keeps_files(with_store(|_| config), |_| s3.stored_bytes());
}

#[test]
fn s3_keeps_files_in_a_virtual_hosted_bucket_with_a_session_token() {
    let s3 =
        StandInS3::start(Addressing::VirtualHosted, Keys::new("key", "secret", Some("to+ken/=")));
    let store = "[store.s3]\nendpoint = 'http://localhost'\nbucket = 'files'\naddressing = 'virtual-hosted'\n\
        access_key = 'key'\nsecret_key = 'secret'\nsession_token = 'to+ken/='";
    // The stand-in is reached as a proxy, since not every machine resolves `files.localhost`.
    let sandbox = sandbox().with_env("http_proxy", s3.url());
    let cluster =
        Cluster::start(sandbox, Setup { store: store.to_owned(), ..Setup::with_gpus(&[0]) });
    assert_keeps_files(cluster, |_| s3.stored_bytes());
}

#[test]
fn s3_keys_are_renewed_from_a_credentials_file_without_a_restart() {
    let [first, second] = ["first", "second"]
        .map(|name| Keys::new(name, &format!("{name}-secret"), Some(&format!("{name}-token"))));
    let s3 = StandInS3::start(Addressing::Path, first.clone());
    let mut cluster = with_store(|sandbox| {
        let file = sandbox.write("credentials", first.as_profile("lab"));
        let endpoint = s3.url();
        format!(
            "[store.s3]\nendpoint = '{endpoint}'\nbucket = 'files'\ncredentials_file = {file:?}\nprofile = 'lab'"
        )
    });
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let round_trip = |text: &str| {
        alice.write("input", text);
        assert_eq!(alice.run("--input input", "cat input").ok(), text);
    };
    round_trip("with the first keys\n");

    cluster.sandbox.write("credentials", "");
    round_trip("while the file is being rewritten\n");
    cluster.coordinator.until_output("the previous keys are used");

    cluster.sandbox.write("credentials", second.as_profile("lab"));
    s3.accept_only(second);
    round_trip("after the first keys have expired\n");
}

#[test]
fn a_quota_or_a_full_store_refuses_files_loses_none_and_stops_no_other_job() {
    let cluster = with_store(|_| "quota = '4M'\nsize = '5M'\nlargest_checkpoint = '1M'".to_owned());
    let [alice, bob] = [&cluster.alice, &cluster.add_user("bob", 42_421)]
        .map(|user| user.on_laptop(&cluster.sandbox));
    for (seed, name) in [(1, "one"), (2, "two")] {
        alice.write(name, noise(seed, 3_000_000));
    }
    alice.run("--input one", "true").ok();
    assert_has!(alice.run("--input two", "true").fails_with(2), "over their quota of 4 MiB");
    assert_has!(bob.run("--input one", "true").fails_with(2), "the store is full");

    let outcome = alice.run("--outputs out", "head -c 3000000 /dev/urandom > out");
    let printed = outcome.stderr.clone();
    outcome.ok();
    assert_has!(printed, "its outputs are not stored: alice's files would be over their quota");
    let kept = cluster.agent_state("a").join("unsaved/2-0");
    assert_has!(printed, kept.display());
    until("the node has set them aside", || {
        fs::metadata(kept.join("workspace/out")).is_ok_and(|file| file.len() == 3_000_000)
    });
    let printed = alice
        .run("--checkpoint saved", "head -c 2000000 /dev/zero > saved/big; false")
        .fails_with(1);
    assert_has!(printed, "remuda: its checkpoint is not stored");
    assert_has!(alice.show("3")["tasks"][0]["notes"], "over the limit of 1 MiB");
    assert_eq!(alice.run("", "echo goes on").ok(), "goes on\n");

    // The node would otherwise fill the room with the outputs of job 2.
    alice.call(&["files", "delete", "2", "1"]).ok();
    alice.run("--input two", "true").ok();
}

#[test]
fn the_store_leaves_the_journals_disk_its_room() {
    let cluster = with_store(|_| "keep_free = '1000000G'".to_owned());
    cluster.alice.write("small", "a");
    assert_has!(cluster.alice.run("--input small", "true").fails_with(2), "that is kept free");
    cluster.alice.run("", "true").ok();
}

#[test]
fn files_expire_unless_a_job_that_waits_needs_them() {
    let cluster = with_store(|_| "retention = '1s'".to_owned());
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let first = alice.submit("--hold --outputs out", "echo passed on > out");
    let second = alice.submit(&format!("--hold --input job:{first}"), "cat out");
    alice.call(&["release", &first]).ok();
    alice.call(&["wait", &first]).ok();
    assert_has!(alice.call(&["files", "delete", &first]).fails_with(2), "job 2 still needs");
    alice.run("--outputs out", "echo later > out").ok();
    until("the later job's files have expired", || {
        alice.call(&["fetch", "3"]).stderr.contains("have expired")
    });

    alice.call(&["release", &second]).ok();
    assert_eq!(alice.call(&["attach", &second]).ok(), "passed on\n");
    until("all files have expired", || alice.json(&["files"])["used_bytes"] == 0);
}
