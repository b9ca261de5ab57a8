//! A job behaves as the same command does in its user's shell.

use std::{fs, os::unix::fs::PermissionsExt};

use remuda_harness::{Cli, Cluster, Image, Outcome, Setup, assert_has};
use serde_json::json;

use crate::{cluster, cluster_with, gate};

/// Runs a line of bash in which `remuda` is the program under test.
pub fn in_bash(cli: &Cli, line: &str) -> Outcome {
    let script = format!("remuda() {{ {} \"$@\"; }}\n{line}", cli.binary.display());
    cli.other("/bin/bash", &["-c", &script]).finish()
}

fn mode_of(cluster: &Cluster, name: &str) -> u32 {
    fs::metadata(cluster.shared(name)).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_jobs_files_and_its_output_follow_the_submitters_umask() {
    let cluster = cluster(&[0]);
    cluster.alice.write(
        "private.sbatch",
        "#!/bin/bash\n#SBATCH --output=umask.log\numask\ntouch private.txt\numask 027; srun sh -c umask\n",
    );
    in_bash(&cluster.alice, "umask 077; remuda run private.sbatch").ok();
    assert_eq!(cluster.alice.read("umask.log"), "0077\n0027\n");
    assert_eq!(["umask.log", "private.txt"].map(|name| mode_of(&cluster, name)), [0o600; 2]);

    assert_eq!(in_bash(&cluster.alice, "umask 777; remuda run -- sh -c umask").ok(), "0777\n");
    in_bash(&cluster.alice, "umask 002; remuda run -- touch for-the-group").ok();
    assert_eq!(mode_of(&cluster, "for-the-group"), 0o664);
}

#[test]
fn a_job_inherits_soft_limits_and_may_raise_them_as_on_the_host() {
    let cluster = cluster(&[0]);
    let printed = in_bash(
        &cluster.alice,
        "ulimit -S -s 4096 -n 777 -c 12
         remuda run -- bash -ec 'ulimit -s; ulimit -n; ulimit -c; ulimit -s unlimited; ulimit -s'",
    );
    assert_eq!(printed.ok(), "4096\n777\n12\nunlimited\n");

    // The Docker proxy gives each container a hard limit of 4096.
    let above_the_hard_limit = "ulimit -S -n 5000; remuda run -- sh -c 'ulimit -n'";
    assert_eq!(in_bash(&cluster.alice, above_the_hard_limit).ok(), "4096\n");
}

#[test]
fn an_admin_keeps_a_login_hosts_limit_from_jobs() {
    let agent_keys = "limits_not_inherited = ['nofile', 'cpu']".to_owned();
    let cluster = cluster_with(Setup { agent_keys, ..Setup::with_gpus(&[0]) });
    let line =
        "ulimit -S -n 777 -t 600 -s 4096; remuda run -- sh -c 'ulimit -n; ulimit -t; ulimit -s'";
    assert_eq!(in_bash(&cluster.alice, line).ok(), "4096\nunlimited\n4096\n");
}

#[test]
fn a_job_has_a_tmpdir_and_sees_the_cpus_that_it_was_given() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.with_env("TMPDIR", "/run/user/1000");
    let script = "touch $TMPDIR/a; echo $TMPDIR; nproc
        /usr/bin/python3 -c 'import os; print(len(os.sched_getaffinity(0)))'";
    for flags in ["--cpus 1", "--cpus 0.25"] {
        assert_eq!(alice.run(flags, script).ok(), "/tmp\n1\n1\n", "{flags}");
    }
    alice.write("one.sbatch", "#!/bin/bash\n#SBATCH --cpus-per-task=1\nnproc\n");
    assert_eq!(alice.call(&["run", "one.sbatch"]).ok(), "1\n");
}

#[test]
fn an_ending_distinguishes_a_signal_from_an_exit_code() {
    let cluster = cluster(&[0]);
    for (script, ending, words) in [
        (
            "kill -9 $$",
            json!({ "kind": "exited", "code": 137, "signal": 9 }),
            "killed by signal 9 (SIGKILL)",
        ),
        ("exit 137", json!({ "kind": "exited", "code": 137 }), "exited with code 137"),
    ] {
        let job = cluster.alice.submit("", script);
        let waited = cluster.alice.call(&["wait", &job]);
        assert_has!(format!("{}{}", waited.stdout, waited.stderr), words);
        assert_eq!(waited.code, Some(137));
        assert_eq!(cluster.alice.show(&job)["ending"], ending);
    }
    assert_has!(cluster.alice.run("", "kill -SEGV $$").fails_with(139), "(SIGSEGV)");
}

