//! Users, machines, tokens, keys and certificates.

pub(crate) mod accounts;
pub mod key_files;
pub mod keys;
pub(crate) mod nss;
pub mod tls;
pub(crate) mod vault;
