//! The credential of a node or a login host. Its key is made on that machine, and never leaves it.

use std::{fs, path::Path};

use anyhow::Context;
use nkeys::KeyPair;
use remuda_common::{
    auth::token::certificate_pin,
    base::{error::UserError, ids::NodeName, secrets::Secret},
    job::bundle::Digest,
    protocol::{
        agent::ApiEndpoint,
        enrollment::{JoinRequest, JoinResponse, MachineKind, NODE_TOKEN_SEPARATOR, TrustReport},
    },
};
use serde::{Deserialize, Serialize};

use crate::{
    bus::NatsCredentials,
    error::Error,
    files::{self, PRIVATE, if_present},
    http::Client,
    routes,
};

const FILE: &str = "credential.json";
const FORMAT: u32 = 1;

/// What a machine keeps about the cluster that it has joined.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// The format of this file, and of everything else in its directory.
    format: u32,
    pub kind: MachineKind,
    pub name: NodeName,
    /// The machine's private NATS key.
    seed: Secret,
    /// Identifies the cluster, as in the cluster's tokens.
    pub issuer: String,
    pub url: String,
    pub authority: Option<String>,
    /// The host name and the id of the machine that made the credential, by which a clone is detected.
    hostname: String,
    machine_id: Option<String>,
    /// The coordinator's latest answer to a join or a renewal. `None` until the join has succeeded.
    #[serde(rename = "welcome")]
    pub enrollment: Option<JoinResponse>,
}

fn hostname() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

fn machine_id() -> Option<String> {
    let text = fs::read_to_string("/etc/machine-id").ok()?;
    let id = text.trim();
    if id.is_empty() { None } else { Some(id.to_owned()) }
}

