//! `remuda uninstall`, on a head, a node and a login host.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use remuda_harness::{Host, Site, assert_has, until};

use crate::{SMALL, nodes::mounts::bind_mount, sandbox};

fn names_in(host: &Host, directory: &str) -> Vec<String> {
    let entries = fs::read_dir(host.path(directory)).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The directory into which `uninstall` has moved a machine's data.
fn kept_directory(host: &Host) -> PathBuf {
    let names = names_in(host, "var/lib");
    let name = names.iter().find(|name| name.starts_with("remuda-kept-")).expect("data is kept");
    host.path("var/lib").join(name)
}

fn node_containers(site: &Site) -> usize {
    site.sandbox.containers().iter().filter(|name| name.starts_with("remuda-")).count()
}

#[test]
fn a_node_is_removed_without_its_users_data_and_not_while_jobs_run() {
    let mut site = Site::new(sandbox(), &["head", "gpu01"]);
    let token = site.init("head", &["--address", "10.77.0.1", "--group", "lab"]);
    site.host("gpu01").set_up(&["join", &token]);
    site.until_ready("head", 1);
    let alice = site.user_on("head", "alice");
    let job = alice.submit(SMALL, "echo model > $REMUDA_SCRATCH/model.pt; echo up; sleep 1000");
    alice.until_log(&job, "up");
    alice.until_job(&job, "state", "running");
    let on_head = site.hosts["head"].root.call(&["uninstall", "--yes"]).fails_with(2);
    assert_has!(on_head, "only head of a cluster that is running 1 job");

    let node = site.host("gpu01");
    let root = node.agent.clone();
    assert_has!(root.call(&["uninstall", "--yes"]).fails_with(2), "this node is running 1 task");
    assert_has!(root.call(&["uninstall", "--yes", "--force"]).fails_with(2), "`remuda agent`");
    node.kill("agent");

    let dataset = site.sandbox.directory("dataset");
    fs::write(dataset.join("rows"), "rows").unwrap();
    let node = &site.hosts["gpu01"];
    let state = node.path("var/lib/remuda/agent");
    bind_mount(&dataset, &state.join("pins/9-0-1/0"));
    bind_mount(&dataset, &state.join("cache/by an admin"));
    std::os::unix::fs::symlink(&dataset, state.join("link")).unwrap();
    fs::create_dir_all(state.join("unsaved/5-0/workspace")).unwrap();
    fs::write(state.join("unsaved/5-0/workspace/result"), "result").unwrap();

    let before = node.files();
    let plan = root.json(&["uninstall", "--dry-run"]);
    assert_eq!(plan["running_tasks"], 1);
    let unanswered = root.call(&["uninstall", "--force"]);
    assert_has!(unanswered.stdout, "1 container, 1 running");
    assert_has!(unanswered.fails_with(2), "nothing was removed");
    assert_eq!(root.call_with_input(&["uninstall", "--force"], "no\n").code, Some(2));
    assert_eq!(node_containers(&site), 1);
    assert_eq!(node.files(), before);

    let outcome = root.call_with_input(&["uninstall", "--force"], "yes\n");
    assert_has!(outcome.stderr, "by an admin, which is a mount point");
    assert_has!(outcome.stderr, "remuda node remove gpu01");
    outcome.ok();
    assert_eq!(node_containers(&site), 0);
    assert!(dataset.join("rows").exists());
    assert_eq!(names_in(node, "var/lib/remuda/agent"), ["cache"]);
    assert_eq!(names_in(node, "var/lib/remuda/agent/cache"), ["by an admin"]);
    assert!(!node.path("etc/remuda").exists());
    let kept = kept_directory(node).join("agent");
    assert!(kept.join("unsaved/5-0/workspace/result").exists());
    assert!(kept.join("attempts/1-0-1/scratch/space/model.pt").exists());
}

#[test]
fn a_head_keeps_its_data_unless_told_otherwise_and_a_login_host_keeps_nothing() {
    let mut site = Site::new(sandbox(), &["head", "login"]);
    let flags = ["--address", "10.77.0.1", "--group", "lab"];
    site.init("head", &flags);
    let token = site.hosts["head"].root.call(&["token", "create", "--login-host"]).ok();
    site.host("login").set_up(&["join", token.trim()]);
    let alice = site.user_on("login", "alice");
    until("the relay serves", || alice.call(&["status"]).code == Some(0));
    let job = alice.submit("--name precious --wait-for-nodes", "true");

    let login = site.host("login");
    assert_has!(login.root.call(&["uninstall", "--yes"]).fails_with(2), "`remuda relay`");
    assert_has!(alice.call(&["uninstall", "--yes"]).fails_with(2), "needs root");
    login.kill("relay");
    login.root.call(&["uninstall", "--yes"]).ok();
    assert!(!login.files().contains("remuda"), "{}", login.files());
    assert_has!(login.root.call(&["uninstall"]).ok(), "not set up on this machine");

    let head = site.host("head");
    let uninstall = |head: &mut Host, flags: &[&str]| {
        head.kill("coordinator");
        head.kill("nats");
        head.root.call(&[&["uninstall", "--yes"], flags].concat()).ok()
    };
    uninstall(head, &[]);
    assert!(!head.path("var/lib/remuda").exists() && !head.path("etc/remuda").exists());

    // The guide's steps for bringing the cluster back.
    let kept = kept_directory(head);
    fs::rename(kept.join("etc"), head.path("etc/remuda")).unwrap();
    fs::rename(&kept, head.path("var/lib/remuda")).unwrap();
    site.init("head", &[]);
    let head = site.host("head");
    assert_eq!(head.root.show(&job)["name"], "precious");
    let mode = |path| fs::metadata(head.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode("var/lib/remuda"), 0o711, "the services' own user can get to its state");
    assert_eq!(mode("var/lib/remuda/coordinator"), 0o700);

    assert_has!(uninstall(head, &["--delete-data"]), "which may have no other copy");
    assert!(!head.files().contains("remuda"), "{}", head.files());
}
