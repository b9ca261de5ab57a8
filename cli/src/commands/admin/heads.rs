//! `head`: lists the heads, and removes one that is down.

use remuda_client::{Client, routes};
use remuda_common::{base::ids::NodeName, protocol::heads::HeadView};

use crate::output::{self, Format, or_dash};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which head leads, and whether the others could take over
    List(Format),
    /// Remove a head that is down, so that another machine can take its place
    Remove {
        /// The name of the head
        name: NodeName,
    },
}

fn table(heads: &[HeadView]) -> String {
    let rows = heads.iter().map(|head| {
        [
            head.name.to_string(),
            head.state.to_string(),
            head.url.clone(),
            or_dash(head.version.as_ref()),
            head.reason.clone().unwrap_or_default(),
        ]
    });
    output::table(["HEAD", "STATE", "URL", "VERSION", "NOTES"], rows)
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::List(format) => {
            let heads = client.call(routes::list_heads()).await?;
            if heads.is_empty() {
                output::note(
                    "the cluster has one head; `remuda token create --head` and `remuda join --head` add more",
                );
            }
            format.print(heads.as_slice(), table)
        }
        Command::Remove { name } => {
            client.send(routes::remove_head(&name)).await?;
            output::note(format_args!(
                "{name} is no head any more, but its disk has the cluster's keys until `remuda rotate` replaces them; `remuda join --head` puts another head in its place"
            ));
            Ok(())
        }
    }
}
