//! A head that does not lead reports to the leader over REST. That way the leader sees the head,
//! and the head learns the roster, even while the head has no NATS.

use std::{sync::Arc, time::Duration};

use remuda_client::routes;
use remuda_common::protocol::heads::LeaderReply;
use tokio::time::sleep;

use super::{HeadStatus, KeyHandover, MembershipStore, Role, RoleTracker};
use crate::error::RunError;

const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn run(
    membership: MembershipStore,
    roles: RoleTracker,
    status: HeadStatus,
    handover: Arc<KeyHandover>,
) -> Result<(), RunError> {
    let mut failures = 0;
    loop {
        let current = membership.get();
        let others: Vec<_> =
            current.roster.heads.iter().filter(|head| head.id != current.id).collect();
        let target = match roles.get() {
            Role::Leading(_) => None,
            Role::Following(_, leader) if failures == 0 => Some(leader),
            _ if others.is_empty() => None,
            // Any head passes the report on to the leader, so each head is tried in turn.
            _ => Some(roles.client_of(others[failures % others.len()])?),
        };
        if let Some(target) = target {
            let request = routes::agent::report_head(&status.report()).timeout(TIMEOUT);
            match target.call(request).await {
                Ok(LeaderReply { leader, roster, next_keys }) => {
                    membership.on_roster(&roster).await?;
                    roles.follow(&leader)?;
                    failures = 0;
                    if let Some(next_keys) = next_keys
                        && let Err(error) = handover.receive(&next_keys).await
                    {
                        tracing::warn!("cannot store the cluster's next keys: {error:#}");
                    }
                }
                Err(error) => {
                    tracing::debug!("no leader answers: {error}");
                    failures += 1;
                }
            }
        }
        sleep(INTERVAL).await;
    }
}
