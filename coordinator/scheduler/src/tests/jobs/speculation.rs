//! Speculative copies of straggling tasks.

use remuda_common::{
    base::ids::JobId,
    job::{
        ending::Exit,
        spec::JobSpec,
        state::JobState::{Failed, Starting, Succeeded},
    },
    protocol::agent::{Ended, Observed, StopOrder},
};

use crate::Attempt;
use crate::tests::scenario::{Scenario, UNBRAKED, array, gpus};

/// Three of four tasks take 100 s. The last is still running.
fn with_a_straggler(counts: &[u32], speculate: bool) -> (Scenario, JobId) {
    let mut cluster = Scenario::under(UNBRAKED, counts);
    let id = cluster.run(array("0-3", JobSpec { speculate, ..gpus(1) }));
    cluster.advance_by(100);
    for task in 0..3 {
        cluster.end_task(id, task, 0);
    }
    (cluster, id)
}

fn with_a_duplicate() -> (Scenario, JobId, [Attempt; 2]) {
    let (mut cluster, id) = with_a_straggler(&[2, 2], true);
    cluster.advance_by(99);
    assert_eq!(cluster.tasks_of(id), 1);
    cluster.advance_by(1);
    cluster.obey();
    let copies: [Attempt; 2] = cluster.live().try_into().unwrap();
    assert_ne!(copies[0].grant.node, copies[1].grant.node);
    (cluster, id, copies)
}

fn end(cluster: &mut Scenario, attempt: &Attempt, code: i32) {
    cluster.report_on(attempt, Observed::Ended(Ended::without_running(Exit::with_code(code))));
}

#[test]
fn the_first_copy_to_succeed_counts_and_the_other_is_killed() {
    for winner in [0, 1] {
        let (mut cluster, id, copies) = with_a_duplicate();
        let loser = &copies[1 - winner];
        end(&mut cluster, &copies[winner], 0);
        assert_eq!(cluster.scheduler.assignments(&loser.grant.node)[0].stop, Some(StopOrder::KILL));
        end(&mut cluster, loser, 0);
        let summary = cluster.view(id).summary;
        assert_eq!((summary.state, summary.array.unwrap().succeeded), (Succeeded, 4));
    }
}

#[test]
fn a_task_fails_only_if_both_copies_do_and_gets_no_third() {
    for (first, code, state) in
        [(0, 0, Succeeded), (1, 0, Succeeded), (0, 1, Failed), (1, 1, Failed)]
    {
        let (mut cluster, id, copies) = with_a_duplicate();
        end(&mut cluster, &copies[first], 1);
        cluster.advance_by(1000);
        assert_eq!(cluster.tasks_of(id), 1);
        end(&mut cluster, &copies[1 - first], code);
        assert_eq!(cluster.state(id), state);
    }
}

#[test]
fn there_is_no_duplicate_without_asking_or_without_another_node() {
    for (counts, speculate) in [(&[2, 2][..], false), (&[4], true)] {
        let (mut cluster, id) = with_a_straggler(counts, speculate);
        cluster.advance_by(1000);
        assert_eq!(cluster.tasks_of(id), 1);
    }
}

#[test]
fn a_duplicate_gives_way_only_to_a_job_that_its_room_lets_start() {
    let (mut cluster, id, [original, _]) = with_a_duplicate();
    cluster.try_submit(gpus(4), true).unwrap();
    assert_eq!(cluster.stopping(), []);
    let other = cluster.by("other").submit(gpus(2));
    let duplicate = cluster.live().into_iter().find(|attempt| attempt.stop.is_some()).unwrap();
    end(&mut cluster, &duplicate, 137);
    assert_eq!(cluster.state(other), Starting);
    end(&mut cluster, &original, 0);
    assert_eq!(cluster.state(id), Succeeded);
}
