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
    let secret_list = alice.json(&["secret", "list"]).to_string();
    assert_has!(secret_list, "HF_TOKEN");
    let job_view = alice.json(&["show", &job]).to_string();
    let trace = alice.json(&["trace", &job]).to_string();
    let container = docker(&["inspect", &cluster.sandbox.containers()[0]]);
    for shown in [secret_list, job_view, trace, container] {
        assert!(!shown.contains(MARK), "{shown}");
    }
    let root = cluster.sandbox.path("");
    let found = alice
        .with_env("LC_ALL", "C")
        .other("grep", &["-rlaD", "skip", MARK, root.to_str().unwrap()])
        .finish();
    assert_eq!(found.stdout, "", "{}", found.stderr);
    assert_eq!(found.code, Some(1), "{}", found.stderr);

    let later = alice.submit("--secret HF_TOKEN --hold", "true");
    alice.call(&["secret", "remove", "HF_TOKEN"]).ok();
    alice.call(&["release", &later]).ok();
    assert_has!(
        alice.call(&["wait", &later]).fails_with(125),
        "the secret HF_TOKEN has been removed"
    );
}

#[test]
fn a_jobs_variables_and_command_are_in_no_container_and_its_variables_on_no_disk() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.with_env("INHERITED", "hush-inherited");
    let script = format!(
        "printf %s \"$INHERITED $NVIDIA_API_KEY\" | sha256sum; : in-the-command; {}",
        gate("go")
    );
    let job = alice.submit("--env NVIDIA_API_KEY=hush-stated", &script);
    alice.until_log(&job, &Digest::of(b"hush-inherited hush-stated").to_string());
    alice.until_job(&job, "state", "running");
    let container = docker(&["inspect", &cluster.sandbox.containers()[0]]);
    assert!(!container.contains("hush-") && !container.contains("in-the-command"), "{container}");
    alice.call(&["exec", &job, "--", "sh", "-c", "test ${#INHERITED} = 14"]).ok();

    cluster.open_gate("go");
    cluster.until_history_has_a_job();
    let root = cluster.sandbox.path("");
    // `outputs` has what the test's own commands have printed.
    let search = ["-rlaD", "skip", "--exclude-dir=outputs", "hush-", root.to_str().unwrap()];
    let found = alice.other("grep", &search).finish();
    assert_eq!(found.stdout, "", "{}", found.stderr);
    assert_eq!(alice.show(&job)["spec"]["roles"][0]["env"]["NVIDIA_API_KEY"], "hush-stated");
}

#[test]
fn a_default_name_shows_no_variable() {
    let cluster = cluster(&[]);
    cluster.alice.write("job.yaml", "command: API_KEY=hush python -m train");
    let job = cluster.alice.call(&["submit", "--wait-for-nodes", "job.yaml"]).ok();
    assert_eq!(cluster.alice.show(job.trim())["name"], "python");
}

#[test]
fn other_users_read_only_the_server_of_a_url() {
    let cluster = cluster(&[0]);
    let bob = cluster.add_user("bob", 42_421);
    let server = Server::start(&cluster.runtime, |_| answer(404, &[], ""));
    let url = format!("http://hush:hush@{}/hush/hush.git?hush", server.address);
    for flag in ["--input", "--git"] {
        let job = cluster.alice.submit(&format!("{flag} {url}"), "true");
        cluster.alice.call(&["wait", &job]).fails_with(125);
        assert_has!(bob.show(&job)["reason"], format!("http://{}", server.address));
        for seen in
            [bob.show(&job), bob.json(&["why", &job]), bob.json(&["jobs", "--all", "--finished"])]
        {
            assert!(!seen.to_string().contains("hush"), "{seen}");
        }
    }
    assert!(!cluster.get("events").to_string().contains("hush"));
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
    // The author makes the image's id unique to this test.
    let config = json!({
        "architecture": platform.trim(),
        "os": "linux",
        "author": cluster.nats_url(),
        "rootfs": { "type": "layers", "diff_ids": [id(&layer)] },
    })
    .to_string();
    let descriptor = |kind: &str, bytes: &[u8]| {
        let media_type = format!("application/vnd.oci.image.{kind}");
        json!({ "mediaType": media_type, "size": bytes.len(), "digest": id(bytes) })
    };
    let manifest_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": manifest_type,
        "config": descriptor("config.v1+json", config.as_bytes()),
        "layers": [descriptor("layer.v1.tar", &layer)],
    })
    .to_string();
    let registry = Server::start(&cluster.runtime, move |request| {
        // `al:pa:ss???` in base 64.
        let login = request.headers().get("authorization");
        if login.is_none_or(|login| login != "Basic YWw6cGE6c3M/Pz8=") {
            return answer(401, &[("www-authenticate", "Basic realm=\"test\"")], "");
        }
        let path = request.uri().path();
        if path.ends_with(&id(&layer)) {
            return answer(200, &[], layer.clone());
        }
        if path.ends_with(&id(config.as_bytes())) {
            return answer(200, &[], config.clone());
        }
        let digest = id(manifest.as_bytes());
        let headers = [("content-type", manifest_type), ("docker-content-digest", &digest)];
        answer(200, &headers, manifest.clone())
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
