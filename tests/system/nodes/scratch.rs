//! Each task's share of its node's disk.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use remuda_harness::{Cluster, Image, Sandbox, Setup, assert_has, until};

use crate::{SMALL, cluster, gate, sandbox};

/// Node `a` keeps its state on a disk of 200 MiB, of which 40 are the reserve.
fn on_small_disk(sandbox: Sandbox) -> Cluster {
    let agent_limits = "least_free_disk = '1M'";
    Cluster::start(sandbox, Setup { agent_limits, ..Setup::with_gpus(&[0]) })
}

/// Mounts a plain ext4 file system as node `a`'s state directory.
fn ext4_disk(sandbox: &Sandbox) {
    let image = sandbox.path("disk.img");
    fs::File::create(&image).unwrap().set_len(200 << 20).unwrap();
    let script = "mkfs.ext4 -q -N 4000 \"$0\" && mount -o loop \"$0\" \"$1\"";
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(image).arg(sandbox.directory("shared/state-a"));
    assert!(command.status().unwrap().success());
}

#[test]
fn a_task_that_fills_the_disk_is_stopped_and_named_and_its_neighbour_goes_on() {
    let sandbox = sandbox();
    ext4_disk(&sandbox);
    let cluster = on_small_disk(sandbox);
    let alice = &cluster.alice;
    let bob = cluster.add_user("bob", 42_421);
    let write = "head -c 5000000 /dev/zero > /tmp/$((count += 1))";
    let script = format!("set -e; {write}; echo up; {}; {write}", gate("go"));
    let neighbour = bob.submit(SMALL, &script);
    bob.until_log(&neighbour, "up");

    for (hog, kind) in [
        ("cat /dev/zero > /tmp/all", "space"),
        ("fallocate -l 1G $REMUDA_SCRATCH/all", "space"),
        ("exec 3> /tmp/hidden; rm /tmp/hidden; cat /dev/zero >&3", "space"),
        ("cd /tmp; seq 5000 | xargs touch", "files"),
    ] {
        // A task that is not stopped ends by itself, with the disk full.
        let job = alice.submit(SMALL, &format!("{hog}; sleep 30; exit 7"));
        let printed = alice.call(&["wait", &job]).stderr;
        let shown = alice.show(&job);
        assert_eq!(shown["ending"]["kind"], "over_scratch", "{hog}: {shown}");
        assert_eq!(shown["ending"]["excess"]["kind"], kind, "{hog}: {shown}");
        assert_eq!(shown["ending_owner"], "limit");
        assert_has!(printed, "when its share is");
        until("the task's files are gone", || {
            fs::read_dir(cluster.agent_state("a").join("attempts")).unwrap().count() == 1
        });
    }
    cluster.open_gate("go");
    bob.call(&["wait", &neighbour]).ok();
    alice.until_node("state", "ready");
}

#[test]
fn a_task_that_fills_the_disk_elsewhere_keeps_the_results_that_the_store_refuses() {
    let sandbox = sandbox();
    ext4_disk(&sandbox);
    let agent_limits = "least_free_disk = '1M'";
    let store = "quota = '1M'".to_owned();
    let cluster = Cluster::start(sandbox, Setup { agent_limits, store, ..Setup::with_gpus(&[0]) });
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    // A file that an admin has left among the kept workspaces is in nobody's way.
    fs::write(cluster.agent_state("a").join("unsaved/copy.tar"), "").unwrap();
    let script = "head -c 2000000 /dev/urandom > model; cat /dev/zero > /tmp/all; sleep 30";
    let job = alice.submit(&format!("{SMALL} --outputs model"), script);
    assert_has!(alice.call(&["wait", &job]).stderr, "on a nearly full disk");
    let kept = cluster.agent_state("a").join("unsaved/1-0/workspace/model");
    until("the node has set the workspace aside", || kept.exists());
    assert_eq!(kept.metadata().unwrap().len(), 2_000_000);
}

