//! The `[store.s3]` table of the coordinator's configuration.
//! docs/reference/configuration.md explains each key.

use std::path::{Path, PathBuf};

use remuda_common::base::{error::UserError, url::WebUrl};
use rusty_s3::{Bucket, UrlStyle};
use serde::Deserialize;

const DEFAULT_REGION: &str = "us-east-1";
const DEFAULT_PROFILE: &str = "default";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3Config {
    pub endpoint: WebUrl,
    pub bucket: String,
    region: Option<String>,
    #[serde(default)]
    addressing: Addressing,
    access_key: Option<String>,
    secret_key: Option<String>,
    session_token: Option<String>,
    /// An AWS shared credentials file, in place of the three keys above.
    pub credentials_file: Option<PathBuf>,
    profile: Option<String>,
}

/// Where a request names its bucket.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Addressing {
    /// `https://HOST/BUCKET/KEY`
    #[default]
    Path,
    /// `https://BUCKET.HOST/KEY`
    VirtualHosted,
}

pub(crate) enum KeySource<'a> {
    Fixed { access_key: &'a str, secret_key: &'a str, session_token: Option<&'a str> },
    File { path: &'a Path, profile: &'a str },
}

impl S3Config {
    pub(crate) fn check(&self) -> Result<(), UserError> {
        self.key_source()?;
        self.locate_bucket()?;
        Ok(())
    }

    pub(crate) fn key_source(&self) -> Result<KeySource<'_>, UserError> {
        let Some(path) = &self.credentials_file else {
            if self.profile.is_some() {
                return Err(UserError::new("store.s3.profile needs a credentials_file"));
            }
            let (Some(access_key), Some(secret_key)) = (&self.access_key, &self.secret_key) else {
                return Err(UserError::new(
                    "store.s3 needs access_key and secret_key, or a credentials_file",
                ));
            };
            let session_token = self.session_token.as_deref();
            return Ok(KeySource::Fixed { access_key, secret_key, session_token });
        };
        if self.access_key.is_some() || self.secret_key.is_some() || self.session_token.is_some() {
            return Err(UserError::new(
                "store.s3 has either a credentials_file or keys of its own",
            ));
        }
        if path.is_relative() {
            return Err(UserError::new("store.s3.credentials_file must be an absolute path"));
        }
        Ok(KeySource::File { path, profile: self.profile.as_deref().unwrap_or(DEFAULT_PROFILE) })
    }

    pub(crate) fn locate_bucket(&self) -> Result<Bucket, UserError> {
        let style = match self.addressing {
            Addressing::Path => UrlStyle::Path,
            Addressing::VirtualHosted => UrlStyle::VirtualHost,
        };
        let region = self.region.as_deref().unwrap_or(DEFAULT_REGION).to_owned();
        let locate = || {
            anyhow::Ok(Bucket::new(
                self.endpoint.whole().parse()?,
                style,
                self.bucket.clone(),
                region,
            )?)
        };
        locate().map_err(|error| {
            UserError::new(format!("store.s3.endpoint and bucket make no URL: {error}")).hint(
                "virtual-hosted addressing needs a host name in endpoint, and a bucket name that is valid in one",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::S3Config;

    const KEYS: &str = "access_key = 'a'\nsecret_key = 'b'";

    fn config(endpoint: &str, more: &str) -> S3Config {
        toml::from_str(&format!("endpoint = '{endpoint}'\nbucket = 'files'\n{more}")).unwrap()
    }

    #[test]
    fn the_bucket_is_in_the_path_unless_it_is_virtual_hosted() {
        for (more, url) in [
            ("", "https://s3.example.org/files/"),
            ("addressing = 'path'", "https://s3.example.org/files/"),
            ("addressing = 'virtual-hosted'", "https://files.s3.example.org/"),
        ] {
            let bucket = config("https://s3.example.org", more).locate_bucket().unwrap();
            assert_eq!(bucket.base_url().as_str(), url);
        }
    }

    #[test]
    fn settings_that_cannot_work_are_refused() {
        for (more, words) in [
            ("access_key = 'a'".to_owned(), "needs access_key and secret_key"),
            (format!("{KEYS}\nprofile = 'p'"), "profile needs a credentials_file"),
            (format!("{KEYS}\ncredentials_file = '/k'"), "either a credentials_file or keys"),
            (
                "session_token = 't'\ncredentials_file = '/k'".to_owned(),
                "either a credentials_file",
            ),
            ("credentials_file = 'k'".to_owned(), "must be an absolute path"),
            (format!("{KEYS}\naddressing = 'virtual-hosted'"), "make no URL"),
        ] {
            let message = config("http://127.0.0.1:9000", &more).check().unwrap_err().message;
            assert!(message.contains(words), "{message}");
        }
    }
}
