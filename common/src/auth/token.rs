//! A token as people pass it on. It says where its cluster is and how to recognise that, so it is
//! all that `remuda join` and `remuda login` need.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{
    auth::users::TokenKind,
    base::{error::UserError, time::Timestamp},
    job::bundle::Digest,
};

const PREFIX: &str = "remuda_";
pub const ID_LENGTH: usize = 12;
const CHECKSUM: usize = 4;

#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    pub kind: TokenKind,
    pub secret: [u8; 24],
    /// Tells one cluster's keys from another's.
    pub issuer: [u8; 6],
    /// The coordinator goes by its own record. This lets it say why it no longer has one.
    pub expires_at: Option<Timestamp>,
    /// Of the authority's PEM, unless every machine's own roots will do.
    pub pin: Option<Digest>,
    pub url: String,
}

pub fn pin_of(authority: &str) -> Digest {
    Digest::of(authority.trim().as_bytes())
}

/// The start of its SHA-256.
pub fn id_of(token: &str) -> String {
    Digest::of(token.as_bytes()).to_string()[..ID_LENGTH].to_owned()
}

fn checksum(kind: TokenKind, content: &[u8]) -> Vec<u8> {
    Digest::of(&[kind.to_string().as_bytes(), content].concat()).0[..CHECKSUM].to_vec()
}

impl Token {
    pub fn issuer(&self) -> String {
        hex::encode(self.issuer)
    }

    fn decode(text: &str) -> Option<Self> {
        let (kind, encoded) = text.split_once('_')?;
        let kind = kind.parse().ok()?;
        let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
        let (content, _) = bytes
            .split_last_chunk::<CHECKSUM>()
            .filter(|(content, sum)| checksum(kind, content) == *sum)?;
        let (secret, rest) = content.split_first_chunk()?;
        let (issuer, rest) = rest.split_first_chunk()?;
        let (expiry, rest) = rest.split_first_chunk()?;
        let (pin, url) = rest.split_first_chunk()?;
        Some(Self {
            kind,
            secret: *secret,
            issuer: *issuer,
            expires_at: Some(i64::from_be_bytes(*expiry))
                .filter(|at| *at > 0)
                .map(Timestamp::from_millis),
            pin: Some(Digest(*pin)).filter(|pin| pin.0 != [0; 32]),
            url: String::from_utf8(url.to_vec()).ok()?,
        })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let expiry = self.expires_at.map_or(0, Timestamp::millis).to_be_bytes();
        let pin = self.pin.map_or([0; 32], |pin| pin.0);
        let mut content =
            [&self.secret[..], &self.issuer, &expiry, &pin, self.url.as_bytes()].concat();
        content.extend(checksum(self.kind, &content));
        write!(f, "{PREFIX}{}_{}", self.kind, URL_SAFE_NO_PAD.encode(content))
    }
}

/// Whatever stands before the token is left out, and so are the line breaks and quotes of a paste.
impl FromStr for Token {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let (_, own) = text.split_once(PREFIX).ok_or_else(|| {
            UserError::new(format!("that is no token of remuda's: those start with `{PREFIX}`"))
                .hint("`remuda token create` makes one")
        })?;
        let own = own.replace(|c: char| c.is_whitespace() || "'\"`".contains(c), "");
        Self::decode(&own).ok_or_else(|| {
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
            pin: Some(pin_of("PEM")),
            url: "https://head:7460".to_owned(),
        }
    }

    #[test]
    fn a_pasted_token_reads_as_it_was_made() {
        let text = token().to_string();
        let wrapped = format!("{}\r\n  {}", &text[..80], &text[80..]);
        for pasted in [format!("{text}\n"), format!("sudo remuda join '{text}'"), wrapped] {
            assert!(pasted.parse::<Token>().unwrap() == token());
        }
    }

    #[test]
    fn any_cut_or_changed_character_is_noticed() {
        let text = token().to_string();
        for at in PREFIX.len()..text.len() {
            let changed = format!(
                "{}{}{}",
                &text[..at],
                if &text[at..=at] == "7" { "8" } else { "7" },
                &text[at + 1..]
            );
            for bad in [&text[..at], &changed, &text.replace("login-host", "node")] {
                assert!(bad.parse::<Token>().is_err_and(|error| error.message.contains("mangled")));
            }
        }
    }
}
