//! An S3 server on loopback with one bucket, `files`. It checks the signature of each request.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use remuda_harness::web::{Request, Response, Server, answer};
use ring::{digest, hmac};
use tokio::runtime::Runtime;

#[derive(Clone, Copy)]
pub enum Addressing {
    Path,
    VirtualHosted,
}

#[derive(Clone)]
pub struct Keys {
    access_key: String,
    secret_key: String,
    session_token: Option<String>,
}

impl Keys {
    pub fn new(access_key: &str, secret_key: &str, session_token: Option<&str>) -> Self {
        Self {
            access_key: access_key.to_owned(),
            secret_key: secret_key.to_owned(),
            session_token: session_token.map(str::to_owned),
        }
    }

    /// As a section of an AWS credentials file.
    pub fn as_profile(&self, name: &str) -> String {
        format!(
            "[{name}]\naws_access_key_id = {}\naws_secret_access_key = {}\naws_session_token = {}\n",
            self.access_key,
            self.secret_key,
            self.session_token.as_deref().unwrap_or_default()
        )
    }

    /// Checks a presigned URL by AWS Signature Version 4.
    fn have_signed(&self, request: &Request) -> bool {
        let query = parameters(request);
        let (access_key, scope) = query["X-Amz-Credential"].split_once('/').unwrap();
        let mut signed_pairs: Vec<_> = request.uri().query().unwrap().split('&').collect();
        signed_pairs.retain(|pair| !pair.starts_with("X-Amz-Signature="));
        signed_pairs.sort_unstable();
        let canonical_request = format!(
            "{}\n{}\n{}\nhost:{}\n\nhost\nUNSIGNED-PAYLOAD",
            request.method(),
            request.uri().path(),
            signed_pairs.join("&"),
            host(request)
        );
        let hash = hex(digest::digest(&digest::SHA256, canonical_request.as_bytes()).as_ref());
        let string_to_sign = format!("AWS4-HMAC-SHA256\n{}\n{scope}\n{hash}", query["X-Amz-Date"]);

        // The result of each step is the key of the next, and that of the last is the signature.
        let mut result = format!("AWS4{}", self.secret_key).into_bytes();
        for text in scope.split('/').chain([string_to_sign.as_str()]) {
            let key = hmac::Key::new(hmac::HMAC_SHA256, &result);
            result = hmac::sign(&key, text.as_bytes()).as_ref().to_vec();
        }
        access_key == self.access_key
            && query.get("X-Amz-Security-Token") == self.session_token.as_ref()
            && query["X-Amz-Signature"] == hex(&result)
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn host(request: &Request) -> &str {
    request.headers()["host"].to_str().unwrap()
}

fn parameters(request: &Request) -> BTreeMap<String, String> {
    let url = format!("http://localhost/?{}", request.uri().query().unwrap());
    reqwest::Url::parse(&url).unwrap().query_pairs().into_owned().collect()
}

fn refusal(status: u16, code: &str) -> Response {
    answer(status, &[], format!("<Error><Code>{code}</Code></Error>"))
}

struct Bucket {
    addressing: Addressing,
    keys: Keys,
    objects: BTreeMap<String, Bytes>,
}

impl Bucket {
    fn respond(&mut self, request: &Request) -> Response {
        if !self.keys.have_signed(request) {
            return refusal(403, "AccessDenied");
        }
        let path = request.uri().path();
        let key = match self.addressing {
            Addressing::Path => path.strip_prefix("/files/"),
            Addressing::VirtualHosted if host(request) == "files.localhost" => {
                path.strip_prefix('/')
            }
            Addressing::VirtualHosted => None,
        };
        let Some(key) = key else { return refusal(404, "NoSuchBucket") };
        match request.method().as_str() {
            "PUT" => {
                self.objects.insert(key.to_owned(), request.body().clone());
                answer(200, &[], "")
            }
            "DELETE" => {
                self.objects.remove(key);
                answer(204, &[], "")
            }
            _ if key.is_empty() => self.list(request),
            _ => match self.objects.get(key) {
                Some(content) => answer(200, &[], content.clone()),
                None => refusal(404, "NoSuchKey"),
            },
        }
    }

    /// Each page has one key, so that paging is tested.
    fn list(&self, request: &Request) -> Response {
        let page =
            parameters(request).get("continuation-token").map_or(0, |token| token.parse().unwrap());
        let entry = match self.objects.keys().nth(page) {
            Some(key) => format!(
                "<Contents><Key>{}</Key></Contents><NextContinuationToken>{}</NextContinuationToken>",
                key.replace('/', "%2F"),
                page + 1
            ),
            None => String::new(),
        };
        let namespace = "http://s3.amazonaws.com/doc/2006-03-01/";
        answer(
            200,
            &[],
            format!(r#"<ListBucketResult xmlns="{namespace}">{entry}</ListBucketResult>"#),
        )
    }
}

pub struct StandInS3 {
    server: Server,
    bucket: Arc<Mutex<Bucket>>,
    _runtime: Runtime,
}

impl StandInS3 {
    pub fn start(addressing: Addressing, keys: Keys) -> Self {
        let runtime = Runtime::new().unwrap();
        let bucket = Arc::new(Mutex::new(Bucket { addressing, keys, objects: BTreeMap::new() }));
        let served = bucket.clone();
        let server =
            Server::start(&runtime, move |request| served.lock().unwrap().respond(request));
        Self { server, bucket, _runtime: runtime }
    }

    pub fn url(&self) -> String {
        self.server.url("")
    }

    /// Any earlier keys are refused from now on, as if they had expired.
    pub fn accept_only(&self, keys: Keys) {
        self.bucket.lock().unwrap().keys = keys;
    }

    pub fn stored_bytes(&self) -> u64 {
        self.bucket.lock().unwrap().objects.values().map(|content| content.len() as u64).sum()
    }
}
