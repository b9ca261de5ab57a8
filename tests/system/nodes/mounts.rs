//! Users' directories are out of reach of the node's own files, and `:ro` covers everything below it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use remuda_harness::{Cli, Cluster, Dev, Sandbox, proxy::Fault, until};
use tempfile::TempDir;

use crate::{SMALL, cluster, gate, sandbox};

const NONE: Option<&str> = None;
const ROWS: &str = "rows-that-exist-only-here";

/// Whether any bind mount on this machine shows a directory of a sandbox's `shared`.
pub fn is_mounted_anywhere(directory: &Path) -> bool {
    // The table gives a source from the top of its file system, which may be the temporary directory.
    let inside = directory.strip_prefix(std::env::temp_dir()).unwrap();
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    table.lines().any(|line| Path::new(line.split(' ').nth(3).unwrap()).ends_with(inside))
}

pub fn bind_mount(source: &Path, target: &Path) {
    fs::create_dir_all(target).unwrap();
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).unwrap();
}

fn dataset(cluster: &Cluster) -> PathBuf {
    let data = cluster.sandbox.directory("shared/data");
    fs::write(data.join(ROWS), "rows\n").unwrap();
    data
}

/// What an admin does to start afresh. Whether all of the directory goes does not matter here.
fn delete_state(cluster: &Cluster) {
    Command::new("rm").arg("-rf").arg(cluster.agent_state("a")).output().unwrap();
}

#[test]
fn deleting_the_state_of_a_killed_agent_leaves_the_datasets_of_running_jobs() {
    let mut cluster = cluster(&[0]);
    let data = dataset(&cluster);
    let job = cluster.alice.submit("--mount data:/in:ro --mount data:/out", "echo up; sleep 1000");
    cluster.alice.until_log(&job, "up");
    cluster.kill_agent("a");
    delete_state(&cluster);
    assert!(data.join(ROWS).exists(), "the dataset has been deleted");
    until("no pin is left", || !is_mounted_anywhere(&data));
}

#[test]
fn no_walk_of_a_tree_reaches_a_dataset_while_its_job_starts() {
    let mut cluster = cluster(&[0]);
    let data = dataset(&cluster);
    cluster.docker.inject("/start", Fault::Hang);
    cluster.alice.submit("--mount data:/in:ro --mount data:/out", "true");
    until("the container is about to start", || cluster.docker.faults_left() == 0);
    assert!(is_mounted_anywhere(&data), "Docker gets no path that the user could swap");

    let mut find = Command::new("find");
    find.arg(cluster.agent_state("a")).args(["/run/remuda-pins", "-name", ROWS]);
    assert_eq!(String::from_utf8_lossy(&find.output().unwrap().stdout), "");
    delete_state(&cluster);
    assert!(data.join(ROWS).exists(), "the dataset has been deleted");

    cluster.kill_agent("a");
    until("the pins have died with the agent", || !is_mounted_anywhere(&data));
}

#[test]
fn an_agent_unmounts_the_pins_of_the_last_release_and_their_jobs_go_on() {
    let mut cluster = cluster(&[0]);
    let data = dataset(&cluster);
    let script = format!("echo up; {}; cat /in/*", gate("go"));
    let mut run = cluster.alice.script("run", "--mount data:/in", &script);
    run.until_output("up");
    cluster.kill_agent("a");
    let pins = cluster.agent_state("a").join("pins");
    bind_mount(&data, &pins.join("1-0-1/1"));
    fs::create_dir_all(pins.join("7-0-1/unmounted-by-a-reboot")).unwrap();

    cluster.start_agent("a");
    until("the old pins are gone", || !pins.exists());
    cluster.open_gate("go");
    assert_eq!(run.finish().ok(), "up\nrows\n");
}

/// A file system that anyone may write to, mounted inside one of the node's system directories.
struct SystemDisk(TempDir);

impl SystemDisk {
    fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("remuda-test-").tempdir_in("/opt").unwrap();
        mount(Some("test"), directory.path(), Some("tmpfs"), MsFlags::empty(), NONE).unwrap();
        Self(directory)
    }
}

impl Drop for SystemDisk {
    fn drop(&mut self) {
        umount2(self.0.path(), MntFlags::MNT_DETACH).unwrap();
        // The directory is busy while another test's job starts, with /opt pinned.
        until("the mount point is removed", || fs::remove_dir(self.0.path()).is_ok());
    }
}

fn assert_sub_mounts_are_read_only(sandbox: &Sandbox, cli: &Cli) {
    let system_disk = SystemDisk::new();
    let system = system_disk.0.path();
    sandbox.directory("shared/data");
    let disk = sandbox.small_disk("shared/data/a disk", "1M");
    let nested = sandbox.small_disk("shared/data/a disk/nested", "1M");
    for directory in [&disk, &nested, system] {
        fs::write(directory.join("seen"), "seen ").unwrap();
    }
    let script = format!(
        r#"for directory in '/in/a disk' '/in/a disk/nested' {} '/out/a disk'; do
            cat "$directory/seen"; touch "$directory/new" 2>/dev/null && echo written || echo refused
        done"#,
        system.display()
    );
    let printed = cli.run(&format!("{SMALL} --mount data:/in:ro --mount data:/out"), &script).ok();
    assert_eq!(printed, "seen refused\nseen refused\nseen refused\nseen written\n");
    fs::write(nested.join("by-the-node"), "").expect("the node's own mount stays writable");
}

#[test]
fn read_only_covers_the_mounts_below_a_directory() {
    let cluster = cluster(&[0]);
    assert_sub_mounts_are_read_only(&cluster.sandbox, &cluster.alice);

    // An agent that is not root takes the same way as one on a kernel older than 5.12.
    let mut sandbox = sandbox();
    let dev = Dev::start_unprivileged(&mut sandbox, &["--fake-gpus", "1"]);
    assert_sub_mounts_are_read_only(&sandbox, &dev.cli);
}
