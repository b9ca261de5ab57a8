//! Jobs that wait for other jobs.

use remuda_common::{
    base::{ids::JobId, units::Seconds},
    job::{
        dependencies::{Condition, Dependencies, Dependency},
        ending::Exit,
        retries::Retries,
        spec::JobSpec,
        state::JobState::{Cancelled, Failed, Pending, Starting, Succeeded},
    },
};

use crate::tests::scenario::{Scenario, UNBRAKED, array, gpus};

fn after(condition: Condition, jobs: &[JobId]) -> JobSpec {
    let jobs = jobs.iter().map(|&job| Dependency { job, condition }).collect();
    JobSpec { after: Dependencies { jobs, ..Dependencies::default() }, ..gpus(1) }
}

#[test]
fn a_job_starts_or_ends_by_how_the_one_before_it_has_ended() {
    for (condition, code, state) in [
        (Condition::Ok, 0, Starting),
        (Condition::Ok, 1, Cancelled),
        (Condition::Failed, 0, Cancelled),
        (Condition::Failed, 1, Starting),
        (Condition::Any, 0, Starting),
        (Condition::Any, 1, Starting),
    ] {
        let mut cluster = Scenario::with_gpus(&[4]);
        let first = cluster.run(gpus(1));
        let early = cluster.submit(after(condition, &[first]));
        assert!(cluster.reason(early).starts_with("waiting for job 1 to"));
        cluster.restart();
        cluster.advance_by(1);
        cluster.exit(first, Exit::with_code(code));
        let late = cluster.submit(after(condition, &[first]));
        assert_eq!([early, late].map(|job| cluster.state(job)), [state; 2], "{condition} {code}");
    }
}

#[test]
fn a_broken_pipeline_ends_all_the_way_down_and_says_why() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let first = cluster.run(gpus(1));
    let slow = cluster.run(gpus(1));
    let second = cluster.submit(after(Condition::Ok, &[first, slow]));
    let third = cluster.submit(after(Condition::Ok, &[second]));
    let mut either = after(Condition::Ok, &[first, slow]);
    either.after.any_one = true;
    let either = cluster.submit(either);
    cluster.exit(first, Exit::with_code(1));
    let says = "ended, since its dependency can never be met: it waited for";
    assert_eq!(cluster.reason(second), format!("{says} job 1 to succeed, and that has failed"));
    assert_eq!(cluster.reason(third), format!("{says} job 3 to succeed, and that was cancelled"));
    assert_eq!(cluster.state(either), Pending);
    cluster.finish(slow);
    assert_eq!(cluster.state(either), Starting);
}

#[test]
fn a_job_cannot_wait_for_itself() {
    let error =
        Scenario::with_gpus(&[1]).try_submit(after(Condition::Ok, &[JobId(1)]), false).unwrap_err();
    assert_eq!(error.message, "there is no job 1 to wait for");
}

#[test]
fn singletons_run_one_at_a_time_for_each_user() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let single =
        JobSpec { after: Dependencies { singleton: true, ..Dependencies::default() }, ..gpus(1) };
    let ids = [(); 3].map(|()| cluster.submit(single.clone()));
    cluster.by("other").run(single);
    cluster.finish(ids[0]);
    assert_eq!(ids.map(|job| cluster.state(job)), [Succeeded, Starting, Pending]);
}

#[test]
fn an_array_that_follows_another_runs_the_indexes_that_succeeded() {
    let mut cluster = Scenario::under(UNBRAKED, &[4]);
    let first = cluster.run(array("0-3", gpus(1)));
    let second = cluster.submit(array("0-3", after(Condition::SameIndexOk, &[first])));
    for (task, code) in [0, 1, 0, 0].into_iter().enumerate() {
        cluster.end_task(first, task, code);
    }
    assert_eq!(
        cluster.live().iter().map(|attempt| (attempt.id.job, attempt.id.task)).collect::<Vec<_>>(),
        [0, 2, 3].map(|task| (second, task))
    );
}

#[test]
fn each_task_of_an_array_has_its_own_retries_and_what_never_succeeded_is_known() {
    let mut cluster = Scenario::under(UNBRAKED, &[2]);
    let retries = Retries { count: 1, delay: Seconds(30), ..Retries::default() };
    let id = cluster.run(array("0-2", JobSpec { retries, ..gpus(1) }));
    for (task, code) in [1, 1, 0].into_iter().enumerate() {
        cluster.end_task(id, task, code);
    }
    assert_eq!(cluster.tasks_of(id), 0);
    cluster.advance_by(30);
    for (task, code) in [0, 1].into_iter().enumerate() {
        cluster.end_task(id, task, code);
    }
    assert_eq!(cluster.state(id), Failed);
    assert_eq!(
        cluster.scheduler.state().job(id).unwrap().unsuccessful_tasks().unwrap().to_string(),
        "1"
    );

    let cancelled = cluster.run(array("0-9", gpus(1)));
    cluster.end_task(cancelled, 1, 0);
    cluster.cancel(cancelled);
    cluster.obey();
    let left = cluster.scheduler.state().job(cancelled).unwrap().unsuccessful_tasks().unwrap();
    assert_eq!(left.indexes_from(0).collect::<Vec<_>>(), [0, 2, 3, 4, 5, 6, 7, 8, 9]);
}

#[test]
fn a_forecast_looks_past_a_dependency() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let first = cluster.run(JobSpec { time_limit: Some(Seconds(600)), ..gpus(1) });
    let second = cluster.submit(after(Condition::Ok, &[first]));
    assert_eq!(cluster.why(second).expected_start, Some(cluster.now + Seconds(600)));
}
