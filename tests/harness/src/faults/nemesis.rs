//! The faults. Up to two are under way at once, so the store sometimes loses its majority too.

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
enum Kind {
    KillHead,
    KillCoordinator,
    KillNats,
    KillAgent,
    PauseCoordinator,
    PauseNats,
    PauseAgent,
    IsolateHead,
    /// Nodes and clients still reach it.
    SplitHeads,
    IsolateNode,
    DockerOutage,
    RollingRestart,
}

const KINDS: [Kind; 12] = [
    Kind::KillHead,
    Kind::KillCoordinator,
    Kind::KillNats,
    Kind::KillAgent,
    Kind::PauseCoordinator,
    Kind::PauseNats,
    Kind::PauseAgent,
    Kind::IsolateHead,
    Kind::SplitHeads,
    Kind::IsolateNode,
    Kind::DockerOutage,
    Kind::RollingRestart,
];

pub struct Fault {
    kind: Kind,
    host: &'static str,
    began: SystemTime,
    ended: SystemTime,
}

pub struct Struck(Vec<Fault>);

impl Struck {
    /// Whether a fault could have kept a node from being heard at some time in this span.
    pub fn has_silenced(&self, node: &str, from: SystemTime, to: SystemTime) -> bool {
        let silences = |fault: &&Fault| match fault.kind {
            Kind::KillAgent | Kind::PauseAgent | Kind::IsolateNode => fault.host == node,
            // Its nats-server may be this one, and it takes most of this run's short grace period to leave that.
            Kind::PauseNats | Kind::IsolateHead | Kind::SplitHeads => true,
            _ => false,
        };
        self.0.iter().filter(silences).any(|fault| fault.began <= to && fault.ended >= from)
    }

    pub fn summary(&self) -> String {
        let mut counts = BTreeMap::<_, u32>::new();
        for fault in &self.0 {
            *counts.entry(fault.kind).or_default() += 1;
        }
        format!("{} faults: {counts:?}", self.0.len())
    }
}

impl Kind {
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

    fn set(self, cluster: &mut ThreeHeads, name: &str, is_on: bool) {
        let is_cut = |other: &str| {
            is_on && other != name && (self != Self::SplitHeads || HEADS.contains(&other))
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
            Self::KillHead | Self::KillCoordinator | Self::KillNats | Self::KillAgent => services
                .for_each(|service| if is_on { host.kill(service) } else { host.start(service) }),
            Self::PauseCoordinator | Self::PauseNats | Self::PauseAgent => {
                for service in services {
                    host.signal(service, if is_on { Signal::SIGSTOP } else { Signal::SIGCONT })
                }
            }
            Self::IsolateHead | Self::SplitHeads | Self::IsolateNode => host.cut_off_from(&others),
            Self::DockerOutage if is_on => host.docker.close(),
            Self::DockerOutage => host.docker.open(),
            Self::RollingRestart if is_on => restart_in_turn(cluster),
            Self::RollingRestart => {}
        }
    }
}

/// As docs/admin/high-availability.md has an admin do it.
fn restart_in_turn(cluster: &mut ThreeHeads) {
    for head in HEADS {
        cluster.until_whole();
        for service in ["coordinator", "nats"] {
            let process = cluster.site.host(head).services.get_mut(service).unwrap();
            process.signal(Signal::SIGTERM);
            process.finish().ok();
        }
        cluster.revive(head);
    }
    for node in NODES {
        cluster.site.host(node).start("agent");
    }
}

pub fn strike(cluster: &mut ThreeHeads, rng: &mut Pcg64, count: usize) -> Struck {
    let mut struck = Vec::<Fault>::new();
    let mut deck = Vec::new();
    let start = SystemTime::now();
    while struck.len() < count {
        let leader = cluster.leader();
        let first = struck.len();
        for _ in 0..rng.random_range(1..=2).min(count - first) {
            if deck.is_empty() {
                deck = KINDS.to_vec();
                deck.shuffle(rng);
            }
            let kind = deck[deck.len() - 1];
            let host = match rng.random_range(0..6) {
                any if kind.is_on_a_node() => NODES[any % 3],
                any => HEADS.get(any).unwrap_or(&leader),
            };
            if struck[first..].iter().any(|other| {
                other.host == host || [other.kind, kind].contains(&Kind::RollingRestart)
            }) {
                break;
            }
            deck.pop();
            let began = SystemTime::now();
            println!(
                "{:7.1} s  {kind:?} on {host}, with {leader} leading",
                began.duration_since(start).unwrap().as_secs_f64()
            );
            kind.set(cluster, host, true);
            struck.push(Fault { kind, host, began, ended: began });
        }
        // The lengths are the subject: some are within the lease, and some past the grace period.
        sleep(Duration::from_millis(
            [500..3000, 3000..8000, 11_000..16_000].map(|span| rng.random_range(span))
                [rng.random_range(0..3)],
        ));
        for fault in &mut struck[first..] {
            fault.kind.set(cluster, fault.host, false);
            fault.ended = SystemTime::now();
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
    Struck(struck)
}
