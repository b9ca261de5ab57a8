//! Slurm's batch scripts, in real containers.

use remuda_harness::assert_has;

use crate::cluster;

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn a_script_calls_srun_on_two_nodes_and_writes_its_files() {
    let cluster = cluster(&[2, 2]);
    let alice = &cluster.alice;
    alice.write("old.sbatch", r#"#!/bin/bash -l
#SBATCH --job-name=two -N 2 --ntasks-per-node=2 --gres=gpu:2 --mem=256M -t 4:00
#SBATCH -o logs/%x-%j.out -e logs/%x-%j.err --mail-type=END
export SAID="$1"
echo hosts $(scontrol show hostnames "$SLURM_JOB_NODELIST") $SLURM_NTASKS
srun --gpus-per-task=1 sh -c 'echo $SLURM_PROCID.$SLURM_LOCALID $(hostname) $REMUDA_NODE $CUDA_VISIBLE_DEVICES "$SAID"'
echo piped | env -u SLURM_JOB_NODELIST -u SLURM_CPUS_ON_NODE srun -l -N1 -n1 -w b cat
srun -K sh -c '[ $SLURM_PROCID = 3 ] && exit 9; sleep 600'
"#);
    let submitted = alice.call(&["submit", "old.sbatch", "a '$b'"]);
    assert_has!(submitted.stderr, "--mail-type");
    alice.call(&["wait", submitted.ok().trim()]).fails_with(9);
    let tasks = alice.show("1")["tasks"].take();
    let [first, second] = [0, 1].map(|task| tasks[task]["node"].as_str().unwrap());
    let expected = format!(
        "0.0 {first} {first} 0 a '$b'\n1.1 {first} {first} 1 a '$b'\n\
         2.0 {second} {second} 0 a '$b'\n3.1 {second} {second} 1 a '$b'\n\
         0: piped\nhosts {first} {second} 4"
    );
    assert_eq!(sorted_lines(&alice.read("logs/two-1.out")), sorted_lines(&expected));
    assert_eq!(
        alice.read("logs/two-1.err"),
        format!("srun: error: {second}: task 3: Exited with exit code 9\n")
    );
    assert_eq!(alice.show("1")["spec"]["time_limit_s"], 240);
    // An ordinary job has none of this. The test machine may have Slurm's own srun, so only remuda's counts.
    assert_eq!(
        alice.run("", "(env; command -v srun) | grep -c 'SLURM\\|remuda.*/srun'").stdout,
        "0\n"
    );
}

#[test]
fn from_a_laptop_an_array_loads_a_module_and_its_output_is_fetched() {
    let cluster = cluster(&[0]);
    cluster.apply_policy("classes.default = {}\nclasses.lab.partitions = ['gpu']");
    cluster.alice.write("modules/tool/1.0", "#%Module\nsetenv TOOL_VERSION 1.0\n");
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write(
        "work.sh",
        "echo task $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_JOB_ID has $TOOL_VERSION",
    );
    let script = format!(
        "#!/bin/bash\r\n#SBATCH -p gpu\r\n#SBATCH --array=1-3:2\r\nmodule use {}\r\nmodule load tool\r\nsrun sh work.sh\r\n",
        cluster.shared("modules").display()
    );
    alice.write("sweep.sh", script);
    alice.call(&["run", "sweep.sh"]).ok();
    alice.call(&["fetch", "1", "."]).ok();
    assert_eq!(
        [1, 3].map(|index| alice.read(&format!("{index}/slurm-1_{index}.out"))),
        ["task 1 of 1 has 1.0\n", "task 3 of 1 has 1.0\n"]
    );
    assert_eq!(alice.show("1")["class"], "lab");

    alice.write("odd.sbatch", "#!/bin/sh\n#SBATCH --licenses=matlab\ntrue\n");
    assert_has!(alice.call(&["submit", "odd.sbatch"]).fails_with(2), "--licenses");
}

#[test]
fn a_step_ends_with_its_tasks_and_a_script_requeues_itself() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    alice.write("sub/name", "of the directory");
    alice.write("again.sbatch", r#"#!/bin/bash
#SBATCH -D sub --export=NONE
[ -n "$SLURM_RESTART_COUNT" ] && exec echo $(cat name) at $HOME, start $SLURM_RESTART_COUNT
srun bash -c '(while :; do echo -n . >&2; sleep 0.05; done) & echo $! > /tmp/chatty; exec > >(sleep 1; cat); echo late'
while kill -0 $(cat /tmp/chatty) 2>/dev/null; do sleep 0.05; done
scontrol requeue $SLURM_JOB_ID; sleep 600
"#);
    let home = cluster.sandbox.path("home-alice");
    assert_eq!(
        alice.call(&["run", "again.sbatch", "--retry-delay", "0s"]).ok(),
        format!("late\nof the directory at {}, start 1\n", home.display())
    );
    assert_has!(
        alice.call(&["submit", "again.sbatch", "in.txt", "--name", "model"]).fails_with(2),
        "after `--`"
    );
}

#[test]
fn a_signal_comes_before_the_time_limit_and_a_stop_reaches_each_step_once() {
    let cluster = cluster(&[0, 0]);
    let alice = &cluster.alice;
    alice.write("step.sh", "trap 'echo warned $SLURM_PROCID' USR1; trap 'echo stopped $SLURM_PROCID; exit' TERM; echo up $SLURM_PROCID; while :; do sleep 0.1; done 2>/dev/null");
    alice.write(
        "long.sbatch",
        "#!/bin/bash\n#SBATCH -N2 -t 60 --signal=USR1@600\nsrun sh step.sh\n",
    );
    let job = alice.call(&["submit", "long.sbatch"]).ok().trim().to_owned();
    let until_both = |word: &str| {
        for rank in 0..2 {
            alice.until_log(&job, &format!("{word} {rank}"));
        }
    };
    until_both("up");
    alice.call(&["update", &job, "--time", "10m"]).ok();
    until_both("warned");
    alice.call(&["cancel", &job]).ok();
    alice.call(&["wait", &job]);
    let output = alice.read("slurm-1.out");
    let step_lines: Vec<_> =
        sorted_lines(&output).into_iter().filter(|line| !line.starts_with("srun:")).collect();
    assert_eq!(step_lines, ["stopped 0", "stopped 1", "up 0", "up 1", "warned 0", "warned 1"]);
}

#[test]
fn a_script_with_no_directive_runs_in_every_task_unless_it_is_for_slurm() {
    let cluster = cluster(&[0, 0]);
    let alice = &cluster.alice;
    let script = "#!/bin/sh\necho $(basename $0) $1 $REMUDA_TASK_INDEX of $REMUDA_REPLICAS\n";
    let expected = ["[main.0] launch.sh x 0 of 2", "[main.1] launch.sh x 1 of 2"];
    let laptop = alice.on_laptop(&cluster.sandbox);
    alice.write("launch.sh", script);
    let path = laptop.write("launch.sh", script);
    // The last of these names a file that no node has, and that is not uploaded.
    for (user, file) in
        [(alice, "launch.sh"), (&laptop, "launch.sh"), (&laptop, path.to_str().unwrap())]
    {
        let printed = user.call(&["run", "--nodes", "2", file, "x"]).ok();
        assert_eq!(sorted_lines(&printed), expected, "{file}");
    }
    assert_eq!(alice.show("1")["name"], "launch.sh");

    alice.write("steps.sh", "#!/bin/sh\necho once; srun sh -c 'echo step $SLURM_PROCID'\n");
    let steps = alice.call(&["run", "--nodes", "2", "steps.sh"]);
    assert_has!(steps.stderr, "the script calls srun, so it runs as a Slurm script");
    steps.ok();
    assert_eq!(sorted_lines(&alice.read("slurm-4.out")), ["once", "step 0", "step 1"]);

    alice.write("either.sh", "#!/bin/sh\necho ${SLURM_PROCID:-$RANK}\n");
    let refusal = alice.call(&["run", "--nodes", "2", "either.sh"]).fails_with(2);
    assert_has!(refusal, "it mentions SLURM_PROCID and has no `#SBATCH` line");
}

#[test]
fn a_flag_takes_the_place_of_a_directive_that_would_be_refused() {
    let cluster = cluster(&[1]);
    let options =
        "--gres=mps:50 -t soon --mem=lots --container-image=/old.sqsh --reservation=maintenance";
    cluster.alice.write("old.sbatch", format!("#!/bin/sh\n#SBATCH {options}\ntrue\n"));
    let submit = |flags: &str| {
        let words: Vec<_> =
            ["submit", "--dry-run", "old.sbatch"].into_iter().chain(flags.split(' ')).collect();
        cluster.alice.call(&words).fails_with(2)
    };
    let refused = submit("--gpus 1 --time 1h --memory 1G --image new");
    assert_eq!(refused.matches("line 2").count(), 1, "{refused}");
    assert_has!(refused, "line 2: --reservation");
    assert_eq!(submit("--time 1h").matches("line 2").count(), 4);
}
