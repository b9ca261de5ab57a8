//! Slurm's commands, as programs call them. `tests/run --slurm` compares many more with Slurm itself.

use std::fs;

use remuda_harness::{Cli, Cluster, Outcome, assert_has, until};

use crate::{cluster, gate};

/// Runs a line of bash, with Slurm's commands on its PATH.
fn shell(cluster: &Cluster, cli: &Cli, line: &str) -> Outcome {
    let links = cluster.shared("bin");
    if !links.exists() {
        cluster.admin.call(&["slurm", "link", links.to_str().unwrap()]).ok();
    }
    cli.other("/bin/bash", &["-c", &format!("PATH={}:$PATH\n{line}", links.display())]).finish()
}

#[test]
fn a_job_is_submitted_listed_and_accounted_for() {
    let cluster = cluster(&[1]);
    let alice = |line: &str| shell(&cluster, &cluster.alice, line);
    let flags = "-J '%j x' --comment=secret -G1 -t 10 -o out";
    let submitted = alice(&format!(
        "sbatch {flags} --wrap '{}; test $SLURM_TMPDIR = $REMUDA_SCRATCH && echo done; exit 3'",
        gate("go")
    ));
    assert_eq!(submitted.ok(), "Submitted batch job 1\n");
    assert_eq!(alice("sbatch --parsable -G1 --wrap true").ok(), "2\n");
    cluster.alice.until_job("1", "state", "running");
    assert_eq!(
        alice("squeue -o '%.3i %t %j %l %R %k'").ok(),
        "JOB ST NAME TIME_LIMIT NODELIST(REASON) COMMENT\n  \
           2 PD wrap UNLIMITED (Resources) (null)\n  \
           1 R %j x 10:00 a secret\n"
    );

    let bob = cluster.add_user("bob", 42_421);
    assert_eq!(shell(&cluster, &bob, "squeue -h -j 1 -o '%u %k %Z'").ok(), "alice (null) (null)\n");
    assert_has!(shell(&cluster, &bob, "scancel 1").fails_with(1), "Access/permission denied");
    assert_has!(shell(&cluster, &bob, "scontrol requeue 1").fails_with(1), "permission denied");

    cluster.open_gate("go");
    cluster.alice.call(&["wait", "2"]).ok();
    assert_eq!(cluster.alice.read("out"), "done\n");
    assert_eq!(alice("sacct -nXP -o JobID,State,ExitCode").ok(), "1|FAILED|3:0\n2|COMPLETED|0:0\n");
    assert_eq!(shell(&cluster, &bob, "sacct -n").ok(), "");
    assert_eq!(alice("squeue -h").ok(), "");
    assert_eq!(
        alice("squeue -j 9").fails_with(1),
        "slurm_load_jobs error: Invalid job id specified\n"
    );
}

#[test]
fn single_tasks_of_an_array_are_cancelled_signalled_and_requeued() {
    let cluster = cluster(&[1]);
    let alice = |line: &str| shell(&cluster, &cluster.alice, line);
    let script = "trap 'exit 0' USR1; echo try ${SLURM_RESTART_COUNT:-0}; sleep 600 & wait";
    cluster.alice.write("task.sh", format!("#!/bin/sh\n{script}\n"));
    alice("sbatch -G1 -a 0-4 -o out-%a task.sh").ok();
    let until_try = |task: u32, number: u32| {
        until("the task runs", || {
            let output =
                fs::read_to_string(cluster.shared(&format!("out-{task}"))).unwrap_or_default();
            output.ends_with(&format!("try {number}\n"))
                && alice(&format!("squeue -h -j 1_{task} -o %t")).ok() == "R\n"
        });
    };
    until_try(0, 0);
    alice("scancel 1_1 '1_[3-4]'").ok();
    assert_eq!(alice("squeue -h -o '%i %t'").ok(), "1_[2] PD\n1_0 R\n");
    alice("scontrol requeue 1_0").ok();
    until_try(0, 1);
    // This number is the task's `SLURM_JOB_ID`.
    alice("scancel 10000000").ok();
    until_try(2, 0);
    alice("scancel --batch -s USR1 1_2").ok();
    cluster.alice.until_job("1", "state", "cancelled");
    assert_eq!(
        alice("sacct -nXP -j 1 -o JobID,State | sed 's/ by.*//'").ok(),
        "1_0|CANCELLED\n1_1|CANCELLED\n1_2|COMPLETED\n1_3|CANCELLED\n1_4|CANCELLED\n"
    );
}

#[test]
fn a_command_line_that_names_nothing_or_fails_changes_no_job() {
    let cluster = cluster(&[0]);
    let alice = |line: &str| shell(&cluster, &cluster.alice, line);
    alice("sbatch --begin now+1hour --wrap true").ok();
    for line in [
        "scancel -u alice ''",
        "scancel -t PD ,",
        "scancel --me -p ''",
        "scancel -u nosuchuser",
        "scontrol hold ''",
        "scontrol requeuehold 1",
        "scontrol update jobid=1 nice-=5",
        "scontrol update jobid=2 jobid=1 nice=5",
    ] {
        alice(line).fails_with(1);
    }
    alice("scancel --me -u root").ok();
    assert_eq!(alice("squeue -h -o '%t %r %y'").ok(), "PD BeginTime 0\n");
    alice("SCANCEL_BATCH=false scancel -s KILL 1").ok();
    assert_eq!(alice("squeue -h").ok(), "");
}

#[test]
fn srun_outside_a_job_runs_a_step_on_two_nodes() {
    let cluster = cluster(&[0, 0]);
    let line =
        "echo in | srun -N2 -l sh -c 'read word; echo $word \"$0\"; exit $SLURM_PROCID' '$x'";
    let outcome = shell(&cluster, &cluster.alice, line);
    let mut lines: Vec<_> = outcome.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0: in $x", "1: in $x"]);
    assert_eq!(outcome.code, Some(1));
}

#[test]
fn an_outage_has_slurms_words_so_that_no_client_takes_its_job_for_gone() {
    let mut cluster = cluster(&[0]);
    shell(&cluster, &cluster.alice, "sbatch -H --wrap true").ok();
    cluster.coordinator.kill();
    for (line, code, start) in [
        ("squeue -h -j 1", 1, "slurm_load_jobs error: "),
        ("scontrol show job 1", 1, "slurm_load_jobs error: "),
        ("sbatch --wrap true", 1, "sbatch: error: Batch job submission failed: "),
        ("scancel 1", 8, "scancel: error: Kill job error on job id 1: "),
        ("sinfo", 1, "slurm_load_partitions: "),
    ] {
        let message = shell(&cluster, &cluster.alice, line).fails_with(code);
        assert!(
            message.starts_with(&format!("{start}Unable to contact slurm controller")),
            "{message}"
        );
    }
}

#[test]
fn links_never_replace_another_program() {
    let cluster = cluster(&[]);
    let directory = cluster.shared("bin");
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("squeue"), "Slurm's own").unwrap();
    let link = || cluster.admin.call(&["slurm", "link", directory.to_str().unwrap()]);
    assert_has!(link().fails_with(2), "squeue is there already");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    fs::remove_file(directory.join("squeue")).unwrap();
    link().ok();
    link().ok();
}
