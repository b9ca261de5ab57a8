//! One life of a coordinator: it connects, stands by, and then leads until it cannot. This is the
//! only module that knows all the parts, and it gives each part just what that part uses.
//!
//! - `head`: the parts that a head has whether it leads or not.
//! - `startup`: from connecting to NATS until this coordinator has taken the journal over.
//! - `leading`: builds the leader, its background tasks and REST. Start a new background task here.
//! - `tasks`: a set of tasks that ends with its first failure.
//! - `listen`: opens ports and sockets.

mod head;
mod leading;
pub(crate) mod listen;
mod startup;
mod tasks;

use std::sync::Arc;

use anyhow::Context;
use remuda_common::{job::spec::Identity, protocol::agent::ApiEndpoint};
use tokio::net::TcpListener;

use self::{head::Head, listen::listen_locally, tasks::Tasks};
use crate::{
    api::{self, Listeners, Relayed},
    auth::tls,
    config::Config,
    error::RunError,
    ha::{Role, peer_heartbeat},
    portal_backend::PortalRouter,
    recovery::repair,
};

/// A running coordinator. Dropping it stops it, and no job notices.
pub struct Coordinator {
    /// The founder's login. It works once this head has led.
    pub admin: ApiEndpoint,
    head: Arc<Head>,
    tasks: Tasks,
}

/// Why a coordinator has stopped.
pub enum End {
    /// Another coordinator is to start in its place, once nothing of this one runs any more.
    Again(anyhow::Error),
    /// The process is to exit with this error.
    ForGood(anyhow::Error),
}

impl Coordinator {
    /// Starts a coordinator, and returns once it listens, without waiting for NATS or for other
    /// heads. `founder` becomes an admin, with the token that the state directory holds.
    pub async fn start(
        config: Config,
        listener: TcpListener,
        founder: Identity,
        portal: PortalRouter,
    ) -> anyhow::Result<Self> {
        config.check()?;
        let state_dir = config.state_dir.clone();
        let bound = listener.local_addr()?;
        let socket = config.socket.as_deref().map(listen_locally).transpose()?;
        let (relayed, arrivals) = Relayed::new();
        let head = tokio::task::spawn_blocking(move || Head::open(config, bound, founder, relayed));
        let head = head.await?.with_context(|| format!("cannot use {}", state_dir.display()))?;
        let head = Arc::new(head);

        let mut tasks = Tasks::default();
        let listeners = Listeners { network: listener, socket, relayed: arrivals };
        tasks.spawn(api::accept(head.frontend().into(), listeners));
        tasks.spawn(peer_heartbeat::run(
            head.membership.clone(),
            head.roles.clone(),
            head.status.clone(),
            head.handover.clone(),
        ));
        tasks.spawn(head.handover.clone().follow_other_heads());
        tasks.spawn(head.mark.clone().keep_saved());
        if let Some(certificate) = &head.certificate {
            tasks.spawn(tls::keep_renewed(head.config.clone(), certificate.clone()));
        }
        tasks.spawn(stand_by_and_lead(head.clone(), portal));
        let admin = head.endpoints.with_token(head.credentials.admin_token.clone());
        Ok(Self { admin, head, tasks })
    }

    /// Waits until this head leads, or knows which head does.
    pub async fn until_it_serves(&mut self) -> Result<(), End> {
        let mut roles = self.head.roles.subscribe();
        let serves = async { roles.wait_for(|role| !matches!(role, Role::Waiting)).await.is_ok() };
        tokio::select! {
            end = self.end() => Err(end),
            true = serves => Ok(()),
        }
    }

    /// Waits until the coordinator stops, and says whether to start another.
    pub async fn end(&mut self) -> End {
        let error = self.tasks.first_failure().await;
        let has_other_heads = self.head.membership.get().roster.is_shared();
        match error {
            RunError::Restart(_) => End::Again(error.into()),
            RunError::Superseded | RunError::CutOff(_) | RunError::LeaderUnavailable(_) => {
                // A lone head that came straight back would fight whoever has taken its place.
                if has_other_heads { End::Again(error.into()) } else { End::ForGood(error.into()) }
            }
            RunError::Corrupt(finding) => {
                End::ForGood(repair::report_damage(&self.head.config.state_dir, &finding).await)
            }
            RunError::NeedsAdmin(error) => End::ForGood(error.into()),
            RunError::Other(error) => End::ForGood(error),
        }
    }
}

async fn stand_by_and_lead(head: Arc<Head>, portal: PortalRouter) -> Result<(), RunError> {
    let mut tasks = Tasks::default();
    let term = startup::take_over(&head, &mut tasks).await?;
    leading::lead(head, term, tasks, portal).await
}
