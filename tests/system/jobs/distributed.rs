//! Roles, and tasks that train together.

use std::{fs, process::Command};

use remuda_harness::{Setup, assert_has};
use serde_json::Value;

use crate::{SMALL, cluster, cluster_with, gate};

#[test]
fn roles_find_each_other_and_the_auxiliary_one_is_stopped() {
    let cluster = cluster(&[1, 1]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write(
        "talk.py",
        r#"
import json, os, socket, time
env = os.environ
if env["REMUDA_ROLE"] == "ps":
    server = socket.create_server((env["REMUDA_ADDRESS"], int(env["REMUDA_PORT"])))
    while True:
        peer = server.accept()[0]
        peer.sendall(b"ps heard " + peer.recv(99))
        peer.close()
config = json.loads(env["TF_CONFIG"])
assert config["cluster"]["ps"] == [env["REMUDA_PEERS_PS"]]
assert env["JAX_COORDINATOR_ADDRESS"].startswith(env["MASTER_ADDR"] + ":")
while (ps := socket.socket()).connect_ex(("ps-0", int(env["REMUDA_PEERS_PS"].split(":")[1]))):
    time.sleep(0.05)
ps.sendall(f"{config['task']['type']} {config['task']['index']} of {env['PET_NNODES']}".encode())
open(f"said-{env['REMUDA_TASK_INDEX']}", "wb").write(ps.recv(99) + b"\n")
"#,
    );
    alice.write(
        "job.yaml",
        "
outputs: said-*
cpus: 0.1
memory: 128M
command: /usr/bin/python3 talk.py
roles:
  ps: {auxiliary: true}
  worker: {replicas: 2, gpus: 1}
  report: {after: worker, command: cat said-0 said-1}
",
    );
    let outcome = alice.call(&["run", "job.yaml"]);
    assert_has!(outcome.stderr, "since the job would not find `talk.py`");
    assert_eq!(
        outcome.ok(),
        "[report.0] ps heard worker 0 of 2\n[report.0] ps heard worker 1 of 2\n"
    );
    let tasks = alice.show("1")["tasks"].take();
    assert_ne!(tasks[1]["node"], tasks[2]["node"]);
    assert!(tasks.as_array().unwrap().iter().all(|task| task["state"] == "succeeded"), "{tasks}");
}

#[test]
fn a_gang_restarts_together_from_the_checkpoint_of_its_first_task() {
    let cluster = cluster(&[1, 1]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let saved = cluster.shared("saved").display().to_string();
    let script = format!(
        "case $REMUDA_ATTEMPT.$REMUDA_TASK_INDEX in
         1.0) echo step 5 > $REMUDA_CHECKPOINT/state; echo junk > $REMUDA_SCRATCH/junk; touch {saved}; sleep 600;;
         1.1) {}; exit 7;;
         *) cat ckpt/state; ls $REMUDA_SCRATCH;;
         esac",
        gate(&saved)
    );
    let outcome = alice
        .run(&format!("{SMALL} --nodes 2 --retries 1 --retry-delay 1s --checkpoint ckpt"), &script)
        .ok();
    assert_has!(outcome, "[main.0] step 5\n");
    assert_has!(outcome, "[main.1] step 5\n");
    assert!(!outcome.contains("junk"));
    assert_eq!(alice.show("1")["retries"], 1);
}

