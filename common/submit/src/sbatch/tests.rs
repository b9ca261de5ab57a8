use remuda_common::{
    base::{
        error::UserError,
        ids::JobId,
        signal::Signal,
        time::{TimeZone, Timestamp},
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        dependencies::Condition,
        network::{Gang, LOOPBACK, Peer, Ports},
        slurm::*,
        spec::{Identity, JobSpec},
    },
};

use super::{Export, SubmissionOptions, read};
use crate::builder::{JobBuilder, SubmitContext};

fn read_text(text: &str) -> Result<(JobSpec, SubmissionOptions), UserError> {
    let mut builder = JobBuilder::new(SubmitContext {
        folder: "/work".into(),
        home: None,
        now: Timestamp::from_millis(0),
        zone: TimeZone::UTC,
    });
    let reading = read("old.sbatch", text, &mut builder)?;
    Ok((builder.finish()?, reading))
}

fn with(options: &str) -> Result<JobSpec, UserError> {
    read_text(&format!("#!/bin/bash\n#SBATCH {options}\ntrue\n")).map(|(job, _)| job)
}

#[test]
fn each_of_the_six_forms_of_a_time_has_its_meaning_in_slurm() {
    for (text, seconds) in [
        ("90", Some(5400)),
        ("4:00", Some(240)),
        ("4:00:30", Some(14_430)),
        ("2-12", Some(216_000)),
        ("2-12:30", Some(217_800)),
        ("2-12:30:15", Some(217_815)),
        ("0", None),
        ("UNLIMITED", None),
    ] {
        assert_eq!(
            with(&format!("--time={text}")).unwrap().time_limit,
            seconds.map(Seconds),
            "{text}"
        );
    }
    for text in [
        "",
        "4h",
        "1:2:3:4",
        "1-2-3",
        "2-",
        ":30",
        "-5",
        "1.5",
        "+3",
        "99999999999999999999999",
        "213503982334602-0",
    ] {
        assert!(
            with(&format!("--time={text}")).unwrap_err().message.starts_with("line 2: --time: "),
            "{text}"
        );
    }
}

#[test]
fn resources_are_for_the_job_a_node_a_task_or_a_cpu_as_in_slurm() {
    for (options, nodes, gpus, cpus, mebibytes) in [
        ("--gres=gpu", 1, 1, None, None),
        ("-N2 --gres gpu:a100:4 --mem 16000", 2, 4, None, Some(16_000)),
        ("-N 2 -G 8 --mem-per-gpu=1G", 2, 4, None, Some(4096)),
        ("--gpus=8 --gpus-per-node=4 --cpus-per-gpu=2", 2, 4, Some(8), None),
        (
            "--ntasks=8 --ntasks-per-node=4 --gpus-per-task=1 -c 3 --mem-per-cpu=1g",
            2,
            4,
            Some(12),
            Some(12_288),
        ),
        ("-N 2 -n 5", 2, 0, Some(3), None),
        ("-N 2 -n 1", 1, 0, Some(1), None),
        ("--ntasks=2 --ntasks-per-node=8 -c 6 --threads-per-core=1", 1, 0, Some(12), None),
        ("--gres=gpu:2 --gpus-per-task=1 -n 4", 2, 2, Some(2), None),
        ("-N2 --gres=gpu:2 --ntasks-per-gpu=3", 2, 2, Some(6), None),
        ("-n 5 --ntasks-per-gpu=2 --gpu-bind=closest --wait-all-nodes=1", 1, 3, Some(5), None),
        ("-w gpu[01-03] --cpus-per-t=2", 3, 0, Some(2), None),
    ] {
        let role = with(options).unwrap().roles.remove(0);
        let expected = (nodes, Gpus::whole(gpus), cpus.map(Cpus::whole), mebibytes.map(Bytes::mib));
        assert_eq!((role.replicas, role.gpus, role.cpus, role.memory), expected, "{options}");
    }
    assert_eq!(with("-N 2-4").unwrap().roles[0].max_replicas, Some(4));
    assert!(with("--mem=0").unwrap().exclusive);
}

