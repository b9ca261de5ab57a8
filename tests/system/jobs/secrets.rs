//! Secrets and private registries.

use std::fs;

use remuda_common::job::bundle::Digest;
use remuda_harness::{
    Image, assert_has, docker,
    web::{Server, answer},
};
use serde_json::json;

use crate::{cluster, gate};

#[test]
fn a_secret_reaches_its_users_tasks_and_is_written_nowhere() {
    const MARK: &str = "hf_NeverShown";
    let mut cluster = cluster(&[0]);
    let alice = cluster.alice.clone();
    let bob = cluster.add_user("bob", 42_421);
    let value = format!("{MARK} '$(é)\"");
    alice.call_with_input(&["secret", "set", "HF_TOKEN"], format!("\u{feff}{value}\r\n")).ok();
    assert!(!alice.call(&["secret", "set", &format!("OTHER={MARK}")]).fails_with(2).contains(MARK));
    assert_has!(bob.run("--secret HF_TOKEN", "true").fails_with(2), "bob has no secret HF_TOKEN");
    cluster.coordinator.kill();
    cluster.start_coordinator();

    let job = alice.with_env("HF_TOKEN", &value).submit(
        "--secret HF_TOKEN --trace",
        &format!("printf %s \"$HF_TOKEN\" | sha256sum; {}", gate("go")),
    );
    alice.until_log(&job, &Digest::of(value.as_bytes()).to_string());
    let mut shown: Vec<_> = [&["show", &job][..], &["secret", "list"], &["trace", &job]]
        .map(|words| alice.json(words).to_string())
        .into_iter()
        .collect();
    shown.push(docker(&["inspect", &cluster.sandbox.containers()[0]]));
    assert!(shown[1].contains("HF_TOKEN") && !shown.concat().contains(MARK));
    let root = cluster.sandbox.path("");
    let found = alice
        .with_env("LC_ALL", "C")
        .other("grep", &["-rlaD", "skip", MARK, root.to_str().unwrap()])
        .finish();
    assert_eq!((found.stdout.as_str(), found.code), ("", Some(1)), "{}", found.stderr);

    let later = alice.submit("--secret HF_TOKEN --hold", "true");
    alice.call(&["secret", "remove", "HF_TOKEN"]).ok();
    alice.call(&["release", &later]).ok();
    assert_has!(
        alice.call(&["wait", &later]).fails_with(125),
        "the secret HF_TOKEN has been removed"
    );
}

#[test]
fn a_private_image_is_for_those_who_can_pull_it() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let bob = cluster.add_user("bob", 42_421);
    alice
        .other("sh", &["-c", "tar chf layer.tar /bin/true $(ldd /bin/true | grep -o '/[^ ]*')"])
        .finish()
        .ok();
    let layer = fs::read(cluster.shared("layer.tar")).unwrap();
    let id = |bytes: &[u8]| format!("sha256:{}", Digest::of(bytes));
    let platform = docker(&["version", "--format", "{{.Server.Arch}}"]);
    let config = json!({ "architecture": platform.trim(), "os": "linux", "author": cluster.nats_url(), "rootfs": { "type": "layers", "diff_ids": [id(&layer)] } }).to_string();
    let part = |kind: &str, bytes: &[u8]| json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "size": bytes.len(), "digest": id(bytes) });
    let kind = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({ "schemaVersion": 2, "mediaType": kind, "config": part("config.v1+json", config.as_bytes()), "layers": [part("layer.v1.tar", &layer)] }).to_string();
    let registry = Server::start(&cluster.runtime, move |request| match request.uri().path() {
        // `al:pa:ss???` in base 64.
        _ if request
            .headers()
            .get("authorization")
            .is_none_or(|login| login != "Basic YWw6cGE6c3M/Pz8=") =>
        {
            answer(401, &[("www-authenticate", "Basic realm=\"test\"")], "")
        }
        path if path.ends_with(&id(&layer)) => answer(200, &[], layer.clone()),
        path if path.ends_with(&id(config.as_bytes())) => answer(200, &[], config.clone()),
        _ => answer(
            200,
            &[("content-type", kind), ("docker-content-digest", &id(manifest.as_bytes()))],
            manifest.clone(),
        ),
    });

    let image = Image { name: format!("{}/lab/model:1", registry.address) };
    let run = ["run", "--image", &image.name, "--", "/bin/true"];
    assert_has!(alice.call(&run).fails_with(125), "could not be pulled");
    alice
        .call_with_input(
            &["secret", "login", &registry.address.to_string(), "--username", "al"],
            "pa:ss???\n",
        )
        .ok();
    alice.call(&run).ok();
    assert_has!(bob.call(&run).fails_with(125), "could not be pulled");
}
