//! Whole machines, booked for a window of time.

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

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct BookingRequest {
    /// Whose it is. Only an operator may name someone else.
    pub user: Option<UserName>,
    /// Others who may run jobs in it.
    pub guests: BTreeSet<UserName>,
    /// By default, the user's only `reserve` class.
    pub class: Option<ClassName>,
    pub pool: Option<PoolName>,
    /// By default, all of `hosts`, or else one.
    pub nodes: Option<u32>,
    pub hosts: BTreeSet<NodeName>,
    pub labels: BTreeMap<String, String>,
    /// The least that each node must have.
    pub gpus: Gpus,
    pub gpu_model: Option<String>,
    /// By default, now.
    pub start: Option<Timestamp>,
    /// By default, the class's default time limit.
    #[serde(rename = "length_s")]
    pub length: Option<Seconds>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Booking {
    pub id: BookingId,
    pub user: UserName,
    pub guests: BTreeSet<UserName>,
    pub class: ClassName,
    pub nodes: Vec<NodeName>,
    pub start: Timestamp,
    pub end: Timestamp,
    /// All that its nodes have.
    pub charge: Resources,
}
