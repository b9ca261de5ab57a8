//! How arrays and elastic roles grow and shrink.

use remuda_common::{
    base::ids::JobId,
    job::{
        ending::Exit,
        slurm::Batch,
        spec::JobSpec,
        state::JobState::{Cancelled, Failed, Pending, Running, Succeeded},
    },
    protocol::{
        agent::{Ended, Observed},
        telemetry::GpuReading,
    },
};

use crate::tests::scenario::{
    Scenario, array, elastic, gpus, inventory_of, job, limited, name, opportunistic, tasks,
};
use crate::{Input, Load};

const BRAKED: &str = "classes.default.brakes.always = true";

fn end_task(cluster: &mut Scenario, job: JobId, task: usize, code: i32) {
    cluster.report_task(job, task, Observed::Ended(Ended::without_running(Exit::with_code(code))));
}

/// How many tasks a job has, now and after each ten seconds.
fn widths<const N: usize>(cluster: &mut Scenario, job: JobId) -> [usize; N] {
    [(); N].map(|()| {
        cluster.obey();
        let width = cluster.tasks_of(job);
        cluster.advance_by(10);
        width
    })
}

#[test]
fn arrays_and_elastic_roles_grow_as_their_classs_brakes_allow_and_gangs_never_wait() {
    for (brakes, spec, expected) in [
        ("", array("0-999", gpus(1)), [24; 5]),
        ("", elastic(3, 16), [16; 5]),
        ("predict = false", array("0-999", gpus(1)), [24; 5]),
        ("always = false, initial_cap = 5", array("0-999", gpus(1)), [24; 5]),
        ("always = true", array("0-999", gpus(1)), [2, 4, 8, 16, 24]),
        ("always = true", array("0-999%6", gpus(1)), [2, 4, 6, 6, 6]),
        ("doubling = true", elastic(3, 16), [3, 6, 12, 16, 16]),
        ("always = true", job(tasks(20, 1)), [20; 5]),
        ("initial_cap = 5, prove_after = '20s'", array("0-999", gpus(1)), [5, 5, 10, 10, 20]),
        ("always = true, doubling = false", array("0-999", gpus(1)), [2, 24, 24, 24, 24]),
        ("always = true, initial_cap = 0, doubling = false", elastic(1, 16), [16; 5]),
    ] {
        let mut cluster =
            Scenario::under(&format!("classes.default.brakes = {{ {brakes} }}"), &[8; 3]);
        let id = cluster.submit(spec);
        assert_eq!(widths(&mut cluster, id), expected, "{brakes}");
    }
}

#[test]
fn by_default_the_brakes_hold_back_only_tasks_that_would_preempt() {
    let mut cluster = Scenario::with_gpus(&[8]);
    for _ in 0..8 {
        cluster.by("bo").run(opportunistic(gpus(1)));
    }
    let id = cluster.by("ann").submit(array("0-999", gpus(1)));
    assert_eq!(widths(&mut cluster, id), [2, 4, 8]);
}

/// Fails each task from `first` on as soon as it has started, until no new one starts.
fn fail_from(cluster: &mut Scenario, id: JobId, first: u32) {
    cluster.obey();
    while let Some(attempt) = cluster.live().into_iter().find(|attempt| attempt.id.task >= first) {
        end_task(cluster, id, attempt.id.task as usize, 3);
        cluster.obey();
    }
}

