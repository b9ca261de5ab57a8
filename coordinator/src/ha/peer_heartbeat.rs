//! A head that does not lead reports to the one that does, over REST. So it is seen, and hears who the
//! heads are, even while it has no NATS.

use std::{sync::Arc, time::Duration};

use remuda_client::Endpoint;
use remuda_common::protocol::heads::LeaderReply;
use tokio::time::sleep;

use super::{Role, ThisHead};

const REPORT_EVERY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn keep_in_touch(head: Arc<ThisHead>) -> anyhow::Result<()> {
    let mut turn = 0;
    loop {
        let seat = head.seat();
        let role = head.role.borrow().clone();
        let others: Vec<_> = seat.roster.heads.iter().filter(|other| other.id != seat.id).collect();
        // Any other passes it on, so it asks each in turn when the leader that it knows does not answer.
        let target = match role {
            Role::Following(_, leader) if turn == 0 => Some(leader),
            Role::Leading(_) => None,
            _ if others.is_empty() => None,
            _ => {
                let mut link = head.link(head.keys.head_token());
                link.url.clone_from(&others[turn % others.len()].url);
                Some(Endpoint::alone(link)?)
            }
        };
        if let Some(target) = target {
            let request =
                target.post("agent/head-report").json(&*head.report.borrow()).timeout(TIMEOUT);
            match target.call::<LeaderReply>(request).await {
                Ok(LeaderReply { leader, roster }) => {
                    head.hear_of(&roster).await?;
                    head.follow(&leader)?;
                    turn = 0;
                }
                Err(error) => {
                    tracing::debug!("no leader answers: {error}");
                    turn += 1;
                }
            }
        }
        sleep(REPORT_EVERY).await;
    }
}
