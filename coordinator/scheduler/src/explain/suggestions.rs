//! Which change to a waiting job would let it start now.

use std::borrow::Cow;

use remuda_common::{
    base::units::{Bytes, Cpus, Gpus, Seconds},
    job::spec::Demand,
};

use crate::{
    admission::feasibility::{gpus_flag, size_flag},
    allocation::{Candidate, PassView},
    placement::{gang::Gang, shape::Shape},
};

/// Each change is tried against the same free resources, reservations and quotas that a pass would
/// meet.
pub(super) fn changes_that_start(view: &PassView<'_>, candidate: &Candidate<'_>) -> Vec<String> {
    let index = view.cluster.index;
    let spec = &candidate.job.accepted.spec;
    let shape: &Shape = &candidate.class.shape;
    let scorer = view.first_fit();
    let headroom = view.headroom(&candidate.entry, candidate.bypass);
    let starts = |shape: &Shape| {
        let gang = Gang::new(shape, &index.kinds);
        let rooms = view.eligibility(shape, candidate.bypass).rooms(gang.candidates(index));
        let rooms = rooms.into_iter().map(|(node, room)| (node, Cow::Borrowed(room)));
        gang.fits(&scorer, rooms)
            && (headroom.is_unlimited() || headroom.allows(gang.min_charge(index)))
    };

    let reserved_starts =
        view.backfill.reservations().iter().filter_map(|reservation| reservation.plan.at);
    let booked_starts = view.cluster.state.bookings().map(|booking| booking.start);
    let longest_gap = reserved_starts
        .chain(booked_starts)
        .map(|at| at.since(view.now).as_secs())
        .max()
        .unwrap_or(0);
    // The limit leaves a minute over, so that it still holds by the time that someone has typed it.
    let starts_within = |minutes: u64| {
        starts(&Shape {
            max_duration: Some(Seconds(minutes * 60 + 60 + spec.grace.0)),
            ..shape.clone()
        })
    };
    let mut changes = Vec::new();
    if let Some(minutes) = largest(longest_gap / 60, starts_within) {
        changes.push(format!("--time {}", Seconds::minutes(minutes)));
    }

    for (position, role) in shape.pick(&spec.roles).enumerate() {
        let starts_with = |demand: &Demand| {
            let mut changed = shape.clone();
            changed.roles[position] = demand.clone();
            starts(&changed)
        };
        let suffix =
            if spec.roles.len() > 1 { format!(" for role {}", role.name) } else { String::new() };
        changes.extend(
            smaller_demands(&shape.roles[position], starts_with)
                .into_iter()
                .map(|flag| flag + &suffix),
        );
    }
    changes
}

/// The largest number from 1 to `max` that works, given that every smaller number works too.
fn largest(max: u64, works: impl Fn(u64) -> bool) -> Option<u64> {
    let mut good = 0;
    let mut bad = max + 1;
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        if works(middle) {
            good = middle;
        } else {
            bad = middle;
        }
    }
    (good > 0).then_some(good)
}

/// The flags that would each, by itself, let the demand start.
fn smaller_demands(asked: &Demand, starts: impl Fn(&Demand) -> bool) -> Vec<String> {
    // Finds the most of one resource below `amount`, in whole steps, with which the demand starts.
    let less = |amount: u64, step: u64, set: &dyn Fn(&mut Demand, u64)| {
        let with = |steps: u64| {
            let mut demand = asked.clone();
            set(&mut demand, steps * step);
            demand
        };
        largest(amount.saturating_sub(1) / step, |steps| starts(&with(steps))).map(with)
    };
    let gib = Bytes::gib(1).0;
    let stated = |size: Option<Bytes>| size.unwrap_or_default();
    let mut flags = Vec::new();

    let set_tasks = |demand: &mut Demand, count| {
        demand.replicas = count as u32;
        demand.max_replicas = count as u32;
    };
    if let Some(demand) = less(asked.replicas.into(), 1, &set_tasks) {
        let flag = if asked.one_per_node { "nodes" } else { "replicas" };
        flags.push(format!("--{flag} {}", demand.replicas));
    }

    // Fewer whole GPUs, or else twentieths of one.
    let set_gpus = |demand: &mut Demand, thousandths| demand.gpus = Gpus(thousandths);
    let fewer_gpus =
        less(asked.gpus.0, 1000, &set_gpus).or_else(|| less(asked.gpus.0.min(1000), 50, &set_gpus));
    if let Some(demand) = fewer_gpus {
        flags.push(gpus_flag(&demand));
    }
    let any_model = Demand { gpu_model: None, ..asked.clone() };
    if any_model != *asked && starts(&any_model) {
        flags.push(gpus_flag(&any_model));
    }
    let set_gpu_memory = |demand: &mut Demand, size| demand.gpu_memory = Some(Bytes(size));
    if let Some(demand) = less(stated(asked.gpu_memory).0, gib, &set_gpu_memory) {
        flags.push(size_flag("gpu-memory", stated(demand.gpu_memory)));
    }

    // For an amount that the job leaves unstated, the search starts above what any node has.
    let set_cpus = |demand: &mut Demand, thousandths| demand.cpus = Some(Cpus(thousandths));
    if let Some(demand) = less(asked.cpus.unwrap_or(Cpus::whole(1024)).0, 1000, &set_cpus) {
        flags.push(format!("--cpus {}", demand.cpus.unwrap_or_default()));
    }
    let set_memory = |demand: &mut Demand, size| demand.memory = Some(Bytes(size));
    if let Some(demand) = less(asked.memory.unwrap_or(Bytes::gib(65_536)).0, gib, &set_memory) {
        flags.push(size_flag("memory", stated(demand.memory)));
    }
    let set_scratch = |demand: &mut Demand, size| demand.scratch = Bytes(size);
    if let Some(demand) = less(asked.scratch.0, gib, &set_scratch) {
        flags.push(size_flag("scratch", demand.scratch));
    }

    let mut anywhere = asked.clone();
    anywhere.labels.clear();
    anywhere.features.clear();
    anywhere.hosts.clear();
    anywhere.exclude.clear();
    if anywhere != *asked && starts(&anywhere) {
        flags.push("no --label, --constraint, --hosts or --exclude".to_owned());
    }
    flags
}