#[test]
fn an_array_stops_early_only_once_very_many_tasks_have_failed_and_none_has_worked() {
    let slurm = |mut spec: JobSpec| {
        spec.roles[0].command.clear();
        let batch = Batch { script: "#!/bin/sh\nfalse".into(), ..Batch::default() };
        JobSpec { slurm: Some(batch.into()), ..spec }
    };
    for (policy, spec, expected) in [
        ("", array("0-24", gpus(1)), 25),
        ("", array("0-29", gpus(1)), 25),
        (BRAKED, array("0-29", gpus(1)), 25),
        ("", array("0-59", gpus(1)), 31),
        ("", array("0-999999", gpus(1)), 101),
        ("", JobSpec { keep_going: true, ..array("0-29", gpus(1)) }, 30),
        (BRAKED, slurm(array("0-29", gpus(1))), 30),
    ] {
        let mut cluster = Scenario::under(policy, &[1]);
        let id = cluster.submit(spec);
        fail_from(&mut cluster, id, 0);
        let summary = cluster.view(id).summary;
        let counts = summary.array.unwrap();
        assert_eq!((summary.state, summary.exit_code, counts.begun), (Failed, Some(3), expected));
        assert_eq!(summary.reason.unwrap().contains("never ran"), expected < counts.tasks);
    }
}

#[test]
fn an_array_goes_on_if_one_task_still_runs_while_the_others_fail_at_once() {
    let mut cluster = Scenario::with_gpus(&[2]);
    let id = cluster.submit(array("0-39", gpus(1)));
    fail_from(&mut cluster, id, 1);
    assert!(cluster.reason(id).contains("25 of its tasks have failed at once"));
    cluster.advance_by(10);
    fail_from(&mut cluster, id, 1);
    end_task(&mut cluster, id, 0, 0);
    assert_eq!(cluster.reason(id), "39 of its 40 tasks failed; task 1: exited with code 3");
}

#[test]
fn a_task_proves_itself_by_succeeding_or_by_using_its_gpu() {
    let mut cluster =
        Scenario::under("classes.default.brakes = { always = true, predict = false }", &[8]);
    let id = cluster.run(array("0-999", gpus(1)));
    end_task(&mut cluster, id, 0, 0);
    cluster.obey();
    assert_eq!(cluster.tasks_of(id), 4);
    let gpus = inventory_of("a", "NVIDIA A100", 8).gpus.into_iter();
    let gpus = gpus
        .map(|gpu| GpuReading { utilization_percent: Some(90), ..GpuReading::unmeasured(gpu) })
        .collect();
    cluster.input(Input::Load { node: name("a"), load: Load { gpus, ..Load::default() } });
    assert_eq!(cluster.tasks_of(id), 8);
}

#[test]
fn an_array_does_not_grow_where_its_work_will_end_first_unless_that_proves_wrong() {
    let mut cluster = Scenario::under(BRAKED, &[8]);
    let id = cluster.run(array("0-19", gpus(1)));
    cluster.advance_by(2);
    end_task(&mut cluster, id, 0, 0);
    assert!(
        cluster
            .reason(id)
            .ends_with("it stays at 2 tasks, since its remaining work should end in 19s"),
        "{}",
        cluster.reason(id)
    );
    // With no more successes, it grows to what could still end the work in time.
    assert_eq!(widths(&mut cluster, id), [2, 4, 7]);
}

#[test]
fn an_arrays_remaining_work_counts_each_tasks_start_but_not_the_first_pull() {
    let mut cluster = Scenario::under(BRAKED, &[8]);
    let id = cluster.submit(array("0-39", gpus(1)));
    for (startup_s, task, left) in [(15, 0, "1s"), (2, 2, "38s")] {
        cluster.advance_by(startup_s);
        cluster.obey();
        end_task(&mut cluster, id, task, 0);
        let reason = cluster.reason(id);
        assert!(reason.ends_with(&format!("should end in {left}")), "{reason}");
    }
}

#[test]
fn an_elastic_role_does_not_grow_where_its_file_says_that_little_is_left() {
    for (left, width) in [([100.0, 50.0], 2), ([100.0, 99.0], 4)] {
        let mut cluster = Scenario::under(BRAKED, &[8]);
        let id = cluster.run(elastic(2, 8));
        for left in left {
            let mut usage =
                crate::tests::scenario::usage_of(&cluster.live()[0], Default::default());
            usage.remaining_work = Some(left);
            cluster.input(Input::Load {
                node: name("a"),
                load: Load { attempts: vec![usage], ..Load::default() },
            });
            cluster.advance_by(5);
        }
        assert_eq!(cluster.tasks_of(id), width);
    }
}

