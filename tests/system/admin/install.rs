//! `init`, `join`, `doctor` and TLS, on machines that share only a network.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use remuda_coordinator::{Keys, auth::keys::SITE_SIGNING_KEY, nats::server_config};
use remuda_harness::{Cli, Site, USER_ID, assert_has, docker, until};

use crate::{SMALL, gate, sandbox};

const GUIDE: &str = include_str!("../../../docs/admin/install.md");

/// A CLI whose clock is off by the amount in a file, such as `+13h`.
pub fn with_clock(cli: &Cli, file: &Path) -> Cli {
    let library =
        format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    assert!(Path::new(&library).exists(), "libfaketime is installed");
    let cli = cli.with_env("LD_PRELOAD", library).with_env("FAKETIME_TIMESTAMP_FILE", file);
    cli.with_env("FAKETIME_NO_CACHE", "1")
        .with_env("DONT_FAKE_MONOTONIC", "1")
        .with_env("FAKETIME_DISABLE_SHM", "1")
}

/// The findings of `remuda doctor`, one on each line, as `VERDICT CHECK: DETAIL REMEDY`.
fn doctor_report(cli: &Cli) -> String {
    let findings: serde_json::Value =
        serde_json::from_str(&cli.call(&["doctor", "--json"]).stdout).unwrap();
    let mut lines = String::new();
    for finding in findings.as_array().unwrap() {
        let [verdict, check, detail, remedy] =
            ["verdict", "check", "detail", "remedy"].map(|key| &finding[key]);
        lines += &format!("{verdict} {check}: {detail} {remedy}\n");
    }
    lines.replace('"', "")
}

