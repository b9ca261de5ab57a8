//! URLs that users give, for inputs and webhooks.

use std::{borrow::Cow, fmt, str::FromStr};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer, Serialize};
use url::Url;
use utoipa::ToSchema;

use crate::base::{
    error::{UserError, quoted},
    limits,
    wildcard::matches_wildcard,
};

/// An HTTP or HTTPS URL. It is displayed without its login and query, which often hold a token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String", into = "String")]
#[schema(value_type = String)]
pub struct WebUrl(Box<Url>);

impl WebUrl {
    /// The URL with its login and query.
    pub fn whole(&self) -> &str {
        self.0.as_str()
    }

    pub fn is_encrypted(&self) -> bool {
        self.0.scheme() == "https"
    }

    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }

    /// The last segment of the path, decoded.
    pub fn file_name(&self) -> Option<Cow<'_, str>> {
        let last = self.0.path_segments()?.rfind(|segment| !segment.is_empty())?;
        Some(percent_decode_str(last).decode_utf8_lossy())
    }

    /// Whether the URL's host matches one of the patterns.
    ///
    /// A pattern is `HOST:PORT`, or `HOST` for the scheme's usual port, and may have `*`.
    pub fn is_among(&self, patterns: &[String]) -> bool {
        let port = self.0.port_or_known_default().unwrap_or_default();
        let with_port = format!("{}:{port}", self.host());
        patterns.iter().map(|pattern| pattern.to_lowercase()).any(|pattern| {
            matches_wildcard(&pattern, &with_port)
                || (self.0.port().is_none() && matches_wildcard(&pattern, self.host()))
        })
    }
}

impl FromStr for WebUrl {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        match Url::parse(text.trim()) {
            Ok(url)
                if ["http", "https"].contains(&url.scheme())
                    && url.as_str().len() <= limits::URL_BYTES =>
            {
                Ok(Self(url.into()))
            }
            _ => Err(UserError::new(format!("{} is not a web address", quoted(text))).hint(
                format!("write `https://HOST/PATH`, in at most {} bytes", limits::URL_BYTES),
            )),
        }
    }
}

impl TryFrom<String> for WebUrl {
    type Error = UserError;

    fn try_from(text: String) -> Result<Self, UserError> {
        text.parse()
    }
}

impl From<WebUrl> for String {
    fn from(url: WebUrl) -> Self {
        url.whole().to_owned()
    }
}

impl fmt::Display for WebUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0.origin().ascii_serialization(), self.0.path())
    }
}

/// Cuts each URL in a message down to its scheme, host and port. The rest of a URL often holds a
/// token, so use this for any message that users other than the URL's owner may read.
pub fn redact_urls(message: &str) -> String {
    let mut redacted = String::new();
    let mut rest = message;
    while let Some((before, after)) = rest.split_once("://") {
        let word = after.split(char::is_whitespace).next().unwrap_or_default();
        let url = word.trim_end_matches(['\'', '"', '`', ')', ':', ';', ',', '.']);
        let authority = url.split(['/', '?', '#']).next().unwrap_or_default();
        redacted += before;
        redacted += "://";
        redacted += authority.rsplit('@').next().unwrap_or_default();
        rest = &after[url.len()..];
    }
    redacted + rest
}

/// Reads a message, and applies [`redact_urls`] to it.
pub(crate) fn deserialize_redacted<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(redact_urls(&String::deserialize(from)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redacted_message_keeps_only_the_servers() {
        let message =
            "cannot clone https://me:word@a.example:8/hush.git: no 'http://b.example?hush/'.";
        let redacted = "cannot clone https://a.example:8: no 'http://b.example'.";
        assert_eq!(redact_urls(message), redacted);
        assert_eq!(redact_urls(redacted), redacted);
    }

    #[test]
    fn only_the_hosts_and_ports_that_are_named_are_allowed() {
        let patterns = ["hooks.example.org", "*.lab.example", "10.0.0.5:8080"].map(String::from);
        for (url, is_allowed) in [
            ("https://HOOKS.example.org/a", true),
            ("http://ci.lab.example/a", true),
            ("http://10.0.0.5:8080/", true),
            ("http://10.0.0.5/", false),
            ("https://hooks.example.org:2375/", false),
            ("https://hooks.example.org@other.example/", false),
            ("https://other.example/.lab.example", false),
        ] {
            assert_eq!(url.parse::<WebUrl>().unwrap().is_among(&patterns), is_allowed, "{url}");
        }
    }

    #[test]
    fn a_file_has_its_own_name() {
        assert_eq!(
            "https://example.org/a/my%20file+1.csv?x=y"
                .parse::<WebUrl>()
                .unwrap()
                .file_name()
                .unwrap(),
            "my file+1.csv"
        );
    }

    #[test]
    fn the_length_limit_counts_the_encoded_url() {
        let with = |count| format!("https://example.org/{}", "é".repeat(count)).parse::<WebUrl>();
        assert!(with(600).is_ok() && with(700).is_err());
    }

    #[test]
    fn a_displayed_url_has_no_token() {
        let url: WebUrl = "https://me:word@example.org/data.bin?signature=abc".parse().unwrap();
        assert_eq!(url.to_string(), "https://example.org/data.bin");
    }
}
