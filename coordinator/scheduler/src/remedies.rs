//! What change to a waiting job would let it start now.

use std::borrow::Cow;

use remuda_common::{
    base::{
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::spec::Demand,
};

use crate::{
    Scheduler,
    admission::{gpus_flag, size_flag},
    gang::{Gang, Shape},
    job::Job,
    queue::Entry,
    scoring::Scorer,
};

impl Scheduler {
    /// Each is tried against the same rooms, reservations and quotas as a real pass would meet.
    pub(crate) fn changes_that_start(
        &self,
        now: Timestamp,
        job: &Job,
        entry: &Entry,
        shape: &Shape,
    ) -> Vec<String> {
        let spec = &job.accepted.spec;
        let leave = self.leave(now, entry);
        let scorer = Scorer::new(None, &self.fleet, &self.mix.lessons);
        let headroom = self.headroom_of(entry, leave);
        let starts = |shape: &Shape| {
            let gang = Gang::new(shape, &self.fleet.kinds);
            let rooms = self.access(now, shape, leave).rooms(gang.candidates(&self.fleet));
            gang.fits(&scorer, rooms.into_iter().map(|(node, room)| (node, Cow::Borrowed(room))))
                && (headroom.is_unlimited() || headroom.allows(gang.least_charge(&self.fleet)))
        };
        let bookings = self.state.bookings().map(|booking| booking.start);
        let ends = self
            .reservations
            .iter()
            .filter_map(|held| held.plan.at)
            .chain(bookings)
            .map(|at| at.since(now).as_secs())
            .max();
        let with_limit =
            |limit: u64| Shape { longest: Some(Seconds(limit + spec.grace.0)), ..shape.clone() };
        // In whole minutes, so that it still holds by the time that someone has typed it.
        let minutes =
            largest(ends.unwrap_or(0) / 60, |minutes| starts(&with_limit(minutes * 60 + 60)));
        let mut changes: Vec<_> = minutes
            .map(|minutes| format!("--time {}", Seconds::minutes(minutes)))
            .into_iter()
            .collect();

        for (position, role) in shape.pick(&spec.roles).enumerate() {
            let with = |demand: &Demand| {
                let mut changed = shape.clone();
                changed.roles[position] = demand.clone();
                starts(&changed)
            };
            let place = if spec.roles.len() > 1 {
                format!(" for role {}", role.name)
            } else {
                String::new()
            };
            changes.extend(
                smaller_demands(&shape.roles[position], with).into_iter().map(|flag| flag + &place),
            );
        }
        changes
    }
}

/// The largest number from 1 to `most` that works, given that all below one that works do.
fn largest(most: u64, works: impl Fn(u64) -> bool) -> Option<u64> {
    let mut good = 0;
    let mut bad = most + 1;
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        *(if works(middle) { &mut good } else { &mut bad }) = middle;
    }
    (good > 0).then_some(good)
}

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