#[test]
fn the_tasks_of_an_array_fail_time_out_and_are_preempted_one_by_one() {
    let mut cluster = Scenario::under("classes.default.brakes.initial_cap = 3", &[3]);
    let id = cluster.run(opportunistic(array("1-7:2", limited(gpus(1), 100))));
    cluster.advance_by(20);
    end_task(&mut cluster, id, 1, 0);
    let other = cluster.submit(gpus(1));
    cluster.obey();
    end_task(&mut cluster, id, 3, 9);
    cluster.obey();
    let [again] = &cluster
        .live()
        .into_iter()
        .filter(|attempt| attempt.id.number == 2)
        .collect::<Vec<_>>()[..]
    else {
        panic!()
    };
    assert_eq!((again.index, cluster.state(other)), (7, Running));
    cluster.run_for(80);
    assert_eq!(cluster.tasks_of(id), 1);
    end_task(&mut cluster, id, 7, 0);
    assert_eq!(cluster.reason(id), "2 of its 4 tasks failed; task 3: exited with code 9");

    let record = cluster.scheduler.state().job(id).unwrap();
    let mut page = cluster.view(id).tasks;
    record.fill_in(
        &mut page,
        cluster
            .scheduler
            .state()
            .spent()
            .filter_map(|spent| spent.attempt.clone())
            .filter(|attempt| attempt.id.job == id),
    );
    assert_eq!(
        page.iter().map(|task| (task.index, task.state)).collect::<Vec<_>>(),
        [(1, Succeeded), (3, Failed), (5, Failed), (7, Succeeded)]
    );
}

#[test]
fn a_million_tasks_are_one_small_record() {
    let mut cluster = Scenario::with_gpus(&[4]);
    let id = cluster.run(array("0-999999", gpus(1)));
    for task in 0..200 {
        end_task(&mut cluster, id, task, 0);
    }
    assert!(
        serde_json::to_string(cluster.scheduler.state().job(id).unwrap()).unwrap().len() < 4000
    );
    cluster.cancel(id);
    cluster.obey();
    assert_eq!(
        (cluster.state(id), cluster.view(id).summary.array.unwrap().succeeded),
        (Cancelled, 200)
    );
}

#[test]
fn an_elastic_role_shrinks_with_its_share_and_grows_back_without_a_restart() {
    for user in ["ann", "bo"] {
        let mut cluster = Scenario::under("preempt = 'share'\nmin_run = 0", &[8]);
        let id = cluster.by("ann").submit(elastic(2, 16));
        cluster.run_for(30);
        let other = cluster.by(user).submit(elastic(1, 16));
        cluster.run_for(60);
        assert_eq!([cluster.tasks_of(id), cluster.tasks_of(other)], [4, 4], "{user}");
        cluster.cancel(other);
        cluster.run_for(30);
        let tasks = cluster.view(id).tasks;
        assert_eq!((cluster.tasks_of(id), tasks[0].attempt, tasks[7].attempt), (8, 1, 2));
    }
}

#[test]
fn an_elastic_role_outlives_a_task_that_it_added_and_stops_growing_once_one_has_finished() {
    let mut cluster = Scenario::with_gpus(&[2, 2]);
    let id = cluster.submit(elastic(2, 4));
    cluster.run_for(20);
    cluster.heartbeating.remove(&name("b"));
    cluster.run_for(300);
    assert_eq!((cluster.state(id), cluster.tasks_of(id)), (Running, 2));
    end_task(&mut cluster, id, 0, 0);
    assert_eq!(cluster.tasks_of(id), 1);
    end_task(&mut cluster, id, 1, 0);
    assert_eq!(cluster.state(id), Succeeded);
    let waiting = cluster.submit(elastic(3, 4));
    assert_eq!(cluster.state(waiting), Pending);
}
