//! `drain`, `resume`, `node` and `log-level`.

use std::time::Duration;

use remuda_common::{
    api::nodes::{GpuView, NodeView},
    base::{
        error::{UserError, quoted},
        hostlist,
        ids::NodeName,
    },
    node::{
        gpu_fault::ResumeRequest,
        maintenance::{DrainRequest, LabelChanges, LogLevel, LogLevelRequest},
    },
    protocol::enrollment::MachineView,
};
use reqwest::Method;
use serde::Serialize;

use super::node_test;
use crate::{
    client::Client,
    output::{self, Format, joined},
    time_args,
};

#[derive(clap::Args)]
pub struct Targets {
    /// A node, several such as `gpu[01-08]`, or one GPU such as `gpu01:3`
    #[arg(required = true, value_name = "NODE[:GPU]")]
    targets: Vec<String>,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    targets: Targets,
    /// What users are told
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// `2h` from now, or `2031-05-17 09:00`. Until then, only jobs whose time limit ends first start there
    #[arg(long, value_name = "WHEN")]
    at: Option<String>,
    /// Return only once the drain has begun, and no job is left there
    #[arg(long)]
    wait: bool,
}

#[derive(clap::Subcommand)]
pub enum NodeCommand {
    /// List the nodes and login hosts that have a credential
    List(Format),
    /// Prove each idle GPU with a small CUDA kernel in a job's container. One that fails takes no job
    Test(node_test::Args),
    /// Set labels, in place of any that the nodes' own files have for the same keys
    Label {
        /// A node, or several such as `gpu[01-08]`
        nodes: String,
        /// `KEY=VALUE` sets one, and `KEY=` takes it away
        #[arg(required = true, value_name = "KEY=VALUE", value_delimiter = ',')]
        labels: Vec<String>,
    },
    /// Say that silent nodes are down, so that their jobs run elsewhere now, even those that would wait
    Lost {
        /// A node, or several such as `gpu[01-08]`
        nodes: String,
    },
    /// Revoke the credentials of nodes or login hosts at once. Their jobs fare as if they were lost
    Remove {
        /// A machine, or several such as `gpu[01-08]`
        #[arg(required = true)]
        nodes: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct LogLevelArgs {
    /// `error`, `warn`, `info`, `debug` or `trace`
    level: LogLevel,
    /// Of these nodes' agents, such as `gpu[01-08]`, and not of the coordinator
    #[arg(long, value_name = "NODES")]
    node: Option<String>,
}

type Target = (NodeName, Option<String>);

fn is_meant((node, gpu): &Target, own: &GpuView) -> bool {
    let uuids = [Some(&own.uuid), own.slice_of.as_ref()].into_iter().flatten();
    let is_it = |gpu: &String| {
        gpu.parse() == Ok(own.index)
            || uuids.clone().any(|uuid| uuid.as_str().eq_ignore_ascii_case(gpu))
    };
    own.node == *node && gpu.as_ref().is_none_or(is_it)
}

/// All are checked first, so that a slip in one changes none.
async fn find(client: &Client, texts: &[String]) -> anyhow::Result<Vec<Target>> {
    let mut targets = Vec::new();
    for text in texts {
        let (nodes, gpus) =
            text.split_once(':').map_or((&text[..], None), |(nodes, gpus)| (nodes, Some(gpus)));
        let gpus = gpus.map_or(vec![None], |gpus| {
            gpus.split(',').map(|gpu| Some(gpu.trim().to_owned())).collect()
        });
        let nodes = Some(hostlist::expand(nodes)?).filter(|nodes| !nodes.is_empty());
        for node in
            nodes.ok_or_else(|| UserError::new(format!("{} names no node", quoted(text))))?
        {
            targets.extend(gpus.iter().map(|gpu| (node.clone(), gpu.clone())));
        }
    }
    let (nodes, gpus): (Vec<NodeView>, Vec<GpuView>) =
        tokio::try_join!(client.call(client.get("nodes")), client.call(client.get("gpus")))?;
    for target @ (name, gpu) in &targets {
        if nodes.binary_search_by_key(&name, |node| &node.name).is_err() {
            return Err(UserError::new(format!("there is no node {name}"))
                .hint("`remuda nodes` lists them")
                .into());
        }
        if let Some(gpu) = gpu.as_ref().filter(|_| !gpus.iter().any(|own| is_meant(target, own))) {
            return Err(UserError::new(format!("{name} has no GPU {}", quoted(gpu)))
                .hint("`remuda gpus` lists them")
                .into());
        }
    }
    Ok(targets)
}

async fn ask(
    client: &Client,
    name: &NodeName,
    verb: &str,
    body: &impl Serialize,
) -> anyhow::Result<NodeView> {
    Ok(client.call(client.post(&format!("nodes/{name}/{verb}")).json(body)).await?)
}

fn say_how_it_stands(node: NodeView) {
    let jobs = (!node.jobs.is_empty()).then(|| format!("its jobs: {}", joined(&node.jobs, ", ")));
    let summary = format!(
        "{} is {}, with {} of {} GPUs free",
        node.name, node.state, node.gpus_free, node.gpus_total
    );
    let reason = node.reason.filter(|_| node.drain.is_none_or(|drain| !drain.has_begun));
    let rest = reason.into_iter().chain(jobs).chain(node.warnings);
    output::note(joined([summary].into_iter().chain(rest), "; "));
}

async fn is_empty(client: &Client, targets: &[Target]) -> anyhow::Result<bool> {
    let (nodes, gpus): (Vec<NodeView>, Vec<GpuView>) =
        tokio::try_join!(client.call(client.get("nodes")), client.call(client.get("gpus")))?;
    let mut all_are = true;
    for target @ (name, gpu) in targets {
        let states = match gpu {
            None => nodes
                .iter()
                .filter(|node| node.name == *name)
                .map(|node| (&node.drain, &node.jobs))
                .collect::<Vec<_>>(),
            Some(_) => gpus
                .iter()
                .filter(|own| is_meant(target, own))
                .map(|own| (&own.drain, &own.jobs))
                .collect(),
        };
        for (drain, jobs) in states {
            let drain = drain
                .as_ref()
                .ok_or_else(|| anyhow::anyhow!("{name} has been resumed meanwhile"))?;
            all_are &= drain.has_begun && jobs.is_empty();
        }
    }
    Ok(all_are)
}

pub async fn drain(
    client: &Client,
    DrainArgs { targets, reason, at, wait }: DrainArgs,
) -> anyhow::Result<()> {
    let at = time_args::future("--at", at.as_deref())?;
    let targets = find(client, &targets.targets).await?;
    // One that is drained already does not spare the rest.
    let mut failure = None;
    for (name, gpu) in &targets {
        match ask(
            client,
            name,
            "drain",
            &DrainRequest { gpu: gpu.clone(), at, reason: reason.clone() },
        )
        .await
        {
            Ok(node) => say_how_it_stands(node),
            Err(error)
                if matches!(error.downcast_ref(), Some(crate::client::Error::UserError(_))) =>
            {
                failure.replace(error).into_iter().for_each(output::note)
            }
            Err(error) => return Err(error),
        }
    }
    failure.map_or(Ok(()), Err)?;
    while wait
        && !is_empty(client, &targets).await.or_else(|error| {
            match error.downcast_ref::<crate::client::Error>() {
                Some(cause) if cause.may_pass() => Ok(false),
                _ => Err(error),
            }
        })?
    {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

pub async fn resume(client: &Client, targets: Targets) -> anyhow::Result<()> {
    for (name, gpu) in find(client, &targets.targets).await? {
        say_how_it_stands(ask(client, &name, "resume", &ResumeRequest { gpu }).await?);
    }
    Ok(())
}

pub async fn whole_nodes(client: &Client, text: String) -> anyhow::Result<Vec<NodeName>> {
    let names = hostlist::expand(&text)?;
    find(client, &[text]).await.map(|_| names)
}

fn label_change(pair: &str) -> Result<(String, Option<String>), UserError> {
    let (key, value) = pair.split_once('=').ok_or_else(|| {
        UserError::new(format!("{} is not a label", quoted(pair)))
            .hint("write `KEY=VALUE`, or `KEY=` to take one away")
    })?;
    Ok((key.trim().to_owned(), Some(value.trim().to_owned()).filter(|value| !value.is_empty())))
}

pub async fn node(client: &Client, command: NodeCommand) -> anyhow::Result<()> {
    match command {
        NodeCommand::List(format) => format.print(
            &client.call(client.get("machines")).await?,
            |machines: &Vec<MachineView>| {
                let rows = machines.iter().map(|it| {
                    [
                        it.name.to_string(),
                        it.kind.to_string(),
                        it.hostname.clone(),
                        it.address.clone(),
                    ]
                });
                output::table(["NAME", "KIND", "HOST NAME", "JOINED FROM"], rows)
            },
        )?,
        NodeCommand::Test(args) => node_test::run(client, args).await?,
        NodeCommand::Label { nodes, labels } => {
            let changes: LabelChanges =
                labels.iter().map(|pair| label_change(pair)).collect::<Result<_, _>>()?;
            for name in whole_nodes(client, nodes).await? {
                let node = ask(client, &name, "labels", &changes).await?;
                let labels =
                    joined(node.labels.iter().map(|(key, value)| format!("{key}={value}")), ",");
                output::note(format_args!(
                    "{name} is in pool {}, with the labels {labels}",
                    node.pool
                ));
            }
        }
        NodeCommand::Lost { nodes } => {
            for name in whole_nodes(client, nodes).await? {
                say_how_it_stands(client.call(client.post(&format!("nodes/{name}/lost"))).await?);
            }
        }
        NodeCommand::Remove { nodes } => {
            for name in hostlist::expand(&nodes.join(","))? {
                let removed: Vec<MachineView> =
                    client.call(client.request(Method::DELETE, &format!("nodes/{name}"))).await?;
                output::note(if removed.is_empty() {
                    format!("{name} was removed before")
                } else {
                    format!(
                        "{name} is removed, and its credential revoked; stop remuda's services there"
                    )
                });
            }
        }
    }
    Ok(())
}

pub async fn log_level(
    client: &Client,
    LogLevelArgs { level, node }: LogLevelArgs,
) -> anyhow::Result<()> {
    let nodes = match node {
        Some(text) => whole_nodes(client, text).await?.into_iter().map(Some).collect(),
        None => vec![None],
    };
    for node in nodes {
        let who = node.as_ref().map_or("the coordinator".to_owned(), ToString::to_string);
        client.send(client.post("log-level").json(&LogLevelRequest { level, node })).await?;
        output::note(format_args!("{who} logs at {level} until it restarts"));
    }
    Ok(())
}