#[test]
fn a_head_and_two_nodes_set_up_by_the_guide_run_a_two_node_job_for_an_ordinary_user() {
    for command in [
        "sudo remuda init --shared /data --group lab\n",
        "sudo remuda join TOKEN\n",
        "remuda token create --login-host",
    ] {
        assert_has!(GUIDE, command);
    }
    let mut site = Site::new(sandbox(), &["head", "gpu01", "gpu02", "login"]);
    let data = site.sandbox.directory("data");
    let flags = ["--shared", data.to_str().unwrap(), "--group", "lab"];
    let token = site.init("head", &flags);
    for node in ["gpu01", "gpu02"] {
        site.host(node).set_up(&["join", &token]);
    }
    let admin = site.hosts["head"].root.clone();
    let for_login_hosts = admin.call(&["token", "create", "--login-host"]).ok();
    site.host("login").set_up(&["join", &for_login_hosts]);
    site.host("login").services.get_mut("relay").unwrap().until_output("serving");
    site.until_ready("head", 2);

    let alice = site.user_on("login", "alice");
    alice.write(
        "talk.py",
        r#"
import os, socket, sys, time
first = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if os.environ["REMUDA_TASK_INDEX"] == "0":
    peer = socket.create_server(first).accept()[0]
else:
    while (peer := socket.socket()).connect_ex(first):
        time.sleep(0.05)
open(f"{sys.argv[1]}/{os.environ['REMUDA_NODE']}", "w").write(peer.getpeername()[0])
"#,
    );
    alice
        .run(
            &format!("--nodes 2 --gpus 1 {SMALL}"),
            &format!("/usr/bin/python3 talk.py {}", data.display()),
        )
        .ok();
    for (node, peer) in [("gpu01", "10.77.0.3"), ("gpu02", "10.77.0.2")] {
        assert_eq!(fs::read_to_string(data.join(node)).unwrap(), peer);
        assert_eq!(data.join(node).metadata().unwrap().uid(), USER_ID);
    }
    assert_has!(admin.call(&["audit", "--user", "alice"]).ok(), format!("uid {USER_ID} on login"));
    let job = site
        .user_on("head", "alice")
        .submit(&format!("{SMALL} --upload . --outputs out"), "echo over TLS > out; sleep 1000");
    alice.until_job(&job, "state", "running");
    until("a session has passed through", || {
        alice.call(&["exec", &job, "--", "cat", "out"]).stdout == "over TLS\n"
    });

    let interfaces = alice.run(&format!("--nodes 2 {SMALL}"), "echo $NCCL_SOCKET_IFNAME").ok();
    assert_has!(interfaces, "[main.1] =eth0\n");

    let bob = site.user_on("head", "bob");
    assert_has!(bob.call(&["jobs"]).fails_with(2), "bob has no account, and is in no group");
    assert_has!(
        site.hosts["login"].root.call(&["jobs"]).fails_with(2),
        "root on `login` is nobody"
    );
    let elsewhere = site.user_on("gpu01", "bob");
    let bobs_token = admin.call(&["user", "add", "bob"]).ok();
    assert_has!(elsewhere.call(&["jobs"]).fails_with(2), "no cluster is set up for you");
    elsewhere.call_with_input(&["login"], bobs_token).ok();
    assert_eq!(elsewhere.json(&["status"])["user"], "bob");
    admin
        .call_with_input(
            &["policy", "apply", "-"],
            "access.users = ['@lab']\nclasses.default = {}\nclasses.lab.users = ['@lab']",
        )
        .ok();
    assert_eq!(alice.json(&["submit", "--dry-run", "--", "true"])["class"], "lab");
    assert_has!(elsewhere.run("--class lab", "true").fails_with(2), "bob may not use class lab");

    let plain = r#"
import socket
print(socket.create_connection(("10.77.0.1", 7462)).recv(999))
(rest := socket.create_connection(("10.77.0.1", 7460))).sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
print(rest.recv(999))
"#;
    let received = site.hosts["gpu01"].root.other("/usr/bin/python3", &["-c", plain]).finish().ok();
    assert!(
        received.contains(r#""tls_required":true"#) && !received.contains("HTTP"),
        "{received}"
    );
    let on_head = doctor_report(&admin);
    let on_node = doctor_report(&site.hosts["gpu01"].root);
    assert!(!(on_head.clone() + &on_node).contains("fault"), "{on_head}{on_node}");
    assert_has!(on_head, "and syncs each write");
    for finding in [
        "ok driver",
        "ok container",
        "ok firewall",
        "ok mount",
        "ok clock",
        "ok port",
        "ok agent",
        "live-restore",
        "ok toolkit",
        "cuda: GPU 0",
    ] {
        assert_has!(on_node, finding);
    }

    let configuration_and_keys = |site: &Site| {
        ["head", "gpu01"].map(|host| {
            let files = site.hosts[host].files();
            files
                .lines()
                .filter(|line| ["./etc", ".key", ".pem"].iter().any(|part| line.contains(part)))
                .collect::<String>()
        })
    };
    let before = configuration_and_keys(&site);
    let tokens = admin.json(&["token", "list"]);
    let join_token =
        tokens.as_array().unwrap().iter().find(|token| token["kind"] == "node").unwrap();
    admin.call(&["token", "revoke", join_token["id"].as_str().unwrap()]).ok();
    let fresh = site.init("head", &flags);
    site.host("gpu01").set_up(&["join", &token]);
    assert_eq!(configuration_and_keys(&site), before);
    assert_eq!(alice.show(&job)["state"], "running");

    admin.call(&["user", "remove", "alice"]).ok();
    assert_has!(alice.call(&["jobs"]).fails_with(2), "alice has been removed");
    admin.call(&["node", "remove", "gpu[01-02]", "login"]).ok();
    assert_has!(
        site.user_on("login", "alice").call(&["jobs"]).fails_with(2),
        "this machine has been removed"
    );
    assert_has!(
        doctor_report(&site.hosts["gpu02"].root),
        "fault credential: this machine has been removed"
    );
    assert_has!(site.hosts["gpu02"].root.call(&["join", &token]).fails_with(2), "has been revoked");
    site.host("gpu02").set_up(&["join", &fresh]);
    site.until_ready("head", 1);
}

#[test]
fn join_says_why_it_leaves_docker_alone() {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    let token = site.init("head", &[]);
    let node = &site.hosts["gpu01"];
    let engine = docker(&["info", "--format", "{{.LiveRestoreEnabled}}"]);
    for (flags, reason) in [
        (&[][..], "Docker is left alone because REMUDA_ROOT is set"),
        (&["--keep-docker-config"], "Docker is left alone because --keep-docker-config was given"),
    ] {
        let joined = node.root.call(&[&["join", &token], flags].concat());
        let expected = if engine.trim() == "true" { "live-restore is on already" } else { reason };
        assert_has!(joined.stderr, expected);
        joined.ok();
    }
    let head = &site.hosts["head"].root;
    assert_has!(head.call(&["init", "--keep-docker-config"]).fails_with(2), "--node");
    let joined = head.call(&["init", "--node", "--keep-docker-config"]);
    assert_eq!(joined.stderr.contains("--keep-docker-config was given"), engine.trim() != "true");
    joined.ok();
}

#[test]
fn a_bad_token_clock_clone_or_key_is_named_and_changes_nothing() {
    let mut site = Site::new(sandbox(), &["head", "gpu01", "gpu02"]);
    let foreign = site.hosts["gpu01"].root.with_env("REMUDA_ROOT", site.sandbox.path("other"));
    let foreign = foreign.call(&["init", "--address", "10.77.0.1"]).ok();
    let policy = site.sandbox.write("policy.toml", "ordre = 'fair'");
    for (flags, message) in [
        (["--policy", policy.to_str().unwrap()], "did you mean `order`"),
        (["--shared", "/run"], "cannot be shared"),
        (["--admin", "eve"], "no account named eve"),
        (["--group", "lba"], "no group named `lba`"),
    ] {
        assert_has!(
            site.hosts["head"].root.call(&[&["init"], &flags[..]].concat()).fails_with(2),
            message
        );
        assert_eq!(site.hosts["head"].files(), ".\n");
    }
    let policy = site.sandbox.write("policy.toml", "order = 'first-come'");
    let token = site.init("head", &["--policy", policy.to_str().unwrap(), "--admin", "bob"]);
    let admin = site.user_on("head", "bob");
    assert_eq!(admin.json(&["policy", "show"])["order"], "first-come");
    admin.call(&["policy", "set", "order", "shortest"]).ok();
    site.host("head").services.remove("coordinator");
    for _ in 0..2 {
        site.hosts["head"].root.call(&["init", "--policy", policy.to_str().unwrap()]).ok();
    }
    site.host("head").start("coordinator");
    site.hosts["head"].until_serving();
    assert_eq!(
        admin.json(&["policy", "show"])["order"],
        "shortest",
        "--policy applies only to a cluster's first start"
    );
    let [expired, user_token] = [["--ttl", "1s"], ["--user", "bob"]]
        .map(|flags| admin.call(&[&["token", "create"], &flags[..]].concat()).ok());
    site.host("gpu01").set_up(&["join", &token]);
    until("the token has expired", || {
        admin.json(&["token", "list"]).as_array().unwrap().len() == 5
    });

    let node = &site.hosts["gpu02"];
    let clock = site.sandbox.path("clock");
    for (arguments, skew, message) in [
        (&[&expired[..]][..], "+0", "the token expired at"),
        (&[&token[..token.len() - 9]], "+0", "the token is mangled"),
        (&[&foreign], "+0", "of another cluster"),
        (&[&user_token], "+0", "for `remuda login`"),
        (
            &[&token, "--name", "gpu01"],
            "+0",
            "gpu01 (10.77.0.2) has joined as gpu01, so gpu02 (10.77.0.3) cannot",
        ),
        (&[&token], "+13h", "clock is 13h ahead of the coordinator's"),
        (&[&token], "+730d", "clock is 730d ahead of"),
        (&[&token], "-730d", "clock is 730d behind"),
    ] {
        fs::write(&clock, skew).unwrap();
        assert_has!(
            with_clock(&node.root, &clock).call(&[&["join"], arguments].concat()).fails_with(2),
            message
        );
        assert_eq!(node.files(), ".\n", "{message}");
    }

    let original = site.hosts["gpu01"].path("var");
    node.agent
        .other("cp", &["-a", original.to_str().unwrap(), node.root_directory.to_str().unwrap()])
        .finish()
        .ok();
    let before = node.files();
    assert_has!(
        node.root.call(&["join", &token]).fails_with(2),
        "this machine, gpu02, has the credential of gpu01"
    );
    assert_eq!(node.files(), before);
    assert_eq!(admin.json(&["node", "list"]).as_array().unwrap().len(), 1);

    for (host, file, commands) in [
        ("head", "coordinator", [&["init"][..], &["coordinator"]]),
        ("gpu01", "agent", [&["join", &token], &["agent"]]),
    ] {
        let host = &site.hosts[host];
        let file = format!("etc/remuda/{file}.toml");
        let misspelt =
            format!("stat_dir = '/x'\n{}", fs::read_to_string(host.path(&file)).unwrap());
        fs::write(host.path(&file), &misspelt).unwrap();
        for command in commands {
            assert_has!(
                host.root.call(command).fails_with(2),
                format!("{file}: line 1: unknown field `stat_dir`")
            );
        }
        assert_has!(host.root.call(&["doctor"]).stdout, "unknown field `stat_dir`");
        assert_eq!(fs::read_to_string(host.path(&file)).unwrap(), misspelt);
    }
}

#[test]
fn credentials_and_certificates_renew_themselves_through_jumps_of_the_date() {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    fs::create_dir_all(site.hosts["head"].path("etc/remuda")).unwrap();
    let limits = "[limits]\ncredential_life = '6s'\ncertificate_life = '9s'\n";
    fs::write(site.hosts["head"].path("etc/remuda/coordinator.toml"), limits).unwrap();
    let clock = site.sandbox.write("clock", "+0");
    let alice = site.user_on("head", "alice");
    site.host("head").root = with_clock(&site.hosts["head"].root, &clock);
    let token = site.init("head", &["--group", "lab"]);
    site.host("gpu01").set_up(&["join", &token]);
    site.until_ready("head", 1);
    let file = site.hosts["head"].path("var/lib/remuda/coordinator/server.pem");
    let job = alice.submit(SMALL, &gate("go"));
    alice.until_job(&job, "state", "running");

    // The node stays down until both its credential and the head's certificate have expired.
    site.host("gpu01").services.clear();
    let mut certificates = std::collections::BTreeSet::new();
    until("the certificate has been renewed four times", || {
        certificates.insert(fs::read(&file).unwrap());
        certificates.len() > 4
    });
    site.host("gpu01").start("agent");
    for (jump, words) in [("+730d", "730d behind"), ("-730d", "730d ahead of")] {
        site.sandbox.write("clock", jump);
        alice.until_node("warnings", &format!("its clock is {words} the coordinator's"));
        assert_has!(alice.call(&["status"]).ok(), "the head's date has jumped");
        site.host("gpu01").start("agent");
        alice.run(&format!("{SMALL} --upload . --outputs out"), "touch out").ok();
    }
    alice.write("go", "");
    alice.call(&["wait", &job]).ok();
    assert_eq!(alice.show(&job)["tasks"][0]["attempt"], 1);
}

#[test]
fn the_sites_own_certificate_and_nats_are_used() {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "the site");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let write =
        |name: &str, text: String| site.sandbox.write(name, text).to_str().unwrap().to_owned();
    let [head_certificate, nats] = ["10.77.0.1", "10.77.0.2"].map(|address| {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([address.to_owned()])
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap();
        write(&format!("{address}.pem"), certificate.pem() + &key.serialize_pem())
    });
    let authority = write("site.pem", authority.pem());
    let store = site.sandbox.directory("site-nats");
    let signing_key = write(
        &format!("site-nats/{SITE_SIGNING_KEY}"),
        nkeys::KeyPair::new_operator().seed().unwrap(),
    );
    let keys = Keys::open(&store).unwrap();
    let system_user = write("system.creds", keys.system_credentials().unwrap().to_file());
    let mut config = server_config::render(
        "10.77.0.2:4222".parse().unwrap(),
        &store,
        &keys,
        Some(nats.as_ref()),
    )
    .unwrap();
    config["jetstream"].as_object_mut().unwrap().remove("sync_interval");
    let mut server = site.hosts["gpu01"]
        .agent
        .other("nats-server", &["--config", &write("site.conf", format!("{config:#}"))]);
    server.until_output("Server is ready");

    let tls = |file| ["--tls-certificate", file, "--tls-key", file, "--tls-authority", &authority];
    let wrong = site.hosts["head"].root.call(&[&["init"], &tls(&nats)[..]].concat());
    assert_has!(wrong.fails_with(2), "cannot serve 10.77.0.1");
    let nats_flags = [
        "--nats",
        "tls://10.77.0.2:4222",
        "--nats-signing-key",
        &signing_key,
        "--nats-system-user",
        &system_user,
        "--nats-authority",
        &authority,
    ];
    let token = site
        .init("head", &[&tls(&head_certificate)[..], &nats_flags, &["--group", "lab"]].concat());
    let services: Vec<_> = site.hosts["head"].services.keys().collect();
    assert_eq!(services, ["coordinator"]);
    site.host("gpu01").set_up(&["join", &token]);
    site.until_ready("head", 1);
    assert_eq!(
        site.user_on("head", "alice").run("--gpus 1", "echo $REMUDA_GPUS").ok(),
        "GPU-gpu010\n"
    );
    let fetch = "import ssl, sys, urllib.request as web\n\
                 print(web.urlopen('https://10.77.0.1:7460/healthz', context=ssl.create_default_context(cafile=sys.argv[1])).read())";
    assert_has!(
        site.hosts["gpu01"]
            .root
            .other("/usr/bin/python3", &["-c", fetch, &authority])
            .finish()
            .ok(),
        "ok"
    );
    assert_has!(doctor_report(&site.hosts["head"].root), "does not sync each write");
    let rotation = site.hosts["head"].root.call(&["rotate"]).ok();
    for words in ["your own certificate", "your own NATS"] {
        assert_has!(rotation, words);
    }
    site.user_on("head", "alice").run("--gpus 1", "true").ok();
    site.hosts["head"].root.call(&["node", "remove", "gpu01"]).ok();
    site.host("gpu01").services.get_mut("agent").unwrap().until_output("evoked");
}

