//! `node test`: runs a small CUDA kernel on each idle GPU.

use futures_util::{StreamExt, TryStreamExt, stream};
use remuda_client::{Client, routes};
use remuda_common::{
    base::ids::NodeName,
    node::gpu_test::{GPU_TEST_TIMEOUT, GpuTest, TestOutcome},
};

use super::targets;
use crate::output::{self, Format};

const NODES_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// A node, or a range such as `gpu[01-08]` [default: every node that has GPUs]
    nodes: Vec<String>,
    #[command(flatten)]
    format: Format,
}

async fn nodes_to_test(client: &Client, named: Vec<String>) -> anyhow::Result<Vec<NodeName>> {
    if !named.is_empty() {
        return targets::resolve_nodes(client, named.join(",")).await;
    }
    let nodes = client.call(routes::list_nodes()).await?;
    Ok(nodes.into_iter().filter(|node| node.gpus_total > 0).map(|node| node.name).collect())
}

fn table(results: &[GpuTest]) -> String {
    let rows = results.iter().map(|test| {
        let outcome = test.outcome.to_string().replace('_', " ");
        let detail = match &test.remedy {
            Some(remedy) => format!("{}; to mend it: {remedy}", test.detail),
            None => test.detail.clone(),
        };
        [format!("{}:{}", test.node, test.gpu), outcome, detail]
    });
    output::table(["GPU", "RESULT", "DETAIL"], rows)
}

/// Fails only if a GPU has failed. A test that could not run is a warning.
pub async fn run(client: &Client, Args { nodes, format }: Args) -> anyhow::Result<()> {
    let nodes = nodes_to_test(client, nodes).await?;
    if nodes.is_empty() {
        output::note("no node has a GPU; `remuda nodes` says why");
    }
    // The coordinator sends nothing until a node's tests have finished.
    let read_timeout = 2 * GPU_TEST_TIMEOUT.duration();
    let client = Client::with_read_timeout(client.current_endpoint(), read_timeout)?;
    let test = |node| client.call(routes::test_node(&node));
    let results = stream::iter(nodes).map(test).buffered(NODES_AT_ONCE).try_concat().await?;
    format.print(results.as_slice(), table)?;
    let failed = results.iter().filter(|test| test.outcome == TestOutcome::Failed).count();
    anyhow::ensure!(
        failed == 0,
        "{failed} of {} GPUs failed, and take no job until they pass",
        results.len()
    );
    Ok(())
}