impl Credential {
    /// Makes a new key, which the cluster does not know yet.
    pub fn new(
        kind: MachineKind,
        name: NodeName,
        issuer: String,
        endpoint: &ApiEndpoint,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            format: FORMAT,
            kind,
            name,
            seed: Secret(KeyPair::new_user().seed()?),
            issuer,
            url: endpoint.url.clone(),
            authority: endpoint.authority.clone(),
            hostname: hostname(),
            machine_id: machine_id(),
            enrollment: None,
        })
    }

    /// Reads the credential in a state directory, if there is one. This blocks.
    pub fn load(directory: &Path) -> anyhow::Result<Option<Self>> {
        let path = directory.join(FILE);
        Self::read(&path).with_context(|| format!("cannot use {}", path.display()))
    }

    fn read(path: &Path) -> anyhow::Result<Option<Self>> {
        let Some(content) = if_present(fs::read(path))? else { return Ok(None) };
        let json: serde_json::Value = serde_json::from_slice(&content)?;
        if let Some(format) = json["format"].as_u64()
            && format > FORMAT.into()
        {
            let message = format!(
                "a newer release wrote it, in format {format}; this one reads format {FORMAT}"
            );
            return Err(UserError::new(message)
                .hint("upgrade remuda; nothing has been changed")
                .into());
        }
        Ok(Some(serde_json::from_value(json)?))
    }

    /// Reads the credential of a service, which cannot start before its machine has joined.
    pub fn require(directory: &Path) -> anyhow::Result<Self> {
        match Self::load(directory)? {
            Some(credential) if credential.enrollment.is_some() => {
                credential.check_machine(directory)?;
                Ok(credential)
            }
            _ => {
                let directory = directory.display();
                let message =
                    format!("this machine has not joined a cluster: {directory} has no credential");
                Err(UserError::new(message).hint("run `remuda join TOKEN`").into())
            }
        }
    }

    /// Fails if the credential was made on a machine with another machine id.
    pub fn check_machine(&self, directory: &Path) -> Result<(), UserError> {
        match (&self.machine_id, machine_id()) {
            (Some(saved), Some(current)) if *saved != current => Err(self.clone_error(directory)),
            _ => Ok(()),
        }
    }

    /// The error for a credential that was made on another machine.
    pub fn clone_error(&self, directory: &Path) -> UserError {
        let name = &self.name;
        let original = &self.hostname;
        let current = hostname();
        let directory = directory.display();
        UserError::new(format!(
            "this machine, {current}, has the credential of {name}, which was made on {original}; it may be a clone"
        ))
        .hint(format!("to join it as a machine of its own, delete {directory} and run `remuda join`"))
    }

    pub fn was_made_under_this_hostname(&self) -> bool {
        self.hostname == hostname()
    }

    /// This blocks.
    pub fn save(&self, directory: &Path) -> anyhow::Result<()> {
        files::private_directory(directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
        Ok(files::replace(&directory.join(FILE), &serde_json::to_vec_pretty(self)?, PRIVATE)?)
    }

    pub fn remove(directory: &Path) -> std::io::Result<()> {
        if_present(fs::remove_file(directory.join(FILE))).map(drop)
    }

    /// The machine's token for REST. It is derived from the key, so there is one secret to keep.
    fn token(&self) -> Secret {
        let proof = Digest::of(format!("REST {}", self.seed.0).as_bytes());
        Secret(format!("machine.{}.{}.{proof}", self.kind, self.name))
    }

    /// Where this machine reaches REST, with its token.
    pub fn endpoint(&self) -> ApiEndpoint {
        let mut endpoint =
            ApiEndpoint::new(self.url.clone(), self.authority.clone(), Some(self.token()));
        if let Some(enrollment) = &self.enrollment {
            endpoint.heads.clone_from(&enrollment.heads);
        }
        endpoint
    }

    /// Brings the endpoint that an attempt was launched with up to date, since the heads and their
    /// authority may have changed. It also adds the node's token: after a rotation of the keys, the
    /// attempt's token counts only together with that.
    pub fn attempt_endpoint(&self, launched_with: &ApiEndpoint) -> ApiEndpoint {
        let mut endpoint = launched_with.clone();
        if let Some(enrollment) = &self.enrollment {
            if !enrollment.heads.is_empty() {
                endpoint.set_heads(enrollment.heads.clone());
            }
            if enrollment.authority.is_some() {
                endpoint.authority.clone_from(&enrollment.authority);
            }
        }
        if let Some(Secret(token)) = &mut endpoint.token {
            token.push(NODE_TOKEN_SEPARATOR);
            token.push_str(&self.token().0);
        }
        endpoint
    }

    pub fn set_heads(&mut self, heads: Vec<String>) {
        let mut endpoint = self.endpoint();
        endpoint.set_heads(heads);
        self.url = endpoint.url;
        if let Some(enrollment) = &mut self.enrollment {
            enrollment.heads = endpoint.heads;
        }
    }

    /// What this machine connects to NATS with.
    pub fn nats_credentials(&self) -> NatsCredentials {
        let jwt = self.enrollment.as_ref().and_then(|enrollment| enrollment.jwt.clone());
        NatsCredentials { jwt: jwt.unwrap_or_default(), seed: self.seed.0.clone() }
    }

    /// Registers the key with the cluster. `client` has a join token or an admin's token. Repeating
    /// this changes nothing.
    pub async fn enroll(&mut self, client: &Client) -> Result<(), Error> {
        let key = KeyPair::from_seed(&self.seed.0).map_err(|error| {
            Error::Failed(UserError::new(format!("its key is damaged: {error}")))
        })?;
        let request = JoinRequest {
            kind: self.kind,
            name: self.name.clone(),
            hostname: hostname(),
            key: key.public_key(),
            token: self.token(),
        };
        self.accept(client.call(routes::agent::join(&request)).await?);
        Ok(())
    }

    /// Gets a fresh NATS credential, list of heads and authority. The machine's REST token never expires, so no
    /// jump of the date can lock the machine out for good.
    pub async fn renew(&mut self) -> Result<(), Error> {
        let client = Client::new(self.endpoint()).map_err(Error::Refused)?;
        let response = client.call(routes::agent::renew()).await?;
        self.set_heads(response.heads.clone());
        self.accept(response);
        Ok(())
    }

    fn accept(&mut self, response: JoinResponse) {
        if response.authority.is_some() {
            self.authority.clone_from(&response.authority);
        }
        self.enrollment = Some(response);
    }

    /// Tells the cluster which authority this machine trusts. Only the machine's service calls this,
    /// once it uses the credential and has saved it.
    pub async fn report_trust(&self) -> Result<(), Error> {
        let client = Client::new(self.endpoint()).map_err(Error::Refused)?;
        let report = TrustReport { authority: self.authority.as_deref().map(certificate_pin) };
        client.send(routes::agent::report_trust(&report)).await
    }
}
