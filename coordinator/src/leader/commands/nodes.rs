//! Commands that join, drain, label and remove nodes and login hosts.

use remuda_common::{
    base::{
        error::UserError,
        ids::{NodeName, UserName},
        limits,
        time::Timestamp,
    },
    node::maintenance::{DrainRequest, LabelChanges},
    protocol::enrollment::MachineKind,
};

use super::CommandError;
use crate::{
    auth::accounts::{AccountChange, Machine},
    leader::{Cluster, Handle},
};

const MAX_MACHINES_OF_A_KIND: usize = 2 * limits::HOSTS;

impl Handle {
    pub async fn drain_node(
        &self,
        node: NodeName,
        by: UserName,
        request: DrainRequest,
    ) -> Result<(), CommandError> {
        let drained = self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.drain(now, &node, by, request))
        });
        Ok(drained.await??)
    }

    /// Puts a node, or only one of its GPUs, back into service.
    pub async fn resume_node(
        &self,
        node: NodeName,
        gpu: Option<String>,
    ) -> Result<(), CommandError> {
        let resumed = self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.resume(now, &node, gpu.as_deref()))
        });
        Ok(resumed.await??)
    }

    pub async fn declare_node_lost(&self, node: NodeName) -> Result<(), CommandError> {
        let declared = self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.declare_lost(now, &node))
        });
        Ok(declared.await??)
    }

    pub async fn label_node(
        &self,
        node: NodeName,
        changes: LabelChanges,
    ) -> Result<(), CommandError> {
        let labelled = self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.label(now, &node, changes))
        });
        Ok(labelled.await??)
    }

    /// Registers the credential of a node or a login host. Only with `may_replace`, which is for
    /// admins, may the new machine take a name from the machine that has it.
    pub async fn join_machine(&self, new: Machine, may_replace: bool) -> Result<(), CommandError> {
        self.change(move |cluster, now| join_machine(cluster, now, new, may_replace)).await?
    }

    /// Removes the node and the login host of this name. Returns those that there still were.
    pub async fn remove_machine(&self, name: NodeName) -> Result<Vec<Machine>, CommandError> {
        let node = name.clone();
        let removed =
            self.change(move |cluster, now| remove_machine(cluster, now, &name)).await??;
        // That round has sent the agent an empty set, so it stops its containers if it still
        // listens. Only now may its session go.
        self.enqueue(move |cluster, _| cluster.agents_mut().forget(&node)).await?;
        Ok(removed)
    }
}

fn join_machine(
    cluster: &mut Cluster,
    now: Timestamp,
    new: Machine,
    may_replace: bool,
) -> Result<(), CommandError> {
    let accounts = cluster.registry().accounts.clone();
    let kind = new.kind;
    let name = &new.name;
    let old = accounts.machine(kind, name);
    if let Some(old) = old {
        let is_repeated_request = old.nats_key == new.nats_key && old.token == new.token;
        if is_repeated_request {
            return Ok(());
        }
        if !may_replace {
            let message = format!(
                "{} ({}) has joined as {name}, so {} ({}) cannot",
                old.hostname, old.address, new.hostname, new.address
            );
            let hint =
                format!("give this one another `--name`, or first run `remuda node remove {name}`");
            return Err(CommandError::Conflict(UserError::new(message).hint(hint)));
        }
    }
    if accounts.knows_key(&new.nats_key) {
        let error = UserError::new("its key is another's, or has been revoked");
        return Err(CommandError::Conflict(error));
    }
    if old.is_some() {
        cluster.change_accounts(AccountChange::MachineRemoved {
            at: now,
            kind,
            name: name.clone(),
        });
    } else if accounts.machines(kind).count() >= MAX_MACHINES_OF_A_KIND {
        let message = format!("a cluster has at most {MAX_MACHINES_OF_A_KIND} machines");
        return Err(CommandError::Conflict(UserError::new(message)));
    }
    cluster.change_accounts(AccountChange::MachineJoined(new));
    Ok(())
}

fn remove_machine(
    cluster: &mut Cluster,
    now: Timestamp,
    name: &NodeName,
) -> Result<Vec<Machine>, CommandError> {
    let accounts = cluster.registry().accounts.clone();
    if !accounts.has_had_machine(name) {
        let error = UserError::new(format!("no machine has joined as {name}"));
        return Err(CommandError::NotFound(error.hint("`remuda node list` has them")));
    }
    cluster.decide(now, |scheduler| scheduler.remove_node(now, name));
    let mut removed = Vec::new();
    for &kind in MachineKind::ALL {
        if let Some(machine) = accounts.machine(kind, name) {
            removed.push(machine.clone());
            let name = name.clone();
            cluster.change_accounts(AccountChange::MachineRemoved { at: now, kind, name });
        }
    }
    Ok(removed)
}
