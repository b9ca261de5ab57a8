//! Steps of the cluster's time.

use remuda_common::base::{time::Timestamp, units::Seconds};

use crate::{
    ClockStep, Settings,
    tests::scenario::{Scenario, gpus, limited},
};

impl Scenario {
    fn step_clock(&mut self, to: Timestamp, moves_after: Timestamp) {
        let step = ClockStep { from: self.now, to, moves_after, moves_plans: false };
        self.scheduler.step_clock(Settings::default(), step);
        self.now = to;
        self.settle();
    }
}

#[test]
fn a_correction_in_either_direction_leaves_a_job_the_time_that_it_had() {
    let mut cluster = Scenario::with_gpus(&[1]);
    cluster.advance_by(10);
    let job = cluster.run(limited(gpus(1), 100));
    let fence_id = cluster.live()[0].fence_id();
    cluster.advance_by(40);
    cluster.step_clock(cluster.now + Seconds::days(80), Timestamp::from_millis(0));
    cluster.step_clock(cluster.now - Seconds::days(40), Timestamp::from_millis(0));
    assert_eq!(cluster.live()[0].fence_id(), fence_id);
    cluster.advance_by(59);
    assert_eq!(cluster.stopping(), []);
    cluster.advance_by(1);
    assert_eq!(cluster.stopping(), [job]);
}

#[test]
fn an_outage_counts_only_against_the_jobs_that_ran_through_it() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let before = cluster.run(limited(gpus(1), 100));
    let held_since = cluster.now;
    cluster.advance_by(10);
    cluster.run(limited(gpus(1), 100));
    cluster.step_clock(cluster.now + Seconds::days(40), held_since);
    assert_eq!(cluster.stopping(), [before]);
}
