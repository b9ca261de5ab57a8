//! The keys that sign requests to S3: fixed ones, or those in an AWS shared credentials file.
//!
//! The file is read for each request, so keys that another program renews take effect at once.

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, ensure};
use remuda_client::lock;
use remuda_common::base::{error::quoted, units::Bytes};
use rusty_s3::Credentials;
use tokio::{fs::File, io::AsyncReadExt};

use crate::config::s3::{KeySource, S3Config};

const MAX_FILE_SIZE: Bytes = Bytes::mib(1);

pub(super) enum Provider {
    Fixed(Credentials),
    File { path: PathBuf, profile: String, last_read: Mutex<LastRead> },
}

pub(super) struct LastRead {
    /// From the latest read that succeeded.
    credentials: Credentials,
    /// Whether a later read has failed, so that a run of failures is logged once.
    is_stale: bool,
}

impl Provider {
    pub async fn open(config: &S3Config) -> anyhow::Result<Self> {
        match config.key_source()? {
            KeySource::Fixed { access_key, secret_key, session_token } => {
                Ok(Self::Fixed(credentials(access_key, secret_key, session_token)))
            }
            KeySource::File { path, profile } => {
                let last_read =
                    LastRead { credentials: read(path, profile).await?, is_stale: false };
                Ok(Self::File {
                    path: path.to_owned(),
                    profile: profile.to_owned(),
                    last_read: Mutex::new(last_read),
                })
            }
        }
    }

    /// A file that is being rewritten may be empty or missing for a moment. The previous keys are used then.
    pub async fn current(&self) -> Credentials {
        let (path, profile, last_read) = match self {
            Self::Fixed(credentials) => return credentials.clone(),
            Self::File { path, profile, last_read } => (path, profile, last_read),
        };
        let outcome = read(path, profile).await;
        let mut last_read = lock(last_read);
        match outcome {
            Ok(credentials) => *last_read = LastRead { credentials, is_stale: false },
            Err(_) if last_read.is_stale => {}
            Err(error) => {
                tracing::warn!("{error:#}; the previous keys are used until that is fixed");
                last_read.is_stale = true;
            }
        }
        last_read.credentials.clone()
    }
}

fn credentials(access_key: &str, secret_key: &str, session_token: Option<&str>) -> Credentials {
    match session_token {
        Some(token) => Credentials::new_with_token(access_key, secret_key, token),
        None => Credentials::new(access_key, secret_key),
    }
}

async fn read(path: &Path, profile: &str) -> anyhow::Result<Credentials> {
    let read = async {
        let mut text = String::new();
        File::open(path).await?.take(MAX_FILE_SIZE.0 + 1).read_to_string(&mut text).await?;
        ensure!(Bytes::of(text.len()) <= MAX_FILE_SIZE, "it is larger than {MAX_FILE_SIZE}");
        parse(&text, profile)
    };
    read.await.with_context(|| format!("cannot read the keys to S3 from {}", path.display()))
}

/// No error quotes the text, which holds secrets.
fn parse(text: &str, profile: &str) -> anyhow::Result<Credentials> {
    let mut access_key = None;
    let mut secret_key = None;
    let mut session_token = None;
    let mut is_in_profile = false;
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some(header) = line.strip_prefix('[') {
            is_in_profile = header.split_once(']').is_some_and(|(name, _)| name.trim() == profile);
            continue;
        }
        let Some((name, value)) = line.split_once('=') else { continue };
        // No key has a space in it, so whatever follows one is a comment.
        let value = value.split_whitespace().next();
        match name.trim().to_lowercase().as_str() {
            _ if !is_in_profile => {}
            "aws_access_key_id" => access_key = value,
            "aws_secret_access_key" => secret_key = value,
            "aws_session_token" => session_token = value,
            _ => {}
        }
    }
    let lacks = |name| format!("it has no profile {} with {name}", quoted(profile));
    let access_key = access_key.with_context(|| lacks("aws_access_key_id"))?;
    let secret_key = secret_key.with_context(|| lacks("aws_secret_access_key"))?;
    Ok(credentials(access_key, secret_key, session_token))
}

#[cfg(test)]
mod tests {
    use rusty_s3::Credentials;

    use super::parse;

    const FILE: &str = "# Renewed hourly.\r\n[default]\r\naws_access_key_id=one\r\n\
        aws_secret_access_key = a/b+c\r\n; aws_session_token = old\r\n\n\
        [ remuda ] # for the cluster\nAWS_ACCESS_KEY_ID = two ; since May\nregion = eu-west-1\n\
        aws_secret_access_key = hush\naws_session_token = Fw+/o==\n\n\
        [half]\naws_access_key_id = three\naws_secret_access_key =\n";

    #[test]
    fn each_profile_has_its_own_keys() {
        assert_eq!(parse(FILE, "default").unwrap(), Credentials::new("one", "a/b+c"));
        let temporary = Credentials::new_with_token("two", "hush", "Fw+/o==");
        assert_eq!(parse(FILE, "remuda").unwrap(), temporary);
    }

    #[test]
    fn a_missing_key_is_named() {
        for (profile, message) in [
            ("half", "it has no profile `half` with aws_secret_access_key"),
            ("other", "it has no profile `other` with aws_access_key_id"),
        ] {
            assert_eq!(parse(FILE, profile).unwrap_err().to_string(), message);
        }
    }
}
