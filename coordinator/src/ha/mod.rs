//! High availability: this machine as one of the cluster's heads, whether it leads or not.
//!
//! - `standby`: follows the journal, and takes it over. `standby_cache`: what a standby keeps ready.
//! - `takeover_time`: the time at which a new leader's clock starts.
//! - `membership`: this head's own record of who the heads are. `endpoints`: their addresses.
//! - `role`: whether this head leads, or which head it follows. `status`: how it is doing.
//! - `peer_heartbeat`: reports that status to the leader. `peers`: the leader's view of the reports.
//! - `migrate`, `readiness`: move the store from one head to three.
//! - `rotation`: the leader's part in replacing the keys. `key_handover`: every head's part.
//! - `server_files`, `raft_watchdog`, `store_watchdog`, `removed_servers`: look after the heads' nats-servers.

mod endpoints;
mod key_handover;
mod membership;
mod migrate;
pub(crate) mod peer_heartbeat;
mod peers;
mod raft_watchdog;
mod readiness;
pub(crate) mod removed_servers;
mod role;
mod rotation;
mod server_files;
pub(crate) mod standby;
mod standby_cache;
mod status;
mod store_watchdog;
mod takeover_time;

pub(crate) use self::{
    endpoints::Endpoints,
    key_handover::KeyHandover,
    membership::MembershipStore,
    migrate::Migration,
    peers::Peers,
    role::{Role, RoleTracker},
    rotation::Rotator,
    standby_cache::StandbyCache,
    status::HeadStatus,
};
pub use self::{
    membership::Membership, raft_watchdog::is_mute, server_files::write_server_files,
    store_watchdog::until_store_can_resume,
};
