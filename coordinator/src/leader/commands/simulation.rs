//! Commands that only the fault simulation uses. Neither waits for the round.

use remuda_common::{base::time::Timestamp, protocol::heads::Roster};

use crate::{
    auth::accounts::{AccountChange, Machine},
    leader::Handle,
    util::unavailable::Unavailable,
};

impl Handle {
    /// Records the simulated heads and nodes, unless an earlier leader has done so.
    pub async fn seed_cluster(
        &self,
        roster: Roster,
        nodes: Vec<Machine>,
    ) -> Result<(), Unavailable> {
        self.enqueue(move |cluster, _| {
            if cluster.registry().accounts.has_had_machine(&nodes[0].name) {
                return;
            }
            cluster.set_roster(roster);
            for node in nodes {
                cluster.change_accounts(AccountChange::MachineJoined(node));
            }
        })
        .await
    }

    /// Calls `observer` with the leader's term and with the time of the round that takes this request.
    pub async fn observe_round(
        &self,
        observer: impl FnOnce(u64, Timestamp) + Send + 'static,
    ) -> Result<(), Unavailable> {
        self.enqueue(|cluster, now| observer(cluster.agents().generation().term, now)).await
    }
}
