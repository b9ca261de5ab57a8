//! Bookings, which hold whole nodes for a window of time.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        ids::{BookingId, ClassName, NodeName, PoolName, UserName},
        time::Timestamp,
        units::{Gpus, Seconds},
    },
    node::resources::Resources,
};

/// A request to book whole nodes for a window of time.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct BookingRequest {
    /// The owner of the booking. The default is the caller, and only an operator may name another
    /// user.
    pub user: Option<UserName>,
    /// Other users who may run jobs in the booking.
    pub guests: BTreeSet<UserName>,
    /// The class to book in. The default is the user's `reserve` class, if there is exactly one.
    pub class: Option<ClassName>,
    /// The pool to take the nodes from. The default is the class's pool.
    pub pool: Option<PoolName>,
    /// The number of nodes. The default is the number of `hosts`, or 1 if `hosts` is empty.
    pub nodes: Option<u32>,
    /// The nodes to choose from. If this is empty, any node may be chosen.
    pub hosts: BTreeSet<NodeName>,
    /// The labels that each node must have.
    pub labels: BTreeMap<String, String>,
    /// The minimum number of GPUs that each node must have.
    pub gpus: Gpus,
    /// The model of GPU that each node must have.
    pub gpu_model: Option<String>,
    /// When the booking starts. The default is now.
    pub start: Option<Timestamp>,
    /// The length of the booking, in seconds. The default is the class's default time limit.
    #[serde(rename = "length_s")]
    pub length: Option<Seconds>,
}

/// Whole nodes that are booked for a window of time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Booking {
    pub id: BookingId,
    /// The owner of the booking.
    pub user: UserName,
    /// Other users who may run jobs in the booking.
    pub guests: BTreeSet<UserName>,
    pub class: ClassName,
    pub nodes: Vec<NodeName>,
    pub start: Timestamp,
    pub end: Timestamp,
    /// The resources that the booking is charged for, which are all that its nodes have.
    pub charge: Resources,
}
