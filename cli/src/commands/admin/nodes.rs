//! `node`: lists, tests, labels and removes the machines that have joined.

use remuda_client::{Client, routes};
use remuda_common::{
    base::{
        error::{UserError, quoted},
        hostlist,
    },
    node::maintenance::LabelChanges,
    protocol::enrollment::MachineView,
};

use super::{node_test, targets};
use crate::output::{self, Format, joined};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes and login hosts that have a credential
    List(Format),
    /// Test each idle GPU with a small CUDA kernel in a container. A GPU that fails gets no jobs
    Test(node_test::Args),
    /// Set or remove labels. They override labels with the same keys in the nodes' own configuration
    Label {
        /// A node, or a range such as `gpu[01-08]`
        nodes: String,
        /// `KEY=VALUE` sets a label, and `KEY=` removes it
        #[arg(required = true, value_name = "KEY=VALUE", value_delimiter = ',')]
        labels: Vec<String>,
    },
    /// Declare that silent nodes are down, so that all their jobs can run elsewhere at once
    Lost {
        /// A node, or a range such as `gpu[01-08]`
        nodes: String,
    },
    /// Revoke the credentials of nodes or login hosts. Their jobs are treated as if the nodes were lost
    Remove {
        /// A node or a login host, or a range such as `gpu[01-08]`
        #[arg(required = true)]
        nodes: Vec<String>,
    },
}

pub(super) fn machine_table(machines: &[MachineView]) -> String {
    let rows = machines.iter().map(|machine| {
        [
            machine.name.to_string(),
            machine.kind.to_string(),
            machine.hostname.clone(),
            machine.address.clone(),
        ]
    });
    output::table(["NAME", "KIND", "HOST NAME", "JOINED FROM"], rows)
}

fn parse_label_changes(pairs: &[String]) -> Result<LabelChanges, UserError> {
    let mut changes = LabelChanges::new();
    for pair in pairs {
        let Some((key, value)) = pair.split_once('=') else {
            return Err(UserError::new(format!("{} is not a label", quoted(pair)))
                .hint("write `KEY=VALUE`, or `KEY=` to take one away"));
        };
        let value = match value.trim() {
            "" => None,
            value => Some(value.to_owned()),
        };
        changes.insert(key.trim().to_owned(), value);
    }
    Ok(changes)
}

async fn label(client: &Client, nodes: String, pairs: &[String]) -> anyhow::Result<()> {
    let changes = parse_label_changes(pairs)?;
    for name in targets::resolve_nodes(client, nodes).await? {
        let node = client.call(routes::label_node(&name, &changes)).await?;
        let labels = joined(node.labels.iter().map(|(key, value)| format!("{key}={value}")), ",");
        output::note(format_args!("{name} is in pool {}, with the labels {labels}", node.pool));
    }
    Ok(())
}

async fn declare_lost(client: &Client, nodes: String) -> anyhow::Result<()> {
    for name in targets::resolve_nodes(client, nodes).await? {
        targets::report_state(client.call(routes::declare_node_lost(&name)).await?);
    }
    Ok(())
}

async fn remove(client: &Client, nodes: &[String]) -> anyhow::Result<()> {
    for name in hostlist::expand(&nodes.join(","))? {
        let removed = client.call(routes::remove_node(&name)).await?;
        output::note(if removed.is_empty() {
            format!("{name} was removed before")
        } else {
            format!("{name} is removed, and its credential revoked; stop remuda's services there")
        });
    }
    Ok(())
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::List(format) => {
            let machines = client.call(routes::list_machines()).await?;
            format.print(machines.as_slice(), machine_table)
        }
        Command::Test(args) => node_test::run(client, args).await,
        Command::Label { nodes, labels } => label(client, nodes, &labels).await,
        Command::Lost { nodes } => declare_lost(client, nodes).await,
        Command::Remove { nodes } => remove(client, &nodes).await,
    }
}