#[test]
fn on_a_head_that_is_a_node_a_user_reaches_neither_root_nor_the_keys_nor_docker() {
    let mut site = Site::new(sandbox(), &["head"]);
    let root_directory = site.hosts["head"].root_directory.clone();
    let image = remuda_harness::Image::with_shell(&[]);
    // The worst case: remuda's directories are shared and readable, and hold a program that is setuid root.
    let token =
        site.init("head", &["--group", "lab", "--shared", root_directory.to_str().unwrap()]);
    site.host("head").set_up(&["join", &token]);
    site.until_ready("head", 1);
    site.hosts["head"]
        .agent
        .other("chmod", &["-R", "a+rX", root_directory.to_str().unwrap()])
        .finish()
        .ok();
    fs::copy("/usr/bin/id", root_directory.join("id")).unwrap();
    fs::set_permissions(root_directory.join("id"), Permissions::from_mode(0o4755)).unwrap();
    std::os::unix::fs::symlink("/var/run/docker.sock", root_directory.join("docker")).unwrap();

    let alice = site.user_on("head", "alice");
    let root = root_directory.display();
    let script = format!(
        "cd {root}; ./id -u; cat var/lib/remuda/nats/server.conf var/lib/remuda/coordinator/nats.key; test -S docker || echo none"
    );
    for flags in [String::new(), format!("--image {} --mount {root}:{root}", image.name)] {
        assert_eq!(alice.run(&flags, &script).ok(), format!("{USER_ID}\nnone\n"));
    }
    for (flags, code, message) in [
        (format!("--mount {root}/var/lib/remuda/coordinator:/m"), 125, "not on the allow-list"),
        (format!("--mount {root}/docker:/m"), 125, "not on the allow-list"),
        (format!("--mount {root}/../../../run/docker.sock:/m"), 2, "not on the allow-list"),
        ("--mount /:/m".to_owned(), 2, "not on the allow-list"),
        ("--env NVIDIA_VISIBLE_DEVICES=all".to_owned(), 2, "cannot set"),
        ("--user root".to_owned(), 2, "only an admin"),
    ] {
        assert_has!(alice.run(&flags, "true").fails_with(code), message);
    }
    let from_the_shell =
        alice.with_env("NVIDIA_VISIBLE_DEVICES", "all").run("", "echo $NVIDIA_VISIBLE_DEVICES");
    assert_eq!(from_the_shell.ok(), "void\n");
    assert_has!(site.hosts["head"].root.run("", "true").fails_with(2), "no job runs as root");
    let refusals = site.hosts["head"].root.call(&["audit", "--refused"]).ok();
    assert_has!(refusals, "only an admin may submit as another user");
}