#[test]
fn the_other_options_keep_their_syntax() {
    let options = "-J 'my run' -a 0-15:4%2 -d afterok:3:4,afternotok:5 --signal=B:SIGUSR1 --no-requeue \
        --container-image=me@nvcr.io#nvidia/pytorch:24.01 --export=HOME,A=b=c # a comment";
    let (job, reading) = read_text(&format!("#SBATCH {options}\ntrue")).unwrap();
    assert_eq!(
        (job.name.as_str(), job.array.unwrap().to_string()),
        ("my run", "0-12:4%2".to_owned())
    );
    assert_eq!(
        job.after.jobs.iter().map(|other| (other.job.0, other.condition)).collect::<Vec<_>>(),
        [(3, Condition::Ok), (4, Condition::Ok), (5, Condition::Failed)]
    );
    assert_eq!(
        job.slurm.unwrap().warning,
        Some(TimeLimitSignal { signal: Signal::Usr1, before: Seconds(60), to_shell: true })
    );
    assert_eq!(job.roles[0].image.as_deref(), Some("nvcr.io/nvidia/pytorch:24.01"));
    assert_eq!(
        (job.roles[0].env["A"].as_str(), reading.export),
        ("b=c", Export::Only(vec!["HOME".into()]))
    );
    assert_eq!(job.retries.requeue, Some(false));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (options, says) in [
        ("--begun=now+1hour", "the option `--begun`"),
        ("-L matlab", "--licenses: remuda does not support it"),
        ("-M other", "there is no cluster `other`"),
        ("--gres=fpga:1", "no resource `fpga`"),
        ("-d after:3", "the dependency `after`"),
        ("--exclusive=user", "--exclusive: remuda does not support it with `user`"),
        ("--mem=1G --mem-per-cpu=1G", "exclude each other"),
        ("-C [a|b]", "is not a feature"),
        ("--gres=gpu:1 --gpus=4 -N1", "--gpus is more than"),
        ("--gres=gpu:1 --gpus-per-task=1 --ntasks-per-node=2", "need more than its 1 GPUs"),
        ("–-time=5", "is not an option"),
        ("--time", "--time needs a value"),
    ] {
        let message = with(options).unwrap_err().message;
        assert!(message.contains(says), "{options}: {message}");
    }
}

#[test]
fn every_bad_line_is_reported_at_once() {
    let error = read_text("#SBATCH --bogus\n#SBATCH -N 2\n#SBATCH -t soon -L x\ntrue").unwrap_err();
    let places: Vec<_> = error.message.lines().map(|line| &line[..14]).collect();
    assert_eq!(places, ["line 1: remuda", "line 3: --time", "line 3: --lice"]);
}

#[test]
fn what_has_no_effect_gets_a_warning() {
    let (job, reading) = read_text("#!/bin/sh\r\n\r\n##SBATCH -N 9\r\n#SBATCH --mail-type END\r\n #SBATCH -N 8\r\ntrue\r\n#SBATCH -N 7\r\n").unwrap();
    assert_eq!(job.roles[0].replicas, 1);
    assert!(!job.slurm.unwrap().script.contains('\r'));
    let starts =
        ["line 5 is a comment", "line 7 is a comment", "line 4: --mail-type changes nothing"];
    assert_eq!(reading.warnings.len(), 3);
    assert!(reading.warnings.iter().zip(starts).all(|(warning, start)| warning.starts_with(start)));
}

#[test]
fn output_files_and_variables_are_named_as_in_slurm() {
    let spec = with("-J a/b -a 1-9:2 -o logs/%x-%A_%3a%%.out -e %j.%q").unwrap();
    let own = Peer {
        role: 0,
        index: 3,
        node: "n1".parse().unwrap(),
        address: LOOPBACK,
        ports: Ports::PRIVATE,
        gpus: 0,
    };
    let gang = Gang { job: JobId(41), spec: &spec, peers: std::slice::from_ref(&own), own: &own };
    let allocation = ScriptContext {
        gang: &gang,
        batch: spec.slurm.as_ref().unwrap(),
        user: &Identity { name: "ann".parse().unwrap(), uid: 1000, gid: 1000, home: None },
        class: ClassNames { partition: "gpu".into(), account: "lab".into(), qos: "normal".into() },
        array_index: Some(3),
        attempt: 2,
        cpus: Cpus::whole(2),
        memory: Bytes::gib(1),
    };
    let output = allocation.output();
    let env = allocation.environment();
    assert_eq!(
        (output.path, output.errors),
        ("logs/a_b-41_003%.out".into(), Some("410000003.%q".into()))
    );
    let names = [
        "JOB_ID",
        "ARRAY_JOB_ID",
        "ARRAY_TASK_ID",
        "ARRAY_TASK_STEP",
        "RESTART_COUNT",
        "MEM_PER_NODE",
    ];
    assert_eq!(
        names.map(|name| env[&format!("SLURM_{name}")].as_str()),
        ["410000003", "41", "3", "2", "1", "1024"]
    );
}
