//! The nodes that a trace runs on: those that the trace names, changed by the user's options.

use std::collections::{BTreeMap, BTreeSet};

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
    model::{Node, Skipped, VirtualCluster},
    source::Source,
    table::{Row, RowError, Table, skip_row},
};

const MAX_NODES: usize = 100_000;
const MAX_GPUS_PER_NODE: u64 = 64;
const DEFAULT_GPUS_PER_NODE: u64 = 8;

/// The value of `--nodes`.
pub enum Nodes {
    Count(u32),
    /// Alibaba's node list, or a list of virtual clusters.
    List(Source),
}

/// The user's options for the size of the simulated cluster.
#[derive(Default)]
pub struct Sizing {
    pub nodes: Option<Nodes>,
    pub gpus_per_node: Option<u64>,
    pub cpus_per_node: Option<Cpus>,
    pub memory_per_node: Option<Bytes>,
    pub add_nodes: u32,
    /// The node that added nodes are copies of. By default, the node with the most GPUs.
    pub like: Option<NodeName>,
    pub remove_nodes: Vec<NodeName>,
}

pub(crate) fn inventory(cpus: Cpus, memory: Bytes, gpus: u64, model: Option<&str>) -> Inventory {
    let gpu = |index| {
        let uuid = format!("g{index}").parse().ok()?;
        Some(Gpu::new(uuid, index, model.map(str::to_owned), None))
    };
    let gpus = (0..gpus.min(MAX_GPUS_PER_NODE) as u32).filter_map(gpu).collect();
    Inventory { cpus, memory, gpus, ..Inventory::default() }
}

/// A node for traces in which only GPUs count. Its CPUs and memory divide evenly among its GPUs.
pub(crate) fn gpu_node(gpus: u64) -> Inventory {
    inventory(Cpus::whole(12 * gpus.max(1)), Bytes::gib(96 * gpus.max(1)), gpus, None)
}

/// Nodes with the same inventory, named by `prefix` and a number from 1.
pub(crate) fn identical_nodes(
    prefix: &str,
    count: usize,
    inventory: &Inventory,
) -> Result<Vec<Node>, UserError> {
    if count > MAX_NODES {
        return Err(UserError::new(format!(
            "{count} nodes are more than the {MAX_NODES} that can be simulated"
        )));
    }
    let mut nodes = Vec::new();
    for number in 1..=count {
        let name = format!("{prefix}{number}").parse()?;
        nodes.push(Node { name, inventory: inventory.clone() });
    }
    Ok(nodes)
}

fn skip_totals(row: &Row<'_>, name_column: &str) -> Result<(), RowError> {
    let name = row.text(name_column).trim_end_matches(':').to_lowercase();
    if ["total", "totals", "grand total", "sum"].contains(&name.as_str()) {
        return skip_row("it is a row of totals");
    }
    Ok(())
}

/// Reads a list of nodes in the format of Alibaba's trace.
pub(crate) fn read_node_list(
    source: &Source,
    skipped: &mut Skipped,
) -> Result<Vec<Node>, UserError> {
    let table = Table::find(source, &["cpu_milli", "gpu"]).ok_or_else(|| {
        UserError::new(format!("{} is not a list of nodes", source.name))
            .hint("it needs the columns cpu_milli, memory_mib and gpu, and may have sn and model")
    })?;
    table.require(&["cpu_milli", "memory_mib", "gpu"])?;
    let mut names = BTreeSet::new();
    table.read(skipped, |row| {
        skip_totals(row, "sn")?;
        if table.has("sn") && row.text("sn").is_empty() {
            return skip_row("the node has no name");
        }
        let cpus = Cpus(row.whole_number("cpu_milli")?);
        let memory = Bytes::mib(row.whole_number("memory_mib")?);
        let gpus = row.whole_number("gpu")?;
        if gpus > MAX_GPUS_PER_NODE || memory > limits::MEMORY || names.len() >= MAX_NODES {
            return skip_row("the node is too large, or one too many");
        }
        let name: NodeName = match row.text("sn").parse() {
            Ok(name) => name,
            Err(_) => format!("node{}", names.len() + 1).parse().map_err(RowError::Fatal)?,
        };
        if !names.insert(name.clone()) {
            return skip_row("the node is listed twice");
        }
        let model = Some(row.text("model")).filter(|model| !model.is_empty());
        Ok(Node { name, inventory: inventory(cpus, memory, gpus, model) })
    })
}

