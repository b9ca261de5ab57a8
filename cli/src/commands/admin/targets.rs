//! The nodes and GPUs that arguments such as `gpu[01-08]` and `gpu01:3` name.

use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::nodes::{GpuView, NodeView},
    base::{
        error::{UserError, quoted},
        hostlist,
        ids::NodeName,
    },
};

use crate::output::{self, joined};

/// A whole node, or one of its GPUs.
pub struct Target {
    pub node: NodeName,
    /// The GPU's index or UUID, as the user typed it.
    pub gpu: Option<String>,
}

impl Target {
    /// Whether the target includes a GPU. The UUID of a partitioned GPU includes all its slices.
    pub fn includes(&self, gpu: &GpuView) -> bool {
        if gpu.node != self.node {
            return false;
        }
        let Some(name) = &self.gpu else { return true };
        name.parse() == Ok(gpu.index)
            || gpu.uuid.as_str().eq_ignore_ascii_case(name)
            || gpu
                .slice_of
                .as_ref()
                .is_some_and(|parent| parent.as_str().eq_ignore_ascii_case(name))
    }
}

/// The cluster's nodes, in order of name, and their GPUs.
pub struct Inventory {
    pub nodes: Vec<NodeView>,
    pub gpus: Vec<GpuView>,
}

impl Inventory {
    pub async fn fetch(client: &Client) -> Result<Self, Error> {
        let (nodes, gpus) =
            tokio::try_join!(client.call(routes::list_nodes()), client.call(routes::list_gpus()))?;
        Ok(Self { nodes, gpus })
    }

    fn require(&self, target: &Target) -> Result<(), UserError> {
        let name = &target.node;
        if self.nodes.binary_search_by_key(&name, |node| &node.name).is_err() {
            return Err(UserError::new(format!("there is no node {name}"))
                .hint("`remuda nodes` lists them"));
        }
        if let Some(gpu) = &target.gpu
            && !self.gpus.iter().any(|known| target.includes(known))
        {
            let message = format!("{name} has no GPU {}", quoted(gpu));
            return Err(UserError::new(message).hint("`remuda gpus` lists them"));
        }
        Ok(())
    }
}

/// Parses `NODES` or `NODES:GPU,GPU`.
fn parse(text: &str) -> Result<Vec<Target>, UserError> {
    let (nodes, gpus) = match text.split_once(':') {
        Some((nodes, gpus)) => {
            (nodes, gpus.split(',').map(|gpu| Some(gpu.trim().to_owned())).collect())
        }
        None => (text, vec![None]),
    };
    let nodes = hostlist::expand(nodes)?;
    if nodes.is_empty() {
        return Err(UserError::new(format!("{} names no node", quoted(text))));
    }
    let mut targets = Vec::new();
    for node in nodes {
        for gpu in &gpus {
            targets.push(Target { node: node.clone(), gpu: gpu.clone() });
        }
    }
    Ok(targets)
}

/// Parses targets and checks that all of them exist, so that a typo in one changes none.
pub async fn resolve(client: &Client, texts: &[String]) -> anyhow::Result<Vec<Target>> {
    let mut targets = Vec::new();
    for text in texts {
        targets.extend(parse(text)?);
    }
    let inventory = Inventory::fetch(client).await?;
    for target in &targets {
        inventory.require(target)?;
    }
    Ok(targets)
}

/// Like [`resolve`], for a command that takes no GPUs.
pub async fn resolve_nodes(client: &Client, text: String) -> anyhow::Result<Vec<NodeName>> {
    let names = hostlist::expand(&text)?;
    resolve(client, &[text]).await?;
    Ok(names)
}

/// Says what state a node is in, after a command has changed it.
pub fn report_state(node: NodeView) {
    let mut parts = vec![format!(
        "{} is {}, with {} of {} GPUs free",
        node.name, node.state, node.gpus_free, node.gpus_total
    )];
    // Once a drain has begun, the reason only repeats what the user has typed.
    if !node.drain.is_some_and(|drain| drain.has_begun) {
        parts.extend(node.reason);
    }
    if !node.jobs.is_empty() {
        parts.push(format!("its jobs: {}", joined(&node.jobs, ", ")));
    }
    parts.extend(node.warnings);
    output::note(parts.join("; "));
}
