//! What goes wrong, and when it stops. A seed chooses the rates too, so some have none of a kind and
//! some far too many.

use std::time::Duration;

use rand::RngExt;
use tokio::time::Instant;

use super::{
    head,
    world::{FAULTS_FOR, World},
};

#[derive(Default, Clone, Copy)]
pub struct Rates {
    pub loss: f64,
    pub repeat: f64,
    pub lateness: f64,
    pub failed_call: f64,
    pub stale_read: f64,
    /// At each call to the store and each message.
    pub crash: f64,
}

pub fn begin(world: &mut World) {
    let mut rate = |most: f64| [0.0, most / 10.0, most][world.rng.random_range(0..3)];
    world.rates = Rates {
        loss: rate(0.3),
        repeat: rate(0.3),
        lateness: rate(0.3),
        failed_call: rate(0.15),
        stale_read: rate(0.1),
        crash: rate(0.01),
    };
    let count = world.rng.random_range(0..14);
    let span = FAULTS_FOR.as_millis() as u64;
    for _ in 0..count {
        let at = world.millis(0..span);
        world.after(at, strike);
    }
    if world.chance(0.3) {
        let at = world.millis(0..span);
        world.after(at, World::damage_newest_snapshot);
    }
    world.after(FAULTS_FOR, heal);
}

fn strike(world: &mut World) {
    let leader = world.heads.iter().rposition(|head| head.handle.is_some());
    let any = world.rng.random_range(0..if world.has_three_heads { 3 } else { 1 });
    let slot = leader.filter(|_| world.chance(0.7)).unwrap_or(any);
    let node = world.rng.random_range(0..world.nodes.len());
    let length = world.millis(200..25_000);
    let until = Instant::now() + length;
    let away_for = 2 * length;
    let back_at = until + length;
    let kind = match world.rng.random_range(0..10) {
        0 => {
            head::crash(world, slot, length / 3);
            "crashes of a head"
        }
        1 => {
            head::pause(world, slot, length);
            "pauses of a head"
        }
        2 => {
            let knows_it = world.chance(0.5);
            head::cut_off(world, slot, length, knows_it);
            "heads cut off"
        }
        3 => {
            world.store_is_down_until = until - length / 2;
            "outages of the store"
        }
        4 => {
            // As when an admin starts one by hand, or a head's service is restarted before the old one has gone.
            let twin = (slot + 1) % 3;
            world.heads[twin].poses_as = Some(slot);
            head::start(world, twin);
            "second leaders"
        }
        5 => {
            world.heads[slot].clock_error = world.rng.random_range(-120_000..120_000);
            world.nodes[node].clock_error = world.rng.random_range(-86_400_000..86_400_000);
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
        _ => {
            world.nodes[node].docker_is_down_until = Some(until);
            "outages of Docker"
        }
    };
    world.count(kind);
    world.tell(|| format!("  head {slot} or node {node}, for {length:?}"));
}

/// What has begun runs its course. Of three heads, one may stay down for good.
fn heal(world: &mut World) {
    world.tell(|| "the faults stop".to_owned());
    world.rates = Rates::default();
    let for_good = Duration::from_secs(1_000_000);
    let down = if world.has_three_heads {
        Some(world.rng.random_range(0..6)).filter(|slot| *slot < 3).into_iter().collect::<Vec<_>>()
    } else {
        vec![1, 2]
    };
    for slot in down {
        head::crash(world, slot, for_good);
    }
    if !world.has_three_heads {
        head::start(world, 0);
    }
}
