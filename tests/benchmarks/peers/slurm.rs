//! Slurm on one node, with its scheduling delays switched off.

use std::{fs, process::Command};

use remuda_harness::{Process, Sandbox, until};

use crate::{load, throughput::SLOTS};

pub struct Slurm {
    pub slurmd: Process,
    _slurmctld: Process,
    _munged: Process,
    sandbox: Sandbox,
}

/// `arguments` are split at spaces.
fn command(sandbox: &Sandbox, program: &str, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(sandbox.path(""));
    command.env("SLURM_CONF", sandbox.path("slurm.conf"));
    command
}

fn configuration(sandbox: &Sandbox) -> String {
    let root = sandbox.path("");
    let root = root.display();
    format!(
        "ClusterName=benchmark
SlurmUser=root
SlurmctldHost=localhost(127.0.0.1)
MpiDefault=none
MaxJobCount=20000
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
AuthInfo=socket={root}/munge
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmdPidFile={root}/slurmd.pid
SlurmctldPidFile={root}/slurmctld.pid
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 CPUs={SLOTS} RealMemory=8000
PartitionName=only Nodes=one Default=YES State=UP
"
    )
}

impl Slurm {
    /// Returns `None` if Slurm is not installed.
    pub fn start() -> Option<Self> {
        if !["munged", "slurmctld", "slurmd", "srun"].into_iter().all(crate::is_installed) {
            return None;
        }
        let sandbox = crate::sandbox();
        sandbox.write("slurm.conf", configuration(&sandbox));
        sandbox.write("key", uuid::Uuid::new_v4().to_string());
        sandbox.directory("state");
        sandbox.directory("spool");
        let spawn = |program, arguments: &str| {
            let mut command = command(&sandbox, program, arguments);
            Process::spawn(&mut command, &sandbox.directory("daemons"), program)
        };
        let socket = sandbox.path("munge");
        let files = "--key-file=key --pid-file=munge.pid --seed-file=seed";
        let munged =
            spawn("munged", &format!("--foreground --force {files} --socket={}", socket.display()));
        until("munge listens", || socket.exists());
        let slurmctld = spawn("slurmctld", "-D");
        let slurmd = spawn("slurmd", "-D -N one");

        let slurm = Self { slurmd, _slurmctld: slurmctld, _munged: munged, sandbox };
        until("Slurm's node is idle", || {
            let output = slurm.command("sinfo", "--noheader --format=%T").output().unwrap();
            output.stdout == b"idle\n"
        });
        Some(slurm)
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        command(&self.sandbox, program, arguments)
    }

    /// Runs one of Slurm's commands, and returns its stdout.
    fn call(&self, program: &str, arguments: &str) -> String {
        let output = self.command(program, arguments).output().unwrap();
        assert!(output.status.success(), "{program} {arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn submit_array(&self, tasks: u32, command: &str) {
        fs::write(self.sandbox.path("script"), format!("#!/bin/sh\n{command}\n")).unwrap();
        self.call("sbatch", &format!("--array=1-{tasks} --output=/dev/null script"));
    }

    /// Counts the tasks in these states, which are separated by commas.
    fn count_tasks(&self, states: &str) -> u32 {
        let listed = self.call("squeue", &format!("--noheader --array --states={states}"));
        listed.lines().count() as u32
    }

    fn is_queue_empty(&self) -> bool {
        self.call("squeue", "--noheader").is_empty()
    }

    /// Runs an array of `true`, and returns when all its tasks have succeeded.
    pub fn run_array(&self, tasks: u32) {
        self.submit_array(tasks, "true");
        load::wait_until(|| self.is_queue_empty());
        assert_eq!(self.count_tasks("failed,cancelled,node_fail"), 0);
    }

    pub fn start_sleepers(&self, tasks: u32) {
        self.submit_array(tasks, "sleep 1000");
        until("Slurm's tasks run", || self.count_tasks("running") == tasks);
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        self.call("scancel", "--user=root");
        until("Slurm's jobs have ended", || self.is_queue_empty());
    }
}
