//! Whether this head leads, or which head it follows. That decides where its connections go.

use remuda_client::Client;
use remuda_common::{
    base::secrets::Secret,
    protocol::{
        agent::ApiEndpoint,
        heads::{Head, HeadId},
    },
};
use tokio::sync::watch;

use super::Endpoints;
use crate::error::RunError;

#[derive(Clone)]
pub(crate) enum Role {
    /// This head knows no leader, so its connections wait.
    Waiting,
    /// This head passes its connections on to that leader.
    Following(HeadId, Client),
    /// This head serves its connections with this router.
    Leading(axum::Router),
}

impl Role {
    /// Whether to follow `leader` from now on. A head that leads is stopped by the journal alone.
    fn should_follow(&self, leader: &HeadId) -> bool {
        match self {
            Self::Waiting => true,
            Self::Following(known, _) => known != leader,
            Self::Leading(_) => false,
        }
    }
}

/// This head's current [`Role`].
#[derive(Clone)]
pub(crate) struct RoleTracker {
    role: watch::Sender<Role>,
    endpoints: Endpoints,
    /// The token that heads show to each other.
    head_token: Secret,
}

impl RoleTracker {
    pub fn new(endpoints: Endpoints, head_token: Secret) -> Self {
        Self { role: watch::Sender::new(Role::Waiting), endpoints, head_token }
    }

    pub fn get(&self) -> Role {
        self.role.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Role> {
        self.role.subscribe()
    }

    /// Stops passing connections on, because this head has taken over and is about to lead.
    pub fn stop_following(&self) {
        self.role.send_replace(Role::Waiting);
    }

    pub fn lead(&self, router: axum::Router) {
        self.role.send_replace(Role::Leading(router));
    }

    /// Passes connections on to `leader`, if that is another head of the roster.
    pub fn follow(&self, leader: &HeadId) -> Result<(), RunError> {
        let membership = self.endpoints.membership.get();
        let Some(head) = membership.roster.head(leader) else { return Ok(()) };
        if head.id == membership.id || !self.role.borrow().should_follow(leader) {
            return Ok(());
        }
        let following = Role::Following(leader.clone(), self.client_of(head)?);
        self.role.send_if_modified(|role| {
            // The role may have changed while the client was built.
            let should_follow = role.should_follow(leader);
            if should_follow {
                *role = following;
            }
            should_follow
        });
        tracing::info!("{} leads, and this head stands by", head.name);
        Ok(())
    }

    /// A client that calls one other head, with the heads' own token.
    pub(super) fn client_of(&self, head: &Head) -> Result<Client, RunError> {
        let endpoint = self.endpoints.with_token(self.head_token.clone());
        Client::for_one_head(ApiEndpoint { url: head.url.clone(), ..endpoint })
            .map_err(RunError::NeedsAdmin)
    }
}
