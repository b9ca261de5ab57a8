//! What goes wrong, and when it stops. A seed chooses the rates too, so some seeds have no fault of
//! a kind and some have far too many.

use std::time::Duration;

use rand::RngExt;
use tokio::time::Instant;

use super::{
    head,
    node::Node,
    world::{FAULT_PERIOD, World},
};

const DAY_MILLIS: i64 = 86_400_000;

/// The probabilities of the faults that can hit any message or any call to the store.
#[derive(Default, Clone, Copy)]
pub struct Rates {
    pub loss: f64,
    pub repeat: f64,
    pub lateness: f64,
    pub failed_call: f64,
    pub stale_read: f64,
    /// The chance that a head crashes at a call to the store or at a message.
    pub crash: f64,
}

pub fn begin(world: &mut World) {
    let mut rate = |max: f64| [0.0, max / 10.0, max][world.rng.random_range(0..3)];
    world.rates = Rates {
        loss: rate(0.3),
        repeat: rate(0.3),
        lateness: rate(0.3),
        failed_call: rate(0.15),
        stale_read: rate(0.1),
        crash: rate(0.01),
    };
    let count = world.rng.random_range(0..14);
    let span = FAULT_PERIOD.as_millis() as u64;
    for _ in 0..count {
        let at = world.millis(0..span);
        world.after(at, inject_fault);
    }
    if world.chance(0.3) {
        let at = world.millis(0..span);
        world.after(at, World::damage_newest_snapshot);
    }
    world.after(FAULT_PERIOD, stop_faults);
}

/// Injects one random fault into a head, a node or the store.
fn inject_fault(world: &mut World) {
    let leader = world.heads.iter().rposition(|head| head.handle.is_some());
    let any = world.rng.random_range(0..if world.has_three_heads { 3 } else { 1 });
    let slot = match leader {
        Some(leader) if world.chance(0.7) => leader,
        _ => any,
    };
    let any_node = world.rng.random_range(0..world.nodes.len());
    let node = match world.nodes.iter().position(Node::is_busy) {
        Some(busy) if world.chance(0.5) => busy,
        _ => any_node,
    };
    let length = world.millis(200..25_000);
    let until = Instant::now() + length;
    let away_for = 2 * length;
    let back_at = until + length;
    let kind = match world.rng.random_range(0..12) {
        0 => {
            head::crash(world, slot, length / 3);
            "crashes of a head"
        }
        1 => {
            head::pause(world, slot, length);
            "pauses of a head"
        }
        2 => {
            let is_noticed = world.chance(0.5);
            head::cut_off(world, slot, length, is_noticed);
            "heads cut off"
        }
        3 => {
            world.store_is_down_until = until - length / 2;
            "outages of the store"
        }
        4 => {
            // As when an admin starts one by hand, or a head's service is restarted before the old one has gone.
            let second_leader = (slot + 1) % 3;
            world.heads[second_leader].poses_as = Some(slot);
            head::start(world, second_leader);
            "second leaders"
        }
        5 => {
            let max_error = if world.chance(0.3) { 40 * DAY_MILLIS } else { 120_000 };
            world.heads[slot].clock_error = world.rng.random_range(-max_error..max_error);
            world.nodes[node].clock_error = world.rng.random_range(-DAY_MILLIS..DAY_MILLIS);
            if world.chance(0.3) {
                set_every_clock(world, world.heads[slot].clock_error);
                world.after(length, |world| set_every_clock(world, 0));
            }
            "clock jumps"
        }
        6 => {
            world.stop_agent(node, away_for, false);
            "crashes of an agent"
        }
        7 => {
            world.stop_agent(node, length, true);
            "reboots"
        }
        8 => {
            let last = if world.chance(0.3) { world.nodes.len() - 1 } else { node };
            for node in world.nodes[node..=last].iter_mut() {
                node.cut_off_until = Some(back_at);
            }
            "nodes cut off"
        }
        9 => {
            // The heads may be back before the disk is, or after it.
            if world.chance(0.8) {
                world.nodes[node].cut_off_until = Some(back_at);
            }
            let disk_away_for = world.millis(200..50_000);
            world.nodes[node].disk_is_down_until = Some(Instant::now() + disk_away_for);
            "nodes cut off from the shared disk"
        }
        10 => {
            world.nodes[node].cut_off_until = Some(back_at + length);
            let delay = world.millis(6000..10_000);
            world.after(delay, move |world| declare_lost(world, node));
            "nodes declared lost"
        }
        _ => {
            world.nodes[node].docker_is_down_until = Some(until);
            "outages of Docker"
        }
    };
    world.count(kind);
    world.trace(|| format!("  head {slot} or node {node}, for {length:?}"));
}

/// As when a site's time server is wrong.
fn set_every_clock(world: &mut World, error: i64) {
    for head in &mut world.heads {
        head.clock_error = error;
    }
    for node in &mut world.nodes {
        node.clock_error = error;
    }
}

/// Plays an operator who runs `remuda node lost` on a node that may well be running.
fn declare_lost(world: &mut World, node: usize) {
    let name = world.nodes[node].name.clone();
    world.oracle.declared_lost.insert(name.clone());
    for handle in world.heads.iter().filter_map(|head| head.handle.clone()) {
        let name = name.clone();
        world.tasks.spawn(async move {
            let _may_be_refused = handle.declare_node_lost(name).await;
        });
    }
}

/// Stops injecting faults. Those that have begun run their course, and one of three heads may stay
/// down for good.
fn stop_faults(world: &mut World) {
    world.trace(|| "the faults stop".to_owned());
    world.rates = Rates::default();
    let for_good = Duration::from_secs(1_000_000);
    if world.has_three_heads {
        let slot = world.rng.random_range(0..6);
        if slot < 3 {
            head::crash(world, slot, for_good);
        }
    } else {
        // Any second leader goes, and the one real head starts again.
        head::crash(world, 1, for_good);
        head::crash(world, 2, for_good);
        head::start(world, 0);
    }
}
