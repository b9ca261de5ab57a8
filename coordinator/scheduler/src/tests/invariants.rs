//! What must hold after every step of every scenario.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{
        ids::{JobId, NodeName},
        units::Gpus,
    },
    node::resources::Resources,
};

use super::scenario::Scenario;
use crate::{Job, Scheduler, State, answers::NodeAnswer, fleet::Room, gang::Gang};

impl Scenario {
    pub(super) fn check(&self) {
        let state = self.scheduler.state();
        assert_eq!(*state, self.replayed, "the journal replays to the same state");
        assert_eq!(*state, State::from(state.records().clone()), "indexes agree with records");
        self.check_derived(&Scheduler::new(self.now, self.scheduler.settings, state.clone()));
        for job in state.records().jobs.values() {
            check_job(job);
        }
        self.check_short_cuts();

        let mut held = BTreeMap::<_, Gpus>::new();
        // One that takes over a GPU has the room of the one that is leaving it.
        let own_room: Vec<_> = self
            .live()
            .into_iter()
            .filter(|attempt| !state.overlaps(attempt))
            .map(|attempt| attempt.grant)
            .collect();
        for grant in own_room.clone() {
            for gpu in grant.gpus {
                *held.entry(gpu).or_default() += grant.gpu_share;
            }
        }
        assert!(held.values().all(|share| *share <= Gpus::whole(1)), "a GPU is overcommitted");
        for host in self.scheduler.hosts() {
            let ports: Vec<_> =
                state.attempts_on(host.name).filter_map(|(_, attempt)| attempt.ports).collect();
            assert_eq!(BTreeSet::from_iter(&ports).len(), ports.len(), "two tasks have one port");
            let granted: Resources = own_room
                .iter()
                .filter(|grant| grant.node == *host.name)
                .map(|grant| grant.resources())
                .sum();
            assert!(granted.cpus <= host.inventory().cpus, "CPUs are overcommitted");
            assert!(granted.memory <= host.inventory().memory, "memory is overcommitted");
            let unstarted =
                state.attempts_on(host.name).filter(|(_, own)| own.started_at.is_none());
            assert!(
                self.scheduler.flights.count(host.name).starts as usize <= unstarted.count(),
                "a start in flight has leaked"
            );
        }
    }

    /// Asking only some of the nodes gives what asking them all would.
    fn check_short_cuts(&self) {
        let it = &self.scheduler;
        let all = 0..self.scheduler.fleet.machines.len();
        for entry in it.state.jobs_after(JobId::NONE).filter_map(|job| it.queue.entry(job.id)) {
            let lane = it.queue.lane(entry.lane).unwrap();
            let leave = it.leave(self.now, &entry);
            let Some(NodeAnswer { role, wait }) = it.node_answer(self.now, lane, leave) else {
                continue;
            };
            let position = lane.shape.positions.iter().position(|own| *own == role).unwrap();
            let want = &Gang::new(&lane.shape, &it.fleet.kinds).wants[position];
            let whole = it.answers(want, all.clone(), it.access(self.now, &lane.shape, leave));
            let nearest = whole
                .refusers
                .into_iter()
                .next()
                .map(|own| (it.fleet.machines[own.node].name.clone(), own.refusal));
            assert_eq!((wait.room_for, wait.node.zip(wait.refusal)), (whole.room_for, nearest));
        }
    }

    fn check_derived(&self, fresh: &Scheduler) {
        let kept = &self.scheduler;
        let waiting = kept.state.records().jobs.values().filter(|job| job.is_waiting());
        assert_eq!(kept.queue.check(&kept.fleet), Vec::from_iter(waiting.map(|job| job.id)));
        let outline = |room: &Room| {
            (
                room.cpus,
                room.memory,
                room.tasks,
                room.gpus.iter().map(|gpu| gpu.free).collect::<Vec<_>>(),
            )
        };
        for machine in &kept.fleet.machines {
            let other = &fresh.fleet.machines[fresh.fleet.position(&machine.name).unwrap()];
            assert_eq!(
                (outline(&machine.room), &machine.windows),
                (outline(&other.room), &other.windows)
            );
        }
        let books = |of: &Scheduler| {
            let accounts = of.books.accounts.iter().map(|(account, tally)| {
                ((account.group, of.books.name(account.user).clone()), (tally.held, tally.charged))
            });
            BTreeMap::from_iter(accounts)
        };
        assert_eq!(books(kept), books(fresh), "a share or a quota has leaked");
        let ends: BTreeSet<_> = kept.ends.in_order().map(|(_, id)| id).collect();
        assert_eq!(ends, self.live().iter().map(|attempt| attempt.id).collect());
    }
}

fn check_job(job: &Job) {
    let granted: Resources = job.live_attempts().map(|attempt| attempt.grant.resources()).sum();
    let leaving = job.live_attempts().filter(|attempt| !attempt.is_staying()).count();
    assert_eq!(
        (job.live.granted, job.live.tasks as usize, job.live.leaving as usize),
        (granted, job.live_attempts().count(), leaving)
    );
    let limit = job.accepted.spec.array.as_ref().and_then(|array| array.limit);
    assert!(limit.is_none_or(|limit| job.live.tasks <= limit), "an array is over its limit");
    for (position, role) in job.accepted.spec.roles.iter().enumerate().filter(|(position, _)| {
        job.round > 0
            && job.live.tasks > 0
            && job.accepted.spec.roles_of_stage(job.stage).contains(position)
    }) {
        let of_role = job.attempts().filter(|attempt| attempt.grant.role == position);
        let nodes: Vec<&NodeName> = of_role.map(|attempt| &attempt.grant.node).collect();
        assert!(
            (role.replicas..=role.most_replicas()).contains(&(nodes.len() as u32)),
            "a gang is partial"
        );
        assert!(!role.one_per_node || BTreeSet::from_iter(&nodes).len() == nodes.len());
        assert!(nodes.iter().all(|node| !role.exclude.contains(node)));
    }
}
