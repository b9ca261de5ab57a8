//! What is kept of a job's work: its outputs, and when and where they are saved.

use std::fs;

use nix::sys::signal::Signal;
use remuda_harness::{Setup, assert_has, until};

use super::store::stand_in_s3::{Addressing, Keys, StandInS3};
use crate::{SMALL, cluster, cluster_with, gate, noise};

#[test]
fn what_a_job_writes_in_its_workspace_is_kept_with_no_outputs_named() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write("data.txt", "unchanged");
    alice.write("notes.txt", "first\n");
    alice.write(
        "train.sh",
        "mkdir out __pycache__; echo weights > out/model; echo more >> notes.txt; touch __pycache__/x",
    );
    let trained = alice.call(&["run", "--", "sh", "train.sh"]);
    assert_has!(alice.call(&["fetch", "1"]).stderr, "fetched 2 files");
    assert_eq!(alice.read("outputs-1/out/model"), "weights\n");
    assert_eq!(alice.read("outputs-1/notes.txt"), "first\nmore\n");
    for printed in
        [trained.stderr, alice.call(&["wait", "1"]).stderr, alice.call(&["show", "1"]).ok()]
    {
        assert_has!(printed, "`remuda fetch 1` brings the files that it wrote");
    }
    assert_eq!(alice.run("--input job:1", "cat out/model").ok(), "weights\n");

    alice.run("--upload .", "echo partial > model; exit 3").fails_with(3);
    alice.call(&["fetch", "3", "failed"]).ok();
    assert_eq!(alice.read("failed/model"), "partial\n");

    let reader = alice.run("--upload .", "mkdir __pycache__; touch __pycache__/x; cat data.txt");
    assert!(!reader.stderr.contains("remuda fetch"), "{}", reader.stderr);
    let stored = alice.json(&["files"]);
    let of_reader = stored["jobs"].as_array().unwrap().iter().find(|job| job["job"] == 4);
    assert_eq!(of_reader.unwrap()["outputs_bytes"], 0);

    alice.write("job.sh", "#!/bin/sh\n#SBATCH -J train\necho weights > model; echo done\n");
    alice.call(&["run", "--upload", ".", "job.sh"]).ok();
    alice.call(&["fetch", "5", "batch"]).ok();
    assert_eq!(
        [alice.read("batch/model"), alice.read("batch/slurm-5.out")],
        ["weights\n", "done\n"]
    );
}

#[test]
fn a_misnamed_output_loses_nothing_and_an_uploaded_file_does_not_stand_in_for_it() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write("model.pt", "last week's");
    let outcome = alice.run("--upload . --outputs model.pt", "echo new > modle.pt");
    assert_has!(alice.call(&["fetch", "1", "got"]).fails_with(1), "has left nothing of model.pt");
    assert_has!(outcome.stderr, "model.pt is from before the job");
    assert_eq!(alice.read("got/modle.pt"), "new\n");
    assert!(!alice.directory.join("got/model.pt").exists());
}

#[test]
fn the_next_job_has_the_gpu_while_results_are_saved_and_a_dependant_waits_for_them() {
    let keys = Keys::new("key", "secret", None);
    let s3 = StandInS3::start(Addressing::Path, keys.clone());
    let store = format!(
        "s3 = {{ endpoint = '{}', bucket = 'files', access_key = 'key', secret_key = 'secret' }}",
        s3.url()
    );
    let cluster = cluster_with(Setup { store, ..Setup::with_gpus(&[1]) });
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let go = gate(cluster.shared("go").to_str().unwrap());
    let first =
        alice.submit("--gpus 1 --outputs model", &format!("echo up; {go}; echo weights > model"));
    let dependant = alice.submit(&format!("{SMALL} --input job:{first}"), "cat model");
    alice.until_log(&first, "up");
    let next = alice.submit("--gpus 1", "echo on the GPU");

    // The store takes nothing while its keys are refused.
    s3.accept_only(Keys::new("other", "other", None));
    cluster.open_gate("go");
    alice.until_job(&next, "state", "succeeded");
    alice.until_job(&first, "reason", "saving its files");
    assert_eq!(alice.show(&dependant)["state"], "pending");

    s3.accept_only(keys);
    assert_eq!(alice.call(&["attach", &dependant]).ok(), "weights\n");
    assert_eq!(alice.show(&first)["tasks"][0]["gpus"].as_array().unwrap().len(), 1);
}

