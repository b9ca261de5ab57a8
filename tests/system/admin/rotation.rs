//! `remuda rotate`: afterwards a head's old disk opens nothing, and no job has noticed.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use async_nats::ConnectErrorKind;
use nix::sys::signal::Signal;
use remuda_client::{Client, Credential, Error, bus, request::Request, routes};
use remuda_common::{base::secrets::Secret, job::bundle::Digest, protocol::agent::ApiEndpoint};
use remuda_coordinator::Keys;
use remuda_harness::{
    Cli, HEADS, Host, RECOVERY_KEY, Sandbox, Site, ThreeHeads, assert_has, until,
};
use ring::hmac;
use serde_json::{Value, json};

use crate::{SMALL, gate, sandbox};

const STATE: &str = "var/lib/remuda";

/// Succeeds if a TLS server has a certificate from an authority. With a client's certificate, the
/// server must also send its greeting. Its arguments are the address, the port, and those files.
const HANDSHAKE: &str = "
import socket, ssl, sys
host, port, authority, *client = sys.argv[1:]
context = ssl.create_default_context(cafile=authority)
context.verify_flags &= ~ssl.VERIFY_X509_STRICT
if client:
    context.load_cert_chain(client[0])
stream = context.wrap_socket(socket.create_connection((host, port), 60), server_hostname=host)
assert not client or stream.recv(4) == b'INFO'
";

/// Serves TLS on port 7999, with the certificate and the key in a file.
const OLD_HEAD: &str = "
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1])
listener = socket.create_server(('0.0.0.0', 7999))
print('listening', flush=True)
while True:
    try:
        context.wrap_socket(listener.accept()[0], server_side=True).recv(1)
    except OSError:
        pass
";

fn handshakes(host: &Host, port: &str, files: &[&Path]) -> bool {
    let mut arguments = vec!["-c", HANDSHAKE, &host.address, port];
    arguments.extend(files.iter().map(|file| file.to_str().unwrap()));
    let outcome = host.agent.other("/usr/bin/python3", &arguments).finish();
    assert!(!outcome.stderr.contains("ConnectionRefused"), "{}", outcome.stderr);
    outcome.code == Some(0)
}

fn authority_of(head: &Host) -> PathBuf {
    head.path(STATE).join("coordinator/authority.pem")
}

/// A copy of the keys on a head's disk.
struct OldDisk(PathBuf);

