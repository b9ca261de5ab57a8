//! What happens around a page's handler: the middleware, logging in, and live updates.

pub mod live;
pub mod login;
pub mod middleware;
mod request;
