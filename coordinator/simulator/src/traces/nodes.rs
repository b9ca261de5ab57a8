//! The cluster that a trace runs on: what the trace says, changed by what the user says.

use remuda_common::{
    base::{
        error::UserError,
        ids::NodeName,
        limits,
        text::counted,
        units::{Bytes, Cpus},
    },
    node::inventory::{Gpu, Inventory},
};

use crate::traces::{
    model::{Machine, Pool, Skipped},
    source::Source,
    table::{Row, Table, Unusable, unusable},
};

const MAX_NODES: usize = 100_000;
const MAX_GPUS_PER_NODE: u64 = 64;
const USUAL_GPUS: u64 = 8;

pub enum Nodes {
    Count(u32),
    /// Alibaba's node list, or a list of virtual clusters.
    List(Source),
}

#[derive(Default)]
pub struct Sizing {
    pub nodes: Option<Nodes>,
    pub gpus_per_node: Option<u64>,
    pub cpus_per_node: Option<Cpus>,
    pub memory_per_node: Option<Bytes>,
    pub add_nodes: u32,
    /// What added nodes are copies of. By default, the node with the most GPUs.
    pub like: Option<NodeName>,
    pub remove_nodes: Vec<NodeName>,
}

pub(crate) fn inventory(cpus: Cpus, memory: Bytes, gpus: u64, model: &str) -> Inventory {
    let model = Some(model.to_owned()).filter(|model| !model.is_empty());
    let gpus = (0..gpus.min(MAX_GPUS_PER_NODE) as u32).filter_map(|index| {
        Some(Gpu::new(format!("g{index}").parse().ok()?, index, model.clone(), None))
    });
    Inventory { cpus, memory, gpus: gpus.collect(), ..Inventory::default() }
}

/// For traces in which only GPUs count. Each GPU's fair part of the rest is then a whole amount.
pub(crate) fn gpu_box(gpus: u64) -> Inventory {
    inventory(Cpus::whole(12 * gpus.max(1)), Bytes::gib(96 * gpus.max(1)), gpus, "")
}

pub(crate) fn copies(
    prefix: &str,
    count: usize,
    inventory: &Inventory,
) -> Result<Vec<Machine>, UserError> {
    if count > MAX_NODES {
        return Err(UserError::new(format!(
            "{count} nodes are more than the {MAX_NODES} that can be simulated"
        )));
    }
    (1..=count)
        .map(|number| Ok((format!("{prefix}{number}").parse()?, inventory.clone())))
        .collect()
}

fn not_a_total(row: &Row<'_>, name_column: &str) -> Result<(), Unusable> {
    let name = row.text(name_column).trim_end_matches(':').to_lowercase();
    if ["total", "totals", "grand total", "sum"].contains(&name.as_str()) {
        unusable("it is a row of totals")
    } else {
        Ok(())
    }
}

pub(crate) fn read_node_list(
    source: &Source,
    skipped: &mut Skipped,
) -> Result<Vec<Machine>, UserError> {
    let table = Table::find(source, &["cpu_milli", "gpu"]).ok_or_else(|| {
        UserError::new(format!("{} is not a list of nodes", source.name))
            .hint("it needs the columns cpu_milli, memory_mib and gpu, and may have sn and model")
    })?;
    table.require(&["cpu_milli", "memory_mib", "gpu"])?;
    let mut names = std::collections::BTreeSet::new();
    table.read(skipped, |row| {
        not_a_total(row, "sn")?;
        if table.has("sn") && row.text("sn").is_empty() {
            return unusable("the node has no name");
        }
        let cpus = Cpus(row.count("cpu_milli")?);
        let memory = row.count("memory_mib")?;
        let gpus = row.count("gpu")?;
        if gpus > MAX_GPUS_PER_NODE
            || Bytes::mib(memory) > limits::MEMORY
            || names.len() >= MAX_NODES
        {
            return unusable("the node is too large, or one too many");
        }
        let name = row
            .text("sn")
            .parse()
            .or_else(|_| format!("node{}", names.len() + 1).parse::<NodeName>());
        match name {
            Ok(name) if names.insert(name.clone()) => {
                Ok((name, inventory(cpus, Bytes::mib(memory), gpus, row.text("model"))))
            }
            _ => unusable("the node is listed twice"),
        }
    })
}

impl Sizing {
    pub(crate) fn gpus_per_node(&self) -> u64 {
        self.gpus_per_node.unwrap_or(USUAL_GPUS)
    }

