//! Injects the faults. Up to two are active at once, so NATS sometimes loses its majority too.

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, SystemTime},
};

use nix::sys::signal::Signal;
use rand::{RngExt, seq::SliceRandom};
use rand_pcg::Pcg64;

use super::NODES;
use crate::{HEADS, ThreeHeads};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FaultKind {
    KillHead,
    KillCoordinator,
    KillNats,
    KillAgent,
    PauseCoordinator,
    PauseNats,
    PauseAgent,
    IsolateHead,
    /// Cuts a head off from the other heads. Nodes and clients still reach it.
    SplitHeads,
    IsolateNode,
    DockerOutage,
    RollingRestart,
}

const KINDS: [FaultKind; 12] = [
    FaultKind::KillHead,
    FaultKind::KillCoordinator,
    FaultKind::KillNats,
    FaultKind::KillAgent,
    FaultKind::PauseCoordinator,
    FaultKind::PauseNats,
    FaultKind::PauseAgent,
    FaultKind::IsolateHead,
    FaultKind::SplitHeads,
    FaultKind::IsolateNode,
    FaultKind::DockerOutage,
    FaultKind::RollingRestart,
];

pub struct Fault {
    kind: FaultKind,
    host: &'static str,
    started_at: SystemTime,
    ended_at: SystemTime,
}

/// Every fault of a run.
pub struct FaultLog(Vec<Fault>);

impl FaultLog {
    /// Whether a fault could have blocked a node's heartbeats at some time in this period.
    pub fn could_have_silenced(&self, node: &str, from: SystemTime, to: SystemTime) -> bool {
        let silences = |fault: &&Fault| match fault.kind {
            FaultKind::KillAgent | FaultKind::PauseAgent | FaultKind::IsolateNode => {
                fault.host == node
            }
            // The node may be connected to this head's nats-server. Moving to another server takes
            // most of this run's short `lost_after`.
            FaultKind::PauseNats | FaultKind::IsolateHead | FaultKind::SplitHeads => true,
            _ => false,
        };
        self.0.iter().filter(silences).any(|fault| fault.started_at <= to && fault.ended_at >= from)
    }

    pub fn summary(&self) -> String {
        let mut counts = BTreeMap::<_, u32>::new();
        for fault in &self.0 {
            *counts.entry(fault.kind).or_default() += 1;
        }
        format!("{} faults: {counts:?}", self.0.len())
    }
}

impl FaultKind {
    fn is_on_a_node(self) -> bool {
        matches!(self, Self::KillAgent | Self::PauseAgent | Self::IsolateNode | Self::DockerOutage)
    }

    fn services(self) -> &'static [&'static str] {
        match self {
            Self::KillHead | Self::RollingRestart => &["nats", "coordinator"],
            Self::KillCoordinator | Self::PauseCoordinator => &["coordinator"],
            Self::KillNats | Self::PauseNats => &["nats"],
            _ => &["agent"],
        }
    }

    fn set_active(self, cluster: &mut ThreeHeads, name: &str, is_active: bool) {
        let is_cut = |other: &str| {
            is_active && other != name && (self != Self::SplitHeads || HEADS.contains(&other))
        };
        let others: Vec<_> = cluster
            .site
            .hosts
            .iter()
            .filter(|(other, _)| is_cut(other))
            .map(|(_, host)| host.address.clone())
            .collect();
        let host = cluster.site.host(name);
        let services = self.services().iter();
        match self {
            Self::KillHead | Self::KillCoordinator | Self::KillNats | Self::KillAgent => {
                for service in services {
                    if is_active { host.kill(service) } else { host.start(service) }
                }
            }
            Self::PauseCoordinator | Self::PauseNats | Self::PauseAgent => {
                for service in services {
                    host.signal(service, if is_active { Signal::SIGSTOP } else { Signal::SIGCONT })
                }
            }
            Self::IsolateHead | Self::SplitHeads | Self::IsolateNode => host.cut_off_from(&others),
            Self::DockerOutage if is_active => host.docker.close(),
            Self::DockerOutage => host.docker.open(),
            Self::RollingRestart if is_active => restart_in_turn(cluster),
            Self::RollingRestart => {}
        }
    }
}

/// A rolling restart, by the steps in docs/admin/high-availability.md.
fn restart_in_turn(cluster: &mut ThreeHeads) {
    for head in HEADS {
        cluster.until_standbys_are_ready();
        for service in ["coordinator", "nats"] {
            let process = cluster.site.host(head).services.get_mut(service).unwrap();
            process.signal(Signal::SIGTERM);
            process.finish().ok();
        }
        cluster.restart(head);
    }
    for node in NODES {
        cluster.site.host(node).start("agent");
    }
}

/// Injects `count` faults. The kinds are dealt from a shuffled deck, so that all of them occur.
pub fn inject(cluster: &mut ThreeHeads, rng: &mut Pcg64, count: usize) -> FaultLog {
    let mut faults = Vec::<Fault>::new();
    let mut deck = Vec::new();
    let start = SystemTime::now();
    while faults.len() < count {
        let leader = cluster.leader();
        let first = faults.len();
        for _ in 0..rng.random_range(1..=2).min(count - first) {
            if deck.is_empty() {
                deck = KINDS.to_vec();
                deck.shuffle(rng);
            }
            let kind = deck[deck.len() - 1];
            let draw = rng.random_range(0..6);
            // Half of the faults on heads go straight to the leader.
            let host = if kind.is_on_a_node() {
                NODES[draw % 3]
            } else {
                HEADS.get(draw).unwrap_or(&leader)
            };
            let conflicts = |other: &Fault| {
                other.host == host || [other.kind, kind].contains(&FaultKind::RollingRestart)
            };
            if faults[first..].iter().any(conflicts) {
                break;
            }
            deck.pop();
            let started_at = SystemTime::now();
            println!(
                "{:7.1} s  {kind:?} on {host}, with {leader} leading",
                started_at.duration_since(start).unwrap().as_secs_f64()
            );
            kind.set_active(cluster, host, true);
            faults.push(Fault { kind, host, started_at, ended_at: started_at });
        }
        // Some faults end within the leader's lease, some after it, and some after `lost_after`.
        let durations_ms =
            [500..3000, 3000..8000, 11_000..16_000].map(|range| rng.random_range(range));
        sleep(Duration::from_millis(durations_ms[rng.random_range(0..3)]));
        for fault in &mut faults[first..] {
            fault.kind.set_active(cluster, fault.host, false);
            fault.ended_at = SystemTime::now();
        }
        for (name, host) in &mut cluster.site.hosts {
            for (service, process) in &mut host.services {
                assert!(
                    !process.has_ended(),
                    "{service} on {name} has ended by itself:\n{}",
                    process.stderr()
                );
            }
        }
        sleep(Duration::from_millis(rng.random_range(0..2500)));
    }
    FaultLog(faults)
}
