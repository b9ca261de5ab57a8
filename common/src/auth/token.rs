//! The text form of a token, which people copy and paste.
//!
//! A token holds its cluster's URL and what is needed to recognise that cluster, so `remuda join`
//! and `remuda login` need nothing else. The text is `remuda_KIND_DATA`. `DATA` is the base64 of
//! the secret, the issuer, the expiry, the pin, the URL and a checksum, in that order.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{
    auth::users::TokenKind,
    base::{error::UserError, time::Timestamp},
    job::bundle::Digest,
};

const PREFIX: &str = "remuda_";
/// The number of hexadecimal digits in a token's id.
pub const ID_LENGTH: usize = 12;
const CHECKSUM_LENGTH: usize = 4;
/// The encoded expiry of a token that never expires.
const NO_EXPIRY: i64 = 0;
/// The encoded pin of a token that has none.
const NO_PIN: [u8; 32] = [0; 32];

/// A decoded token. It has no `Debug`, which keeps the secret out of logs.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    pub kind: TokenKind,
    pub secret: [u8; 24],
    /// Identifies the keys of the cluster that issued the token.
    pub issuer: [u8; 6],
    /// The coordinator enforces the expiry in its own record of the token. This copy lets the
    /// coordinator say that a token has expired after that record is gone.
    pub expires_at: Option<Timestamp>,
    /// The digest of the PEM of the cluster's certificate authority. `None` if the system's root
    /// certificates are enough to trust the cluster.
    pub pin: Option<Digest>,
    /// The URL of the cluster's REST API.
    pub url: String,
}

/// The digest by which a token identifies a certificate authority, given the authority's PEM.
pub fn certificate_pin(authority: &str) -> Digest {
    Digest::of(authority.trim().as_bytes())
}

/// A token's public id: the first digits of the SHA-256 of its text.
pub fn token_id(token: &str) -> String {
    Digest::of(token.as_bytes()).to_string()[..ID_LENGTH].to_owned()
}

/// Detects a token that was cut short or mistyped. The checksum is no signature.
fn checksum(kind: TokenKind, content: &[u8]) -> Vec<u8> {
    let digest = Digest::of(&[kind.to_string().as_bytes(), content].concat());
    digest.0[..CHECKSUM_LENGTH].to_vec()
}

impl Token {
    /// The issuer in hexadecimal, the form in which a coordinator reports its own.
    pub fn issuer(&self) -> String {
        hex::encode(self.issuer)
    }

    /// Decodes the text that follows [`PREFIX`].
    fn decode(text: &str) -> Option<Self> {
        let (kind, encoded) = text.split_once('_')?;
        let kind = kind.parse().ok()?;
        let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
        let (content, stated_checksum) = bytes.split_last_chunk::<CHECKSUM_LENGTH>()?;
        if checksum(kind, content) != stated_checksum {
            return None;
        }
        let (secret, rest) = content.split_first_chunk()?;
        let (issuer, rest) = rest.split_first_chunk()?;
        let (expiry, rest) = rest.split_first_chunk()?;
        let (pin, url) = rest.split_first_chunk()?;
        let expiry = i64::from_be_bytes(*expiry);
        Some(Self {
            kind,
            secret: *secret,
            issuer: *issuer,
            expires_at: (expiry > NO_EXPIRY).then(|| Timestamp::from_millis(expiry)),
            pin: (*pin != NO_PIN).then_some(Digest(*pin)),
            url: String::from_utf8(url.to_vec()).ok()?,
        })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let expiry = self.expires_at.map_or(NO_EXPIRY, Timestamp::millis).to_be_bytes();
        let pin = self.pin.map_or(NO_PIN, |pin| pin.0);
        let mut content =
            [&self.secret[..], &self.issuer, &expiry, &pin, self.url.as_bytes()].concat();
        content.extend(checksum(self.kind, &content));
        write!(f, "{PREFIX}{}_{}", self.kind, URL_SAFE_NO_PAD.encode(content))
    }
}

/// Parses pasted text. Anything before the token is ignored, as are whitespace and quotes.
impl FromStr for Token {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let (_, pasted) = text.split_once(PREFIX).ok_or_else(|| {
            UserError::new(format!("that is no token of remuda's: those start with `{PREFIX}`"))
                .hint("`remuda token create` makes one")
        })?;
        let encoded = pasted.replace(|c: char| c.is_whitespace() || "'\"`".contains(c), "");
        Self::decode(&encoded).ok_or_else(|| {
            UserError::new("the token is mangled: a part of it is missing or changed")
                .hint("copy it again, whole")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> Token {
        Token {
            kind: TokenKind::LoginHost,
            secret: [7; 24],
            issuer: [1; 6],
            expires_at: Some(Timestamp::from_millis(1_900_000_000_000)),
            pin: Some(certificate_pin("PEM")),
            url: "https://head:7460".to_owned(),
        }
    }

    #[test]
    fn a_pasted_token_parses_to_the_original() {
        let text = token().to_string();
        let wrapped = format!("{}\r\n  {}", &text[..80], &text[80..]);
        for pasted in [format!("{text}\n"), format!("sudo remuda join '{text}'"), wrapped] {
            assert!(pasted.parse::<Token>().unwrap() == token());
        }
    }

    #[test]
    fn a_truncated_or_altered_token_is_rejected() {
        let text = token().to_string();
        for at in PREFIX.len()..text.len() {
            let replacement = if &text[at..=at] == "7" { "8" } else { "7" };
            let changed = format!("{}{replacement}{}", &text[..at], &text[at + 1..]);
            for bad in [&text[..at], &changed, &text.replace("login-host", "node")] {
                assert!(bad.parse::<Token>().is_err_and(|error| error.message.contains("mangled")));
            }
        }
    }
}
