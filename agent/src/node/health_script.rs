//! Runs the admin's own check. The node takes no new work while that fails.

use remuda_common::base::{error::excerpt, limits::DETAIL_CHARACTERS};
use tokio::time::sleep;

use crate::{Node, base::shell};

pub(crate) const NOT_YET: &str = "its check has not ended yet";

pub(crate) async fn run_for_ever(node: &Node) -> anyhow::Result<()> {
    let Some(check) = &node.config.check else { return Ok(()) };
    let env = [("REMUDA_NODE".to_owned(), node.name.to_string())].into();
    loop {
        let failure = shell::run(&check.command, &env, check.deadline).await.err();
        let failure = failure
            .map(|error| excerpt(&format!("its check failed: {error:#}"), DETAIL_CHARACTERS));
        node.check_failure.send_replace(failure);
        node.recheck.notify_one();
        sleep(check.every.duration()).await;
    }
}
