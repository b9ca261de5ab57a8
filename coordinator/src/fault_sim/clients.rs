//! Simulated users, who repeat each request on any head until one confirms it, and a stand-in for
//! the archiving of finished jobs.

use std::time::Duration;

use rand::RngExt;
use remuda_common::{
    base::{
        ids::UserName,
        units::{Gpus, Seconds},
    },
    job::{
        retries::{NodeLoss, Retries},
        spec::{Accepted, Identity, JobSpec, RoleSpec},
    },
};
use remuda_scheduler::SubmitOptions;
use tokio::time::sleep;

use super::world::{FAULT_PERIOD, Shared, World};
use crate::leader::{CommandError, Handle, SubmitRequest};

pub fn begin(world: &mut World) {
    world.oracle.active_clients = world.rng.random_range(3..10);
    for number in 0..world.oracle.active_clients {
        let delay = world.millis(0..FAULT_PERIOD.as_millis() as u64);
        let spec = random_job(world, number);
        let cancel_after = world.chance(0.15).then(|| world.millis(0..15_000));
        let shared = world.shared();
        world.tasks.spawn(async move {
            sleep(delay).await;
            submit(&shared, spec, cancel_after).await;
            shared.lock().oracle.active_clients -= 1;
        });
    }
    let shared = world.shared();
    world.tasks.spawn(archive(shared));
}

fn random_job(world: &mut World, number: u32) -> JobSpec {
    let rng = &mut world.rng;
    let choices = [NodeLoss::Requeue, NodeLoss::Requeue, NodeLoss::Wait, NodeLoss::Fail];
    let on_node_loss = Some(choices[rng.random_range(0..4)]);
    let one =
        RoleSpec { command: vec!["true".into()], gpus: Gpus::whole(1), ..RoleSpec::default() };
    let (role, array) = match rng.random_range(0..6) {
        0 => (RoleSpec { replicas: 2, ..one }, None),
        1 => (one, "0-2".parse().ok()),
        2 => (RoleSpec { gpus: Gpus(500), ..one }, None),
        _ => (one, None),
    };
    let retries = Retries {
        count: rng.random_range(0..2),
        delay: Seconds(1),
        on_node_loss,
        ..Retries::default()
    };
    JobSpec {
        name: format!("job-{number}"),
        roles: vec![role],
        array,
        retries,
        grace: Seconds(3),
        ..JobSpec::default()
    }
}

/// Repeats a command on any head that takes itself for the leader, until one confirms it.
async fn until_confirmed<T, Reply>(world: &Shared, command: impl Fn(Handle) -> Reply) -> T
where
    Reply: Future<Output = Result<T, CommandError>>,
{
    loop {
        let handle = {
            let world = &mut *world.lock();
            let first = world.rng.random_range(0..3);
            (first..first + 3).find_map(|slot| world.heads[slot % 3].handle.clone())
        };
        if let Some(handle) = handle {
            match command(handle).await {
                Ok(outcome) => return outcome,
                Err(CommandError::Unavailable(_)) => {}
                Err(refusal) => panic!("a client's request is refused: {refusal}"),
            }
        }
        sleep(Duration::from_millis(500)).await;
    }
}

async fn submit(world: &Shared, spec: JobSpec, cancel_after: Option<Duration>) {
    let name = spec.name.clone();
    let by = "ada".parse::<UserName>().unwrap();
    let user = Identity { name: by.clone(), uid: 1000, gid: 1000, home: None };
    let request = || SubmitRequest {
        accepted: Accepted::new(user.clone(), spec.clone()),
        options: SubmitOptions { wait_for_nodes: true, ..SubmitOptions::default() },
        key: Some((name.parse().unwrap(), 0)),
        audit: None,
    };
    let submit = |leader: Handle| async move { leader.submit(request()).await };
    let (job, _) = until_confirmed(world, submit).await;
    world.lock().on_job_acknowledged(job, &name);
    if let Some(delay) = cancel_after {
        sleep(delay).await;
        let by = &by;
        let cancel =
            |leader: Handle| async move { Ok(leader.cancel_job(job, by.clone(), false).await?) };
        until_confirmed(world, cancel).await;
    }
}

/// Declares the finished jobs archived at intervals. Leaders and standbys then forget those jobs,
/// each in its own time.
async fn archive(world: Shared) {
    loop {
        sleep(Duration::from_secs(7)).await;
        let world = &mut *world.lock();
        let last = world.oracle.state.finished_jobs().last().and_then(|job| job.finish.as_ref());
        let archived = last.map_or(0, |finish| finish.ordinal);
        world.oracle.archived = archived;
        world.send_to_leaders(async |leader| leader.forget_finished(archived).await);
    }
}
