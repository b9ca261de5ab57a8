//! A bug in the scheduler is reported, and is never taken for a lack of room.

use remuda_common::{base::ids::JobId, job::state::JobState};

use super::scenario::{Scenario, gpus};
use crate::InvariantError;

/// Submits a job that would start at once, and corrupts the queue before the next pass.
fn submit_and_corrupt(cluster: &mut Scenario) -> JobId {
    let accepted = cluster.accepted(gpus(1));
    let job = cluster.scheduler.submit(cluster.now, accepted, false).unwrap();
    cluster.scheduler.lose_shape_class_of(job);
    job
}

#[test]
fn a_broken_invariant_is_reported_and_other_jobs_still_start() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let broken = submit_and_corrupt(&mut cluster);
    let accepted = cluster.accepted(gpus(2));
    let other = cluster.scheduler.submit(cluster.now, accepted, false).unwrap();

    cluster.scheduler.advance(cluster.now);

    let errors = cluster.scheduler.take_invariant_errors();
    assert_eq!(errors, [InvariantError::MissingShapeClass(broken)]);
    assert_eq!(cluster.scheduler.take_invariant_errors(), []);
    assert_eq!(cluster.state(other), JobState::Starting);
    // A job that merely lacked room would have earned a reservation.
    assert!(cluster.scheduler.reservations().is_empty());
    assert!(cluster.why(broken).reasons[0].message.starts_with("the scheduler has a bug"));
}

#[test]
#[should_panic(expected = "MissingShapeClass")]
fn a_broken_invariant_fails_any_scenario() {
    let mut cluster = Scenario::with_gpus(&[4]);
    submit_and_corrupt(&mut cluster);
    cluster.settle();
}
