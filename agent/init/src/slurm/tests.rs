use std::ffi::OsString;

use super::{
    environment::{host_names, join},
    layout::{JobAllocation, Layout, Part},
    options::Options,
};

fn options(line: &str) -> Result<Options, String> {
    Options::read(&line.split_whitespace().map(OsString::from).collect::<Vec<_>>())
}

/// Two nodes with four CPUs and two GPUs each, for four tasks.
fn lay_out(flags: &str, held: &[Part]) -> Result<Option<Layout>, String> {
    let nodes = vec!["a".to_owned(), "b".to_owned()];
    let job = JobAllocation {
        nodes,
        cpus: 4,
        gpus: 2,
        tasks: Some(4),
        tasks_per_node: Some(2),
        cpus_per_task: Some(2),
        gpus_per_task: None,
    };
    job.lay_out(&options(&format!("{flags} true"))?, held)
}

/// Each task's node and GPUs, by rank.
fn describe(layout: &Layout) -> String {
    let task = |task: &super::layout::Task| {
        format!("{}{}", ["a", "b"][layout.parts[task.part].node], join(&task.gpus, ""))
    };
    join(layout.tasks.iter().map(task), " ")
}

#[test]
fn a_step_takes_from_the_job_what_it_does_not_say() {
    for (flags, expected) in [
        ("", "a01 a01 b01 b01"),
        ("-n1", "a01"),
        ("-n 3", "a01 a01 b01"),
        ("-N1", "a01 a01"),
        ("--nodes=1 --ntasks=1 -w b", "b01"),
        ("-lu --ntasks-per-node 1", "a01 b01"),
        ("--gpus-per-task=1", "a0 a1 b0 b1"),
        ("-m cyclic --gpus-per-task=1", "a0 b0 a1 b1"),
        ("-r1 -n1 --gres=gpu:1", "b0"),
    ] {
        assert_eq!(describe(&lay_out(flags, &[]).unwrap().unwrap()), expected, "{flags}");
    }
}

#[test]
fn steps_side_by_side_get_their_own_gpus_and_then_wait() {
    let flags = "--exclusive -N1 -n1 --gres=gpu:1";
    let mut held = Vec::new();
    let mut given = Vec::new();
    while let Some(layout) = lay_out(flags, &held).unwrap() {
        given.push(describe(&layout));
        held.extend(layout.parts);
    }
    assert_eq!(given, ["a0", "b0", "a1", "b1"]);
    assert!(lay_out("--overlap", &held).unwrap().is_some());
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    for (flags, words) in [
        ("-N3", "needs 3 nodes"),
        ("-w c", "c is not one of"),
        ("--gpus-per-task=2", "needs 4 GPUs on a"),
        ("--pty", "--pty: remuda does not support"),
        ("--container-image=x", "#SBATCH"),
        ("-n 0", "--ntasks"),
    ] {
        let error = lay_out(flags, &[]).unwrap_err();
        assert!(error.contains(words), "{flags}: {error}");
    }
}

#[test]
fn options_end_at_the_command() {
    let read = options("-K1 --cpu-bind cores python -n 2 --label").unwrap();
    assert_eq!(
        (read.command.len(), read.tasks, read.labels, read.kills_on_bad_exit),
        (4, None, false, true)
    );
    assert_eq!(read.warnings, ["--cpu-bind changes nothing here"]);
}

#[test]
fn host_lists_expand() {
    assert_eq!(host_names("gpu[09-10,3]x,head").unwrap(), ["gpu09x", "gpu10x", "gpu3x", "head"]);
    assert!(host_names("gpu[1-99999999999]").is_err() && host_names("gpu[1").is_err());
    assert!(host_names("gpu[3-1]").is_err());
}
