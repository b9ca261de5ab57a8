//! How the tasks of a gang find each other, and what their frameworks are told of that.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    base::ids::{JobId, NodeName},
    job::{
        environment::Environment,
        spec::{JobSpec, RoleSpec},
    },
};

/// The first of an attempt's ports. No other attempt on its node has any of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ports(pub u16);

/// What each of an attempt's ports is for, in the order of their numbers.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    /// The port for the task's own use, which TensorFlow takes too.
    Own,
    Torch,
    Jax,
    /// The port on which the init takes steps from `srun`.
    Steps,
}

impl Ports {
    pub const COUNT: u16 = 4;
    /// The ports of a task that has a network of its own. The second, 29500, is torch's usual port.
    pub const PRIVATE: Self = Self(29_499);

    pub fn of(self, purpose: Purpose) -> u16 {
        self.0 + purpose as u16
    }
}

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// One task of a gang, and where it can be reached.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Peer {
    pub role: usize,
    pub index: u32,
    pub node: NodeName,
    pub address: IpAddr,
    pub ports: Ports,
    pub gpus: usize,
}

impl Peer {
    pub fn socket(&self, purpose: Purpose) -> String {
        SocketAddr::new(self.address, self.ports.of(purpose)).to_string()
    }
}

/// One task's view of the tasks that run with it. `peers` has that task too, and is in task order.
pub struct Gang<'a> {
    pub job: JobId,
    pub spec: &'a JobSpec,
    pub peers: &'a [Peer],
    pub own: &'a Peer,
}

const TENSORFLOW_TYPES: [&str; 4] = ["chief", "evaluator", "ps", "worker"];

impl Gang<'_> {
    fn role(&self, peer: &Peer) -> &RoleSpec {
        &self.spec.roles[peer.role]
    }

    /// Lines for /etc/hosts: each task as `ROLE-INDEX`, and its node.
    pub fn hosts(&self) -> String {
        let line = |peer: &Peer| {
            format!("{} {} {}-{}\n", peer.address, peer.node, self.role(peer).name, peer.index)
        };
        self.peers.iter().map(line).collect()
    }

    /// The variables that give the addresses of this task and of each role's tasks.
    pub fn addresses(&self) -> Environment {
        let mut all = Environment::from([
            ("REMUDA_ADDRESS".to_owned(), self.own.address.to_string()),
            ("REMUDA_PORT".to_owned(), self.own.ports.of(Purpose::Own).to_string()),
        ]);
        for role in self.peers.chunk_by(|a, b| a.role == b.role) {
            let name = self.role(&role[0]).name.as_str().to_uppercase().replace('-', "_");
            let sockets: Vec<_> = role.iter().map(|peer| peer.socket(Purpose::Own)).collect();
            all.insert(format!("REMUDA_PEERS_{name}"), sockets.join(","));
        }
        all
    }

    /// The variables that torchrun, JAX and TensorFlow read.
    ///
    /// `RANK`, `WORLD_SIZE` and the like describe processes, so they are left to the launcher.
    pub fn frameworks(&self) -> Environment {
        let mut trainers: Vec<_> =
            self.peers.iter().filter(|peer| !self.role(peer).auxiliary).collect();
        // An elastic role's added tasks come and go, so its first must stay first.
        trainers.sort_by_key(|peer| Some(&self.role(peer).name) != self.spec.lead.as_ref());
        let mut all = Vec::new();
        if let Some(config) = self.tensorflow() {
            all.push(("TF_CONFIG", config));
        }
        if let Some(rank) = trainers.iter().position(|peer| *peer == self.own) {
            let first = trainers[0];
            let address = first.address.to_string();
            let port = first.ports.of(Purpose::Torch).to_string();
            all.extend([
                ("MASTER_ADDR", address.clone()),
                ("MASTER_PORT", port.clone()),
                ("NODE_RANK", rank.to_string()),
                ("PET_NPROC_PER_NODE", self.own.gpus.max(1).to_string()),
            ]);
            let elastic = trainers.iter().map(|peer| self.role(peer)).find(|role| role.elastic);
            all.extend(match elastic {
                Some(role) => {
                    let fixed =
                        trainers.iter().filter(|peer| !self.role(peer).elastic).count() as u32;
                    vec![
                        (
                            "PET_NNODES",
                            format!("{}:{}", fixed + role.replicas, fixed + role.replica_limit()),
                        ),
                        // Losing a task costs one restart, and by default torchrun allows none.
                        ("PET_MAX_RESTARTS", "10".to_owned()),
                        ("PET_RDZV_BACKEND", "c10d".to_owned()),
                        ("PET_RDZV_ENDPOINT", first.socket(Purpose::Torch)),
                        ("PET_RDZV_ID", self.job.to_string()),
                        ("PET_RDZV_CONF", format!("is_host={}", u8::from(rank == 0))),
                    ]
                }
                None => vec![
                    ("PET_NNODES", trainers.len().to_string()),
                    ("PET_NODE_RANK", rank.to_string()),
                    ("PET_MASTER_ADDR", address),
                    ("PET_MASTER_PORT", port),
                ],
            });
            if trainers.len() > 1 {
                all.extend([
                    ("JAX_COORDINATOR_ADDRESS", first.socket(Purpose::Jax)),
                    ("NUM_NODES", trainers.len().to_string()),
                ]);
            }
        }
        all.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// The value of `TF_CONFIG`.
    ///
    /// TensorFlow refuses task types that it does not know, so other roles count as workers.
    fn tensorflow(&self) -> Option<String> {
        let kind = |peer: &Peer| {
            let role = self.role(peer);
            let named = TENSORFLOW_TYPES.into_iter().find(|kind| *kind == role.name.as_str());
            named.or((!role.auxiliary).then_some("worker"))
        };
        let mut cluster = BTreeMap::<&str, Vec<String>>::new();
        for (peer, kind) in self.peers.iter().filter_map(|peer| Some((peer, kind(peer)?))) {
            cluster.entry(kind).or_default().push(peer.socket(Purpose::Own));
        }
        if self.peers.len() == 1 {
            return None;
        }
        let own = kind(self.own)?;
        let before = self.peers.iter().take_while(|peer| *peer != self.own);
        let index = before.filter(|peer| kind(peer) == Some(own)).count();
        Some(json!({ "cluster": cluster, "task": { "type": own, "index": index } }).to_string())
    }
}
