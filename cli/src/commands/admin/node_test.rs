//! `node test`.

use futures_util::{StreamExt, TryStreamExt, stream};
use remuda_client::Endpoint;
use remuda_common::{
    api::nodes::NodeView,
    base::ids::NodeName,
    node::cuda::{GPU_TEST_TIMEOUT, GpuTest, TestOutcome},
};

use super::maintenance::whole_nodes;
use crate::{
    client::Client,
    output::{self, Format},
};

const NODES_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// A node, or several such as `gpu[01-08]`. By default, all that have GPUs
    nodes: Vec<String>,
    #[command(flatten)]
    format: Format,
}

async fn nodes_to_test(client: &Client, named: Vec<String>) -> anyhow::Result<Vec<NodeName>> {
    if !named.is_empty() {
        return whole_nodes(client, named.join(",")).await;
    }
    let nodes: Vec<NodeView> = client.call(client.get("nodes")).await?;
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
    let patient = Endpoint::with_patience(client.current_link(), 2 * GPU_TEST_TIMEOUT.duration())?;
    let test = |node| patient.call::<Vec<GpuTest>>(patient.post(&format!("nodes/{node}/test")));
    let results = stream::iter(nodes).map(test).buffered(NODES_AT_ONCE).try_concat().await?;
    format.print(&results, |results| table(results))?;
    let failed = results.iter().filter(|test| test.outcome == TestOutcome::Failed).count();
    anyhow::ensure!(
        failed == 0,
        "{failed} of {} GPUs failed, and take no job until they pass",
        results.len()
    );
    Ok(())
}
