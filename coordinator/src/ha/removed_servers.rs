//! Keeps the nats-servers of removed heads out of JetStream. Such a server joins again if someone
//! starts it, and would then keep its replicas from the head that is to replace it.

use std::time::Duration;

use crate::{
    leader::Handle,
    nats::{server_config::peer_id, system_account::SystemAccount},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) async fn keep_out(system: SystemAccount, leader: Handle) -> anyhow::Result<()> {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if leader.roster().is_replicated
            && let Err(error) = remove_again(&system, &leader).await
        {
            tracing::debug!("cannot check which servers JetStream has: {error:#}");
        }
    }
}

async fn remove_again(system: &SystemAccount, leader: &Handle) -> anyhow::Result<()> {
    for member in system.members().await? {
        if leader.roster().heads.iter().all(|head| peer_id(&head.id) != member) {
            // A leader that has been superseded may not know of the newest head.
            leader.confirm_leadership().await?;
            tracing::warn!(
                "the nats-server of a head that has been removed is back, as {member}; it is removed again"
            );
            system.remove_server(&member).await?;
        }
    }
    Ok(())
}
