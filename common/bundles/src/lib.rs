//! Bundles: directories that are packed as tar archives, cut into chunks, and kept in the store.
//!
//! The CLI and the agent both use this crate. To upload, make a [`Listing`] and give its `pack` to
//! [`StoreClient::send`]. To download, give a bundle's chunks to [`consume`], with [`unpack`] as the reader.
//!
//! [`tree`] walks, measures and removes directories that a job has filled.
//!
//! Internal to remuda.

mod error;
mod hard_links;
mod listing;
mod pack;
mod paths;
mod sparse;
mod store_client;
#[cfg(test)]
mod tests;
mod transfer;
pub mod tree;
mod unpack;

pub use crate::{
    error::Error,
    listing::{IGNORE_FILE, Listing},
    paths::{Reach, reach},
    store_client::StoreClient,
    transfer::{Sent, consume},
    unpack::{Outcome, Placer, Stamp, make_directories, make_room, unpack, unpack_with},
};
