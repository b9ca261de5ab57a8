//! The parts that a head has whether it leads or not.

use std::{net::SocketAddr, sync::Arc};

use remuda_common::job::spec::Identity;
use tokio::sync::watch;

use crate::{
    api::{Frontend, Relayed},
    auth::{credentials::HeadCredentials, tls},
    config::Config,
    ha::{Endpoints, HeadStatus, KeyHandover, MembershipStore, Migration, RoleTracker},
    journal::high_water_mark::HighWaterMark,
    nats::connection::Login,
    util::clock_file,
};

/// The parts that come from the state directory. Only `run` sees them together.
pub(super) struct Head {
    pub config: Arc<Config>,
    pub founder: Identity,
    pub credentials: Arc<HeadCredentials>,
    /// The login to remuda's account in NATS.
    pub login: Login,
    /// The login to NATS's system account.
    pub system_login: Login,
    pub certificate: Option<watch::Sender<tls::ServedCertificate>>,
    pub membership: MembershipStore,
    pub endpoints: Endpoints,
    pub roles: RoleTracker,
    pub status: HeadStatus,
    pub handover: Arc<KeyHandover>,
    pub mark: HighWaterMark,
    pub relayed: Relayed,
}

impl Head {
    /// Reads the state directory, and makes the keys that it lacks. This blocks.
    pub fn open(
        config: Config,
        bound: SocketAddr,
        founder: Identity,
        relayed: Relayed,
    ) -> anyhow::Result<Self> {
        let credentials = HeadCredentials::open(&config, bound)?;
        let login = Login {
            urls: config.nats.clone(),
            authority: credentials.nats_authority(),
            credentials: credentials.keys.coordinator_credentials()?,
        };
        let membership = MembershipStore::open(&config.state_dir)?;
        let endpoints = Endpoints {
            url: credentials.token_issuer.url.clone(),
            authority: credentials.token_issuer.authority.clone(),
            membership: membership.clone(),
        };
        let handover =
            KeyHandover::open(config.state_dir.clone(), endpoints.clone(), credentials.keys.id())?;
        Ok(Self {
            handover: handover.into(),
            system_login: Login {
                credentials: credentials.keys.system_credentials()?,
                ..login.clone()
            },
            certificate: tls::ServedCertificate::open(
                &config,
                clock_file::latest(&config.state_dir),
            )?,
            roles: RoleTracker::new(endpoints.clone(), credentials.keys.head_token()),
            status: HeadStatus::new(membership.get().id.clone(), &config),
            mark: HighWaterMark::load(&config.state_dir)?,
            credentials: credentials.into(),
            config: config.into(),
            founder,
            login,
            membership,
            endpoints,
            relayed,
        })
    }

    pub fn watch_certificate(&self) -> Option<watch::Receiver<tls::ServedCertificate>> {
        self.certificate.as_ref().map(watch::Sender::subscribe)
    }

    pub fn frontend(&self) -> Frontend {
        Frontend {
            roles: self.roles.clone(),
            status: self.status.clone(),
            endpoints: self.endpoints.clone(),
            certificate: self.watch_certificate(),
            handover: self.handover.clone(),
        }
    }

    pub fn migration(&self) -> Migration {
        Migration {
            config: self.config.clone(),
            login: self.login.clone(),
            system_login: self.system_login.clone(),
            membership: self.membership.clone(),
            status: self.status.clone(),
        }
    }
}
