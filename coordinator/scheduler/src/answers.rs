//! What the nodes say to a waiting job.

use std::{cmp::Reverse, collections::BTreeSet, mem::discriminant};

use remuda_common::{
    api::{
        fit_error::{FitError, Remedy},
        pending_reason::PendingReason,
    },
    base::{ids::RoleName, time::Timestamp},
    node::resources::Resources,
};

use crate::{
    Scheduler,
    access::{Access, Leave},
    fleet::{NodeIndex, ungranted},
    gang::Gang,
    queue::Lane,
    want::Want,
};

/// To one role.
pub(crate) struct Answers {
    pub room_for: u32,
    /// One for each kind of refusal, the most promising first.
    pub refusers: Vec<Refuser>,
}

/// The most promising of the nodes that give one kind of refusal.
pub(crate) struct Refuser {
    pub node: NodeIndex,
    pub refusal: FitError,
    /// With itself.
    pub alike: usize,
    promise: (Remedy, bool, bool, i64, Reverse<NodeIndex>),
}

/// It is the same for all jobs of one shape and leave.
#[derive(Clone)]
pub(crate) struct NodeAnswer {
    /// The one that is furthest from having room.
    pub role: usize,
    pub wait: PendingReason,
}

impl Scheduler {
    /// The node's slots for the role, or the first thing in the way.
    fn ask(&self, want: &Want, node: NodeIndex, access: Access<'_>) -> Result<u32, FitError> {
        let machine = &self.fleet.machines[node];
        want.could_hold(machine)?;
        if !machine.open {
            self.host(&machine.name).map_or(Ok(()), |host| host.is_open())?;
        }
        want.has_enough_left(machine)?;
        if let Some(drain) = access.drained_by(node) {
            return Err(FitError::Drained { drain: drain.clone() });
        }
        if let Some(window) = access.barred_by(node) {
            return Err(FitError::Booked {
                booking: window.booking,
                start: window.start,
                end: window.end,
            });
        }
        let slots = want.slots(machine, &machine.room).map_err(|lack| {
            let is_free = || {
                self.host(&machine.name).is_some_and(|host| {
                    want.slots(machine, &ungranted(host, &machine.idle)).is_ok()
                })
            };
            match self.state.claims_on(&machine.name).next().filter(|_| is_free()) {
                Some((job, _)) => FitError::HeldFor { job, until: None },
                None => want.refusal(lack, machine, &machine.room),
            }
        })?;
        let slots = match access.closings(node).last() {
            Some(closing) => {
                want.slots(machine, &closing.room).map_err(|_| FitError::GpuDrained {
                    gpu: machine.inventory.gpus[closing.gpu].index,
                    drain: closing.drain.clone(),
                })?
            }
            None => slots,
        };
        let Some(held) = access.bound_by(node) else { return Ok(slots) };
        let spare = access.room(node).and_then(|room| want.slots(machine, room).ok());
        spare.ok_or(FitError::HeldFor { job: held.entry.job(), until: held.plan.at })
    }

    pub(crate) fn answers(
        &self,
        want: &Want,
        nodes: impl IntoIterator<Item = NodeIndex>,
        access: Access<'_>,
    ) -> Answers {
        let mut room_for = 0;
        let mut refusers = Vec::<Refuser>::new();
        for node in nodes {
            let refusal = match self.ask(want, node, access) {
                Ok(slots) => {
                    room_for += slots;
                    continue;
                }
                Err(refusal) => refusal,
            };
            let is_held = matches!(refusal, FitError::HeldFor { .. });
            let free = self.fleet.machines[node].room.free_gpus();
            let promise = (refusal.remedy(), is_held, !refusal.rules_it_out(), free, Reverse(node));
            match refusers.iter_mut().find(|it| discriminant(&it.refusal) == discriminant(&refusal))
            {
                Some(known) if known.promise > promise => known.alike += 1,
                Some(known) => *known = Refuser { node, refusal, alike: known.alike + 1, promise },
                None => refusers.push(Refuser { node, refusal, alike: 1, promise }),
            }
        }
        refusers.sort_by_key(|it| Reverse(it.promise));
        Answers { room_for, refusers }
    }

    /// Enough of them to find all the room and the most promising refusal. Of the nodes with no GPU
    /// free and none claimed, no later one is nearer than the first that only needs waiting for.
    fn nodes_to_ask(&self, want: &Want, access: Access<'_>) -> Vec<NodeIndex> {
        let all = 0..self.fleet.machines.len();
        let with_free = &self.fleet.with_free_gpus;
        let is_merely_full = |node: &NodeIndex| {
            !with_free.contains(node)
                && self.ask(want, *node, access).is_err_and(|it| it.remedy() == Remedy::Waiting)
        };
        let Some(full) = all.clone().take_while(|_| want.devices > 0).find(is_merely_full) else {
            return all.collect();
        };
        let claimed =
            self.state.index().claimants_on.keys().filter_map(|it| self.fleet.position(it));
        claimed.chain([full]).collect::<BTreeSet<_>>().union(with_free).copied().collect()
    }

    pub(crate) fn node_answer(
        &self,
        now: Timestamp,
        lane: &Lane,
        leave: Leave,
    ) -> Option<NodeAnswer> {
        let access = self.access(now, &lane.shape, leave);
        let gang = Gang::new(&lane.shape, &self.fleet.kinds);
        let of_roles = gang.wants.iter().zip(&lane.shape.positions).map(|(want, role)| {
            (
                *role,
                want.demand.replicas,
                self.answers(want, self.nodes_to_ask(want, access), access),
            )
        });
        let (role, tasks, Answers { room_for, refusers }) =
            of_roles.min_by_key(|(_, tasks, answers)| {
                u64::from(answers.room_for) * 1000 / u64::from(*tasks)
            })?;
        let nearest = refusers.into_iter().next();
        let (node, refusal) =
            nearest.map(|it| (self.fleet.machines[it.node].name.clone(), it.refusal)).unzip();
        let wait = PendingReason {
            role: RoleName::main(),
            tasks,
            room_for,
            node,
            refusal,
            restraint: None,
        };
        Some(NodeAnswer { role, wait })
    }

    /// On the nodes that it would get now, or else the least that it could be.
    pub(crate) fn likely_charge(&self, now: Timestamp, lane: &Lane, leave: Leave) -> Resources {
        let gang = Gang::new(&lane.shape, &self.fleet.kinds).least();
        let rooms = self.access(now, &lane.shape, leave).rooms(gang.candidates(&self.fleet));
        match (gang.seat(&mut self.scorer(), &rooms), lane.least) {
            (Some(seats), _) => self.fleet.charge(&seats),
            (None, Some((layout, least))) if layout == self.fleet.layout => least,
            (None, _) => gang.least_charge(&self.fleet),
        }
    }
}
