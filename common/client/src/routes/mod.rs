//! One function for each REST route. Each makes a [`Request`](crate::request::Request) that knows
//! the type of its response, as in `client.call(routes::explain_job(id))`.
//!
//! The routes of the OpenAPI document are at this level, and a test checks that the two agree. The
//! routes in [`agent`], [`portal`] and [`slurm`] are private to remuda, and may change in any release.

/// Defines one function for each line of a table, and lists the lines in `DEFINITIONS` for tests.
///
/// ```text
/// name: METHOD "/route/{id}" path(id: Type) query(Type) json(Type) -> Response;
/// ```
///
/// `path`, `query` and `json` are optional, and become the function's arguments in that order. A
/// body that is not JSON is written `body("content/type", Type)`.
macro_rules! routes {
    ($(
        $(#[$doc:meta])*
        $name:ident: $method:ident $route:literal
        $(path($($parameter:ident: $parameter_type:ty),+))?
        $(query($query:ty))?
        $(json($json:ty))?
        $(body($content_type:literal, $body:ty))?
        -> $response:ty;
    )*) => {
        $(
            $(#[$doc])*
            #[doc = concat!("\n\n`", stringify!($method), " ", $route, "`")]
            pub fn $name(
                $($($parameter: $parameter_type,)+)?
                $(query: &$query,)?
                $(body: &$json,)?
                $(body: $body,)?
            ) -> $crate::request::Request<$response> {
                let raw = $crate::request::RawRequest::new(
                    reqwest::Method::$method,
                    $route,
                    &[$($((stringify!($parameter), &$parameter)),+)?],
                );
                $(let raw = raw.and_then(|raw| raw.with_query::<$query>(query));)?
                $(let raw = raw.and_then(|raw| raw.with_json::<$json>(body));)?
                $(let raw = raw.map(|raw| raw.with_body($content_type, body));)?
                $crate::request::Request::new(raw)
            }
        )*

        #[cfg(test)]
        pub(super) const DEFINITIONS: &[super::tests::Definition] = &[$(
            super::tests::Definition {
                method: stringify!($method),
                route: $route,
                parameters: &[$($(stringify!($parameter)),+)?],
                query: concat!($(stringify!($query))?),
                json: concat!($(stringify!($json))?),
                other_body: concat!($($content_type)?),
                response: stringify!($response),
            },
        )*];
    };
}

pub mod agent;
pub mod portal;
mod public;
pub mod slurm;
#[cfg(test)]
mod tests;

pub use self::public::*;