#[test]
fn a_large_kept_workspace_is_shown_to_admins_and_expires_when_its_job_was_told() {
    let sandbox = sandbox();
    sandbox.small_disk("shared/state-a", "20m");
    let agent_limits = "least_free_disk = '1M'";
    let store = "quota = '1M'".to_owned();
    let mut cluster =
        Cluster::start(sandbox, Setup { agent_limits, store, ..Setup::with_gpus(&[0]) });
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let outcome = alice.run("--outputs model", "head -c 3000000 /dev/urandom > model");
    assert_has!(outcome.stderr, "keeps its workspace for 30d");
    let is_shown = || alice.json(&["nodes"]).to_string().contains("the store has not taken");
    until("the node warns of it", is_shown);

    cluster.kill_agent("a");
    let config = fs::read_to_string(cluster.sandbox.path("a.toml")).unwrap();
    cluster.sandbox.write("a.toml", config + "workspace_retention = '2s'\n");
    cluster.start_agent("a");
    until("it has expired", || !cluster.agent_state("a").join("unsaved/1-0").exists());
    until("the warning has gone", || !is_shown());
}

#[test]
fn a_task_may_use_a_disk_that_nobody_needs_until_another_has_asked_for_it() {
    let sandbox = sandbox();
    sandbox.small_disk("shared/state-a", "200m");
    let mut cluster = on_small_disk(sandbox);
    let alice = cluster.alice.clone();
    let flags = "--cpus 0.1 --memory 256M";
    let write = |megabytes: u32, then: &str| {
        format!("head -c {megabytes}000000 /dev/zero > /tmp/data && echo written && {}", gate(then))
    };
    let borrower = alice.submit(flags, &write(110, "never"));
    alice.until_log(&borrower, "written");
    cluster.kill_agent("a");
    cluster.start_agent("a");
    until("the node offers what the task has borrowed", || {
        alice.json(&["nodes"])[0]["scratch_total_bytes"].as_u64() > Some(120 << 20)
    });

    let stated = format!("{flags} --scratch 100M --wait-for-nodes");
    let owner = alice.submit(&stated, &write(70, "go"));
    alice.until_log(&owner, "written");
    assert_has!(alice.call(&["wait", &borrower]).stderr, "on a nearly full disk");

    let second = alice.submit(&stated, "true");
    alice.until_job(&second, "reason", "of scratch space free, of 100 MiB wanted");
    assert_has!(alice.json(&["why", &second]), "scratch_busy");
    assert_has!(alice.run("--scratch 1G", "true").fails_with(2), "of scratch space, of 1 GiB");
    cluster.open_gate("go");
    alice.call(&["wait", &owner, &second]).ok();
}

#[test]
fn stated_scratch_covers_the_writable_layer_and_the_images_volumes() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    // The image gets these directories, which must be where no mount of the task's covers them.
    let holder = tempfile::tempdir_in("/var/tmp").unwrap();
    let open = holder.path();
    let in_volume = open.join("volume");
    fs::create_dir(&in_volume).unwrap();
    for directory in [open, in_volume.as_path()] {
        fs::set_permissions(directory, fs::Permissions::from_mode(0o777)).unwrap();
    }
    let programs = ["/bin/sh", "/bin/sleep", "/usr/bin/head", open.to_str().unwrap()];
    let image = Image::of(&programs, &[&format!("VOLUME {}", in_volume.display())]);
    // Any three of these places hold less than the limit.
    let places = format!("/tmp $REMUDA_SCRATCH {} {}", open.display(), in_volume.display());
    let script = format!(
        "for place in {places}; do head -c 3000000 /dev/zero > $place/data || exit 7; done; sleep 60"
    );
    let job = alice.submit(&format!("--image {} --scratch 10M", image.name), &script);
    assert_has!(alice.call(&["wait", &job]).stderr, "of scratch space, when it asked for 10 MiB");

    alice.write("job.sh", "#!/bin/sh\n#SBATCH --tmp=20\ntrue\n");
    let planned = alice.json(&["submit", "--dry-run", "job.sh"]);
    assert_eq!(planned["roles"][0]["scratch_bytes"], 20 << 20);
}