/// Reads a table that gives the number of nodes of each virtual cluster.
fn read_virtual_clusters(
    table: &Table<'_>,
    default_node: &Inventory,
    skipped: &mut Skipped,
) -> Result<Vec<VirtualCluster>, UserError> {
    let gpus_per_node = default_node.gpus.len() as u64;
    let rows = table.read(skipped, |row| {
        skip_totals(row, "vc")?;
        let nodes = row.whole_number("nodes")?;
        if table.has("gpus") && row.whole_number("gpus")? != nodes * gpus_per_node {
            let message = format!("its GPUs are not {gpus_per_node} for each node");
            return Err(RowError::Fatal(UserError::new(message).hint("give `--gpus-per-node`")));
        }
        Ok((row.text("vc").to_owned(), nodes as usize))
    })?;

    let mut nodes_by_queue = BTreeMap::<String, usize>::new();
    for (queue, count) in rows {
        *nodes_by_queue.entry(queue).or_default() += count;
    }
    if nodes_by_queue.values().sum::<usize>() > MAX_NODES {
        return Err(UserError::new(format!("the list has more than {MAX_NODES} nodes")));
    }
    let mut clusters = Vec::new();
    for (queue, count) in nodes_by_queue {
        let nodes = identical_nodes("node", count, default_node)?;
        clusters.push(VirtualCluster { queue: Some(queue), nodes });
    }
    Ok(clusters)
}

impl Sizing {
    pub(crate) fn gpus_per_node(&self) -> u64 {
        self.gpus_per_node.unwrap_or(DEFAULT_GPUS_PER_NODE)
    }

    /// Whether any option other than `--nodes N` is set.
    pub(crate) fn describes_nodes(&self) -> bool {
        self.gpus_per_node.is_some()
            || self.cpus_per_node.is_some()
            || self.memory_per_node.is_some()
            || matches!(self.nodes, Some(Nodes::List(_)))
            || self.adds_or_removes_nodes()
    }

    fn adds_or_removes_nodes(&self) -> bool {
        self.add_nodes > 0 || !self.remove_nodes.is_empty()
    }

    /// Applies the options to `trace_nodes`, the nodes that the trace itself names, if any.
    /// `default_node` is used where the user gives only a number of nodes.
    pub(crate) fn clusters(
        &self,
        trace_nodes: Vec<Node>,
        default_node: &Inventory,
        skipped: &mut Skipped,
    ) -> Result<Vec<VirtualCluster>, UserError> {
        if self.gpus_per_node > Some(MAX_GPUS_PER_NODE) {
            return Err(UserError::new(format!(
                "a simulated node has at most {MAX_GPUS_PER_NODE} GPUs"
            )));
        }
        let one_cluster = |nodes| vec![VirtualCluster::for_all_queues(nodes)];
        let mut clusters = match &self.nodes {
            None if trace_nodes.is_empty() => {
                return Err(UserError::new("this trace does not say how large its cluster is")
                    .hint("give `--nodes N`, or `--nodes FILE` with a list of them"));
            }
            None => one_cluster(trace_nodes),
            Some(Nodes::Count(count)) => {
                one_cluster(identical_nodes("node", *count as usize, default_node)?)
            }
            Some(Nodes::List(source)) => match Table::find(source, &["vc", "nodes"]) {
                Some(table) => read_virtual_clusters(&table, default_node, skipped)?,
                None => one_cluster(read_node_list(source, skipped)?),
            },
        };
        for node in clusters.iter_mut().flat_map(|cluster| &mut cluster.nodes) {
            self.resize(&mut node.inventory);
        }
        if let [cluster] = &mut clusters[..] {
            self.add_and_remove(&mut cluster.nodes)?;
        } else if self.adds_or_removes_nodes() {
            return Err(UserError::new("nodes cannot be added to or removed from a split cluster")
                .hint("edit its list"));
        }
        Ok(clusters)
    }

    fn resize(&self, node: &mut Inventory) {
        node.cpus = self.cpus_per_node.unwrap_or(node.cpus);
        node.memory = self.memory_per_node.unwrap_or(node.memory);
        let Some(count) = self.gpus_per_node else { return };
        let original_gpus = std::mem::replace(&mut node.gpus, gpu_node(count).gpus);
        if let Some(original) = original_gpus.first() {
            for gpu in &mut node.gpus {
                gpu.model = original.model.clone();
                gpu.memory = original.memory;
            }
        }
    }

    fn add_and_remove(&self, nodes: &mut Vec<Node>) -> Result<(), UserError> {
        for name in self.like.iter().chain(&self.remove_nodes) {
            if !nodes.iter().any(|node| node.name == *name) {
                let first = nodes.first().map(|node| node.name.to_string()).unwrap_or_default();
                let count = counted(nodes.len(), "node");
                return Err(UserError::new(format!("there is no node {name}"))
                    .hint(format!("this cluster has {count}, such as {first}")));
            }
        }
        let template = match &self.like {
            Some(name) => nodes.iter().find(|node| node.name == *name),
            None => {
                nodes.iter().max_by_key(|node| (node.inventory.gpus.len(), node.inventory.cpus))
            }
        };
        let template = template.map(|node| node.inventory.clone()).unwrap_or_default();
        nodes.retain(|node| !self.remove_nodes.contains(&node.name));
        nodes.extend(identical_nodes("added-", self.add_nodes as usize, &template)?);
        Ok(())
    }
}
