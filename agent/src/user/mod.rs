//! File access with the permissions of a job's user: their account, and the directories that the
//! allow-list lets them reach. Everything here blocks.

mod account;
mod allowed_paths;

pub use self::{
    account::Account,
    allowed_paths::{AllowedPaths, OpenPath, open_handle, path_of},
};
