//! Duplicates for the stragglers of an array. They run only where nothing that waits could.

use std::{collections::BTreeMap, time::Duration};

use remuda_common::base::{
    ids::{AttemptId, JobId},
    time::Timestamp,
};

use crate::{
    Scheduler,
    access::Leave,
    event::{Event, Grant},
    fleet::{NodeIndex, Room},
    gang::Gang,
    job::{Attempt, Job},
    pass::Pass,
    queue::Entry,
};

/// A straggler has run for so many times the median of its array.
const SLOWER_BY: u32 = 2;
/// Below this, starting a container takes much of what a duplicate could save.
const MIN_STRAGGLE: Duration = Duration::from_secs(10);

impl Job {
    /// How long a task must have run to be a straggler, once half are done and none waits.
    fn straggles_after(&self) -> Option<Duration> {
        let counts = self
            .array_counts()
            .filter(|counts| (counts.succeeded + counts.failed) * 2 >= counts.tasks)?;
        let limit = self.accepted.spec.array.as_ref()?.limit;
        if self.is_waiting()
            || self.stopping.is_some()
            || self.held_by.is_some()
            || limit.is_some_and(|limit| counts.running >= limit)
        {
            return None;
        }
        let mut runs: Vec<_> = self.growth.as_ref()?.recent_ms.iter().copied().collect();
        runs.sort_unstable();
        Some((Duration::from_millis(*runs.get(runs.len() / 2)?) * SLOWER_BY).max(MIN_STRAGGLE))
    }

    /// Of the tasks that may still get a duplicate, the one that has run for longest.
    fn oldest_single(&self, now: Timestamp) -> Option<(Timestamp, &Attempt)> {
        let duplicated = &self.growth.as_ref()?.duplicated;
        // A duplicate would not get the standard input.
        let reader = self.accepted.process.stdin.map(|_| self.accepted.spec.input_task());
        let single = self
            .attempts
            .values()
            .filter(|attempt| attempt.is_staying() && !duplicated.contains_key(&attempt.id.task))
            .filter(|attempt| Some(attempt.id.task) != reader);
        single
            .map(|attempt| (attempt.started_at.unwrap_or(now), attempt.as_ref()))
            .min_by_key(|(since, _)| *since)
    }
}

impl Scheduler {
    /// At the end of a pass, so that all that is free is idle.
    pub(crate) fn speculate(&mut self, now: Timestamp, pass: &mut Pass) {
        for job in self.speculators.clone() {
            while let Some((task, grant)) = self.next_duplicate(now, job, pass) {
                self.decide(now, Event::TaskDuplicated { at: now, job, task, grant });
            }
        }
    }

    fn next_duplicate(&self, now: Timestamp, id: JobId, pass: &mut Pass) -> Option<(u32, Grant)> {
        let job = self.state.job(id)?;
        let threshold = job.straggles_after()?;
        let (since, straggler) = job.oldest_single(now)?;
        if since + threshold > now {
            pass.wake_by(since + threshold);
            return None;
        }
        let shape = self.shape_of(job, true);
        let machines = &self.fleet.machines;
        let elsewhere =
            (0..machines.len()).filter(|node| machines[*node].name != straggler.grant.node);
        let rooms = self.access(now, &shape, Leave::default()).rooms(elsewhere);
        let seat = Gang::new(&shape, &self.fleet.kinds).seat(&mut self.scorer(), &rooms)?.pop()?;
        let grant = machines[seat.node].grant(&seat, 0);
        self.headroom(self.books.of_job(id)?.0)
            .allows(grant.resources())
            .then_some((straggler.id.task, grant))
    }

    /// Whether it can start once some duplicates have left. Those are told to.
    pub(crate) fn displace_duplicates(&mut self, now: Timestamp, entry: &Entry) -> bool {
        let Some(in_the_way) = self.duplicates_in_the_way(now, entry) else { return false };
        for attempt in in_the_way {
            self.decide(now, Event::DuplicateDropped { attempt });
        }
        true
    }

    fn duplicates_in_the_way(&self, now: Timestamp, entry: &Entry) -> Option<Vec<AttemptId>> {
        let jobs = self.speculators.iter().filter_map(|job| self.state.job(*job));
        let twins = Some(jobs.flat_map(|job| job.twins.values()).collect::<Vec<_>>())
            .filter(|all| !all.is_empty())?;
        let lane = self.queue.lane(entry.lane)?;
        let leave = self.leave(now, entry);
        let access = self.access(now, &lane.shape, leave);
        let before = self.headroom_of(entry, leave);
        let nodes = twins
            .iter()
            .filter_map(|twin| self.fleet.position(&twin.grant.node))
            .chain(lane.promising_nodes());
        let mut rooms: BTreeMap<NodeIndex, Room> =
            nodes.filter_map(|node| Some((node, access.room(node)?.clone()))).collect();
        let mut after = before.clone();
        for twin in &twins {
            let node = self.fleet.position(&twin.grant.node)?;
            if let Some(room) = rooms.get_mut(&node).filter(|_| access.bound_by(node).is_none()) {
                room.give_back(&twin.grant, &self.fleet.machines[node].inventory);
            }
            after.release(self.books.of_job(twin.id.job)?.0, twin.grant.resources());
        }
        let rooms: Vec<_> = rooms.iter().map(|(node, room)| (*node, room)).collect();
        let seats = lane.gang.least().seat(&mut self.scorer(), &rooms)?;
        let charge = Some(self.fleet.charge(&seats)).filter(|charge| after.allows(*charge))?;
        let is_under_a_seat = |twin: &Attempt| {
            seats.iter().any(|seat| self.fleet.machines[seat.node].name == twin.grant.node)
        };
        let needed: Vec<_> = twins
            .into_iter()
            .filter(|twin| is_under_a_seat(twin) || !before.allows(charge))
            .collect();
        (!needed.is_empty()).then(|| {
            needed.into_iter().filter(|twin| twin.is_staying()).map(|twin| twin.id).collect()
        })
    }
}
