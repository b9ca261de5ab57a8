//! Who is who: accounts and tokens, the head's keys and certificates, the name service, and the
//! encryption of users' secrets.

pub(crate) mod absences;
pub(crate) mod accounts;
pub mod age_keys;
pub(crate) mod challenges;
pub(crate) mod credentials;
pub mod key_files;
pub mod keys;
pub(crate) mod listing;
pub(crate) mod next_keys;
pub(crate) mod nss;
pub(crate) mod rotation;
pub mod succession;
pub(crate) mod suspension;
pub mod tls;
pub(crate) mod token_life;
pub(crate) mod variables;
pub(crate) mod vault;