impl OldDisk {
    fn copy_of(site: &Site, head: &str) -> Self {
        let copy = site.sandbox.directory("old-disk");
        let script = r#"cd "$0"; cp --parents coordinator/*.key coordinator/*.pem coordinator/*.token "$1"
            for file in nats/*/routes.pem; do [ ! -e $file ] || cp $file "$1"; done"#;
        let state = site.hosts[head].path(STATE);
        let arguments = ["-ec", script, state.to_str().unwrap(), copy.to_str().unwrap()];
        site.sandbox.cli(None).other("sh", &arguments).finish().ok();
        Self(copy)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.join("coordinator").join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap()
    }

    /// The token of a job's first attempt, as the coordinator signs it.
    fn attempt_token(&self, cluster: &str, job: &str) -> String {
        let sign = |key: &[u8], text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
        };
        let signer = sign(self.read("secrets.key").as_bytes(), &format!("tokens of {cluster}"));
        let claim = format!("attempt.{job}-0-1");
        let signature = Digest(sign(signer.as_ref(), &claim).as_ref().try_into().unwrap());
        format!("{claim}.{signature}")
    }

    /// Whether a head takes each credential on this disk. `job` must be running.
    fn opens(&self, head: &Host, job: &str) -> BTreeMap<&'static str, bool> {
        drop(bus::provider().as_ref().clone().install_default());
        head.until_serving();
        let keys = Keys::open(&self.file("")).unwrap();
        let authority = fs::read_to_string(authority_of(head)).unwrap();
        let cluster = head.root.json(&["status"])["cluster"].as_str().unwrap().to_owned();
        let endpoint = |token: String| {
            let url = format!("https://{}:7460", head.address);
            ApiEndpoint::new(url, Some(authority.clone()), Some(Secret(token)))
        };
        let as_head = endpoint(keys.head_token().0);
        let as_root = endpoint(self.read("admin.token"));
        let as_attempt = endpoint(self.attempt_token(&cluster, job));
        let mut opens = BTreeMap::from([
            ("REST as a head", rest_takes(head, as_head, routes::agent::roster())),
            ("REST as root", rest_takes(head, as_root, routes::status())),
            ("REST as a job", rest_takes(head, as_attempt, routes::agent::upstream_artifacts())),
        ]);
        for (name, credentials) in [
            ("NATS as a coordinator", keys.coordinator_credentials().unwrap()),
            ("NATS's system account", keys.system_credentials().unwrap()),
        ] {
            let options = bus::options(Some(&authority), move || credentials.clone()).unwrap();
            let url = format!("tls://{}:7462", head.address);
            let failure = head.block_on(async { options.connect(url).await.err() });
            if let Some(error) = &failure {
                assert_eq!(error.kind(), ConnectErrorKind::AuthorizationViolation, "{name}");
            }
            opens.insert(name, failure.is_none());
        }
        let route_certificate = self.0.join("routes.pem");
        if route_certificate.exists() {
            let stores = fs::read_dir(head.path(STATE).join("nats")).unwrap().flatten();
            let mut files = stores.map(|store| store.path().join("routes-authority.pem"));
            let authority = files.find(|file| file.exists()).unwrap();
            opens.insert("a route", handshakes(head, "7463", &[&authority, &route_certificate]));
        }
        opens
    }

    #[track_caller]
    fn assert_opens(&self, head: &Host, job: &str, expected: bool) {
        let opens = self.opens(head, job);
        assert!(opens.values().all(|is_taken| *is_taken == expected), "{opens:?}");
    }

    /// Whether a client that trusts `authority` takes this disk for the head that it was copied from.
    fn poses_to(&self, site: &Site, head: &str, authority: &str) -> bool {
        let host = &site.hosts[head];
        let certificate = self.file("server.pem");
        let mut server =
            host.agent.other("/usr/bin/python3", &["-c", OLD_HEAD, certificate.to_str().unwrap()]);
        server.until_output("listening");
        handshakes(host, "7999", &[&site.sandbox.write("trusted.pem", authority)])
    }
}

fn rest_takes<T: Send>(head: &Host, endpoint: ApiEndpoint, request: Request<T>) -> bool {
    match head.block_on(async { Client::new(endpoint).unwrap().send(request).await }) {
        Ok(()) => true,
        Err(Error::Unauthenticated(_)) => false,
        Err(error) => panic!("{error}"),
    }
}

/// The authority that a node's `agent`, or a login host's `relay`, has saved.
fn trusted_by_machine(host: &Host, service: &str) -> String {
    Credential::require(&host.path(STATE).join(service)).unwrap().authority.unwrap()
}

fn trusted_by_login(user: &Cli) -> String {
    let login: toml::Table = user.read(".config/remuda/client.toml").parse().unwrap();
    login["authority"].as_str().unwrap().to_owned()
}

/// Waits until `remuda rotate --status` has this value for a key.
#[track_caller]
fn until_rotation(admin: &Cli, key: &str, expected: Value) {
    until(&format!("the rotation's {key} is {expected}"), || {
        let shown = admin.call(&["rotate", "--status", "--json"]).stdout;
        serde_json::from_str::<Value>(&shown).is_ok_and(|rotation| rotation[key] == expected)
    });
}

/// Starts a job that prints a line, waits for a file, and then prints another and saves an output.
fn start_job(user: &Cli, site: &Site) -> String {
    let go = gate(site.sandbox.path("shared/go").to_str().unwrap());
    user.write("project/note", "");
    let flags = format!("{SMALL} --upload project --outputs out");
    let job = user.submit(&flags, &format!("echo one; {go}; echo two | tee out"));
    user.until_log(&job, "one");
    job
}

fn finish_job(user: &Cli, site: &Site, job: &str) {
    site.sandbox.write("shared/go", "");
    user.call(&["wait", job]).ok();
    assert_eq!(user.call(&["logs", job]).ok(), "one\ntwo\n");
    assert_eq!(user.show(job)["tasks"][0]["attempt"], 1);
    user.call(&["fetch", job, "back"]).ok();
    assert_eq!(user.read("back/out"), "two\n");
}

#[test]
fn one_head_rotates_its_keys_through_a_crash_and_every_machine_and_login_follows() {
    let mut site = Site::new(sandbox(), &["head", "gpu01", "away", "login", "desk"]);
    let shared = site.sandbox.directory("shared");
    let token = site.init("head", &["--group", "lab", "--shared", shared.to_str().unwrap()]);
    let admin = site.hosts["head"].root.clone();
    site.host("gpu01").set_up(&["join", &token]);
    site.host("gpu01").set_limits("agent", "subtract_outside_use = false");
    site.until_ready("head", 1);
    let login_token = admin.call(&["token", "create", "--login-host"]).ok();
    site.host("login").set_up(&["join", login_token.trim()]);
    let alice = site.user_on("desk", "alice");
    alice.call(&["login", &admin.call(&["user", "add", "alice"]).ok()]).ok();
    let unused_token = admin.call(&["user", "add", "bob"]).ok();
    let head_token = admin.call(&["token", "create", "--head"]).ok();
    admin.call(&["token", "create", "--monitor"]).ok();
    alice.call_with_input(&["secret", "set", "KEY"], "hush").ok();
    let job = start_job(&alice, &site);
    let flags = format!("{SMALL} --hold --secret KEY --env RATE=0.1");
    let held = alice.submit(&flags, "echo $KEY $RATE");
    site.host("away").set_up(&["join", &token]);
    site.until_ready("head", 2);
    admin.call(&["drain", "away"]).ok();

    let old = OldDisk::copy_of(&site, "head");
    old.assert_opens(&site.hosts["head"], &job, true);
    assert!(old.poses_to(&site, "head", &trusted_by_login(&alice)));
    site.host("away").kill("agent");

    // While `remuda nats` is paused, the head cannot get past the switch.
    site.hosts["head"].services["nats"].signal(Signal::SIGSTOP);
    let mut rotate = admin.spawn(&["rotate", "--json"]);
    rotate.until_output("the heads get new keys");
    let head = site.host("head");
    head.services.get_mut("coordinator").unwrap().until_output("this head has the new keys");
    head.start("coordinator");
    head.services["nats"].signal(Signal::SIGCONT);
    rotate.until_output("the old keys are refused");
    until_rotation(&admin, "machines_behind", json!(["away"]));
    let rotation = admin.json(&["rotate", "--status"]);
    assert_eq!(rotation["secrets_to_replace"], json!([{ "user": "alice", "name": "KEY" }]));
    assert_eq!(rotation["revoked_tokens"].as_array().unwrap().len(), 2);
    old.assert_opens(&site.hosts["head"], &job, false);
    let as_head = site.hosts["desk"].root.call(&["join", "--head", head_token.trim()]);
    assert_has!(as_head.fails_with(2), "revoked");

    // What was away during two rotations catches up as well.
    let mut again = admin.spawn(&["rotate"]);
    again.until_output("the old keys are refused");
    site.host("away").start("agent");
    assert_has!(again.finish().ok(), "secret KEY of alice");
    until_rotation(&admin, "machines_behind", json!([]));
    site.user_on("login", "alice").with_env("XDG_CONFIG_HOME", "/none").call(&["jobs"]).ok();
    assert_has!(alice.call(&["status"]).ok(), "should get new values: KEY");
    let bob = site.user_on("desk", "bob");
    bob.call(&["login", &unused_token]).ok();
    for authority in [
        trusted_by_machine(&site.hosts["gpu01"], "agent"),
        trusted_by_machine(&site.hosts["away"], "agent"),
        trusted_by_machine(&site.hosts["login"], "relay"),
        trusted_by_login(&alice),
        trusted_by_login(&bob),
    ] {
        assert!(!old.poses_to(&site, "head", &authority));
    }
    // Other programs go on with the first authority until they are given the new one.
    let head = &site.hosts["head"];
    for authority in [old.file("authority.pem"), authority_of(head)] {
        assert!(handshakes(head, "7460", &[&authority]), "{}", authority.display());
    }
    assert_has!(admin.call(&["doctor"]).stdout, "an authority that has been replaced");

    finish_job(&alice, &site, &job);
    alice.call(&["release", &held]).ok();
    assert_eq!(alice.call(&["logs", "-f", &held]).ok(), "hush 0.1\n");
    assert_eq!(alice.json(&["secret", "list"])[0]["should_replace"], true);
    alice.call_with_input(&["secret", "set", "KEY"], "new").ok();
    assert_eq!(alice.json(&["secret", "list"])[0]["should_replace"], false);
    until_rotation(&admin, "secrets_to_replace", json!([]));

    // A backup has the new keys, so the machines know a head that is restored from it.
    admin.back_up("cluster.backup");
    let head = site.host("head");
    for service in ["coordinator", "nats"] {
        head.kill(service);
    }
    fs::remove_dir_all(head.path(STATE)).unwrap();
    head.set_up(&["restore", "cluster.backup", "--key", RECOVERY_KEY]);
    head.until_serving();
    admin.call(&["review", "--confirm"]).ok();
    assert_eq!(alice.run(&format!("{SMALL} --secret KEY"), "echo $KEY").ok(), "new\n");
}

fn a_removed_heads_disk_opens_nothing_after_a_rotation(sandbox: Sandbox) {
    let mut cluster = ThreeHeads::start(sandbox, &["gpu1"], "");
    let alice = cluster.alice.clone();
    let admin = cluster.admin.clone();
    let job = start_job(&alice, &cluster.site);
    // The leader's disk has the most, since its admin token works.
    let removed = cluster.leader();
    let old = OldDisk::copy_of(&cluster.site, removed);
    let others: Vec<_> = HEADS.into_iter().filter(|head| *head != removed).collect();
    old.assert_opens(&cluster.site.hosts[others[0]], &job, true);
    cluster.kill(removed);
    until("it is removed", || admin.call(&["head", "remove", removed]).code == Some(0));
    let rotation = admin.call(&["rotate"]);

    for head in &others {
        old.assert_opens(&cluster.site.hosts[head], &job, false);
    }
    rotation.ok();
    until_rotation(&admin, "machines_behind", json!([]));
    let trusted = trusted_by_machine(&cluster.site.hosts["gpu1"], "agent");
    assert!(!old.poses_to(&cluster.site, removed, &trusted));
    assert!(!admin.call(&["status"]).ok().contains("remuda rotate"));
    finish_job(&alice, &cluster.site, &job);

    for directory in ["coordinator", "nats"] {
        fs::remove_dir_all(cluster.site.hosts[removed].path(STATE).join(directory)).unwrap();
    }
    cluster.join(removed);
    cluster.until_standbys_are_ready();
}

#[test]
fn a_removed_heads_disk_opens_nothing_on_the_installed_nats() {
    a_removed_heads_disk_opens_nothing_after_a_rotation(sandbox());
}

#[test]
fn a_removed_heads_disk_opens_nothing_on_a_newer_nats() {
    a_removed_heads_disk_opens_nothing_after_a_rotation(sandbox().with_newer_nats());
}

#[test]
fn three_heads_finish_a_rotation_whose_leader_has_died() {
    let mut cluster = ThreeHeads::start(sandbox(), &["gpu1"], "");
    let alice = cluster.alice.clone();
    let admin = cluster.admin.clone();
    let job = start_job(&alice, &cluster.site);
    let leader = cluster.leader();
    let old = OldDisk::copy_of(&cluster.site, leader);
    let standby = HEADS.into_iter().find(|head| *head != leader).unwrap();
    // A file in the place of the directory keeps this standby from storing the new keys.
    let obstacle = cluster.site.hosts[standby].path(STATE).join("coordinator/next-keys");
    fs::write(&obstacle, "").unwrap();

    let mut rotate = admin.spawn(&["rotate"]);
    rotate.until_output("waiting for head");
    cluster.kill(leader);
    fs::remove_file(obstacle).unwrap();
    until("a new leader waits for the old one", || {
        let shown = admin.call(&["rotate", "--status"]).stdout;
        shown.contains(&format!("head {leader}: "))
    });
    assert_has!(admin.call(&["rotate"]).fails_with(2), "cannot take new keys");
    cluster.restart(leader);
    assert_has!(rotate.finish().ok(), "head1, head2, head3");
    cluster.until_standbys_are_ready();

    for head in HEADS {
        old.assert_opens(&cluster.site.hosts[head], &job, false);
    }
    finish_job(&alice, &cluster.site, &job);
}