#[test]
fn running_out_of_memory_is_recognised_without_dockers_flag() {
    let cluster = cluster(&[0]);
    let job = cluster.alice.submit("--memory 32M", &format!("{}; exec tail /dev/zero", gate("go")));
    cluster.alice.until_job(&job, "state", "running");
    cluster.docker.hide_oom_flag();
    cluster.open_gate("go");
    let failed = cluster.alice.until_job(&job, "state", "failed");
    assert_eq!(failed["reason"], "out of memory (limit 32 MiB)");
}

#[test]
fn entrypoint_overrides_an_images_own() {
    let cluster = cluster(&[0]);
    let server = Image::with_shell(&[r#"ENTRYPOINT ["/bin/sh", "-c", "echo server; exit 2"]"#]);
    let run =
        |rest: &[&str]| cluster.alice.call(&[&["run", "--image", &server.name], rest].concat());
    assert_eq!(run(&["--", "/bin/sh", "-c", "echo mine"]).stdout, "server\n");
    assert_eq!(run(&["--entrypoint", "", "--", "/bin/sh", "-c", "echo mine"]).ok(), "mine\n");
    assert_eq!(run(&["--entrypoint", "/bin/sh", "--", "-c", "echo mine"]).ok(), "mine\n");

    let file = format!("image: {}\nentrypoint: /usr/bin/id\ncommand: [-un]\n", server.name);
    cluster.alice.write("job.yaml", file);
    assert_eq!(cluster.alice.call(&["run", "job.yaml"]).ok(), "alice\n");
    assert_eq!(cluster.alice.show("4")["name"], "id");
}

#[test]
fn a_slurm_script_has_slurms_variables_and_the_later_export_wins() {
    let cluster = cluster(&[2]);
    let alice = cluster.alice.with_env("FOO", "shell");
    let run = |options: &str, line: &str| {
        alice.write("job.sbatch", format!("#!/bin/bash\n#SBATCH {options}\n{line}\n"));
        alice.call(&["run", "job.sbatch"]).ok()
    };
    let line =
        "echo $((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME)) $SLURM_MEM_PER_CPU $SLURM_SUBMIT_HOST
        [ $SLURM_TASK_PID = $$ ] && srun sh -c '[ $SLURM_TASK_PID = $$ ] && echo own pids'";
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    assert_eq!(run("-t 5 -c 1 --mem-per-cpu=200M", line), format!("300 200 {host}\nown pids\n"));
    let per_gpu = "--gres=gpu:1 --cpus-per-gpu=1 --mem-per-gpu=300M";
    assert_eq!(run(per_gpu, "echo $SLURM_CPUS_PER_GPU $SLURM_MEM_PER_GPU"), "1 300\n");
    assert_eq!(run("--export=ALL,FOO=script", "echo $FOO"), "script\n");
    assert_eq!(run("--export=FOO=script,ALL", "echo $FOO"), "shell\n");
}

/// Acts like torchrun before 2.12, which kills its workers 30 s after SIGTERM. This one waits 1 s.
const OLD_TORCHRUN: &str = "import os, signal, subprocess, sys, time
worker = subprocess.Popen(['sh', 'worker.sh'], env={**os.environ, 'TORCHELASTIC_RUN_ID': 'a'})
helper = subprocess.Popen(['sh', '-c', 'trap : TERM; read x'], stdin=subprocess.PIPE)
def stop(*_):
    worker.terminate()
    time.sleep(1)
    worker.kill()
    sys.exit(1)
signal.signal(signal.SIGTERM, stop)
while True:
    time.sleep(1)
";

#[test]
fn an_old_torchrun_does_not_cut_its_workers_grace_short() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    alice.write("torchrun", OLD_TORCHRUN);
    alice.write(
        "worker.sh",
        "trap 'sleep 3; echo saved; exit' TERM; echo up; while :; do sleep 0.1; done 2>/dev/null",
    );
    for script in ["exec /usr/bin/python3 torchrun", "/usr/bin/python3 torchrun; true"] {
        let job = alice.submit("--grace 5m", script);
        alice.until_log(&job, "up");
        alice.call(&["cancel", &job]).ok();
        assert_eq!(alice.call(&["logs", "-f", &job]).stdout, "up\nsaved\n", "{script}");
    }
}

#[test]
fn a_job_that_shares_the_nodes_tmp_still_has_a_temporary_directory_of_its_own() {
    let setup = Setup { more_shared: vec!["/tmp".into()], ..Setup::with_gpus(&[0]) };
    let cluster = cluster_with(setup);
    let on_node = tempfile::tempdir_in("/tmp").unwrap();
    let script = format!("test -d {} && mktemp", on_node.path().display());
    let printed = cluster.alice.run("", &script).ok();
    assert!(printed.starts_with("/.remuda/tmp/"), "{printed}");
}
