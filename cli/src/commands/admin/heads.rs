//! `head`.

use remuda_common::{base::ids::NodeName, protocol::heads::HeadView};
use reqwest::Method;

use crate::{
    client::Client,
    output::{self, Format, or_dash},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which head leads, and whether the others could take over
    List(Format),
    /// Give up a head that is down, so that another machine can take its place
    Remove { name: NodeName },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::List(format) => {
            let heads: Vec<HeadView> = client.call(client.get("heads")).await?;
            if heads.is_empty() {
                output::note(
                    "the cluster has one head; `remuda token create --head` and `remuda join --head` add more",
                );
            }
            format.print(&heads, |heads| {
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
            })
        }
        Command::Remove { name } => {
            client.send(client.request(Method::DELETE, &format!("heads/{name}"))).await?;
            output::note(format_args!(
                "{name} is no head any more, though its disk still has the cluster's keys; `remuda join --head` puts another in its place"
            ));
            Ok(())
        }
    }
}
