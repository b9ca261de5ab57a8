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
    // Less of one thing, in round steps, with all else as it was.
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
    let tasks = less(asked.replicas.into(), 1, &|demand, count| {
        (demand.replicas, demand.max_replicas) = (count as u32, count as u32)
    });
    let gpus = [1000, 50].into_iter().find_map(|step| {
        less(
            if step == 1000 { asked.gpus.0 } else { asked.gpus.0.min(1000) },
            step,
            &|demand, gpus| demand.gpus = Gpus(gpus),
        )
    });
    let any_model = Demand { gpu_model: None, ..asked.clone() };
    let anywhere = Demand {
        labels: <_>::default(),
        features: <_>::default(),
        hosts: <_>::default(),
        exclude: <_>::default(),
        ..asked.clone()
    };
    let changes = [
        tasks.map(|demand| {
            format!(
                "--{} {}",
                if asked.one_per_node { "nodes" } else { "replicas" },
                demand.replicas
            )
        }),
        gpus.map(|demand| gpus_flag(&demand)),
        (any_model != *asked && starts(&any_model)).then(|| gpus_flag(&any_model)),
        less(stated(asked.gpu_memory).0, gib, &|demand, size| {
            demand.gpu_memory = Some(Bytes(size))
        })
        .map(|demand| size_flag("gpu-memory", stated(demand.gpu_memory))),
        less(asked.cpus.unwrap_or(Cpus::whole(1024)).0, 1000, &|demand, cpus| {
            demand.cpus = Some(Cpus(cpus))
        })
        .map(|demand| format!("--cpus {}", demand.cpus.unwrap_or_default())),
        less(asked.memory.unwrap_or(Bytes::gib(65_536)).0, gib, &|demand, size| {
            demand.memory = Some(Bytes(size))
        })
        .map(|demand| size_flag("memory", stated(demand.memory))),
        (anywhere != *asked && starts(&anywhere))
            .then(|| "no --label, --constraint, --hosts or --exclude".to_owned()),
    ];
    changes.into_iter().flatten().collect()
}
