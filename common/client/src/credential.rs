//! What a machine has once it has joined. Its key is made on it, and never leaves it.

use std::{fs, path::Path};

use anyhow::Context;
use nkeys::KeyPair;
use remuda_common::{
    base::{error::UserError, ids::NodeName, secrets::Secret},
    job::bundle::Digest,
    protocol::{
        agent::ApiEndpoint,
        enrollment::{JoinRequest, JoinResponse, MachineKind},
    },
};
use serde::{Deserialize, Serialize};

use crate::{
    Endpoint, Error,
    bus::NatsCredentials,
    files::{self, PRIVATE, if_present},
};

const FILE: &str = "credential.json";
const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// Of this file, and of all else in its directory.
    format: u32,
    pub kind: MachineKind,
    pub name: NodeName,
    seed: Secret,
    /// As its cluster's tokens have it.
    pub issuer: String,
    pub url: String,
    pub authority: Option<String>,
    /// Of the machine that it was made on.
    hostname: String,
    machine_id: Option<String>,
    /// None until the coordinator has answered.
    pub welcome: Option<JoinResponse>,
}

fn hostname() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

fn machine_id() -> Option<String> {
    Some(fs::read_to_string("/etc/machine-id").ok()?.trim().to_owned()).filter(|id| !id.is_empty())
}

impl Credential {
    pub fn new(
        kind: MachineKind,
        name: NodeName,
        issuer: String,
        link: &ApiEndpoint,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            format: FORMAT,
            kind,
            name,
            seed: Secret(KeyPair::new_user().seed()?),
            issuer,
            url: link.url.clone(),
            authority: link.authority.clone(),
            hostname: hostname(),
            machine_id: machine_id(),
            welcome: None,
        })
    }

    /// This blocks, as does saving.
    pub fn load(directory: &Path) -> anyhow::Result<Option<Self>> {
        let path = directory.join(FILE);
        let read = || {
            let Some(content) = if_present(fs::read(&path))? else { return Ok(None) };
            let found: serde_json::Value = serde_json::from_slice(&content)?;
            if found["format"].as_u64() > Some(FORMAT.into()) {
                let fault = format!(
                    "a newer release wrote it, in format {}; this one reads format {FORMAT}",
                    found["format"]
                );
                return Err(UserError::new(fault)
                    .hint("upgrade remuda; nothing has been changed")
                    .into());
            }
            anyhow::Ok(Some(serde_json::from_value(found)?))
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// For a service, which cannot start without one.
    pub fn require(directory: &Path) -> anyhow::Result<Self> {
        let own = Self::load(directory)?.filter(|own| own.welcome.is_some()).ok_or_else(|| {
            UserError::new(format!(
                "this machine has not joined a cluster: {} has no credential",
                directory.display()
            ))
            .hint("run `remuda join TOKEN`")
        })?;
        own.check_machine(directory)?;
        Ok(own)
    }

    pub fn check_machine(&self, directory: &Path) -> Result<(), UserError> {
        if self.machine_id.as_ref().zip(machine_id()).is_some_and(|(then, now)| *then != now) {
            Err(self.on_a_clone(directory))
        } else {
            Ok(())
        }
    }

    pub fn on_a_clone(&self, directory: &Path) -> UserError {
        let name = &self.name;
        let then = &self.hostname;
        let now = hostname();
        UserError::new(format!("this machine, {now}, has the credential of {name}, which was made on {then}; it may be a clone"))
            .hint(format!("to join it as a machine of its own, delete {} and run `remuda join`", directory.display()))
    }

    pub fn was_made_under_this_hostname(&self) -> bool {
        self.hostname == hostname()
    }

    pub fn save(&self, directory: &Path) -> anyhow::Result<()> {
        files::private_directory(directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
        Ok(files::replace(&directory.join(FILE), &serde_json::to_vec_pretty(self)?, PRIVATE)?)
    }

    pub fn remove(directory: &Path) -> std::io::Result<()> {
        if_present(fs::remove_file(directory.join(FILE))).map(drop)
    }

    fn token(&self) -> Secret {
        let proof = Digest::of(format!("REST {}", self.seed.0).as_bytes());
        Secret(format!("machine.{}.{}.{proof}", self.kind, self.name))
    }

    pub fn link(&self) -> ApiEndpoint {
        let heads = self.welcome.iter().flat_map(|welcome| welcome.heads.clone()).collect();
        ApiEndpoint {
            heads,
            ..ApiEndpoint::to(self.url.clone(), self.authority.clone(), Some(self.token()))
        }
    }

    pub fn set_heads(&mut self, heads: Vec<String>) {
        let mut link = self.link();
        link.set_heads(heads);
        self.url = link.url;
        if let Some(welcome) = &mut self.welcome {
            welcome.heads.clone_from(&link.heads);
        }
    }

    pub fn pass(&self) -> NatsCredentials {
        let jwt = self.welcome.as_ref().and_then(|welcome| welcome.jwt.clone());
        NatsCredentials { jwt: jwt.unwrap_or_default(), seed: self.seed.0.clone() }
    }

    /// `inviter` holds a join token, or is an admin. Repeating this changes nothing.
    pub async fn enrol(&mut self, inviter: &Endpoint) -> Result<(), Error> {
        let key = KeyPair::from_seed(&self.seed.0);
        let key = key.map_err(|error| {
            Error::Failed(UserError::new(format!("its key is damaged: {error}")))
        })?;
        let kind = self.kind;
        let name = self.name.clone();
        let token = self.token();
        let request =
            JoinRequest { kind, name, hostname: hostname(), key: key.public_key(), token };
        self.welcome = Some(inviter.call(inviter.post("agent/join").json(&request)).await?);
        Ok(())
    }

    /// It depends on no clock, so no jump of the date can lock a machine out for good.
    pub async fn renew(&mut self) -> Result<(), Error> {
        let own = Endpoint::new(self.link()).map_err(Error::UserError)?;
        let welcome: JoinResponse = own.call(own.get("agent/welcome")).await?;
        self.set_heads(welcome.heads.clone());
        self.welcome = Some(welcome);
        Ok(())
    }
}
