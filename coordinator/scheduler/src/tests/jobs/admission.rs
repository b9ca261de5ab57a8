//! A dry run and a submission take the same path, and so agree.

use remuda_common::{
    base::{error::UserError, ids::JobId},
    job::{
        dependencies::{Condition, Dependency},
        spec::JobSpec,
    },
};

use crate::{
    Input, Rejection, SubmitOptions,
    tests::scenario::{Scenario, gpus, inventory_of, name, of_class},
};

/// Makes a dry run and then submits the job. Both must have the same result, which is returned.
fn plan_and_submit(cluster: &mut Scenario, spec: JobSpec) -> Result<JobId, Rejection> {
    let accepted = cluster.accepted(spec.clone());
    let planned = cluster.scheduler.plan_submission(accepted, SubmitOptions::default());
    match (planned, cluster.try_submit(spec, false)) {
        (Ok(planned), Ok(job)) => {
            assert_eq!(*planned.accepted(), *cluster.scheduler.state().job(job).unwrap().accepted);
            Ok(job)
        }
        (Err(rejection), Err(error)) => {
            assert_eq!(UserError::from(rejection.clone()), error);
            Err(rejection)
        }
        (planned, submitted) => panic!("a dry run gave {planned:?}, a submission {submitted:?}"),
    }
}

#[test]
fn a_dry_run_and_a_submission_refuse_the_same_jobs_for_the_same_reasons() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let mut orphan = gpus(1);
    orphan.after.jobs.push(Dependency { job: JobId(99), condition: Condition::Ok });
    let mut outcome = |spec| plan_and_submit(&mut cluster, spec);

    assert!(outcome(gpus(4)).is_ok());
    assert!(matches!(outcome(JobSpec::default()), Err(Rejection::Invalid(_))));
    assert!(matches!(outcome(of_class("nope", gpus(1))), Err(Rejection::ClassLimit(_))));
    assert!(matches!(outcome(orphan), Err(Rejection::UnknownDependency(_))));
    assert!(matches!(outcome(gpus(5)), Err(Rejection::NeverFits(_))));
}

#[test]
fn a_dry_run_and_a_submission_agree_on_each_users_limit_of_traced_jobs() {
    let mut cluster = Scenario::with_gpus(&[1]);
    let traced = || JobSpec { trace: true, ..gpus(1) };
    let jobs: Vec<_> = (0..8).map(|_| plan_and_submit(&mut cluster, traced()).unwrap()).collect();

    assert!(matches!(plan_and_submit(&mut cluster, traced()), Err(Rejection::TraceLimit(_))));
    cluster.cancel(jobs[7]);
    assert!(plan_and_submit(&mut cluster, traced()).is_ok());
    assert!(plan_and_submit(cluster.by("other"), traced()).is_ok());
}

#[test]
fn a_dry_runs_notes_count_a_node_that_has_joined_since_the_last_pass() {
    let policy = "classes.default = {}\nclasses.interactive.keep_percent = 50";
    let mut cluster = Scenario::under(policy, &[4]);
    let notes = |cluster: &Scenario| {
        let accepted = cluster.accepted(gpus(4));
        let job = cluster.scheduler.plan_submission(accepted, SubmitOptions::default()).unwrap();
        cluster.scheduler.submission_notes(cluster.now, &job)
    };
    assert!(notes(&cluster)[0].starts_with("it waits until the policy changes"));

    let inventory = inventory_of("b", "NVIDIA A100", 4);
    cluster.scheduler.handle(cluster.now, Input::Heartbeat { node: name("b"), inventory });

    assert_eq!(notes(&cluster), Vec::<String>::new());
    cluster.run(gpus(4));
}
