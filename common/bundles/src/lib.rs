//! Bundles: directories that are packed as tar archives, cut into chunks, and kept in the store.
//!
//! The CLI and the agent both use this crate. To upload, make a [`Listing`] and give its `pack` to
//! [`StoreClient::send`]. To download, give a bundle's chunks to [`consume`], with [`unpack`] as the reader.
//!
//! Internal to remuda.

mod error;
mod listing;
mod pack;
mod paths;
mod store_client;
#[cfg(test)]
mod tests;
mod transfer;
mod unpack;

pub use crate::{
    error::Error,
    listing::{IGNORE_FILE, Listing},
    paths::{Reach, reach},
    store_client::StoreClient,
    transfer::{Sent, consume},
    unpack::{Stamp, make_directories, make_room, unpack},
};
