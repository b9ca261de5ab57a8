//! Attempts that save their files, and which of their checkpoints count.

use std::time::Duration;

use remuda_common::{
    base::{ids::JobId, units::Bytes},
    job::{
        bundle::{Bundle, CheckpointPart, Digest, Saved},
        ending::Exit,
        files::Checkpoint,
        spec::{JobSpec, RoleSpec},
        state::JobState::{Failed, Pending, Running, Starting, Succeeded},
    },
    protocol::agent::{CheckpointStatus, Ended, Observed, Progress, Release},
};

use crate::tests::scenario::{Scenario, gang, gpus, job, limited, tasks};

fn saving(cluster: &Scenario, exit: Exit) -> Observed {
    let progress = Progress::Saving { done: Bytes(0), total: Bytes(0) };
    let release = Some(Release { at: cluster.now, exit });
    Observed::Saving { since: cluster.now, progress, release }
}

fn with_checkpoint(mut spec: JobSpec) -> JobSpec {
    spec.files.checkpoint = Some(Checkpoint::Relative("ck".parse().unwrap()));
    spec.retries.count = 1;
    spec
}

/// A task's files at a step. At step 0 it has none.
fn part(step: u64) -> CheckpointPart {
    let bundle = Bundle { manifest: Digest([0; 32]), size: Bytes::kib(1 + step) };
    CheckpointPart { bundle, is_as_restored: false }
}

fn offer(cluster: &mut Scenario, job: JobId, task: u32, step: u64, unchanged_s: u64) {
    let id = cluster.scheduler.state().job(job).unwrap().latest_attempt(task).unwrap().id;
    let unchanged_for = Duration::from_secs(unchanged_s);
    let status = CheckpointStatus::Stored { part: part(step), unchanged_for };
    cluster.scheduler.on_checkpoint(cluster.now, id, status);
    cluster.settle();
}

fn end_at_step(cluster: &mut Scenario, job: JobId, task: usize, step: u64) {
    let saved = Saved { checkpoint_part: Some(part(step)), ..Saved::default() };
    let ended = Ended { saved: Some(saved.into()), ..Ended::without_running(Exit::with_code(1)) };
    cluster.report_task(job, task, Observed::Ended(ended));
}

/// The step of each task in the checkpoint that counts.
fn steps(cluster: &Scenario, job: JobId) -> Vec<u64> {
    let checkpoints = &cluster.scheduler.state().job(job).unwrap().results.checkpoints;
    checkpoints.values().map(|(_, bundle)| bundle.size.0 / 1024 - 1).collect()
}

#[test]
fn a_saving_attempt_holds_nothing_has_no_time_limit_and_is_not_charged() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let first = cluster.run(limited(gpus(1), 60));
    let next = cluster.submit(gpus(1));
    assert_eq!(cluster.state(next), Pending);
    cluster.report(first, saving(&cluster, Exit::SUCCESS));
    assert_eq!([cluster.state(first), cluster.state(next)], [Running, Starting]);

    cluster.start(next);
    cluster.restart();
    cluster.advance_by(600);
    assert!(cluster.stopping().is_empty());
    cluster.finish(first);
    assert_eq!(cluster.state(first), Succeeded);
    let usage = cluster.scheduler.state().spent().next().unwrap();
    assert!(usage.until.since(usage.from) < Duration::from_secs(60));
    assert_eq!(usage.attempt.as_ref().unwrap().grant.gpus.len(), 1);
}

#[test]
fn the_rest_of_a_gang_does_not_wait_for_the_save_of_a_task_that_has_failed() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.run(job(tasks(2, 1)));
    cluster.report_task(id, 0, saving(&cluster, Exit::with_code(3)));
    assert!(cluster.stopping().contains(&id));
    cluster.report_task(
        id,
        1,
        Observed::Ended(Ended::without_running(Exit::Interrupted { code: None })),
    );
    cluster.end_task(id, 0, 3);
    assert_eq!(cluster.state(id), Failed);
    assert_eq!(cluster.view(id).summary.exit_code, Some(3));
}

#[test]
fn a_gangs_checkpoint_counts_only_when_its_tasks_are_at_one_step() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.run(with_checkpoint(job(tasks(2, 1))));
    offer(&mut cluster, id, 0, 1, 15);
    assert!(steps(&cluster, id).is_empty());
    offer(&mut cluster, id, 1, 1, 15);
    assert_eq!(steps(&cluster, id), [1, 1]);

    cluster.advance_by(100);
    offer(&mut cluster, id, 0, 2, 60);
    offer(&mut cluster, id, 1, 1, 115);
    assert_eq!(steps(&cluster, id), [1, 1], "the second task lags");
    cluster.advance_by(20);
    offer(&mut cluster, id, 1, 2, 15);
    assert_eq!(steps(&cluster, id), [1, 1], "the first task may have gone on since its offer");
    offer(&mut cluster, id, 0, 2, 80);
    assert_eq!(steps(&cluster, id), [2, 2]);

    end_at_step(&mut cluster, id, 0, 3);
    end_at_step(&mut cluster, id, 1, 2);
    offer(&mut cluster, id, 1, 3, 15);
    assert_eq!(steps(&cluster, id), [2, 2]);
}

#[test]
fn the_loss_of_a_task_that_writes_nothing_does_not_cost_the_gang_its_last_checkpoint() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.run(with_checkpoint(job(tasks(2, 1))));
    offer(&mut cluster, id, 0, 1, 15);
    offer(&mut cluster, id, 1, 0, 15);
    cluster.report_task(id, 1, Observed::Ended(Ended::without_running(Exit::NodeLost)));
    end_at_step(&mut cluster, id, 0, 2);
    assert_eq!(steps(&cluster, id), [2, 0]);
}

#[test]
fn an_auxiliary_task_stops_during_the_save_and_a_lost_save_still_runs_the_job_again() {
    for (exit, expected) in [(Exit::SUCCESS, Succeeded), (Exit::NodeLost, Pending)] {
        let mut cluster = Scenario::with_gpus(&[1, 1]);
        let id = cluster.run(gang(&[tasks(1, 1), RoleSpec { auxiliary: true, ..tasks(1, 1) }]));
        cluster.report_task(id, 0, saving(&cluster, Exit::SUCCESS));
        assert_eq!(cluster.stopping(), [id]);
        let stopped = Ended::without_running(Exit::Interrupted { code: Some(143) });
        cluster.report_task(id, 1, Observed::Ended(stopped));
        let next = cluster.submit(job(tasks(2, 1)));
        assert_eq!([cluster.state(id), cluster.state(next)], [Running, Starting]);
        cluster.report_task(id, 0, Observed::Ended(Ended::without_running(exit)));
        assert_eq!(cluster.state(id), expected);
    }
}

#[test]
fn a_gang_whose_parts_never_match_has_a_note_until_they_do() {
    let mut cluster = Scenario::with_gpus(&[1, 1]);
    let id = cluster.run(with_checkpoint(job(tasks(2, 1))));
    offer(&mut cluster, id, 0, 1, 15);
    cluster.advance_by(600);
    offer(&mut cluster, id, 0, 2, 15);
    assert!(cluster.view(id).tasks[0].notes[0].contains("not saved"));
    offer(&mut cluster, id, 1, 2, 15);
    assert!(cluster.view(id).tasks[0].notes.is_empty());
}
