//! Jobs on real GPUs. These tests need Docker and nats-server.

use std::process::Command;

use tempfile::TempDir;

use crate::programs::{Process, json, output, remuda, wait_until};

const HOLD_GPU_MEMORY: &str = include_str!("../hardware-kit/jobs/hold_gpu_memory.py");

/// A `remuda dev` with this machine's GPUs. Fields are dropped in order, so the directory goes last.
struct Cluster {
    _process: Process,
    directory: TempDir,
}

impl Cluster {
    fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let mut command = remuda();
        command.args(["dev", "--port", "0", "--dir"]).arg(directory.path().join("dev"));
        // Otherwise the user's own commands would go to this cluster from now on.
        command.env("XDG_STATE_HOME", directory.path()).current_dir(&directory);
        let mut process = Process::spawn(&mut command);
        process.wait_for_output("its login is");
        Self { _process: process, directory }
    }

    fn remuda(&self, arguments: &[&str]) -> Command {
        let mut command = remuda();
        command.args(arguments).current_dir(&self.directory);
        command.env("REMUDA_CONFIG", self.directory.path().join("dev/client.toml"));
        command
    }

    /// Runs a job with this many GPUs, and returns what it prints.
    fn run(&self, gpus: &str, script: &str) -> String {
        output(&mut self.remuda(&["run", "--gpus", gpus, "--", "sh", "-c", script]))
    }
}

#[test]
#[ignore = "needs NVIDIA GPUs"]
fn a_job_sees_its_own_gpu_and_no_other() {
    let cluster = Cluster::start();
    let script = "echo $REMUDA_GPUS; nvidia-smi --query-gpu=uuid --format=csv,noheader";
    let printed = cluster.run("1", script);
    let (given, seen) = printed.split_once('\n').unwrap();
    assert_eq!(seen.trim(), given);

    // nvidia-smi fails where it finds no GPU.
    let printed = cluster.run("0", "nvidia-smi -L || true");
    assert!(!printed.contains("GPU-"), "{printed}");
}

#[test]
#[ignore = "needs idle NVIDIA GPUs"]
fn a_process_is_its_jobs_or_else_an_outsiders() {
    let cluster = Cluster::start();
    let hold_a_gib = ["-c", HOLD_GPU_MEMORY, "1024"];
    let mut submit = cluster.remuda(&["submit", "--gpus", "1", "--", "python3"]);
    let job = output(submit.args(hold_a_gib));
    wait_until("the job is charged", || {
        json(&mut cluster.remuda(&["top"]))[0]["gpu_memory_used_bytes"].as_u64() >= Some(1 << 30)
    });
    let gpus = output(&mut cluster.remuda(&["gpus"]));
    assert!(!gpus.contains("pid"), "{gpus}");
    output(&mut cluster.remuda(&["cancel", "--kill", job.trim()]));

    let mut outsider = Process::spawn(Command::new("python3").args(hold_a_gib));
    outsider.wait_for_output("holding");
    let named = format!("pid {})", outsider.id());
    wait_until("its GPU is withheld", || output(&mut cluster.remuda(&["gpus"])).contains(&named));
}
