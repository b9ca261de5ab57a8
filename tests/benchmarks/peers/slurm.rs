//! Slurm on one node of 16 slots, with its scheduling delays switched off.

use std::{
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use remuda_harness::{Process, Sandbox, until};

pub struct Slurm {
    pub slurmd: Process,
    _others: [Process; 2],
    sandbox: Sandbox,
}

fn command(sandbox: &Sandbox, program: &str, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(sandbox.path(""));
    command.env("SLURM_CONF", sandbox.path("slurm.conf"));
    command
}

impl Slurm {
    pub fn start() -> Option<Self> {
        ["munged", "slurmctld", "slurmd", "srun"]
            .into_iter()
            .all(crate::is_installed)
            .then_some(())?;
        let sandbox = crate::sandbox();
        let path = |name| sandbox.path(name).display().to_string();
        let settings = [
            "ClusterName=benchmark SlurmUser=root SlurmctldHost=localhost(127.0.0.1) MpiDefault=none",
            "SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides",
            "ProctrackType=proctrack/pgid TaskPlugin=task/none",
            "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0",
            &format!("AuthInfo=socket={} StateSaveLocation={}", path("munge"), path("state")),
            &format!("SlurmdSpoolDir={} SlurmdPidFile={}", path("spool"), path("slurmd.pid")),
            &format!("SlurmctldPidFile={}", path("slurmctld.pid")),
        ];
        let machines = "NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=8000\n\
            PartitionName=only Nodes=one Default=YES State=UP\n";
        sandbox.write("slurm.conf", settings.join(" ").replace(' ', "\n") + "\n" + machines);
        sandbox.write("key", uuid::Uuid::new_v4().to_string());
        let spawn = |program, arguments: &str| {
            Process::spawn(
                &mut command(&sandbox, program, arguments),
                &sandbox.folder("daemons"),
                program,
            )
        };
        let files = format!(
            "--key-file=key --pid-file=munge.pid --seed-file=seed --socket={}",
            path("munge")
        );
        let munge = spawn("munged", &format!("--foreground --force {files}"));
        until("munge listens", || sandbox.path("munge").exists());
        for folder in ["state", "spool"] {
            sandbox.folder(folder);
        }
        let controller = spawn("slurmctld", "-D");
        let slurmd = spawn("slurmd", "-D -N one");
        let slurm = Self { slurmd, _others: [controller, munge], sandbox };
        until("Slurm's node is idle", || {
            slurm.call("sinfo", "--noheader --format=%T").trim() == "idle"
        });
        Some(slurm)
    }

    pub fn call(&self, program: &str, arguments: &str) -> String {
        String::from_utf8(command(&self.sandbox, program, arguments).output().unwrap().stdout)
            .unwrap()
    }

    pub fn srun_to_start(&self) -> Duration {
        let began = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
        Duration::from_secs_f64(self.call("srun", "date +%s.%N").trim().parse().unwrap()) - began
    }

    pub fn start_sleepers(&self, count: usize) {
        self.sandbox.write("sleeper", "#!/bin/sh\nsleep 1000\n");
        self.call("sbatch", &format!("--array=1-{count} --output=/dev/null sleeper"));
        until("they run", || {
            self.call("squeue", "--noheader --states=running").lines().count() == count
        });
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        self.call("scancel", "--user=root");
        until("Slurm's jobs have ended", || self.call("squeue", "--noheader").is_empty());
    }
}