    pub(crate) fn is_more_than_a_count(&self) -> bool {
        (self.gpus_per_node.is_some()
            || self.cpus_per_node.is_some()
            || self.memory_per_node.is_some())
            || (matches!(self.nodes, Some(Nodes::List(_)))
                || self.add_nodes > 0
                || !self.remove_nodes.is_empty())
    }

    /// `own` is the cluster that the trace brings, if any; `usual` is a node for a bare count.
    pub(crate) fn pools(
        &self,
        own: Vec<Machine>,
        usual: &Inventory,
        skipped: &mut Skipped,
    ) -> Result<Vec<Pool>, UserError> {
        if self.gpus_per_node > Some(MAX_GPUS_PER_NODE) {
            return Err(UserError::new(format!(
                "a simulated node has at most {MAX_GPUS_PER_NODE} GPUs"
            )));
        }
        let whole = |machines| vec![Pool { queue: None, machines }];
        let mut pools = match &self.nodes {
            None if own.is_empty() => {
                return Err(UserError::new("this trace does not say how large its cluster is")
                    .hint("give `--nodes N`, or `--nodes FILE` with a list of them"));
            }
            None => whole(own),
            Some(Nodes::Count(count)) => whole(copies("node", *count as usize, usual)?),
            Some(Nodes::List(source)) => match Table::find(source, &["vc", "nodes"]) {
                Some(table) => virtual_clusters(&table, usual, skipped)?,
                None => whole(read_node_list(source, skipped)?),
            },
        };
        for (_, node) in pools.iter_mut().flat_map(|pool| &mut pool.machines) {
            node.cpus = self.cpus_per_node.unwrap_or(node.cpus);
            node.memory = self.memory_per_node.unwrap_or(node.memory);
            if let Some(count) = self.gpus_per_node {
                let like = node.gpus.first().cloned();
                node.gpus = gpu_box(count).gpus;
                for (gpu, like) in node.gpus.iter_mut().zip(like.iter().cycle()) {
                    gpu.model = like.model.clone();
                    gpu.memory = like.memory;
                }
            }
        }
        match &mut pools[..] {
            [pool] => self.add_and_remove(&mut pool.machines)?,
            _ if self.add_nodes == 0 && self.remove_nodes.is_empty() => {}
            _ => {
                return Err(UserError::new(
                    "nodes cannot be added to or removed from a split cluster",
                )
                .hint("edit its list"));
            }
        }
        Ok(pools)
    }

    fn add_and_remove(&self, machines: &mut Vec<Machine>) -> Result<(), UserError> {
        if let Some(unknown) = self
            .like
            .iter()
            .chain(&self.remove_nodes)
            .find(|name| machines.iter().all(|m| m.0 != **name))
        {
            let first = machines.first().map(|(name, _)| name.to_string()).unwrap_or_default();
            return Err(UserError::new(format!("there is no node {unknown}")).hint(format!(
                "this cluster has {}, such as {first}",
                counted(machines.len(), "node")
            )));
        }
        let models =
            machines.iter().filter(|(name, _)| self.like.as_ref().is_none_or(|like| like == name));
        let model = models
            .max_by_key(|(_, node)| (node.gpus.len(), node.cpus))
            .map(|(_, node)| node.clone());
        machines.retain(|(name, _)| !self.remove_nodes.contains(name));
        machines.extend(copies("added-", self.add_nodes as usize, &model.unwrap_or_default())?);
        Ok(())
    }
}

fn virtual_clusters(
    table: &Table<'_>,
    usual: &Inventory,
    skipped: &mut Skipped,
) -> Result<Vec<Pool>, UserError> {
    let sizes = table.read(skipped, |row| {
        not_a_total(row, "vc")?;
        let nodes = row.count("nodes")?;
        if table.has("gpus") && row.count("gpus")? != nodes * usual.gpus.len() as u64 {
            let fault = format!("its GPUs are not {} for each node", usual.gpus.len());
            return Err(Unusable::File(UserError::new(fault).hint("give `--gpus-per-node`")));
        }
        Ok((row.text("vc").to_owned(), nodes as usize))
    })?;
    let mut totals = std::collections::BTreeMap::<String, usize>::new();
    for (queue, nodes) in sizes {
        *totals.entry(queue).or_default() += nodes;
    }
    if totals.values().sum::<usize>() > MAX_NODES {
        return Err(UserError::new(format!("the list has more than {MAX_NODES} nodes")));
    }
    totals
        .into_iter()
        .map(|(queue, nodes)| {
            Ok(Pool { queue: Some(queue), machines: copies("node", nodes, usual)? })
        })
        .collect()
}
