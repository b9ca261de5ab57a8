//! The tasks of a gang that share a node.

use remuda_harness::{assert_has, until};
use stand_in_nvml::Script;

use crate::{SMALL, cluster, gate};

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn tasks_on_one_node_share_one_bounded_shm_that_is_new_for_each_attempt() {
    let cluster = cluster(&[2]);
    let script = format!(
        "touch /dev/shm/$REMUDA_ATTEMPT.$REMUDA_TASK_INDEX
         {}; {}
         [ $REMUDA_ATTEMPT = 2 ] && echo $(ls /dev/shm) $(df -k --output=size /dev/shm | tail -1)",
        gate("/dev/shm/$REMUDA_ATTEMPT.0"),
        gate("/dev/shm/$REMUDA_ATTEMPT.1"),
    );
    let flags = format!("{SMALL} --replicas 2 --gpus 1 --retries 1 --retry-delay 0s");
    let printed = cluster.alice.run(&flags, &script).ok();
    assert_eq!(sorted_lines(&printed), ["[main.0] 2.0 2.1 131072", "[main.1] 2.0 2.1 131072"]);

    let directory = cluster.agent_state("a").join("shm");
    until("the memory is freed", || directory.read_dir().unwrap().next().is_none());
    assert_eq!(cluster.alice.run("", "ls /dev/shm").ok(), "");
}

#[test]
fn tasks_on_one_node_may_open_each_others_gpus_and_cuda_selects_their_own() {
    let cluster = cluster(&[3]);
    let flags = format!("{SMALL} --replicas 2 --gpus 1");
    let printed = cluster.alice.run(&flags, "echo $CUDA_VISIBLE_DEVICES $NCCL_SOCKET_IFNAME").ok();
    assert_eq!(sorted_lines(&printed), ["[main.0] GPU-a0 =lo", "[main.1] GPU-a1 =lo"]);
    for create in cluster.docker.creates() {
        let devices = create["HostConfig"]["Devices"].to_string();
        let has = |minor| devices.contains(&format!("/dev/nvidia{minor}"));
        assert_eq!([0, 1, 2].map(has), [true, true, false]);
    }

    let chosen = format!("{flags} --env NCCL_SOCKET_IFNAME=ib0");
    assert_has!(cluster.alice.run(&chosen, "echo $NCCL_SOCKET_IFNAME").ok(), "[main.0] ib0\n");
    // A lone task has a network of its own, without the node's interfaces.
    let alone = cluster.alice.with_env("NCCL_SOCKET_IFNAME", "ib0");
    assert_eq!(alone.run("--gpus 1", "echo $NCCL_SOCKET_IFNAME").ok(), "\n");
}

#[test]
fn the_gpu_of_a_task_that_has_ended_is_withheld_while_its_neighbour_uses_it() {
    let cluster = cluster(&[2]);
    let script = format!("{}; [ $REMUDA_TASK_INDEX = 1 ] || {}", gate("second"), gate("first"));
    let job = cluster.alice.submit(&format!("{SMALL} --replicas 2 --gpus 1"), &script);
    let mut gpus = Script::with_gpus("a", 2);
    gpus.gpus[1].processes = vec![(cluster.pid_of(&job), 1 << 30)];
    cluster.script_gpus("a", &gpus);
    cluster.open_gate("second");
    cluster.alice.until_gpu(1, "reason", "still used by");

    cluster.script_gpus("a", &Script::with_gpus("a", 2));
    let other = cluster.alice.submit(&format!("{SMALL} --gpus 1"), &gate("never"));
    cluster.alice.until_job(&other, "state", "running");
    cluster.script_gpus("a", &gpus);
    assert_has!(cluster.alice.until_job(&job, "state", "failed")["reason"], "1 GiB of GPU memory");
    assert_eq!(cluster.alice.show(&other)["state"], "running");
}
