//! Users, their roles, and the tokens that identify them.

pub mod token;
pub mod users;
