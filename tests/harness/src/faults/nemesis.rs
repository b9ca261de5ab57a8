//! Injects the faults. Up to two are active at once, so NATS sometimes loses its majority too.

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, SystemTime},
};

use nix::sys::signal::Signal;
use rand::{RngExt, seq::SliceRandom};
use rand_pcg::Pcg64;

use super::{
    NODES,
    load::{EndlessJob, SubmittedJob},
};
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

/// The ways in which a node is lost while its containers run on.
const SILENCING_KINDS: [FaultKind; 3] =
    [FaultKind::IsolateNode, FaultKind::KillAgent, FaultKind::PauseAgent];
/// One fault in this many lasts until a job has moved off its node.
const NODE_LOSS_EVERY: usize = 12;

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

/// Silences the node of a job that keeps writing, until that job has run to its end elsewhere.
/// Random faults seldom last that long, and without it nothing would test the fence.
fn lose_a_busy_node(cluster: &mut ThreeHeads, number: usize) -> (Fault, SubmittedJob) {
    cluster.until_standbys_are_ready();
    let job = EndlessJob::start(format!("endless-{number}"), &cluster.alice, &cluster.flags(""));
    let host = NODES.into_iter().find(|node| *node == job.node).unwrap();
    let kind = SILENCING_KINDS[number % SILENCING_KINDS.len()];
    println!("           {kind:?} on {host}, until its job has moved");
    let started_at = SystemTime::now();
    kind.set_active(cluster, host, true);
    let job = job.wait(&cluster.alice);
    kind.set_active(cluster, host, false);
    (Fault { kind, host, started_at, ended_at: SystemTime::now() }, job)
}

/// Injects `count` faults, and adds to `jobs` those that it submits itself. The kinds are dealt from
/// a shuffled deck, so that all of them occur.
pub fn inject(
    cluster: &mut ThreeHeads,
    rng: &mut Pcg64,
    count: usize,
    jobs: &mut Vec<SubmittedJob>,
) -> FaultLog {
    let mut node_losses = 0;
    let mut faults = Vec::<Fault>::new();
    let mut deck = Vec::new();
    let start = SystemTime::now();
    while faults.len() < count {
        if faults.len() >= node_losses * NODE_LOSS_EVERY {
            let (fault, job) = lose_a_busy_node(cluster, node_losses);
            faults.push(fault);
            jobs.push(job);
            node_losses += 1;
            continue;
        }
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
