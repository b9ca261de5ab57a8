//! The portal's two cookies: the session's token, and a notice for the next page to show.

use std::fmt::Display;

use axum::http::{
    HeaderMap, HeaderName,
    header::{COOKIE, SET_COOKIE},
};
use cookie::{Cookie, SameSite, time::Duration};
use remuda_common::base::{secrets::Secret, units::Seconds};
use remuda_coordinator::portal_backend::SESSION_LIFETIME;

const NOTICE_LIFETIME: Seconds = Seconds(30);
/// Browsers drop a cookie of over 4,096 bytes, and percent-encoding may triple a notice's size.
const MAX_NOTICE_BYTES: usize = 1200;

/// A `Set-Cookie` header, in a form that can be part of a response.
pub type SetCookie = [(HeaderName, String); 1];

pub struct Cookies {
    session_name: String,
    notice_name: String,
    uses_tls: bool,
}

impl Cookies {
    pub fn new(cluster: impl Display, uses_tls: bool) -> Self {
        // A browser lets no other host set a cookie with this prefix, but accepts it only over TLS.
        let prefix = if uses_tls { "__Host-" } else { "" };
        // Cookies go to every port of a host, so two clusters on one host need different names.
        Self {
            session_name: format!("{prefix}remuda-session-{cluster}"),
            notice_name: format!("{prefix}remuda-notice-{cluster}"),
            uses_tls,
        }
    }

    pub fn session(&self, headers: &HeaderMap) -> Option<Secret> {
        find(headers, &self.session_name).map(Secret)
    }

    pub fn set_session(&self, token: &str) -> SetCookie {
        self.set(&self.session_name, token, SESSION_LIFETIME)
    }

    pub fn remove_session(&self) -> SetCookie {
        self.set(&self.session_name, "", Seconds(0))
    }

    pub fn notice(&self, headers: &HeaderMap) -> Option<String> {
        find(headers, &self.notice_name)
    }

    pub fn set_notice(&self, notice: &str) -> SetCookie {
        let notice = &notice[..notice.floor_char_boundary(MAX_NOTICE_BYTES)];
        self.set(&self.notice_name, notice, NOTICE_LIFETIME)
    }

    pub fn remove_notice(&self) -> SetCookie {
        self.set(&self.notice_name, "", Seconds(0))
    }

    fn set(&self, name: &str, value: &str, lifetime: Seconds) -> SetCookie {
        let cookie = Cookie::build((name, value))
            .path("/")
            .max_age(Duration::try_from(lifetime.duration()).unwrap_or(Duration::MAX))
            .http_only(true)
            .same_site(SameSite::Lax)
            .secure(self.uses_tls)
            .build();
        [(SET_COOKIE, cookie.encoded().to_string())]
    }
}

/// Malformed cookies are skipped, because other programs on the same host may have set them.
fn find(headers: &HeaderMap, name: &str) -> Option<String> {
    headers
        .get_all(COOKIE)
        .iter()
        .flat_map(|header| Cookie::split_parse_encoded(String::from_utf8_lossy(header.as_bytes())))
        .flatten()
        .find(|cookie| cookie.name() == name)
        .map(|cookie| cookie.value().to_owned())
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderValue;

    use super::*;

    #[test]
    fn a_notice_is_read_back_among_other_programs_malformed_cookies() {
        let cookies = Cookies::new("c1", false);
        let notice = "Job 1; \"é\" is 100% done\nnext=line";
        let [(_, set_cookie)] = cookies.set_notice(notice);
        let (pair, _attributes) = set_cookie.split_once(';').unwrap();

        let header = [b"no-value; bad=%ff; raw=\xff; ", pair.as_bytes()].concat();
        let mut headers = HeaderMap::new();
        headers.insert(COOKIE, HeaderValue::from_bytes(&header).unwrap());
        assert_eq!(cookies.notice(&headers).as_deref(), Some(notice));
        assert!(cookies.session(&headers).is_none());
    }

    #[test]
    fn over_tls_a_session_is_secure_and_bound_to_its_host() {
        let [(_, set_cookie)] = Cookies::new("c1", true).set_session("abc");
        assert_eq!(
            set_cookie,
            "__Host-remuda-session-c1=abc; HttpOnly; SameSite=Lax; Secure; Path=/; Max-Age=604800"
        );
    }
}
