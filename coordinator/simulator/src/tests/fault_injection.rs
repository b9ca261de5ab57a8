//! Host scores on a cluster with faulty nodes.

use remuda_common::{base::units::Seconds, policy::Policy};

use crate::FaultInjection;

#[test]
fn scores_spare_most_failed_starts_take_repaired_nodes_back_and_blame_no_node_for_a_job() {
    let with_scores = Policy::default();
    let (without_scores, _) = Policy::read("scores.learn = false").unwrap();
    let mut failed_with_scores = 0;
    let mut failed_without_scores = 0;
    for seed in 1..=4 {
        let experiment = FaultInjection {
            nodes: 100,
            faulty_percent: 5,
            failing_percent: 50,
            load_percent: 85,
            mean_run: Seconds::minutes(30),
            repair_after: Seconds::days(1),
            seed,
        };
        let result = experiment.run(&with_scores).unwrap();
        let recovery = result.back_in_full_use_s;
        assert!(recovery.is_some_and(|time| time <= Seconds::minutes(60)), "{result:?}");
        assert!(result.jobs_that_exited_1 > 1000, "{result:?}");
        assert_eq!(result.lowest_score_of_a_sound_node.0, 0);
        failed_with_scores += result.failed_starts;
        failed_without_scores += experiment.run(&without_scores).unwrap().failed_starts;
    }
    assert!(
        failed_with_scores * 5 <= failed_without_scores,
        "{failed_with_scores} against {failed_without_scores}"
    );
}