#[test]
fn past_the_quota_a_job_succeeds_and_its_node_stores_the_results_once_there_is_room() {
    let store = "quota = '4M'".to_owned();
    let mut cluster = cluster_with(Setup { store, ..Setup::with_gpus(&[0]) });
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write("filler", noise(1, 3_000_000));
    alice.run("--input filler", "true").ok();
    let outcome = alice.run("--outputs out", "head -c 3000000 /dev/urandom > out; cksum < out");
    let kept = cluster.agent_state("a").join("unsaved/2-0");
    assert_has!(outcome.stderr, "over their quota");
    assert_has!(outcome.stderr, kept.display());
    let checksum = outcome.ok();
    assert_has!(alice.call(&["fetch", "2"]).fails_with(1), "are not in the store");
    assert_has!(alice.run("--input job:2", "true").fails_with(125), "are not in the store");

    // Neither its age nor a restart of the agent removes the only copy.
    until("the node has set it aside", || kept.join("workspace/out").exists());
    cluster.admin.other("touch", &["-d", "30 days ago", kept.to_str().unwrap()]).finish().ok();
    cluster.kill_agent("a");
    cluster.start_agent("a");
    alice.call(&["files", "delete", "1"]).ok();
    until("the node has stored it", || alice.call(&["fetch", "2", "got"]).code == Some(0));
    assert_eq!(alice.other("sh", &["-c", "cksum < got/out"]).finish().ok(), checksum);
    until("the node has removed its copy", || !kept.exists());

    alice.run("--outputs out", "head -c 3000000 /dev/urandom > out").ok();
    let unwanted = cluster.agent_state("a").join("unsaved/4-0");
    until("the node has set it aside", || unwanted.exists());
    alice.call(&["files", "delete", "4"]).ok();
    until("the node has dropped it", || !unwanted.exists());
}

#[test]
fn the_results_of_a_node_that_was_given_up_are_stored_when_it_returns() {
    let cluster = cluster_with(Setup {
        coordinator_limits: "suspect_after = '4s'\nlost_after = '6s'",
        ..Setup::with_gpus(&[0])
    });
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let job = alice
        .submit("--on-node-loss fail --outputs model", "echo weights > model; echo up; sleep 600");
    alice.until_log(&job, "up");
    cluster.agents["a"].signal(Signal::SIGSTOP);
    alice.call(&["wait", &job]).fails_with(125);
    cluster.agents["a"].signal(Signal::SIGCONT);
    until("the node has stored it", || alice.call(&["fetch", &job, "got"]).code == Some(0));
    assert_eq!(alice.read("got/model"), "weights\n");
}

#[test]
fn in_a_shared_directory_an_older_file_is_no_output() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    alice.write("model.pt", "last week's");
    alice.write("out/old", "last week's");
    // A file server's clock may be ahead of the node's.
    alice.other("touch", &["-d", "1 hour", "model.pt"]).finish().ok();
    alice.other("chmod", &["777", "out"]).finish().ok();
    let outcome = alice.run("--outputs model.pt", "true");
    assert_has!(alice.call(&["fetch", "1", "one"]).fails_with(1), "has left nothing of model.pt");
    assert_has!(outcome.stderr, "model.pt is from before the job");

    // The second attempt does not repeat the work of the first, which is the job's all the same.
    let script = "[ -e out/first ] || { echo 1 > out/first; exit 1; }; echo 2 > out/second; touch -d '1 hour ago' out/second";
    alice.run("--retries 1 --retry-delay 0s --outputs out", script).ok();
    alice.call(&["fetch", "2", "two"]).ok();
    let mut names: Vec<_> = fs::read_dir(cluster.shared("two/out"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    names.sort();
    assert_eq!(names, ["first", "second"]);
}

#[test]
fn in_a_shared_directory_no_two_tasks_collect_the_same_path() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let script = "echo $REMUDA_TASK_INDEX > result-$REMUDA_TASK_INDEX";
    for pattern in ["result", "result-*", "result-%a*"] {
        let refused = alice.run(&format!("{SMALL} --array 0-1 --outputs {pattern}"), script);
        assert_has!(refused.fails_with(2), "`%a`");
    }
    alice.run(&format!("{SMALL} --array 0-1 --outputs result-%a"), script).ok();
    assert_has!(alice.call(&["fetch", "1", "got"]).stderr, "fetched 2 files");
    assert_eq!([alice.read("got/0/result-0"), alice.read("got/1/result-1")], ["0\n", "1\n"]);

    let first = alice.submit("--hold --outputs runs/model.pt", "true");
    for flags in ["--outputs runs/model.pt", "--outputs runs", "--outputs runs/*.pt"] {
        assert_has!(
            alice.run(flags, "true").fails_with(2),
            "job 2 has not ended and also collects"
        );
    }
    for flags in
        ["--outputs runs/%j.pt".to_owned(), format!("--outputs runs/model.pt --after-any {first}")]
    {
        alice.submit(&format!("--hold {flags}"), "true");
    }
}
