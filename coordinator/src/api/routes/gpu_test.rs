//! `remuda node test`: asks a node's agent to test its GPUs.

use anyhow::Context;
use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
};
use remuda_common::{
    base::{
        error::{UserError, excerpt},
        ids::NodeName,
    },
    node::gpu_test::{GPU_TEST_TIMEOUT, GpuTest, TestOutcome},
    protocol::{agent::AgentCommand, subjects},
};

use super::nodes::find_node;
use crate::api::{ApiError, Shared};

/// Test a node's GPUs
///
/// Each GPU that nothing uses runs a small CUDA kernel in a job's container. A GPU that fails takes
/// no job until it passes. The response may take minutes.
#[utoipa::path(
    post,
    path = "/nodes/{name}/test",
    operation_id = "test_node",
    params(("name" = String, Path)),
    responses(
        (status = 200, body = Vec<GpuTest>),
        (status = 404, body = UserError)
    )
)]
pub(crate) async fn run(
    State(services): Shared,
    name: Result<Path<NodeName>, PathRejection>,
) -> Result<Json<Vec<GpuTest>>, ApiError> {
    let name = find_node(&services, &name?.0).await?.name;
    let command = serde_json::to_vec(&AgentCommand::TestGpus).context("cannot encode a command")?;
    let request = async_nats::Request::new()
        .payload(command.into())
        .timeout(Some(GPU_TEST_TIMEOUT.duration()));
    let why_not = match services.bus.client.send_request(subjects::COMMAND.of(&name), request).await
    {
        Ok(answer) => match serde_json::from_slice(&answer.payload) {
            Ok(results) => return Ok(Json(results)),
            // An agent answers with plain text when it cannot run a command.
            Err(_) => excerpt(&String::from_utf8_lossy(&answer.payload), 400),
        },
        Err(_) => format!("{name} is not answering"),
    };
    let gpus = services.leader.read(move |cluster| cluster.scheduler().gpus_of(&name)).await?;
    let not_run = gpus.into_iter().map(|gpu| GpuTest {
        node: gpu.node,
        gpu: gpu.index,
        uuid: gpu.uuid,
        outcome: TestOutcome::NotRun,
        detail: why_not.clone(),
        remedy: None,
    });
    Ok(Json(not_run.collect()))
}