#[test]
fn what_one_task_replaces_in_a_checkpoint_no_other_brings_back() {
    let cluster = cluster(&[0, 0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let up = cluster.shared("up").display().to_string();
    let script = format!(
        "n=$REMUDA_ATTEMPT; [ $n = 4 ] && exec echo ck/* $(cat ck/latest/w)
         [ $NODE_RANK = 1 ] && touch {up}$n && exec sleep 600
         {}; rm -rf ck/step-*; mkdir ck/step-$n; echo $n > ck/step-$n/w; ln -sfn step-$n ck/latest; exit 1",
        gate(&format!("{up}$n"))
    );
    let outcome = alice
        .run(&format!("{SMALL} --nodes 2 --retries 3 --retry-delay 0s --checkpoint ck"), &script)
        .ok();
    for task in 0..2 {
        assert_has!(outcome, format!("[main.{task}] ck/latest ck/step-3 3\n"));
    }
}

#[test]
fn a_later_stage_gets_the_last_checkpoint_and_what_each_task_has_written() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    for name in ["out/0", "out/1", "out/ps"] {
        alice.write(name, "old\n");
    }
    alice.write("job.yaml", r#"
workspace: {upload: .}
checkpoint: ck
outputs: out
cpus: 0.1
memory: 64M
roles:
  first: {command: echo final > ck/w}
  write: {after: first, replicas: 2, command: "echo new > out/$REMUDA_TASK_INDEX; ln -s $REMUDA_TASK_INDEX out/best"}
  read: {after: write, replicas: 2, command: "[ $NODE_RANK = 0 ] || cat ck/w out/0 out/1 > out/seen"}
"#);
    alice.call(&["run", "job.yaml"]).ok();
    assert_has!(
        alice.call(&["fetch", "1", "got"]).stderr,
        "several tasks have left 1 path, such as out/best"
    );
    assert_eq!(
        ["0", "1", "ps", "seen"].map(|name| alice.read(&format!("got/out/{name}"))),
        ["new\n", "new\n", "old\n", "final\nnew\nnew\n"]
    );
    assert_eq!(fs::read_link(alice.directory.join("got/out/best")).unwrap().as_os_str(), "0");
}

#[test]
fn a_task_gets_its_nodes_infiniband_devices_and_variables() {
    let devices = tempfile::tempdir().unwrap();
    for name in ["uverbs0", "rdma_cm", "umad0"] {
        // Each stand-in is /dev/null under another name.
        let mut mknod = Command::new("mknod");
        mknod.args(["-m", "666"]).arg(devices.path().join(name)).args(["c", "1", "3"]);
        assert!(mknod.status().unwrap().success());
    }
    let agent_keys =
        format!("infiniband = {:?}\nenv = {{ NCCL_IB_HCA = 'mlx5_0' }}\n", devices.path());
    let cluster = cluster_with(Setup { agent_keys, ..Setup::with_gpus(&[0]) });
    let outcome = cluster.alice.with_env("NCCL_IB_HCA", "of-the-login-node").run(
        "",
        "ls /dev/infiniband; echo $NCCL_IB_HCA > /dev/infiniband/uverbs0 && echo $NCCL_IB_HCA",
    );
    assert_eq!(outcome.ok(), "rdma_cm\nuverbs0\nmlx5_0\n");
}

#[test]
#[ignore = "needs PyTorch: tests/run --torch"]
fn torchrun_spans_two_nodes_is_preempted_and_resumes() {
    let cluster = cluster(&[1, 1]);
    cluster.apply_policy("min_run = 0\nclasses.default = {}\nclasses.urgent.priority = 1");
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write(
        "train.py",
        fs::read(crate::jobs::examples::example_directory("torchrun").join("train.py")).unwrap(),
    );
    let path = format!("PATH={}/bin:/usr/bin:/bin", std::env::var("TORCH_ENVIRONMENT").unwrap());
    let train = |steps: &str, pause: &str| {
        let flags =
            "submit --nodes 2 --gpus 1 --memory 3G --checkpoint checkpoint --outputs result.json";
        let mut arguments: Vec<&str> = flags.split(' ').collect();
        arguments.extend([
            "--env", &path, "--", "torchrun", "train.py", "--steps", steps, "--pause", pause,
        ]);
        alice.call(&arguments).ok().trim().to_owned()
    };
    let result = |job: &str| {
        alice.call(&["wait", job]).ok();
        alice.call(&["fetch", job]).ok();
        serde_json::from_str::<Value>(&alice.read(&format!("outputs-{job}/result.json"))).unwrap()
    };

    let job = train("300", "0.05");
    alice.until_log(&job, "step 50:");
    alice.run("--class urgent --gpus 1", "true").ok();
    let resumed = result(&job);
    assert_eq!(alice.show(&job)["preemptions"], 1);
    let log = alice.call(&["logs", &job]).ok();
    let step = resumed["resumed_at"].as_u64().unwrap();
    assert!((50..300).contains(&step), "{resumed}");
    for rank in 0..2 {
        assert_has!(log, format!("[main.{rank}] rank {rank} of 2 starts at step {step}"));
    }

    let undisturbed = result(&train("300", "0"));
    assert_eq!(undisturbed["resumed_at"], 0);
    assert_eq!(resumed["weights"], undisturbed["weights"]);
    let [before, after] = ["untrained_loss", "loss"].map(|key| resumed[key].as_f64().unwrap());
    assert!(after < before / 10.0, "{resumed}");
    println!("{resumed}");
}
