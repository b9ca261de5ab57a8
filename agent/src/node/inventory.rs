//! Reads the inventory that the status task keeps.

use std::time::Duration;

use remuda_common::{job::ending::NextTry, node::inventory::Inventory};
use tokio::{sync::watch, time::timeout};

use crate::base::Trigger;

const UPDATE_TIMEOUT: Duration = Duration::from_secs(15);

/// The node's current inventory, and a way to ask for a new one.
#[derive(Clone)]
pub struct InventoryWatch {
    /// The value is `None` until the first inventory has been taken.
    pub latest: watch::Receiver<Option<Inventory>>,
    pub recheck: Trigger,
}

impl InventoryWatch {
    /// Waits until the inventory shows why a start has failed, so that the coordinator does not send the
    /// job straight back. Returns how the job should be tried next.
    pub async fn wait_until_shown(&self, shows_cause: impl Fn(&Inventory) -> bool) -> NextTry {
        self.recheck.fire();
        let mut latest = self.latest.clone();
        let shown = latest.wait_for(|inventory| inventory.as_ref().is_some_and(&shows_cause));
        match timeout(UPDATE_TIMEOUT, shown).await {
            Ok(Ok(_)) => NextTry::ByInventory,
            _ => NextTry::Later,
        }
    }
}
