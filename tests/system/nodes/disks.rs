//! Shared file systems that squash root, are mounted late, go missing or hang.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    process::Command,
};

use nix::sys::signal::Signal;
use remuda_harness::{Cluster, Image, Process, Sandbox, Setup, assert_has, until};

use crate::{gate, interfaces::nats::Monitor, sandbox};

pub const BOB: u32 = 42_430;

/// Serves the sandbox's `export` at its `nfs`, through a stand-in for NFS. `export/bob` must exist.
pub fn serve_nfs(sandbox: &Sandbox) -> Process {
    let mut command = Command::new("/usr/bin/python3");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand-in-nfs.py"));
    command.args([sandbox.directory("export"), sandbox.directory("nfs")]);
    let server = Process::spawn(&mut command, &sandbox.directory("daemons"), "nfs");
    until("the export is mounted", || sandbox.path("nfs/bob").exists());
    server
}

#[test]
fn jobs_use_private_directories_under_root_squash_and_a_hung_mount_is_the_nodes_fault() {
    let image = Image::with_shell(&[]);
    let sandbox = sandbox();
    let export = sandbox.directory("export");
    let nfs = sandbox.directory("nfs");
    for (directory, mode) in
        [("bob", 0o700), ("bob/code", 0o700), ("lab", 0o750), ("lab/data", 0o755)]
    {
        fs::create_dir(export.join(directory)).unwrap();
        fs::set_permissions(export.join(directory), Permissions::from_mode(mode)).unwrap();
        chown(export.join(directory), Some(BOB), Some(BOB)).unwrap();
    }
    fs::write(export.join("lab/data/set"), "rows\n").unwrap();
    let server = serve_nfs(&sandbox);
    assert!(
        fs::read_dir(nfs.join("bob")).is_err() && !nfs.join("lab/data").exists(),
        "root is squashed"
    );

    let data = nfs.join("lab/data");
    let home = nfs.join("bob");
    let setup = Setup {
        more_shared: vec![data.clone()],
        agent_limits: "mount_deadline = '5s'",
        ..Setup::with_gpus(&[0])
    };
    let cluster = Cluster::start(sandbox, setup);
    // Declared again so that it is dropped before the cluster, whose cleanup would hang on the mount.
    let server = server;
    let add = ["user", "add", "bob", "--uid", &BOB.to_string(), "--home", home.to_str().unwrap()];
    let bob = cluster.log_in("bob", &cluster.admin.call(&add).ok());
    let data = data.display();
    let code = home.join("code");
    let flags = format!("--workdir {} --mount {data}:/in:ro", code.display());
    let without_image = bob.run(
        &format!("{flags} --outputs a --output {}/log", code.display()),
        &format!("cat /in/set {data}/set | tee a; echo $HOME"),
    );
    assert_eq!(without_image.ok(), format!("rows\nrows\n{}\n", home.display()));
    bob.run(&format!("{flags} --image {}", image.name), "cat /in/set > b").ok();
    for file in ["a", "b", "log"] {
        assert_eq!(export.join("bob/code").join(file).metadata().unwrap().uid(), BOB);
    }
    bob.call(&["fetch", "1", "fetched"]).ok();
    assert_eq!(bob.read("fetched/a"), "rows\nrows\n");
    cluster.alice.run("", &format!("! cat {data}/set")).ok();

    server.signal(Signal::SIGSTOP);
    let job = bob.submit(&flags, "cat /in/set");
    assert_has!(bob.until_node("reason", "has not answered for 5s")["state"], "faulty");
    let mut heartbeats = Monitor::new(&cluster, "remuda.heartbeat.a");
    for _ in 0..2 {
        heartbeats.until(|_| true);
    }
    server.signal(Signal::SIGCONT);
    bob.call(&["wait", &job]).ok();
    assert_eq!(bob.show(&job)["retries"], 0);
}

#[test]
fn a_missing_directory_blocks_its_node_and_a_later_mount_shows_in_a_running_job() {
    let sandbox = sandbox();
    let setup = Setup { more_shared: vec![sandbox.path("auto")], ..Setup::with_gpus(&[0]) };
    let cluster = Cluster::start(sandbox, setup);
    cluster.alice.until_node("reason", "auto is missing");
    let job =
        cluster.alice.submit("", &format!("echo started; {}; cat ../auto/late/file", gate("go")));
    cluster.alice.until_job(&job, "reason", "auto is missing");

    // An automounter's directory is a shared mount. The link makes it appear in one step, because
    // the agent is already watching for it.
    let made = cluster.sandbox.small_disk("made/auto", "1m");
    assert!(Command::new("mount").arg("--make-shared").arg(&made).status().unwrap().success());
    std::os::unix::fs::symlink(made, cluster.sandbox.path("auto")).unwrap();
    cluster.alice.until_log(&job, "started");
    fs::write(cluster.sandbox.small_disk("auto/late", "1m").join("file"), "mounted\n").unwrap();
    cluster.open_gate("go");
    assert_eq!(cluster.alice.call(&["logs", "-f", &job]).ok(), "started\nmounted\n");
}
